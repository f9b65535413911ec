"""Where tiles do not divide, give the blocks whose tiles are whole a copy of each phase without its guards.

    for k in range(8):                                  if b * 64 + 63 < 1000:
        if b * 64 + t * 4 + i < 1000: C[i] += ...  ->       for k in range(8): C[i] += ...
                                                        else: as before

All threads of a block take the same side, and only the blocks at the edges pay for the tests.
"""

from dataclasses import replace
from math import prod

from sketchtune.analysis.access import condition_of
from sketchtune.analysis.region import span
from sketchtune.analysis.stores import nested_stores
from sketchtune.builder.cuda.edits import kernel_pass
from sketchtune.builder.tree import Restate, map_loops, slack
from sketchtune.ir.edits import branch
from sketchtune.ir.index import ZERO, Index
from sketchtune.ir.stmt import Body, For
from sketchtune.target import Target

# Below this many guarded stores a thread, the tests cost less than a second copy of the code does to compile.
FEWEST_STORES = 16


@kernel_pass
def whole_tiles(kernel: For, target: Target) -> For:
    return replace(kernel, body=map_loops(kernel.body, lambda loop: _split(loop) if loop.thread else (loop,)))


def _split(phase: For) -> Body:
    worst: dict[Index, Index] = {}  # for each guard, its least slack within the phase
    stores = 0
    for site in nested_stores((phase,)):
        inner = {loop.var for loop in site.loops}
        for room in filter(None, map(slack, site.conditions)):
            if not room.vars.isdisjoint(inner) and (least := span(room, inner)[0]).hi >= 0:
                worst[room] = least
                stores = max(stores, prod(loop.extent for loop in site.loops[1:]))
    if stores < FEWEST_STORES:
        return (phase,)
    whole = Restate(lambda room: ZERO if room in worst else room).body(phase.body)
    return (replace(phase, body=branch(map(condition_of, dict.fromkeys(worst.values())), whole, phase.body)),)
