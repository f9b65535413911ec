"""Recognising a copy that Hopper's TMA can make: a box of an array, with zeros where it sticks out."""

from collections.abc import Iterable

from sketchtune.analysis.access import facts_of
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Var
from sketchtune.ir.sizes import in_steps, real_shape

# The limits of `cuTensorMapEncodeTiled`, whose coordinates are 32-bit.
BOX_ALIGNMENT, MAX_BOX, MAX_RANK, MAX_EXTENT = 16, 256, 5, 2**31 - 1


def without_padding(value: Expr) -> tuple[Expr, list[Expr]]:
    """Strip zero padding from a value: return what is inside, and the conditions under which that is taken."""
    match value:
        case Op("if_then_else", (condition, inner, other)) if other == ops.const(0, value.dtype):
            inner, conditions = without_padding(inner)
            return inner, [*ops.conjuncts(condition), *conditions]
    return value, []


def boxed(value: Expr, row: Var, column: Var) -> Load | None:
    """The load in `value`, if over these two variables it reads a box that TMA can copy, with contiguous columns."""
    source, conditions = without_padding(value)
    if not isinstance(source, Load) or source.buffer.scope != "global" or not source.indices:
        return None
    buffer, indices = source.buffer, source.indices
    for var in (row, column):
        moved = [index - var.index for index in indices if var in index.vars]
        if len(moved) != 1 or not moved[0].vars.isdisjoint((row, column)):
            return None
    start, grain = indices[-1] - column.index, BOX_ALIGNMENT // buffer.itemsize
    *strides, last = buffer.strides or (buffer.shape[-1], 1)
    if column in start.vars or start % grain != ZERO or last != 1 or any(step % grain or step < 1 for step in strides):
        return None
    if not has_aligned_rows(buffer) or any(size.lo < 1 for size in buffer.sizes or ()):  # No map is of an empty array.
        return None
    rank = sum(extent > 1 or not index.vars.isdisjoint((row, column)) for index, extent in zip(indices, buffer.shape))
    if rank > MAX_RANK or max(buffer.shape) > MAX_EXTENT:
        return None
    return source if at_edges(source, conditions) and not any(MEMORY in index.vars for index in indices) else None


def has_aligned_rows(buffer: Buffer) -> bool:
    """Whether a call's sizes keep the length of a row a multiple of 16 bytes, if they change it at all."""
    length = in_steps(real_shape(buffer)[-1])
    return not length.terms or length * buffer.itemsize % BOX_ALIGNMENT == ZERO


def at_edges(element: Load, conditions: Iterable[Expr]) -> bool:
    """Whether the conditions say no more than that the element is inside its buffer."""
    sides = zip(element.indices, element.buffer.shape, real_shape(element.buffer))
    edges = {edge for index, extent, size in sides for edge in (index, extent - 1 - index, size - 1 - index)}
    return all(complete and set(facts) <= edges for facts, complete in map(facts_of, conditions))
