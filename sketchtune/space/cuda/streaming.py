"""Scheduling nests that read each input about once. They need wide, coalesced loads from enough threads."""

from math import gcd, prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses, writes
from sketchtune.analysis.launch import bound_loops
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import patterns, tiling
from sketchtune.space.branching import attempt
from sketchtune.space.cuda.binding import THREADS, USUAL_THREADS
from sketchtune.space.cuda.classic import UNROLL_STEPS
from sketchtune.space.cuda.copies import LANES
from sketchtune.space.postprocess import UNROLL
from sketchtune.target import Target

USUAL_UNROLL = 64  # statements: a thread's share of a row of ordinary length


def element_wise(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Each thread computes one vector of a stage with no reduction."""
    at = sch.cursor(block)
    if is_free(at) and not stage.is_reduction(at.definition):
        with attempt(sch):
            thread_per_vector(sch, block, target)
    return [sch]


def is_free(at: Cursor) -> bool:
    """Whether a block is a stage with a kernel to itself, which nothing has been bound in."""
    if not patterns.is_kernel(at) or bound_loops(at.path[1:2], "") or not stage.is_complete(at.definition):
        return False
    if patterns.PLANNED in at.definition.attrs:
        return False
    return all(loop.kind == "serial" and not loop.attrs and loop.extent for loop in at.loops)


def thread_per_vector(sch: Schedule, block: BlockRV, target: Target) -> None:
    """Neighbouring threads write neighbouring vectors. Each runs the whole of any reduction, in registers."""
    loops, output = sch.get_loops(block), next(a for a in accesses((sch.get(block),)) if a.write)
    reducing = patterns.with_role(sch, loops, "reduce")
    spatial = [loop for loop in loops if loop not in reducing]
    spatial.sort(key=lambda loop: (loop.value.extent > 1, -abs(patterns.offset(output).coefficient(loop.value))))
    spatial = spatial or [sch.add_unit_loop(loops[0] if loops else block)]
    count = prod(loop.value.extent for loop in spatial)
    row = _row(sch, block, spatial)
    widest = gcd(target.vector_bytes // output.buffer.itemsize, prod(loop.value.extent for loop in row))
    lanes = sch.sample_choice("stream.lanes", sorted({1, widest}), usual := usual_lanes(count, widest, target))
    counts = sorted({*thread_counts(count), *thread_counts(count // widest)})
    threads = sch.sample_choice("stream.threads", counts, min(USUAL_THREADS, count // usual))
    sch.reorder(*spatial, *reducing)
    along, vector = sch.split(tiling.fuse(sch, row), [None, lanes])
    if reducing:
        sch.reorder(*reducing, vector)
        for position in range(len(writes(sch.get(block).definition))):
            with attempt(sch):
                result = sch.cache_write(block, position, "local")
                sch.reverse_compute_at(result, along, preserve_unit_loops=True)
                sch.annotate(result, LANES, lanes)
    grid, own = sch.split(tiling.fuse(sch, [*spatial[: -len(row)], along]), [None, threads])
    sch.bind(grid, "blockIdx.x")
    sch.bind(own, "threadIdx.x")
    sch.vectorize(vector)


def _row(sch: Schedule, block: BlockRV, loops: list[LoopRV]) -> list[LoopRV]:
    """The innermost loops that every access steps through as it would through one."""
    found, row = accesses((sch.get(block),)), loops[-1:]
    for outer in () if stage.is_reduction(sch.get(block).definition) else loops[-2::-1]:
        if not patterns.are_contiguous(found, outer.value, row[0].value):
            break
        row.insert(0, outer)
    return row


def usual_lanes(count: int, widest: int, target: Target) -> int:
    """Wide vectors gain once they fill the device."""
    return widest if count // widest >= target.cores * USUAL_THREADS else 1


def thread_counts(vectors: int) -> list[int]:
    return sorted({min(threads, vectors) for threads in THREADS})


def unroll(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Annotate the root with a limit for unrolling the kernels that are no planner's."""
    is_left = not all(map(patterns.is_claimed, sch.func.root.body))
    if patterns.is_root(sch.cursor(block)) and patterns.has_reduction(sch.original) and is_left:
        sch.annotate(block, UNROLL, sch.sample_choice("unroll", list(UNROLL_STEPS), USUAL_UNROLL))
    return [sch]
