"""Primitives that give a block a copy of a buffer, laid out by the block's own axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, Facts, guard_context, own_accesses
from sketchtune.analysis.image import image
from sketchtune.analysis.region import least
from sketchtune.ir import ops
from sketchtune.ir.edits import redirect
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import Axis, Block, Definition, Stmt, Store, definitions, nest
from sketchtune.schedule.index_map import IndexMap
from sketchtune.schedule.primitives import caches, moving
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind

# Puts a copy, which is bound to these loops and runs where the facts hold, under loops of its own.
Placer = Callable[[Block, Sequence[Var], Facts], tuple[Stmt, Block]]


def reindex(at: Cursor, side: str, position: int) -> tuple[Block, Block]:
    """Y[i] += X[i + k] * W[k]  ->  X_reindex[i, k] = X[i + k];  Y[i] += X_reindex[i, k] * W[k]"""
    access = _sole_access(at, side, position)
    buffer, place = access.buffer, tuple(var.index for var in _axes_in(at, access.indices))
    cache = replace(buffer, name=f"{buffer.name}_reindex")
    name = cache.name + "_reindex" * (side == "read")  # as in TVM
    return _reindexed(at, access, name, cache, place, _in_a_box)


def reindex_cache(at: Cursor, side: str, position: int, scope: str, index_map: IndexMap) -> tuple[Block, Block]:
    """Y[i, j] = X[i, j] + 1  ->  X_local[j, i] = X[i, j];  Y[i, j] = X_local[j, i] + 1,  for `lambda i, j: [j, i]`."""
    access = _sole_access(at, side, position)
    cache = replace(access.buffer, name=f"{access.buffer.name}_{scope}", scope=scope)
    place = index_map([axis.var.index for axis in at.definition.axes])
    return _reindexed(at, access, cache.name, cache, place, _in_like_loops)


def _sole_access(at: Cursor, side: str, position: int) -> Access:
    """A read or a write of a buffer. Refuse a block that reaches more than one element of it at a point of its axes."""
    buffer, axes = caches.buffer_at(at, side, position), {axis.var for axis in at.definition.axes}
    found = [a for a in own_accesses(at.definition) if a.buffer is buffer and a.write == (side == "write")]
    used = {var for index in found[0].indices for var in index.vars if not is_size(var)}
    own = at.definition
    if own.regions or own.allocs or definitions(own.init + own.body):
        raise at.refusal(f"holds blocks, buffers, views or an intrinsic; use cache_{side}")
    if any(access.indices != found[0].indices for access in found) or not used <= axes | {MEMORY}:
        raise at.refusal(f"does not {side} one element of {buffer.name} at each point of its axes; use cache_{side}")
    if not guard_context(at.block).certain or any(MEMORY in binding.vars for binding in at.block.bindings):
        raise at.refusal(f"runs under a condition on data, or is bound to data; use cache_{side}")
    return found[0]


def _axes_in(at: Cursor, indices: Sequence[Index]) -> list[Var]:
    return [axis.var for axis in at.definition.axes if any(axis.var in index.vars for index in indices)]


def _reindexed(
    at: Cursor, access: Access, name: str, like: Buffer, place: tuple[Index, ...], placer: Placer
) -> tuple[Block, Block]:
    """Send an access to `place` in a new buffer, and copy between the two over the axes that either uses."""
    axes = _axes_in(at, (*access.indices, *place))
    cache = Buffer(like.name, moving.layout_shape(at, place, axes), like.dtype, like.scope)
    step = _copy_back if access.write else _copy_ahead
    root, copy = step(at, name, Load(access.buffer, access.indices), Load(cache, place), placer)
    return reallocate(refind(root, at.scope), add=(cache,)), copy


def _copy_ahead(at: Cursor, name: str, old: Load, new: Load, placer: Placer) -> tuple[Block, Block]:
    flow, sources = moving.flow_around(at), ops.loaded(old)
    found = [[a for a in flow.accesses(source) if a.block is at.block and not a.write] for source in sources]
    versions = {(read.buffer, flow.version(read)) for reads in found for read in reads}
    if len(versions) > len(sources) or any(version is None for _, version in versions):
        raise at.refusal(f"reads {old.buffer.name} while it is being written, so no copy of it can be made ahead")
    outer = max((caches.loops_with_producer(at, flow, reads) for reads in found), key=len)
    copy, loops, others = _copy(at, name, new, old, outer)
    facts = tuple(fact for fact in guard_context(at.block).facts if fact.vars.isdisjoint(others))
    stmt, copy = placer(copy, loops, facts + Rewrite(at.block.axis_values).indices(_bounds(at, old, others)))
    root = (anchor := caches.below(at, outer)).replace(stmt, anchor.path[-1])
    root = refind(root, at).replace(Rewrite(on_load=lambda load: new if load == old else load).stmt(at.block))
    caches.require_same_inputs(at, root, copy, versions)
    return root, copy


def _bounds(at: Cursor, load: Load, others: set[Var]) -> Facts:
    """The facts that keep a copy within its source, where the block's own conditions did that for its load."""
    own = [access for access in own_accesses(at.definition) if access.buffer in ops.loaded(load) and not access.write]
    is_guarded = any(not fact.vars.isdisjoint(others) for fact in guard_context(at.block).facts)
    if not is_guarded and all(access.certain and not access.facts and not access.only_at_zero for access in own):
        return ()
    if moving.has_checks(*load.indices) or any(MEMORY in index.vars for index in load.indices):
        raise at.refusal(f"reads {load.buffer.name} under a condition, at an index that needs a check; use cache_read")
    return moving.unproved_bounds(load.indices, load.buffer.shape, [axis.var for axis in at.definition.axes])


