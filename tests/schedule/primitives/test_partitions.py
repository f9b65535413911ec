import numpy as np
import pytest

from sketchtune import Schedule, ScheduleError
from tests.fuzz.differential import check_round_trips
from tests.programs import assert_computes, assert_multiplies_at_any_size, matmul, sized_matmul


@pytest.mark.parametrize(("factors", "lengths"), [([2, 3], [2, 3, 5]), ([None, 4], [6, 4]), ([1, None, 2], [1, 7, 2])])
def test_each_part_of_a_loop_is_scheduled_on_its_own(factors, lengths):
    sch = Schedule(matmul())
    parts = sch.loop_partition(sch.get_loops("C")[1], factors)
    assert [sch.get(part).extent for part in parts] == lengths
    sch.vectorize(parts[1])
    sch.split(sch.get_loops("C_j0")[1], [None, 4])
    assert_computes(sch, np.matmul)
    check_round_trips(sch)


def test_only_the_first_part_of_a_reduction_has_its_init():
    sch = Schedule(matmul())
    sch.loop_partition(sch.get_loops("C")[2], [5])
    assert [bool(sch.get(name).definition.init) for name in ("C_k0", "C_k1")] == [True, False]
    assert_computes(sch, np.matmul)


@pytest.mark.parametrize("depth", range(3))
def test_the_parts_of_a_loop_are_right_at_any_size(depth):
    sch = Schedule(sized_matmul())
    sch.loop_partition(sch.get_loops("C")[depth], [1, 3])
    assert_multiplies_at_any_size(sch)


def test_an_init_is_not_hidden_inside_a_reduction_loop_that_may_be_empty():
    sch = Schedule(sized_matmul())
    _, j, k = sch.get_loops("C")
    sch.reorder(k, j)
    with pytest.raises(ScheduleError, match="values or ranges first"):
        sch.loop_partition(j, [2])


@pytest.mark.parametrize("factors", [[10], [6, 5], [0], [None, None, 1], []])
def test_lengths_that_do_not_fit_are_refused(factors):
    sch = Schedule(matmul())
    with pytest.raises(ScheduleError, match=r"positive lengths|takes the rest"):
        sch.loop_partition(sch.get_loops("C")[1], factors)
