"""The element-wise stages around a product, which its planner takes into the product's kernel."""

from collections.abc import Iterable

from sketchtune.analysis.access import reads, writes
from sketchtune.ir.annotations import UNROLL_PRAGMA
from sketchtune.ir.stmt import Stmt
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import inline, patterns
from sketchtune.space.cuda.streaming import is_free
from sketchtune.space.planning import Member


def own_producers(sch: Schedule, block: BlockRV) -> list[BlockRV]:
    """Make one stage of all that could be inlined into each operand. No other block reads such a stage."""
    found = []
    for producer in sch.get_producers(block):
        if not sch.has(producer) or not is_free(sch.cursor(producer)):
            continue
        inline.try_inline(probe := sch.copy(), producer)
        if not probe.has(producer):
            if len(sch.get_consumers(producer)) > 1:
                (buffer,) = writes(sch.get(producer).definition)
                producer = sch.cache_read(block, reads(sch.get(block).definition).index(buffer), "global", [block])
            inline_producers(sch, producer)
            found.append(producer)
    return found


def inline_producers(sch: Schedule, block: BlockRV) -> None:
    tried: set[object] = set()
    while producer := next((p for p in sch.get_producers(block) if p.value not in tried), None):
        tried.add(producer.value)
        if is_free(sch.cursor(producer)):
            inline.try_inline(sch, producer)


def release(sch: Schedule, members: Iterable[Member]) -> list[BlockRV]:
    """Take the claim off a planner's blocks, as it begins to schedule them."""
    blocks = [sch.find(member.block) for member in members]
    for block in blocks:
        sch.unannotate(block, patterns.PLANNED)
    return blocks


def unroll_kernels(sch: Schedule, blocks: Iterable[BlockRV], steps: int) -> None:
    """Give the kernels that hold these blocks a limit for unrolling, in place of the rest of the program's."""
    nests: dict[Stmt, BlockRV] = {sch.cursor(block).path[1]: block for block in blocks}
    for block in nests.values():
        sch.annotate(sch.get_loops(block)[0], UNROLL_PRAGMA, steps)
