"""Primitives that pad a stage, or take its padding apart from its inside."""

from collections.abc import Sequence
from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.access import Facts, facts_of, guard_context, own_accesses, writes
from sketchtune.analysis.region import greatest, least
from sketchtune.ir import dtypes, limits, ops
from sketchtune.ir.edits import branch, guarded, redirect
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Index, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import all_expressions, extent_of, size_of
from sketchtune.ir.stmt import Axis, Block, Body, Definition, For, Stmt, Store, definitions, with_loops
from sketchtune.schedule.primitives import moving, reductions
from sketchtune.schedule.primitives.axes import plain_guard
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind
from sketchtune.schedule.primitives.packing import Group, copy_in, copy_out, in_new_loops


def pad_einsum(at: Cursor, multiples: Sequence[int]) -> Block:
    """for i, k in grid(8, 15):              for i, k in grid(8, 16): A_pad[i, k] = A[i, k] if k < 15 else 0
        Y[i] += A[i, k]            ->     for i, k in grid(8, 16): Y[i] += A_pad[i, k]

    Padded results are dropped. Padded terms are skipped, unless the zeros in the copies make them 0 in a sum.
    """  # fmt: skip
    definition = _einsum(at)
    if len(multiples) != len(definition.axes) or not all(1 <= multiple <= limits.SIZE for multiple in multiples):
        raise at.refusal(f"needs a multiple of at least 1 for each of its {len(definition.axes)} axes, not {multiples}")
    groups = {axis.var: _padded(axis, multiple) for axis, multiple in zip(definition.axes, multiples)}
    longer = [var for var, group in groups.items() if group.axis.var is not var]
    if not longer:
        return at.root
    placed = {var for index in stage.element(definition) or () for var in index.vars}
    if absent := [var.name for var in longer if var not in placed and not groups[var].axis.reduce]:
        raise at.refusal(f"does not index its output by {absent[0]}; give that axis a padding of 1")
    before, after, places = list[Definition](), list[Definition](), dict[Load, Load]()
    for element in dict.fromkeys(Load(access.buffer, access.indices) for access in own_accesses(definition)):
        if ops.variables(element).isdisjoint(longer):
            continue
        dims = [index for n, index in enumerate(element.indices) if not index.terms or index not in element.indices[:n]]
        buffer, own = element.buffer, [_group_at(index, groups) for index in dims]
        if buffer in writes(definition):
            padded = Buffer(f"{buffer.name}_pad", tuple(group.axis.var.extent for group in own), buffer.dtype)
            after.append(
                replace(copy_out(Store(buffer, element.indices, element), None, padded, (), own), name=padded.name)
            )
        else:
            copy, load = copy_in(element, buffer.dtype, own, (), "pad")
            before, padded = [*before, copy], load.buffer
        places[element] = Load(padded, tuple(g.axis.var.index if g.members else Index(0) for g in own))
    skipped = [var for var in longer if groups[var].axis.reduce and not _adds_zero(definition.body, var)]
    body = branch([ops.op("lt", groups[var].axis.var.index, size_of(var.extent)) for var in skipped], definition.body)
    to_copies = redirect(lambda element: places.get(element, element))
    to_axes = Rewrite({var: groups[var].axis.var.index for var in longer})
    init, body = (to_axes.body(to_copies.body(part)) for part in (definition.init, body))
    order = tuple(
        next((new.buffer for old, new in places.items() if old.buffer is b), b) for b in definition.read_order
    )
    main = replace(definition, axes=tuple(g.axis for g in groups.values()), init=init, body=body, read_order=order)
    ahead, behind = ([in_new_loops(each)[0] for each in copies] for copies in (before, after))
    root = at.nest.replace(*ahead, _in_longer_loops(at, main), *behind)
    return reallocate(refind(root, at.scope), add=tuple(load.buffer for load in places.values()))


def _in_longer_loops(at: Cursor, padded: Definition) -> Stmt:
    """Keep a block's loops, and lengthen those of its padded axes. If one has no loop of its own, renew all."""
    block, longer, own = at.block, dict[Var, Var](), {loop.var for loop in at.loops}
    for old, new, binding in zip(at.definition.axes, padded.axes, block.bindings):
        if new.var is not old.var:
            loop = binding.atom
            if loop not in own or sum(loop in other.vars for other in block.bindings) > 1:
                return in_new_loops(padded)[0]
            longer[loop] = Var(loop.name, new.var.extent)
    guard = tuple(condition for condition in block.guard if ops.variables(condition).isdisjoint(longer))
    if any(ops.variables(each) & (own - {*longer}) for each in {*block.guard} - {*guard}):
        return in_new_loops(padded)[0]
    bindings = Rewrite({old: new.index for old, new in longer.items()}).indices(block.bindings)
    loops = [replace(loop, var=longer.get(loop.var, loop.var)) for loop in at.loops]
    return with_loops(loops, (Block(padded, bindings, guard),))[0]


