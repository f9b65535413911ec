"""Outer-loop vectorisation: each lane runs an iteration of a vector loop that holds loops and temporaries of its own.

    for i in vectorized(16):                for i in vectorized(16): s[i] = 0
        s = 0                         ->    for t:
        for t: s = s * a + X[t, i]              for i in vectorized(16): s[i] = s[i] * a + X[t, i]

A temporary gets an element for each lane, unless it is uniform: the same in all of them. Loops and uniform conditions
move outside the vector loop. Any other condition stays inside it and becomes a mask, and so does a loop for which each
lane has its own count.
"""

from itertools import groupby
from math import prod

from sketchtune.analysis.dependence import carried
from sketchtune.analysis.lanes import Varying
from sketchtune.builder.cpu.keep_in_registers import REGISTER
from sketchtune.builder.cpu.size import MAX_LANES
from sketchtune.builder.cpu.transpose_tiles import through_tiles
from sketchtune.builder.tree import allocated_in, map_bodies, map_outermost, slack, with_body
from sketchtune.ir.edits import branch, guarded, redirect, scope
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, For, If, LoopKind, Stmt, Store, loops_in, walk
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def spread_lanes(func: PrimFunc, target: Target) -> PrimFunc:
    return with_body(func, map_outermost(func.root.body, _visit))


def _visit(loop: Stmt) -> Body | None:
    if not isinstance(loop, For) or loop.kind != "vectorized":
        return None
    inner = loops_in(loop.body)
    if not (inner or allocated_in(loop.body)) or any(each.kind == "vectorized" for each in inner) or carried(loop):
        return None
    conditions, body = guarded(loop.body)
    # The guard of a split's tail lets the first lanes through.
    tail = [c for c in conditions if (room := slack(c)) is not None and _falls_with(room, loop)]
    body = branch([c for c in conditions if c not in tail], body)
    first, last = (Rewrite({loop.var: lane}) for lane in (ZERO, Index(loop.var.hi)))
    masked = branch(map(first.expr, tail), _spread(loop, tail, body))
    if (tiled := through_tiles(loop.var, body)) is None:
        return masked
    return branch(map(last.expr, tail), _spread(loop, [], tiled), masked if tail else ())


def _falls_with(room: Index, loop: For) -> bool:
    step = room.coefficient(loop.var)
    return step < 0 and loop.var not in (room - loop.var.index * step).vars


def _spread(loop: For, tail: list[Expr], body: Body) -> Body:
    lane, varying = loop.var, Varying(loop.var, body)
    private = allocated_in(body)
    in_masks = [s for s in walk(body) if isinstance(s, For) and varying.has_own_trips(s)]
    wide = {buffer: _widened(buffer, lane, bool(in_masks)) for buffer in private if buffer in varying.buffers}
    widen = redirect(lambda at: Load(wide[at.buffer], (*at.indices, lane.index)) if at.buffer in wide else at)

    def stays_outside(stmt: Stmt) -> bool:
        if isinstance(stmt, If):
            return not varying.varies(stmt.condition)
        if isinstance(stmt, For):
            return not varying.has_own_trips(stmt)
        return not isinstance(stmt, Store) or stmt.buffer not in varying.buffers

    def spread(stmts: Body) -> Body:
        result: list[Stmt] = []
        for is_outside, group in groupby(stmts, key=stays_outside):
            if is_outside:
                result += (new for stmt in group for new in outside(stmt))
            else:
                result += in_lanes(tuple(group), "vectorized")
        return tuple(result)

    def outside(stmt: Stmt) -> Body:
        match stmt:
            case For(kind="vectorized"):  # a tile's way back to memory, which has vectors of its own
                return in_lanes((stmt,), "serial")
            case Block(own):
                return scope((wide.get(buffer, buffer) for buffer in own.allocs), spread(own.body))
        return map_bodies(stmt, spread)

    def in_lanes(stmts: Body, kind: LoopKind) -> Body:
        plain = map_outermost(stmts, unscoped)
        inner = For(lane, branch(tail, widen.body(plain)), kind, None, loop.attrs)
        return scope((wide.get(buffer, buffer) for buffer in allocated_in(stmts)), (inner,))

    def unscoped(stmt: Stmt) -> Body | None:
        return map_outermost(stmt.definition.body, unscoped) if isinstance(stmt, Block) else None

    return spread(body)


def _widened(buffer: Buffer, lane: Var, is_masked: bool) -> Buffer:
    """Give a temporary an element for each lane. Masked stores would pin a scalar to memory, so that gets registers."""
    if is_masked and prod(buffer.shape) == 1 and lane.extent <= MAX_LANES // 2:
        return Buffer(buffer.name, (*buffer.shape, MAX_LANES), buffer.dtype, REGISTER)  # room for the last vector
    return Buffer(buffer.name, (*buffer.shape, lane.extent), buffer.dtype, buffer.scope)
