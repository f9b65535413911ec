"""Write a size of `range(8, 513, 8)` as `n // 8 * 8`, so that the index algebra sees which rows are aligned."""

from dataclasses import replace

from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import in_steps, size_variables
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def spell_steps(func: PrimFunc, target: Target) -> PrimFunc:
    if not (values := {size: in_steps(size.index) for size in size_variables(func) if size.step > 1}):
        return func
    buffers = {b: replace(b, sizes=tuple(map(in_steps, b.sizes))) for b in func.buffers if b.sizes}
    root = Rewrite(dict(values.items()), buffers).definition(func.root)
    return replace(func, buffers=tuple(buffers.get(buffer, buffer) for buffer in func.buffers), root=root)
