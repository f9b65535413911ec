"""Fetch the tiles of later iterations while this one computes. With n stages, shared memory holds n tiles in a ring.

    for k in range(K):              for k in range(n - 1): S[k] = tile(k)
        S = tile(k)           ->    for k in range(K):
        use(S)                          wait for tile k; barrier
                                        if k + n - 1 < K: S[(k + n - 1) % n] = tile(k + n - 1)
                                        use(S[k % n])

The one barrier says both that tile k is complete and that all are done with the slot which is filled next.
"""

from dataclasses import replace

from sketchtune.analysis.access import accesses
from sketchtune.analysis.image import injective_in
from sketchtune.analysis.launch import PIPELINE_STAGES, TMA_LOADS, bound_to
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import flat_map, kernel_pass, map_children, phase
from sketchtune.builder.cuda.kernels import allocated, count_of, first_trip, loaded, used, written
from sketchtune.builder.cuda.place_buffers import moving, with_copies
from sketchtune.builder.cuda.threads import THREAD
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, guarded, scope
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, For, Stmt, substatements
from sketchtune.ir.trips import trips_of
from sketchtune.target import Target
from sketchtune.target.cuda import CP_ASYNC_FEATURE

# Attributes of a phase.
ASYNCHRONOUS = "asynchronous"  # its copies need not be complete before the next wait
AHEAD = "ahead"  # it fills a slot that nobody uses until the next barrier


@kernel_pass
def pipeline(kernel: For, target: Target) -> For:
    def visit(stmt: Stmt) -> Body:
        if bound_to(stmt, "threadIdx") or (isinstance(stmt, For) and TMA_LOADS in stmt.attrs):
            return (stmt,)
        # Waiting counts a thread's groups of copies, so of nested loops only the innermost has a pipeline.
        if isinstance(stmt, For) and PIPELINE_STAGES in stmt.attrs and not any(map(_asks_for_pipeline, stmt.body)):
            return _pipelined(stmt, kernel.attrs[THREAD], CP_ASYNC_FEATURE in target.features)
        return map_children(stmt, visit)

    return replace(kernel, body=flat_map(kernel.body, visit))


def _asks_for_pipeline(stmt: Stmt) -> bool:
    """Whether a statement is or holds, outside the phases, a loop that is annotated with stages."""
    asks = isinstance(stmt, For) and PIPELINE_STAGES in stmt.attrs
    return not bound_to(stmt, "threadIdx") and (asks or any(map(_asks_for_pipeline, substatements(stmt))))


def _pipelined(loop: For, thread: Var, asynchronous: bool) -> Body:
    stages = min(count_of(loop, PIPELINE_STAGES, 1), loop.extent)
    guard, body = guarded(loop.body)
    trips = trips_of(loop)
    # The trips must be one run that is known ahead: a fetch tests the guard of the trip that it is for.
    is_one_run = not guard or (trips.body == body and trips.condition == ops.TRUE)
    match body:
        case (Block(definition),) if stages > 1 and is_one_run:
            fetches = _fetches(definition.body, definition.allocs)
        case _:
            return (loop,)
    if not fetches:
        return (loop,)
    slot, early = Var("slot", stages), Var(f"{loop.var.name}_early", stages - 1)
    tiles = [buffer for buffer in definition.allocs if buffer in written(fetches)]
    ring = {buffer: (with_copies(buffer, [slot]), [slot]) for buffer in tiles}

    def at(iteration: Index, body: Body) -> Body:
        return Rewrite({loop.var: iteration, slot: iteration % stages}).body(moving(ring).body(body))

    def fetch(iteration: Index) -> Body:
        copies = at(iteration, branch(guard, flat_map(fetches, substatements)))
        copies = branch([ops.op("lt", iteration, loop.extent)], copies)
        return (*copies, ptx.call(ptx.COMMIT_COPIES)) if asynchronous else copies

    first = first_trip(loop) if guard else ZERO
    start = phase(thread, (For(early, fetch(first + early.index), "unroll"),), **{ASYNCHRONOUS: asynchronous})
    ahead = phase(thread, fetch(loop.var.index + stages - 1), **{ASYNCHRONOUS: asynchronous, AHEAD: True})
    wait = (ptx.call(ptx.WAIT_FOR_COPIES, Index(stages - 2)),) if asynchronous else ()
    rest = at(loop.var.index, tuple(stmt for stmt in definition.body if stmt not in fetches))
    body = (*wait, ptx.call(ptx.BARRIER), *ahead, *scope((b for b in definition.allocs if b not in ring), rest))
    return scope((new for new, _ in ring.values()), (*start, replace(loop, body=branch(guard, body))))


def _fetches(body: Body, allocs: tuple[Buffer, ...]) -> Body:
    """The statements that each fill shared buffers of their own, from what the loop leaves alone."""

    def is_fetch(stmt: Stmt) -> bool:
        tiles, others = written((stmt,)), tuple(other for other in body if other is not stmt)
        return (
            bound_to(stmt, "threadIdx")
            and all(tile in allocs and tile.scope == "shared" for tile in tiles)
            and not allocated((stmt,))
            and tiles.isdisjoint(written(others) | used(body[: body.index(stmt)]))
            and loaded((stmt,)).isdisjoint(written(body))
            and _stores_once(stmt)
        )

    return tuple(filter(is_fetch, body))


def _stores_once(stmt: Stmt) -> bool:
    """Whether no element is stored twice: asynchronous copies would not keep the order."""
    found = [access for access in accesses((stmt,)) if access.write]
    return len(found) == 1 and injective_in(found[0].indices, found[0].facts, found[0].loops) == set(found[0].loops)
