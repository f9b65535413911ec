"""Inferring blocks for plain loops, so that a program is scheduled alike whether it has formulas or loops."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, accesses, own_accesses, reads, writes
from sketchtune.analysis.dependence import carried
from sketchtune.analysis.image import image, injective_in, inverse
from sketchtune.analysis.privatisation import privatised, used_by, written_by
from sketchtune.ir import ops
from sketchtune.ir.edits import guarded
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.spelling import Namer
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Stmt, Store, definitions, loops_in, nest, walk
from sketchtune.ir.trips import is_unbounded, trips_of
from sketchtune.schedule.primitives import plain_loops
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.primitives.distribution import distributed
from sketchtune.schedule.primitives.plain_loops import perfect_nest

# A temporary may be expanded to this many elements, or to the size of the largest buffer if that is more.
MAX_EXPANDED = 1 << 24


def infer_blocks(root: Block) -> Block:
    """for i, j:                                for i, j, k:
        C[i, j] = 0                       ->        with block("C"):
        for k: C[i, j] += A[i, k] * B[k, j]             with init(): C[i, j] = 0
                                                        C[i, j] += A[i, k] * B[k, j]
    """  # fmt: skip
    own, plain = root.definition, set[Stmt]()
    stmts, temporaries = list[Stmt](), list(own.allocs)
    for stmt in own.body:
        if is_open_to_inference(stmt):
            body, lifted = plain_loops.opened((stmt,))
            stmts, temporaries, plain = [*stmts, *body], temporaries + lifted, plain | {*body}
        else:
            stmts.append(stmt)
    fixed = frozenset().union(*(used_by(stmt) for stmt in stmts if stmt not in plain))
    fixed |= {view.base for view in own.views}
    body, kept = privatised(tuple(stmts), [buffer for buffer in temporaries if buffer not in fixed])
    allocs = [*(buffer for buffer in temporaries if buffer in fixed), *kept]
    room = max([MAX_EXPANDED, *(prod(access.buffer.shape) for access in accesses(body))])
    names = Namer(each.name for each in (own, *definitions(tuple(stmt for stmt in stmts if stmt not in plain))))
    nests: list[Stmt] = []
    for old, stmt in zip(stmts, body):
        pieces, shared = _pieces(stmt, room) if old in plain else ((stmt,), [])
        nests += [_in_blocks(piece, names) for piece in pieces] if old in plain else pieces
        allocs += shared
    nests = _with_inits(nests)
    allocs += _rename_overwritten(nests)
    return Block(replace(own, body=tuple(nests), allocs=tuple(allocs)))


def is_open_to_inference(stmt: Stmt) -> bool:
    """Whether a nest is more than one innermost block, and is not scheduled by hand with marks on its loops."""
    _, inside = perfect_nest(stmt)
    if plain_loops.obstacle(stmt) or (len(inside) == 1 and _is_leaf(inside[0])):
        return False
    in_leaves = {store for leaf in walk((stmt,)) if _is_leaf(leaf) for store in walk((leaf,))}
    has_plain_stores = any(isinstance(each, Store) and each not in in_leaves for each in walk((stmt,)))
    return has_plain_stores or all(each.kind == "serial" for each in walk((stmt,)) if isinstance(each, For))


def _is_leaf(stmt: Stmt) -> bool:
    return isinstance(stmt, Block) and bool(stmt.definition.axes) and not plain_loops.has_loops(stmt)


def _pieces(stmt: Stmt, room: int) -> tuple[Body, list[Buffer]]:
    """Distribute a nest if that gives the rules something: only stages, or a reduction or a scatter of its own."""
    pieces, shared = distributed((stmt,), room)
    if all(_element(*perfect_nest(piece)) is not None for piece in pieces) or any(map(_accumulates, pieces)):
        return pieces, shared
    return (stmt,), []


def _accumulates(piece: Stmt) -> bool:
    loops, body = perfect_nest(piece)
    if (element := _element(loops, body)) is not None:
        return len(_spatial(loops, element)) < len(loops)
    is_scatter = any(a.write and MEMORY in index.vars for a in accesses(body) for index in a.indices)
    return is_scatter and len(body) == 1 and not plain_loops.has_loops(body[0]) and not _is_ragged(accesses(body))


def _element(loops: Sequence[Var], body: Body) -> tuple[Index, ...] | None:
    """The indices of the one element of its outputs that an iteration touches, if the loops choose it one to one."""
    found, outputs = accesses(body), plain_loops.outputs_of(body)
    elements = {access.indices for access in found if access.buffer in outputs}
    if any(map(plain_loops.has_loops, body)) or len(elements) != 1 or _is_ragged(found) or _ends_early(loops, body):
        return None
    (element,) = elements
    spatial = _spatial(loops, element)
    is_own = all(MEMORY not in index.vars for index in element) and injective_in(element, (), spatial) == {*spatial}
    return element if is_own and (len(spatial) == len(loops) or not stage.multiplies_floats(body)) else None


def _ends_early(loops: Sequence[Var], body: Body) -> bool:
    """Whether a loop runs until a condition fails, or has no real bound."""
    found = loops_in(nest(loops, body))
    return any(is_unbounded(loop) or trips_of(loop).condition != ops.TRUE for loop in found)


def _is_ragged(found: Sequence[Access]) -> bool:
    """Whether a loop steps on from a loaded position, as through a sparse row. Its extent is then only a bound."""
    indices = (index for access in found if not access.certain for index in access.indices)
    return any(MEMORY in index.vars and any(isinstance(atom, Var) for atom, _ in index.terms) for index in indices)


def _spatial(loops: Sequence[Var], element: Sequence[Index]) -> list[Var]:
    """The loops that choose the element, in the order of its dimensions."""
    ordered = (sorted(loops, key=lambda var: -abs(index.coefficient(var))) for index in element)
    return list(dict.fromkeys(var for index, own in zip(element, ordered) for var in own if var in index.vars))


def _in_blocks(piece: Stmt, names: Namer) -> Stmt:
    """A stage gets the loops that `te.compute` would give it. Any other nest keeps its own."""
    loops, body = perfect_nest(piece)
    if (element := _element(loops, body)) is None:
        return plain_loops.in_blocks((piece,), names)[0]
    spatial = _spatial(loops, element)
    reduced = [var for var in loops if var not in spatial]
    order = [*spatial, *reduced] or [Var("unit", 1)]
    return nest(order, (plain_loops.as_block(names.fresh(plain_loops.name_of(body)), body, order, reduced),))[0]


def _lone_block(stmt: Stmt) -> Block | None:
    """The block of a nest in which each serial loop is one of its axes."""
    loops, body = perfect_nest(stmt)
    block, *others = body or [None]
    if others or not isinstance(block, Block) or block.guard or plain_loops.obstacle(stmt) or not _is_leaf(block):
        return None
    is_plain = all(each.kind == "serial" for each in walk((stmt,)) if isinstance(each, For))
    is_whole = all(binding.hi == var.hi for var, binding in block.axis_values.items())
    return block if is_plain and is_whole and [binding.atom for binding in block.bindings] == loops else None


def _with_inits(nests: Sequence[Stmt]) -> list[Stmt]:
    """Make the stages that fill a reduction's outputs its init."""
    result: list[Stmt] = []
    for stmt in nests:
        block = _lone_block(stmt)
        if block and _lacks_init(block.definition):
            starts = [_start(result, block.definition, buffer) for buffer in writes(block.definition)]
            found = list(filter(None, starts))
            if len(found) == len(starts) and len({guard for _, _, guard in found}) == 1:
                result = [each for each in result if all(each is not source for source, _, _ in found)]
                stmt = _redefined(stmt, _started(block, tuple(store for _, store, _ in found), found[0][2]))
        result.append(stmt)
    return result


