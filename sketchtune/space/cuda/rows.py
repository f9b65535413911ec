"""Reductions with no reuse: a warp or a block for each row, in one kernel with the stage that uses the results.

for blockIdx.x, threadIdx.y:                            a row each
    for threadIdx.x, ...: largest = max(...)            16 bytes a load, and the result in shared memory
    for threadIdx.x, ...: total += exp(...)
    for threadIdx.x, ...: out = exp(...) / total
"""

import logging
from collections import Counter
from math import gcd, prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, accesses, reads, writes
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.launch import KEEP_ROWS, bound_to
from sketchtune.errors import ScheduleError
from sketchtune.ir import ops
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import Cursor, child_blocks, refind
from sketchtune.schedule.sampling import nearest
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, ExprRV, LoopRV
from sketchtune.space import patterns, tiling
from sketchtune.space.branching import branch
from sketchtune.space.cuda import streaming
from sketchtune.space.cuda.copies import LANES
from sketchtune.space.cuda.cross_thread import factor_of
from sketchtune.target import Target

_log = logging.getLogger(__name__)

MIN_ROW = 8  # elements; a shorter row is one thread's work
MIN_COALESCED_ROW = 64  # past this many elements, threads that each have a row would read far apart
BLOCK_THREADS = 256  # that several short rows together fill, or usually half of
LOADS_PER_THREAD = 4  # in flight together; about so many keep the memory busy
MIN_SPLIT_ROW = 256  # elements; a shorter row is added up in less time than a second kernel takes to start
MIN_PART = {True: 2048, False: 16}  # elements in each part of a split row: for a block's threads, and for one
THREADS_PER_MULTIPROCESSOR = 512  # with fewer on each, the device is not full


