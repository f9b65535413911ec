"""Passes that prepare a program with ranges for those that look for vectors, boxes and live blocks."""

from dataclasses import replace

from sketchtune.builder.cpu.skip_unread import skip_unread
from sketchtune.builder.cuda.kernels import allocated
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import in_steps, size_variables
from sketchtune.ir.stmt import Block
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def spell_steps(func: PrimFunc, target: Target) -> PrimFunc:
    """Write a size of `range(8, 513, 8)` as `n // 8 * 8`, so that the index algebra sees which rows are aligned."""
    if not (values := {size: in_steps(size.index) for size in size_variables(func) if size.step > 1}):
        return func
    buffers = {b: replace(b, sizes=tuple(map(in_steps, b.sizes))) for b in func.buffers if b.sizes}
    root = Rewrite(dict(values.items()), buffers).definition(func.root)
    return replace(func, buffers=tuple(buffers.get(buffer, buffer) for buffer in func.buffers), root=root)


def skip_unread_workspace(func: PrimFunc, target: Target) -> PrimFunc:
    """Guard the stores that only later kernels could read. Tiles within a kernel stay whole, for its instructions."""
    if not size_variables(func):
        return func
    inner = [stmt for top in func.root.body for stmt in (top.definition.body if isinstance(top, Block) else (top,))]
    return skip_unread(func, target, whole=allocated(tuple(inner)))
