"""Sums, products and logarithms have the accuracy of a careful library, on the CPU and in the CUDA emulator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sketchtune import Schedule, Target, build, design_space, evaluate, parse, te, workloads
from sketchtune.ir import dtypes

SM_80 = Target("cuda", arch="sm_80")
MILLION = 1_000_000
FEW_IN_A_MILLION = 3e-6
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def call(program, target, *arrays):
    kernel = build(program, target)
    return (kernel.emulate if kernel.target.kind == "cuda" else kernel)(*arrays)


def candidates(func, target="cpu", rules="default", count=2):
    return [sketch.sample(seed) for sketch in design_space(func, target, rules) for seed in range(count)]


def flat(func):
    """Equal terms are the worst, since their roundings do not cancel."""
    return [np.full(p.shape, 0.1 if n else 1.7, p.dtype) for n, p in enumerate(func.params) if p.role == "input"]


@pytest.mark.parametrize("rules", ["default", "classic"])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("k->", [(MILLION,)]),
        ("kj->j", [(MILLION, 16)]),
        ("ik->i", [(2, MILLION + 3)]),
        ("klj->j", [(1000, 1009, 4)]),
        ("ik,kj->ij", [(6, 200_003), (200_003, 16)]),
    ],
)
def test_a_long_sum_loses_a_few_parts_in_a_million_under_any_schedule(subscripts, shapes, rules):
    func = workloads.einsum(subscripts, *shapes)
    arrays = flat(func)
    expected = np.einsum(subscripts, *(array.astype(float) for array in arrays))
    assert_allclose(evaluate(func, *arrays), expected, FEW_IN_A_MILLION)
    for program in (func, *candidates(func, rules=rules)):
        assert_allclose(call(program, "cpu", *arrays), expected, FEW_IN_A_MILLION)


@pytest.mark.parametrize(
    ("subscripts", "shapes"), [("kj->j", [(100_000, 4)]), ("ik,kj->ij", [(8, 30_001), (30_001, 8)])]
)
def test_a_long_sum_is_as_accurate_on_a_gpu(subscripts, shapes):
    func = workloads.einsum(subscripts, *shapes)
    arrays = flat(func)
    expected = np.einsum(subscripts, *(array.astype(float) for array in arrays))
    for program in (func, *candidates(func, SM_80, count=1)):
        assert_allclose(call(program, SM_80, *arrays), expected, 2 * FEW_IN_A_MILLION)


SPELLINGS = {
    "a scalar accumulator": "t = T.alloc_buffer(())\n t[()] = 0\n for k in range(N):\n  t[()] += X[k]\n Y[0] = t[()]",
    "a difference": "Y[0] = 0\n for k in range(N):\n  Y[0] -= -X[k]",
    "two terms at a time": "Y[0] = 0\n for k in range(N // 2):\n  Y[0] = Y[0] + X[2 * k] + X[2 * k + 1]",
    "an init under an if": "for k in range(N):\n  if k == 0:\n   Y[0] = 0\n  Y[0] += X[k]",
    "a condition on data": "Y[0] = 0\n for k in range(N):\n  if X[k] > 0:\n   Y[0] += X[k]",
    "a histogram": "for b in range(4):\n  Y[b] = 0\n for k in range(N):\n  Y[T.Cast('int32', X[k] / 2)] += X[k]",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_long_sum_in_plain_loops_is_as_accurate(spelling):
    func = parse(f"N = {MILLION}\ndef f(X: T.Buffer(N), Y: T.Buffer(4)):\n {SPELLINGS[spelling]}")
    build(func)(x := np.full(MILLION, 1.7, "float32"), y := np.zeros(4, "float32"))
    assert_allclose(y[0], x.sum(dtype=float), FEW_IN_A_MILLION)


def test_a_sum_that_is_restarted_or_read_on_the_way_keeps_its_meaning():
    func = parse("""
def f(X: T.Buffer(5000), Y: T.Buffer(2), Z: T.Buffer(5000)):
    Y[1] = 0
    for k in range(5000):
        if k % 2000 == 0:
            Y[0] = 0
        Y[0] += X[k]
        Y[1] += X[k]
        Z[k] = Y[1]
""")
    build(func)(np.ones(5000, "float32"), y := np.zeros(2, "float32"), z := np.zeros(5000, "float32"))
    assert y.tolist() == [1000, 5000] and z.tolist() == list(range(1, 5001))


def test_a_sum_inside_a_vector_loop_keeps_the_lanes_apart():
    sch = Schedule(workloads.einsum("kj->j", (5000, 16)))
    sch.vectorize(sch.get_loops("out")[0])
    kernel, x = build(sch), np.tile(np.arange(16, dtype="float32"), (5000, 1))
    assert "fadd <" in kernel.source
    assert_array_equal(kernel(x), 5000 * np.arange(16))


HALF_SCRIPT = """
def f(A: T.Buffer((4, 3000), "{0}"), B: T.Buffer((3000, 8), "{0}"), C: T.Buffer((4, 8), "{0}")):
    for a, b, c in T.grid(4, 8, 3000):
        with T.block("C"):
            i, j, k = T.axis.remap("SSR", [a, b, c])
            with T.init():
                C[i, j] = 0
            C[i, j] += A[i, k] * B[k, j]