def _lacks_init(definition: Definition) -> bool:
    return stage.is_reduction(definition) and not definition.init and stage.element(definition) is not None


def _start(before: Sequence[Stmt], reduction: Definition, buffer: Buffer) -> tuple[Stmt, Store, frozenset[Expr]] | None:
    """Find the nest that last filled just the reduction's elements. Return it, and its store and guard on its axes."""
    overwritten = set(writes(reduction))
    for source in reversed(before):
        if buffer in used_by(source):
            break
        overwritten |= written_by(source)
    else:
        return None
    block, element = _lone_block(source), stage.element(reduction)
    if not block or element is None or not stage.is_complete(fill := block.definition) or fill.init or fill.allocs:
        return None
    conditions, body = guarded(fill.body)
    if len(body) != 1 or not isinstance(store := body[0], Store) or store.buffer is not buffer:
        return None
    axes = [axis.var for axis in fill.axes]
    values = inverse(store.indices, axes, element)
    if values is None or overwritten.intersection(reads(fill)) or not (box := _box(fill)) or box != _box(reduction):
        return None
    guard = frozenset(map(Rewrite(values).expr, conditions))
    if any(MEMORY in ops.variables(each) for each in guard) or not guard <= set(guarded(reduction.body)[0]):
        return None
    return source, Store(buffer, element, Rewrite(values).expr(store.value)), guard


