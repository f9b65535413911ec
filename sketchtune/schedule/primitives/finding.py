"""Finding blocks by their place in the dataflow, and the loops at which one could be computed."""

from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.dependence import shared_loops
from sketchtune.errors import ScheduleError
from sketchtune.ir.expr import Const, Load, Op
from sketchtune.ir.stmt import Block, For, Store
from sketchtune.schedule.primitives import inlining, placement
from sketchtune.schedule.primitives.cursor import Cursor, child_blocks, refind
from sketchtune.schedule.sampling import INLINE, ROOT, Locations


def producers(at: Cursor) -> list[Block]:
    """The earlier blocks of the same scope that write what this one reads or updates."""
    flow, found = dataflow(at.scope.definition), []
    for buffer in (*reads(at.definition), *writes(at.definition)):
        blocks = [(access.block, access.write) for access in flow.accesses(buffer)]
        own = next(position for position, (block, _) in enumerate(blocks) if block is at.block)
        found += [block for block, write in blocks[:own] if block and write]
    return list(dict.fromkeys(found))


def consumers(at: Cursor) -> list[Block]:
    """The later blocks of the same scope that read or update what this one writes."""
    flow, found = dataflow(at.scope.definition), []
    for buffer in writes(at.definition):
        blocks = [access.block for access in flow.accesses(buffer)]
        found += [block for block in blocks[blocks.index(at.block) :] if block and block is not at.block]
    return list(dict.fromkeys(found))


def outputs(scope: Cursor) -> list[Block]:
    """The blocks directly in a block that write a buffer which that does not allocate."""
    own = {*scope.definition.allocs}
    return [block for block in child_blocks(scope.definition.body) if not own.issuperset(writes(block.definition))]


def loop_role(loop: For) -> str:
    """Return "spatial" or "reduce" if the blocks under a loop bind it to such axes alone, else "other"."""
    bound = [stage.bound_loops(block) for block in child_blocks(loop.body)]
    spatial, reduce = (any(loop.var in sides[side] for sides in bound) for side in (0, 1))
    return "other" if spatial == reduce else "spatial" if spatial else "reduce"


def locations(at: Cursor, max_instances: int | None) -> tuple[Locations, list[For]]:
    """Return the compute locations of a block, and the list of loops that a location's position indexes.

    A place at which the block would run more than `max_instances` times is left out.
    """
    flow = dataflow(at.scope.definition)
    uses = [read for buffer in writes(at.definition) for read in flow.reads(buffer)]
    loops = refind(at.root, uses[0].block).loops[: len(shared_loops(uses))] if uses and uses[0].block else []
    roles = [loop_role(loop) for loop in loops]
    while roles and roles[-1] != "spatial":
        roles.pop()
    offered, reducing = [INLINE, ROOT], False
    for position, (loop, role) in enumerate(zip(loops, roles)):
        if loop.extent > 1:
            if reducing and role == "spatial":
                break
            reducing = role != "spatial"
            offered.append(position)

    def instances(position: int) -> int:
        if position != INLINE:
            root = placement.compute_at(at, refind(at.root, loops[position]), True, -1)
            return prod(loop.extent for loop in refind(root, at).loops)
        inlining.compute_inline(at)
        match stage.sole_store(at.definition):
            case Store(value=Load() | Op("if_then_else", (_, Load(), Const()))):
                return 0  # a copy, padded or not, which its consumers' loads replace
        return sum(prod(var.extent for var in read.loops) for read in uses)

    def is_legal(position: int) -> bool:
        try:
            return position == ROOT or instances(position) <= (max_instances or float("inf"))
        except ScheduleError:
            return False

    return Locations(tuple(offered), is_legal), loops
