"""Stages that pad a reduction's input. A tiled reduction has them made for each block, or does without them."""

from sketchtune.analysis import stage
from sketchtune.analysis.access import writes
from sketchtune.ir import ops
from sketchtune.ir.expr import Const, Load, Op
from sketchtune.ir.stmt import Block, Store
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.branching import branch


def pads(sch: Schedule, block: BlockRV) -> list[Block]:
    """The producers that only surround another buffer with one number, and only for this block."""
    consumer, found = sch.cursor(block), []
    for producer in finding.producers(consumer):
        match stage.sole_store(producer.definition):
            case Store(value=Op("if_then_else", (test, Load(), Const() | Load(indices=())))) if not ops.loaded(test):
                at = refind(consumer.root, producer)
                is_temporary = writes(producer.definition)[0] in at.scope.definition.allocs
                if is_temporary and patterns.is_untouched(at) and len(finding.consumers(at)) == 1:
                    found.append(producer)
    return found


def inlined(sch: Schedule, block: BlockRV) -> Schedule | None:
    """A copy of the schedule in which the block reads the pads' sources, behind their tests."""
    made: list[Schedule] = []
    if found := pads(sch, block):
        with branch(sch, made) as copy:
            for pad in [copy.find(pad) for pad in found]:
                copy.compute_inline(pad)
    return made[0] if made else None
