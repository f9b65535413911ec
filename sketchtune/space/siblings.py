"""Rewrites that let sibling reductions share one pass: the loads, and the work that their terms have in common."""

from sketchtune.analysis import stage
from sketchtune.analysis.access import writes
from sketchtune.analysis.dataflow import dataflow
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Op
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import inline, patterns
from sketchtune.space.branching import attempt
from sketchtune.space.normal_form import MIN_REUSE, TINY, position, reductions
from sketchtune.target import Target

MAX_SIBLINGS = 8  # their accumulators take half of AVX2's registers
MIN_SHARED = 3  # operations; fewer, such as a conversion and a scale, hide behind the loads
MIN_TERMS = 64  # with fewer, gathering the siblings' results costs as much as they save


def unroll_tiny_axes(sch: Schedule, target: Target) -> list[Schedule]:
    """Write out tiny axes where that saves storing a value for each pair of two long ones, as in an n-body force.

    A sum over a point's coordinates becomes an expression, which can be inlined. The components of a result become
    sibling sums, which work out what they share once.
    """
    for block in reductions(sch, lambda definition: _is_tiny_sum_of_pairs(sch, definition)):
        with attempt(sch):
            for var in [axis.var for axis in sch.get(block).definition.axes if axis.reduce]:
                sch.unroll_axis(block, position(sch, block, var))
    for block in reductions(sch, _component_axes):
        for var in _component_axes(sch.get(block).definition):
            _inline_producers(trial := sch.copy(), block, var.extent)
            if _shared_operations(trial.get(block).definition, var) >= MIN_SHARED:
                with attempt(sch):
                    _inline_producers(sch, block, var.extent)
                    sch.unroll_axis(block, position(sch, block, var))
                break
    for block in reductions(sch, lambda _: "unroll_axis" in {step.name for step in sch.trace.instructions}):
        _inline_producers(sch, block, 1)
    return [sch]


def _is_tiny_sum_of_pairs(sch: Schedule, definition: Definition) -> bool:
    """Whether a reduction has a few terms, comes from operands far smaller than its result, and feeds other stages."""
    if patterns.size(definition, True) > TINY or not dataflow(sch.func.root).reads(writes(definition)[0]):
        return False
    return all(patterns.size(definition, False) >= MIN_REUSE * size for size in _source_sizes(sch, definition))


def _source_sizes(sch: Schedule, definition: Definition) -> list[int]:
    """The sizes of what a block is computed from, behind any stages that could be inlined."""
    sizes, flow = [], dataflow(sch.func.root)
    for buffer in dict.fromkeys(access.buffer for access in patterns.inputs(definition)):
        match flow.writers(buffer):
            case [writer] if writer and not stage.is_reduction(writer.definition) and flow.has_stable_inputs(writer):
                sizes += _source_sizes(sch, writer.definition)
            case _:
                sizes.append(buffer.nbytes // buffer.itemsize)
    return sizes


def _component_axes(definition: Definition) -> list[Var]:
    """The spatial axes of a long reduction that are short enough to be written out."""
    is_long = patterns.size(definition, True) >= MIN_TERMS and stage.commutes(definition)
    spatial = [axis.var for axis in definition.axes if not axis.reduce]
    return [var for var in spatial if 1 < var.extent <= MAX_SIBLINGS] if is_long and stage.sole_store(definition) else []


def _inline_producers(sch: Schedule, block: BlockRV, uses: int) -> None:
    """Inline the stages that only this block reads, and at most `uses` times for each element; and so on for theirs."""
    at = sch.cursor(block)
    for producer in finding.producers(at):
        source = refind(at.root, producer)
        is_cheap = inline.uses(source) <= uses * patterns.size(producer.definition)
        if is_cheap and not stage.is_reduction(producer.definition) and finding.consumers(source) == [at.block]:
            inline.try_inline(sch, own := sch.find(producer))
            if not sch.has(own):
                return _inline_producers(sch, block, uses)
    return None


def _shared_operations(definition: Definition, var: Var) -> int:
    """How many operations of a term are the same at each step of an axis, and differ along all of the others."""
    others = {axis.var for axis in definition.axes if axis.var.extent > 1} - {var}
    store = stage.sole_store(definition)
    parts = {part for part in ops.subexpressions(store.value) if isinstance(part, Op)} if store else set()
    return sum(var not in (used := ops.variables(part)) and others <= used for part in parts)


def merge_siblings(sch: Schedule, target: Target) -> list[Schedule]:
    """Merge the reductions that stream through the same operand, such as a mean and a mean of squares."""
    apart, has_readers, kept = sch.copy(), False, list[BlockRV]()
    for block in reductions(sch, _streams):
        for sibling in kept:
            own, other = sch.get(block).definition, sch.get(sibling).definition
            if sch.has(block) and len(writes(other)) < MAX_SIBLINGS and _streams(own) & _streams(other):
                with attempt(sch):
                    sch.merge_reductions(block, sibling)
                if not sch.has(block):
                    has_readers |= bool(finding.consumers(sch.cursor(sibling)))
                    break
        else:
            kept.append(block)
    return [apart, sch] if has_readers else [sch]


def _streams(definition: Definition) -> set[tuple[Buffer, str]]:
    """The operands of which a reduction loads a new element for each term, each with the type of the result."""
    long = {axis.var for axis in definition.axes if axis.var.extent > 1}
    found = [access for access in patterns.inputs(definition) if long <= patterns.used_vars(access)]
    return {(access.buffer, writes(definition)[0].dtype) for access in found}
