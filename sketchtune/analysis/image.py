"""A tuple of indices as a map from loop variables: its exact image, its inverse, and in which loops it is injective.

All three first undo splits and fuses by changes of variable, until the indices are plain sums again.
"""

from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from itertools import permutations
from math import prod

from sketchtune.analysis.access import Facts
from sketchtune.analysis.symbolic import implied
from sketchtune.ir import ops
from sketchtune.ir.expr import Op
from sketchtune.ir.index import MEMORY, ZERO, Digit, Index, Opaque, Var, unravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import is_fixed

# Each change of variable undoes one split or one fuse. Past this many, they are going in circles.
MAX_CHANGES = 64


@dataclass(frozen=True, slots=True)
class Image:
    """The points in the box of `starts` and `sizes` that satisfy the facts."""

    starts: tuple[Index, ...]
    sizes: tuple[int, ...]
    point: tuple[Var, ...]  # stands for the offsets from `starts`
    facts: Facts

    def conditions(self, coordinates: Sequence[Index]) -> Facts:
        """Return the facts that hold exactly if the point at these coordinates is in the image."""
        offsets = [coordinate - start for coordinate, start in zip(coordinates, self.starts, strict=True)]
        inside = [end for offset, size in zip(offsets, self.sizes) for end in (offset, size - 1 - offset)]
        return (*inside, *Rewrite(dict(zip(self.point, offsets))).indices(self.facts))