def reduce_rows(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Threads share a row that runs along memory, and otherwise have one each. With few rows, also try split-K."""
    at, results = sch.cursor(block), list[Schedule]()
    if not streaming.is_free(at) or not stage.is_reduction(at.definition):
        return [sch]
    rows, length = patterns.size(at.definition, False), patterns.size(at.definition, True)
    is_divisible = stage.commutes(at.definition) and len(writes(at.definition)) == 1 and length >= MIN_ROW
    if not is_divisible:
        _log.debug("threads cannot share a row of %s: too short, not commutative or several results", at.block.name)
    along = bool(_streamed(at))
    enough = target.cores * THREADS_PER_MULTIPROCESSOR
    if is_divisible and (along or rows < enough):
        with branch(sch, results) as shared:
            _share_rows(shared, block, target)
    if not results or not along or length < MIN_COALESCED_ROW:
        with branch(sch, results) as serial:
            streaming.thread_per_vector(serial, block, target)
    parts = min(length // MIN_PART[along], 2 * enough // (rows * (BLOCK_THREADS if along else 1)))
    if is_divisible and parts >= 4 and length >= MIN_SPLIT_ROW:
        with branch(sch, results) as split:
            _in_two_kernels(split, block, target, 1 << (length // parts).bit_length() - 1, along)
    return results or [sch]


def keep_rows(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Add a sketch that keeps rows in registers, for a kernel in which several stages read the same input."""
    at = sch.cursor(block)
    if patterns.is_root(at) or not at.loops or not bound_to(grid := at.loops[0], "blockIdx"):
        return [sch]
    stages = child_blocks((grid,))
    inputs = Counter(buffer for each in stages for buffer in reads(each.definition) if buffer.scope == "global")
    has_rows = any(
        stage.is_reduction(each.definition) and writes(each.definition)[0].scope == "shared" for each in stages
    )
    if at.block is not stages[-1] or not has_rows or max(inputs.values(), default=0) < 2:
        return [sch]
    (kept := sch.copy()).annotate(kept.get_loops(block)[0], KEEP_ROWS, 1)
    return [sch, kept]


def _in_two_kernels(sch: Schedule, block: BlockRV, target: Target, part: int, along: bool) -> None:
    lanes = _lanes(sch.cursor(block), target)
    partial = sch.rfactor(sch.split(tiling.fuse_reduction(sch, block), [None, part])[0], -1 if along else 0)
    if along:
        _alone(sch, partial, target, lanes)
    else:
        streaming.thread_per_vector(sch, partial, target)
    _share_rows(sch, block, target)


def _share_rows(sch: Schedule, block: BlockRV, target: Target) -> None:
    try:
        with sch.atomically():
            _with_consumer(sch, block, target)
    except ScheduleError:
        _alone(sch, block, target, _lanes(sch.cursor(block), target))


def _alone(sch: Schedule, block: BlockRV, target: Target, lanes: int) -> None:
    rows, threads = _draw_shape(sch, sch.cursor(block), lanes, target)
    reduction = tiling.fuse_reduction(sch, block)
    spatial = sch.get_loops(block)[:-1] or [sch.add_unit_loop(reduction)]
    grid, row = sch.split(tiling.fuse(sch, spatial), [None, rows])
    _across_threads(sch, block, reduction, threads, lanes)
    sch.bind(grid, "blockIdx.x")
    sch.bind(row, "threadIdx.y")


def _with_consumer(sch: Schedule, block: BlockRV, target: Target) -> None:
    """Compute each row just before its consumers need it, first giving their kernel that shape if it has none."""
    at = sch.cursor(block)
    lanes, consumers = _lanes(at, target), [refind(at.root, consumer) for consumer in finding.consumers(at)]
    if len({consumer.path[1] for consumer in consumers}) != 1:
        raise at.refusal("does not have all its consumers in one kernel")
    consumer = sch.get_consumers(block)[0]
    if streaming.is_free(consumers[0]) and not stage.is_reduction(consumers[0].definition):
        row, threads = _shape_consumer(sch, consumer, at, target)
    else:
        bound = {sch.get(loop).thread: loop for loop in sch.get_loops(consumer)}
        if not {"threadIdx.x", "threadIdx.y"} <= bound.keys():
            raise at.refusal("has consumers that do not work row by row")
        row, threads = bound["threadIdx.y"], factor_of(sch, bound["threadIdx.x"])
    sch.compute_at(block, row, preserve_unit_loops=True)
    own = patterns.with_role(sch, patterns.own_loops(sch, block), "spatial")
    if any(loop.value.extent > 1 for loop in own):
        raise at.refusal("has other rows than its consumers")
    _across_threads(sch, block, tiling.fuse_reduction(sch, block), threads, lanes)
    sch.set_scope(block, 0, "shared")


def _shape_consumer(sch: Schedule, block: BlockRV, reduction: Cursor, target: Target) -> tuple[LoopRV, ExprRV]:
    """Bind a consumer: the loops that pick the reduction's result are rows, and a row's threads share the others."""
    found = accesses((sch.get(block),))
    picking = {var for a in found if a.buffer in writes(reduction.definition) for var in used_vars(a)}
    loops = sch.get_loops(block) or [sch.add_unit_loop(block)]
    outer = [loop for loop in loops if loop.value in picking]
    inner = [loop for loop in loops if loop not in outer]
    if prod(loop.value.extent for loop in outer) > patterns.size(reduction.definition, False):
        raise reduction.refusal("would be computed again for each of several rows of its consumer")
    rows, threads = _draw_shape(sch, reduction, _lanes(reduction, target), target)
    sch.reorder(*outer, *inner)
    if inner:
        along = [access for access in found if inner[-1].value in used_vars(access)] or found
        widest = target.vector_bytes // max(access.buffer.itemsize for access in along)
        lanes = gcd(widest, _lanes(reduction, target), inner[-1].value.extent)
        columns = tiling.fuse(sch, inner)
    else:
        lanes, columns = 1, sch.add_unit_loop(block)
    grid, row = sch.split(tiling.fuse(sch, outer or [sch.add_unit_loop(columns)]), [None, rows])
    vectors, vector = sch.split(columns, [None, lanes])
    sch.bind(sch.split(vectors, [None, threads])[1], "threadIdx.x")
    sch.vectorize(vector)
    sch.bind(grid, "blockIdx.x")
    sch.bind(row, "threadIdx.y")
    return row, threads


def _across_threads(sch: Schedule, block: BlockRV, reduction: LoopRV, threads: ExprRV, lanes: int) -> None:
    """Spread a reduction loop over threads, which take its vectors in turn and load each into registers."""
    # The copy of a row that data choose would be as large as all the rows.
    streamed = [access for access in _streamed(sch.cursor(block)) if lanes > 1 and not ops.loaded(*access.indices)]
    vectors, vector = sch.split(reduction, [None, lanes])
    turn, own = sch.split(vectors, [None, threads])
    sch.reorder(own, turn)
    for access in streamed:
        copy = sch.cache_read(block, reads(sch.get(block).definition).index(access.buffer), "local", [block])
        sch.compute_at(copy, turn, preserve_unit_loops=True)
        sch.annotate(copy, LANES, lanes)
    sch.unroll(vector)
    sch.bind(own, "threadIdx.x")


def _draw_shape(sch: Schedule, at: Cursor, lanes: int, target: Target) -> list[ExprRV]:
    """Draw the rows in a block and the threads in a row, favouring a few loads a thread unless the device idles."""
    rows, vectors = patterns.size(at.definition, False), -(-patterns.size(at.definition, True) // lanes)
    most = min(target.limits.max_threads, 1 << (vectors - 1).bit_length())
    filling = target.cores * THREADS_PER_MULTIPROCESSOR / rows
    counts = [most >> halvings for halvings in reversed(range(min(6, most.bit_length())))]
    usual = nearest(counts, max(vectors / LOADS_PER_THREAD, filling))
    threads = sch.sample_choice("row.threads", counts, usual)
    # Enough to fill a block with a quarter of the usual threads in each. With too many of both, it is rejected.
    heights = sorted({min(1 << n, rows) for n in range((4 * BLOCK_THREADS // usual).bit_length())})
    return [sch.sample_choice("row.rows", heights, nearest(heights, BLOCK_THREADS / 2 / usual)), threads]


def _streamed(at: Cursor) -> list[Access]:
    """The operands, each read at one place, that the last long reduction axis steps through element by element."""
    axes = [axis.var for axis in at.definition.axes if axis.reduce and axis.var.extent > 1]
    found = list({(access.buffer, access.indices): access for access in patterns.inputs(at.definition)}.values())
    alone = [access for access in found if sum(other.buffer is access.buffer for other in found) == 1]
    return [access for access in alone if axes and patterns.offset(access).coefficient(axes[-1]) == 1]


def _lanes(at: Cursor, target: Target) -> int:
    """The elements in a vector: as many as one load holds and as divide the last reduction axis."""
    sizes = [access.buffer.itemsize for access in _streamed(at)]
    extents = [axis.var.extent for axis in at.definition.axes if axis.reduce and axis.var.extent > 1]
    return gcd(target.vector_bytes // max(sizes), extents[-1]) if sizes else 1
