"""Primitives that take a reduction apart."""

from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace

from sketchtune.analysis import masks, stage
from sketchtune.analysis.access import accesses, guard_context, writes
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.dependence import reduction_loops
from sketchtune.analysis.image import injective_in
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Body, Definition, For, If, Store, walk, with_loops
from sketchtune.schedule.primitives import moving
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind


def decompose_reduction(at: Cursor, target: Cursor) -> tuple[Block, Block]:
    """for i, k in grid(8, 8):          for i_init in range(8): Y[i_init] = 0
        if k == 0: Y[i] = 0       ->    for i, k in grid(8, 8): Y[i] += A[i, k]
        Y[i] += A[i, k]
    """  # fmt: skip
    block, definition = at.block, at.definition
    moving.flow_around(at)
    reduced = reduced_loops(at)
    require_around(at, target)
    inner = at.loops[at.loops.index(target.loop) :]
    if any(var.extent > 1 for var in reduced.difference(loop.var for loop in inner)):
        raise target.refusal(f'is inside a reduction loop of "{block.name}"; choose that loop or one further out')
    require_distinct_elements(at, target, reduced)
    require_hoistable(at, target, {access.buffer for access in accesses(definition.init) if not access.write})
    nest, init = init_nest(block, inner, reduced)
    anchor = refind(at.redefine(replace(definition, name=f"{block.name}_update", init=())), target)
    return anchor.replace(*nest, anchor.loop), init


def require_around(at: Cursor, target: Cursor) -> None:
    if target.loop not in at.loops:
        raise target.refusal(f'is not around "{at.block.name}"; choose one of its loops')


def require_hoistable(at: Cursor, target: Cursor, needed: Iterable[Buffer]) -> None:
    """Refuse unless a block's first values, which are made from the `needed` buffers, can be stored before a loop."""
    flow, outputs = moving.flow_around(at), writes(at.definition)
    for buffer in (*needed, *outputs):
        others = [a for a in flow.accesses(buffer) if a.block is not at.block and target.loop.var in a.loops]
        if any(a.write or (buffer in outputs and not flow.is_final(a)) for a in others):
            raise target.refusal(f"holds another access to {buffer.name}, which the init cannot pass; go further in")


def require_distinct_elements(at: Cursor, target: Cursor, reduced: AbstractSet[Var]) -> None:
    """Refuse to hoist an init above the target loop if an element is initialised twice under that loop."""
    inner = [loop.var for loop in at.loops[at.loops.index(target.loop) :]]
    if not injective_in(at.block.bindings, guard_context(at.block).facts, inner) >= set(inner) - reduced:
        raise target.refusal(f'holds iterations that compute an element of "{at.block.name}" again; go further in')


def init_nest(
    block: Block, loops: Sequence[For], reduced: AbstractSet[Var], suffix: str = "_init"
) -> tuple[Body, Block]:
    """Make a block's init a block of its own, under copies of the spatial `loops`. Return the nest and that block."""
    definition, first = block.definition, Rewrite(dict.fromkeys(reduced, ZERO))
    axes = {axis.var: Var(axis.var.name, axis.var.extent) for axis in definition.axes if not axis.reduce}
    rename = Rewrite({axis.var: axes[axis.var].index if axis.var in axes else ZERO for axis in definition.axes})
    start = Definition(block.name + suffix, tuple(map(Axis, axes.values())), rename.body(definition.init))
    init = Block(start, first.indices(tuple(block.axis_values[var] for var in axes)), first.guard(block.guard))
    return _copy_loops([loop for loop in loops if loop.var not in reduced], init, suffix), init


