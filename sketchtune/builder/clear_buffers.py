"""Zero an intermediate, as the evaluator does, if some data could make the program read it before it is written."""

from dataclasses import replace

from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import by_buffer, reads_are_covered, whole
from sketchtune.builder.tree import map_definitions
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.stmt import Body, Definition, Store, nest
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.every_size import writes_before_reading
from sketchtune.target import Target


def clear_buffers(func: PrimFunc, target: Target) -> PrimFunc:
    if writes_before_reading(func.original):
        return func
    return replace(func, root=_cleared(func.root))


def _cleared(scope: Definition) -> Definition:
    found = by_buffer(accesses(scope.init + scope.body))
    zeros = tuple(stmt for b in scope.allocs if not reads_are_covered(found.get(b, [])) for stmt in zero_fill(b))
    init, body = (map_definitions(part, _cleared) for part in (scope.init, scope.body))
    return replace(scope, init=init, body=zeros + body)


def zero_fill(buffer: Buffer) -> Body:
    """Make the loop nest that stores 0 in every element of a buffer."""
    every = whole(buffer)
    return nest(every.loops, (Store(buffer, every.indices, ops.const(0, buffer.dtype)),))
