"""Every operator on every type gives NumPy's value, in scalar and in vector code."""

import numpy as np
import pytest

from harness.formulas import FUNCTIONS
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Definition, For, Store
from sketchtune.language.func import PrimFunc
from tests.builder.building import build

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}
COMMON = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "floordiv": np.floor_divide, "floormod": np.mod}
COMMON |= {"min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.absolute, **COMPARISONS}
BITS = {"bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor, "bitnot": np.invert}
SHIFTS = {"shl": np.left_shift, "shr": np.right_shift}
ROUNDED = {"div": np.divide, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "round": np.rint}
LOGIC = {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}


def elementwise(formulas, *arrays, vector):
    """The result of each formula on the arrays' elements, from one kernel."""
    inputs = [Buffer("x", array.shape, array.dtype.name) for array in arrays]
    i = Var("i", len(arrays[0]))
    at = (i.index if vector else i.extent - 1 - i.index,)  # a loop that runs backwards is not vectorised unasked
    values = [formula(*(Load(buffer, at) for buffer in inputs)) for formula in formulas]
    outputs = [Buffer("y", (i.extent,), value.dtype) for value in values]
    loop = For(i, tuple(Store(y, at, value) for y, value in zip(outputs, values)), "vectorized" if vector else "serial")
    kernel = build(PrimFunc("f", (*inputs, *outputs), Definition("root", (), (loop,))))
    assert ("store <" in kernel.source) == vector
    results = kernel(*arrays)
    return results if len(formulas) > 1 else (results,)


def operator(name, arity):
    return lambda *args: ops.op(name, *args[:arity])


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtypes.is_float(dtype):
        limits = dtypes.finfo(dtype)
        finite = [0, 0.1, 0.5, 1, 1.5, 2.5, 7, 100.75, float(limits.max), float(limits.smallest_subnormal), np.inf]
        return np.array([*finite, *np.negative(finite), np.nan], dtypes.numpy(dtype))
    lo, hi = dtypes.limits(dtype)
    values = [lo, lo + 1, -7, -2, -1, 0, 1, 2, 3, 7, dtypes.bits(dtype) - 1, dtypes.bits(dtype), hi - 1, hi]
    return np.array([value for value in values if value >= lo], dtype)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("dtype", dtypes.DTYPES)
def test_exact_operators_agree_with_numpy_on_all_pairs_of_awkward_values(dtype, vector):
    table = COMMON | ROUNDED if dtypes.is_float(dtype) else COMMON | BITS | SHIFTS
    table = COMPARISONS | BITS | LOGIC if dtype == "bool" else table
    a, b = (grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
    results = elementwise([operator(name, ufunc.nin) for name, ufunc in table.items()], a, b, vector=vector)
    for (name, ufunc), result in zip(table.items(), results):
        np.testing.assert_array_equal(result, ufunc(*(a, b)[: ufunc.nin]), err_msg=name, strict=True)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_division_and_shifts_by_constants_agree_with_numpy(dtype, vector):
    a, table = awkward(dtype), {"floordiv": np.floor_divide, "floormod": np.mod, **SHIFTS}
    cases = [(name, by) for name in table for by in (-3, -1, 0, 1, 4, 7, 100) if by >= dtypes.limits(dtype)[0]]
    formulas = [lambda x, name=name, by=by: ops.op(name, x, ops.const(by, dtype)) for name, by in cases]
    for (name, by), result in zip(cases, elementwise(formulas, a, vector=vector)):
        np.testing.assert_array_equal(result, table[name](a, np.array(by, dtype)), err_msg=f"{name} {by}")


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("source", dtypes.DTYPES)
def test_casts_agree_with_numpy(source, vector):
    a = awkward(source)
    results = elementwise([lambda x, to=to: ops.cast(x, to) for to in dtypes.DTYPES], a, vector=vector)
    for dtype, result in zip(dtypes.DTYPES, results):
        defined = np.ones(len(a), bool)
        if dtypes.is_float(source) and dtype in dtypes.INTEGERS:
            defined = (a < 127) & (a > (-1 if dtype.startswith("u") else -128))
        np.testing.assert_array_equal(result[defined], a.astype(dtypes.numpy(dtype))[defined], err_msg=dtype)


def test_a_double_is_rounded_to_a_half_only_once():
    a = np.array([1 + 2**-11 + 2**-40, 1 + 2**-11, 1 + 3 * 2**-11 - 2**-40, 2**-25 + 2**-70, 65520 - 1e-6])
    (result,) = elementwise([lambda x: ops.cast(x, "float16")], a, vector=True)
    assert result.tolist() == [1 + 2**-10, 1, 1 + 2**-10, 2**-24, 65504]


def near_bfloat_ties(dtype):
    """Numbers at, just below and just above the middle between two bfloat16s, and what they round to."""
    below = np.arange(0, 0x7F7F, 127, dtype="uint16")
    low, high = (bits.view(dtypes.numpy("bfloat16")).astype(dtype) for bits in (below, below + 1))
    middle = low + (high - low) / 2
    a = np.concatenate([middle, np.nextafter(middle, low), np.nextafter(middle, high)])
    rounded = np.concatenate([np.where(below % 2, high, low), low, high])
    full_nan = np.array([-1], f"i{a.itemsize}").view(dtype)
    return np.concatenate([a, -a, full_nan]), np.concatenate([rounded, -rounded, full_nan])


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_bfloat_is_rounded_once_and_to_even(source):
    a, rounded = near_bfloat_ties(source)
    (result,) = elementwise([lambda x: ops.cast(x, "bfloat16")], a, vector=True)
    np.testing.assert_array_equal(result.astype(source), rounded)


@pytest.mark.parametrize("vector", [False, True])
def test_min_and_max_with_a_constant_pass_nan_on(vector):
    a = np.array([np.nan, -1, 1], "float32")
    formulas = [lambda x: ops.op("max", x, 0), lambda x: ops.op("min", 0, x), lambda x: ops.op("max", x, np.nan)]
    expected = [[np.nan, 0, 1], [np.nan, -1, 0], [np.nan] * 3]
    np.testing.assert_array_equal(elementwise(formulas, a, vector=vector), expected)


@pytest.mark.parametrize("vector", [False, True])
def test_products_fused_into_sums_keep_their_signs(vector):
    a, b = np.arange(9, dtype="float32"), np.arange(9, dtype="float32") - 20
    formulas = [
        lambda x, y: ops.op("sub", ops.op("mul", x, y), x),
        lambda x, y: ops.op("sub", x, ops.op("mul", x, y)),
        lambda x, y: ops.op("sub", ops.op("mul", x, x), ops.op("mul", y, y)),
    ]
    np.testing.assert_array_equal(elementwise(formulas, a, b, vector=vector), [a * b - a, a - a * b, a * a - b * b])


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_math_functions_are_right_at_infinities_nan_and_subnormals(dtype, vector):
    table = FUNCTIONS | {"sin": np.sin, "cos": np.cos, "rsqrt": lambda x: 1 / np.sqrt(x)}
    a, limits = awkward(dtype), dtypes.finfo(dtype)
    *results, power = elementwise([*(operator(n, 1) for n in table), lambda x: ops.op("pow", x, x)], a, vector=vector)
    for (name, exact), result in zip([*table.items(), ("pow", lambda x: x**x)], [*results, power]):
        expected = exact(a.astype(float)).astype(dtype)
        bounds = 3 * float(limits.eps), float(limits.smallest_subnormal)
        np.testing.assert_allclose(result.astype(float), expected.astype(float), *bounds, err_msg=name)
        assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all(), name


@pytest.mark.parametrize(
    ("name", "ulps"),
    [
        ("exp", 1.5),
        ("log", 1),
        ("log2", 1.5),
        ("log10", 1.5),
        ("tanh", 1.5),
        ("erf", 1.5),
        ("sigmoid", 3),
        ("rsqrt", 1.5),
    ],
)
def test_float32_functions_keep_their_stated_error_and_give_the_same_bits_at_any_width(name, ulps):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**32, 100_000, dtype="uint32").view("float32")
    a = np.concatenate([anywhere, *(rng.uniform(-size, size, 50_000).astype("float32") for size in (1, 5, 110))])
    (result,), (scalar,) = (elementwise([operator(name, 1)], a, vector=vector) for vector in (True, False))
    np.testing.assert_array_equal(result, scalar)
    exact = FUNCTIONS[name](a.astype(float))
    finite = np.isfinite(exact.astype("float32"))
    np.testing.assert_array_equal(result[~finite], exact[~finite].astype("float32"))
    error = np.abs(result - exact) / np.spacing(np.abs(exact).astype("float32"))
    assert error[finite].max() <= ulps
