"""The post-processor that prefetches for gathers and scatters, in the nests that no planner has decided about."""

from sketchtune.analysis.access import accesses
from sketchtune.ir import ops
from sketchtune.ir.annotations import GATHER_DISTANCE
from sketchtune.ir.stmt import definitions
from sketchtune.schedule.schedule import Schedule
from sketchtune.space import patterns
from sketchtune.space.cpu.nests import PREFETCH_DISTANCES
from sketchtune.space.cpu.tilings import GATHER_PREFETCH
from sketchtune.space.planning import has_claims
from sketchtune.target import Target


def prefetch_gathers(sch: Schedule, target: Target) -> None:
    """Draw a distance if data choose where to go in a buffer that L2 cannot hold. Lowering finds the loops."""
    nests = [nest for nest in sch.func.root.body if all(patterns.PLANNED not in d.attrs for d in definitions((nest,)))]
    large = (access for access in accesses(tuple(nests)) if access.buffer.nbytes > target.l2_bytes)
    if any(ops.loaded(*access.indices) for access in large):
        # Beside a planner, post-processing has no sites.
        distance = (
            GATHER_PREFETCH if has_claims(sch) else sch.sample_choice("prefetch", PREFETCH_DISTANCES, GATHER_PREFETCH)
        )
        sch.annotate(sch.get_block("root", position=0), GATHER_DISTANCE, distance)
