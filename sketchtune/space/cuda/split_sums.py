"""The second kernel of split-K. Each thread adds up the parts of one vector in order, and applies the epilogue."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from sketchtune.analysis.kernel_work import KernelWork, StoreWork, Transfer
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns, tiling
from sketchtune.space.cuda import streaming, work
from sketchtune.space.cuda.binding import USUAL_THREADS
from sketchtune.space.planning import Choose
from sketchtune.target import Target


class Merge(NamedTuple):
    threads: int
    lanes: int


def choose_merge(choose: Choose, shape: Sequence[int], itemsize: int, target: Target) -> Merge:
    """For sums of this shape."""
    widest = gcd(target.vector_bytes // itemsize, shape[-1])
    lanes = choose("merge.lanes", sorted({1, widest}), streaming.usual_lanes(prod(shape), widest, target))
    return Merge(choose("merge.threads", streaming.thread_counts(prod(shape) // lanes), USUAL_THREADS), lanes)


def merge_work(result: work.Copier, itemsize: int, parts: int, merge: Merge, unroll: int) -> KernelWork:
    (threads, lanes), origin = merge, result.origin
    sides = {var: var.extent for var in origin.dims}
    count, box, left = prod(sides.values()), list[int](), threads * lanes
    for side in reversed(sides.values()):
        box.insert(0, min(side, left))
        left = -(-left // side)
    request, size = work.side_by_side(lanes, itemsize), parts * itemsize
    read = Transfer("global", False, itemsize, parts * lanes, request, threads * lanes * size, count * size)
    total = work.in_registers(True, itemsize, lanes)
    write, *others = result.transfers(result.requests(work.in_turn(sides, lanes), -1, lanes), lanes, box)
    stores = (
        work.cleared(itemsize, lanes, threads),
        StoreWork((total, read), ("add",), *work.straight(lanes, [parts], unroll), threads),
        StoreWork((write, total._replace(write=False), *others), origin.operations, lanes, 1, threads),
    )
    return KernelWork(-(-count // (threads * lanes)), threads, 0, lanes * itemsize, stores)


def add_parts(sch: Schedule, total: BlockRV, result: BlockRV, merge: Merge) -> None:
    loops = sch.get_loops(result)
    if merge.lanes > 1:
        loops[-1], vector = sch.split(loops[-1], [None, merge.lanes])
    grid, threads = sch.split(tiling.fuse(sch, loops), [None, merge.threads])
    sch.compute_at(total, threads)
    sch.set_scope(total, 0, "local")
    if merge.lanes > 1:
        (part,), (lane,) = (patterns.with_role(sch, sch.get_loops(total)[-2:], role) for role in ("reduce", "spatial"))
        sch.reorder(part, lane)
        sch.vectorize(lane)
        sch.vectorize(vector)
    sch.bind(grid, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
