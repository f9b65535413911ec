"""Primitives that reshape loops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, accesses, guard_context
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.dependence import conflicting, written_in
from sketchtune.analysis.region import greatest
from sketchtune.ir import limits, ops
from sketchtune.ir.index import ZERO, Index, Symbolic, Var, unravel
from sketchtune.ir.polynomials import product
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import size_of
from sketchtune.ir.stmt import Block, Body, For, If, Stmt, nest, walk, with_loops
from sketchtune.ir.trips import LONGEST_BOUND
from sketchtune.language.value import extent_of
from sketchtune.schedule.primitives.cursor import Cursor, Refusal, refind

# Python compiles no more than 100 levels of indentation, and a printed program must parse again.
MAX_DEPTH = 90


def split(at: Cursor, factors: Sequence[int | None]) -> tuple[Block, list[Var]]:
    """for i in range(70):       for i_0, i_1 in grid(3, 32):
        f(i)              ->      if i_0 * 32 + i_1 < 70: f(i_0 * 32 + i_1)
    """  # fmt: skip
    loop = _plain(at.loop)
    known = [factor for factor in factors if factor is not None]
    if not factors or len(factors) - len(known) > 1:
        raise at.refusal(f"cannot be split by {list(factors)}: give at least one factor, and at most one None")
    if any(factor <= 0 for factor in known):
        raise at.refusal(f"cannot be split by {list(factors)}: every factor must be positive")
    is_symbolic = isinstance(loop.extent, Symbolic)  # It is guarded already.
    rest = (size_of(loop.extent) + prod(known) - 1) // prod(known)
    if is_symbolic and factors[0] is not None:  # The others are multiplied by it.
        rest = _long_enough(rest, loop)
    extents = [(Symbolic(rest) if rest.terms else rest.const) if factor is None else factor for factor in factors]
    if None not in factors and prod(extents) < loop.extent:
        raise at.refusal(f"has {loop.extent!r} iterations, but {extents} make only {prod(extents)}; let one be None")
    if len(at.path) + len(extents) > MAX_DEPTH or prod(known if is_symbolic else extents) >= 1 << 62:
        raise at.refusal(f"would nest deeper than {MAX_DEPTH} or count past 2^62; use fewer or smaller factors")
    parts = [Var(f"{loop.var.name}_{level}", extent) for level, extent in enumerate(extents)]
    position = reduce(lambda outer, part: product(outer, size_of(part.extent)) + part.index, parts, ZERO)
    body = Rewrite({loop.var: position}).body(loop.body)
    if prod(extents) > loop.extent and not is_symbolic:
        body = _guarded(body, position, loop.extent)
    return at.replace(*nest(parts, body)), parts


def _guarded(body: Body, position: Index, limit: int) -> Body:
    def guard(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, body=_guarded(stmt.body, position, limit))
        if not isinstance(stmt, Block):
            return If(ops.op("lt", position, limit), (stmt,))
        context = guard_context(stmt)
        if context.certain and greatest(position, context.facts) < limit:
            return stmt
        return replace(stmt, guard=(ops.op("lt", position, limit), *stmt.guard))

    return tuple(map(guard, body))


def fuse(cursors: Sequence[Cursor]) -> tuple[Block, Var]:
    """for i, j in grid(4, 8):       for i_j_fused in range(32):
        f(i, j)               ->      f(i_j_fused // 8, i_j_fused % 8)
    """  # fmt: skip
    loops = [_plain(cursor.loop) for cursor in cursors]
    for outer, inner in pairwise(loops):
        if outer.body != (inner,):
            raise Refusal(
                inner, f"is not all that loop {outer.var.name} holds; fuse directly nested loops, outer first"
            )
    extents = tuple(loop.extent for loop in loops)
    if prod(extent for extent in extents if not isinstance(extent, Symbolic)) > limits.ELEMENTS:
        raise cursors[0].refusal("would count past 2^56 if fused; leave a loop that has no bound on its own")
    name = "_".join(loop.var.name for loop in loops) + "_fused"
    if any(isinstance(extent, Symbolic) for extent in extents):
        fused, values = _fuse_symbolic(loops, name)
    else:
        fused = Var(name, prod(extents))
        values = dict(zip([loop.var for loop in loops], unravel(fused.index, extents)))
    if fused.extent == 1:  # The fused loop stays bound, so that it is still known as spatial or reducing.
        values[loops[-1].var] = fused.index
    return cursors[0].replace(For(fused, Rewrite(values).body(loops[-1].body))), fused


def _fuse_symbolic(loops: Sequence[For], name: str) -> tuple[Var, dict[Var, Index]]:
    sizes = [_long_enough(size_of(loop.extent), loop) for loop in map(plain_and_bounded, loops)]
    fused, values = Var(name, extent_of(reduce(product, sizes))), {}
    rest = fused.index
    for loop, size in zip(loops[:0:-1], sizes[:0:-1]):
        rest, values[loop.var] = (ops.index(ops.op(part, rest, size)) for part in ("floordiv", "floormod"))
    return fused, values | {loops[0].var: rest}


def _long_enough(size: Index, loop: For) -> Index:
    """A symbolic loop is guarded, and may run longer. A reduction takes one step even without terms, for its init."""
    blocks = [stmt for stmt in walk(loop.body) if isinstance(stmt, Block) and stmt.definition.init]
    return ops.index(ops.op("max", size, int(any(loop.var in stage.bound_loops(block)[1] for block in blocks))))


def reorder(cursors: Sequence[Cursor]) -> Block:
    """for i, j, k in grid(...)  ->  for k, j, i in grid(...), for `reorder(k, i)`."""
    wanted = [cursor.loop for cursor in cursors]
    top, bottom = min(cursors, key=lambda c: len(c.path)), max(cursors, key=lambda c: len(c.path))
    chain = bottom.path[len(top.path) - 1 :]
    for loop in wanted:
        if loop not in chain or wanted.count(loop) > 1:
            raise Refusal(loop, "is given twice, or is not in one nest with the others; reorder loops of one nest")
    band = [loop for loop in chain if isinstance(loop, For) and (loop is chain[-1] or len(loop.body) == 1)]
    if len(band) < len(chain):
        obstacle = next(stmt for stmt in chain if stmt not in band)
        raise Refusal(obstacle, "stands between the loops and holds more than the next; reorder before placing blocks")
    incoming = iter(wanted)
    order = [next(incoming) if loop in wanted else loop for loop in band]
    _check_order(top, [loop.var for loop in band], [loop.var for loop in order])
    return top.replace(*with_loops(order, bottom.loop.body))


def _check_order(top: Cursor, before: list[Var], after: list[Var]) -> None:
    for buffer, found in written_in(top.loop).items():
        carriers = conflicting(found, before)
        if carriers == [var for var in after if var in carriers] or reduce_freely(top, found, carriers):
            continue
        if not dataflow(top.scope.definition).is_private(buffer, before[-1]):
            names = ", ".join(var.name for var in carriers)
            raise top.refusal(f"holds accesses to {buffer.name} that depend on the order of {names}; keep that order")


def reduce_freely(top: Cursor, found: Sequence[Access], loops: Sequence[Var]) -> bool:
    """Whether these accesses under `top` all belong to one reduction, for which `loops` may run in any order."""
    block = found[0].block
    if block is None or any(access.block is not block for access in found) or not stage.accumulates(block.definition):
        return False
    if not block.definition.init:
        return not stage.steers_itself(block)
    around = [loop.var for loop in refind(top.root, block).loops]
    return set(loops) <= stage.bound_loops(block)[1] and stage.reduces_once(block, around)


def add_unit_loop(at: Cursor) -> tuple[Block, Var]:
    """f()  ->  for u in range(1): f()"""
    unit = Var("u", 1)
    if len(at.scope.path) + len(at.loops) >= MAX_DEPTH:
        raise at.refusal(f"would nest deeper than {MAX_DEPTH}; fuse some of its loops")
    return at.replace(For(unit, (at.path[-1],))), unit


def _plain(loop: For) -> For:
    """Refuse a loop that cannot be split or fused. Its kind is no obstacle: as in TVM, the new loops are serial."""
    if loop.kind == "thread_binding" or loop.attrs:
        raise Refusal(loop, "is bound to a thread or annotated; split and fuse loops before that")
    if loop.extent == 0:
        raise Refusal(loop, "has no iterations, so there is nothing to schedule")
    return loop


def plain_and_bounded(loop: For) -> For:
    """Refuse a loop that cannot be split, or that relies on a condition around all of its body to end it."""
    is_long = loop.extent > LONGEST_BOUND and not isinstance(loop.extent, Symbolic)
    if is_long and not any(access.certain for access in accesses(loop.body) if access.write):
        raise Refusal(loop, "has no bound but the condition that ends it, so it stays whole; choose another loop")
    return _plain(loop)
