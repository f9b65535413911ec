"""Reductions behind a mask: a length such as `t < n`, a window, or a triangle.

The rule here only guards their terms. Lowering turns the guards into loop bounds, and skips what then goes unread.
"""

from collections.abc import Collection

from sketchtune.analysis import guards, masks
from sketchtune.analysis.dataflow import Dataflow, dataflow
from sketchtune.ir.index import MEMORY, Index, Padded, Var
from sketchtune.ir.rewrite import substitute
from sketchtune.ir.sizes import is_size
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
    guarded = masks.skipping(at.definition, dataflow(at.scope.definition)) if patterns.is_plain_reduction(at) else None
    if not (guarded and (is_masked(guarded) or _ends_at_a_size(guarded))):
        return pass_over(sch, "it is not a reduction with a length or a triangle that masks its terms")
    sch.skip_zero_terms(block)
    return [sch]


def is_uneven(definition: Definition, rows: Collection[Var]) -> bool:
    """Whether a mask starts late, or gives each of these rows a length of its own.

    A tile of sums that is resumed for each block of terms then does not stay in registers.
    """
    facts = [*masks.guard_facts(definition), *(fact for access in patterns.inputs(definition) for fact in access.facts)]
    is_late = any(fact.coefficient(axis.var) > 0 for fact in facts for axis in definition.axes if axis.reduce)
    return is_late or any(length.vars.intersection(rows) for length in masks.guard_lengths(definition))


def is_masked(definition: Definition) -> bool:
    """Whether a reduction has a guard that may spare it much of its work, at the upper ends of any sizes."""
    facts = (substitute(f, {v: Index(v.hi) for v in f.vars if is_size(v)}) for f in masks.guard_facts(definition))
    return any(
        MEMORY in fact.vars or (guards.share(fact) <= MAX_SHARE and fact.hi - fact.lo >= MIN_LENGTH) for fact in facts
    )


def _ends_at_a_size(definition: Definition) -> bool:
    """Whether a reduction's guard leaves out the padding of one of its axes."""
    padded = [axis.var for axis in definition.axes if isinstance(axis.var, Padded)]
    return any(var.size - 1 - var.index in masks.guard_facts(definition) for var in padded)


def would_save(definition: Definition, flow: Dataflow) -> bool:
    """Whether `skip_zero_terms` would give a reduction such a guard."""
    guarded = masks.skipping(definition, flow)
    return guarded is not None and is_masked(guarded)
