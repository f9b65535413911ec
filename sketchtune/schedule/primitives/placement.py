"""Primitives that move a stage under a loop of its consumers or of its producers."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, Facts, accesses, own_accesses, reads, writes
from sketchtune.analysis.dataflow import Dataflow, dataflow
from sketchtune.analysis.image import Image, image, injective_in, inverse
from sketchtune.analysis.region import Span, hull, least, span, stays_in_bounds, touched
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.stmt import Block, For, Stmt
from sketchtune.schedule.primitives import caches, conditions, inlining, moving
from sketchtune.schedule.primitives.cursor import Cursor, Refusal, find, refind


@lru_cache(maxsize=4)  # Sampling a location tries the move that follows it.
def compute_at(at: Cursor, target: Cursor, unit_loops: bool, index: int) -> Block:
    """for i in range(64): B[i] = ...              for i_0 in range(8):
    for i_0, i_1 in grid(8, 8):            ->      for ax0 in range(9): B[i_0 * 8 + ax0] = ...
        C[...] = B[i] + B[i + 1]                   for i_1 in range(8): C[...] = B[i] + B[i + 1]
    """  # fmt: skip
    flow, definition = moving.movable(at), at.definition
    moving.require_intermediate(at, flow)
    destination = _destination(at, target)
    wanted = [flow.reads(buffer) for buffer in writes(definition) if flow.reads(buffer)]
    if not wanted or any(target.loop.var not in read.loops for found in wanted for read in found):
        raise target.refusal(f'does not hold all the consumers of "{at.block.name}"; choose a loop that they share')
    plain, on_data = conditions.on_data(at)
    facts = stage.domain(plain, [loop.var for loop in at.loops])
    if facts is None and (stage.is_reduction(definition) or not all(map(stays_in_bounds, own_accesses(definition)))):
        raise at.refusal("runs on a part of its axes that is not a box, so its loops cannot be rebuilt")
    boxes = [touched(found, _fixed_loops(target, found[0].buffer)) for found in wanted]
    spans = _whole(at)
    for dim, written in enumerate(stage.element(definition) or ()):
        needed = [_solve(written, (box.starts[dim], box.sizes[dim])) for box in boxes]
        if needed[0] and (var := needed[0][0]) in spans:
            spans[var] = hull([solved[1] for solved in needed if solved], var.extent)
    stmt, block = moving.place(definition, list(spans.values()), facts or (), unit_loops, on_data)
    root = _insert(at, destination, stmt, index)
    _check_inputs(at, flow, dataflow(refind(root, at.scope).definition), block, [])
    return root


def reverse_compute_at(at: Cursor, target: Cursor, unit_loops: bool, index: int) -> Block:
    """for i_0, i_1 in grid(8, 8): B[i] = ...      for i_0 in range(8):
    for i in range(64):                    ->      for i_1 in range(8): B[i] = ...
        C[i] = B[i] + 1                            for ax0 in range(8): C[i_0 * 8 + ax0] = ...
    """  # fmt: skip
    flow, definition = moving.movable(at), at.definition
    destination = _destination(at, target)
    plain, on_data = conditions.on_data(at)
    before = stage.domain(plain, [loop.var for loop in at.loops])
    if before is None:
        raise at.refusal("runs on a part of its axes that is not a box, so its loops cannot be rebuilt")
    spans, facts = _ready(at, target, flow)
    stmt, block = moving.place(definition, list(spans.values()), before + facts, unit_loops, on_data)
    root = _insert(at, destination, stmt, index)
    moved = refind(root, at)
    new_flow, loops = dataflow(moved.scope.definition), [loop.var for loop in moved.loops]
    after = stage.domain(conditions.on_data(moved)[0], loops)
    if after is None or any(least(fact, before) < 0 for fact in after):
        raise at.refusal(f"would miss elements: the producers under loop {target.loop.var.name} do not reach them all")
    used = frozenset().union(*map(ops.variables, (*block.bindings, *block.guard)))
    if any(var.extent > 1 and var in stage.bound_loops(block)[1] for var in loops[: len(target.loops) + 1]):
        once = injective_in(block.bindings, accesses((block,))[-1].facts, loops) == set(loops)
        if not (once and stage.reduces_once(block, loops) and stage.keeps_order(block, loops)):
            raise at.refusal(f"would not get each term of its reduction once under loop {target.loop.var.name}")
    # Under a producer's reduction loop the block runs on partial results too, and then overwrites what it made of them.
    repeating = [var for var in loops if var not in used] if stage.may_run_early(definition) and not on_data else []
    _check_inputs(at, flow, new_flow, block, repeating)
    if not moving.same_versions(flow, new_flow, writes(definition)):
        raise at.refusal(f"would write too early or too late for another block under loop {target.loop.var.name}")
    return root


def read_at(at: Cursor, target: Cursor, position: int, scope: str) -> tuple[Block, Block]:
    """Give the blocks under a loop a copy of what one of its iterations reads."""
    flow, buffer = moving.flow_around(at), caches.buffer_at(at, "read", position)
    found = [access for access in flow.accesses(buffer) if not access.write and target.loop.var in access.loops]
    version = next(flow.version(read) for read in found if read.block is at.block)
    readers = [refind(at.root, read.block) for read in found if read.block and flow.version(read) == version]
    return _under(target, compute_at, *caches.cache_read(at, position, scope, readers))


def write_at(at: Cursor, target: Cursor, position: int, scope: str) -> tuple[Block, Block]:
    """Make a block write a cache, which each iteration of a loop copies back."""
    return _under(target, reverse_compute_at, *caches.cache_write(at, position, scope, ()))


def _under(
    target: Cursor, move: Callable[[Cursor, Cursor, bool, int], Block], root: Block, copy: Block
) -> tuple[Block, Block]:
    at, target = refind(root, copy), refind(root, target)
    return root if target.loop in at.loops else move(at, target, True, -1), copy


def fuse_reduction_epilogue(source: Cursor, at: Cursor) -> Block:
    """for i, k: S[i] += A[i, k]                 for i, k:
    for i: Y[i] = S[i] + B[i]          ->         if k == 0: Y[i] = B[i]
                                                  Y[i] += A[i, k]

    An epilogue that cannot become the init moves into the reduction's nest, and runs on each result when that is done.
    """  # fmt: skip
    if not source.definition.init or {*writes(source.definition)}.isdisjoint(reads(at.definition)):
        raise source.refusal(f'is no reduction with an init that "{at.block.name}" reads; name the one that it follows')
    with suppress(Refusal):
        return inlining.reverse_compute_inline(at, source, as_init=True)
    outer = list(takewhile(lambda loop: loop.var not in stage.bound_loops(source.block)[1], source.loops))
    if not outer:
        raise source.refusal("has no result before its whole nest is done; move a spatial loop to the outside first")
    target = source.at(outer[-1])
    return at.root if target.loop in at.loops else reverse_compute_at(at, target, False, -1)


def _ready(at: Cursor, target: Cursor, flow: Dataflow) -> tuple[dict[Var, Span], Facts]:
    """Find the part of a block's domain whose inputs one iteration of the target loop produces."""
    spans, outer = _whole(at), {loop.var for loop in (*target.loops, target.loop)}
    facts: Facts = ()
    sources: dict[Buffer, tuple[Access, Access]] = {}
    for read in own_accesses(at.definition):
        for write in flow.accesses(read.buffer):
            if write.write and write.block is not at.block and target.loop.var in write.loops:
                sources[read.buffer] = write, sources.get(read.buffer, (write, read))[1]
    if not sources:
        raise target.refusal(f'holds no producer of "{at.block.name}"; choose one of its producer\'s loops')
    for write, read in sources.values():
        made = image(write.indices, write.facts, set(write.loops) - outer)
        if made is None:
            raise target.refusal(
                f"does not produce a box of {write.buffer.name} in each iteration; choose another loop"
            )
        for var, ready in _preimage(read.indices, made, list(spans)).items():
            spans[var] = min(spans[var], hull([ready], var.extent), key=lambda each: each[1])
        facts += tuple(fact for fact in made.conditions(read.indices) if fact.vars <= outer | spans.keys())
    return spans, facts


