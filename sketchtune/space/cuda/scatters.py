"""Scatters on a GPU. There are no atomics, so that a kernel gives the same bits in every run."""

from math import prod

from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import tiling
from sketchtune.space.branching import branch, pass_over
from sketchtune.space.cuda.binding import bind_spatial
from sketchtune.space.cuda.rows import THREADS_PER_MULTIPROCESSOR
from sketchtune.space.scatters import in_order, scatter_of
from sketchtune.target import Target

SITE = "scatter.threads"
MIN_UPDATES = 32  # for a thread with bins of its own; it also gets at least as many as it has bins to clear


def bind_scatter(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Bind a scatter's independent loops. If they do not fill the device, add private bins, or owners of the bins."""
    results, scatter = list[Schedule](), scatter_of(sch.cursor(block))
    if scatter is None or scatter.top not in sch.func.root.body:
        return pass_over(sch, "it stores at no loaded index, or its nest is already scheduled")
    wanted = target.cores * THREADS_PER_MULTIPROCESSOR // prod(var.extent for var in scatter.independent)
    parts = min(wanted, prod(var.extent for var in scatter.carriers) // max(scatter.bins, MIN_UPDATES))
    if scatter.commutes and parts > 1:
        with branch(sch, results) as private:
            independent, carriers = in_order(private, block, scatter.independent, scatter.carriers)
            part, _ = private.split(tiling.fuse(private, carriers), [parts, None])
            # Under another loop, the bins are cleared by a kernel of their own.
            independent = independent or [private.add_unit_loop(part)]
            private.privatize(part)
            private.reorder(part, *independent)
            bind_spatial(private, private.fuse(part, *independent), SITE)
    if (owners := min(wanted, scatter.labels)) > 1:
        with branch(sch, results) as owned:
            independent, carriers = in_order(owned, block, scatter.independent, scatter.carriers)
            owner = owned.partition_scatter((independent or carriers)[0], owners)
            bind_spatial(owned, tiling.fuse(owned, [owner, *independent]), SITE)
    if scatter.independent and not results:
        with branch(sch, results) as plain:
            independent, _ = in_order(plain, block, scatter.independent, scatter.carriers)
            bind_spatial(plain, tiling.fuse(plain, independent), SITE)
    return results or [sch]
