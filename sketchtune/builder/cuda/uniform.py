"""Which buffers every iteration of a thread loop would fill alike. One copy, filled once, then serves them all.

That is all there is to a cooperative fetch: read serially, each thread fetches the whole tile for itself.
"""

from sketchtune.analysis.stores import NestedStore, nested_stores
from sketchtune.builder.tree import slack
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.index import ZERO, Var
from sketchtune.ir.rewrite import substitute
from sketchtune.ir.stmt import Block, For, loops_in, memoised, walk


@memoised
def uniform_buffers(loop: For) -> frozenset[Buffer]:
    """The buffers allocated in `loop` that every iteration which fills them fills as the first one does."""
    sources: dict[Buffer, set[Buffer]] = {}
    varying: set[Buffer] = set()
    for block in walk(loop.body):
        if isinstance(block, Block):
            inner = {inner.var for inner in loops_in(block.definition.body)}
            for buffer in block.definition.allocs:
                own = [site for site in nested_stores(loop.body) if site.store.buffer is buffer]
                parts = [part for site in own for part in (site.store.value, *site.store.indices, *site.conditions)]
                sources[buffer] = set(ops.loaded(*parts))
                if any(loop.var in ops.variables(part) and not _is_gate(part, loop.var, own, inner) for part in parts):
                    varying.add(buffer)
    while spoilt := {buffer for buffer in sources.keys() - varying if sources[buffer] & varying}:
        varying |= spoilt
    return frozenset(sources.keys() - varying)


def _is_gate(part: Expr, var: Var, own: list[NestedStore], inner: set[Var]) -> bool:
    """Whether this is a condition that only keeps later threads from filling the buffer at all, as a split's does."""
    room = slack(part)
    return (
        room is not None
        and room.vars.isdisjoint(inner)
        and (substitute(room, {var: ZERO}) - room).lo >= 0
        and all(part in site.conditions and part not in ops.subexpressions(site.store.value) for site in own)
    )