def _preimage(indices: tuple[Index, ...], box: Image, axes: list[Var]) -> dict[Var, Span]:
    """Bound those axes for which it is possible, by spans outside which `indices` are not in the box."""
    solved = (_solve(index, within) for index, within in zip(indices, zip(box.starts, box.sizes)))
    found: dict[Var, Span] = {}
    for var, within in sorted(filter(None, solved), key=lambda pair: -pair[1][1]):
        if var in axes:
            found[var] = within
    # A reshape mixes axes in one index, or spreads one over several.
    mixed = [var for var in axes if any(var in index.vars for index in indices)]
    if any(var.extent > 1 and var not in found for var in mixed) and all(i.vars <= set(axes) for i in indices):
        values = inverse(indices, mixed, [start + offset.index for start, offset in zip(box.starts, box.point)])
        return {var: span(value, set(box.point)) for var, value in (values or {}).items()} | found
    return found


def _whole(at: Cursor) -> dict[Var, Span]:
    return {axis.var: (ZERO, axis.var.extent) for axis in at.definition.axes}


def _solve(index: Index, within: Span) -> tuple[Var, Span] | None:
    """If `index` is one axis, shifted or mirrored, return that axis and the span of it that maps onto `within`."""
    terms = [term for term in index.terms if term[0].hi or len(index.terms) == 1]
    if len(terms) != 1 or not isinstance(var := terms[0][0], Var) or abs(terms[0][1]) != 1:
        return None
    start, size = within
    return var, (start - index.const if terms[0][1] > 0 else index.const - start - (size - 1), size)


