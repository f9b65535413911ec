"""Fetch the next block of packed weights while the current one is being used again and again.

    for panel:                              for panel:
        for rows in range(32):                  for rows in range(32):
            for k in range(n):          ->          for k in range(n):
                ... W[panel, k] ...                     prefetch W[panel + 1, (rows * n + k) / 32]
                                                        ... W[panel, k] ...

In a model, weights come from memory. The hardware only follows a stream that is being read, so the first rows would
wait for the whole panel, and the memory would then be idle for all the others.

A loop that a schedule has given a prefetch distance also asks for the lines that it will read so many iterations later.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from sketchtune.builder.cpu.later_lines import later_lines
from sketchtune.builder.tree import STRAIGHT_LINE, loops_in, map_bodies, map_outermost, with_body
from sketchtune.builder.workspace import ALIGNMENT, byte_size
from sketchtune.ir import dtypes
from sketchtune.ir.annotations import PREFETCH_DISTANCE
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import ZERO, Digit, Index, Var
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Body, For, Stmt
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

PREFETCH = "sketchtune.prefetch"  # on a loop: the buffers and the offsets in bytes that each iteration asks for
MAX_LINES = 8  # in an iteration; a block that needs more is used too few times to hide its successor


class _Step(NamedTuple):
    """A term of an index, with time counted in iterations of the innermost loop."""

    term: Index
    stride: int  # in elements
    period: int  # the time after which it moves on
    values: int


def prefetch(func: PrimFunc, packed: Collection[Buffer], target: Target) -> PrimFunc:
    large = {buffer for buffer in packed if byte_size(buffer) > target.l2_bytes // 2}

    def visit(loop: Stmt, around: tuple[Var, ...] = ()) -> Body | None:
        if not isinstance(loop, For) or loop.kind in STRAIGHT_LINE:
            return None
        around = (*around, loop.var)
        if any(inner.kind not in STRAIGHT_LINE for inner in loops_in(loop.body)):
            return map_bodies(loop, lambda body: map_outermost(body, partial(visit, around=around)))
        loads = {e.buffer: e for e in all_expressions(loop.body) if isinstance(e, Load) and e.buffer in large}
        wanted = [(buffer, offset) for buffer, load in loads.items() for offset in _ahead(load, around)]
        wanted += later_lines(loop, target) if PREFETCH_DISTANCE in loop.attrs else []
        return (replace(loop, attrs={**loop.attrs, PREFETCH: wanted}),) if wanted else (loop,)

    return with_body(func, map_outermost(func.root.body, visit))


def _ahead(load: Load, loops: Sequence[Var]) -> list[Index]:
    """Return byte offsets to prefetch, which sweep the next block evenly while the current one is in use."""
    periods = {var: prod(inner.extent for inner in loops[depth + 1 :]) for depth, var in enumerate(loops)}
    steps = []
    for atom, stride in load.indices[0].terms:
        var, divisor = (atom.source.atom, atom.divisor) if isinstance(atom, Digit) else (atom, 1)
        if atom.lo < atom.hi and not atom.vars.isdisjoint(loops):
            if not isinstance(var, Var):
                return []
            steps.append(_Step(Index(0, ((atom, stride),)), stride, periods[var] * divisor, atom.hi + 1))
    steps.sort(key=lambda step: -step.period)
    # A block is used again if a step waits for longer than those below it take to go through their values.
    waits = [n for n, (step, below) in enumerate(pairwise(steps)) if step.period > below.period * below.values]
    if not waits or steps[-1].period > 1:
        return []
    outer, itemsize = steps[: waits[0] + 1], dtypes.itemsize(load.dtype)
    block = outer[-1]
    rate = block.stride * itemsize / block.period  # bytes in an iteration
    time = sum((var.index * period for var, period in periods.items()), ZERO) % block.period
    progress = Index(0, tuple((atom, round(factor * rate)) for atom, factor in time.terms))
    start = (sum((step.term for step in outer), ZERO) + block.stride) * itemsize + progress
    lines = ceil(rate / ALIGNMENT)
    return [start + line * ALIGNMENT for line in range(lines)] if lines <= MAX_LINES else []
