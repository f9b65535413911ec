"""Vectors for stages that read at coordinates which a formula gives, as a resize or a warp does.

for y, x, c in grid(720, 1280, 3):          for y_0, x_0 in grid(180, 80):
    Y[y, x, c] = X[f(y), g(x), c]     ->        for part in unroll(3):           # of 16 pixels of 3 channels
                                                    for y_1 in unroll(4):        # these rows share g(x)
                                                        for lane in vectorized(16): ...
"""

from sketchtune.analysis import stage
from sketchtune.ir import dtypes
from sketchtune.ir.index import MEMORY, Opaque, Var
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.branching import branch, pass_over
from sketchtune.space.cpu.pipelines import PIPELINE
from sketchtune.target import Target

MAX_CHANNELS = 4  # a last axis this short leaves most of a vector empty
ROWS, USUAL_ROWS = (1, 2, 4), 4  # measured on a bilinear resize, more gain nothing


def resample_in_vectors(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Fill whole vectors along the row of a last stage that gathers along it, or leave the stage."""
    at, results = sch.cursor(block), list[Schedule]()
    is_last = patterns.is_untouched(at) and not stage.is_reduction(at.definition) and not finding.consumers(at)
    lanes = target.vector_bytes // dtypes.itemsize("float32")
    axes = [axis.var for axis in at.definition.axes if axis.var.extent > 1]
    along = len(axes) - 1 - (len(axes) > 1 and axes[-1].extent <= MAX_CHANNELS)
    is_open = is_last and axes and PIPELINE not in at.definition.attrs
    if not (is_open and axes[along].extent >= lanes and _gathers_along(at.definition, axes[along])):
        return pass_over(sch, "it is no last stage that computes the coordinates at which it reads along its rows")
    with branch(sch, results) as tiled:
        loops = [loop for loop in tiled.get_loops(block) if tiled.get(loop).extent > 1]
        columns, lane = tiled.split(loops[along], [None, lanes])
        unrolled = []
        if channels := loops[along + 1 :]:
            part, lane = tiled.split(tiled.fuse(lane, *channels), [None, lanes])
            unrolled.append(part)
        if along:
            _, row = tiled.split(loops[along - 1], [None, tiled.sample_choice("resample.rows", ROWS, USUAL_ROWS)])
            unrolled.append(row)
        tiled.reorder(columns, *unrolled, lane)
        for loop in unrolled:
            tiled.unroll(loop)
        tiled.vectorize(lane)
    return [*results, sch]


def _gathers_along(definition: Definition, axis: Var) -> bool:
    atoms = (atom for access in patterns.inputs(definition) for atom, _ in patterns.offset(access).terms)
    return any(isinstance(atom, Opaque) and axis in atom.vars and MEMORY not in atom.vars for atom in atoms)
