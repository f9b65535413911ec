"""The `Nest` of a store in a scheduled program, for the candidates that no rule has described by their decisions."""

from collections.abc import Collection
from collections.abc import Set as AbstractSet
from dataclasses import replace
from math import prod

from sketchtune.analysis import guards
from sketchtune.analysis.access import Access
from sketchtune.analysis.nest import Loop, Nest, Operation, Work, operations_in, straight_loops
from sketchtune.cost_model.stores import PlacedStore
from sketchtune.ir.annotations import INSTRUCTION, PAIRWISE, PREFETCH_DISTANCE
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import ZERO, Atom, Digit, Var, ravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block
from sketchtune.ir.trips import trips_of, usual_trips
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.target import Target
from sketchtune.target.cpu import RATES


def nest_of(store: PlacedStore, parameters: Collection[Buffer], target: Target) -> Nest | None:
    """None for an init that only sets the registers of the tile that follows."""
    if len(store.loops) > 1 and INSTRUCTION in store.loops[1].attrs:
        store = _as_multiply_add(store)
    loops, written = store.loops, store.accesses[0]
    lanes = loops[0].extent if loops and loops[0].kind == "vectorized" else 1
    tile = next((n for n, loop in enumerate(loops) if loop.kind not in ("vectorized", "unroll")), len(loops))
    serial = next((n for n, loop in enumerate(loops) if loop.kind == "parallel"), len(loops))
    rows = [loop.extent for loop in loops[lanes > 1 : serial]]
    width = target.vector_bytes // written.buffer.itemsize
    tile = max(tile, (lanes > 1) + straight_loops(rows, lanes, width, store.auto_unroll))
    own = next((n for n, loop in enumerate(loops) if len(child_blocks(loop.body)) > 1), 0)
    if len(store.accesses) == 1 and 0 < own <= tile:
        return None

    work = Work(store.accesses, store.vars, _operations(store), parameters)
    homes = {access.buffer: level for access, level in zip(store.accesses, store.allocated_at)}
    parallel = {loop.var for loop in loops if loop.kind == "parallel"}
    moving = frozenset().union(*(index.vars for index in written.indices))
    run = next((n for n in range(tile, len(loops)) if loops[n].var in moving), len(loops))
    tested = [fact for fact in written.facts if not fact.vars.isdisjoint(store.vars[tile:run])]
    return Nest(
        work,
        [Loop(number, 1, loop.extent) for number, loop in enumerate(loops)],
        lanes,
        tile,
        homes=[homes[access.buffer] for access in work.operands],
        packed=[False] * len(work.operands),
        tasks=prod(var.extent for var in parallel),
        shared_rows=_shared_rows(written, parallel) if store.allocated_at[0] == len(loops) else 0,
        active=_active(store, tile, parallel),
        tests=len(tested),
        edges=1 - prod(1 - 1 / prod(var.extent for var in fact.vars & moving & {*store.vars[run:]}) for fact in tested),
        is_pairwise=bool(loops) and PAIRWISE in loops[0].attrs,
        prefetch=loops[tile].attrs.get(PREFETCH_DISTANCE, 0) if tile < len(loops) else 0,
    )


def _as_multiply_add(store: PlacedStore) -> PlacedStore:
    """A dot product instruction as what it costs: one multiply-add of vectors, whose lanes hold its terms together."""
    terms, lanes, *outer = store.loops
    first = Rewrite({terms.var: ZERO})

    def in_words(access: Access) -> Access:
        (*rows, last), (*starts, start) = access.buffer.shape, first.indices(access.indices)
        count = 4 // access.buffer.itemsize
        buffer = replace(access.buffer, shape=(*rows, -(-last // count)), dtype="int32")
        return access._replace(buffer=buffer, indices=(*starts, start // count))

    return replace(
        store,
        loops=(replace(lanes, kind="vectorized"), *outer),
        accesses=list(map(in_words, store.accesses)),
        allocated_at=[level - 1 for level in store.allocated_at],
        operations=["mul", "add"],
    )


def _operations(store: PlacedStore) -> list[Operation]:
    """Each with the loops that it depends on. Those of an intrinsic's block are taken to depend on all."""
    loops = frozenset(store.vars)
    if not isinstance(store.stmt, Block) or any(INSTRUCTION in loop.attrs for loop in store.loops):
        return [(name, loops) for name in store.operations]
    values = {var: value.vars for var, value in store.stmt.axis_values.items()}
    is_direct = not values or any(used & loops for used in values.values())
    return [
        (name, frozenset().union(*(values.get(var, ()) for var in used)) if is_direct else loops)
        for name, used in operations_in(store.stmt.definition.body)
    ]


def _active(store: PlacedStore, tile: int, parallel: AbstractSet[Var]) -> float:
    active = prod(usual_trips(loop) / loop.extent for loop in store.loops if trips_of(loop).is_loaded) or 1.0
    for fact in store.accesses[0].facts:
        # Only the last thread gains from the tail of the loop that they share.
        if not any(step < 0 and _is_leading(atom, parallel) for atom, step in fact.terms):
            active *= 1 - (1 - guards.share(fact)) * (1 - RATES.cut_share * bool(fact.vars & {*store.vars[:tile]}))
    return max(active, 1 / max(store.instances, 1))


def _shared_rows(written: Access, parallel: AbstractSet[Var]) -> float:
    shape = written.buffer.shape
    terms = ravel(written.indices, shape).terms
    rows = [abs(step) * (atom.hi + 1) for atom, step in terms if _is_leading(atom, parallel)]
    return prod(shape) / max(rows) if rows else 0


def _is_leading(atom: Atom, parallel: AbstractSet[Var]) -> bool:
    """Whether it is the digit of a parallel loop that threads get stretches of."""
    return not (atom.vars.isdisjoint(parallel) or (isinstance(atom, Digit) and atom.modulus))
