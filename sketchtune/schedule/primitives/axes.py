"""Primitives that change a stage's axes. Each leaves it alone under new loops, one for each axis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from sketchtune.analysis import stage, windows
from sketchtune.analysis.access import guard_context
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.image import injective_in, inverse
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import ZERO, Digit, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Body, Definition, If, Store
from sketchtune.schedule.index_map import IndexMap
from sketchtune.schedule.primitives import moving
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind
from sketchtune.schedule.primitives.packing import in_new_loops

MAX_UNROLLED = 16  # a choice among this many results nests well within the depth that a script may have


def split_axis(at: Cursor, position: int, factor: int, ragged: bool) -> Block:
    """for j, k in grid(16, 4):                 for g, j, k in grid(2, 8, 4):
        Y[j] += A[j // 8, k] * B[k, j]    ->        Y[g * 8 + j] += A[g, k] * B[k, g * 8 + j]

    If `ragged`, the factor need not divide the axis, and the block then gets a guard.
    """  # fmt: skip
    guard, old = plain_guard(at), _axis(at, position)
    if factor < 1 or (old.var.extent % factor and not ragged):
        raise at.refusal(f"has an axis of {old.var.extent}; give a factor that divides it, or pass ragged=True")
    outer, inner = Var(f"{old.var.name}_0", -(-old.var.extent // factor)), Var(f"{old.var.name}_1", factor)
    axes = _replaced(at.definition, old, Axis(outer, old.reduce), Axis(inner, old.reduce))
    value = outer.index * factor + inner.index
    return _on_new_axes(at, guard, axes, {old.var: value}, [old.var.hi - value])


def reorder_axes(at: Cursor, order: Sequence[int]) -> Block:
    """for i, j in grid(4, 8): B[j, i] = A[i, j]  ->  for j, i in grid(8, 4): B[j, i] = A[i, j]"""
    guard, axes = plain_guard(at), _permuted(at, order).definition.axes
    _require_order(at, axes, {})
    return _on_new_axes(at, guard, axes, {}, [])


def reorder_block_iter_var(at: Cursor, order: Sequence[int]) -> Block:
    """with block(vi=i, vj=j): ...  ->  with block(vj=j, vi=i): ..."""
    return at.replace(_permuted(at, order))


def _permuted(at: Cursor, order: Sequence[int]) -> Block:
    axes, bindings = at.definition.axes, at.block.bindings
    if sorted(order) != list(range(len(axes))):
        raise at.refusal(f"has the axes 0 to {len(axes) - 1}; list each once, not {order}")
    definition = replace(at.definition, axes=tuple(axes[n] for n in order))
    return Block(definition, tuple(bindings[n] for n in order), at.block.guard)


def transform_block_layout(at: Cursor, index_map: IndexMap) -> Block:
    """for i, j in grid(4, 8): B[i, j] = A[j, i]  ->  for v in range(32): B[v // 8, v % 8] = A[v % 8, v // 8]

    That is the map `lambda i, j: [i * 8 + j]`. If one leaves a part of its box out, the block gets a guard.
    """
    _require_free_order(at)
    guard, old = _guard_on_axes(at), [axis.var for axis in at.definition.axes]
    mapped = index_map([var.index for var in old])
    kinds = [{axis.reduce for axis in at.definition.axes if axis.var in index.vars} for index in mapped]
    if any(len(kind) > 1 for kind in kinds):
        raise at.refusal("would get an axis that is made of spatial and reduction axes; keep the two kinds apart")
    starts = [_at_first_term(at.definition).index(index) for index, kind in zip(mapped, kinds) if any(kind)]
    if any(start.lo or start.hi for start in starts):
        raise at.refusal("would not start its reduction at 0, where its init runs; do not shift or mirror those axes")
    shape = moving.layout_shape(at, mapped, old)
    axes = tuple(Axis(Var(f"v{n}", extent), any(kind)) for n, (extent, kind) in enumerate(zip(shape, kinds)))
    point = [axis.var.index for axis in axes]
    if (values := inverse(mapped, old, point)) is None:
        raise at.refusal("cannot be run in the order of this map; only split, fuse and reorder its axes")
    _require_order(at, axes, values)
    gaps = [index - wanted for index, wanted in zip(Rewrite(values).indices(mapped), point)]
    inside = [end for var, value in values.items() for end in (value, var.hi - value)]
    return _on_new_axes(at, guard, axes, values, [*inside, *gaps, *(-gap for gap in gaps)])


def _require_free_order(at: Cursor) -> None:
    """Refuse a block unless its elements may be computed in any order. Unlike one that moves, it may share a buffer."""
    moving.flow_around(at)
    definition = at.definition
    if stage.element(definition) is None or stage.steers_itself(at.block):
        raise at.refusal("does not write one element of its own at each point of its spatial axes; reshape its loops")
    if stage.is_reduction(definition):
        moving.require_each_term_once(at)
    loops = [loop.var for loop in at.loops]
    is_once = injective_in(at.block.bindings, guard_context(at.block).facts, loops) == {*loops}
    if not (is_once or stage.is_complete(definition)):
        raise at.refusal("updates its output more than once at a point of its axes; reshape its loops")


def _require_order(at: Cursor, axes: tuple[Axis, ...], values: Mapping[Var, Index]) -> None:
    """Refuse new axes under which a reduction would reorder terms that it may not."""
    old = Block(at.definition, Rewrite(values).indices(tuple(axis.var.index for axis in at.definition.axes)))
    if not stage.keeps_order(old, [axis.var for axis in axes]):
        raise at.refusal("is a reduction whose terms must keep their order; move only its spatial axes")


def _on_new_axes(
    at: Cursor, guard: tuple[Expr, ...], axes: tuple[Axis, ...], values: Mapping[Var, Index], facts: Sequence[Index]
) -> Block:
    """Run a stage at those points of new axes where the facts hold. `values` gives the old axes in terms of them."""
    rewrite = Rewrite(values)
    return _renewed(at, _with_axes(at.definition, axes, rewrite), rewrite.guard(guard) + moving.guard_of(facts))


def trim_axis(at: Cursor, position: int) -> Block:
    """for k in range(99): Y += A[k - 3] if 3 <= k < 8 else 0    ->    for k in range(5): Y += A[k]

    for i, k in grid(2, 6):                                          for i, k in grid(2, 3):
        Y[i] += A[(i + k) // 2] if (i + k) % 2 == 0 else 0     ->        Y[i] += A[i + k]
    """  # fmt: skip
    guard, old = plain_guard(at), _axis(at, position)
    window = windows.live_window(at.definition, old.var, dataflow(at.scope.definition)) if old.reduce else None
    if window is None or any(old.var in ops.variables(condition) for condition in guard):
        raise at.refusal(
            f"has no terms along {old.var.name} that a condition rules out; choose a reduction axis that has"
        )
    new = Var(old.var.name, window.length)
    start = new.index * window.step + window.start
    value = start + window.phase % window.step
    rewrite = _InPhase(old.var, value, start + window.phase - window.phase // window.step * window.step)
    trimmed = _with_axes(_with_fixed_init(at.definition), _replaced(at.definition, old, Axis(new, True)), rewrite)
    if inside := moving.guard_of([old.var.hi - value]):
        trimmed = replace(trimmed, body=(If(ops.all_of(inside), trimmed.body),))
    return _renewed(at, trimmed, guard)


class _InPhase(Rewrite):
    """Gives a variable one value in two spellings: that with the tighter range, or that which divides evenly."""

    def __init__(self, var: Var, tight: Index, divisible: Index) -> None:
        super().__init__({var: tight})
        self.var, self.divided = var, Rewrite({var: divisible})

    def index(self, index: Index) -> Index:
        is_divided = any(isinstance(atom, Digit) and self.var in atom.vars for atom, _ in index.terms)
        return self.divided.index(index) if is_divided else super().index(index)


def unroll_axis(at: Cursor, position: int) -> tuple[Block, Block]:
    """for i, c in grid(8, 2): Y[i] += A[i, c]       ->    for i in range(8): Y[i] = 0 + A[i, 0] + A[i, 1]

    for i, c, k in grid(8, 2, 64):                       for i, k in grid(8, 64):
        Y[i, c] += exp(A[i, k]) * B[c, k]          ->        Y_0[i] += exp(A[i, k]) * B[0, k]
                                                             Y_1[i] += exp(A[i, k]) * B[1, k]
                                                         for i, c in grid(8, 2): Y[i, c] = Y_0[i] if c == 0 else Y_1[i]

    Returns the new root, and the block that now writes the output.
    """  # fmt: skip
    guard, axis, definition = plain_guard(at), _axis(at, position), _with_fixed_init(at.definition)
    if guard or not 1 <= axis.var.extent <= MAX_UNROLLED:
        raise at.refusal(
            f"has a guard, or more than {MAX_UNROLLED} steps along {axis.var.name}; unroll its loop instead"
        )
    match definition.init, stage.sole_store(definition):
        case (Store() as start,), Store() as update if stage.commutes(definition) and not definition.allocs:
            unrolled = (_as_expression if axis.reduce else _as_siblings)(at, axis, start, update)
        case _:
            raise at.refusal("is not one update `x = x op term` after an init of one store; unroll its loop instead")
    root = at.nest.replace(*(in_new_loops(each)[0] for each in unrolled))
    added = tuple(store.buffer for each in unrolled[:-1] for store in each.init if isinstance(store, Store))
    root = reallocate(refind(root, at.scope), add=added)
    return root, refind(root, Block(unrolled[-1])).block


def _as_expression(at: Cursor, axis: Axis, start: Store, update: Store) -> list[Definition]:
    operator, term = stage.reducer(update) or ("", update.value)
    if update.buffer.dtype in dtypes.HALVES:
        raise at.refusal("reduces half floats, which an expression would round at each term; unroll its loop instead")
    terms = [Rewrite({axis.var: Index(step)}).expr(term) for step in range(axis.var.extent)]
    axes = tuple(other for other in at.definition.axes if other != axis)

    def combined(first: Expr, *rest: Expr) -> Expr:
        return reduce(lambda a, b: ops.op(operator, a, b), rest, first)

    if any(other.reduce for other in axes):
        value = combined(Load(update.buffer, update.indices), combined(*terms))
        return [replace(at.definition, axes=axes, init=(start,), body=(replace(update, value=value),))]
    return [replace(at.definition, axes=axes, init=(), body=(replace(update, value=combined(start.value, *terms)),))]


def _as_siblings(at: Cursor, axis: Axis, start: Store, update: Store) -> list[Definition]:
    output, axes = update.buffer, tuple(other for other in at.definition.axes if other != axis)
    spatial = [other.var for other in axes if not other.reduce]
    element, shape = tuple(var.index for var in spatial), tuple(var.extent for var in spatial)
    siblings = [Load(Buffer(f"{output.name}_{n}", shape, output.dtype), element) for n in range(axis.var.extent)]

    def for_each(store: Store) -> Body:
        def into(own: Load, step: int) -> Store:
            rewrite = Rewrite({axis.var: Index(step)}, on_load=lambda load: own if load.buffer is output else load)
            return Store(own.buffer, element, rewrite.expr(store.value))

        return tuple(into(own, step) for step, own in enumerate(siblings))

    value: Expr = siblings[-1]
    for step in reversed(range(axis.var.hi)):
        value = ops.op("select", ops.op("eq", axis.var.index, step), siblings[step], value)
    twins = {own.var: Var(own.var.name, own.var.extent) for own in at.definition.axes if not own.reduce}
    gather = Rewrite({var: twin.index for var, twin in twins.items()}).stmt(replace(update, value=value))
    return [
        replace(at.definition, axes=axes, init=for_each(start), body=for_each(update)),
        Definition(f"{output.name}_gather", tuple(map(Axis, twins.values())), (gather,)),
    ]


def plain_guard(at: Cursor) -> tuple[Expr, ...]:
    """Return a stage's guard in terms of its axes. Refuse a block that cannot get new loops."""
    moving.movable(at)
    return _guard_on_axes(at)


def _guard_on_axes(at: Cursor) -> tuple[Expr, ...]:
    block, loops = at.block, [loop.var for loop in at.loops]
    if len(at.nest.path) == len(at.scope.path) + 1 and not at.definition.views:
        axes = [axis.var for axis in at.definition.axes]
        is_plain = [binding.atom for binding in block.bindings] == loops
        if is_plain and [var.extent for var in loops] == [var.extent for var in axes]:
            return Rewrite({loop: var.index for loop, var in zip(loops, axes)}).guard(block.guard)
        if stage.domain(block, loops) == ():
            return ()
    raise at.refusal("shares its loops, or runs on a part of its axes; do this before placing other blocks")


def _renewed(at: Cursor, definition: Definition, guard: tuple[Expr, ...]) -> Block:
    return at.nest.replace(in_new_loops(definition, guard)[0])


def _axis(at: Cursor, position: int) -> Axis:
    axes = at.definition.axes
    if not 0 <= position < len(axes):
        raise at.refusal(f"has axes of the extents {[axis.var.extent for axis in axes]}; give the position of one")
    return axes[position]


def _replaced(definition: Definition, old: Axis, *new: Axis) -> tuple[Axis, ...]:
    return tuple(part for axis in definition.axes for part in (new if axis == old else [axis]))


def _with_axes(definition: Definition, axes: tuple[Axis, ...], rewrite: Rewrite) -> Definition:
    return replace(definition, axes=axes, init=rewrite.body(definition.init), body=rewrite.body(definition.body))


def _with_fixed_init(definition: Definition) -> Definition:
    """The block with 0 for each reduction axis in its init, which runs only there."""
    return replace(definition, init=_at_first_term(definition).body(definition.init))


def _at_first_term(definition: Definition) -> Rewrite:
    return Rewrite({axis.var: ZERO for axis in definition.axes if axis.reduce})
