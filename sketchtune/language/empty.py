"""Reductions of extent 0. An init runs in its reduction's first iteration; these have none, so it is hoisted out."""

from dataclasses import replace

from sketchtune.analysis.stage import bound_loops
from sketchtune.ir import ops
from sketchtune.ir.index import ZERO, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, For, Stmt, walk


def settle_empty_reduction(loop: For) -> tuple[Stmt, ...]:
    """Replace a reduction loop of extent 0 by the inits of the blocks in it. Any other loop stays.

    for i, k in T.grid(8, 0):            for i in range(8):
        init: C[i] = 0             ->        C[i] = 0
        C[i] += A[i, k]
    """
    if loop.extent:
        return (loop,)
    inner = {stmt.var for stmt in walk((loop,)) if isinstance(stmt, For)}
    blocks = [stmt for stmt in walk(loop.body) if isinstance(stmt, Block) and loop.var in _reduced(stmt)]
    if not blocks or any(not var.extent for block in blocks for var in _reduced(block) - inner):
        return (loop,)  # Of several empty loops, the outermost is replaced.
    return _inits(loop, loop.var)


def _reduced(block: Block) -> frozenset[Var]:
    """The loops that a block with an init reduces over."""
    return bound_loops(block)[1] if block.definition.init else frozenset()


def _inits(stmt: Stmt, empty: Var) -> tuple[Stmt, ...]:
    if isinstance(stmt, For):
        body = tuple(init for child in stmt.body for init in _inits(child, empty))
        blocks = [inner for inner in walk(body) if isinstance(inner, Block)]
        used = stmt.var is not empty and any(stmt.var in binding.vars for b in blocks for binding in b.bindings)
        return (replace(stmt, body=body),) if used else Rewrite({stmt.var: ZERO}).body(body)
    if not isinstance(stmt, Block) or empty not in _reduced(stmt):
        return ()
    old = stmt.definition
    kept = [(axis, binding) for axis, binding in zip(old.axes, stmt.bindings) if not axis.reduce]
    for axis, binding in kept:  # A loop that was fused from several may be empty because there are no elements.
        if not axis.var.extent and all(var.extent for var in binding.vars - {empty}):
            return ()
    new = replace(old, axes=tuple(axis for axis, _ in kept), body=old.init, init=(), read_order=())
    new = Rewrite({axis.var: ZERO for axis in old.axes if axis.reduce}).definition(new)
    guard = tuple(condition for condition in stmt.guard if ops.variables(condition).isdisjoint(_reduced(stmt)))
    return (Block(new, tuple(binding for _, binding in kept), guard),)
