"""Arithmetic on expressions of sizes, in a normal form that products keep, and exact answers about their values.

An expression is a polynomial whose factors are `Size`s, and quotients, remainders, minima and maxima of expressions.
It is held as an `Index`, with an atom for each monomial.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np

from sketchtune.ir import ops
from sketchtune.ir.expr import Op
from sketchtune.ir.index import Atom, Digit, Index, Opaque, Size, Var, linear

MAX_POINTS = 1 << 22  # at which an expression is tried, in some 10 ms; past that, intervals have to bound it

Monomial: TypeAlias = tuple[Atom, ...]  # its factors, sorted; the constant term has none

_UFUNCS = {"mul": np.multiply, "floordiv": np.floor_divide, "floormod": np.mod, "min": np.minimum, "max": np.maximum}


def evaluated(index: Index, values: Mapping[Any, Any]) -> Any:
    """Return an expression of sizes at these values of them, which may be arrays."""

    def of(atom: Atom) -> Any:
        if isinstance(atom, Var):
            return values[atom]
        if isinstance(atom, Digit):
            whole = evaluated(atom.source, values) // atom.divisor
            return whole % atom.modulus if atom.modulus else whole
        with np.errstate(divide="ignore"):  # it gives 0, as a kernel does
            return _UFUNCS[atom.expr.name](*(evaluated(arg, values) for arg in atom.expr.args))

    return sum((of(atom) * coefficient for atom, coefficient in index.terms), index.const)


def values_of(index: Index) -> range:
    """Return the shortest range that the form of an expression shows to hold all its values."""
    lo, hi = bounds(index)
    return range(lo, hi + 1, math.gcd(*(coefficient for _, coefficient in index.terms)) or 1)


@lru_cache(maxsize=4096)
def bounds(index: Index) -> tuple[int, int]:
    """Return the least and the greatest value of an expression. They are exact unless that takes over `MAX_POINTS`.

    Every value of each size is tried, or only its two ends where the expression is linear in it.
    """
    curved: set[Var] = set()
    for monomial in _polynomial(index):
        curved.update(*(atom.vars for atom, n in Counter(monomial).items() if n > 1 or not isinstance(atom, Var)))
    sizes = [var for var in index.vars if isinstance(var, Size)]
    tried = {size: size.values if size in curved else (size.lo, size.hi) for size in sizes}
    is_exact = all(isinstance(atom, Var) for atom, _ in index.terms)
    may_overflow = any(max(-atom.lo, atom.hi) * abs(c) >> 56 for atom, c in index.terms)
    if is_exact or may_overflow or math.prod(map(len, tried.values())) > MAX_POINTS:
        return index.lo, index.hi
    values = evaluated(Index(0, index.terms), dict(zip(tried, np.ix_(*map(np.array, tried.values())))))
    return int(values.min()) + index.const, int(values.max()) + index.const


def _factors(atom: Atom) -> Monomial:
    match atom:
        case Opaque(Op("mul", (Index(atom=a), Index(atom=b)))) if a and b:
            return _factors(a) + _factors(b)
    return (atom,)


def _polynomial(index: Index) -> dict[Monomial, int]:
    return {_factors(atom): c for atom, c in index.terms} | ({(): index.const} if index.const else {})


def _term(factors: Iterable[Atom], coefficient: int) -> Index:
    parts = (Index(0, ((atom, 1),)) for atom in sorted(factors, key=repr))
    return reduce(lambda a, b: ops.index(ops.op("mul", a, b)), parts, Index(1)) * coefficient


def product(a: Index, b: Index) -> Index:
    if not a.terms or not b.terms:
        return b * a.const if b.terms else a * b.const
    return _expanded(a, b)


@lru_cache(maxsize=4096)
def _expanded(a: Index, b: Index) -> Index:
    terms = [_term(x + y, c * d) for x, c in _polynomial(a).items() for y, d in _polynomial(b).items()]
    return linear(sum(term.const for term in terms), (pair for term in terms for pair in term.terms))


def quotient(a: Index, b: Index) -> Index:
    if b.terms:
        return _exact_quotient(a, b) or ops.index(ops.op("floordiv", a, b))
    for atom, coefficient in a.terms:
        if isinstance(atom, Digit) and not atom.modulus and coefficient == 1 and b.const > 1:
            # Quotients are not nested, so that two strides of 2 give the size that a stride of 4 does.
            others = a - Index(0, ((atom, 1),))
            return quotient(atom.source + others * atom.divisor, b * atom.divisor)
    return a // b.const


def remainder(a: Index, b: Index) -> Index:
    return a % b.const if not b.terms else Index(0) if _exact_quotient(a, b) else ops.index(ops.op("floormod", a, b))


def _exact_quotient(a: Index, b: Index) -> Index | None:
    """Divide polynomials by long division. The result is None if something remains."""

    def leading(index: Index) -> tuple[Counter[Atom], int]:
        monomial, coefficient = max(_polynomial(index).items(), key=lambda term: (len(term[0]), *map(repr, term[0])))
        return Counter(monomial), coefficient

    whole, (divisor, scale) = Index(0), leading(b)
    while a.terms or a.const:
        factors, coefficient = leading(a)
        if not divisor <= factors or coefficient % scale:
            return None
        term = _term((factors - divisor).elements(), coefficient // scale)
        whole, a = whole + term, a - product(term, b)
    return whole


def spelt(index: Index) -> str:
    def grouped(part: Index) -> str:
        return spelt(part) if not part.terms or isinstance(part.atom, Var) else f"({spelt(part)})"

    def factor(atom: Atom) -> str:
        if isinstance(atom, Var):
            return atom.name
        if isinstance(atom, Digit):
            steps = f" // {atom.divisor}" * (atom.divisor > 1) + f" % {atom.modulus}" * bool(atom.modulus)
            text = grouped(atom.source) + steps
        elif symbol := {"floordiv": "//", "floormod": "%"}.get(atom.expr.name):
            text = f" {symbol} ".join(map(grouped, atom.expr.args))
        else:
            return f"{atom.expr.name}({', '.join(map(spelt, atom.expr.args))})"
        return text if index.atom == atom else f"({text})"

    terms = (
        " -+"[1 + (c > 0)] + " " + " * ".join([str(abs(c))] * (abs(c) != 1 or not factors) + [*map(factor, factors)])
        for factors, c in _polynomial(index).items()
    )
    return " ".join(terms).removeprefix("+ ") or "0"