def _box(definition: Definition) -> tuple[tuple[Index, ...], tuple[int, ...]] | None:
    """The start and the sides of the box that a block's axes make it write, whatever the conditions in it."""
    write = next(access for access in own_accesses(definition) if access.write)
    reached = image(write.indices, (), {axis.var for axis in definition.axes})
    return (reached.starts, reached.sizes) if reached and not reached.facts else None


def _started(block: Block, init: Body, guard: frozenset[Expr]) -> Block:
    """Give a reduction its init. The conditions that hold for both become the block's guard."""
    conditions, body = guarded(block.definition.body)
    if rest := [each for each in conditions if each not in guard]:
        body = (If(ops.all_of(rest), body),)
    outside = Rewrite(block.axis_values).guard(tuple(each for each in conditions if each in guard))
    return Block(replace(block.definition, init=init, body=body), block.bindings, outside)


def _redefined(stmt: Stmt, block: Block) -> Stmt:
    return nest(perfect_nest(stmt)[0], (block,))[0]


def _rename_overwritten(nests: list[Stmt]) -> list[Buffer]:
    """Where a stage overwrites another's result, give that one a buffer of its own. Returns the new buffers."""
    made, last_filled = list[Buffer](), dict[Buffer, int]()
    for position, stmt in enumerate(nests):
        earlier = {buffer: last_filled.pop(buffer, None) for buffer in written_by(stmt)}
        if not (block := _lone_block(stmt)) or len(earlier) != 1:
            continue
        ((buffer, start),) = earlier.items()
        own, old = block.definition, Buffer(buffer.name, buffer.shape, buffer.dtype)
        store = stage.sole_store(own)
        if store is None or (box := _box(own)) is None or box[1] != buffer.shape:
            continue
        if start is not None:
            if _lacks_init(own):
                own = replace(own, init=(Store(buffer, store.indices, Load(old, store.indices)),))
            elif not stage.is_reduction(own) and not own.init and not any(map(carried, loops_in((stmt,)))):
                own = Rewrite(on_load=lambda at: Load(old, at.indices) if at.buffer is buffer else at).definition(own)  # noqa: B023
            if stage.is_complete(own):
                nests[start:position] = Rewrite(buffers={buffer: old}).body(tuple(nests[start:position]))
                nests[position] = _redefined(stmt, replace(block, definition=own))
                made.append(old)
        if stage.is_complete(child_blocks((nests[position],))[0].definition):
            last_filled[buffer] = position
    return made
