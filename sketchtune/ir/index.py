"""Index algebra: every index is a constant plus (atom, coefficient) terms.

Arithmetic keeps that form, so there is no simplifier. It is exact (no overflow), and `//` and `%` round as Python's do.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import gcd, sqrt
from typing import Any, TypeAlias


class Var:
    """A variable in `range(extent)`. Variables are told apart by identity; the name is a hint for the printer."""

    __slots__ = ("extent", "hi", "index", "name", "vars")
    lo = 0

    def __init__(self, name: str, extent: int) -> None:
        self.name = name
        self.extent = extent
        self.hi = max(extent - 1, 0)
        self.vars = frozenset([self])
        self.index = Index(0, ((self, 1),))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Digit:
    """`source // divisor % modulus`, or the bare quotient if there is no modulus."""

    source: Index
    divisor: int
    modulus: int | None

    @property
    def lo(self) -> int:
        return 0 if self.modulus else self.source.lo // self.divisor

    @property
    def hi(self) -> int:
        return self.modulus - 1 if self.modulus else self.source.hi // self.divisor

    @property
    def vars(self) -> frozenset[Var]:
        return self.source.vars

    def of(self, source: Index) -> Index:
        """Apply this digit's divisor and modulus to another source."""
        quotient = source // self.divisor
        return quotient % self.modulus if self.modulus else quotient

    def __repr__(self) -> str:
        return f"(({self.source}) // {self.divisor}" + (f" % {self.modulus})" if self.modulus else ")")


@dataclass(frozen=True, slots=True)
class Opaque:
    """Any other integer expression, with its range. If it loads from a buffer, `vars` holds `MEMORY`."""

    expr: Any  # an `Expr`, which the algebra only compares
    lo: int = field(compare=False)
    hi: int = field(compare=False)
    vars: frozenset[Var] = field(compare=False, repr=False)


Atom: TypeAlias = Var | Digit | Opaque
Term: TypeAlias = tuple[Atom, int]


