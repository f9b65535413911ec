"""Rules that inline a stage."""

from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.flops import operations
from sketchtune.ir import ops
from sketchtune.ir.expr import Load
from sketchtune.ir.index import Var
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.branching import attempt
from sketchtune.target import Target

MAX_REPEATED = 3  # operations; about what a core does in the time that a vector takes to come from beyond L2


def inline_if_cheap(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """TVM's auto-inline for a CPU: stages that read in order, with no `if_then_else` and no `exp`."""
    definition = sch.get(block).definition
    cheap = patterns.reads_in_order(definition) and not patterns.operators(definition) & {"if_then_else", "exp"}
    if cheap or not reads(definition) or not patterns.has_reduction(sch.original):
        try_inline(sch, block)
    return [sch]


def inline_if_free(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Inline where that adds no time: a stage whose elements are used once, renamed, or cheaper than a load."""
    at = sch.cursor(block)
    if (store := stage.sole_store(at.definition)) and not patterns.is_root(at):
        value = store.value
        renames = isinstance(value, Load) and all(isinstance(a, Var) for i in value.indices for a, _ in i.terms)
        if renames or uses(at) <= patterns.size(at.definition) or _is_cheaper_than_storing(at):
            try_inline(sch, block)
    return [sch]


def _is_cheaper_than_storing(at: Cursor) -> bool:
    """Whether it is a few plain operations on one full-sized operand, and each consumer reads it once."""
    definition, store = at.definition, stage.sole_store(at.definition)
    if not store or stage.is_reduction(definition) or not patterns.reads_in_order(definition):
        return False
    names, size = operations(store.value), patterns.size(definition)
    is_light = len(names) <= MAX_REPEATED and not {"div", *ops.CHOICES, *ops.MATH}.intersection(names)
    streams = {access.buffer for access in patterns.inputs(definition) if patterns.reuse(definition, access) == 1}
    return is_light and len(streams) <= 1 and uses(at) <= size * len(finding.consumers(at))


def inline_either_way(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """TVM's auto-inline for a GPU, where each stage left is a kernel: into the consumers, or else into the producer."""
    if patterns.PLANNED in sch.get(block).definition.attrs:
        return [sch]
    try_inline(sch, block)
    if sch.has(block) and _may_inline(at := sch.cursor(block)):
        if any(producer.definition.init for producer in finding.producers(at)):
            return [sch]  # A reduction that ran in a transposed copy would lose the order of its stores.
        with attempt(sch):
            sch.reverse_compute_inline(block)
    return [sch]


def uses(at: Cursor) -> int:
    """How many loads of a block's outputs the other blocks make."""
    flow = dataflow(at.scope.definition)
    distinct = {(r.block, r.indices): r.loops for buffer in writes(at.definition) for r in flow.reads(buffer)}
    return sum(prod(var.extent for var in loops) for loops in distinct.values())


def try_inline(sch: Schedule, block: BlockRV) -> None:
    at = sch.cursor(block)
    if _may_inline(at) and uses(at):
        with attempt(sch):
            sch.compute_inline(block)


def _may_inline(at: Cursor) -> bool:
    return not patterns.is_root(at) and at.definition.attrs.get("meta_schedule.inline_rule") != "disable"
