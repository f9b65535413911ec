"""Threads and vectors for any loop nest that no other rule takes: scans, recurrences, ragged rows and searches.

The loops that carry no dependence are hoisted around a row. Threads share the rows, and the lanes of a vector each run
one, unless a row has vectors of its own.
"""

from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, accesses, own_accesses
from sketchtune.analysis.dependence import carried, used_vars
from sketchtune.analysis.lanes import Varying
from sketchtune.ir import dtypes, ops
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Block, Definition, For, Store, step_count, walk
from sketchtune.schedule.primitives import plain_loops
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import loop_nests, patterns, tiling
from sketchtune.space.branching import attempt, pass_over
from sketchtune.space.cpu.loops import MIN_PARALLEL_INSTANCES
from sketchtune.space.normal_form import TINY
from sketchtune.target import Target

VECTORS = (1, 2, 4, 8, 16, 64)  # of lanes that run together
# Independent vectors hide the latency of a chain. Four keep a row's state in registers; where the lanes stream through
# memory instead, a page at a time suits the prefetchers.
IN_REGISTERS, STREAMING = 4, 64
TRANSPOSED = 8  # lanes; rows may all map to one set of the L1 cache, which has 8 ways or more
MOST_IN_REGISTERS = 32  # lanes whose scalars lowering keeps in registers under masks
SHORT_ROW = 64  # elements; lowering gives each lane a copy of so many


def spread_rows(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    at = sch.cursor(block)
    if patterns.is_root(at) or not loop_nests.is_recurrence(at.path[1]):
        return pass_over(sch, "it is in no recurrence, or its loops are scheduled already")
    with attempt(sch):
        for row in loop_nests.as_rows(sch, block):
            _schedule(sch, row, target)
            sch.annotate(row, patterns.TILED, "S")
    return [sch]


def _schedule(sch: Schedule, row: BlockRV, target: Target) -> None:
    own = sch.get(row).definition
    if not own.axes:
        return
    loops = sch.get_loops(row)[-len(own.axes) :]
    is_worth_threads = target.cores > 1 and step_count((sch.get(loops[0]),)) >= MIN_PARALLEL_INSTANCES
    axes = [axis.var for axis in own.axes]
    if (lane := _lane_axis(own)) is not None:
        rows = prod(var.extent for var in axes if var is not lane)
        most = -(-lane.extent // -(-target.cores // rows)) if is_worth_threads else lane.extent
        along = loops.pop(axes.index(lane))
        outer, lanes = sch.split(along, [None, sch.sample_choice("lanes", *_lanes(own, lane, most, target))])
        loops.append(outer)
        sch.reorder(*loops, lanes)
        sch.vectorize(lanes)
    if is_worth_threads:
        sch.parallel(tiling.fuse(sch, loops))


def _lane_axis(row: Definition) -> Var | None:
    """The axis along which the fewest accesses are strided."""
    able = [axis.var for axis in row.axes if axis.var.extent > 1]

    def cost(var: Var) -> tuple[bool, int]:
        strided = (access for access in own_accesses(row) if _step(access, var) not in (0, 1))
        return var.extent <= TINY, sum(map(_runs, strided))

    return min(reversed(able), key=cost, default=None)


def _lanes(row: Definition, lane: Var, most: int, target: Target) -> tuple[list[int], int]:
    """The numbers of lanes on offer, and the usual one."""
    found = own_accesses(row)
    width = target.vector_bytes // max(4, *(dtypes.itemsize(access.buffer.dtype) for access in found))
    most = min(most + -most % (width // 2 or 1), lane.extent)
    options = sorted(
        {1, *(min(count, most) for count in (width // 2, TRANSPOSED, *(width * each for each in VECTORS)))}
    )
    if not plain_loops.has_loops(Block(row)):
        return options, options[-1]
    # A short row is copied once, however it lies.
    walking = [access for access in found if _walks(access) or _step(access, lane) is None]
    busy = [access for access in walking if 4 * _runs(access) >= max(map(_runs, walking))]
    steps = [_step(access, lane) for access in busy]
    if set(steps) - {0, 1} and _has_vectors(row, width):
        return [1], 1  # lanes would give up the row's own vectors, for strided ones
    if None in steps or _has_gathers(row, lane) or (set(steps) - {0, 1} and _diverges(row, lane)):
        return options, 1
    if set(steps) - {0, 1}:
        return options, min(width, TRANSPOSED, most)
    if _diverges(row, lane):
        return options, min(2 * width, MOST_IN_REGISTERS, most)
    is_streaming = any(access.write for access in busy) and not _has_array_state(row)
    return options, min(width * (STREAMING if is_streaming else IN_REGISTERS), most)


def _has_gathers(row: Definition, lane: Var) -> bool:
    """Whether a temporary that differs between lanes is used as an index."""
    body = plain_loops.opened(row.body)[0]
    varying = Varying(lane, body)
    return any(varying.buffers.intersection(ops.loaded(*access.indices)) for access in accesses(body))


def _diverges(row: Definition, lane: Var) -> bool:
    """Whether data decide for each lane how often it runs some loop."""
    body = plain_loops.opened(row.body)[0]
    return any(map(Varying(lane, body).has_own_trips, (stmt for stmt in walk(body) if isinstance(stmt, For))))


def _walks(access: Access) -> bool:
    """Whether an access goes through more elements of a row than are worth a copy."""
    return prod(var.extent for var in used_vars(access).intersection(access.loops)) > SHORT_ROW


def _has_array_state(row: Definition) -> bool:
    scopes = [row, *(stmt.definition for stmt in walk(row.body) if isinstance(stmt, Block))]
    return any(buffer.shape for each in scopes for buffer in each.allocs)


def _has_vectors(row: Definition, width: int) -> bool:
    """Whether the innermost loop that does most of a row's work can be a vector loop along memory."""
    loops = {stmt.var: stmt for stmt in walk(row.body) if isinstance(stmt, For)}
    write = max((access for access in accesses(row.body) if access.write), key=_runs, default=None)
    if write is None or not write.loops or write.loops[-1].extent < width:
        return False
    loop = loops[write.loops[-1]]
    sums = {store.buffer for store in walk(loop.body) if isinstance(store, Store) and stage.reducer(store)}
    found = accesses(loop.body)
    sums = {buffer for buffer in sums if sum(access.buffer is buffer for access in found) == 2}  # and so no scans
    steps = {_step(access, loop.var) for access in found}
    return sums.issuperset(carried(loop)) and steps <= {0, 1}


def _step(access: Access, var: Var) -> int | None:
    """How many elements an access moves on with a variable; None if that is not always the same."""
    position = patterns.offset(access)
    step = position.coefficient(var)
    return None if var in (position - var.index * step).vars else step


def _runs(access: Access) -> int:
    return prod(var.extent for var in access.loops)
