"""Binding the nests that no other rule has given to blocks and threads."""

from collections.abc import Sequence

from sketchtune.analysis.launch import bound_loops
from sketchtune.ir.stmt import For
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.primitives.finding import loop_role
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, ExprRV, LoopRV
from sketchtune.space import patterns, tiling
from sketchtune.space.branching import attempt
from sketchtune.target import Target

# As in TVM: the block sizes on offer, and the blocks past which each thread takes several elements.
THREADS = (32, 64, 128, 256, 512, 1024)
MAX_BLOCKS = 256
USUAL_THREADS = 256  # several such blocks fit a multiprocessor of any arch


def auto_bind(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Bind as many of the leading spatial loops as can run at once. With none, the kernel has one thread."""
    at = sch.cursor(block)
    if patterns.is_root(at) or not patterns.is_root(at.scope) or bound_loops(at.path[1:2], "blockIdx"):
        return [sch]
    if patterns.is_claimed(at.path[1]):
        return [sch]
    if at.loops[:1] != [at.path[1]] and at.block is not at.path[1]:  # under an `if`, which no loop can be put around
        return [sch]
    has_threads = bound_loops(at.path[1:2], "threadIdx")
    for count in reversed(range(_leading_spatial(at.loops) + 1)):
        with attempt(sch):
            loops = sch.get_loops(block)
            loop = tiling.fuse(sch, loops[:count]) if count else sch.add_unit_loop(loops[0] if loops else block)
            if has_threads:
                sch.bind(loop, "blockIdx.x")
            else:
                bind_spatial(sch, loop)
            break
    return [sch]


def bind_spatial(sch: Schedule, loop: LoopRV, site: str | None = None) -> LoopRV:
    """Spread a loop over blocks and threads, and return the innermost of the loops that it becomes.

    The threads of a block are drawn at the `site` of that name, or as in TVM at one without a name.
    """
    extent = sch.get(loop).extent
    if extent > MAX_BLOCKS * THREADS[-1]:
        inner, blocks, threads = sch.split(loop, [None, MAX_BLOCKS, THREADS[-1]])
        sch.reorder(blocks, threads, inner)
    else:
        counts = [count for count in THREADS if count <= extent] or [extent]
        if site:
            count: ExprRV | int = sch.sample_choice(site, counts, min(USUAL_THREADS, counts[-1]))
        else:
            count = tiling.draw(sch, counts) if len(counts) > 1 else counts[0]
        blocks, inner = sch.split(loop, [None, count])
        threads = inner
    sch.bind(blocks, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    return inner


def bind_unbound(sch: Schedule, target: Target) -> None:
    """Post-process by binding each nest that is still unbound: one that a rule made, or that a user's rules left."""
    for kernel in sch.func.root.body:
        if not bound_loops((kernel,), "blockIdx"):
            for block in child_blocks((kernel,))[:1]:
                auto_bind(sch, sch.find(block), target)


def _leading_spatial(loops: Sequence[For]) -> int:
    for count, loop in enumerate(loops):
        if loop.kind != "serial" or loop_role(loop) != "spatial":
            return count
        if len(loop.body) > 1:
            return count + 1
    return len(loops)