def _copy_back(at: Cursor, name: str, old: Load, new: Load, placer: Placer) -> tuple[Block, Block]:
    flow, buffer, definition = moving.flow_around(at), old.buffer, at.definition
    always = stage.is_reduction(definition) or stage.always_stores(definition.body, buffer)
    is_whole = stage.is_complete(definition) and always and stage.reduces_once(at.block, [x.var for x in at.loops])
    if flow.writers(buffer) != [at.block] or not is_whole:
        raise at.refusal(f"is not a complete stage that alone writes {buffer.name}; cache it before decomposing")
    if any(axis.reduce and axis.var in ops.variables(new) for axis in definition.axes):
        raise at.refusal("would write a place for each term of its reduction; map only its spatial axes")
    outer = caches.loops_with_consumers(flow, next(access for access in flow.accesses(buffer) if access.write))
    copy, loops, others = _copy(at, name, old, new, outer)
    facts = guard_context(at.block).facts
    # The copy runs where the block would in the first iteration of the loops that it lacks.
    firsts = [Rewrite(dict.fromkeys(each, ZERO)).indices(facts) for each in (others, stage.summed_loops(at.block))]
    if any(least(fact, facts) < 0 for first in firsts for fact in first):
        raise at.refusal(f"has a guard that skips the first step towards an element of {buffer.name}; use cache_write")
    stmt, copy = placer(copy, loops, firsts[0])
    root = caches.with_copy_back(at, outer, flow.reads(buffer), stmt)
    return refind(root, at).replace(redirect(lambda element: new if element == old else element).stmt(at.block)), copy


def _copy(at: Cursor, name: str, to: Load, source: Load, outer: Sequence[Var]) -> tuple[Block, list[Var], set[Var]]:
    """Make a copy that is bound as the block is. Returns it, and the loops below `outer` that it uses and does not."""
    twins = {var: Var(var.name, var.extent) for var in _axes_in(at, to.indices + source.indices)}
    store = Rewrite({var: twin.index for var, twin in twins.items()}).stmt(Store(to.buffer, to.indices, source))
    bindings = tuple(at.block.axis_values[var] for var in twins)
    inner = [loop.var for loop in at.loops[len(outer) :]]
    used = [var for var in inner if any(var in binding.vars for binding in bindings)]
    return Block(Definition(name, tuple(map(Axis, twins.values())), (store,)), bindings), used, {*inner} - {*used}


def _in_like_loops(copy: Block, loops: Sequence[Var], facts: Facts) -> tuple[Stmt, Block]:
    """Put a copy under loops like the block's."""
    twins = {var: Var(var.name, var.extent) for var in loops}
    rename = Rewrite({var: twin.index for var, twin in twins.items()})
    inside = [end for var, value in copy.axis_values.items() for end in (value, var.hi - value)]
    guard = moving.guard_of(rename.indices((*facts, *inside)))
    copy = Block(copy.definition, rename.indices(copy.bindings), guard)
    return nest(list(twins.values()), (copy,))[0], copy


def _in_a_box(copy: Block, loops: Sequence[Var], facts: Facts) -> tuple[Stmt, Block]:
    """Put a copy under a loop for each of its axes, if the block's loops reach a box of them."""
    if (box := image(copy.bindings, facts, {*loops})) is None:
        return _in_like_loops(copy, loops, facts)
    inside = box.conditions([axis.var.index for axis in copy.definition.axes])
    return moving.place(copy.definition, list(zip(box.starts, box.sizes)), inside)
