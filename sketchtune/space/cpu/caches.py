"""Cache tiles for stages that reduce nothing, but come back to what they read: transposes and stencils."""

from sketchtune.analysis import stage
from sketchtune.analysis.dependence import by_buffer
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.branching import branch, pass_over
from sketchtune.space.cpu.pipelines import PIPELINE
from sketchtune.target import Target


def cache_tiles(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Tile a last stage in two levels, or leave it. Its producers can then be computed for each tile, with a halo."""
    at, results = sch.cursor(block), list[Schedule]()
    is_last = patterns.is_untouched(at) and not stage.is_reduction(at.definition) and not finding.consumers(at)
    if PIPELINE in at.definition.attrs or not (is_last and _revisits_lines(at.definition)):
        return pass_over(sch, "it ends a pipeline, or is no last stage that transposes or reads several rows")
    with branch(sch, results) as tiled:
        loops = [loop for loop in tiled.get_loops(block) if tiled.get(loop).extent > 1]
        tiles = [tiled.split(loop, tiled.sample_tile(loop, 2)) for loop in loops]
        tiled.reorder(*(tile[level] for level in (0, 1) for tile in tiles))
    return [*results, sch]


def _revisits_lines(definition: Definition) -> bool:
    """Whether a later row of the output reads cache lines that an earlier one has read."""
    axes = [axis.var for axis in definition.axes if axis.var.extent > 1]
    for found in by_buffer(patterns.inputs(definition)).values() if len(axes) > 1 else ():
        position = patterns.offset(found[0])
        is_transposed = abs(position.coefficient(axes[-1])) > 1 and any(position.coefficient(v) == 1 for v in axes)
        if is_transposed or len({access.indices[:-1] for access in found}) > 1:
            return True
    return False
