"""Give every buffer one dimension, so that an access is a base plus one index, and strides are plain coefficients.

A stride that depends on the call's sizes is no constant. Until the last pass, a power of `STAND_IN` takes its place.
That is so large that passes see rows which lie far apart and never overlap, and that the terms can be told apart again.
"""

from dataclasses import replace
from math import prod

from sketchtune.builder.tree import allocated_in
from sketchtune.ir.edits import redirect
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import ZERO, Index
from sketchtune.ir.sizes import product_of
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

STAND_IN = 1 << 128
RUN_TIME_STRIDES = (
    "run-time strides"  # the attribute of a lowered function: for a flat buffer, those that stand-ins hide
)


def strides_of(buffer: Buffer) -> tuple[int, ...]:
    """Return the stride of each dimension, in elements."""
    return buffer.strides or tuple(prod(buffer.shape[axis + 1 :]) for axis in range(len(buffer.shape)))


def real_strides(buffer: Buffer) -> list[Index]:
    """Return the strides at the sizes of a call."""
    if not (sizes := buffer.sizes):
        return list(map(Index, strides_of(buffer)))
    return [product_of(sizes[dim + 1 :]) for dim in range(len(sizes))]


def span_of(buffer: Buffer) -> int:
    """Count the elements from a buffer's first to its last, with the gaps that strides leave."""
    last = sum((extent - 1) * stride for extent, stride in zip(buffer.shape, strides_of(buffer)))
    return last + 1 if all(buffer.shape) else 0


def flatten_buffers(func: PrimFunc, target: Target) -> PrimFunc:
    flat, strides, hidden = dict[Buffer, Buffer](), dict[Buffer, list[int]](), dict[Buffer, list[Index]]()
    for old in (*func.buffers, *allocated_in(func.root.body)):
        sizes = old.sizes if old in func.buffers else None
        # Passes load from anywhere within a buffer's shape. Of a padded one, no element is sure to exist.
        new = flat[old] = Buffer(old.name, (0 if sizes else span_of(old),), old.dtype, old.scope)
        real = real_strides(old) if sizes else list(map(Index, strides_of(old)))
        hidden |= {new: found} if (found := [stride for stride in real if stride.terms]) else {}
        strides[new] = [STAND_IN ** (len(found) - dim) if each.terms else each.const for dim, each in enumerate(real)]

    def flattened(element: Load) -> Load:
        offset = sum((index * stride for index, stride in zip(element.indices, strides[element.buffer])), ZERO)
        return Load(element.buffer, (offset,))

    root = redirect(flattened, buffers=flat).definition(func.root)
    attrs = {**func.attrs, RUN_TIME_STRIDES: hidden}
    return replace(func, buffers=tuple(flat[buffer] for buffer in func.buffers), root=root, attrs=attrs)


def resolve_strides(func: PrimFunc, target: Target) -> PrimFunc:
    """Multiply by the real strides in place of their stand-ins."""
    if not func.attrs[RUN_TIME_STRIDES]:
        return func
    resolve = redirect(lambda element: Load(element.buffer, (real_offset(func, element.buffer, element.indices[0]),)))
    return replace(func, root=resolve.definition(func.root))


def real_offset(func: PrimFunc, buffer: Buffer, offset: Index) -> Index:
    """Resolve the stand-ins in one offset. Each term gets a product of its own, which can leave the loops apart."""
    if not (strides := func.attrs[RUN_TIME_STRIDES].get(buffer)):
        return offset
    total = ZERO
    for part, weight in [(Index(1), offset.const), *((Index(0, ((atom, 1),)), c) for atom, c in offset.terms)]:
        for stride in (Index(1), *reversed(strides)):
            weight, digit = divmod(weight + STAND_IN // 2, STAND_IN)
            total += product_of((part, stride)) * (digit - STAND_IN // 2)
    return total