def image(indices: Sequence[Index], facts: Facts, inner: AbstractSet[Var]) -> Image | None:
    """Return the exact points that `indices` reach over the `inner` loops, given the facts; None if they are no box."""
    facts = _without_idle(facts, inner, indices)
    indices, facts, inner = _straighten(tuple(indices), facts, inner, len(indices))
    moving = [_part(index, inner) for index in indices]
    used = [atom for part in moving for atom, _ in part.terms]
    if any(MEMORY in index.vars for index in indices) or len(set(used)) < len(used) or not all(map(_is_dense, moving)):
        return None
    point = tuple(Var("offset", part.hi - part.lo + 1) for part in moving)
    kept = []
    for fact in _without_idle(facts, inner, indices):
        for part, offset in zip(moving, point):
            if part.terms and (times := fact.coefficient(part.terms[0][0]) // part.terms[0][1]):
                fact += (offset.index + part.lo - part) * times
        if _part(fact, inner).terms:
            return None
        kept.append(fact)
    drop_units = Rewrite({var: ZERO for var in inner if var.extent == 1})
    starts = drop_units.indices(tuple(index - part + part.lo for index, part in zip(indices, moving)))
    return Image(starts, tuple(var.extent for var in point), point, drop_units.indices(tuple(kept)))


def _without_idle(facts: Facts, inner: AbstractSet[Var], indices: Sequence[Index]) -> Facts:
    """Eliminate from the facts each loop that no index uses and that can only make them fail, by setting it to 0."""
    if not facts:
        return facts
    helpful = [atom for fact in facts for atom, c in fact.terms if c > 0 or not isinstance(atom, Var)]
    idle = set(inner).difference(*(index.vars for index in indices), *(atom.vars for atom in helpful))
    return tuple(fact for fact in Rewrite(dict.fromkeys(idle, ZERO)).indices(facts) if fact.lo < 0)


def inverse(indices: Sequence[Index], inner: Sequence[Var], coordinates: Sequence[Index]) -> dict[Var, Index] | None:
    """Solve `indices == coordinates` for the `inner` variables. The coordinates must be in the image."""
    count = len(indices)
    forms, _, loops = _straighten((*indices, *(var.index for var in inner)), (), set(inner), count)
    values = {var: ZERO for var in loops if var.extent == 1}
    for form, coordinate in zip(forms, coordinates):
        part = _part(form, loops)
        offset, stride = coordinate - Rewrite(values).index(form - part) - part.lo, 1
        terms = sorted(part.terms, key=lambda term: abs(term[1]))
        for atom, step in terms:
            if not isinstance(atom, Var) or abs(step) != stride or atom in values:
                return None
            digit = offset // stride if atom is terms[-1][0] else offset // stride % atom.extent
            values[atom] = digit if step > 0 else atom.hi - digit
            stride *= atom.extent
    return dict(zip(inner, Rewrite(values).indices(forms[count:]))) if len(values) == len(loops) else None


def injective_in(indices: Sequence[Index], facts: Facts, inner: Sequence[Var]) -> set[Var]:
    """The `inner` loops in which `indices` are injective: with outer loops fixed, the indices determine them."""
    indices = [index for index in indices if MEMORY not in index.vars]
    if any(type(atom) is Opaque for index in indices for atom, _ in index.terms):
        indices = _decoded(indices, facts)
    moving = set(inner)
    if not _undecodable(indices, {var for var in inner if var.extent > 1}):
        return moving
    # An outer loop that shares a digit or a guard with an inner one takes part, as one more value that is known.
    mixed = [*(digit.source for digit in _digits(indices)), *facts]
    outer = {v: None for index in mixed if index.vars & moving for v in _ordered_vars(index) if v not in moving}
    best: set[Var] = set()
    # Straightening the outer loops too can bend the indices again, as when a fused loop was split, so it is tried last.
    attempts = [(outer, len(indices)), ({}, len(indices)), (outer, len(indices) + len(outer))]
    for extra, guiding in attempts if outer else attempts[:1]:
        known = (*indices, *(var.index for var in extra))
        forms, _, unknown = _straighten((*known, *(var.index for var in inner)), facts, {*inner, *extra}, guiding)
        unknown = _undecodable(forms[: len(known)], {var for var in unknown if var.extent > 1})
        best |= {var for var, form in zip(inner, forms[len(known) :]) if form.vars.isdisjoint(unknown)}
        if len(best) == len(moving):
            break
    return best


def _decoded(indices: list[Index], facts: Facts) -> list[Index]:
    """Add what the indices give away by a size: `x // n` and `x % n` give x; `a * n + b` gives a and b, if b < n."""
    known = {Index(0, ((i.terms[0][0], 1),)) if len(i.terms) == 1 else i: None for i in indices}
    count = 0
    while count < len(known):
        count = len(known)
        for index in list(known):
            match index.atom:
                case Opaque(Op("floormod", (Index() as whole, Index() as size))) if is_fixed(size):
                    known |= {whole: None} if ops.op("floordiv", whole, size) in known else {}
                case Digit(source, divisor, int(modulus)) if source // divisor // modulus in known:
                    known[source // divisor] = None
            for atom, weight in index.terms:
                low = index - Index(0, ((atom, weight),))
                if isinstance(atom, Opaque) and low.hi - low.lo < weight:
                    known |= {Index(0, ((atom, 1),)): None, low: None}
                if isinstance(atom, Opaque) and isinstance(atom.expr, Op) and atom.expr.name == "mul":
                    for high, size in permutations(map(ops.index, atom.expr.args)):
                        if is_fixed(size) and weight > 0 and low.lo >= 0 and implied(size - 1 - low // weight, facts):
                            known |= {high: None, low: None}
    return list(known)


def _undecodable(forms: Sequence[Index], unknown: set[Var]) -> set[Var]:
    """The variables that the sums leave open. One is determined if its step exceeds all smaller terms together."""
    count = None
    while count != len(unknown):
        count = len(unknown)
        for form in forms:
            terms = sorted(_part(form, unknown).terms, key=lambda term: abs(term[1]))
            while terms and abs(terms[-1][1]) > sum(abs(c) * (atom.hi - atom.lo) for atom, c in terms[:-1]):
                atom, _ = terms.pop()
                if isinstance(atom, Var):
                    unknown.discard(atom)
    return unknown


def _straighten(
    forms: tuple[Index, ...], facts: Facts, inner: AbstractSet[Var], guiding: int
) -> tuple[tuple[Index, ...], Facts, set[Var]]:
    """Substitute the inner variables, one to one, to absorb the facts and the digits of the first `guiding` forms."""
    inner, evenly = set(inner), True
    for _ in range(MAX_CHANGES):
        change = _absorb_guard(facts, inner) if evenly else None
        if not change:
            digits = [digit for digit in _digits([*forms[:guiding], *facts]) if not digit.vars.isdisjoint(inner)]
            change = _open_digit(digits, inner, True)
            if not change:  # As a last resort, take a variable apart unevenly; that guard must then stay.
                change, evenly = _open_digit(digits, inner, False), False
                facts += tuple(var.hi - value for var, value in change.items())
            if not change:
                break
        rewrite = Rewrite(change)
        forms, facts = rewrite.indices(forms), tuple(fact for fact in rewrite.indices(facts) if fact.lo < 0)
        inner = inner.difference(change).union(*(value.vars for value in change.values()))
    return forms, facts, inner


def _absorb_guard(facts: Facts, inner: set[Var]) -> dict[Var, Index] | None:
    for fact in facts:
        counter = -_part(fact, inner)
        if (rest := fact + counter).lo == rest.hi >= 0 and (change := _unsplit(counter, rest.lo + 1)):
            return change
    return None


def _open_digit(digits: list[Digit], inner: set[Var], evenly: bool) -> dict[Var, Index]:
    for digit in digits:
        source = _part(digit.source, inner)
        if isinstance(var := source.atom, Var):
            base = digit.divisor if digit.divisor > 1 else digit.modulus
            if base and base < var.extent and (var.extent % base == 0 or not evenly):
                return {var: Var("high", -(-var.extent // base)).index * base + Var("low", base).index}
        elif (rest := digit.source - source).lo == rest.hi == 0 and (change := _unsplit(source, source.hi + 1)):
            return change
    return {}


def _unsplit(counter: Index, limit: int) -> dict[Var, Index] | None:
    """If `counter` is the row-major position of its variables, express them as digits of one variable below `limit`."""
    terms = sorted(counter.terms, key=lambda term: -term[1])
    loops = [atom for atom, _ in terms if isinstance(atom, Var)]
    extents = tuple(var.extent for var in loops)
    if not terms or len(loops) < len(terms) or any(c != prod(extents[i + 1 :]) for i, (_, c) in enumerate(terms)):
        return None
    return dict(zip(loops, unravel(Var("joined", min(limit, prod(extents))).index, extents)))


def _part(index: Index, inner: AbstractSet[Var]) -> Index:
    """The terms of `index` that move with the inner loops."""
    return Index(0, tuple([(a, c) for a, c in index.terms if (a.lo or a.hi) and not a.vars.isdisjoint(inner)]))


def _is_dense(part: Index) -> bool:
    reach = 1
    for atom, step in sorted(part.terms, key=lambda term: abs(term[1])):
        if not isinstance(atom, Var) or abs(step) > reach:
            return False
        reach += abs(step) * atom.hi
    return True


def _digits(indices: Sequence[Index]) -> Iterator[Digit]:
    """Every digit in `indices`, inner ones first."""
    for index in indices:
        for atom, _ in index.terms:
            if isinstance(atom, Digit):
                yield from _digits([atom.source])
                yield atom


def _ordered_vars(index: Index) -> Iterator[Var]:
    for source in (index, *(digit.source for digit in _digits([index]))):
        yield from (atom for atom, _ in source.terms if isinstance(atom, Var))
