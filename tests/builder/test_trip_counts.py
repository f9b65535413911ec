"""A loop takes only its own trips. The bounds here are so large that a loop that ran to them would never finish."""

import ctypes

import numpy as np
import pytest

from sketchtune import Error, Schedule, Target, build, evaluate, parse, set_num_threads
from sketchtune.target.host import usable_cores
from tests.builder.building import fenced

SM_80 = Target("cuda", arch="sm_80")


def runs(func):
    return lambda *arrays: evaluate(func, *arrays), build(func), build(func, SM_80).emulate


def spmm(rows, entries, columns, loop="range"):
    return parse(f"""
def spmm(P: T.Buffer({rows + 1}, "int32"), J: T.Buffer({entries}, "int32"), V: T.Buffer({entries}),
         B: T.Buffer((9, {columns})), C: T.Buffer(({rows}, {columns}))):
    for i in {loop}({rows}):
        for j in range({columns}):
            C[i, j] = 0.0
        for p in range(P[i], P[i + 1]):
            for j in range({columns}):
                C[i, j] += V[p] * B[J[p], j]
""")


def sparse_product(lengths, columns):
    """The arguments of `spmm` for rows of these lengths, and its result."""
    rng, pointers = np.random.default_rng(0), np.cumsum([0, *lengths], dtype="int32")
    j, v = rng.integers(9, size=pointers[-1], dtype="int32"), rng.integers(1, 4, pointers[-1]).astype("float32")
    b = rng.integers(-3, 4, (9, columns)).astype("float32")
    sums = np.cumsum([np.zeros(columns), *(v[:, None] * b[j])], axis=0)
    return list(map(fenced, (pointers, j, v, b))), np.diff(sums[pointers], axis=0)


@pytest.mark.parametrize(
    "body",
    [
        "for p in range(n):\n  Y[0] += p + 1",
        "for p in range(3, n + 3):\n  Y[0] += p - 2",
        "for p in range(n, 0, -1):\n  Y[0] += p",
        "for p in range(1 << 50):\n  if p < n:\n   Y[0] += p + 1",
        "for p in range(1 << 50):\n  if (1 << 50) - T.min(n, 99) <= p:\n   Y[0] += (1 << 50) - p",
        "for p, q in T.grid(1 << 50, 4):\n  if p * 4 + q < n:\n   Y[0] += p * 4 + q + 1",
        "for p, q in T.grid(1 << 50, 4):\n  with T.block():\n   T.where(p * 4 + q < n)\n   Y[0] += p * 4 + q + 1",
        "for f in range(1 << 50):\n  if f // 2 < n:\n   Y[0] += (f // 2 + 1) * (f % 2)",
        "for p in range(n):\n  for q in range(p, n):\n   Y[0] += 1",
    ],
)
def test_a_loop_over_a_scalar_stops_there(body):
    func = parse(f'def f(n: T.int64, Y: T.Buffer(1, "int64")):\n {body}')
    assert parse(func.script()) == func
    for run in runs(func):
        for n in (-5, 0, 1, 10):
            run(n, y := np.zeros(1, "int64"))
            assert y[0] == max(n, 0) * (n + 1) // 2


def test_a_count_that_the_loop_overwrites_is_tested_each_time():
    body = "for p in range(1 << 50):\n  if p < N[0]:\n   N[0] -= 1\n   N[1] += 1"
    for run in runs(parse(f'def f(N: T.Buffer(2, "int32")):\n {body}')):
        run(n := np.array([9, 0], "int32"))
        assert n.tolist() == [4, 5]


@pytest.mark.parametrize("kind", ["range", "T.vectorized", "T.unroll", "T.parallel"])
def test_each_lane_and_each_copy_has_a_count_of_its_own(kind):
    body = f"for i in {kind}(6):\n  if i < 5:\n   for p in range(N[i]):\n    Y[i] += p + 1"
    for run in runs(parse(f'def f(N: T.Buffer(5, "int64"), Y: T.Buffer(6, "int32")):\n {body}')):
        run(fenced(np.array([3, 0, -2, 10, 1])), y := np.zeros(6, "int32"))
        assert y.tolist() == [6, 0, 0, 55, 1, 0]


@pytest.mark.parametrize("n", [-1, 0, 1, 63, 64, 65, 999, 1000])
def test_vectors_stop_at_a_loaded_count(n):
    kernel = build(parse("def f(n: T.int32, Y: T.Buffer(1000)):\n for p in range(n):\n  Y[p] += 1"))
    kernel(n, y := fenced(np.zeros(1000, "float32")))
    assert y.tolist() == [float(p < n) for p in range(1000)]
    assert " x float>" in kernel.source


@pytest.mark.parametrize("columns", [1, 5, 64])
def test_rows_of_any_length_are_summed(columns):
    arrays, expected = sparse_product([0, 3, 1024, 0, 1025, 1, 5000, 0], columns)
    for run in runs(spmm(8, len(arrays[1]), columns)):
        np.testing.assert_array_equal(run(*arrays), expected)


def test_a_long_row_is_summed_in_blocks():
    n = 1 << 20
    body = f"Y[0] = 0.0\n for p in range(n):\n  Y[0] += X[p % {n}]"
    kernel = build(parse(f"def f(n: T.int64, X: T.Buffer({n}), Y: T.Buffer(1)):\n {body}"))
    assert kernel(n, np.full(n, 0.1, "float32"))[0] == pytest.approx(n * 0.1, rel=3e-6)


