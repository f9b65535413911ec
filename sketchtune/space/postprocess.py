"""The post-processors that every target has, and what others are built from."""

from collections.abc import Callable

from sketchtune.analysis import stage
from sketchtune.ir.annotations import UNROLL_PRAGMA
from sketchtune.ir.stmt import Block, Definition, Stmt, walk
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space.branching import attempt
from sketchtune.target import Target

UNROLL = "meta_schedule.unroll_explicit"


def blocks(sch: Schedule, wanted: Callable[[Definition], object]) -> list[BlockRV]:
    """The blocks below the root that are wanted, in program order."""
    found = [stmt for stmt in walk(sch.func.root.body) if isinstance(stmt, Block) and wanted(stmt.definition)]
    return [sch.find(block) for block in found]


def decompose(sch: Schedule, target: Target) -> None:
    """Move each init out of its reduction loops, unless a GPU's threads share those."""
    for block in blocks(sch, lambda definition: definition.init):
        with attempt(sch):
            reduced = stage.bound_loops(sch.get(block))[1]
            loops = [loop for loop in sch.get_loops(block) if loop.value in reduced]
            if loops and not any(sch.get(loop).thread for loop in loops):
                sch.decompose_reduction(block, next((loop for loop in loops if loop.value.extent > 1), loops[-1]))


def unroll(sch: Schedule, target: Target) -> None:
    if steps := take(sch, UNROLL):
        for nest in sch.func.root.body:
            for loop in outer_loops(sch, nest)[:1]:
                if UNROLL_PRAGMA not in sch.get(loop).attrs:  # as a planner's own choice
                    sch.annotate(loop, UNROLL_PRAGMA, steps)


def outer_loops(sch: Schedule, nest: Stmt) -> list[LoopRV]:
    inside = child_blocks((nest,))
    return sch.get_loops(sch.find(inside[0])) if inside else []


def take(sch: Schedule, key: str) -> int:
    """Read and remove one of the root's annotations; 0 if it has none."""
    value = sch.func.root.attrs.get(key)
    if not isinstance(value, int):
        return 0
    sch.unannotate(sch.get_block("root", position=0), key)
    return value
