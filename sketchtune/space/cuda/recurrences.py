"""Binding the independent axes of scans, recurrences, ragged rows and searches: a thread runs each row."""

from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import loop_nests, patterns, tiling
from sketchtune.space.branching import attempt
from sketchtune.space.cuda.binding import THREADS, bind_spatial
from sketchtune.target import Target


def thread_per_row(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Rows inside a loop that stays serial share one block of threads, since only those can wait for each other."""
    at = sch.cursor(block)
    if patterns.is_root(at) or not loop_nests.is_recurrence(at.path[1]):
        return [sch]
    with attempt(sch):
        for row in loop_nests.as_rows(sch, block):
            own = sch.get(row).definition
            loops = sch.get_loops(row)[-len(own.axes) :] if own.axes else []
            # Neighbouring threads should touch neighbouring elements.
            found = patterns.inputs(own)
            apart = [sum(abs(patterns.offset(a).coefficient(axis.var)) > 1 for a in found) for axis in own.axes]
            loops = [loops[position] for position in sorted(range(len(loops)), key=lambda n: -apart[n])]
            if not loops:
                continue
            sch.reorder(*loops)
            fused = tiling.fuse(sch, loops)
            if len(sch.cursor(fused).path) == 2:
                bind_spatial(sch, fused, "recurrence.threads")
            else:
                sch.bind(sch.split(fused, [None, min(sch.get(fused).extent, THREADS[-1])])[1], "threadIdx.x")
    return [sch]
