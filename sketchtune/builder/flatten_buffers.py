"""Give every buffer one dimension, so that an access is a base plus one index, and strides are plain coefficients."""

from dataclasses import replace
from math import prod

from sketchtune.builder.tree import allocated_in
from sketchtune.ir.edits import redirect
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import ZERO
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def strides_of(buffer: Buffer) -> tuple[int, ...]:
    """Return the stride of each dimension, in elements."""
    return buffer.strides or tuple(prod(buffer.shape[axis + 1 :]) for axis in range(len(buffer.shape)))


def span_of(buffer: Buffer) -> int:
    """Count the elements from a buffer's first to its last, with the gaps that strides leave."""
    last = sum((extent - 1) * stride for extent, stride in zip(buffer.shape, strides_of(buffer)))
    return last + 1 if all(buffer.shape) else 0


def flatten_buffers(func: PrimFunc, target: Target) -> PrimFunc:
    buffers = (*func.buffers, *allocated_in(func.root.body))
    flat = {old: Buffer(old.name, (span_of(old),), old.dtype, old.scope) for old in buffers}
    strides = {new: strides_of(old) for old, new in flat.items()}

    def flattened(element: Load) -> Load:
        offset = sum((index * stride for index, stride in zip(element.indices, strides[element.buffer])), ZERO)
        return Load(element.buffer, (offset,))

    root = redirect(flattened, buffers=flat).definition(func.root)
    return replace(func, buffers=tuple(flat[buffer] for buffer in func.buffers), root=root)
