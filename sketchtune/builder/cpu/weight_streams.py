"""The lines of packed weights that an innermost loop asks for, since in a model those come from memory.

    for panel:                              for panel:
        for rows in range(32):                  for rows in range(32):
            for k in range(n):          ->          for k in range(n):
                ... W[panel, k] ...                     prefetch W[panel + 1, (rows * n + k) / 32]
                                                        ... W[panel, k] ...

The next block is fetched while the current one is used again and again. Its first rows would otherwise wait for all of
it, and the memory would then be idle for the others. Weights that are used once are fetched a fixed distance ahead.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from sketchtune.ir.expr import Load
from sketchtune.ir.index import ZERO, Digit, Index, Var, ravel, unravel
from sketchtune.target.abi import ALIGNMENT

MAX_LINES = 12  # in an iteration; a tile that needs more has too few rows for its arithmetic to hide them
LEAD_BYTES = 8192  # what memory delivers to a core in about twice its latency


class _Step(NamedTuple):
    """A term of an index, with time counted in iterations of the innermost loop."""

    value: Index
    stride: int  # in bytes
    period: int  # the time after which it moves on
    extent: int  # the number of its values


def weight_lines(load: Load, loops: Sequence[Var]) -> list[Index]:
    """Return the byte offsets to prefetch for a load under these loops."""
    periods = {var: prod(inner.extent for inner in loops[depth + 1 :]) for depth, var in enumerate(loops)}
    offset, steps = load.indices[0] * load.buffer.itemsize, []
    for atom, stride in offset.terms:
        var, divisor = (atom.source.atom, atom.divisor) if isinstance(atom, Digit) else (atom, 1)
        if atom.lo < atom.hi and not atom.vars.isdisjoint(loops):
            if not isinstance(var, Var):
                return []
            steps.append(_Step(Index(0, ((atom, 1),)), stride, periods[var] * divisor, atom.hi + 1))
    steps.sort(key=lambda step: -step.period)
    if not steps or steps[-1].period > 1:
        return []
    start, rate = _ahead(steps, sum((var.index * period for var, period in periods.items()), ZERO))
    lines = ceil(rate / ALIGNMENT)
    return [start + offset.const + line * ALIGNMENT for line in range(lines)] if lines <= MAX_LINES else []


def _ahead(steps: Sequence[_Step], time: Index) -> tuple[Index, float]:
    """Return the offset to fetch at this time, and the bytes to fetch in an iteration."""
    # A block is used again wherever a step waits for longer than those below it take to go through their values.
    passes = {
        depth: time % step.period // (below.period * below.extent)
        for depth, (step, below) in enumerate(pairwise(steps), 1)
        if step.period > below.period * below.extent
    }
    run = steps[-1]
    if not passes:
        return _offset(steps, [step.value for step in steps]) + LEAD_BYTES, run.stride
    outer, inner = steps[: min(passes)], steps[min(passes) : -1]
    extents, repeats = tuple(step.extent for step in outer), [each.hi + 1 for each in passes.values()]
    block = _offset(outer, unravel(ravel([step.value for step in outer], extents) + 1, extents))
    # Each pass fetches its share of each run.
    rate = run.stride / prod(repeats)
    share = ravel(passes.values(), repeats) * round(rate * run.extent) + run.value * ceil(rate)
    return block + _offset(inner, [step.value for step in inner]) + share, rate


def _offset(steps: Sequence[_Step], values: Sequence[Index]) -> Index:
    return sum((value * step.stride for step, value in zip(steps, values)), ZERO)
