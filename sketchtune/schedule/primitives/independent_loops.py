"""Hoisting the loops that carry no dependence out of a recurrence, so that they can get threads and vectors."""

from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace

from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import carried
from sketchtune.analysis.privatisation import in_scopes, is_fresh, used_by, written_by
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.spelling import Namer
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Stmt, definitions, nest, step_count, walk, with_bodies
from sketchtune.ir.trips import is_unbounded, trips_of
from sketchtune.schedule.primitives import plain_loops
from sketchtune.schedule.primitives.cursor import Cursor

FEW_STEPS = 64  # such as the start of an accumulator, or of a short state


def hoist_independent_loops(at: Cursor) -> tuple[Block, list[Block]]:
    """for d: H[d] = 0                      for d:
    for t:                                      with block("Y"):
        for d: H[d] = H[d] * X[t, d]    ->          H[d] = 0
        for d: Y[t, d] = H[d] + 1                   for t: H[d] = H[d] * X[t, d];  Y[t, d] = H[d] + 1

    The nest around the block becomes its independent loops around one block, a *row*. The nests just before it that
    initialise its buffers join it. If no loop is independent throughout, the nests inside it become rows instead.
    """  # fmt: skip
    own, top = at.root.definition, at.path[1] if len(at.path) > 1 else None
    if top is None or (obstacle := plain_loops.obstacle(top)):
        raise at.refusal(f"is in a nest that {obstacle}" if top else "is the root; choose a block inside it")
    last = own.body.index(top)
    first = last
    while first and _initialises(own.body[first - 1], top):
        first -= 1
    if first < last:
        joined, alone = (len(_axes(own, start, last + 1)) for start in (first, last))
        # With no axes to share, only a few stores join: a longer nest does better with threads of its own.
        first = first if joined >= alone and (joined or step_count(own.body[first:last]) <= FEW_STEPS) else last
    before, after = own.body[:first], own.body[last + 1 :]
    body, allocs = _privatised(own, first, last + 1)
    rows, names = list[Block](), Namer(each.name for each in (own, *definitions(before + after)))

    def row(loops: Sequence[Var], inside: Body) -> Body:
        rows.append(plain_loops.as_block(names.fresh(plain_loops.name_of(inside)), inside, loops))
        return nest(loops, (rows[-1],))

    def with_rows(stmts: Body) -> Body:
        found = ((stmt, _independent_loops((stmt,)) if isinstance(stmt, For) else ([], ())) for stmt in stmts)
        return tuple(row(*parts)[0] if parts[0] else with_bodies(stmt, with_rows) for stmt, parts in found)

    loops, inside = _independent_loops(body)
    new = () if loops else with_rows(body)
    new = new if rows else row(loops, inside)
    return Block(replace(own, body=before + new + after, allocs=allocs)), rows


def _initialises(stmt: Stmt, recurrence: Stmt) -> bool:
    is_serial = all(each.kind == "serial" for each in walk((stmt,)) if isinstance(each, For))
    is_fill = written_by(stmt) <= written_by(recurrence) and not any(
        a.buffer in written_by(stmt) and not a.write for a in accesses((stmt,))
    )
    return is_serial and is_fill and not plain_loops.obstacle(stmt)


def _privatised(root: Definition, start: int, end: int) -> tuple[Body, tuple[Buffer, ...]]:
    """Open these statements of the root, with a scope for what only they use. Also return what the root keeps."""
    others = root.body[:start] + root.body[end:]
    elsewhere = frozenset().union(*map(used_by, others), [view.base for view in root.views])
    body, temporaries = plain_loops.opened(root.body[start:end])
    own = [buffer for buffer in root.allocs if buffer not in elsewhere and is_fresh(body, buffer)]
    return in_scopes(body, [*own, *temporaries]), tuple(buffer for buffer in root.allocs if buffer not in own)


def _axes(root: Definition, start: int, end: int) -> list[Var]:
    return _independent_loops(_privatised(root, start, end)[0])[0]


