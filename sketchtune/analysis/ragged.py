"""Ragged rows: the elements from `P[i]` up to `P[i + 1]`. No two share one, as pointers that go back are an error."""

from sketchtune.analysis.access import Context
from sketchtune.analysis.image import image, injective_in
from sketchtune.analysis.uses import Use, uses
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.flatten import flatten
from sketchtune.ir.index import MEMORY, Index, Opaque, Var
from sketchtune.ir.sizes import has_extern
from sketchtune.ir.stmt import For, memoised
from sketchtune.ir.trips import is_invariant, row_pointer


def has_own_rows(loop: For, buffer: Buffer) -> bool:
    """Whether each iteration of a loop touches only its own ragged rows of a buffer."""
    found = [use for use in _uses(loop) if use.buffer is buffer]
    rows = {_row(use) for use in found}
    if len(rows) != 1 or (row := rows.pop()) is None:
        return False
    pointer = row[1]
    return is_invariant(pointer, loop) and all(
        loop.var in injective_in(pointer.indices, (), use.loops) for use in found
    )


@memoised
def _uses(loop: For) -> list[Use]:
    return [] if has_extern((loop,)) else list(uses(flatten((loop,))))


def _row(use: Use) -> tuple[int, Load] | None:
    """The dimension in which a use stays within a row, and that row's first pointer.

    Every row of a range must be checked on the way there, or the pointers could go back between two of them.
    """
    for position, condition in enumerate(use.conditions):
        if MEMORY not in ops.variables(condition):
            continue
        if (found := _stepping(condition)) is None:
            return None
        step, pointer = found
        around = Context(use.loops[: use.loops.index(step)] if step in use.loops else ()).assuming(
            *use.conditions[:position]
        )
        is_range = len(pointer.indices) == 1 and around.certain and _is_range(pointer.indices, around)
        dims = [dim for dim, index in enumerate(use.indices) if _unchecked(index) == ops.index(pointer) + step.index]
        return (dims[0], pointer) if is_range and dims else None
    return None


def _is_range(indices: tuple[Index, ...], around: Context) -> bool:
    reached = image(indices, around.facts, set(around.loops))
    return reached is not None and all(isinstance(atom, Var) for fact in reached.facts for atom, _ in fact.terms)


def _stepping(condition: Expr) -> tuple[Var, Load] | None:
    """For `p < P[i + 1] - P[i]`, with a check on that length, return `p` and `P[i]`."""
    match condition:
        case Op("lt", (Index(atom=Var() as step), Index() as count)):
            if (length := _unchecked(count)) is not count and (row := row_pointer(length)):
                return step, row[0]
    return None


def _unchecked(index: Index) -> Index:
    match index.atom:
        case Opaque(Op(name, (Index() as inner, *_))) if name in (*ops.CHECKS, ops.CHECK):
            return inner
    return index