def rfactor(target: Cursor, factor_axis: int) -> tuple[Block, Block]:
    """for i, k_0, k_1 in grid(8, 4, 16):       for i, k_0, k_1 in grid(8, 4, 16): Y_rf[i, k_1] += A[i, k_0 * 16 + k_1]
        Y[i] += A[i, k_0 * 16 + k_1]      ->    for i, k_1 in grid(8, 16): Y[i] += Y_rf[i, k_1]
    """  # fmt: skip
    at = target.innermost
    if not isinstance(at.path[-1], Block):
        raise target.refusal("holds more than one block; rfactor before placing other blocks under it")
    block, definition, kept = at.block, at.definition, target.loop.var
    reduced = reduced_loops(at)
    loops = [stmt for stmt in at.path[len(at.nest.path) - 1 :] if isinstance(stmt, For)]
    if kept not in reduced or not all(var.extent == 1 or any(var is loop.var for loop in loops) for var in reduced):
        raise target.refusal(f'is no reduction loop of "{block.name}", or its reduction loops hold other blocks too')
    body, conditions = definition.body, list[Expr]()
    while len(body) == 1 and isinstance(branch := body[0], If):
        body, conditions = branch.body, [*conditions, branch.condition]
    stores = [stmt for stmt in body if isinstance(stmt, Store)]
    if not stage.commutes(definition):
        raise at.refusal(
            "is not `x = x op term` for one of +, *, min, max, and, or, xor; its terms must keep their order"
        )
    element = stores[0].indices
    rank = len(element)
    if not -rank - 1 <= factor_axis <= rank:
        raise at.refusal(f"writes {rank} axes, so factor_axis must be from {-rank - 1} to {rank}")
    dim = factor_axis % (rank + 1)
    others = [loop.var for loop in loops if loop.var in reduced and loop.var is not kept]
    spatial = [axis.var for axis in definition.axes if not axis.reduce]
    spatial_values = tuple(block.axis_values[var] for var in spatial)

    # The first block has an axis for each reduction loop, and only the kept one is spatial.
    axis_of = {var: Var(f"v{var.name}", var.extent) for var in (kept, *others)}
    twins = {var: Var(var.name, var.extent) for var in spatial}
    to_axes = Rewrite(dict.fromkeys(reduced, ZERO) | {var: axis.index for var, axis in axis_of.items()})
    values = {var: twins[var].index if var in twins else to_axes.index(b) for var, b in block.axis_values.items()}
    rename = Rewrite(values)
    across = Var(f"v{kept.name}", kept.extent)
    place, gathered = _insert(rename.indices(element), dim, axis_of[kept].index), _insert(element, dim, across.index)
    partials, starts, updates, combines = list[Buffer](), list[Store](), list[Store](), list[Store]()
    for store in stores:
        (operator, term), output = stage.reducer(store) or ("", store.value), store.buffer
        shape = (*output.shape[:dim], kept.extent, *output.shape[dim:])
        partials.append(partial := Buffer(f"{output.name}_rf", shape, output.dtype, output.scope))
        starts.append(Store(partial, place, stage.identity(operator, partial.dtype)))
        updates.append(Store(partial, place, ops.op(operator, Load(partial, place), rename.expr(term))))
        combines.append(Store(output, element, ops.op(operator, Load(output, element), Load(partial, gathered))))
    update: Body = tuple(updates)
    if conditions:
        update = (If(rename.expr(ops.all_of(conditions)), update),)
    axes = (Axis(axis_of[kept]), *map(Axis, twins.values()), *(Axis(axis_of[var], True) for var in others))
    first = Definition(f"{block.name}_rf", axes, update, tuple(starts), attrs=definition.attrs)
    factored = Block(first, (kept.index, *spatial_values, *(var.index for var in others)), block.guard)

    # The second adds up those partial results that the guard let the first one start.
    init = Rewrite({axis.var: ZERO for axis in definition.axes if axis.reduce}).body(definition.init)
    second = replace(definition, axes=(Axis(across, True), *map(Axis, spatial)), body=tuple(combines), init=init)
    final = Block(second, (kept.index, *spatial_values), Rewrite(dict.fromkeys(others, ZERO)).guard(block.guard))
    if any(loop.kind == "thread_binding" and loop.var in reduced for loop in loops):
        raise target.refusal("reduces across threads already; rfactor before binding")
    nests = with_loops(loops, (factored,)) + _copy_loops([loop for loop in loops if loop.var not in others], final, "")
    return reallocate(refind(at.nest.replace(*nests), at.scope), add=tuple(partials)), factored


def skip_zero_terms(at: Cursor) -> Block:
    """Y[i] += if_then_else(c, A[k], 0) * B[k]  ->  if c: Y[i] += A[k] * B[k]

    The condition may also be a mask that reaches the terms through earlier stages, or compares them with a length.
    """
    definition = at.definition
    skipping, found = masks.skipping(definition, dataflow(at.scope.definition)), stage.zero_factor(definition)
    if found and not (skipping and ops.loaded(found[0])):
        return at.redefine(replace(definition, body=(If(found[0], (found[1],)),)))
    if skipping is None:
        raise at.refusal(
            "is not a sum of products with a factor `if_then_else(condition, value, 0)`, nor a reduction of which a "
            "mask makes some terms 0 (in a maximum, -inf)"
        )
    return at.redefine(skipping)


def reduced_loops(at: Cursor) -> frozenset[Var]:
    """Return a block's reduction loops. Refuse it unless its init runs first, in their first iteration."""
    definition, loops = at.definition, tuple(loop.var for loop in at.loops)
    if not stage.reduces_tiles(definition):
        if not definition.init or not stage.is_complete(definition):
            raise at.refusal(
                "is not a reduction with an init that writes one element or tile at each point of its spatial axes"
            )
        if definition.views or definition.allocs or not all(isinstance(s, Store) for s in walk(definition.init)):
            raise at.refusal(
                "has views, buffers of its own, or more than stores in its init, and cannot be taken apart"
            )
    start = next(access for access in accesses((at.block,)) if access.write)
    starts_first = not start.only_at_zero or reduction_loops(start._replace(loops=loops)) is not None
    if not starts_first or not guard_context(at.block).certain or not stage.reduces_once(at.block, loops):
        raise at.refusal("has loops or a guard that do not run from its init through each term once")
    spatial, reduced = stage.bound_loops(at.block)
    return reduced - spatial


def _insert(indices: tuple[Index, ...], dim: int, index: Index) -> tuple[Index, ...]:
    return (*indices[:dim], index, *indices[dim:])


def _copy_loops(loops: Sequence[For], block: Block, suffix: str) -> Body:
    """Put a block under copies of these loops, which have new variables."""
    copies = [replace(loop, var=Var(loop.var.name + suffix, loop.extent)) for loop in loops]
    rename = Rewrite({old.var: new.var.index for old, new in zip(loops, copies)})
    return with_loops(copies, (Block(block.definition, rename.indices(block.bindings), rename.guard(block.guard)),))
