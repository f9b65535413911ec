"""The post-processor that prefetches for gathers and scatters, in the nests that no planner has decided about."""

from sketchtune.analysis.access import accesses
from sketchtune.ir.annotations import PREFETCH_DISTANCE, UNLIKELY, UNROLL_PRAGMA
from sketchtune.ir.index import MEMORY
from sketchtune.ir.stmt import For, definitions, walk
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.cpu.nests import PREFETCH_DISTANCES
from sketchtune.space.cpu.tilings import GATHER_PREFETCH
from sketchtune.space.planning import has_claims
from sketchtune.target import Target

# Measured: a core overlaps the misses of single elements by itself, until a buffer takes this much of L3.
L3_SHARE = 0.25


def prefetch_rows(sch: Schedule, target: Target) -> None:
    """Draw a distance for each loop whose iterations go to places that data choose, in a buffer that L2 cannot hold."""
    nests = [nest for nest in sch.func.root.body if all(patterns.PLANNED not in d.attrs for d in definitions((nest,)))]
    for block in child_blocks(tuple(nests)):
        loops = sch.cursor(BlockRV(block.definition.identity)).loops
        rolled = [loop for loop in loops if loop.kind in ("serial", "parallel") and loop.extent > 1]
        if not rolled or any(
            UNLIKELY in s.attrs or PREFETCH_DISTANCE in s.attrs for s in walk((rolled[-1],)) if isinstance(s, For)
        ):
            continue
        if (usual := _usual_distance(rolled[-1], target)) is not None:
            loop = sch.get_loops(sch.find(block))[loops.index(rolled[-1])]
            # Beside a planner, post-processing has no sites.
            distance = usual if has_claims(sch) else sch.sample_choice("prefetch", PREFETCH_DISTANCES, usual)
            sch.annotate(loop, PREFETCH_DISTANCE, distance)
            sch.annotate(loop, UNROLL_PRAGMA, 0)


def _usual_distance(loop: For, target: Target) -> int | None:
    """None unless each iteration loads one new index into a large buffer."""
    distances = []
    for access in (access for access in accesses((loop,)) if access.buffer.nbytes > target.l2_bytes):
        offset, inner = patterns.offset(access), [var for var in access.loops[1:] if var.extent > 1]
        labels = frozenset().union(*(atom.vars for atom, _ in offset.terms if MEMORY in atom.vars))
        if loop.var in labels and labels.isdisjoint(inner):
            is_row, is_far = not offset.vars.isdisjoint(inner), access.buffer.nbytes > L3_SHARE * target.l3_bytes
            distances.append(GATHER_PREFETCH if is_row else PREFETCH_DISTANCES[-1] * is_far)
    return max(distances, default=None)
