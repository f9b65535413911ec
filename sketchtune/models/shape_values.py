"""Shape arithmetic: running a node's own formulas on small tensors whose elements are expressions of the sizes.

This is how a shape that a graph computes, by Shape, Gather, Mul, Concat and the like, reaches a Reshape as `Dim`s.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import Atom, Digit, Index, Size, Var
from sketchtune.ir.stmt import Block, Body, For, Store
from sketchtune.language.func import PrimFunc
from sketchtune.models.dims import Dim, bounds, common_factor, is_equal, is_ranged, maximum, minimum

SHAPE_ELEMENTS = 64  # in a shape, axes or pads: at most two numbers for each dimension
EXACT_FLOATS = 1 << 24  # float32 holds each whole number below this, over any power of 2


class NotFollowed(Error):
    """Arithmetic on sizes whose result is no `Dim`. Kernels can compute it, but it cannot decide a shape."""


@dataclass(frozen=True)
class Ratio:
    """A float that is `numerator / denominator`, or the nearest to that. Both round to the same whole number."""

    numerator: Any
    denominator: int = 1

    @staticmethod
    def of(numerator: Any, denominator: int = 1) -> Ratio:
        factor = math.gcd(common_factor(numerator), denominator) * (1 if denominator > 0 else -1)
        if max(map(abs, bounds(numerator // factor))) >= EXACT_FLOATS:
            raise NotFollowed("it is computed in floats, which may round it")
        return Ratio(numerator // factor, denominator // factor)

    def exactly(self) -> tuple[Any, int]:
        if self.denominator.bit_count() != 1:
            raise NotFollowed("it is computed in floats, which may round it")
        return self.numerator, self.denominator


def is_small(shape: Sequence[int]) -> bool:
    return not is_ranged(shape) and math.prod(shape) <= SHAPE_ELEMENTS


def run(func: PrimFunc, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Return a function's outputs as arrays of ints, bools, `Dim`s and `Ratio`s. Its buffers must all be small."""
    machine = _Machine({buffer: np.empty(buffer.shape, object) for buffer in (*func.buffers, *func.root.allocs)})
    machine.arrays |= {buffer: array.astype(object) for buffer, array in zip(func.buffers, inputs)}
    machine.run(func.root.body)
    return [machine.arrays[buffer] for buffer in func.buffers[len(inputs) :]]


def as_numbers(values: NDArray[Any], dtype: str) -> NDArray[Any] | None:
    """Return the values as an ordinary array, or None if one depends on a size."""
    if is_ranged(getattr(value, "numerator", value) for value in values.flat):
        return None
    numbers = [value.numerator / value.denominator if isinstance(value, Ratio) else value for value in values.flat]
    return np.array(numbers, dtype).reshape(values.shape)


def as_setting(values: NDArray[Any] | None) -> Any:
    """Return the values as nested lists of ints and `Dim`s, or None unless they are known and are whole numbers."""
    if values is None or any(isinstance(value, Ratio) and value.denominator != 1 for value in values.flat):
        return None
    return (
        np.array([getattr(value, "numerator", value) for value in values.flat], object).reshape(values.shape).tolist()
    )


