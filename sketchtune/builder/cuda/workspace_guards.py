"""Write no element of the workspace that the later kernels leave unread: padding, or what lies beyond a call's sizes.

    for i in range(16): P[i] = ...      ->      for i in range(16):
    C[0] = P[0]                                     if i < 1: P[i] = ...

Tiles within a kernel stay whole, for its instructions.
"""

from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import by_buffer
from sketchtune.analysis.region import greatest
from sketchtune.builder.cuda.kernels import allocated
from sketchtune.builder.skip_unread import skip_unread
from sketchtune.builder.tree import map_outermost, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.instructions import FRAGMENT_LANES
from sketchtune.ir.sizes import size_variables
from sketchtune.ir.stmt import Block, Body, Stmt, Store
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def skip_unread_workspace(func: PrimFunc, target: Target) -> PrimFunc:
    match func.root.body:
        case (Block(outermost),):
            found = by_buffer(accesses(outermost.body))
        case _:
            return func

    def without_padding(stmt: Stmt) -> Body | None:
        """Guard a store that writes out a fragment. A stage's own loops would have been cut short by its schedule."""
        if not isinstance(stmt, Store):
            return None
        reads = [access for access in found.get(stmt.buffer, ()) if not access.write]
        from_fragment = any(buffer.scope in FRAGMENT_LANES for buffer in ops.loaded(stmt.value))
        if not (stmt.buffer in outermost.allocs and reads and from_fragment):
            return (stmt,)
        ends = (max(greatest(read.indices[dim], read.facts) for read in reads) for dim in range(len(stmt.indices)))
        sides = zip(stmt.indices, ends, stmt.buffer.shape)
        return branch((ops.op("lt", index, last + 1) for index, last, extent in sides if last + 1 < extent), (stmt,))

    has_sizes, func = size_variables(func), with_body(func, map_outermost(func.root.body, without_padding))
    return skip_unread(func, target, whole=allocated(outermost.body)) if has_sizes else func
