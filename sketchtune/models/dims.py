"""`Dim`, a size that is known only when a model is called, and arithmetic on shapes that hold such sizes.

A `Dim` is no `int`, so code that was written for fixed sizes is either right for the whole range or raises `Undecided`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import ops, polynomials
from sketchtune.ir.index import Index, Size, Symbolic
from sketchtune.ir.sizes import ranged_size
from sketchtune.language.value import Value, infix


class Undecided(Error):
    """A question about sizes whose answer is not the same all over their ranges."""

    def __init__(self, question: str, *about: int | Dim) -> None:
        super().__init__(f"{question} is not the same for all of {ranges_in(*about)}; use a narrower range or a number")


class Mismatch(Error):
    """Shapes that do not fit together, since the sizes in some of these groups are not equal at every call."""

    def __init__(self, message: str, *groups: Sequence[Any]) -> None:
        self.unequal = [(a, b) for a, *others in groups for b in others if a != b]
        if is_ranged(sizes := [size for pair in self.unequal for size in pair]):
            message += f" for all of {ranges_in(*sizes)}; narrow those ranges, give them a step, or give numbers"
        super().__init__(message)


def _arithmetic(name: str, function: Callable[[Index, Index], Index]) -> tuple[Any, Any]:
    """Make an operator and its reflection. Beside anything but a whole number, a `Dim` is a plain expression."""

    def apply(a: Any, b: Any) -> Any:
        return from_index(function(index_of(a), index_of(b))) if _are_sizes(a, b) else infix(name, a, b)

    return apply, lambda a, b: apply(b, a)


def _comparison(name: str, symbol: str, slack: Callable[[Any, Any], Any]) -> Any:
    """Make a comparison that holds where `slack` is not negative."""

    def compare(a: Dim, b: Any) -> Any:
        if not _are_sizes(b):
            return infix(name, a, b)
        lo, hi = bounds(slack(a, b))
        if lo < 0 <= hi:
            raise Undecided(f"whether {a} {symbol} {b}", a, b)
        return lo >= 0

    return compare


class Dim(Value):
    """An integer that depends on a model's sizes. Arithmetic gives an `int` where the result does not.

    `==` says whether two are equal at every size, so a dimension that may be 1 does not broadcast.
    """

    expr: Index
    depth = size = 1  # it counts as one operand toward the limits of an expression

    def __init__(self, expr: Index) -> None:
        self.expr = expr

    __add__, __radd__ = _arithmetic("add", lambda a, b: a + b)
    __sub__, __rsub__ = _arithmetic("sub", lambda a, b: a - b)
    __mul__, __rmul__ = _arithmetic("mul", polynomials.product)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", polynomials.quotient)
    __mod__, __rmod__ = _arithmetic("floormod", polynomials.remainder)
    __lt__ = _comparison("lt", "<", lambda a, b: b - a - 1)
    __le__ = _comparison("le", "<=", lambda a, b: b - a)
    __gt__ = _comparison("gt", ">", lambda a, b: a - b - 1)
    __ge__ = _comparison("ge", ">=", lambda a, b: a - b)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __eq__(self, other: Any) -> Any:
        if not _are_sizes(other):
            return infix("eq", self, other) if isinstance(other, Value) else NotImplemented
        return self.expr == index_of(other) or (hash(self) == hash(other) and bounds(self - other) == (0, 0))

    def __ne__(self, other: Any) -> Any:
        return infix("ne", self, other) if isinstance(other, Value) and not _are_sizes(other) else not self == other

    def __hash__(self) -> int:
        return hash(_at_upper_ends(self.expr))

    def __bool__(self) -> bool:
        return not is_equal(self, 0)

    def __index__(self) -> NoReturn:
        raise Undecided(f"it needs a fixed number, but {self}", self)

    __float__ = __index__

    def __repr__(self) -> str:
        return polynomials.spelt(self.expr)


def ranged(name: str, values: range) -> Any:
    """Make a size that takes these values. A step becomes a factor, which proves what the size can be divided by."""
    ranged_size(name, values)  # which refuses a bad range
    if len(values) == 1:
        return values[0]
    step = values.step
    size = Size(name if step == 1 else f"({name} // {step})", values[0] // step, values[-1] // step)
    return Dim(size.index * step + values[0] % step)


def from_index(index: Index) -> Any:
    return Dim(index) if index.terms else index.const


def index_of(size: int | Dim) -> Index:
    return size.expr if isinstance(size, Dim) else size.size if isinstance(size, Symbolic) else Index(int(size))


def dims_of(extents: Iterable[int | Dim]) -> tuple[Any, ...]:
    """Return the shape of a buffer as ints and `Dim`s."""
    return tuple(Dim(extent.size) if isinstance(extent, Symbolic) else extent for extent in extents)


def extents_of(dims: Iterable[int | Dim]) -> tuple[int, ...]:
    """Return a shape as buffers and loops hold it."""
    return tuple(Symbolic(dim.expr) if isinstance(dim, Dim) else dim for dim in dims)


def is_ranged(shape: Iterable[object]) -> bool:
    return any(isinstance(size, Dim | Symbolic) for size in shape)


def sizes_in(*dims: int | Dim) -> list[Size]:
    found = {var for dim in dims for var in index_of(dim).vars if isinstance(var, Size)}
    return sorted(found, key=lambda size: size.name)


def ranges_in(*dims: int | Dim) -> str:
    """Spell out the ranges of the sizes that these depend on, for a message."""
    return " and ".join(f"{size.name} in {size.lo}..{size.hi}" for size in sizes_in(*dims))


def bounds(size: int | Dim) -> tuple[int, int]:
    """Return the least and the greatest value of a size."""
    return polynomials.bounds(size.expr) if isinstance(size, Dim) else (size, size)


def is_equal(a: int | Dim, b: int | Dim) -> bool:
    """Whether two sizes are always equal, or else never."""
    lo, hi = bounds(a - b)
    if lo < hi and lo <= 0 <= hi:
        raise Undecided(f"whether {a} equals {b}", a, b)
    return lo == hi == 0


def minimum(a: Any, b: Any) -> Any:
    lo, hi = bounds(a - b)
    return a if hi <= 0 else b if lo >= 0 else Dim(ops.index(ops.op("min", index_of(a), index_of(b))))


def maximum(a: Any, b: Any) -> Any:
    lo, hi = bounds(a - b)
    return a if lo >= 0 else b if hi <= 0 else Dim(ops.index(ops.op("max", index_of(a), index_of(b))))


def common_factor(*sizes: int | Dim) -> int:
    """Return the greatest number that divides every coefficient of these sizes."""
    indices = list(map(index_of, sizes))
    return math.gcd(*(index.const for index in indices), *(c for index in indices for _, c in index.terms))


def reshaped_element(at: Sequence[Index], shape: Sequence[Any], source: Sequence[Any]) -> tuple[Index, ...]:
    """Return the element of `source` that a reshape puts at this place in `shape`.

    Dimensions are matched in groups of equal size, so a ranged one is a stride or a divisor only within its own group.
    """
    if 0 in source:  # an empty tensor is never read
        return (Index(0),) * len(source)
    places = [(i, size) for i, size in zip(at, shape, strict=True) if size != 1]
    ends = {math.prod(size for _, size in places[:end]): end for end in range(len(places) + 1)}
    indices: list[Index] = []
    start = 0
    for stop in range(1, len(source) + 1):
        end = len(places) if stop == len(source) else ends.get(math.prod(source[:stop]))
        if end is not None:
            flat = Index(0)
            for i, size in places[start:end]:
                flat = ops.index(ops.op("mul", flat, index_of(size))) + i
            indices += _unravelled(flat, source[len(indices) : stop])
            start = end
    return tuple(indices)


def _unravelled(flat: Index, shape: Sequence[Any]) -> list[Index]:
    indices = []
    for dim, size in enumerate(shape):
        stride = math.prod(shape[dim + 1 :])
        place = ops.index(ops.op("floordiv", flat, index_of(stride)))
        is_outermost = all(outer == 1 for outer in shape[:dim]) and size != 1
        indices.append(place if is_outermost else ops.index(ops.op("floormod", place, index_of(size))))
    return indices


def _are_sizes(*values: object) -> bool:
    return all(isinstance(value, Dim | int | np.integer) for value in values)


@lru_cache(maxsize=4096)
def _at_upper_ends(index: Index) -> int:
    return int(polynomials.evaluated(index, {size: size.hi for size in index.vars}))
