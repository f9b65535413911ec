"""Blocks that use a variable from outside directly, as those inside another block often do."""

from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.access import own_accesses
from sketchtune.ir.index import Var
from sketchtune.ir.rewrite import Rewrite, free_vars
from sketchtune.ir.stmt import Axis, Block, Stmt, memoised, substatements, with_bodies


def with_own_axes(root: Block) -> Block:
    """with block(i):                              with block(i):
        for k: with block(k):               ->      for k: with block(k, vi=i):
            Y[i] += X[i, k]                             Y[vi] += X[vi, k]

    A block gets an axis for each variable that it uses from outside, if that makes it a stage.
    """  # fmt: skip
    closed = _closed(root) or root
    assert isinstance(closed, Block)
    return closed


@memoised
def _closed(stmt: Stmt) -> Stmt | None:
    """The statement with such axes in all its blocks, or None if none needs any."""
    if any(map(_closed, substatements(stmt))):
        return with_bodies(stmt, lambda body: tuple(_closed(inner) or inner for inner in body))
    if not isinstance(stmt, Block) or not (outside := free_vars(stmt.definition)):
        return None
    indices = [index for access in own_accesses(stmt.definition) if access.write for index in access.indices]
    used = [var for index in indices for var in sorted(index.vars & outside, key=lambda var: var.name)]
    twins = {var: Var(f"v{var.name}", var.extent) for var in used}
    own = Rewrite({var: twin.index for var, twin in twins.items()}).definition(stmt.definition)
    own = replace(own, axes=(*own.axes, *map(Axis, twins.values())))
    if stage.element(own) is None:
        return None
    return Block(own, (*stmt.bindings, *(var.index for var in twins)), stmt.guard)
