"""Compute each row of a `rolling_buffer` once, and keep the rows that are still needed in a ring.

    for i in range(64):                           allocate B[3]
        for r in range(3):                        for i in range(64):
            B[i + r] = ...                ->          for r in range(2 * min(i, 1), 3): B[(i + r) % 3] = ...
        C[i] = B[i] + B[i + 2]                        C[i] = B[i % 3] + B[(i + 2) % 3]

The window is proved again, since later primitives may have changed the loops. Without a proof the stage is computed
with its halo in each iteration, as the tree says.
"""

from dataclasses import replace

from sketchtune.analysis.sliding import rolled
from sketchtune.builder.tree import map_loops
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, redirect, scope
from sketchtune.ir.expr import Load
from sketchtune.ir.stmt import Body, For
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

RINGS = "sketchtune.rings"  # on a loop: how many buffers slide along it


def roll_buffers(func: PrimFunc, target: Target) -> PrimFunc:
    root, windows = func.root, rolled(func.root)
    if not windows:
        return func

    def in_ring(element: Load) -> Load:
        if not (window := windows.get(element.buffer)):
            return element
        indices = list(element.indices)
        indices[window.dim] %= window.rows.extent
        return Load(element.buffer, tuple(indices))

    def roll(loop: For) -> Body:
        for window in (each for each in windows.values() if each.rows is loop.var):
            first_new = ops.index(ops.op("min", window.loop.index, 1)) * window.overlap
            loop = replace(loop, body=branch([ops.op("ge", window.rows.index, first_new)], loop.body))
        rings = [buffer for buffer, window in windows.items() if window.loop is loop.var]
        return scope(rings, (replace(loop, attrs={**loop.attrs, RINGS: len(rings)}) if rings else loop,))

    body = map_loops(redirect(in_ring).body(root.body), roll)
    return replace(func, root=replace(root, body=body, allocs=tuple(b for b in root.allocs if b not in windows)))
