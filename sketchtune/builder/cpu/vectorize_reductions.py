"""Give vector accumulators to a reduction along memory that no schedule could reach, such as one over a ragged row.

    for k in range(n):                  for l in vectorized(16): partial[l] = 0
        s += X[start + k]        ->     for k0: for l in vectorized(16): partial[l] += X[start + k0 * 16 + l]
                                        for l in range(16): s += partial[l]

The loop may also store consecutive elements, as a softmax's does.
"""

from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import carried
from sketchtune.builder.cpu.size import lanes
from sketchtune.builder.cpu.vectorize import is_dense
from sketchtune.builder.tree import (
    ever_reached,
    map_loops,
    map_outermost,
    stores_in,
    strip_mine,
    under_vector_loops,
    with_body,
)
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import PAIRWISE, UNROLL_PRAGMA
from sketchtune.ir.edits import branch, scope
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.stmt import Body, For, Stmt, Store
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

LONG = 8  # vectors of terms, from which a second accumulator hides more latency than it adds to the end


def vectorize_reductions(func: PrimFunc, target: Target) -> PrimFunc:
    in_lanes = under_vector_loops(func.root.body)

    def visit(loop: For) -> Body:
        is_free = loop.kind == "serial" and loop.attrs.keys() <= {UNROLL_PRAGMA} and loop.var not in in_lanes
        is_free = is_free and not stage.multiplies_floats(loop.body)
        return (is_free and _with_partials(loop, target)) or (loop,)

    return with_body(func, map_loops(func.root.body, visit))


def _with_partials(loop: For, target: Target) -> Body | None:
    updates = [store for store in stores_in(loop.body) if store.indices[0].vars.isdisjoint((loop.var, MEMORY))]
    reducers = [pair for store in updates if (pair := stage.reducer(store)) and store.value.dtype not in dtypes.HALVES]
    if not updates or len(reducers) < len(updates) or loop.extent < (width := lanes(loop, target)):
        return None
    found = accesses(loop.body)
    steps = {access.indices[0].coefficient(loop.var) for access in found}
    if steps != {0, 1} or any(sum(access.buffer is store.buffer for access in found) != 2 for store in updates):
        return None
    lane = Var("lane", width * 2 if loop.extent >= LONG * width and width < 64 else width)
    partials = [Load(Buffer("partial", (lane.extent,), store.buffer.dtype), (lane.index,)) for store in updates]
    new: dict[Stmt, Body] = {}
    starts, ends = list[Stmt](), list[Stmt]()
    for store, partial, (operator, term) in zip(updates, partials, reducers):
        total = Load(store.buffer, store.indices)
        start = ops.const(-0.0, term.dtype) if operator == "add" else stage.identity(operator, term.dtype)
        new[store] = (Store(partial.buffer, partial.indices, ops.op(operator, partial, term)),)
        starts.append(For(lane, (Store(partial.buffer, partial.indices, start),), "vectorized"))
        fold = For(lane, (replace(store, value=ops.op(operator, total, partial)),), attrs={PAIRWISE: 1})
        facts = next(access.facts for access in found if access.write and access.buffer is store.buffer)
        # A padded parameter has no flat extent. The guards that keep its stores inside are among the facts.
        ends += branch(ever_reached(facts, [loop.var], total if all(store.buffer.shape) else None), (fold,))
    outer, body = strip_mine(loop.var, lane, map_outermost(loop.body, new.get))
    vector = For(lane, body, "vectorized")
    if not is_dense(vector) or carried(vector):
        return None
    others = set(carried(loop)).difference(store.buffer for store in updates)
    return None if others else scope((each.buffer for each in partials), (*starts, For(outer, (vector,)), *ends))
