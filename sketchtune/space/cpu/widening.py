"""Narrow operands of a product with wide sums. One that is used many times is converted once, in its copy.

Any other stays narrow in memory and is converted as it is loaded, since then its bytes are what takes the time.
"""

from collections.abc import Collection, Iterator

from sketchtune.analysis import products, stage
from sketchtune.analysis.access import reads, writes
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Definition, Store, memoised, walk
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import patterns
from sketchtune.space.branching import attempt
from sketchtune.space.strides import pad_crowded_rows


@memoised
def wide_types(definition: Definition) -> dict[Buffer, str]:
    """The operands of 8 or 16 bits that are worth converting ahead, and the wider type in which each is used."""
    stores = [stmt for stmt in walk(definition.body) if isinstance(stmt, Store)]
    used, found = {use for store in stores for use in _uses(store.value)}, {}
    for access in patterns.inputs(definition):
        types = [dtype for buffer, dtype in used if buffer is access.buffer]
        size = access.buffer.itemsize
        widens = len(types) == 1 and types[0] in dtypes.DTYPES and size <= 2 and size < dtypes.itemsize(types[0])
        widens = widens and not (size == 1 and _is_lane_wise(definition, types[0]))
        if widens and patterns.reuse(definition, access) >= patterns.MIN_REUSE:
            found[access.buffer] = types[0]
    return found


def _is_lane_wise(definition: Definition, dtype: str) -> bool:
    """Whether it is a product of integers whose factors both differ by lane, as in a depthwise convolution.

    Lowering multiplies those by the 16-bit dot product, and not by the slow 32-bit product, if it sees that they fit.
    """
    factors = products.factors(stage.sole_store(definition))
    last = [axis.var for axis in definition.axes if not axis.reduce][-1:]
    return dtype == "int32" and bool(factors) and all(ops.variables(each).issuperset(last) for each in factors or ())


def _uses(expr: Expr, cast_to: str | None = None) -> Iterator[tuple[Buffer, str]]:
    """The buffer of each load, with the type that its value is cast to at once, or else its own."""
    match expr:
        case Op("cast", (value,)):
            yield from _uses(value, expr.dtype)
        case Op(name, (test, then, otherwise)) if name in ops.CHOICES:
            yield from (*_uses(test), *_uses(then, cast_to), *_uses(otherwise, cast_to))
        case _:
            if isinstance(expr, Load):
                yield expr.buffer, cast_to or expr.dtype
            for child in ops.children(expr):
                yield from _uses(child)


def convert_ahead(
    sch: Schedule, block: BlockRV, vector: Var, constants: Collection[Buffer], strip: LoopRV | None = None
) -> None:
    """Convert each such operand of a tiled block in the stage that packs or pads it, or else in a plain copy.

    Of an operand that is broadcast, that copy is made for each `strip` of rows, and so never leaves L1.
    """
    definition = sch.get(block).definition
    for buffer, dtype in wide_types(definition).items():
        with attempt(sch):
            if packing := [each for each in sch.get_producers(block) if _only_moves(sch, each, buffer)]:
                sch.hoist_cast(packing[0], 0, dtype)
                continue
            copy = sch.cache_read(block, reads(sch.get(block).definition).index(buffer), "global", [block])
            sch.hoist_cast(copy, 0, dtype)
            indices = [i for access in patterns.inputs(definition) if access.buffer is buffer for i in access.indices]
            # Strips would convert what a window slides over several times.
            if strip and buffer not in constants and all(len(i.vars) <= 1 and vector not in i.vars for i in indices):
                with attempt(sch):
                    sch.compute_at(copy, strip, preserve_unit_loops=True)
                    pad_crowded_rows(sch, copy)


def _only_moves(sch: Schedule, producer: BlockRV, buffer: Buffer) -> bool:
    """Whether it makes `buffer` by copying or padding, and for one reader."""
    definition = sch.get(producer).definition
    is_copy = list(writes(definition)) == [buffer] and patterns.operators(definition) <= {"and", *ops.CHOICES}
    return is_copy and buffer not in sch.func.buffers and len(sch.get_consumers(producer)) == 1
