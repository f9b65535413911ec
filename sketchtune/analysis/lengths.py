"""Lengths: integers that a program is given and does not write, such as `n` in `t < n` or `L[b]` in `t < L[b]`.

A comparison of a position with a length becomes a fact like any other, in which the length is one atom.
"""

from collections.abc import Callable, Collection
from functools import reduce
from itertools import product
from math import prod

from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Expr, Extern, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Index, Opaque, Var
from sketchtune.ir.rewrite import Rewrite

IsGiven = Callable[[Buffer], bool]  # whether nothing writes a buffer while the facts are in use

# Beyond every position, and far enough from the ends of 64 bits that sums of a few lengths cannot overflow.
FAR = 1 << 40
MAX_ROWS = 32  # whose lengths are compared in one expression; no register tile is higher


def at_least(a: Expr, b: Expr, gap: int, is_given: IsGiven) -> tuple[Index, bool] | None:
    """Return a fact that follows from `a >= b + gap`, and whether the two are equivalent.

    Return None unless the comparison is of a position with a length.
    """
    if a.dtype not in ("index", "int32", "int64") or not all(_loads_only(side, is_given) for side in (a, b)):
        return None
    (a_position, a_length), (b_position, b_length) = sides = _apart(a), _apart(b)
    position, safe = a_position - b_position - gap, min(FAR, dtypes.limits(a.dtype)[1] // 2)
    if not position.terms or any(max(-own.lo, own.hi) >= safe for own, _ in sides):
        return None
    # A side that wraps round is not the sum of its parts, and two far lengths may cancel. Nothing follows then.
    may_cancel = bool(a_length.terms and b_length.terms) and any(_near(n) != n for _, n in sides)
    risky = [n for own, n in sides if may_cancel or not dtypes.fits(own.lo + n.lo, own.hi + n.hi, a.dtype)]
    is_safe = ops.all_of(ops.op("and", ops.op("ge", length, -safe), ops.op("le", length, safe)) for length in risky)
    offset = ops.op("select", is_safe, _near(a_length) - _near(b_length), 2 * FAR)
    return position + ops.index(offset), is_safe == ops.TRUE


def length_in(fact: Index) -> Index:
    """Return the terms of a fact that are known only at run time."""
    return Index(0, tuple(term for term in fact.terms if MEMORY in term[0].vars))


def implies(fact: Index, other: Index) -> bool:
    """Whether `other` holds wherever `fact` does, as `t < max(n, 1)` does where `t < n`."""
    for atom, step in other.terms:
        match atom:
            case Opaque(Op("max", (Index() as a, Index() as b))) if step > 0 and not fact.coefficient(atom):
                return any(implies(fact, other + (side - Index(0, ((atom, 1),))) * step) for side in (a, b))
    return (other - fact).lo >= 0


def over_rows(extreme: str, fact: Index, variables: Collection[Var]) -> Index | None:
    """Replace the length in a fact by its "max" or "min" as these variables run. None if they take too many values."""
    length = length_in(fact)
    rows = [var for var in variables if var in length.vars]
    if not rows or prod(var.extent for var in rows) > MAX_ROWS:
        return None if rows else fact

    def inside(load: Load) -> Load:
        """The rows past the end of a partial tile have no length, and take the last row's."""
        ends = zip(load.indices, load.buffer.shape)
        return Load(load.buffer, tuple(ops.index(ops.op("max", ops.op("min", i, n - 1), 0)) for i, n in ends))

    points = product(*(map(Index, range(var.extent)) for var in rows))
    values = [Rewrite(dict(zip(rows, point)), on_load=inside).index(length) for point in points]
    return fact - length + reduce(lambda a, b: ops.index(ops.op(extreme, a, b)), values)


def _loads_only(expr: Expr, is_given: IsGiven) -> bool:
    """Whether an expression has no effect, and loads only what is given."""
    return not any(
        isinstance(part, Extern)
        or (isinstance(part, Op) and part.name in (*ops.CHECKS, ops.CHECK))
        or (isinstance(part, Load) and not is_given(part.buffer))
        for part in ops.subexpressions(expr)
    )


def _apart(side: Expr) -> tuple[Index, Index]:
    """Split a side of a comparison into a position and a length, whose sum it is unless it wraps round."""
    position, length = _summands(side)
    if length is None:
        return position, ZERO
    return (position, ops.index(length)) if position.terms else (ZERO, ops.index(side))


def _summands(expr: Expr) -> tuple[Index, Expr | None]:
    if (index := ops.exact_index(expr)) is not None:
        length = length_in(index)
        return index - length, ops.cast(length, expr.dtype) if length.terms else None
    match expr:
        case Op("add" | "sub" as name, (left, right)):
            (first, a), (second, b) = _summands(left), _summands(right)
            position = first + second if name == "add" else first - second
            return position, a if b is None else ops.op(name, a or ops.const(0, expr.dtype), b)
    return ZERO, expr


def _near(length: Index) -> Index:
    """Clamp a length that may be too far for arithmetic. That changes no comparison with a position."""
    if max(-length.lo, length.hi) <= 8 * FAR:
        return length
    return ops.index(ops.op("min", ops.op("max", length, -FAR), FAR))
