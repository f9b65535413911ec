import numpy as np
import pytest

from sketchtune import Schedule, ScheduleError, parse, te
from tests.programs import assert_computes, extents, matmul, row_sums, two_stages

SKEWED = """
def skewed(A: T.Buffer((9, 9))):
    for i, j in T.grid(8, 8):
        with T.block("A"):
            vi, vj = T.axis.remap("SS", [i, j])
            A[vi + 1, vj] = A[vi, vj + 1] + 1
"""


def test_a_split_that_does_not_divide_gets_a_guard():
    sch = Schedule(two_stages())
    sch.split(sch.get_loops("B")[0], [None, 32])
    assert extents(sch, "B") == [3, 32] and "T.where(i_0 * 32 + i_1 < 70)" in sch.func.script()
    assert_computes(sch, lambda a: a * 2 + 1)


@pytest.mark.parametrize(
    ("factors", "cause"),
    [
        ([0, None], "positive"),
        ([-2, None], "positive"),
        ([4, 8], "make only 32"),
        ([None, None], "at most one None"),
        ([], "at least one"),
        ([2.5, None], "integer"),
        (8, "list"),
        ([1] * 100 + [None], "deeper"),
    ],
)
def test_bad_factors_are_refused_and_change_nothing(factors, cause):
    sch = Schedule(two_stages())
    (loop,) = sch.get_loops("B")
    before = sch.func, sch.trace
    with pytest.raises(ScheduleError, match=cause):
        sch.split(loop, factors)
    assert (sch.func, sch.trace) == before


def test_numpy_integers_serve_as_factors():
    sch = Schedule(two_stages())
    sch.split(sch.get_loops("B")[0], np.array([7, 10]))
    assert sch.trace.as_json()[-1][1]["factors"] == [7, 10]


def test_fused_split_and_reordered_loops_keep_the_result():
    sch = Schedule(matmul())
    i, j, k = sch.get_loops("C")
    outer, inner = sch.split(sch.fuse(i, j), [None, 7])
    sch.reorder(k, inner)
    sch.parallel(outer)
    sch.vectorize(inner)
    assert_computes(sch, np.matmul)


def test_a_whole_tile_and_a_cut_one_keep_their_own_accumulators_when_unrolled():
    sch = Schedule(row_sums(9, 7))
    i, k = sch.get_loops("S")
    outer, inner = sch.split(i, [None, 2])
    sch.reorder(k, inner)
    sch.unroll(outer)
    sch.vectorize(inner)
    assert_computes(sch, lambda a: a.sum(1))


def test_loops_that_are_not_directly_nested_cannot_be_fused():
    sch = Schedule(matmul())
    i, j, k = sch.get_loops("C")
    for pair in ((i, k), (j, i)):
        with pytest.raises(ScheduleError, match="directly nested"):
            sch.fuse(*pair)


@pytest.mark.parametrize("mark", ["parallel", "vectorize", "bind"])
def test_a_reduction_loop_cannot_run_at_once(mark):
    sch = Schedule(row_sums())
    with pytest.raises(ScheduleError, match="meet at an element of S"):
        getattr(sch, mark)(sch.get_loops("S")[1], *["blockIdx.x"] * (mark == "bind"))


def test_axes_that_are_called_spatial_are_not_taken_at_their_word():
    sch = Schedule(parse(SKEWED))
    i, j = sch.get_loops("A")
    for primitive in (lambda: sch.parallel(i), lambda: sch.reorder(j, i), lambda: sch.bind(i, "threadIdx.x")):
        with pytest.raises(ScheduleError):
            primitive()
    sch.vectorize(j)


def test_a_reorder_may_not_give_a_dependence_to_a_parallel_loop():
    sch = Schedule(parse(SKEWED))
    i, j = sch.get_loops("A")
    sch.parallel(j)
    with pytest.raises(ScheduleError):
        sch.reorder(j, i)


def test_argmax_keeps_the_order_of_its_terms():
    argmax = te.comm_reducer(
        lambda x, y: (te.if_then_else(x[1] >= y[1], x[0], y[0]), te.max(x[1], y[1])),
        lambda index, value: (te.const(-1, index), te.min_value(value)),
    )
    a, k = te.placeholder((3, 12), name="A"), te.reduce_axis((0, 12), name="k")
    where, _ = te.compute((3,), lambda i: argmax((k, a[i, k]), axis=k), name="M")
    sch = Schedule(te.create_prim_func([a, where]))
    i, k = sch.get_loops("M")
    outer, inner = sch.split(k, [None, 5])
    for primitive in (lambda: sch.reorder(inner, outer), lambda: sch.rfactor(inner, 0)):
        with pytest.raises(ScheduleError, match="order"):
            primitive()
    sch.reorder(outer, inner, i)
    assert_computes(sch, lambda a: a.argmax(1), np.array([[0, 1] * 6, [2] * 12, [0] * 7 + [3] * 5], "float32"))


def test_a_refusal_shows_the_loop_in_the_program():
    sch = Schedule(row_sums())
    with pytest.raises(ScheduleError) as refusal:
        sch.parallel(sch.get_loops("S")[1])
    lines = str(refusal.value).splitlines()
    marked = next(number for number, line in enumerate(lines) if "^^^" in line)
    assert lines[0].startswith("parallel: loop k ") and "k in" in lines[marked - 1]


def test_a_loop_that_was_split_or_is_another_schedules_is_refused():
    sch, other = Schedule(func := row_sums()), Schedule(func)
    i, _ = sch.get_loops("S")
    with pytest.raises(ScheduleError, match="another schedule"):
        other.parallel(i)
    sch.split(i, [None, 2])
    with pytest.raises(ScheduleError, match="loop i is not in the program any more"):
        sch.parallel(i)


def test_a_loop_without_a_bound_is_not_parted_from_its_condition():
    text = (
        'def f(N: T.Buffer(4, "int32")):\n for i in range(4):\n  while N[i] > 0:\n   with T.block("N"):\n    N[i] -= 1'
    )
    sch = Schedule(parse(text))
    rows, trips = sch.get_loops("N")
    with pytest.raises(ScheduleError, match="would lose the condition that ends it"):
        sch.reorder(trips, rows)
    with pytest.raises(ScheduleError, match="leave a loop that has no bound on its own"):
        sch.fuse(rows, trips)