"""


@pytest.mark.parametrize("target", ["cpu", SM_80], ids=str)
@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize("spelling", ["einsum", "script"])
def test_half_floats_are_summed_in_float32_and_rounded_once(spelling, dtype, target):
    a, b = (
        np.random.default_rng(0).integers(1, 4, shape).astype(dtypes.numpy(dtype)) for shape in ((4, 3000), (3000, 8))
    )
    func = workloads.einsum("ik,kj->ij", a, b) if spelling == "einsum" else parse(HALF_SCRIPT.format(dtype))
    expected = (a.astype(float) @ b.astype(float)).astype(a.dtype).astype(float)
    assert_array_equal(evaluate(func, a, b).astype(float), expected)
    assert_array_equal(call(func, target, a, b).astype(float), expected)
    for sch in candidates(func, target, count=1):
        # Only a script has a half float to accumulate in, and so parts of that type if it is factored.
        is_in_parts = spelling == "script" and "rfactor" in str(sch.trace)
        assert_allclose(call(sch, target, a, b).astype(float), expected, is_in_parts * float(dtypes.finfo(dtype).eps))


def elementwise(formula, *arrays):
    inputs = [te.placeholder(array.shape, array.dtype) for array in arrays]
    return te.create_prim_func([*inputs, te.compute(arrays[0].shape, lambda i: formula(*(x[i] for x in inputs)))])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_is_fused_only_into_a_sum(dtype):
    a = np.random.default_rng(0).random(100).astype(dtype)
    func = elementwise(lambda x, y: x * x - y * y, a, a)
    assert not build(func)(a, a).any()
    assert "fma" not in build(func, SM_80).assembly
    product = workloads.get("GMM", m=16, n=16, k=16, dtype=dtype)
    assert "fmuladd" in build(product).source and "fma.rn" in build(product, SM_80).assembly


def summed(term, *arrays):
    inputs, k = [te.placeholder(array.shape) for array in arrays], te.reduce_axis((0, len(arrays[0])))
    return te.create_prim_func([*inputs, te.compute((), lambda: te.sum(term(*(x[k] for x in inputs)), k))])


def test_squares_are_fused_where_their_sum_is_a_factor_of_a_term():
    a, b = np.random.default_rng(0).standard_normal((2, 100), "float32")
    kernel = build(summed(lambda x, y: x * x / te.sqrt(x * x + y * y + 0.01), a, b))
    assert "fmuladd" in kernel.source
    assert_allclose(kernel(a, b), np.sum(a * a / np.sqrt(a * a + b * b + 0.01), dtype="float64"), FEW_IN_A_MILLION)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, y: (x * x + y * y) - (y * y + x * x),
        lambda x, y: x * x - y * y,
        lambda x, y: x * x + y * y + -2.0,
        lambda x, y: te.if_then_else(x * x + y * y <= 1, x, y),
    ],
    ids=["two sums", "a difference", "a negative constant", "a comparison"],
)
def test_squares_are_not_fused_where_a_last_place_may_decide_the_term(term):
    a = np.zeros(100, "float32")
    assert "fmuladd" not in build(summed(term, a, a)).source


def test_a_difference_of_products_in_two_statements_is_not_fused_either():
    func = parse("""
def f(A: T.Buffer(100), Y: T.Buffer(100)):
    t = T.alloc_buffer(())
    for i in range(100):
        t[()] = A[i] * A[i]
        t[()] -= A[i] * A[i]
        Y[i] = t[()]
""")
    assert not build(func)(np.random.default_rng(0).random(100, "float32")).any()


@pytest.mark.parametrize("target", ["cpu", SM_80], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("function", "base", "exponents"), [(te.log2, 2, range(-149, 128)), (te.log10, 10, range(-10, 23))]
)
def test_a_logarithm_of_a_power_of_its_base_is_whole(function, base, exponents, dtype, target):
    powers = np.array([2.0**n if base == 2 else float(f"1e{n}") for n in exponents], dtype)
    assert call(elementwise(function, powers), target, powers).tolist() == list(exponents)


def test_an_integer_power_on_a_gpu_is_exact():
    base, exponent = np.array([123, -3, 2, -1, 5]), np.array([9, 5, -1, -3, 0])
    assert call(elementwise(te.pow, base, exponent), SM_80, base, exponent).tolist() == [123**9, -243, 0, -1, 1]


def test_a_mean_over_a_count_that_is_itself_a_sum_is_a_true_division():
    x, k = te.placeholder((64, 64)), te.reduce_axis((0, 64))
    count = te.compute((64,), lambda i: te.sum(x[i, k], k))
    kernel = build(te.create_prim_func([x, te.compute(x.shape, lambda i, j: (i + 1) / count[i])]))
    assert (kernel(np.tri(64, dtype="float32")) == 1).all()


def test_the_layer_norm_of_a_flat_row_is_zero():
    rows = np.repeat(np.float32([[1], [5], [100], [2750]]), 41, 1)
    assert not build(workloads.get("LNORM", m=4, n=41))(rows, np.ones(41, "float32"), np.zeros(41, "float32")).any()
