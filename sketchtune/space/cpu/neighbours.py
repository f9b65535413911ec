"""The element-wise stages before and after a reduction that its planner may compute inside its loops."""

from sketchtune.analysis import stage
from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.constants import constant_buffers
from sketchtune.ir.expr import Buffer
from sketchtune.ir.stmt import Block
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import Cursor, refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.cpu import microkernels


def roles(sch: Schedule, block: BlockRV) -> dict[BlockRV, str]:
    at = sch.cursor(block)
    found = dict.fromkeys(_producers(at, constant_buffers(sch.func)), "producer")
    return {sch.find(other): role for other, role in (found | dict.fromkeys(_epilogue(at), "epilogue")).items()}


def _is_element_wise(at: Cursor) -> bool:
    """Whether it is a plain stage that stores at its own axes, or at 0 where a dimension has no other index."""
    definition, element = at.definition, stage.element(at.definition)
    is_plain = patterns.is_untouched(at, guarded=True) and stage.sole_store(definition)
    if not (element and is_plain) or stage.is_reduction(definition):
        return False
    is_free = not {patterns.TILED, "schedule_rule"} & definition.attrs.keys()
    stored_at = [index.atom for index in element if index.lo < index.hi]
    return is_free and stored_at == microkernels.long_axes(definition, False)


def _producers(at: Cursor, constants: set[Buffer]) -> list[Block]:
    """The element-wise stages that make an operand for this block alone, and are no other reduction's epilogue."""
    found = []
    for producer in finding.producers(at):
        there, output = refind(at.root, producer), writes(producer.definition)[0]
        follows = any(stage.is_reduction(earlier.definition) for earlier in finding.producers(there))
        is_own = output in at.scope.definition.allocs and output not in constants and len(finding.consumers(there)) == 1
        if is_own and not follows and _is_element_wise(there) and output not in writes(at.definition):
            found.append(producer)
    return found


def _epilogue(at: Cursor) -> list[Block]:
    """The block's only consumer, if that reads each sum once and in order, and so can take it from the registers."""
    match finding.consumers(at):
        case [only] if _is_element_wise(refind(at.root, only)) and patterns.reads_in_order(only.definition):
            is_as_large = patterns.size(only.definition) == patterns.size(at.definition, False)
            return [only] if is_as_large and writes(at.definition)[0] in reads(only.definition) else []
    return []
