"""Rewrites that let sibling reductions share one pass: the loads, and the work that their terms have in common."""

from collections.abc import Callable
from math import prod

from sketchtune.analysis import products, stage
from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.dataflow import dataflow
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Op
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Block, Definition
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import inline, patterns
from sketchtune.space.branching import attempt
from sketchtune.space.normal_form import TINY, position, reductions
from sketchtune.target import Target

MAX_SIBLINGS = 8  # their accumulators take half of AVX2's registers
MIN_SHARED = 3  # operations; fewer, such as a conversion and a scale, hide behind the loads
MIN_TERMS = 64  # with fewer, gathering the siblings' results costs as much as they save
MIN_MERGED_TERMS = 1024  # a shorter row is still in L1 for its second pass, once the stages are fused row by row


def unroll_tiny_axes(sch: Schedule, target: Target) -> list[Schedule]:
    """Write out tiny axes where that saves storing a value for each pair of two long ones, as in an n-body force.

    A sum over a point's coordinates becomes an expression, which can be inlined. The components of a result become
    sibling sums, which work out what they share once.
    """
    before = sch.func
    for block in reductions(sch, lambda definition: _is_tiny_sum_of_pairs(sch, definition)):
        with attempt(sch):
            for var in [axis.var for axis in sch.get(block).definition.axes if axis.reduce]:
                sch.unroll_axis(block, position(sch, block, var))
    for block in reductions(sch, lambda definition: _component_axes(definition) and not _has_weights(sch, definition)):
        for var in _component_axes(sch.get(block).definition):
            _inline_producers(trial := sch.copy(), block, var.extent)
            if _shared_operations(trial.get(block).definition, var) >= MIN_SHARED:
                with attempt(sch):
                    _inline_producers(sch, block, var.extent)
                    sch.unroll_axis(block, position(sch, block, var))
                break
    for block in reductions(sch, lambda _: sch.func is not before):  # so that later rewrites see the whole term
        _inline_producers(sch, block, 1)
    return [sch]


def _is_tiny_sum_of_pairs(sch: Schedule, definition: Definition) -> bool:
    """Whether a reduction has a few terms, comes from data far smaller than its result, and feeds other stages."""
    flow = dataflow(sch.func.root)
    if patterns.size(definition, True) > TINY or not flow.reads(writes(definition)[0]):
        return False
    sources = list(reads(definition))
    for buffer in sources:  # It grows by the inputs of those that could be inlined.
        match flow.writers(buffer):
            case [Block(definition=producer)] if not stage.is_reduction(producer):
                sources += [source for source in reads(producer) if source not in sources]
            case _ if patterns.MIN_REUSE * prod(buffer.shape) > patterns.size(definition, False):
                return False
    return True


def _component_axes(definition: Definition) -> list[Var]:
    """The spatial axes of a long reduction that are short enough to be written out."""
    is_long = patterns.size(definition, True) >= MIN_TERMS and stage.commutes(definition)
    spatial = [axis.var for axis in definition.axes if not axis.reduce]
    return (
        [var for var in spatial if 1 < var.extent <= MAX_SIBLINGS] if is_long and stage.sole_store(definition) else []
    )


def _has_weights(sch: Schedule, definition: Definition) -> bool:
    """Whether a block is a product with constants, whose unpacking the rows of a register tile share anyway."""
    loaded = [ops.loaded(factor) for factor in products.factors(stage.sole_store(definition)) or ()]
    return any(buffers and constant_buffers(sch.func).issuperset(buffers) for buffers in loaded)


def _inline_producers(sch: Schedule, block: BlockRV, uses: int) -> None:
    """Inline each stage that only this block reads, at most `uses` times for each element, until none is left."""
    before = None
    while sch.func is not before:
        before = sch.func
        for producer in finding.producers(sch.cursor(block)):
            source = sch.cursor(BlockRV(producer.definition.identity))
            is_cheap = inline.uses(source) <= uses * patterns.size(producer.definition)
            if is_cheap and not stage.is_reduction(producer.definition) and len(finding.consumers(source)) == 1:
                inline.try_inline(sch, sch.find(producer))


def _shared_operations(definition: Definition, var: Var) -> int:
    """How many operations of a term are the same at each step of an axis, and differ along all of the others."""
    others = {axis.var for axis in definition.axes if axis.var.extent > 1} - {var}
    store = stage.sole_store(definition)
    parts = {part for part in ops.subexpressions(store.value) if isinstance(part, Op)} if store else set()
    return sum(var not in (used := ops.variables(part)) and others <= used for part in parts)


def merge_siblings(sch: Schedule, target: Target) -> list[Schedule]:
    """Merge the reductions that stream through the same operand, such as a mean and a mean of squares.

    Those of a normalisation are also offered apart: it comes back to each row, and so has it in a cache in any case.
    """
    _merge(sch, lambda definition: _streams(definition) and not _is_spread_again(sch, definition))
    _merge(merged := sch.copy(), _streams)
    return [sch] if merged.func.root is sch.func.root else [sch, merged]


def _merge(sch: Schedule, wanted: Callable[[Definition], object]) -> None:
    kept: list[BlockRV] = []
    for block in reductions(sch, wanted):
        own = sch.get(block).definition
        for sibling in kept:
            other = sch.get(sibling).definition
            if sch.has(block) and len(writes(own) + writes(other)) <= MAX_SIBLINGS and _streams(own) & _streams(other):
                with attempt(sch):
                    sch.merge_reductions(block, sibling)
        if sch.has(block):
            kept.append(block)


def _streams(definition: Definition) -> set[tuple[Buffer, str]]:
    """The operands of which a long reduction loads a new element for each term, each with the type of the result."""
    points, dtype = patterns.size(definition), writes(definition)[0].dtype
    whole = {axis.var: axis.var.extent for axis in definition.axes}
    operands = patterns.inputs(definition) if patterns.size(definition, True) >= MIN_MERGED_TERMS else []
    return {(a.buffer, dtype) for a in operands if prod(patterns.box(a, whole)) >= points}


def _is_spread_again(sch: Schedule, definition: Definition) -> bool:
    """Whether a stage with more points than a reduction has results depends on those."""
    later = [definition]
    for each in later:  # It grows by the consumers of each.
        consumers = finding.consumers(sch.cursor(BlockRV(each.identity)))
        later += [block.definition for block in consumers if block.definition not in later]
    return any(patterns.size(each) > patterns.size(definition, False) for each in later[1:])