class _Machine:
    def __init__(self, arrays: dict[Buffer, NDArray[Any]]) -> None:
        self.arrays = arrays
        self.variables: dict[Var, Any] = {}

    def run(self, body: Body) -> None:
        for stmt in body:
            match stmt:
                case For(var=var):
                    for self.variables[var] in range(stmt.extent):
                        self.run(stmt.body)
                case Block(definition=definition):
                    self.variables |= {var: self.value(binding) for var, binding in stmt.axis_values.items()}
                    is_first = not any(self.variables[axis.var] for axis in definition.axes if axis.reduce)
                    self.run(definition.init * is_first + definition.body)
                case Store(buffer=buffer):
                    self.arrays[buffer][self._element(buffer, stmt.indices)] = self.value(stmt.value)
                case _:
                    raise NotFollowed("it is computed under a condition")

    def value(self, expr: Expr) -> Any:
        match expr:
            case Index():
                return sum((self._atom(atom) * coefficient for atom, coefficient in expr.terms), expr.const)
            case Const(number):
                return _converted(number, expr.dtype)
            case Load(buffer, indices):
                return _converted(self.arrays[buffer][self._element(buffer, indices)], buffer.dtype)
            case Op("select" | "if_then_else", (condition, then, otherwise)):
                return self.value(then if self.value(condition) else otherwise)
            case Op("and" | "or", sides):
                return (all if expr.name == "and" else any)(map(self.value, sides))
            case Op("cast", (inner,)):
                return _converted(self.value(inner), expr.dtype)
            case Op(name, args) if name in (table := _ON_RATIOS if dtypes.is_float(args[0].dtype) else _ON_INTEGERS):
                return _converted(table[name](*map(self.value, args)), expr.dtype)
        raise NotFollowed(f"it is computed with {getattr(expr, 'name', expr)}, which is not arithmetic on sizes")

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Var):
            return Dim(atom.index) if isinstance(atom, Size) else self.variables[atom]
        if isinstance(atom, Digit):
            quotient = self.value(atom.source) // atom.divisor
            return quotient % atom.modulus if atom.modulus else quotient
        return self.value(atom.expr)

    def _element(self, buffer: Buffer, indices: Sequence[Index]) -> tuple[int, ...]:
        return tuple(operator.index(_in_range(self.value(i), size)) for i, size in zip(indices, buffer.shape))


def _converted(value: Any, dtype: str) -> Any:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise NotFollowed("it is not finite")
        value = Ratio.of(*Fraction(value).as_integer_ratio())
    if dtypes.is_float(dtype):
        if dtype in dtypes.HALVES:
            raise NotFollowed("it is computed in half floats, which may round it")
        return value if isinstance(value, Ratio) else Ratio.of(value)
    if dtype == "bool":
        return bool(value.numerator if isinstance(value, Ratio) else value)
    if isinstance(value, Ratio):
        value = (_floor(value) if value.numerator >= 0 else _ceil(value)).numerator
    if not dtypes.fits(*bounds(value), "int64" if dtype == "index" else dtype):
        raise NotFollowed(f"{value} overflows {dtype}")
    return value + 0


def _in_range(index: Any, size: Any) -> Any:
    if not 0 <= index < size:
        raise NotFollowed(f"the index {index} is outside a dimension of {size}")
    return index


def _divisor(value: Any) -> Any:
    if value == 0:
        raise NotFollowed("it is divided by 0")
    return value


def _floor(x: Ratio) -> Ratio:
    return Ratio(x.numerator // x.denominator)


def _ceil(x: Ratio) -> Ratio:
    return Ratio(-(-x.numerator // x.denominator))


def _exact(function: Callable[[Any, int, Any, int], tuple[Any, Any]]) -> Callable[[Ratio, Ratio], Ratio]:
    """Make an operation on two floats that have not been rounded, from one on their numerators and denominators."""

    def apply(x: Ratio, y: Ratio) -> Ratio:
        numerator, denominator = function(*x.exactly(), *y.exactly())
        return Ratio.of(numerator, operator.index(_divisor(denominator)))

    return apply


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge")},
    "floordiv": lambda a, b: a // _divisor(b),
    "floormod": lambda a, b: a % _divisor(b),
    "min": minimum,
    "max": maximum,
    "eq": is_equal,
    "ne": lambda a, b: not is_equal(a, b),
    "not": operator.not_,
    "in_range": _in_range,
}
_ON_RATIOS: dict[str, Callable[..., Any]] = {
    "add": _exact(lambda a, b, c, d: (a * d + c * b, b * d)),
    "sub": _exact(lambda a, b, c, d: (a * d - c * b, b * d)),
    "mul": _exact(lambda a, b, c, d: (a * c, b * d)),
    "div": _exact(lambda a, b, c, d: (a * d, b * c)),
    "floor": _floor,
    "ceil": _ceil,
}
