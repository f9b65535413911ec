"""Reductions behind a mask: a length such as `t < n`, a window, or a triangle.

The rule here only guards their terms. Lowering turns the guards into loop bounds, and skips what then goes unread.
"""

from sketchtune.analysis import guards, masks
from sketchtune.analysis.access import Facts
from sketchtune.analysis.dataflow import Dataflow, dataflow
from sketchtune.ir.index import MEMORY
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.branching import pass_over
from sketchtune.target import Target

# A mask on indices alone pays for its tests if it leaves at most this share of the terms, and is a few tiles long.
# A triangle leaves half. Padding leaves more, or is shorter, and the tile's planner decides about that.
MAX_SHARE, MIN_LENGTH = 0.75, 32


def skip_masked_terms(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    at = sch.cursor(block)
    if not patterns.is_plain_reduction(at) or not savings(at.definition, dataflow(at.scope.definition)):
        return pass_over(sch, "it is not a reduction with a length or a triangle that masks its terms")
    sch.skip_zero_terms(block)
    return [sch]


def savings(definition: Definition, flow: Dataflow) -> Facts:
    """Return the facts by which a mask could spare a reduction much of its work."""
    guarded = masks.skipping(definition, flow)
    return tuple(
        fact
        for fact in (masks.guard_facts(guarded) if guarded else ())
        if MEMORY in fact.vars or (guards.share(fact) <= MAX_SHARE and fact.hi - fact.lo >= MIN_LENGTH)
    )