def _fixed_loops(target: Cursor, buffer: Buffer) -> set[Var]:
    """The loops down to the target. For a shared buffer the thread loops are left out, as they fill it together."""
    together = ("threadIdx", "vthread") if buffer.scope.startswith("shared") else ()
    return {loop.var for loop in (*target.loops, target.loop) if not (loop.thread or "").startswith(together)}


def _destination(at: Cursor, target: Cursor) -> Cursor:
    """Remove the block from the tree, and return the target loop in what is left."""
    moving.flow_around(target)
    if target.scope.block is not at.scope.block or target.loop in at.path or not target.loop.extent:
        raise target.refusal(f'is empty, is around "{at.block.name}" already, or is in another block; choose another')
    destination = find(at.remove(), target.loop.var)
    assert destination
    return destination


def _insert(at: Cursor, destination: Cursor, stmt: Stmt, index: int) -> Block:
    """Put a block's new nest between its producers and consumers: last (-1), first (-2), or at a given position."""
    loop: For = destination.loop
    inputs, outputs = reads(at.definition), writes(at.definition)
    first, last = 0, len(loop.body)
    for position, child in enumerate(loop.body):
        found = accesses((child,))
        if any(access.buffer in outputs for access in found):
            last = min(last, position)
        if any(access.write and access.buffer in inputs for access in found):
            first = position + 1
    position = {-1: last, -2: first}.get(index, index)
    if not first <= position <= last:
        raise at.refusal(
            f"cannot come after its producers and before its consumers at index {index} of {loop.var.name}"
        )
    return destination.replace(replace(loop, body=(*loop.body[:position], stmt, *loop.body[position:])))


def _check_inputs(at: Cursor, old: Dataflow, new: Dataflow, moved: Block, harmless: list[Var]) -> None:
    for buffer, _ in moving.input_versions(new, moved, harmless) - moving.input_versions(old, at.block):
        raise at.refusal(
            f"would read {buffer.name} before it is ready, or after it is overwritten; choose another loop"
        )
