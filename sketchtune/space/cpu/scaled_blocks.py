"""A product whose blocks of terms each have a scale: the sum over its blocks, which follows its register tile."""

from sketchtune.analysis import stage
from sketchtune.analysis.access import writes
from sketchtune.analysis.constants import constant_buffers
from sketchtune.ir.instructions import INSTRUCTIONS
from sketchtune.ir.stmt import Block, Definition
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import Cursor, refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import patterns
from sketchtune.space.branching import attempt
from sketchtune.space.cpu import neighbours, panels
from sketchtune.space.cpu.intrinsic_plans import Product
from sketchtune.space.intrinsics import Fit


def scaling_of(at: Cursor, fit: Fit) -> list[Block]:
    """The block's only consumer, if that sums its results over batch axes, as it does those of blocks with scales."""
    match finding.consumers(at):
        case [only] if fit.name in INSTRUCTIONS and patterns.is_plain_reduction(refind(at.root, only)):
            summed = summed_axes(at.definition, only.definition)
            is_temporary = writes(at.definition)[0] in at.scope.definition.allocs
            return [only] if is_temporary and summed and set(summed) <= set(fit.axes["b"]) else []
    return []


def summed_axes(product: Definition, consumer: Definition) -> list[int]:
    """The positions of a product's axes that its consumer reduces, if those come last and it reads in order."""
    found = {access.indices for access in patterns.inputs(consumer) if access.buffer in writes(product)}
    read, written = (tuple(axis.var.index for axis in own.axes[: len(consumer.axes)]) for own in (consumer, product))
    kinds = [axis.reduce for axis in consumer.axes]
    is_plain = found == {read} and stage.element(product) == written and kinds == sorted(kinds)
    return [position for position, reduces in enumerate(kinds) if reduces and is_plain]


def scale_in_tile(sch: Schedule, copy: BlockRV, tile: LoopRV, block: LoopRV, product: Product, width: int) -> None:
    """Add each block's sums to the tile's results as soon as they are complete, with weights' scales from panels."""
    (scaling,) = sch.get_consumers(copy)
    sch.compute_inline(copy)
    epilogue = [other for other, role in neighbours.roles(sch, scaling).items() if role == "epilogue"]
    sch.reverse_compute_at(scaling, block, preserve_unit_loops=True)
    definition, constants = sch.get(scaling).definition, constant_buffers(sch.func)
    column = definition.axes[product.fit.axes["n"][0]].var
    for buffer, packing in panels.packable(definition, column, constants).items():
        if buffer in constants and column in packing.dims:
            panels.pack(sch, scaling, buffer, packing.panels({column: width}), packing.order)
    sch.annotate(scaling, patterns.TILED, "SRS")
    own = patterns.own_loops(sch, scaling)
    sch.reorder(*patterns.with_role(sch, own, "reduce"), *(spatial := patterns.with_role(sch, own, "spatial")))
    for loop in spatial[:-1]:
        sch.unroll(loop)
    for other in epilogue:
        with attempt(sch):
            sch.reverse_compute_at(other, tile, preserve_unit_loops=True)
