import numpy as np
import pytest

from sketchtune import Schedule, ScheduleError, te
from sketchtune.ir.stmt import definitions
from tests.programs import assert_computes

X = te.placeholder((6, 40), name="X")


def over_rows(name, reducer, term, n=40):
    k = te.reduce_axis((0, n), "k")
    return te.compute((6,), lambda i: reducer(term(i, k), k), name=name)


def scheduled(first, second):
    return Schedule(te.create_prim_func([X, te.compute((6,), lambda i: first[i] - second[i], name="Y")]))


def names(sch):
    return [each.name for each in definitions(sch.func.root.body)]


def test_merged_reductions_share_one_block_that_rfactor_can_vectorise():
    sch = scheduled(
        over_rows("S", te.sum, lambda i, k: X[i, k] * X[i, k]), over_rows("M", te.max, lambda i, k: X[i, k])
    )
    sch.merge_reductions("M", "S")
    assert names(sch) == ["S", "Y"]
    partial = sch.rfactor(sch.split(sch.get_loops("S")[1], [None, 16])[1], -1)
    sch.vectorize(sch.get_loops(partial)[-1])
    assert [buffer.shape for buffer in sch.func.root.allocs if buffer.name.endswith("_rf")] == [(6, 16)] * 2
    assert_computes(sch, lambda x: (x * x).sum(1) - x.max(1))


def test_the_merged_block_waits_for_what_either_needs():
    doubled = te.compute((6, 40), lambda i, j: X[i, j] * 2, name="D")
    sch = scheduled(over_rows("S", te.sum, lambda i, k: X[i, k]), over_rows("Q", te.sum, lambda i, k: doubled[i, k]))
    assert names(sch) == ["S", "D", "Q", "Y"]
    sch.merge_reductions("Q", "S")
    assert names(sch) == ["D", "S", "Y"]
    assert_computes(sch, lambda x: -np.sum(x, 1))


@pytest.mark.parametrize("through_a_stage", [False, True])
def test_a_reduction_that_needs_the_other_stays_apart(through_a_stage):
    total = over_rows("S", te.sum, lambda i, k: X[i, k])
    mean = te.compute((6,), lambda i: total[i] / 40, name="mean") if through_a_stage else total
    sch = scheduled(total, over_rows("V", te.sum, lambda i, k: X[i, k] - mean[i]))
    for pair in (("V", "S"), ("S", "V")):
        with pytest.raises(ScheduleError, match="one needs the other"):
            sch.merge_reductions(*pair)


@pytest.mark.parametrize(
    ("block", "message"), [("H", "does not have the axes"), ("S", "not another block"), ("Y", "is not a reduction")]
)
def test_only_another_reduction_with_the_same_axes_is_merged(block, message):
    sch = scheduled(over_rows("S", te.sum, lambda i, k: X[i, k]), over_rows("H", te.sum, lambda i, k: X[i, k], n=20))
    with pytest.raises(ScheduleError, match=message):
        sch.merge_reductions(block, "S")


def three_stages(last):
    b = te.compute((6, 40), lambda i, j: X[i, j] * 2, name="B")
    c = te.compute((6, 40), lambda i, j: X[i, j] + 1, name="C")
    return Schedule(te.create_prim_func([X, te.compute((6, 40), lambda i, j: last(b, c, i, j), name="D")]))


def test_merged_loops_take_the_loops_around_them_along():
    sch = three_stages(lambda b, c, i, j: b[i, j] - c[i, j])
    merged = sch.merge(*(sch.get_loops(name)[1] for name in "CBD"))
    sch.vectorize(merged)
    assert names(sch) == ["C", "B", "D"] and len(sch.get(merged).body) == 3
    assert_computes(sch, lambda x: x - 1)


def test_a_nest_passes_only_what_it_does_not_depend_on():
    sch = three_stages(lambda b, c, i, j: b[i, 39 - j] - c[5 - i, j])
    sch.merge(sch.get_loops("B")[0], sch.get_loops("D")[0])
    assert names(sch) == ["C", "B", "D"]
    assert_computes(sch, lambda x: x[:, ::-1] * 2 - x[::-1] - 1)


@pytest.mark.parametrize(
    ("loops", "message"),
    [
        ("B1 D1", "another iteration"),
        ("D0 B0", "swap them"),
        ("B0 D1", "extent or depth"),
        ("B0 B1", "nest of its own"),
    ],
)
def test_loops_that_cannot_run_as_one_are_refused(loops, message):
    sch = three_stages(lambda b, c, i, j: b[i, 39 - j] - c[i, j])
    with pytest.raises(ScheduleError, match=message):
        sch.merge(*(sch.get_loops(name)[int(depth)] for name, depth in loops.split()))
