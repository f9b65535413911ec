"""Primitives that merge a stage into its consumers or into its producer."""

from dataclasses import replace
from functools import lru_cache
from itertools import islice
from math import prod
from typing import TypeVar

from sketchtune.analysis import stage
from sketchtune.analysis.access import Facts, guard_context, own_accesses, reads, view_loads, writes
from sketchtune.analysis.dataflow import Dataflow, dataflow
from sketchtune.analysis.image import image, inverse
from sketchtune.analysis.region import least, value_outside
from sketchtune.ir import ops
from sketchtune.ir.edits import guarded, redirect
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import Index, Opaque
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Definition, Stmt, Store, memoised, substatements, walk
from sketchtune.schedule.primitives import conditions, moving
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind

# Inlining a chain of stencils grows exponentially, and a long chain nests deeper than a script may. Both stop here.
MAX_NODES = 2000
MAX_HEIGHT = 48

_Access = TypeVar("_Access", Load, Store)


@lru_cache(maxsize=4)  # Sampling a location tries the move that follows it.
def compute_inline(at: Cursor) -> Block:
    """B[i] = A[i] * 2;  C[i] = B[i + 1] + 1  ->  C[i] = A[i + 1] * 2 + 1"""
    store, flow = _single_store(at), moving.movable(at)
    moving.require_intermediate(at, flow)
    axes = [axis.var for axis in at.definition.axes]
    consumers = _plain_readers(at, flow, *writes(at.definition))
    _require_no_padding_read(at, store, flow)
    # Where data keep the block from running, its buffer holds the zeros that it starts with.
    value = ops.op("if_then_else", ops.all_of(conditions.on_data(at)[1]), store.value, ops.const(0, store.buffer.dtype))

    def expand(load: Load) -> Expr:
        if load.buffer is not store.buffer:
            return load
        indices = ops.bounds_checked(load.indices, load.buffer.shape)
        if (values := inverse(store.indices, axes, indices)) is None:
            raise at.refusal(f"writes {store.buffer.name} at indices that cannot be solved for its axes")
        return ops.with_checks(Rewrite(values).expr(value), indices)

    checking = _keeping_checks(store.buffer, value)
    root, before = at.remove(), moving.input_versions(flow, at.block)
    for consumer in consumers:
        root = refind(root, consumer).replace(_bounded(at, Rewrite(on_load=expand).stmt(checking.stmt(consumer))))
        before |= _versions(flow, consumer, reads(at.definition))
    root = reallocate(refind(root, at.scope), drop=(store.buffer,))
    new_flow = dataflow(refind(root, at.scope).definition)
    for consumer in consumers:
        after = _versions(new_flow, refind(root, consumer).block, reads(at.definition))
        _check_versions(at, before, after)
    return root


