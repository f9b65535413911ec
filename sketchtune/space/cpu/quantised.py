"""The rewrite that keeps a product's quantised factors narrow.

Two quantised factors give a product of bytes, with the scales and zero points outside it. Quantised weights beside
floats are packed in words, in the order in which a register tile unpacks them.
"""

from sketchtune.analysis import products, quantised, stage
from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.constants import constant_buffers
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Digit
from sketchtune.ir.instructions import INSTRUCTIONS
from sketchtune.ir.stmt import Block
from sketchtune.schedule.intrinsics import patterns_for
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import Cursor, refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import inline, patterns
from sketchtune.space.branching import attempt
from sketchtune.space.normal_form import position, reductions
from sketchtune.target import Target

WORD = "int32"  # of weights that become floats, so that each lane unpacks its own


def keep_levels(sch: Schedule, target: Target) -> list[Schedule]:
    for block in list(reductions(sch, lambda definition: products.factors(stage.sole_store(definition)))):
        if _is_quantised(sch.cursor(block)):
            sch = _in_integers(sch, block, target) or _on_packed_weights(sch, block) or sch
    return [sch]


def _is_quantised(at: Cursor) -> bool:
    """Whether a stage widens integers, or reads what does."""
    sources = [buffer for buffer in reads(at.definition) if buffer.dtype in dtypes.INTEGERS]
    return bool(sources) or any(_dequantises(refind(at.root, producer)) for producer in finding.producers(at))


def _dequantises(at: Cursor) -> bool:
    """Whether a stage only makes wider numbers of integers, by plain arithmetic."""
    definition = at.definition
    if stage.is_reduction(definition) or writes(definition)[0].itemsize == 1:
        return False
    return {"exp", "erf", "tanh", "round"}.isdisjoint(patterns.operators(definition)) and _is_quantised(at)


def _inline_conversions(sch: Schedule, block: BlockRV, only: set[Buffer] | None = None) -> None:
    """Make a block read the levels behind its operands, or behind `only` those. A padding stays, and pads levels."""
    at = sch.cursor(block)
    for producer in finding.producers(at):
        if _dequantises(refind(at.root, producer)) and (only is None or writes(producer.definition)[0] in only):
            _inline_conversions(sch, own := sch.find(producer), only)
            before = sch.func
            with attempt(sch):
                sch.pad_levels(own)
            if sch.func is before:
                inline.try_inline(sch, own)


def _split_blocks(sch: Schedule, block: BlockRV) -> None:
    """Split the last reduction axis into blocks, if a scale changes only between those."""
    definition = sch.get(block).definition
    last = [axis.var for axis in definition.axes if axis.reduce][-1]
    floats = (access for access in patterns.inputs(definition) if dtypes.is_float(access.buffer.dtype))
    atoms = [atom for access in floats for index in access.indices for atom, _ in index.terms]
    sizes = [atom.divisor for atom in atoms if isinstance(atom, Digit) and atom.source == last.index]
    if 1 < min(sizes, default=1) < last.extent and last.extent % min(sizes) == 0:
        sch.split_axis(block, position(sch, block, last), min(sizes))


def _in_integers(before: Schedule, block: BlockRV, target: Target) -> Schedule | None:
    """Return the schedule with a product of bytes, if the block is one of integers or can be made one."""
    sch = before.copy()
    with attempt(sch):
        _inline_conversions(sch, block)
        if dtypes.is_float(writes(sch.get(block).definition)[0].dtype):
            _split_blocks(sch, block)
            block = sch.factor_scales(block)
        _order_fields(sch, block)
        _factor_zero_points(sch, block, target)
        _fold_epilogue(sch, block)
        return sch
    return None


def _order_fields(sch: Schedule, block: BlockRV) -> None:
    """Where levels are read in place, make neighbours of the terms that are the same field of a word's bytes."""
    definition = sch.get(block).definition
    for factor in products.factors(stage.sole_store(definition)) or ():
        for buffer in quantised.word_panels(factor):
            level, last = quantised.narrowest_level(factor, buffer), len(definition.axes) - 1
            if level and (fields := 8 // quantised.field_bits(level)) > 1:
                sch.split_axis(block, last, fields)
                sch.split_axis(block, last, quantised.LANE_BYTES)
                sch.reorder_axes(block, [*range(last + 1), last + 2, last + 1])
                return


def _fold_epilogue(sch: Schedule, block: BlockRV) -> None:
    """Make one stage of the element-wise work from the sums to their new levels, and multiply its scales out."""
    at, chain = sch.cursor(block), list[Block]()
    while len(readers := finding.consumers(at)) == 1 and not stage.is_reduction(readers[0].definition):
        chain.append((at := refind(at.root, readers[0])).block)
        if "round" in patterns.operators(at.definition):
            with attempt(sch):
                *links, last = map(sch.find, chain)
                for link in links:
                    sch.compute_inline(link)
                sch.fold_scales(last)
            return


def _factor_zero_points(sch: Schedule, block: BlockRV, target: Target) -> None:
    """Take out the zero points that keep a factor from an instruction on bytes, or weights from staying bytes."""
    instructions = [pattern for name, pattern in patterns_for(target.features).items() if name in INSTRUCTIONS]
    has_bytes, constants = any(each.a.dtype != "int16" for each in instructions), constant_buffers(sch.func)
    for side in (0, 1):
        definition = sch.get(block).definition
        factors = products.factors(stage.sole_store(definition))
        assert factors
        # Where each sum has terms of its own, as in a depthwise convolution, the correction is a second product.
        spatial = {axis.var for axis in definition.axes if not axis.reduce and axis.var.extent > 1}
        is_cheap = constants.issuperset(ops.loaded(factors[1 - side])) or spatial - ops.variables(factors[1 - side])
        is_wanted = has_bytes or quantised.word_panels(factors[side]) or constants.issuperset(ops.loaded(factors[side]))
        reducing = [axis.var for axis in definition.axes if axis.reduce]
        if is_cheap and is_wanted and quantised.centred(factors[side], reducing):
            sch.factor_zero_point(block, side)


def _on_packed_weights(before: Schedule, block: BlockRV) -> Schedule | None:
    """Return the schedule in which a product of floats unpacks its quantised weights, if it has such."""
    sch, constants = before.copy(), constant_buffers(before.func)
    with attempt(sch):
        _inline_conversions(sch, block, constants)
        _split_blocks(sch, block)
        definition = sch.get(block).definition
        store, last = stage.sole_store(definition), [axis.var for axis in definition.axes if axis.reduce][-1]
        assert store
        for read, buffer in enumerate(reads(definition)):
            level = quantised.narrowest_level(store.value, buffer) if buffer in constants else None
            if level and last in ops.variables(level) and dtypes.is_float(store.buffer.dtype):
                fields = dtypes.bits(WORD) // quantised.field_bits(level)
                if last.extent >= fields:
                    sch.pack_bits(block, read, axis := position(sch, block, last), WORD)
                    sch.split_axis(block, axis, fields, ragged=last.extent % fields > 0)
                return sch
    return None