def _independent_loops(body: Body) -> tuple[list[Var], Body]:
    """Return loops and their body, which together do what a privatised `body` does."""
    loops: list[Var] = []
    while found := next(filter(None, (_merged(body, chosen) for chosen in _candidates(body))), None):
        loops, body = [*loops, found[0]], found[1]
    return loops, body


def _candidates(body: Body) -> Iterator[set[For]]:
    """Sets of loops that may be one axis: a loop, and all that index the same dimensions of the written buffers."""
    loops = {stmt.var: stmt for stmt in walk(body) if isinstance(stmt, For)}
    found = accesses(plain_loops.opened(body)[0])
    written = {access.buffer for access in found if access.write}
    places = [
        ((a.buffer, dim), index.vars) for a in found if a.buffer in written for dim, index in enumerate(a.indices)
    ]
    tried: set[Var] = set()
    for var in (var for var in loops if var not in tried and not is_unbounded(loops[var])):
        chosen, count = {var}, 0
        while count < len(chosen):
            count, dims = len(chosen), {dim for dim, used in places if used & chosen}
            paths = [access.loops for access in found if chosen.isdisjoint(access.loops)]
            others = (other for dim, used in places if dim in dims for other in loops if other in used)
            apart = (other for other in others if other.extent == var.extent and _is_apart(loops[other], chosen, loops))
            chosen.update([other for other in apart if any(other in path for path in paths)][:1])
        tried |= chosen
        yield {loops[each] for each in chosen}


def _is_apart(loop: For, chosen: AbstractSet[Var], loops: dict[Var, For]) -> bool:
    """Whether a loop is neither inside nor around any of those chosen."""
    return not any(loop in walk((loops[var],)) or loops[var] in walk((loop,)) for var in chosen)


def _merged(body: Body, chosen: AbstractSet[For]) -> tuple[Var, Body] | None:
    """Make one loop around all of `body` in place of the chosen ones, if its iterations are independent."""
    example = next(stmt for stmt in walk(body) if stmt in chosen)
    assert isinstance(example, For)
    var, lifted = Var(example.var.name, example.extent), list[Buffer]()

    def merge(stmts: Body, is_outermost: bool) -> Body | None:
        result: list[Stmt] = []
        for stmt in stmts:
            parts: list[Body | None]
            if isinstance(stmt, For) and stmt in chosen:
                # Hoisted, a loop would run to its bound wherever its count depends on the loops around it.
                if not is_outermost and _has_count(stmt):
                    return None
                result += Rewrite({stmt.var: var.index}).body(stmt.body)
            elif chosen.isdisjoint(walk((stmt,))):
                if plain_loops.has_loops(stmt):  # each iteration would repeat it
                    return None
                result.append(stmt)
            elif isinstance(stmt, Block):
                if stmt.name == plain_loops.ZEROED or (inner := merge(stmt.definition.body, is_outermost)) is None:
                    return None
                lifted.extend(stmt.definition.allocs)
                result += inner
            else:
                assert isinstance(stmt, For | If)
                stays = is_outermost and isinstance(stmt, If)
                parts = [merge(part, stays) for part in (stmt.body, getattr(stmt, "orelse", ()))]
                if parts[0] is None or parts[1] is None:
                    return None
                result.append(For(stmt.var, parts[0]) if isinstance(stmt, For) else If(stmt.condition, *parts))  # type: ignore[arg-type]
        return tuple(result)

    if (merged := merge(body, True)) is None:
        return None
    # A temporary that the chosen loops only read is computed again in each iteration.
    recomputed = set(lifted).difference(*map(written_by, chosen))
    flat, inner = plain_loops.opened(merged)
    if not recomputed.issuperset(carried(For(var, merged))) or not all(is_fresh(flat, buffer) for buffer in lifted):
        return None
    return var, in_scopes(flat, [*lifted, *inner])


def _has_count(loop: For) -> bool:
    _, starts, stops, condition, _ = trips_of(loop)
    return condition != ops.TRUE or any(bound.terms for bound in (*starts, *stops))
