"""Ask for the cache lines that an innermost loop will need, in the three cases that the hardware does not follow.

A loop that a schedule has given a prefetch distance asks for the rows that it gathers or scatters, or that lie far
apart, so many iterations ahead. The program may also have a distance for the gathers and scatters of all other loops.

In a loop with sliding windows, each step asks for the next one's rows of the parameters. A step touches a short run of
each array and then works in the cache, so memory would be idle during the other stages.

Packed weights and a decoder's cache come from memory in a model; `weight_streams` says which lines to ask for.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from sketchtune.analysis.access import Access, accesses
from sketchtune.analysis.dependence import by_buffer
from sketchtune.builder.cpu.later_lines import is_gathered, later_lines
from sketchtune.builder.cpu.roll_buffers import RINGS
from sketchtune.builder.cpu.weight_streams import weight_lines
from sketchtune.builder.flatten_buffers import real_offset
from sketchtune.builder.tree import STRAIGHT_LINE, allocated_in, map_bodies, map_outermost, with_body
from sketchtune.builder.workspace import byte_size
from sketchtune.ir import ops
from sketchtune.ir.annotations import PREFETCH_DISTANCE, STREAMED
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import MEMORY
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Body, For, Stmt, loops_in
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target
from sketchtune.target.abi import ALIGNMENT

PREFETCH = "sketchtune.prefetch"  # on a loop: the buffers and the offsets in bytes that each iteration asks for
MAX_LINES = 8  # of one array in an iteration; with more, a row is strided through
FAR_SHARE = 0.25  # of L3; measured: in a smaller buffer, a core overlaps the misses of single elements by itself
MIN_RINGS = 2  # measured: with one, a step streams steadily enough and loses a tenth; with more it gains as much


def prefetch(func: PrimFunc, packed: Collection[Buffer], target: Target, gather_distance: object = None) -> PrimFunc:
    weights = {buffer for buffer in packed if byte_size(buffer) * _pace(buffer) > target.l2_bytes // 2}
    weights.update(func.buffers[at] for at in func.attrs.get(STREAMED, ()))
    images = {b for b in func.buffers if b not in packed and b.nbytes > target.l2_bytes * target.cores}

    def visit(loop: Stmt, around: tuple[For, ...] = ()) -> Body | None:
        if not isinstance(loop, For) or loop.kind in STRAIGHT_LINE:
            return None
        if any(inner.kind not in STRAIGHT_LINE for inner in loops_in(loop.body)):
            return map_bodies(loop, lambda body: map_outermost(body, partial(visit, around=(*around, loop))))
        loads = {e.buffer: e for e in all_expressions(loop.body) if isinstance(e, Load) and e.buffer in weights}
        variables = [each.var for each in (*around, loop)]
        wanted = [(buffer, offset) for buffer, load in loads.items() for offset in weight_lines(load, variables)]
        if distance := loop.attrs.get(PREFETCH_DISTANCE):
            wanted += later_lines(_leaping(loop, target), loop.var, distance)
        elif isinstance(gather_distance, int) and gather_distance:
            gathers = (access for access in _leaping(loop, target) if _waits(access, loop, target))
            wanted += later_lines(gathers, loop.var, gather_distance)
        for step in (each for each in around if each.attrs.get(RINGS, 0) >= MIN_RINGS):
            wanted += later_lines(_leading(loop, images), step.var, 1)
        wanted = [(buffer, real_offset(func, buffer, offset)) for buffer, offset in wanted]
        return (replace(loop, attrs={**loop.attrs, PREFETCH: wanted}),) if wanted else (loop,)

    return with_body(func, map_outermost(func.root.body, visit))


def _pace(weights: Buffer) -> int:
    """How many times as fast as floats these weights are multiplied, so that their kernel waits for fewer as long."""
    return 4 if weights.itemsize == 1 else 1


def _leaping(loop: For, target: Target) -> Iterator[Access]:
    """Yield a loop's gathers and scatters, and its reads of rows that lie apart, in buffers that L2 cannot hold."""
    own = set(allocated_in(loop.body))  # These do not exist yet at the top of an iteration.
    for access in accesses(loop.body):
        (index,), buffer = access.indices, access.buffer
        is_apart = not access.write and abs(index.coefficient(loop.var)) * buffer.itemsize >= ALIGNMENT
        can_load = all(source.nbytes and source not in own for source in ops.loaded(index))
        if byte_size(buffer) > target.l2_bytes and can_load:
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
