"""The operators on whole arrays, and how each carries magnitudes along."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sketchtune.ir import dtypes


class Number(NamedTuple):
    """Values, and for each the scale of its rounding error. None stands for the values' own absolute values."""

    value: Any
    magnitude: Any = None


def _erf(x: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


FUNCTIONS: dict[str, Any] = {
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
    "not": np.logical_not,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "pow": np.power,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
}

# How far the result `y` moves with each argument, up to sign.
_SLOPES: dict[str, Callable[..., Sequence[Any]]] = {
    "div": lambda y, a, b: (1 / b, y / b),
    "floormod": lambda y, a, b: (1, np.floor(a / b)),
    "pow": lambda y, a, b: (b * y / a, y * np.log(np.abs(a))),
    "exp": lambda y, x: (y,),
    "log": lambda y, x: (1 / x,),
    "sqrt": lambda y, x: (0.5 / y,),
    "rsqrt": lambda y, x: (0.5 * y / x,),
    "tanh": lambda y, x: (1 - y * y,),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * np.exp(-x * x),),
    "sin": lambda y, x: (1,),
    "cos": lambda y, x: (1,),
}


def magnitude_of(number: Number) -> Any:
    return np.abs(number.value) if number.magnitude is None else number.magnitude


def excess(number: Number) -> Any:
    """By how much a magnitude exceeds its value. An infinity or a NaN is taken as exact."""
    return 0.0 if number.magnitude is None else np.fmax(number.magnitude - np.abs(number.value), 0.0)


def compute(name: str, args: Sequence[Number], magnitudes: bool) -> Number:
    values = [arg.value for arg in args]
    result = FUNCTIONS[name](*values)
    if not magnitudes or result.dtype.kind != "f":
        return Number(result)
    if name in ("add", "sub"):
        return Number(result, magnitude_of(args[0]) + magnitude_of(args[1]))
    if name in _SLOPES:
        # `fmax` drops the NaN of 0 * inf: exp(-inf) is exactly 0.
        moves = [np.fmax(np.abs(s) * magnitude_of(arg), 0.0) for s, arg in zip(_SLOPES[name](result, *values), args)]
        return Number(result, sum(moves, np.abs(result)))
    if all(arg.magnitude is None for arg in args):
        return Number(result)
    if name == "mul":
        return Number(result, magnitude_of(args[0]) * magnitude_of(args[1]))
    if name in ("min", "max"):
        return Number(result, np.abs(result) + np.maximum(excess(args[0]), excess(args[1])))
    return Number(result, args[0].magnitude if name in ("neg", "abs") else None)


def convert(number: Number, source: str, target: str, wide: bool) -> Number:
    """A cast. When floats are held wide, one that narrows still rounds, and one that widens changes nothing."""
    if wide and dtypes.is_float(source) and dtypes.is_float(target) and dtypes.bits(target) > dtypes.bits(source):
        return number
    value = np.asarray(number.value).astype(held_as(target, False)).astype(held_as(target, wide), copy=False)
    return Number(value, number.magnitude if dtypes.is_float(target) else None)


def held_as(dtype: str, wide: bool) -> np.dtype[Any]:
    return dtypes.numpy("int64" if dtype == "index" else "float64" if wide and dtypes.is_float(dtype) else dtype)


def choose(condition: Any, then: Number, otherwise: Number) -> Number:
    value = np.where(condition, then.value, otherwise.value)
    if then.magnitude is None and otherwise.magnitude is None:
        return Number(value)
    return Number(value, np.where(condition, magnitude_of(then), magnitude_of(otherwise)))


def identity(fold: str, dtype: np.dtype[Any]) -> Any:
    """The value that a fold ignores."""
    if fold not in ("min", "max"):
        return np.asarray(FUNCTIONS[fold].identity).astype(dtype)
    lo, hi = (-math.inf, math.inf) if dtypes.is_float(dtype.name) else dtypes.limits(dtype.name)
    return dtype.type(hi if fold == "min" else lo)


def fold_axes(fold: str, factors: Sequence[Number], sizes: dict[int, int], rank: int, magnitudes: bool) -> Number:
    """The fold of the product of one or two factors over some axes, which stay in the shape with length 1."""

    def run(name: str, arrays: Sequence[Any]) -> Any:
        arrays = [np.reshape(array, np.shape(array) or (1,) * rank) for array in arrays]
        if len(arrays) == 2:
            return _sum_of_products(arrays[0], arrays[1], sizes)
        whole = np.broadcast_to(arrays[0], [sizes.get(axis, size) for axis, size in enumerate(arrays[0].shape)])
        return FUNCTIONS[name].reduce(whole, tuple(sizes), whole.dtype, keepdims=True)

    result = run(fold, [factor.value for factor in factors])
    if not magnitudes or result.dtype.kind != "f":
        return Number(result)
    if fold in ("add", "mul"):
        return Number(result, run(fold, list(map(magnitude_of, factors))))
    return Number(result, np.abs(result) + run("max", [excess(factors[0])]))


def _sum_of_products(a: Any, b: Any, sizes: dict[int, int]) -> Any:
    """`(a * b).sum(axes)` as one batched matrix product, so that `a * b` is never formed."""
    for axis, size in sizes.items():
        if b.shape[axis] < size:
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
    if a.dtype.name in dtypes.HALVES:
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)
    if a.dtype.kind in "iu":
        wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
        if np.abs(wide_a).max(initial=0) * np.abs(wide_b).max(initial=0) * a.shape[-1] < 2**53:  # so it is exact
            return (wide_a @ wide_b).astype(np.int64).astype(a.dtype)
    return a @ b
