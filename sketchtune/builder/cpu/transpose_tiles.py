"""Where each lane walks along a row of its own, as in a scan along memory, pass the rows through transposed tiles.

    for j:                                 for j_0:
        s += X[lane, j]              ->        for j_1 in range(16): x[j_1] = X[lane, j_0 * 16 + j_1]
        Y[lane, j] = s                         for j_1 in range(16): s += x[j_1];  y[j_1] = s
                                               for j_1 in vectorized(16): Y[lane, j_0 * 16 + j_1] = y[j_1]

The tiles are temporaries of one lane, so `spread_lanes` lays them out across the lanes. The copies are then transposes
in registers, and the loop itself has no gathers or scatters. A short row that a loop keeps using is copied once.
"""

from dataclasses import replace
from math import prod

from sketchtune.analysis.access import Access, accesses, condition_of
from sketchtune.analysis.dependence import by_buffer, covers, reads_are_covered
from sketchtune.analysis.image import image
from sketchtune.analysis.region import touched
from sketchtune.builder.cpu.memory import can_transpose
from sketchtune.builder.tree import allocated_in, map_bodies
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, redirect, scope
from sketchtune.ir.expr import Buffer, Load, Region
from sketchtune.ir.index import MEMORY, Var, ravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For, Stmt, Store, nest
from sketchtune.ir.trips import trips_of

STEPS = 16  # in a tile: a cache line of floats, so that each line is visited once
MAX_ELEMENTS = 64  # of a lane's copy; 16 lanes then take 4 KiB


def through_tiles(lane: Var, body: Body) -> Body | None:
    """Rewrite the body of a vector loop. None if it has no rows to copy."""
    private = allocated_in(body)
    found = by_buffer(accesses(body))
    strided = [buffer for buffer, uses in found.items() if buffer not in private and _has_rows(lane, uses)]
    tiled = _visit(body, strided)
    return tiled if len(allocated_in(tiled)) > len(private) else None


def _has_rows(lane: Var, uses: list[Access]) -> bool:
    """Whether the lanes reach a buffer at one fixed distance from each other, which is more than an element."""
    positions = [ravel(access.indices, access.buffer.shape) for access in uses]
    step, *others = {position.coefficient(lane) for position in positions}
    is_affine = all({MEMORY, lane}.isdisjoint((each - lane.index * step).vars) for each in positions)
    return is_affine and not others and abs(step) > 1


def _visit(body: Body, strided: list[Buffer]) -> Body:
    found = by_buffer(accesses(body))
    small = [buffer for buffer in strided if buffer in found and _is_worth_copying(found[buffer])]
    others = [buffer for buffer in strided if buffer not in small]
    body = tuple(new for stmt in body for new in _statement(stmt, others)) if others else body
    for buffer in small:
        body = _copied(body, buffer)
    return body


def _statement(stmt: Stmt, strided: list[Buffer]) -> Body:
    """Cut a loop that steps along rows into tiles. The steps that fill no tile stay as they are."""
    if isinstance(stmt, For) and trips_of(stmt).is_loaded:  # A copy ahead of its guard would hide its trip count.
        return (stmt,)
    if isinstance(stmt, For) and stmt.extent > STEPS and trips_of(stmt)[1:4] == ((), (), ops.TRUE):
        tiles, steps = Var(stmt.var.name, stmt.extent // STEPS), Var("step", STEPS)
        tile: Body = (For(steps, Rewrite({stmt.var: tiles.index * STEPS + steps.index}).body(stmt.body)),)
        found = by_buffer(accesses(tile))
        along = [b for b in strided if b in found and _is_along(found[b], steps) and _is_worth_copying(found[b])]
        if along:
            rest = Var(stmt.var.name, stmt.extent % STEPS)
            tail = For(rest, Rewrite({stmt.var: rest.index + tiles.extent * STEPS}).body(stmt.body))
            return (replace(stmt, var=tiles, body=_visit(tile, strided)), *[tail] * bool(rest.extent))
    return map_bodies(stmt, lambda inner: _visit(inner, strided))


def _is_along(uses: list[Access], steps: Var) -> bool:
    return can_transpose(uses[0].buffer.dtype) and all(abs(a.indices[-1].coefficient(steps)) == 1 for a in uses)


def _is_worth_copying(uses: list[Access]) -> bool:
    """Whether these accesses are in a loop and keep to a small box, which they fill if they write to it."""
    box = touched(uses, set())
    runs = max(prod(var.extent for var in access.loops) for access in uses)
    return runs > 1 and prod(box.sizes) <= min(MAX_ELEMENTS, 2 * runs) and _written(uses) is not False


def _written(uses: list[Access]) -> Region | bool:
    """The box that the accesses are sure to write, if they write nothing else. True if they write nothing at all."""
    writes = [access for access in uses if access.write]
    for write in writes:
        reached = image(write.indices, write.facts, set(write.loops)) if write.certain else None
        if reached and not reached.facts and all(other is write or covers(write, other) for other in writes):
            return Region(write.buffer, reached.starts, reached.sizes)
    return not writes


def _copied(body: Body, buffer: Buffer) -> Body:
    uses = by_buffer(accesses(body))[buffer]
    box, written = touched(uses, set()), _written(uses)
    tile = Buffer(f"{buffer.name}_tile", box.sizes, buffer.dtype, "local")

    def in_tile(at: Load) -> Load:
        return Load(tile, tuple(i - start for i, start in zip(at.indices, box.starts))) if at.buffer is buffer else at

    def copy(region: Region, is_back: bool) -> Body:
        loops = [Var("element", size) for size in region.sizes]
        at = Load(
            buffer, tuple(start + var.index if var.extent > 1 else start for start, var in zip(region.starts, loops))
        )
        to, source = (at, in_tile(at)) if is_back else (in_tile(at), at)
        ends = [end for index, extent in zip(at.indices, buffer.shape) for end in (index, extent - 1 - index)]
        inside = [] if is_back or region == exact else [condition_of(end) for end in ends if end.lo < 0]
        stmts = branch(inside, (Store(to.buffer, to.indices, source),))
        loops = [var for var in loops if var.extent > 1]
        if is_back and loops:
            stmts = (For(loops.pop(), stmts, "vectorized"),)
        return nest(loops, stmts)

    # A box that some access is sure to cover is inside the buffer.
    sure = (image(a.indices, (), set(a.loops)) for a in uses if a.certain and not a.facts)
    exact = box if any(each and (each.starts, each.sizes) == (box.starts, box.sizes) for each in sure) else None
    before = () if reads_are_covered(uses) else copy(box, is_back=False)
    after = copy(written, is_back=True) if isinstance(written, Region) else ()
    return scope([tile], (*before, *redirect(in_tile).body(body), *after))