def test_a_long_sum_may_hold_a_loop_without_a_bound():
    body = "for k in range(3000):\n  for p in range(n):\n   if X[k] > 0:\n    Y[p] += X[k]"
    for run in runs(parse(f"def f(n: T.int64, X: T.Buffer(3000), Y: T.Buffer(8)):\n {body}"))[1:]:
        run(3, np.ones(3000, "float32"), y := np.ones(8, "float32"))
        assert y.tolist() == [3001] * 3 + [1] * 5


def test_the_outer_loop_of_a_split_while_ends_too():
    body = "for i, w, v in T.grid(4, 1 << 50, 2):\n  if N[i] > 0:\n   N[i] -= T.if_then_else(i < 2, 1, 2)"
    build(parse(f'def f(N: T.Buffer(4, "int32")):\n {body}'))(n := np.full(4, 5, "int32"))
    assert n.tolist() == [0, 0, -1, -1]


def test_row_sums_that_are_summed_in_turn_are_blocked_once():
    rows = "for i in range(2):\n  Y[i] = 0.0\n  for p in range(P[i], P[i + 1]):\n   Y[i] += X[p]"
    head = 'def f(P: T.Buffer(3, "int32"), X: T.Buffer(5000), Y: T.Buffer(2), Z: T.Buffer(1)):'
    kernel = build(parse(f"{head}\n {rows}\n Z[0] = 0.0\n for i in range(2):\n  Z[0] += Y[i]"))
    y, z = kernel(np.array([0, 200, 5000], "int32"), np.ones(5000, "float32"))
    assert y.tolist() == [200, 4800] and z[0] == 5000


def test_the_walk_along_a_row_is_checked_once():
    loops = [text.partition("br label %latch")[0] for text in build(spmm(8, 900, 16)).source.split("phi i64")]
    # The copy of the loop for valid rows checks only the column.
    assert min(loop.count("icmp uge") for loop in loops if "fmuladd" in loop) == 1


@pytest.mark.parametrize(
    "pointers", [[0, 4, 2, 6], [0, 2, 4, 7], [-1, 2, 4, 6], [0, 2, 4, 2**31 - 1], [0, -(2**31), 2**31 - 1, 6]]
)
def test_row_pointers_that_go_backwards_or_past_an_end_are_an_error(pointers):
    (_, *arrays), _ = sparse_product([2, 2, 2], 4)
    for run in runs(spmm(3, 6, 4)):
        for side in ("start", "end"):
            with pytest.raises(Error, match="out of bounds"):
                run(np.array(pointers, "int32"), *(fenced(array, side) for array in arrays))


@pytest.mark.parametrize("ends", ["I[0], I[1]", "I[2 * i], I[2 * i + 1]", "I[i] - 9", "I[i + 2], I[i]", "9, I[i]"])
def test_any_other_range_that_goes_backwards_is_empty(ends):
    body = f"for i in range(2):\n  for p in range({ends}):\n   Y[p] = 1"
    for run in runs(parse(f'def f(I: T.Buffer(4, "int32"), Y: T.Buffer(8)):\n {body}')):
        run(np.array([3, 1, 5, 4], "int32"), y := np.zeros(8, "float32"))
        assert not y.any()


def test_a_walk_that_leaves_its_buffer_only_where_it_makes_no_access_is_no_error():
    body = "for p in range(6):\n  if M[p] > 0:\n   Y[p] = X[s + p]"
    kernel = build(parse(f"def f(s: T.int32, M: T.Buffer(6), X: T.Buffer(6), Y: T.Buffer(6)):\n {body}"))
    mask, x, y = np.array([1, 1, 1, 1, 0, 0], "float32"), fenced(np.arange(6, dtype="float32")), np.zeros(6, "float32")
    kernel(2, mask, x, y)
    assert y.tolist() == [2, 3, 4, 5, 0, 0]
    with pytest.raises(Error, match="into X"):
        kernel(3, mask, x, y)


def test_threads_share_ragged_rows_with_the_same_result():
    arrays, expected = sparse_product([*range(300, 0, -1), *[0] * 701], 32)
    kernel = build(spmm(1001, len(arrays[1]), 32, "T.parallel"), Target("cpu", cores=5))
    assert "@steal" in kernel.source
    try:
        for threads in (1, 2, 5):
            set_num_threads(threads)
            np.testing.assert_array_equal(kernel(*arrays), expected)
    finally:
        set_num_threads(usable_cores())


def test_an_export_steals_too(tmp_path):
    arrays, expected = sparse_product(range(300), 32)
    library, _ = build(spmm(300, len(arrays[1]), 32, "T.parallel"), Target("cpu", cores=2)).export(tmp_path / "f.so")
    result = np.empty((300, 32), "float32")
    assert ctypes.CDLL(library).f(*(ctypes.c_void_p(array.ctypes.data) for array in (*arrays, result))) == 0
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("stop", "steals"), [("i + 1", True), ("512", False)])
def test_only_uneven_iterations_of_a_short_loop_are_stolen(stop, steals):
    body = f"for i in T.parallel(512):\n  for j in range({stop}):\n   Y[i, j] += 1"
    kernel = build(Schedule(parse(f"def f(Y: T.Buffer((512, 512))):\n {body}")), Target("cpu", cores=2))
    kernel(y := np.zeros((512, 512), "float32"))
    assert ("@steal" in kernel.source) == steals
    np.testing.assert_array_equal(y, np.tri(512) if steals else 1)


def test_the_iterations_of_a_long_loop_are_stolen_and_each_runs_once():
    body = "for i in T.parallel(101):\n  for k, j in T.grid(512, 512):\n   Y[i, j] += 1"
    kernel = build(Schedule(parse(f"def f(Y: T.Buffer((101, 512))):\n {body}")), Target("cpu", cores=2))
    kernel(y := np.zeros((101, 512), "float32"))
    assert "@steal" in kernel.source and (y == 512).all()