def reverse_compute_inline(at: Cursor, producer: Cursor | None = None, as_init: bool = False) -> Block:
    """B[i] = A[i] * 2;  C[i] = B[i] + 1  ->  C[i] = A[i] * 2 + 1, in the loops and under the name of B's block.

    A reduction takes in a copy of its result. With `as_init` it also takes one more term, such as a bias.
    """
    store, flow = _single_store(at), moving.movable(at)
    produced = [buffer for buffer in reads(at.definition) if flow.writers(buffer)]
    if producer:
        produced = [buffer for buffer in produced if flow.writers(buffer)[0] is producer.block]
    writer = flow.writers(produced[0])[0] if len(produced) == 1 else None
    if writer is None:
        raise at.refusal("does not have exactly one producer block; name one of its own, or use compute_inline on them")
    source = refind(at.root, writer)
    made = _result_of(source) if source.definition.init else _single_store(source)
    moving.require_intermediate(source, moving.movable(source))
    if _plain_readers(at, flow, *writes(writer.definition)) != [at.block]:
        raise at.refusal(f"is not the only consumer of {made.buffer.name}; use compute_inline on its producer")
    uses = [access for access in own_accesses(at.definition) if access.buffer is made.buffer]
    axes = [axis.var for axis in at.definition.axes]
    values = inverse(uses[0].indices, axes, made.indices)
    own = stage.domain(at.block, [loop.var for loop in at.loops])
    wanted = image(uses[0].indices, own or (), set(axes))
    if values is None or own is None or wanted is None or any(use.indices != uses[0].indices for use in uses):
        raise at.refusal(f"does not read each element of {made.buffer.name} at one point of its axes")
    if not _produces(source, made, own, uses[0].indices):
        raise at.refusal(f'has points that "{writer.name}" does not reach; use compute_inline on that block')
    checked = _keeping_checks(made.buffer, made.value).stmt(store)
    merged = Rewrite(values, on_load=lambda load: made.value if load.buffer is made.buffer else load).stmt(checked)
    limits = Rewrite(writer.axis_values).indices(wanted.conditions(made.indices))
    guard = moving.guard_of([fact for fact in limits if least(fact, guard_context(writer).facts) < 0])
    assert isinstance(merged, Store)
    own_work = (
        _into(source, made, merged, as_init) if source.definition.init else replace(source.definition, body=(merged,))
    )
    block = Block(own_work, writer.bindings, writer.guard + guard)
    root = refind(at.remove(), source).replace(_bounded(at, block))
    root = reallocate(refind(root, at.scope), drop=(made.buffer,))
    new_flow = dataflow(refind(root, at.scope).definition)
    inputs = reads(block.definition)
    _check_versions(
        at, _versions(flow, writer, inputs) | _versions(flow, at.block, inputs), _versions(new_flow, block, inputs)
    )
    (output,) = writes(at.definition)
    if output in (*inputs, *reads(writer.definition)) or not moving.same_versions(flow, new_flow, [output]):
        raise at.refusal(f"would write {output.name} too early for a block that reads it; use compute_inline")
    return root


def _keeping_checks(buffer: Buffer, value: Expr) -> Rewrite:
    """Spell out the checks of the indices from `buffer`, if `value` would leave them no load that asks for one."""

    def checked(access: _Access) -> _Access:
        sides = zip(access.indices, ops.bounds_checked(access.indices, access.buffer.shape))
        indices = (new if ops.loaded(old) == (buffer,) and not _is_checked(old) else old for old, new in sides)
        return replace(access, indices=tuple(indices))

    return Rewrite() if ops.loaded(value) else Rewrite(on_load=checked, on_store=checked)


def _is_checked(index: Index) -> bool:
    return isinstance(atom := index.atom, Opaque) and isinstance(atom.expr, Op) and atom.expr.name == "in_range"


def _result_of(at: Cursor) -> Store:
    """A store that stands for a finished reduction: that of its own element."""
    outputs, element = writes(at.definition), stage.element(at.definition)
    if len(outputs) != 1 or element is None or at.definition.views:
        raise at.refusal("is a reduction of more than one element at a time; use reverse_compute_at on its consumer")
    return Store(outputs[0], element, Load(outputs[0], element))


def _into(at: Cursor, made: Store, merged: Store, as_init: bool) -> Definition:
    """Make a reduction run in the element that its consumer stores to. `merged` is that store, on its own axes."""
    old, output = at.definition, Load(merged.buffer, merged.indices)
    init, is_alike = old.init, merged.buffer.dtype == made.buffer.dtype
    if not (is_alike and merged.value == made.value):
        own = [stage.reducer(stmt) for stmt in guarded(old.body)[1] if isinstance(stmt, Store)]
        match init, stage.reducer(replace(made, value=merged.value)):
            case (Store(value=start),), (operator, term) if (
                as_init and is_alike and stage.commutes(old) and [each and each[0] for each in own] == [operator]
            ):
                is_neutral = start == stage.identity(operator, start.dtype)
                init = (replace(made, value=term if is_neutral else ops.op(operator, start, term)),)
            case _:
                raise at.refusal("is a reduction, which takes in only a copy; use fuse_reduction_epilogue")
    move = redirect(lambda element: output if element.buffer is made.buffer else element)
    return replace(old, init=move.body(init), body=move.body(old.body))