def _einsum(at: Cursor) -> Definition:
    """Refuse a block unless it is an einsum on all of its axes. Return it without the masks of its symbolic sizes."""
    guard, definition = plain_guard(at), at.definition
    axes = [axis.var for axis in definition.axes]
    ends = [((size_of(var.extent) - 1 - var.index,), True) for var in axes]
    masks, body = guarded(definition.body)
    definition = replace(definition, body=branch([mask for mask in masks if facts_of(mask) not in ends], body))
    always = stage.is_reduction(definition) or all(stage.always_stores(definition.body, b) for b in writes(definition))
    if any(facts_of(condition) not in ends for condition in guard) or not always:
        raise at.refusal("runs on a part of its axes; pad it before anything else")
    inside = definition.init + definition.body
    if definition.allocs or definitions(inside) or moving.has_checks(*all_expressions(inside)):
        raise at.refusal("holds buffers, blocks or checks of its own; pad it before anything else")
    for access in own_accesses(definition):
        is_plain = all(not index.terms or index.atom in axes for index in access.indices)
        if not is_plain or moving.unproved_bounds(access.indices, access.buffer.shape, axes):
            raise at.refusal(f"does not index {access.buffer.name} by whole axes and constants; reindex it first")
    return definition


def _padded(axis: Axis, multiple: int) -> Group:
    size = size_of(axis.var.extent)
    padded = (size + multiple - 1) // multiple * multiple
    return Group([axis.var], axis if padded == size else Axis(Var(axis.var.name, extent_of(padded)), axis.reduce))


def _group_at(index: Index, groups: dict[Var, Group]) -> Group:
    """The group of the axis that an index is. A constant has one without members, and so a dimension of 1."""
    return groups[index.atom] if isinstance(index.atom, Var) else Group([], Axis(Var("v", 1)))


def _adds_zero(body: Body, var: Var) -> bool:
    """Whether the updates leave their sums as they are, where each load along an axis gives 0."""

    def is_zero(expr: Expr) -> bool:
        match expr:
            case Op("mul", factors) if not dtypes.is_float(expr.dtype):
                return any(map(is_zero, factors))
            case Op("mul" | "add" | "sub" | "neg" | "abs" | "cast", operands):  # 0 times an infinity is not 0
                return all(map(is_zero, operands))
            case Op("if_then_else" | "select", (_, *sides)):
                return all(map(is_zero, sides))
        return expr.value == 0 if isinstance(expr, Const) else isinstance(expr, Load) and var in ops.variables(expr)

    updates = [stage.reducer(stmt) if isinstance(stmt, Store) else None for stmt in guarded(body)[1]]
    return all(update and update[0] == "add" and is_zero(update[1]) for update in updates)


def decompose_padding(at: Cursor, target: Cursor) -> tuple[Block, Block]:
    """for i in range(140):                                      for i in range(140): Y[i] = 0
        Y[i] = X[i - 6] if 6 <= i < 134 else 0        ->      for i in range(128): Y[i + 6] = X[i]
    """  # fmt: skip
    block, (store, value, padding, facts) = at.block, _padding(at)
    reductions.require_around(at, target)
    reductions.require_hoistable(at, target, ())
    inner = at.loops[at.loops.index(target.loop) :]
    filling = replace(at.definition, init=(replace(store, value=padding),))
    nests, fill = reductions.init_nest(replace(block, definition=filling), inner, set(), "_pad_const")

    # Each axis shrinks to the inside, and so does a loop that holds nothing else and is bound to it alone.
    alone = [stmt for stmt in at.path[max(len(at.nest.path), len(target.path)) - 1 :] if isinstance(stmt, For)]
    axes, bindings, shifts, loops = list[Axis](), list[Index](), dict[Var, Index](), dict[Var, Index]()
    for var, binding in block.axis_values.items():
        start, end = (0, var.extent) if isinstance(var.extent, Symbolic) else _inside(var, facts)
        if start >= end:
            raise at.refusal("is all padding, so there is no inside to take apart; leave it as it is")
        axes.append(Axis(new := var if end - start == var.extent else Var(var.name, end - start)))
        bindings.append(binding - start)
        shifts[var] = new.index + start
        if new is not var and any(loop.var is binding.atom and loop.extent == var.extent for loop in alone):
            assert isinstance(binding.atom, Var)
            loops.setdefault(binding.atom, Var(binding.atom.name, new.extent).index + start)
    shrink = Rewrite(loops)
    guard = shrink.guard(block.guard) + moving.guard_of(shrink.indices(Rewrite(block.axis_values).indices(facts)))
    inside = replace(at.definition, axes=tuple(axes), body=Rewrite(shifts).body((replace(store, value=value),)))
    shrunk = [replace(loop, var=next(iter(loops[loop.var].vars))) if loop.var in loops else loop for loop in alone]
    anchor = refind(target.replace(*nests, target.loop), alone[0] if alone else at)
    return anchor.replace(*with_loops(shrunk, (Block(inside, shrink.indices(tuple(bindings)), guard),))), fill


def _padding(at: Cursor) -> tuple[Store, Expr, Expr, Facts]:
    """A padding block's store, its values inside and outside, and the facts that hold exactly inside."""
    definition, store = at.definition, stage.sole_store(at.definition)
    is_static = guard_context(at.block).certain and not any(MEMORY in index.vars for index in at.block.bindings)
    if store and is_static and stage.is_complete(definition) and not (definition.init or definition.allocs):
        match store.value:
            case Op("if_then_else" | "select", (condition, then, otherwise)):
                for holds, value, padding in ((True, then, otherwise), (False, otherwise, then)):
                    facts, is_complete = facts_of(condition, holds)
                    if is_complete and isinstance(padding, Const):
                        return store, value, padding, facts
    raise at.refusal(
        "is not one store of `if_then_else(bounds on its axes, value, constant)`; choose a block that pads"
    )


def _inside(var: Var, facts: Facts) -> tuple[int, int]:
    return max(least(var.index, facts), 0), min(greatest(var.index, facts) + 1, var.extent)
