"""Conservative bounds: the range of an index given some facts, and the footprint of accesses below a loop."""

from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from math import gcd

from sketchtune.analysis.access import Access, Facts
from sketchtune.ir.expr import Buffer, Region
from sketchtune.ir.index import MEMORY, ZERO, Atom, Digit, Index, Size, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite

Span = tuple[Index, int]  # a start and a size

# How many facts one proof may chain. Three covers a loop split twice unevenly inside a padded tile.
PROOF_DEPTH = 3
# Boxes that one search may look at. Halving ten variables of 2^20 values down to a point takes 400.
_SEARCH_STEPS = 2000


def least(index: Index, facts: Facts, depth: int = PROOF_DEPTH) -> int:
    """A lower bound on `index` where the facts hold."""
    if not facts or not depth or index.lo == index.hi:
        return index.lo
    best = index.const + sum(c * _end(atom, c > 0, facts, depth) for atom, c in index.terms)
    for position, fact in enumerate(facts):
        if index.vars.isdisjoint(fact.vars):
            continue
        shared = [(abs(c), abs(own)) for a, c in fact.terms if a.lo < a.hi and (own := index.coefficient(a)) * c > 0]
        if shared:
            scale, times = max(shared)
            rest = least(index * scale - fact * times, facts[:position] + facts[position + 1 :], depth - 1)
            best = max(best, -(-rest // scale))
    return best


def greatest(index: Index, facts: Facts, depth: int = PROOF_DEPTH) -> int:
    return -least(-index, facts, depth)


def may_leave(index: Index, extent: int, facts: Facts) -> bool:
    """Whether `index` cannot be shown to stay in `range(extent)` where the facts hold."""
    return least(index, facts) < 0 or least(extent - 1 - index, facts) < 0


def stays_in_bounds(access: Access) -> bool:
    return not any(may_leave(index, extent, access.facts) for index, extent in zip(access.indices, access.buffer.shape))


def _end(atom: Atom, low: bool, facts: Facts, depth: int) -> int:
    if isinstance(atom, Digit) and atom.modulus is None:
        return (least if low else greatest)(atom.source, facts, depth) // atom.divisor
    return atom.lo if low else atom.hi


def span(index: Index, inner: AbstractSet[Var], facts: Facts = ()) -> Span:
    """The interval that `index` covers over the `inner` variables: a start in terms of the others, and a size bound."""
    fixed, moving = [], []
    start, size = ZERO, 1
    for atom, coefficient in index.terms:
        used = atom.vars
        if MEMORY not in used and used.isdisjoint(inner):
            fixed.append((atom, coefficient))
        elif isinstance(atom, Digit) and MEMORY not in used and not used <= inner:
            first, count = _digit_span(atom, inner, facts)
            start += (first if coefficient > 0 else first + (count - 1)) * coefficient
            size += (count - 1) * abs(coefficient)
        else:
            moving.append((atom, coefficient))
    offset = Index(0, tuple(moving))
    lo, hi = least(offset, facts), greatest(offset, facts)
    own = Index(index.const + lo, tuple(fixed))
    return own if start is ZERO else own + start, size + max(hi - lo, 0)


def _digit_span(digit: Digit, inner: AbstractSet[Var], facts: Facts) -> Span:
    start, size = span(digit.source, inner, facts)
    size = (_greatest_residue(start, digit.divisor) + size - 1) // digit.divisor + 1
    start //= digit.divisor
    if digit.modulus is None:
        return start, size
    wraps = _greatest_residue(start, digit.modulus) + size > digit.modulus
    return (ZERO, digit.modulus) if wraps else (start % digit.modulus, size)


def _greatest_residue(index: Index, modulus: int) -> int:
    step = gcd(modulus, *(c for atom, c in index.terms if atom.hi or atom.lo))
    return min(modulus - step + index.const % step, (index % modulus).hi)


def hull(spans: Iterable[Span], extent: int) -> Span:
    """One span around several, kept within `range(extent)` as far as a constant size allows."""
    (start, size), *others = spans
    lo, end = start.lo, start.hi + size
    for other, other_size in others:
        gap = other - start
        start, size = start + min(gap.lo, 0), max(size, gap.hi + other_size) - min(gap.lo, 0)
        lo, end = min(lo, other.lo), max(end, other.hi + other_size)
    lo, end = max(lo, 0), min(end, extent)
    if end - lo < size or (end - lo == size and start.lo < start.hi):
        return Index(lo), max(end - lo, 1)
    return start, size


def touched(accesses: Sequence[Access], outer: AbstractSet[Var]) -> Region:
    """The footprint of accesses to one buffer: a box around what they touch in one iteration of the `outer` loops.

    Its size is constant, so at the buffer's edges it may stick out.
    """
    buffer = accesses[0].buffer
    distinct = {(access.indices, access.facts): set(access.loops) - outer for access in accesses}
    spans = [
        hull([span(indices[dim], inner, facts) for (indices, facts), inner in distinct.items()], extent)
        for dim, extent in enumerate(buffer.shape)
    ]
    return Region(buffer, tuple(start for start, _ in spans), tuple(size for _, size in spans))


def value_outside(index: Index, extent: int, facts: Facts) -> int | None:
    """Search for a value outside `range(extent)` that `index` takes where the facts hold."""
    variables = index.vars.union(*(fact.vars for fact in facts))
    if isinstance(extent, Symbolic) or any(_is_unknown(var) for var in variables):
        return None
    for room in (index, extent - 1 - index):
        if least(room, facts) < 0 and (value := _search(index, (-room - 1, *facts))) is not None:
            return value
    return None


def _is_unknown(var: Var) -> bool:
    """Whether a variable may not take all the values below its extent."""
    is_sized = isinstance(var, Size) or isinstance(var.extent, Symbolic)
    return var is MEMORY or is_sized or var.extent in (0, Symbolic.BOUND)


def _search(index: Index, facts: Facts) -> int | None:
    """Find a value of `index` where all facts hold, by halving the variables' ranges and dropping hopeless boxes."""
    stack = [(index, facts)]
    for _ in range(_SEARCH_STEPS):
        if not stack:
            break
        index, facts = stack.pop()
        facts = tuple(fact for fact in facts if fact.lo < 0)
        if any(fact.hi < 0 for fact in facts):
            continue
        if undecided := (facts[0] if facts else index).vars:
            var = max(undecided, key=lambda v: (v.extent, v.name))
            half = (var.extent + 1) // 2
            for start, size in ((0, half), (half, var.extent - half)):
                if size:
                    narrow = Rewrite({var: Var(var.name, size).index + start if size > 1 else Index(start)})
                    stack.append((narrow.index(index), narrow.indices(facts)))
        elif not facts and not index.terms:
            return index.const
    return None


def aligned_strides(
    buffer: Buffer, shape: Sequence[int], aligned: Mapping[tuple[Buffer, int], tuple[int, int]]
) -> tuple[int, ...]:
    """The strides of a box of `buffer`, padded by the factor and offset that `storage_align` gave each axis."""
    strides, stride = [], 1
    for axis in reversed(range(len(shape))):
        factor, offset = aligned.get((buffer, axis), (1, 0))
        stride += (offset - stride) % factor
        strides.append(stride)
        stride *= shape[axis]
    return tuple(reversed(strides))
