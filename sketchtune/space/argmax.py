"""The rewrite that gives an argmax vectors and threads along its terms, as plain reductions have them."""

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.analysis.selections import Selection
from sketchtune.ir.stmt import Evaluate
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.primitives.formulas import size
from sketchtune.schedule.primitives.selections import selection_at
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import inline, patterns, tiling
from sketchtune.space.branching import attempt, pass_over
from sketchtune.space.cpu.loops import MAX_SERIAL_INSTANCES
from sketchtune.target import Target

MIN_TERMS = 32  # in a shorter row, joining the lanes twice takes longer than the row itself
FEW_ROWS = 16  # fewer fill no vector
CHUNK = 1024  # joining a chunk's lanes then costs little, and the second look at one chunk comes from L1
MIN_CHUNKS = 4  # with fewer, reading the whole row again costs no more


def decompose_argmaxes(sch: Schedule, target: Target) -> list[Schedule]:
    """Decompose each argmax and argmin that has long rows along memory, or too few rows to share out.

    If the rows do not lie along memory, the program is also offered as it was.
    """
    before, may_lose = sch.copy(), False
    for node in child_blocks(sch.func.root.body):
        block = BlockRV(node.definition.identity)
        found = selection_at(sch.cursor(block)) if sch.has(block) and not stage.commutes(node.definition) else None
        if found and size(found.terms) >= MIN_TERMS and (_runs_along_memory(found) or size(found.rows) < FEW_ROWS):
            with attempt(sch):
                _decompose(sch, sch.find(node), found, target)
                may_lose |= not _runs_along_memory(found)
    if sch.func is before.func:
        return pass_over(sch, "it has no argmax whose rows are long, and either few or along memory")
    return [sch, before] if may_lose else [sch]


def _runs_along_memory(found: Selection) -> bool:
    last = [var for var in found.terms if var.extent > 1][-1]
    return any(abs(patterns.offset(access).coefficient(last)) == 1 for access in accesses((Evaluate(found.key),)))


def _decompose(sch: Schedule, block: BlockRV, found: Selection, target: Target) -> None:
    # Afterwards a producer has several readers, and would be stored whole.
    for producer in reversed(finding.producers(sch.cursor(block))):
        inline.inline_if_free(sch, sch.find(producer), target)
    sch.decompose_argmax(block, CHUNK if size(found.terms) >= MIN_CHUNKS * CHUNK else None)
    # The last nest looks short, but is not where the rows hold NaNs.
    if target.kind == "cpu" and size(found.rows) > 1 and size((*found.rows, *found.terms)) > MAX_SERIAL_INSTANCES:
        sch.parallel(tiling.fuse(sch, sch.get_loops(block)[: len(found.rows)]))
