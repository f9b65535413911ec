"""The operators on whole arrays, with their magnitudes."""

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from sketchtune.ir import dtypes, ops
from sketchtune.ir.evaluator.magnitudes import Magnitudes, Number, magnitude_of

LONGEST_PLAIN_PRODUCT = 1024  # terms that BLAS may add in float32
# From 6 on erf rounds to 1. With knots so close, five terms of a series are right to the last place of a float64.
ERF_END, ERF_KNOTS = 6, 512
ERF_CHUNK = 1 << 13  # elements at a time, whose temporaries stay in the cache


@cache
def _erf_series() -> Any:
    """Return erf's Taylor coefficients at each knot, the highest first. Its derivatives are Hermite functions."""
    knots = np.arange(ERF_END * ERF_KNOTS + 1) / ERF_KNOTS
    bell = 2 / math.sqrt(math.pi) * np.exp(-knots * knots)
    hermite = [1, 2 * knots, 4 * knots**2 - 2, 8 * knots**3 - 12 * knots, 16 * knots**4 - 48 * knots**2 + 12]
    slopes = [(-1) ** n * each * bell / math.factorial(n + 1) for n, each in enumerate(hermite)]
    return np.array([*slopes[::-1], list(map(math.erf, knots))])


def _erf(x: Any) -> Any:
    """NumPy has none, and `math.erf` for each element would be most of the time that a GELU's reference takes."""
    flat, result = np.ravel(x), np.empty(np.size(x), x.dtype)
    for start in range(0, flat.size, ERF_CHUNK):
        part = flat[start : start + ERF_CHUNK].astype(np.float64)
        size = np.minimum(np.abs(part), ERF_END)
        knot = np.rint(np.fmin(size, ERF_END) * ERF_KNOTS)  # `fmin` gives NaN a knot
        at, step = knot.astype(np.intp), size - knot / ERF_KNOTS
        total = reduce(lambda total, row: total * step + row.take(at), _erf_series(), 0.0)
        result[start : start + ERF_CHUNK] = np.copysign(total, part)
    return result.reshape(np.shape(x))


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _popcount(x: Any) -> Any:
    return np.bitwise_count(x.astype(f"u{x.itemsize}")).astype(x.dtype)


def _leading_zeros(x: Any) -> Any:
    smeared = reduce(lambda bits, step: bits | bits >> step, (1, 2, 4, 8, 16, 32), x.astype(f"u{x.itemsize}"))
    return _popcount(~smeared).astype(x.dtype)


# What each operator of `ops` computes, as a function of NumPy arrays.
UFUNCS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    "bitnot": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "select": np.where,
    "if_then_else": np.where,
    "not": np.logical_not,
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    **{name: getattr(np, name) for name in ops.LIBRARY},
    "pow": _power,
    "popcount": _popcount,
    "clz": _leading_zeros,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
}


def compute(name: str, args: Sequence[Number], magnitudes: Magnitudes | None) -> Number:
    result = UFUNCS[name](*(arg.value for arg in args))
    return Number(
        result, magnitudes.of(name, result, args) if magnitudes and dtypes.is_float(result.dtype.name) else None
    )


def convert(number: Number, source: str, target: str, wide: bool) -> Number:
    """Cast a number. If floats are held `wide`, as float64, narrowing still rounds and widening changes nothing."""
    if wide and dtypes.is_float(source) and dtypes.is_float(target) and dtypes.bits(target) > dtypes.bits(source):
        return number
    value = np.asarray(number.value).astype(held_as(target, False)).astype(held_as(target, wide), copy=False)
    return Number(value, number.magnitude if dtypes.is_float(target) else None)


def reinterpret(number: Number, source: str, target: str, wide: bool) -> Number:
    """Take a number's bits as another type. A float that is held `wide` is rounded to its own type first."""
    bits = np.asarray(number.value).astype(held_as(source, False))
    return Number(bits.view(held_as(target, False)).astype(held_as(target, wide), copy=False))


def held_as(dtype: str, wide: bool) -> np.dtype[Any]:
    return dtypes.numpy("int64" if dtype == "index" else "float64" if wide and dtypes.is_float(dtype) else dtype)


def choose(condition: Any, then: Number, otherwise: Number) -> Number:
    value = np.where(condition, then.value, otherwise.value)
    if then.magnitude is None and otherwise.magnitude is None:
        return Number(value)
    return Number(value, np.where(condition, magnitude_of(then), magnitude_of(otherwise)))


