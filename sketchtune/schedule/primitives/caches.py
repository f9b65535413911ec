"""Primitives that put a copy between a buffer and the blocks that read or write it."""

from collections.abc import Sequence

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, guard_context, reads, writes
from sketchtune.analysis.dataflow import Dataflow, dataflow
from sketchtune.analysis.dependence import reduction_loops, shared_loops
from sketchtune.analysis.image import image, inverse
from sketchtune.analysis.region import touched
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.rewrite import Rewrite, through_views
from sketchtune.ir.stmt import Axis, Block, Definition, Stmt, Store
from sketchtune.schedule.primitives import conditions, moving
from sketchtune.schedule.primitives.cursor import Cursor, child_blocks, reallocate, refind


def buffer_at(at: Cursor, side: str, position: int) -> Buffer:
    if side not in ("read", "write"):
        raise at.refusal(f'has no {side!r} buffers; ask for "read" or "write"')
    buffers = (reads if side == "read" else writes)(at.definition)
    if not 0 <= position < len(buffers):
        names = ", ".join(f"{number}: {buffer.name}" for number, buffer in enumerate(buffers)) or "none"
        raise at.refusal(f"has no {side} buffer {position}; it has {names}")
    if 0 in buffers[position].shape:
        raise at.refusal(f"{side}s {buffers[position].name}, which is empty, so there is nothing to schedule")
    return buffers[position]


def cache_read(at: Cursor, position: int, scope: str, consumers: Sequence[Cursor]) -> tuple[Block, Block]:
    """C[i] = A[i] + 1  ->  A_local[i] = A[i];  C[i] = A_local[i] + 1

    The consumers read the copy. By default they are all blocks that see the same values as this one, at the same time.
    """
    flow, buffer = dataflow(at.scope.definition), buffer_at(at, "read", position)
    # An init runs in the first iteration only, so a copy made there would not serve the rest.
    if at.block in (in_init := child_blocks(flow.scope.init)):
        raise at.refusal("is in an init, where blocks stay as they are")
    versions: dict[Block | None, set[int | None]] = {}
    for read in flow.accesses(buffer):
        if not read.write:
            versions.setdefault(read.block, set()).add(flow.version(read))
    wanted = versions[at.block]
    able = [b for b, seen in versions.items() if b and seen == wanted and b not in in_init]
    readers = [block for block in able if not consumers or any(block is cursor.block for cursor in consumers)]
    if len(wanted) > 1 or None in wanted or len(readers) < max(len({cursor.block for cursor in consumers}), 1):
        raise at.refusal(f"and the other consumers do not all read the same, finished values of {buffer.name}")
    found = [access for access in flow.accesses(buffer) if access.block in readers and not access.write]
    if not consumers:  # One copy cannot stand both inside and outside a loop of the producer.
        loops = {read.block: loops_with_producer(at, flow, [read]) for read in found}
        found = [read for read in found if loops[read.block] == loops[at.block]]
        readers = [block for block in readers if loops[block] == loops[at.block]]
    outer = loops_with_producer(at, flow, found)
    box, cache = touched(found, set(outer)), _cache_of(buffer, scope)
    stmt, copy = moving.place(_copy(cache.name, cache, buffer), list(zip(box.starts, box.sizes)), ())
    anchor = below(refind(at.root, readers[0]), outer)
    root = anchor.replace(stmt, anchor.path[-1])
    for block in readers:
        redirect = _redirect(buffer, cache, loads_only=block in flow.writers(buffer))
        root = refind(root, block).replace(redirect.stmt(block))
    root = reallocate(refind(root, at.scope), add=(cache,))
    require_same_inputs(at, root, copy, {(buffer, version) for version in wanted})
    return root, copy