def _require_no_padding_read(at: Cursor, store: Store, flow: Dataflow) -> None:
    """Refuse if a consumer reads padding that the block never writes. Inlined, it would compute beyond its axes."""
    axes = [axis.var for axis in at.definition.axes]
    if store.buffer.window or prod(axis.extent for axis in axes) >= prod(store.buffer.shape):
        return
    for read in flow.reads(store.buffer):
        for axis, value in (inverse(store.indices, axes, read.indices) or {}).items():
            if value_outside(value, axis.extent, read.facts) is not None:
                raise at.refusal(f"does not write all that is read of {store.buffer.name}; inline its consumer first")


def _produces(source: Cursor, made: Store, consumer: Facts, indices: tuple[Index, ...]) -> bool:
    """Whether the producer writes every element that the consumer's points read, even behind a condition."""
    own = stage.domain(source.block, [loop.var for loop in source.loops])
    reached = None if own is None else image(made.indices, own, {axis.var for axis in source.definition.axes})
    return reached is not None and all(least(fact, consumer) >= 0 for fact in reached.conditions(indices))


def _single_store(at: Cursor) -> Store:
    store = stage.sole_store(at.definition)
    if store is None or stage.is_reduction(at.definition) or at.definition.init or at.definition.allocs:
        raise at.refusal("is a reduction, or more than one store, and cannot be inlined; move it to a loop instead")
    return store


def _plain_readers(at: Cursor, flow: Dataflow, buffer: Buffer) -> list[Block]:
    blocks = dict.fromkeys(read.block for read in flow.reads(buffer))
    if None in blocks or buffer in _in_regions(at.scope.block):
        raise at.refusal(f"cannot be inlined: {buffer.name} is read outside a block, or has a view or an intrinsic")
    return [block for block in blocks if block]


@memoised
def _in_regions(stmt: Stmt) -> frozenset[Buffer]:
    """The buffers that the views and intrinsics in a statement rely on, and which must therefore stay in memory."""
    found = frozenset().union(*map(_in_regions, substatements(stmt)))
    if not isinstance(stmt, Block):
        return found
    own = stmt.definition
    relied_on = view_loads(own) + (own_accesses(own) if own.declared else [])
    return found.union([view.window.buffer for view in own.views if view.window], [a.buffer for a in relied_on])


def _versions(flow: Dataflow, block: Block, buffers: list[Buffer]) -> set[tuple[Buffer, int | None]]:
    found = [access for buffer in buffers for access in flow.accesses(buffer)]
    return {(read.buffer, flow.version(read)) for read in found if read.block is block and not read.write}


def _check_versions(at: Cursor, before: set[tuple[Buffer, int | None]], after: set[tuple[Buffer, int | None]]) -> None:
    """Refuse unless the reads that merge into one block see a single version of each buffer, before and after."""
    seen: dict[Buffer, int | None] = {}
    for buffer, version in before | after:
        if version is None or seen.setdefault(buffer, version) != version:
            raise at.refusal(f"cannot be inlined: {buffer.name} changes between the two blocks")


def _bounded(at: Cursor, block: Stmt) -> Stmt:
    for store in walk((block,)):
        if isinstance(store, Store):
            too_many = next(islice(ops.subexpressions(store.value), MAX_NODES, None), None) is not None
            if too_many or _height(store.value) > MAX_HEIGHT:
                raise at.refusal(f"would make an expression of over {MAX_NODES} nodes or {MAX_HEIGHT} levels; keep it")
    return block


def _height(expr: Expr) -> int:
    return 1 + max(map(_height, ops.children(expr)), default=0)
