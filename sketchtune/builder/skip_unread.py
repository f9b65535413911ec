"""Skip the tiles of an intermediate that nothing reads, such as the scores behind a causal mask or past a length.

    for i, o in grid(64, 4):                        for i, o in grid(64, 4):
        for j in vectorized(16):                        if o * 16 <= i:
            S[i, o * 16 + j] = ...            ->            for j in vectorized(16): S[i, o * 16 + j] = ...
    ... S[i, k] if k <= i else 0 ...

A tile is computed whole or not at all, so it needs no masks. It may read elements that an earlier stage skipped, but
nothing reads what it computes from those. Only a size cuts a tile, as the end of a constant extent does.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import partial

from sketchtune.analysis import lengths
from sketchtune.analysis.access import Facts, condition_of, facts_of, guarded_loads
from sketchtune.builder.tree import (
    STRAIGHT_LINE,
    allocated_in,
    for_some,
    map_bodies,
    map_outermost,
    stores_in,
    with_body,
)
from sketchtune.builder.vectors import in_register, in_vectors
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, ZERO, Digit, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import Block, Body, For, If, Stmt, Store, loops_in, substatements
from sketchtune.ir.trips import loads_in_bounds
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

MAX_SWEEPS = 4  # over the statements; a recurrence settles in two, unless each step needs more than the last


def skip_unread(func: PrimFunc, target: Target, whole: Collection[Buffer] = ()) -> PrimFunc:
    """Guard the stores to intermediates, except to those that must stay `whole`."""
    needed = _needed(func.root.body)

    def visit(stmt: Stmt, tile: tuple[Var, ...] = (), innermost: For | None = None) -> Body | None:
        if isinstance(stmt, For):
            inner = (*tile, stmt.var) if stmt.kind in STRAIGHT_LINE else ()
            return map_bodies(stmt, lambda body: map_outermost(body, partial(visit, tile=inner, innermost=stmt)))
        if isinstance(stmt, Store) and stmt.buffer not in whole:
            facts = [
                _in_vectors(fact, stmt, innermost, target) if _is_a_tail(fact) else _for_some(tile, fact)
                for fact in needed.get(stmt, ())
            ]
            return branch(map(condition_of, facts), (stmt,))
        return None

    return with_body(func, map_outermost(func.root.body, visit)) if any(needed.values()) else func


def _in_vectors(fact: Index, store: Store, loop: For | None, target: Target) -> Index:
    """Round a tail up to whole vectors, if the loop goes along a row. A masked store would stall the loads after it."""
    if not loop or loop.kind == "unroll" or loops_in(loop.body) or not store.indices:
        return fact
    is_along = store.indices[-1].coefficient(loop.var) == 1
    return in_vectors(fact, loop.var, in_register(loop, target)) if is_along else fact


def _is_a_tail(fact: Index) -> bool:
    return MEMORY not in fact.vars and any(map(is_size, fact.vars))


def _needed(body: Body) -> dict[Stmt, Facts]:
    """For each store, find facts about its loop variables that hold wherever its result is read."""
    places = {buffer: [Var("place", extent) for extent in buffer.shape] for buffer in allocated_in(body)}
    if not places:
        return {}
    changing = {store.buffer for store in stores_in(body)}.union(places)
    outside: dict[Buffer, tuple[Var, ...]] = {}  # the loops around each allocation
    statements = list(_statements(body, (), (), outside))[::-1]
    used: dict[Buffer, Facts] = {}  # the facts that all reads of a buffer share, about its coordinates
    needed: dict[Stmt, Facts] = {}

    def facts(conditions: tuple[Expr, ...]) -> Facts:
        return facts_of(ops.all_of(conditions), is_given=lambda buffer: buffer not in changing)[0]

    for _ in range(MAX_SWEEPS):
        relied_on: dict[Buffer, Facts] = {}  # what the first store to each buffer in this sweep took `used` to be
        for stmt, around in statements:
            own = Load(stmt.buffer, stmt.indices) if isinstance(stmt, Store) else None
            needed[stmt] = ()
            if own and own.buffer in places and not _is_loaded(own):
                wanted = used.get(own.buffer, ())
                needed[stmt] = Rewrite(dict(zip(places[own.buffer], own.indices))).indices(wanted)
                relied_on.setdefault(own.buffer, wanted)
            exprs = (stmt.value, *stmt.indices) if isinstance(stmt, Store) else (stmt.condition,)
            reads = [(load, tests) for expr in exprs for load, tests in guarded_loads(expr) if isinstance(load, Load)]
            # The rest of a tile must not take an index from an element that was skipped: its check could fail.
            is_steered = any(not places.keys().isdisjoint(ops.loaded(*load.indices)) for load, _ in reads)
            for read, tests in reads:
                if read.buffer in places and read != own:
                    known = facts(around + tests) + (() if is_steered else needed[stmt])
                    found = _at_places(known, read.indices, places[read.buffer], outside[read.buffer])
                    used[read.buffer] = _shared(used.get(read.buffer, found), found)
        # In a loop, a read may see what a later store has left, and so ask more of it than this sweep has assumed.
        if all(set(wanted) <= set(used.get(buffer, ())) for buffer, wanted in relied_on.items()):
            return needed
    return {}


def _shared(first: Facts, second: Facts) -> Facts:
    """Find facts that hold wherever all the first do, and also wherever all the second do. None implies another."""

    def follows(fact: Index, facts: Iterable[Index]) -> bool:
        return any(lengths.implies(known, fact) for known in facts)

    kept: list[Index] = []
    for fact in first + second:
        if follows(fact, first) and follows(fact, second) and not follows(fact, kept):
            kept = [*(known for known in kept if not follows(known, [fact])), fact]
    return tuple(kept)


def _for_some(variables: Collection[Var], fact: Index) -> Index:
    """Like `for_some`, but rows that have lengths of their own get the longest of those."""
    return for_some(variables, lengths.over_rows("max", fact, variables) or ZERO)


def _is_loaded(element: Load) -> bool:
    return any(MEMORY in index.vars for index in element.indices)


def _statements(
    body: Body, around: tuple[Expr, ...], loops: tuple[Var, ...], outside: dict[Buffer, tuple[Var, ...]]
) -> Iterator[tuple[Store | If, tuple[Expr, ...]]]:
    """Yield the stores and the branches in program order, each with the conditions that hold where it runs."""
    for stmt in body:
        if isinstance(stmt, Store):
            yield stmt, around
        elif isinstance(stmt, If):
            yield stmt, around
            yield from _statements(stmt.body, (*around, stmt.condition), loops, outside)
            yield from _statements(stmt.orelse, (*around, ops.op("not", stmt.condition)), loops, outside)
        else:
            outside |= dict.fromkeys(stmt.definition.allocs if isinstance(stmt, Block) else (), loops)
            inside = (*loops, stmt.var) if isinstance(stmt, For) else loops
            yield from _statements(substatements(stmt), around, inside, outside)


def _at_places(facts: Facts, indices: tuple[Index, ...], places: list[Var], outside: Collection[Var]) -> Facts:
    """Restate facts in terms of `places`, the coordinates of the element at `indices`. Keep those that exclude some.

    They may also use sizes, and the loops `outside` the buffer's allocation, which stand still while it lives.
    """
    moving = [(index, place) for index, place in zip(indices, places) if index.terms and MEMORY not in index.vars]

    def restated(value: Index, is_fact: bool = True) -> Index:
        for index, place in moving:
            atom, step = index.terms[0]
            weight = value.coefficient(atom)
            if isinstance(atom, Digit) and (fused := atom.source.atom):  # a value may hold its digits already joined
                weight += value.coefficient(fused) * atom.divisor
            if weight % step and is_fact and _is_a_tail(value):  # as under a stride: a multiple says the same
                value, weight = value * abs(step), weight * abs(step)
            value += (place.index - index) * (weight // step)
        return value

    def coordinate(own: Index, extent: int) -> Index:
        """Restate where a length is loaded from. Several rows may share one, as the heads of a sequence do."""
        for index, place in moving if own.terms else ():
            if index // (rows := -(-place.extent // max(extent, 1))) == own:
                return place.index // rows
        return restated(own, is_fact=False)

    moved = Rewrite(on_load=lambda load: Load(load.buffer, tuple(map(coordinate, load.indices, load.buffer.shape))))
    found = []
    for fact in map(restated, moved.indices(facts)):
        # An operand that several rows share is needed as far as the longest of them reaches.
        steady = {*places, MEMORY, *filter(is_size, fact.vars), *(outside if _is_a_tail(fact) else ())}
        rows = sorted(fact.vars - steady, key=lambda var: var.name)
        fact = _for_some(rows, fact) if MEMORY in fact.vars or _is_a_tail(fact) else fact
        if fact.lo < 0 and fact.vars <= steady and loads_in_bounds(fact):
            found.append(fact)
    return tuple(found)
