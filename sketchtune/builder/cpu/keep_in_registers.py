"""Keep a tile of accumulators in registers across the reduction loops around it.

    for k:                              for i, j: tile[i, j] = C[i, j]
        for i in unroll:                for k:
            for j in vectorized:   ->       for i, j: tile[i, j] += A[i, k] * B[k, j]
                C[i, j] += ...          for i, j: C[i, j] = tile[i, j]

The tile is a buffer whose every index is a constant once its loops are written out, which LLVM turns into registers.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from sketchtune.analysis.access import Access, accesses
from sketchtune.analysis.dependence import by_buffer
from sketchtune.analysis.image import injective_in
from sketchtune.analysis.region import least
from sketchtune.builder.cpu.size import trips
from sketchtune.builder.hoist_guards import hoisted
from sketchtune.builder.tree import map_bodies, stores_in, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, redirect, scope
from sketchtune.ir.expr import Buffer, Const, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Var, ravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For, Stmt, Store, loops_in
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

REGISTER = "tile in registers"  # the storage scope of such a buffer; no schedule would give this name

# A tile of up to this many register files is still kept: what spills costs no more than it did in its buffer.
MAX_REGISTER_FILES = 2


class _Tile(NamedTuple):
    """The elements of a buffer that a loop updates: `element`, for each iteration of `nest` in which the facts hold."""

    buffer: Buffer
    element: Index
    nest: list[For]
    facts: list[Index]
    start: Const | None  # the constant that an init just before the loop stores in the whole tile

    def over(self, store: Store) -> Body:
        body = branch([ops.op("ge", fact, 0) for fact in self.facts], (store,))
        for loop in reversed(self.nest):
            body = hoisted(replace(loop, body=body))
        return body


def keep_in_registers(func: PrimFunc, target: Target) -> PrimFunc:
    def visit(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if not isinstance(stmt, For) or stmt.kind == "parallel":
                result += map_bodies(stmt, visit)
                continue
            if stmt.kind == "vectorized":
                result.append(stmt)
                continue
            kept, fill, drain = [], list[Stmt](), list[Stmt]()
            for tile in _tiles(stmt, tuple(result[-1:]), target):
                slot, stmt = _moved(tile, stmt)
                # Where an init comes just before, the tile starts from its value and not by way of memory.
                if tile.start:
                    result.pop()
                kept.append(slot.buffer)
                fill += tile.over(Store(slot.buffer, slot.indices, tile.start or Load(tile.buffer, (tile.element,))))
                drain += tile.over(Store(tile.buffer, (tile.element,), slot))
            result += scope(kept, (*fill, *map_bodies(stmt, visit), *drain))
        return tuple(result)

    return with_body(func, visit(func.root.body))


def _tiles(loop: For, before: Body, target: Target) -> Iterator[_Tile]:
    """Find the tiles that `loop` accesses through a single index, which is the same in all its iterations."""
    stores = [store for store in stores_in(loop.body) if store.buffer.scope != REGISTER]
    unmoved = {store.buffer for store in stores if store.indices[0].vars.isdisjoint((loop.var, MEMORY))}
    inside = {inner.var: inner for inner in loops_in((loop,))}
    if not unmoved or any(inner.kind == "parallel" for inner in inside.values()):
        return
    for buffer, found in by_buffer(accesses((loop,))).items():
        if buffer not in unmoved or any(access.indices != found[0].indices for access in found):
            continue
        write = min((access for access in found if access.write), key=lambda access: len(access.facts))
        variables = [var for var in write.loops if var in write.indices[0].vars]
        nest = sorted((inside[var] for var in variables), key=lambda inner: inner.kind == "vectorized")
        if (
            any(inner.kind == "serial" for inner in nest)
            or prod(trips(inner, target) for inner in nest) > MAX_REGISTER_FILES * target.vector_registers
            or len(injective_in(write.indices, (), variables)) < len(variables)
        ):
            continue
        # An init says which elements belong to the tile, even if the loop passes over some in some iterations.
        if (init := _initialised(before, write, nest)) and _within(found, init[0]):
            yield _Tile(buffer, write.indices[0], nest, *init)
        elif write.certain and _within(found, facts := _written_first(write, variables)):
            yield _Tile(buffer, write.indices[0], nest, facts, None)


def _moved(tile: _Tile, loop: For) -> tuple[Load, For]:
    """Make a register buffer for a tile. Return its element, and `loop` rewritten to use that buffer."""
    shape = [inner.extent for inner in tile.nest]
    registers = Buffer(tile.buffer.name, (prod(shape),), tile.buffer.dtype, REGISTER)
    slot = Load(registers, (ravel([inner.var.index for inner in tile.nest], shape),))
    rewrite = redirect(lambda element: slot if element.buffer is tile.buffer else element)
    return slot, replace(loop, body=rewrite.body(loop.body))


def _initialised(before: Body, update: Access, nest: list[For]) -> tuple[list[Index], Const] | None:
    """If `before` only stores a constant in a tile, return the facts under which it does, and the constant."""
    match stores_in(before):
        case [Store(update.buffer, _, Const() as value)]:
            match accesses(before):
                case [write] if write.certain and [v.extent for v in write.loops] == [n.extent for n in nest]:
                    rename = Rewrite({var: loop.var.index for var, loop in zip(write.loops, nest)}).indices
                    if rename(write.indices) == update.indices:
                        return list(rename(write.facts)), value
    return None


def _written_first(write: Access, tile_vars: list[Var]) -> list[Index]:
    """Return the facts that describe the elements of a tile that the loop's first iteration writes."""
    first = Rewrite({var: ZERO for var in write.loops if var not in tile_vars})
    return [fact for fact in first.indices(write.facts) if fact.lo < 0]


def _within(found: list[Access], facts: list[Index]) -> bool:
    """Whether the accesses keep to the elements where the facts hold.

    Only those are copied: any more could leave the buffer, or undo another thread's store.
    """
    return all(fact in access.facts or least(fact, access.facts) >= 0 for access in found for fact in facts)