def loops_with_producer(at: Cursor, flow: Dataflow, found: Sequence[Access]) -> tuple[Var, ...]:
    """The loops that reads of one version of a buffer share with the last write before them, and with each other."""
    buffer = found[0].buffer
    earlier = [access for access in flow.accesses(buffer) if access.write][: flow.version(found[0])]
    if earlier and any(read.block is earlier[-1].block for read in found):
        raise at.refusal(f"reads what it has just written to {buffer.name}, so no copy of it can be made ahead")
    return shared_loops([*found, earlier[-1]]) if earlier else ()


def require_same_inputs(at: Cursor, root: Block, copy: Block, wanted: set[tuple[Buffer, int | None]]) -> None:
    """Refuse unless a copy in the new tree reads the versions that the block did."""
    seen = moving.input_versions(dataflow(refind(root, at.scope).definition), copy)
    for buffer, version in seen:
        if version is None or (buffer, version) not in wanted:
            raise at.refusal(f"reads {buffer.name} while it is being written, so no copy of it can be made ahead")


def cache_write(at: Cursor, position: int, scope: str, consumers: Sequence[Cursor]) -> tuple[Block, Block]:
    """C[i] = A[i] + 1  ->  C_local[i] = A[i] + 1;  C[i] = C_local[i]

    The consumers, by default none, read the cache too.
    """
    flow, buffer = moving.flow_around(at), buffer_at(at, "write", position)
    own = [access for access in flow.accesses(buffer) if access.block is at.block]
    tiled = stage.reduces_tiles(at.definition) and reduction_loops(own[0]) is not None
    whole = (tiled or stage.is_complete(at.definition)) and stage.reduces_once(at.block, [x.var for x in at.loops])
    if flow.writers(buffer) != [at.block] or not (whole or all(access.write for access in own)):
        raise at.refusal(
            f"is not the only writer of {buffer.name}, or updates it in place; cache it before decomposing"
        )
    others = flow.reads(buffer)
    outer = loops_with_consumers(flow, own[0])
    # Only what was written may be copied back, since the rest of the buffer keeps its values.
    first, cache = own[0], _cache_of(buffer, scope)
    definition, on_data = _copy(cache.name, buffer, cache), tuple[Expr, ...]()
    if whole and not tiled and stage.always_stores(at.definition.body, buffer):
        plain, on_data = _conditions_on_elements(at, definition)
        guard = guard_context(plain)
        first = first._replace(facts=guard.facts, certain=guard.certain)
    made = image(first.indices, first.facts, set(first.loops) - set(outer))
    alike = all(a.indices == first.indices and a.loops == first.loops and {*first.facts} <= {*a.facts} for a in own)
    if made is None or not (alike or (whole and tiled)) or not (first.certain and (whole or not first.only_at_zero)):
        raise at.refusal(f"does not write a box of {buffer.name}, so what it wrote cannot be copied back")
    facts = made.conditions([axis.var.index for axis in definition.axes])
    stmt, copy = moving.place(definition, list(zip(made.starts, made.sizes)), facts, conditions=on_data)
    if any(flow.writers(source) for source in ops.loaded(*on_data)):
        raise at.refusal("runs under a condition on data that the program computes, which its copy might see changed")
    root = with_copy_back(at, outer, others, stmt)
    for cursor in (at, *consumers):
        found = [read for read in others if read.block is cursor.block]
        if cursor is not at and not (found and buffer in flow.scope.allocs and all(map(flow.is_final, found))):
            raise cursor.refusal(f"does not read the finished {buffer.name}, or that is an output; leave it out")
        root = refind(root, cursor).replace(_redirect(buffer, cache).stmt(cursor.block))
    return reallocate(refind(root, at.scope), add=(cache,)), copy


def loops_with_consumers(flow: Dataflow, write: Access) -> tuple[Var, ...]:
    """The most loops that a write shares with any read of its buffer by another block."""
    return max((shared_loops([write, read]) for read in flow.reads(write.buffer)), key=len, default=())


