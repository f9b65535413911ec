"""A table of constants, as a stage that fills a buffer. Loads from it are then checked and scheduled like any other."""

from collections.abc import Sequence

from sketchtune.errors import Error
from sketchtune.ir import limits, ops
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Axis, Block, Definition, For, Store
from sketchtune.language.value import cast


def fill_table(buffer: Buffer, values: Sequence[object], name: str) -> For:
    (length,) = buffer.shape
    if not values or len(values) != length or not all(isinstance(value, int | float) for value in values):
        raise Error(f"the table {buffer.name} needs a list of {length} numbers")
    limits.require(length, limits.TABLE_ENTRIES, "the length of this table", "pass it as a parameter")
    loop, axis = Var("i", length), Var("vi", length)

    def entry(start: int, stop: int) -> Expr:
        if (middle := (start + stop) // 2) == start:
            return cast(values[start], buffer.dtype).expr
        return ops.op("select", ops.op("lt", axis.index, middle), entry(start, middle), entry(middle, stop))

    definition = Definition(name, (Axis(axis, False),), (Store(buffer, (axis.index,), entry(0, length)),))
    return For(loop, (Block(definition, (loop.index,)),))
