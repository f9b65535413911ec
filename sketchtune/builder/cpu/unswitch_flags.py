"""Test a guard's flag once for a nest. The emitter computes both sides of a choice, and a fallback is slow.

for j: Y[j] = fast(j) if in_range else slow(j)      ->      if in_range: for j: Y[j] = fast(j)
                                                            else: for j: Y[j] = slow(j)
"""

from sketchtune.builder.tree import map_outermost, replacing, stores_in, with_body
from sketchtune.ir import ops
from sketchtune.ir.expr import Load, Op
from sketchtune.ir.index import ZERO
from sketchtune.ir.stmt import Body, For, If, Stmt
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def unswitch_flags(func: PrimFunc, target: Target) -> PrimFunc:
    return with_body(func, map_outermost(func.root.body, _unswitched))


def _unswitched(stmt: Stmt) -> Body | None:
    """A flag is a buffer of one bool. Return None for anything but the loops of one store that tests a flag."""
    if not isinstance(stmt, For) or len(stores := stores_in(stmt.body)) != 1:
        return None
    for part in ops.subexpressions(stores[0].value):
        match part:
            case Op("if_then_else", (Load(buffer, (index,)) as flag, _, _)):
                if buffer.nbytes == 1 and index == ZERO and buffer is not stores[0].buffer:
                    return (If(flag, *((replacing({flag: side}).stmt(stmt),) for side in (ops.TRUE, ops.FALSE))),)
    return (stmt,)
