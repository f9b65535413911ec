"""Ask for the cache lines that an innermost loop will need, in the three cases that the hardware does not follow.

A loop that a schedule has given a prefetch distance asks for the rows that it gathers or scatters, or that lie far
apart, so many iterations ahead. The program may also have a distance for the gathers and scatters of all other loops.

In a loop with sliding windows, each step asks for the next one's rows of the parameters. A step touches a short run of
each array and then works in the cache, so memory would be idle during the other stages.

Packed weights come from memory in a model, and the next block is fetched while the current one is used again and again.
The first rows would otherwise wait for the whole panel, and the memory would then be idle for all the others.

    for panel:                              for panel:
        for rows in range(32):                  for rows in range(32):
            for k in range(n):          ->          for k in range(n):
                ... W[panel, k] ...                     prefetch W[panel + 1, (rows * n + k) / 32]
                                                        ... W[panel, k] ...
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from sketchtune.analysis.access import Access, accesses
from sketchtune.analysis.dependence import by_buffer
from sketchtune.builder.cpu.later_lines import is_gathered, later_lines
from sketchtune.builder.cpu.roll_buffers import RINGS
from sketchtune.builder.tree import STRAIGHT_LINE, allocated_in, loops_in, map_bodies, map_outermost, with_body
from sketchtune.builder.workspace import ALIGNMENT, byte_size
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import PREFETCH_DISTANCE
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import MEMORY, ZERO, Digit, Index, Var
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Body, For, Stmt
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

PREFETCH = "sketchtune.prefetch"  # on a loop: the buffers and the offsets in bytes that each iteration asks for
MAX_LINES = 8  # of one array in an iteration; with more, a block is used too few times, or a row is strided through
FAR_SHARE = 0.25  # of L3; measured: in a smaller buffer, a core overlaps the misses of single elements by itself
MIN_RINGS = 2  # measured: with one, a step streams steadily enough and loses a tenth; with more it gains as much


class _Step(NamedTuple):
    """A term of an index, with time counted in iterations of the innermost loop."""

    term: Index
    stride: int  # in elements
    period: int  # the time after which it moves on
    values: int


def prefetch(func: PrimFunc, packed: Collection[Buffer], target: Target, gather_distance: object = None) -> PrimFunc:
    weights = {buffer for buffer in packed if byte_size(buffer) > target.l2_bytes // 2}
    images = {b for b in func.buffers if b not in packed and b.nbytes > target.l2_bytes * target.cores}

    def visit(loop: Stmt, around: tuple[For, ...] = ()) -> Body | None:
        if not isinstance(loop, For) or loop.kind in STRAIGHT_LINE:
            return None
        if any(inner.kind not in STRAIGHT_LINE for inner in loops_in(loop.body)):
            return map_bodies(loop, lambda body: map_outermost(body, partial(visit, around=(*around, loop))))
        loads = {e.buffer: e for e in all_expressions(loop.body) if isinstance(e, Load) and e.buffer in weights}
        variables = [each.var for each in (*around, loop)]
        wanted = [(buffer, offset) for buffer, load in loads.items() for offset in _next_panel(load, variables)]
        if distance := loop.attrs.get(PREFETCH_DISTANCE):
            wanted += later_lines(_leaping(loop, target), loop.var, distance)
        elif isinstance(gather_distance, int) and gather_distance:
            gathers = (access for access in _leaping(loop, target) if _waits(access, loop, target))
            wanted += later_lines(gathers, loop.var, gather_distance)
        for step in (each for each in around if each.attrs.get(RINGS, 0) >= MIN_RINGS):
            wanted += later_lines(_leading(loop, images), step.var, 1)
        return (replace(loop, attrs={**loop.attrs, PREFETCH: wanted}),) if wanted else (loop,)

    return with_body(func, map_outermost(func.root.body, visit))


def _leaping(loop: For, target: Target) -> Iterator[Access]:
    """Yield a loop's gathers and scatters, and its reads of rows that lie apart, in buffers that L2 cannot hold."""
    own = set(allocated_in(loop.body))  # These do not exist yet at the top of an iteration.
    for access in accesses(loop.body):
        (index,), buffer = access.indices, access.buffer
        is_apart = not access.write and abs(index.coefficient(loop.var)) * buffer.itemsize >= ALIGNMENT
        if byte_size(buffer) > target.l2_bytes and own.isdisjoint(ops.loaded(index)):
            yield from [access] * (is_apart or is_gathered(access, loop.var))


def _waits(access: Access, loop: For, target: Target) -> bool:
    """Whether an access gathers a whole row, or a single element from so far away that it is worth a prefetch."""
    lanes = {inner.var for inner in loops_in(loop.body) if inner.kind == "vectorized"}
    (index,) = access.indices
    if not is_gathered(access, loop.var) or any(is_gathered(access, var) for var in lanes):
        return False
    return not lanes.isdisjoint(index.vars) or byte_size(access.buffer) > FAR_SHARE * target.l3_bytes


def _leading(loop: For, buffers: Collection[Buffer]) -> Iterator[Access]:
    """Yield the access that is furthest ahead in each of these buffers, if the loop goes along its rows."""
    for buffer, found in by_buffer(accesses(loop.body)).items():
        leading = max(found, key=lambda access: access.indices[0].const)
        (index,) = leading.indices
        stride = index.coefficient(loop.var) * buffer.itemsize
        if buffer in buffers and MEMORY not in index.vars and 0 < stride <= MAX_LINES * ALIGNMENT:
            yield leading


def _next_panel(load: Load, loops: Sequence[Var]) -> list[Index]:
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