class Index:
    """`const + sum(atom * coefficient)`, between `lo` and `hi`. Terms keep their written order; equality ignores it."""

    __slots__ = ("_hash", "_vars", "const", "hi", "lo", "terms")
    dtype = "index"

    def __init__(self, const: int, terms: tuple[Term, ...] = ()) -> None:
        lo = hi = const
        for atom, coefficient in terms:
            if coefficient > 0:
                lo += coefficient * atom.lo
                hi += coefficient * atom.hi
            else:
                lo += coefficient * atom.hi
                hi += coefficient * atom.lo
        self.const = const
        self.terms = terms
        self.lo = lo
        self.hi = hi
        self._hash: int | None = None
        self._vars: frozenset[Var] | None = None

    @property
    def vars(self) -> frozenset[Var]:
        if self._vars is None:
            self._vars = frozenset().union(*[atom.vars for atom, _ in self.terms])
        return self._vars

    @property
    def atom(self) -> Atom | None:
        """The single atom that this index consists of, with coefficient 1 and no constant; otherwise None."""
        if self.const == 0 and len(self.terms) == 1 and self.terms[0][1] == 1:
            return self.terms[0][0]
        return None

    def coefficient(self, atom: Atom) -> int:
        for other, coefficient in self.terms:
            if other is atom or other == atom:
                return coefficient
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index) or self.const != other.const or len(self.terms) != len(other.terms):
            return False
        return self.terms == other.terms or dict(self.terms) == dict(other.terms)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.const, frozenset(self.terms)))
        return self._hash

    def __repr__(self) -> str:
        parts = [f"{atom}" if coefficient == 1 else f"{atom} * {coefficient}" for atom, coefficient in self.terms]
        return " + ".join([*parts, str(self.const)] if self.const or not parts else parts)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.const + other, self.terms) if other else self
        if not self.terms or not other.terms:
            return other + self.const if other.terms else self + other.const
        return linear(self.const + other.const, self.terms + other.terms)

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return self + -other
        return linear(self.const - other.const, [*self.terms, *[(atom, -c) for atom, c in other.terms]])

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index(self.const * factor, tuple([(atom, c * factor) for atom, c in self.terms]) if factor else ())

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        if divisor < 0:
            return -self // -divisor
        if divisor == 1:
            return self
        whole, rest = self._divide(divisor)
        if rest.lo // divisor == rest.hi // divisor:
            return whole + rest.lo // divisor
        if carried := rest._common_factor(divisor):
            factor, high, _ = carried
            return whole + high // (divisor // factor)
        if isinstance(digit := rest.atom, Digit):
            if digit.modulus is None:
                return whole + digit.source // (digit.divisor * divisor)
            if digit.modulus % divisor == 0:
                return whole + digit.source // (digit.divisor * divisor) % (digit.modulus // divisor)
        return whole + Index(0, ((Digit(rest, divisor, None), 1),))

    def __mod__(self, modulus: int) -> Index:
        if modulus < 0:
            return -(-self % -modulus)
        _, rest = self._divide(modulus)
        if rest.lo // modulus == rest.hi // modulus:
            return rest - rest.lo // modulus * modulus
        if carried := rest._common_factor(modulus):
            factor, high, low = carried
            return high % (modulus // factor) * factor + low
        if isinstance(digit := rest.atom, Digit):
            if digit.modulus is None:
                return Index(0, ((Digit(digit.source, digit.divisor, modulus), 1),))
            if digit.modulus % modulus == 0:
                return digit.source // digit.divisor % modulus
        return Index(0, ((Digit(rest, 1, modulus), 1),))

    def _divide(self, divisor: int) -> tuple[Index, Index]:
        """Split into `whole * divisor + rest`, where `whole` takes every term that divides evenly."""
        whole = tuple([(atom, c // divisor) for atom, c in self.terms if c % divisor == 0])
        rest = tuple([(atom, c) for atom, c in self.terms if c % divisor])
        return Index(self.const // divisor, whole), Index(self.const % divisor, rest)

    def _common_factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """Find a `factor` of `divisor` such that `self == high * factor + low` with `low` in `range(factor)`."""
        factor = divisor
        for coefficient in sorted((abs(c) for atom, c in self.terms if atom.lo != atom.hi), reverse=True):
            factor = gcd(factor, coefficient)
            if factor == 1:
                break
            high, low = self._divide(factor)
            if (carry := low.lo // factor) == low.hi // factor:
                return factor, high + carry, low - carry * factor
        return None


def linear(const: int, terms: Iterable[Term]) -> Index:
    """The normal form of a sum: like terms are gathered, and neighbouring digits of one number joined again."""
    gathered: dict[Atom, int] = {}
    for atom, coefficient in terms:
        gathered[atom] = gathered.get(atom, 0) + coefficient
    kept = [(atom, c) for atom, c in gathered.items() if c]
    digits = [(atom, c) for atom, c in kept if type(atom) is Digit]
    for low, weight in digits:
        for high, high_weight in digits:
            if low.modulus and high_weight == weight * low.modulus and (joined := _join(high, low, low.modulus)):
                others = [(atom, c) for atom, c in kept if atom is not low and atom is not high]
                joined *= weight
                return linear(const + joined.const, [*others, *joined.terms])
    return Index(const, tuple(kept))


def _join(high: Digit, low: Digit, base: int) -> Index | None:
    """`high * base + low` as one digit, if `high` is the digit just above `low`."""
    if high.divisor != low.divisor * base or high.source != low.source:
        return None
    return Digit(low.source, low.divisor, high.modulus and high.modulus * base).of(low.source)


def ravel(indices: Iterable[Index], shape: Iterable[int]) -> Index:
    """The position of an element in row-major order."""
    position = ZERO
    for index, extent in zip(indices, shape, strict=True):
        position = position * extent + index
    return position


def unravel(position: Index, shape: tuple[int, ...]) -> tuple[Index, ...]:
    """The element at a position in row-major order."""
    indices, stride = [], 1
    for extent in reversed(shape[1:]):
        indices.append(position // stride % extent)
        stride *= extent
    return (position // stride, *reversed(indices)) if shape else ()


ZERO = Index(0)


def value_of(var: Var) -> Index:
    """A variable as an index, or 0 if it takes no other value and so may have no loop."""
    return var.index if var.extent > 1 else ZERO


# A pseudo-variable among the `vars` of an index that loads. Such an index may differ between any two of its uses.
MEMORY = Var("memory", 1)


class Symbolic(int):
    """An extent that is an expression of sizes. As a number it is the greatest value that it can take.

    Ranges computed from it therefore hold for every size. Without a range for each size, it is `BOUND`, which no real
    size reaches. Arithmetic and comparisons act on the number, so compute on `size` wherever the size itself is meant.
    """

    BOUND = 1 << 62
    size: Index

    def __new__(cls, size: Index) -> Symbolic:
        is_bounded = all(var.extent < cls.BOUND for var in size.vars)
        self = super().__new__(cls, min(max(size.hi, 0), cls.BOUND) if is_bounded else cls.BOUND)
        self.size = size
        return self

    def __repr__(self) -> str:
        return repr(self.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbolic, (self.size,)


class Padded(Var):
    """A loop or an axis whose extent is the upper end of a size. In a call, only its first `size` values are real."""

    __slots__ = ("size",)

    def __init__(self, name: str, extent: int, size: Index) -> None:
        super().__init__(name, extent)
        self.size = size


def real_extent(var: Var) -> Index:
    return var.size if isinstance(var, Padded) else Index(var.extent)


# One schedule serves the sizes down to this fraction of its upper end, and a variant those below. It loses little.
SPAN = 8


class Size(Var):
    """A size that is not known yet. If it has a range, from `lo` to `hi` inclusive, each call gives it a value."""

    __slots__ = ("lo", "step")

    def __init__(self, name: str, lo: int = 0, hi: int = Symbolic.BOUND - 1, step: int = 1) -> None:
        self.lo, self.step = lo, step
        super().__init__(name, hi + 1)

    @property
    def has_range(self) -> bool:
        return self.extent < Symbolic.BOUND

    @property
    def values(self) -> range:
        return range(self.lo, self.hi + 1, self.step)

    @property
    def usual(self) -> int:
        """The value to time at: the geometric mean of those that one schedule serves; odd, so that tails show."""
        middle = sqrt(max(self.lo, self.hi / SPAN) * self.hi)
        value = self.values[max(round((middle - self.lo) / self.step), 0)]
        return value | 1 if value | 1 in self.values else value
