"""Bounds and proofs in terms of symbolic sizes, where the constant bounds of `region` say too little."""

from math import inf

from sketchtune.analysis.access import Facts
from sketchtune.analysis.region import least
from sketchtune.ir.expr import Op
from sketchtune.ir.index import Atom, Digit, Index, Opaque, Var
from sketchtune.ir.polynomials import product
from sketchtune.ir.sizes import is_size, size_of


def highest(index: Index) -> Index:
    """An expression of sizes that `index` never exceeds, while each loop stays within its symbolic extent."""

    def of(atom: Atom, coefficient: int) -> Index:
        if all(map(is_size, atom.vars)):
            return Index(0, ((atom, 1),))
        if coefficient > 0 and isinstance(atom, Var):
            return size_of(atom.extent) - 1
        if isinstance(atom, Digit) and not atom.modulus:
            return (highest(atom.source) if coefficient > 0 else -highest(-atom.source)) // atom.divisor
        return Index(atom.hi if coefficient > 0 else atom.lo)

    return sum((of(atom, coefficient) * coefficient for atom, coefficient in index.terms), Index(index.const))


def implied(fact: Index, facts: Facts, least_divisor: int = 0) -> bool:
    """Whether `fact` is at least 0 where the facts hold, with quotients multiplied out.

    A size that divides is taken to be positive, as that of a fused loop is, if its range starts at `least_divisor`.
    """
    known = tuple(dict.fromkeys(form for each in facts for form in _forms(each)))
    return any(least(form, known) >= 0 for form in _forms(fact, least_divisor))


def multiplied_out(fact: Index) -> Index:
    """An equivalent fact without quotients, as far as there is one: `i < (n + 7) // 8` is `i * 8 < n`."""
    return _forms(fact)[-1]


def _forms(fact: Index, least_divisor: float = inf) -> list[Index]:
    """A fact and those that are equivalent to it; and, where it divides by a size, those that imply it."""
    for atom, coefficient in fact.terms:
        rest = fact - Index(0, ((atom, coefficient),))
        match atom, coefficient:
            case Digit(source, divisor, None), 1:
                return [fact, *_forms(source + rest * divisor, least_divisor)]
            case Digit(source, divisor, None), -1:
                return [fact, *_forms((rest + 1) * divisor - 1 - source, least_divisor)]
            case Opaque(Op("floordiv", (Index() as source, Index() as size))), -1 if size.lo >= least_divisor:
                return [fact, *_forms(product(rest + 1, size) - 1 - source, least_divisor)]
            case Opaque(Op("floormod", (_, Index() as size))), -1 if size.lo >= least_divisor:
                return [fact, *_forms(rest + 1 - size, least_divisor)]
    return [fact]
