"""In a loop with sliding windows, prefetch the rows of the parameters that the next step will read or write.

A step touches a short run of each array and then works in the cache, so the processor's own prefetcher starts cold
each time, and memory would be idle during the other stages.
"""

from dataclasses import replace

from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import by_buffer
from sketchtune.builder.cpu.prefetch import PREFETCH
from sketchtune.builder.cpu.roll_buffers import RINGS
from sketchtune.builder.tree import loops_in, map_loops, with_body
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target
from sketchtune.target.cpu import RATES

MIN_RINGS = 2  # measured: with one, a step streams steadily enough and loses a tenth; with more it gains as much
MAX_LINES = 8  # of one array in an iteration; more mean that the loop strides through it


def prefetch_steps(func: PrimFunc, target: Target) -> PrimFunc:
    large = [buffer for buffer in func.buffers if buffer.nbytes > target.l2_bytes * target.cores]

    def in_step(step: For) -> Body:
        def in_row(loop: For) -> Body:
            if loop.kind != "serial" or any(inner.kind == "serial" for inner in loops_in(loop.body)):
                return (loop,)
            lines = _next_lines(loop, step.var, large)
            return (replace(loop, attrs={**loop.attrs, PREFETCH: lines}) if lines else loop,)

        return (replace(step, body=map_loops(step.body, in_row)) if step.attrs.get(RINGS, 0) >= MIN_RINGS else step,)

    return with_body(func, map_loops(func.root.body, in_step))


def _next_lines(loop: For, step: Var, buffers: list[Buffer]) -> list[tuple[Buffer, Index]]:
    """The byte offsets of the lines that an iteration of an innermost loop will newly touch one step later."""
    lines = []
    for buffer, found in by_buffer(accesses(loop.body)).items():
        leading = max(found, key=lambda access: access.indices[0].const)
        (index,) = leading.indices
        stride = index.coefficient(loop.var) * buffer.itemsize
        if buffer in buffers and MEMORY not in index.vars and 0 < stride <= MAX_LINES * RATES.line_bytes:
            ahead = Rewrite({step: step.index + 1, **dict.fromkeys(leading.loops, ZERO)}).index(index)
            lines += [(buffer, ahead * buffer.itemsize + at) for at in range(0, stride, RATES.line_bytes)]
    return lines
