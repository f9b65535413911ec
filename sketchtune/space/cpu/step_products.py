"""A recurrence whose rows share the weights of a product, as those of a recurrent layer do.

Row by row, each would read all the weights at each step. Here the steps stay outermost, and threads share each stage of
a step. The product has a register tile of several rows, and each thread keeps its panels of the weights in its cache.
"""

from collections.abc import Collection

from sketchtune.analysis import products, stage
from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.dependence import carried
from sketchtune.ir import ops
from sketchtune.ir.annotations import UNROLL_PRAGMA
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.stmt import Definition, For
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.branching import attempt, branch
from sketchtune.space.cpu import microkernels, panels
from sketchtune.target import Target

MIN_WEIGHT_BYTES = 1 << 16  # Fewer stay in L1, so that reading them again for each row costs little.
# A step's stage is shared if it takes a few microseconds: so many multiply-adds, or elements with a cell's functions.
MIN_SHARED_TERMS, MIN_SHARED_ELEMENTS = 1 << 17, 1 << 11


def tile_step_products(sch: Schedule, target: Target) -> list[Schedule]:
    results, constants = list[Schedule](), constant_buffers(sch.func)
    with branch(sch, results) as own:
        for steps in (nest for nest in sch.func.root.body if isinstance(nest, For) and len(nest.body) > 1):
            stages = {block: _shared_weights(block.definition, constants) for block in child_blocks(steps.body)}
            if any(stages.values()) and carried(steps):
                for block, weights in stages.items():
                    own.annotate(handle := own.find(block), patterns.TILED, "SRS" if weights else "S")
                    if weights:
                        _tile(own, handle, weights, target)
                    _share(own, handle, steps.extent * (MIN_SHARED_TERMS if weights else MIN_SHARED_ELEMENTS), target)
    return [each for each in results if each.func is not sch.func] or [sch]


def _shared_weights(definition: Definition, constants: Collection[Buffer]) -> Buffer | None:
    """The constant factor of a product over steps, rows, columns and terms, if only the last two index it."""
    if [axis.reduce for axis in definition.axes] == [False, False, False, True]:
        axes = [axis.var for axis in definition.axes]
        for factor in products.factors(stage.sole_store(definition)) or ():
            is_weight = isinstance(factor, Load) and ops.variables(factor).intersection(axes) == {*axes[2:]}
            if is_weight and (buffer := ops.loaded(factor)[0]) in constants and buffer.nbytes >= MIN_WEIGHT_BYTES:
                return buffer
    return None


def _tile(sch: Schedule, block: BlockRV, weights: Buffer, target: Target) -> None:
    definition, loops = sch.get(block).definition, patterns.own_loops(sch, block)
    _, rows, columns, _ = (axis.var for axis in definition.axes)
    if len(loops) != 3 or not (packing := panels.packable(definition, columns, {weights}).get(weights)):
        raise sch.cursor(block).refusal("has no loop for each axis but the step, or weights that no panel can hold")
    vectors = max(target.vector_registers // microkernels.USUAL_ROWS, 2)
    height = microkernels.evenly(rows.extent, (target.vector_registers - 1) // vectors - 1)
    width = vectors * patterns.lanes(definition, target)
    copy = panels.pack(sch, block, weights, packing.panels({columns: width}), packing.order)
    sch.annotate(copy, "schedule_rule", "None")  # or a rule would inline it
    (strip, row), (panel, column) = (sch.split(loop, [None, side]) for loop, side in zip(loops, (height, width)))
    sch.reorder(panel, strip, loops[2], row, column)
    sch.unroll(row)
    sch.vectorize(column)
    sch.annotate(loops[2], UNROLL_PRAGMA, 0)


def _share(sch: Schedule, block: BlockRV, least_points: int, target: Target) -> None:
    for loop in patterns.own_loops(sch, block)[:1]:
        if target.cores > 1 and sch.get(loop).extent > 1 and patterns.size(sch.get(block).definition) >= least_points:
            with attempt(sch):
                sch.parallel(loop)
