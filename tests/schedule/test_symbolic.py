"""Schedules of programs whose sizes have no range yet. Each is right at any size, and with any range."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from sketchtune import Error, Schedule, ScheduleError, Trace, parse, te
from tests.programs import inputs_of, matmul, row_sums, two_stages

M, N, K = (te.var(name) for name in "mnk")
LAYER = matmul(M, N, K, relu=True)
SIZES = [(10, 13, 7), (8, 16, 4), (1, 1, 1), (3, 2, 0), (0, 3, 3)]


def tiled(sch):
    i, j, k = sch.get_loops("C")
    (i0, i1), (j0, j1), (k0, k1) = sch.split(i, [None, 4]), sch.split(j, [None, 8]), sch.split(k, [None, 4])
    sch.reorder(i0, j0, k0, k1, i1, j1)
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), j0)
    sch.compute_at(sch.cache_read("C", 1, "local"), k0)
    sch.reverse_compute_inline("D")
    sch.vectorize(j1)
    sch.unroll(i1)
    sch.decompose_reduction("C", k0)
    sch.parallel(sch.fuse(i0, j0))
    sch.annotate(k0, "pragma_auto_unroll_max_step", 16)


def fused_and_split(sch):
    outer, inner = sch.split(sch.fuse(*sch.get_loops("D")), [None, 32])
    sch.compute_at("C", inner)
    sch.parallel(outer)


def split_in_parts(sch):
    sch.parallel(sch.split(sch.get_loops("D")[0], [4, None])[0])
    sch.split(sch.get_loops("C")[2], [3, None])


def all_fused(sch):
    sch.split(sch.fuse(*sch.get_loops("C")), [None, 5])


def with_few_partial_sums(sch):
    sch.rfactor(sch.split(sch.get_loops("C")[2], [None, 4])[1], 0)


def with_many_partial_sums(sch):
    sch.parallel(sch.get_loops(sch.rfactor(sch.split(sch.get_loops("C")[2], [None, 4])[0], 0))[2])


def by_rows(sch):
    sch.compute_at("C", sch.split(sch.get_loops("D")[0], [None, 4])[0])
    sch.cache_read("C", 0, "local")


def in_blocks(sch):
    i, j, _ = sch.get_loops("C")
    (i0, i1), (j0, j1) = sch.split(i, [None, 4]), sch.split(j, [None, 8])
    sch.reorder(i0, j0, i1, j1)
    sch.blockize(i1)
    sch.transform_layout("D", ("read", 0), lambda i, j: (j // 4, i, j % 4))


SCHEDULES = [tiled, fused_and_split, split_in_parts, all_fused, with_few_partial_sums, with_many_partial_sums]


@pytest.mark.parametrize("schedule", [*SCHEDULES, by_rows, in_blocks])
def test_the_printed_program_is_right_at_any_size_and_with_ranges(schedule):
    schedule(sch := Schedule(LAYER))
    printed = parse(sch.func.script())
    assert printed == sch.func
    ranged = sketchtune.build(printed.specialize(m=range(12), n=range(20), k=range(9)))
    for m, n, k in SIZES:
        a, b = inputs_of(fixed := printed.specialize(m=m, n=n, k=k))
        assert_array_equal(sketchtune.evaluate(fixed, a, b), np.maximum(a @ b, 0))
        assert_array_equal(ranged(a, b), np.maximum(a @ b, 0))


def test_a_split_prints_as_one_would_write_it():
    sch = Schedule(row_sums(M, N))
    sch.split(sch.get_loops("S")[1], [None, 8])
    text = sch.func.script()
    assert "T.grid(m, (n + 7) // 8, 8)" in text and "T.where(k_0 * 8 + k_1 < n)" in text and "if " not in text


def test_a_split_reduction_without_terms_gives_its_init():
    a, k = te.placeholder((M, N), name="A"), te.reduce_axis((0, N), name="k")
    sch = Schedule(te.create_prim_func([a, te.compute((M,), lambda i: te.max(a[i, k], axis=k), name="S")]))
    for loop in sch.get_loops("S"):
        sch.split(loop, [None, 4])
    empty = np.ones((5, 0), "float32")
    expected = sketchtune.evaluate(sch.original.specialize(m=5, n=0), empty)
    assert (expected < -1e38).all()
    for sizes in ({"m": 5, "n": 0}, {"m": range(9), "n": range(9)}):
        assert_array_equal(sketchtune.build(sch.func.specialize(sizes))(empty), expected)


def test_inlining_leaves_no_guard():
    for inline in (lambda sch: sch.compute_inline("B"), lambda sch: sch.reverse_compute_inline("C")):
        inline(sch := Schedule(two_stages(N)))
        assert "where" not in sch.func.script() and len(sch.func.root.body) == 1
        assert_array_equal(sketchtune.build(sch.func.specialize(n=10))(np.ones(10, "float32")), np.full(10, 3))


def test_a_trace_replays_on_the_program_at_a_size():
    tiled(sch := Schedule(LAYER))
    Trace.from_json(sch.trace.as_json()).apply_to_schedule(other := Schedule(LAYER.specialize(m=9, n=20, k=6)))
    a, b = inputs_of(other.original)
    assert_array_equal(sketchtune.build(other)(a, b), np.maximum(a @ b, 0))


def test_loops_are_bound_to_threads():
    sch = Schedule(two_stages(N))
    sch.compute_inline("B")
    blocks, threads = sch.split(sch.get_loops("C")[0], [None, 32])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    assert 'T.thread_binding((n + 31) // 32, thread="blockIdx.x")' in sch.func.script()
    assert "blockIdx.x" in sketchtune.build(sch.func.specialize(n=100), sketchtune.Target("cuda", arch="sm_80")).source


def padded_copy():
    a = te.placeholder((N,), name="A")
    b = te.compute((N,), lambda i: a[i] * 2, name="B")
    return te.create_prim_func([a, te.compute((M,), lambda i: te.if_then_else(i < N, b[i], -1), name="C")])


@pytest.mark.parametrize(
    "step",
    [lambda sch: sch.reverse_compute_inline("C"), lambda sch: sch.reverse_compute_at("C", sch.get_loops("B")[0])],
)
def test_two_sizes_are_not_taken_for_equal(step):
    with pytest.raises(ScheduleError):
        step(sch := Schedule(padded_copy()))
    assert sch.func == sch.original


@pytest.mark.parametrize("size", [6, range(1, 7)])
@pytest.mark.parametrize(("primitive", "block"), [("compute_inline", "I"), ("reverse_compute_inline", "C")])
def test_an_index_that_inlining_frees_of_its_load_keeps_its_check(primitive, block, size):
    a, x = te.placeholder((8,), name="A"), te.placeholder((N,), name="X")
    at = te.compute((N,), lambda i: (i + 3).astype("int32"), name="I")
    sch = Schedule(
        te.create_prim_func([a, x, te.compute((N,), lambda i: a[at[i]] + x[i], name="C")]).specialize(n=size)
    )
    getattr(sch, primitive)(block)
    kernel, table = sketchtune.build(sch), np.arange(8, dtype="float32")
    if size != 6:
        assert kernel(table, np.zeros(5, "float32")).tolist() == [3, 4, 5, 6, 7]
    with pytest.raises(Error, match="out of bounds"):
        kernel(table, np.zeros(6, "float32"))


def test_a_gather_from_an_inlined_stage_keeps_its_check():
    a, at = te.placeholder((N + 2,), name="A"), te.placeholder((3,), "int32", name="I")
    b = te.compute((N,), lambda i: a[i] * 2, name="B")
    sch = Schedule(te.create_prim_func([a, at, te.compute((3,), lambda i: b[at[i]], name="C")]))
    sch.compute_inline("B")
    with pytest.raises(Error, match="out of bounds"):
        sketchtune.build(sch.func.specialize(n=4))(np.ones(6, "float32"), np.int32([0, 4, 1]))


@pytest.mark.parametrize(
    ("step", "fix"),
    [
        (lambda sch, i: sch.split(i, [4, 8]), "has m iterations.*let one be None"),
        (lambda sch, i: sch.sample_perfect_tile(i, 2), r"split it by \[None, factor\]"),
        (lambda sch, i: sch.parallel(sch.get_loops("C")[2]), "rfactor"),
    ],
)
def test_what_cannot_hold_at_every_size_is_refused_with_its_fix(step, fix):
    with pytest.raises(ScheduleError, match=fix):
        step(sch := Schedule(LAYER), sch.get_loops("C")[0])
    assert sch.func == LAYER


def test_a_consumer_stays_out_of_a_reduction_loop_that_may_be_empty():
    sch = Schedule(LAYER)
    with pytest.raises(ScheduleError, match=r"too short.*func\.specialize"):
        sch.reverse_compute_at("D", sch.get_loops("C")[2])


@pytest.mark.parametrize(
    "use",
    [
        sketchtune.build,
        sketchtune.design_space,
        lambda func: sketchtune.measure(func, database=None),
        lambda func: sketchtune.compile(func, database=None),
        lambda func: sketchtune.tune(func, database=None),
    ],
)
def test_only_scheduling_does_without_a_range(use):
    with pytest.raises(Error, match="has the symbolic size n; fix it first"):
        use(two_stages(N))


RAGGED = """
@T.prim_func
def main(p: T.handle, X: T.Buffer((70,), "float32"), y: T.handle):
    n = T.int32()
    P = T.match_buffer(p, (n + 1,), "int32")
    Y = T.match_buffer(y, (n,), "float32")
    for row in range(n):
        for entry in range(P[row], P[row + 1]):
            with T.block("Y"):
                i = T.axis.spatial(n, row)
                k = T.axis.reduce(70, entry)
                Y[i] += T.if_then_else(k < 9, X[k], 1.0)
"""


def test_a_ragged_loop_is_not_fused_with_a_symbolic_one_since_it_would_lose_its_end():
    sch = Schedule(parse(RAGGED))
    with pytest.raises(ScheduleError, match="has no bound"):
        sch.fuse(*sch.get_loops("Y"))