def with_copy_back(at: Cursor, outer: Sequence[Var], others: Sequence[Access], copy: Stmt) -> Block:
    """Put a copy after the nest that holds a block below the `outer` loops, and so before the `others`' reads."""
    anchor = below(at, outer)
    for read in others:
        if read.block is None or anchor.path[-1] in refind(at.root, read.block).path:
            raise at.refusal(f"writes {read.buffer.name}, which is read outside a block or beside it under an if")
    return anchor.replace(anchor.path[-1], copy)


def cache_inplace(at: Cursor, position: int, scope: str) -> tuple[Block, list[Block]]:
    """A[i] += 1  ->  A_local[i] = A[i];  A_local[i] += 1;  A[i] = A_local[i]

    The copies are of the box that one instance of the block touches, and stand right before and after it.
    """
    flow, buffer, block = moving.flow_around(at), buffer_at(at, "read", position), at.block
    if buffer not in writes(at.definition):
        raise at.refusal(f"does not write {buffer.name}; use cache_read")
    if stage.steers_itself(block):
        raise at.refusal("has a guard or a binding that reads what it writes; leave that buffer without a cache")
    own = [access for access in flow.accesses(buffer) if access.block is block]
    box, cache = touched(own, {loop.var for loop in at.loops}), _cache_of(buffer, scope)
    spans = list(zip(box.starts, box.sizes))
    nests, copies = zip(
        *(moving.place(_copy(cache.name, *ends), spans, ()) for ends in [(cache, buffer), (buffer, cache)])
    )
    copy_in, copy_out = conditions.guarded(block.guard, nests)
    root = at.replace(copy_in, _redirect(buffer, cache).stmt(block), copy_out)
    return reallocate(refind(root, at.scope), add=(cache,)), list(copies)


def _conditions_on_elements(at: Cursor, copy: Definition) -> tuple[Block, tuple[Expr, ...]]:
    """A stage without its conditions on data, and those over the axes of the copy of its output."""
    plain, on_data = conditions.on_data(at)
    if not on_data:
        return plain, ()
    spatial = [axis.var for axis in at.definition.axes if not axis.reduce]
    values = inverse(stage.element(at.definition) or (), spatial, [axis.var.index for axis in copy.axes])
    if values is None or not all(ops.variables(each) <= {MEMORY, *spatial} for each in on_data):
        raise at.refusal("has a condition on data that does not just choose elements; decompose its reduction first")
    return plain, Rewrite(values).guard(on_data)


def _redirect(buffer: Buffer, cache: Buffer, loads_only: bool = False) -> Rewrite:
    """Make a rewrite that redirects a buffer's accesses to its cache, including those through an outer block's view."""

    def load(old: Load) -> Load:
        base, indices = through_views(old.buffer, old.indices)
        return Load(cache, indices) if base is buffer else old

    def store(old: Store) -> Store:
        base, indices = through_views(old.buffer, old.indices)
        return Store(cache, indices, old.value) if base is buffer else old

    return Rewrite(on_load=load) if loads_only else Rewrite(buffers={buffer: cache}, on_load=load, on_store=store)


def _cache_of(buffer: Buffer, scope: str) -> Buffer:
    return Buffer(f"{buffer.name}_{scope}", buffer.shape, buffer.dtype, scope)


def _copy(name: str, to: Buffer, source: Buffer) -> Definition:
    axes = tuple(Axis(Var(f"v{dim}", extent)) for dim, extent in enumerate(to.shape))
    indices = tuple(axis.var.index for axis in axes)
    store = Store(to, indices, Load(source, indices))
    return Definition(name, axes, (store,))


def below(at: Cursor, outer: Sequence[Var]) -> Cursor:
    """The ancestor of `at` that is a direct child of the last `outer` loop or, if there is none, of the scope."""
    above = at.at(at.loops[len(outer) - 1]) if outer else at.scope
    return Cursor(at.path[: len(above.path) + 1])
