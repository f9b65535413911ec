"""Blocks under an `if`, or under a loop whose count is known at run time. Primitives see both as a block's guard."""

from collections.abc import Sequence
from dataclasses import replace

from sketchtune.analysis.access import facts_of
from sketchtune.analysis.image import inverse
from sketchtune.analysis.privatisation import written_by
from sketchtune.ir import ops
from sketchtune.ir.expr import Expr
from sketchtune.ir.index import MEMORY
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, For, If, Stmt
from sketchtune.schedule.primitives.cursor import Cursor, refind


def as_guards(at: Cursor) -> Block:
    """if c:                              for j:
        for j: block(...)          ->         block(...) where c

    Each condition between a loop or block and its scope becomes a guard of the blocks under it.
    """  # fmt: skip
    while len(at.path) > 1 and (branches := [s for s in at.path[len(at.scope.path) :] if isinstance(s, If)]):
        branch = branches[-1]  # An outer condition would only wrap an inner one again.
        if changed := written_by(branch).intersection(ops.loaded(branch.condition)):
            raise at.refusal(
                f"is under a condition on {min(b.name for b in changed)}, which changes under it, so it stays there"
            )
        then = guarded(ops.conjuncts(branch.condition), branch.body)
        at = refind(at.at(branch).replace(*then, *guarded([ops.op("not", branch.condition)], branch.orelse)), at)
    return at.root


def guarded(conditions: Sequence[Expr], body: Body) -> Body:
    """Make conditions a guard of each block in `body`, and an `if` around each other statement."""

    def guard(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, body=guarded(conditions, stmt.body))
        if isinstance(stmt, Block):
            return replace(stmt, guard=(*conditions, *stmt.guard))
        if isinstance(stmt, If):
            return If(ops.all_of([*conditions, stmt.condition]), stmt.body, guarded(conditions, stmt.orelse))
        return If(ops.all_of(conditions), (stmt,))

    return tuple(map(guard, body))


def on_data(at: Cursor) -> tuple[Block, tuple[Expr, ...]]:
    """Take the conditions on data out of a block's guard. Return the block without them, and them over its axes."""
    block = at.block
    loaded = [each for each in block.guard if MEMORY in ops.variables(each)]
    if not loaded:
        return block, ()
    loops = [loop.var for loop in at.loops if any(loop.var in binding.vars for binding in block.bindings)]
    values = inverse(block.bindings, loops, [axis.var.index for axis in block.definition.axes])
    used = frozenset().union(*map(ops.variables, loaded)) - {MEMORY}
    others = tuple(each for each in block.guard if each not in loaded)
    if values is None or not used <= values.keys() or not all(facts_of(each)[1] for each in others):
        raise at.refusal("runs under a condition on data that its axes do not determine; give it an axis for each loop")
    return replace(block, guard=others), Rewrite(values).guard(tuple(loaded))
