"""Turn a reduction loop into a tree of ever narrower vector operations, where the schedule asks for that order.

                                        for l in vectorized(4): half[l] = A[l] + A[l + 4]
    for k in range(8): x += A[k]   ->   for l in vectorized(2): quarter[l] = half[l] + half[l + 2]
                                        x += quarter[0] + quarter[1]

The horizontal reduction of a vector accumulator then takes three or four steps, not one for each lane.
"""

from functools import reduce

from sketchtune.analysis import stage
from sketchtune.builder.cpu.size import lanes
from sketchtune.builder.cpu.vectorize import MAX_VECTORS
from sketchtune.builder.tree import map_loops, under_vector_loops, with_body
from sketchtune.ir import ops
from sketchtune.ir.annotations import PAIRWISE
from sketchtune.ir.edits import scope
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For, Stmt, Store
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def fold_pairwise(func: PrimFunc, target: Target) -> PrimFunc:
    # The lanes of a vector loop would share the buffers of a tree inside it.
    in_lanes = under_vector_loops(func.root.body)

    def visit(loop: For) -> Body:
        is_power_of_two = loop.extent & (loop.extent - 1) == 0
        match loop.body:
            case (Store(_, (place,)) as store,) if PAIRWISE in loop.attrs and is_power_of_two:
                fits = loop.var not in in_lanes and loop.extent <= MAX_VECTORS * lanes(loop, target)
                if fits and place.vars.isdisjoint((loop.var, MEMORY)) and (found := stage.reducer(store)):
                    return _tree(store, loop.var, *found)
        return (loop,)

    return with_body(func, map_loops(func.root.body, visit))


def _tree(store: Store, var: Var, operator: str, term: Expr) -> Body:
    halves, body = list[Buffer](), list[Stmt]()
    while var.extent > 2:
        lane = Var("lane", var.extent // 2)
        halves.append(Buffer("half", (lane.extent,), term.dtype))
        pair = (Rewrite({var: lane.index + start}).expr(term) for start in (0, lane.extent))
        body.append(For(lane, (Store(halves[-1], (lane.index,), ops.op(operator, *pair)),), "vectorized"))
        var, term = lane, Load(halves[-1], (lane.index,))
    last = [Rewrite({var: Index(position)}).expr(term) for position in range(var.extent)]
    total = reduce(lambda a, b: ops.op(operator, b, a), [*last, Load(store.buffer, store.indices)])
    return scope(halves, (*body, Store(store.buffer, store.indices, total)))
