"""The primitive that lets two reductions share one pass over their data."""

from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, Stmt, Store
from sketchtune.schedule.primitives.axes import plain_guard
from sketchtune.schedule.primitives.cursor import Cursor, refind
from sketchtune.schedule.primitives.packing import in_new_loops


def merge_reductions(at: Cursor, other: Cursor) -> Block:
    """for i, k in grid(8, 64): S[i] += X[i, k]                for i, k in grid(8, 64):
    for i, k in grid(8, 64): Q[i] += X[i, k] * X[i, k]   ->       S[i] += X[i, k]
                                                                  Q[i] += X[i, k] * X[i, k]

    The first block takes in the other. It stays where it is if the other can come there, and else goes to the other.
    """  # fmt: skip
    for each in (at, other):
        own = each.definition
        is_plain = not plain_guard(each) and not own.allocs and all(isinstance(s, Store) for s in own.init + own.body)
        if not (is_plain and stage.commutes(own)):
            raise each.refusal("is not a reduction of updates `x = x op term` without conditions, so it stays apart")
    first, second = at.definition, other.definition
    if at.scope.block is not other.scope.block or first is second:
        raise other.refusal(f'is not another block in the scope of "{first.name}"; choose one that is')
    shapes = [[(axis.var.extent, axis.reduce) for axis in each.axes] for each in (first, second)]
    rename = Rewrite({old.var: new.var.index for old, new in zip(second.axes, first.axes)})
    if shapes[0] != shapes[1] or rename.indices(stage.element(second) or ()) != stage.element(first):
        raise other.refusal(f'does not have the axes of "{first.name}", or writes at other indices, so it stays apart')
    init, body = first.init + rename.body(second.init), first.body + rename.body(second.body)
    merged, _ = in_new_loops(replace(first, init=init, body=body))
    nests = at.scope.definition.body
    low, high = sorted(nests.index(each.nest.path[-1]) for each in (at, other))
    for staying, moved in ((at, other), (other, at)):
        if _are_independent(moved.nest.path[-1], (*nests[low + 1 : high], staying.nest.path[-1])):
            return refind(moved.remove(), staying).nest.replace(merged)
    raise other.refusal(f'and "{first.name}" cannot run together, since one needs the other or a block between them')


def _are_independent(stmt: Stmt, others: Body) -> bool:
    """Whether neither side writes a buffer that the other uses."""
    own, theirs = accesses((stmt,)), accesses(others)
    return not any(a.buffer is b.buffer and (a.write or b.write) for a in own for b in theirs)
