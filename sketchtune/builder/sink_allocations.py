"""Allocate each intermediate in the innermost loop that carries none of its values from one iteration to the next.

There a buffer can be as small as one tile, and each thread can have its own.
"""

from dataclasses import replace

from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import by_buffer, private_loops
from sketchtune.builder.tree import allocated_in, map_definitions, map_loops
from sketchtune.ir.edits import scope
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Block, Body, Definition, For, loops_in
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def sink_allocations(func: PrimFunc, target: Target) -> PrimFunc:
    return replace(func, root=_sink(func.root))


def _sink(definition: Definition) -> Definition:
    if not allocated_in((Block(definition),)):
        return definition
    kinds = {loop.var: loop.kind for loop in loops_in(definition.init + definition.body)}
    found = by_buffer(accesses(definition.init + definition.body))
    homes: dict[Var | None, list[Buffer]] = {}
    for buffer in filter(found.__contains__, definition.allocs):
        home = None
        for var in private_loops(found[buffer]):
            if kinds.get(var, "vectorized") == "vectorized":  # lanes run together, so they share one buffer
                break
            home = var
        homes.setdefault(home, []).append(buffer)

    def allocate(loop: For) -> Body:
        return (replace(loop, body=scope(homes[loop.var], loop.body)) if loop.var in homes else loop,)

    init, body = (map_loops(map_definitions(part, _sink), allocate) for part in (definition.init, definition.body))
    return replace(definition, init=init, body=body, allocs=tuple(homes.get(None, ())))