def identity(fold: str, dtype: np.dtype[Any]) -> Any:
    """The identity element of a reduction operator."""
    if fold not in ("min", "max"):
        return np.asarray(UFUNCS[fold].identity).astype(dtype)
    lo, hi = (-math.inf, math.inf) if dtypes.is_float(dtype.name) else dtypes.limits(dtype.name)
    return dtype.type(hi if fold == "min" else lo)


def fold_axes(
    fold: str, factors: Sequence[Number], sizes: dict[int, int], rank: int, magnitudes: Magnitudes | None
) -> Number:
    """Reduce the product of one or two factors over the axes in `sizes`. A sum of floats is returned as a float64."""

    def run(name: str, arrays: Sequence[Any]) -> Any:
        arrays = [np.reshape(array, np.shape(array) or (1,) * rank) for array in arrays]
        dtype = np.float64 if name == "add" and dtypes.is_float(arrays[0].dtype.name) else arrays[0].dtype
        if len(arrays) == 2:
            if math.prod(sizes.values()) > LONGEST_PLAIN_PRODUCT or arrays[0].dtype.name in dtypes.HALVES:
                arrays = [array.astype(dtype, copy=False) for array in arrays]
            return _sum_of_products(arrays[0], arrays[1], sizes).squeeze(tuple(sizes)).astype(dtype, copy=False)
        whole = np.broadcast_to(arrays[0], [sizes.get(axis, size) for axis, size in enumerate(arrays[0].shape)])
        return UFUNCS[name].reduce(whole, tuple(sizes), dtype)

    result = run(fold, [factor.value for factor in factors])
    if not magnitudes or result.dtype.kind != "f":
        return Number(result)
    if len(factors) == 2 and all(factor.magnitude is not None for factor in factors):
        pairs = magnitudes.product_terms(*factors)
        return Number(result, sum(run(fold, pair) for pair in pairs))
    if fold in ("add", "mul"):
        return Number(result, run(fold, list(map(magnitude_of, factors))))
    return Number(result, np.abs(result) + run("max", [magnitudes.excess(factors[0])]))


def _sum_of_products(a: Any, b: Any, sizes: dict[int, int]) -> Any:
    """`(a * b).sum(axes)` as one batched matrix product, so that `a * b` is never formed."""
    for axis, size in sizes.items():
        if min(a.shape[axis], b.shape[axis]) < size and any(x.dtype.kind == "f" and np.isinf(x).any() for x in (a, b)):
            # An infinite factor cannot be taken out of the sum: `inf * 2 - inf * 1` is NaN.
            a, b = (np.broadcast_to(x, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for x in (a, b))
        elif b.shape[axis] < size:
            whole = np.broadcast_to(a, (*a.shape[:axis], size, *a.shape[axis + 1 :]))
            a = whole.sum(axis, a.dtype, keepdims=True)
        elif a.shape[axis] < size:
            b = b.sum(axis, b.dtype, keepdims=True)
    inner = sorted(sizes)
    free = [axis for axis in range(a.ndim) if axis not in sizes]
    rows = [axis for axis in free if b.shape[axis] < a.shape[axis]]
    columns = [axis for axis in free if a.shape[axis] < b.shape[axis]]
    batch = [axis for axis in free if a.shape[axis] == b.shape[axis]]

    def matrices(array: Any, *groups: list[int]) -> Any:
        order = [axis for group in groups for axis in group]
        grouped = [math.prod(array.shape[axis] for axis in group) for group in groups[:3]]
        return array.transpose(order).reshape(grouped)

    product = _matmul(matrices(a, batch, rows, inner, columns), matrices(b, batch, inner, columns, rows))
    order = batch + rows + columns + inner
    shape = [1 if axis in sizes else max(a.shape[axis], b.shape[axis]) for axis in order]
    return product.reshape(shape).transpose(np.argsort(order))


def _matmul(a: Any, b: Any) -> Any:
    """`a @ b` in the operands' type, by BLAS if possible: that is many times faster, but has only the wider floats."""
    if a.dtype.kind in "iu":
        wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
        if np.abs(wide_a).max(initial=0) * np.abs(wide_b).max(initial=0) * a.shape[-1] < 2**53:  # so it is exact
            return (wide_a @ wide_b).astype(np.int64).astype(a.dtype)
    return a @ b
