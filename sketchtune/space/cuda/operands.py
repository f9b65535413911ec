"""The factors of a product on tensor cores: how they lie in memory, and what they are made of."""

from typing import NamedTuple

from sketchtune.analysis import products, stage
from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.boxes import BOX_ALIGNMENT, boxed, has_aligned_rows, without_padding
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.rewrite import substitute
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import inline, patterns
from sketchtune.target import Target


class OperandLayout(NamedTuple):
    """How an operand lies in memory."""

    along_depth: bool  # or along its rows or columns
    in_vectors: bool  # of 16 bytes, in a direction in which the instruction can take it
    is_box: bool
    narrow: Buffer | None = None  # the quantised array that it is made of, if that can be fetched in vectors
    is_constant: bool = False


def inline_widening(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Inline a stage that only widens or pads half floats, so that the product which reads it has half floats again."""
    store = stage.sole_store(sch.get(block).definition)
    if store and store.value.dtype not in dtypes.HALVES and products.narrowest(store.value).dtype in dtypes.HALVES:
        inline.try_inline(sch, block)
    return [sch]


def layout_of(copy: Definition, depth_at: int, constants: set[Buffer]) -> OperandLayout:
    """Describe the source of the stage that packs an operand. `depth_at` is the position of its axis along K."""
    return _in_memory(copy, depth_at)._replace(narrow=_narrow(copy), is_constant=constants.issuperset(reads(copy)))


def _in_memory(copy: Definition, depth_at: int) -> OperandLayout:
    store = stage.sole_store(copy)
    assert store
    depth, side = (copy.axes[position].var for position in (depth_at, -3 - depth_at))
    load, size = without_padding(store.value)[0], store.buffer.itemsize
    offsets = [patterns.offset(access) for access in patterns.inputs(copy)]
    first = dict.fromkeys((axis.var for axis in copy.axes), ZERO)
    steps = [substitute(offset, first | {side: Index(1)}) - substitute(offset, first) for offset in offsets[:1]]
    along, across = (side, depth) if steps == [Index(1)] else (depth, side)
    if not isinstance(load, Load) or (size == 1 and along is side):
        return OperandLayout(along is depth, False, False)
    lanes = BOX_ALIGNMENT // size
    vector, lane = Var("vector", along.extent // lanes), Var("lane", lanes)
    start = substitute(offsets[0], {along: vector.index * lanes + lane.index}) - lane.index
    in_vectors = lane not in start.vars and start % lanes == ZERO and has_aligned_rows(load.buffer)
    return OperandLayout(along is depth, in_vectors, bool(boxed(store.value, across, along)))


def _narrow(copy: Definition) -> Buffer | None:
    """The array of integers that an operand of half floats is made of, if its rows are whole vectors."""
    found = {(access.buffer, access.indices) for access in patterns.inputs(copy)}
    largest = max((buffer for buffer, _ in found), key=lambda buffer: buffer.nbytes, default=None)
    places = [indices for buffer, indices in found if buffer is largest]
    if largest is None or writes(copy)[0].dtype not in dtypes.HALVES or largest.dtype not in dtypes.INTEGERS:
        return None
    is_plain = len(places) == 1 and places[0] and not ops.loaded(*places[0])
    return largest if is_plain and largest.shape[-1] * largest.itemsize % BOX_ALIGNMENT == 0 else None
