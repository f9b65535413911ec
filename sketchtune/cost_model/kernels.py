"""Reading a scheduled GPU kernel as a `KernelWork`."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from sketchtune.analysis import launch, warp
from sketchtune.analysis.access import Access, own_accesses
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.footprint import footprint
from sketchtune.analysis.kernel_work import (
    FRAGMENT_RUN,
    KernelWork,
    StoreWork,
    Transfer,
    irregularities,
    unroll_limit,
)
from sketchtune.analysis.launch import bound_loops, bound_to
from sketchtune.builder.flatten_buffers import strides_of
from sketchtune.cost_model.stores import PlacedStore
from sketchtune.ir.annotations import INSTRUCTION
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Var
from sketchtune.ir.instructions import WARP
from sketchtune.ir.stmt import Block, For


class _BlockLoops(NamedTuple):
    """A store's loops within a block, from the innermost."""

    tile: list[For]  # the loops that become straight-line code
    rolled: list[For]
    threads: list[For]
    lanes: int


def kernel_of(stores: Sequence[PlacedStore]) -> KernelWork:
    """The work of the kernel that has these stores."""
    nest = stores[0].nest
    shape, keeps_rows = launch.launch(nest), any(launch.KEEP_ROWS in loop.attrs for loop in bound_loops((nest,), ""))
    works, kept = _sharing_rows(stores, list(map(_store, stores)), launch.MAX_ROW_BYTES * keeps_rows)
    memory = launch.shared_bytes(nest), launch.local_bytes(nest) + kept
    return KernelWork(shape.blocks, shape.threads, *memory, works, shape.virtual_threads)


def _sharing_rows(
    stores: Sequence[PlacedStore], works: list[StoreWork], room: int
) -> tuple[tuple[StoreWork, ...], int]:
    """Mark each read of what an earlier store has read, and return the bytes of the `room` that a thread keeps of it.

    What is kept is read from registers, and the rest from the caches again.
    """

    def row(access: Access, transfer: Transfer) -> tuple[Buffer, float, int] | None:
        is_input = transfer.scope == "global" and not access.write
        return (access.buffer, transfer.elements, transfer.block_bytes) if is_input else None

    rows = [list(map(row, store.accesses, work.transfers)) for store, work in zip(stores, works)]
    kept: dict[object, int] = {}
    for key, readers in Counter(key for own in rows for key in dict.fromkeys(own) if key).items():
        if readers > 1 and sum(kept.values()) + (size := int(key[1]) * key[0].itemsize) <= room:
            kept[key] = size
    seen, marked = set[object](), []
    for own, work in zip(rows, works):
        transfers = (
            one if key not in seen else Transfer("local", *one[1:4]) if key in kept else one._replace(is_repeat=True)
            for key, one in zip(own, work.transfers)
        )
        marked.append(work._replace(transfers=tuple(transfers)))
        seen.update(filter(None, own))
    return tuple(marked), sum(kept.values())


def _store(store: PlacedStore) -> StoreWork:
    loops, written = _loops(store), used_vars(store.accesses[0])
    attrs = {key: value for loop in store.loops for key, value in loop.attrs.items()}
    sharing = prod(loop.extent for loop in loops.threads if loop.var not in written)
    if INSTRUCTION in attrs:
        fetches = next((loop.extent for loop in store.loops if launch.PIPELINE_STAGES in loop.attrs), 0)
    elif sharing == 1 and store.accesses[0].buffer.scope.startswith("shared"):
        fetches = _product([loop for loop in store.loops[store.allocated_at[0] :] if not loop.thread])
    else:
        fetches = 0
    plain = own_accesses(store.stmt.definition) if isinstance(store.stmt, Block) else store.accesses
    return StoreWork(
        tuple(_transfer(store, access, loops) for access in store.accesses),
        tuple(store.operations),
        unrolled=_product(loops.tile),
        rolled=_product(loops.rolled),
        threads=_product(loops.threads),
        lanes=loops.lanes,
        sharing=sharing,
        guards=len(store.stmt.guard) if isinstance(store.stmt, Block) else 0,
        irregularities=sum(map(irregularities, {(a.buffer, a.indices): a for a in plain}.values())),
        auto_unroll=store.auto_unroll,
        fetches=fetches,
        stages=attrs.get(launch.PIPELINE_STAGES, 1),
        by_tma=launch.TMA_LOADS in attrs,
        slots=attrs.get(launch.STORE_SLOTS, 0),
        instruction=attrs.get(INSTRUCTION, ""),
    )


def _loops(store: PlacedStore) -> _BlockLoops:
    # A copy that binds threads again is run once by all of them, not by each.
    threads = list({loop.thread: loop for loop in reversed(store.loops) if bound_to(loop, "threadIdx")}.values())
    used = frozenset[Var]().union(*map(used_vars, store.accesses))
    virtual = [loop for loop in store.loops if bound_to(loop, "vthread") and loop.var in used]
    own = [loop for loop in store.loops if not loop.thread]
    lanes = max(launch.lanes_of(access.buffer.scope) for access in store.accesses)
    straight = _unrolled(own, unroll_limit(store.auto_unroll, lanes))
    return _BlockLoops([*own[:straight], *virtual], own[straight:], threads, lanes)


def _transfer(store: PlacedStore, access: Access, loops: _BlockLoops) -> Transfer:
    """An element moves once for the unrolled tile and the next loops that do not index it."""
    (tile, rolled, threads, lanes), buffer, moving = loops, access.buffer, used_vars(access)
    still = next((level for level, loop in enumerate(rolled) if loop.var in moving), len(rolled))
    elements = _product([loop for loop in tile if loop.var in moving]) * _product(rolled[still:]) / lanes
    held, moved = launch.storage(store.nest).get(buffer), (access.write, buffer.itemsize, elements)
    if held and not buffer.scope.startswith("shared"):
        return Transfer("local", *moved, is_indexed=lanes == 1 and _moves_within(rolled, held, moving))
    if lanes > 1:
        request = warp.of_fragment(warp.WIDEST_BYTES // buffer.itemsize if held else FRAGMENT_RUN, buffer.itemsize)
    else:
        vector = tile[0].var if tile and tile[0].kind == "vectorized" else None
        first = warp.first_warp(threads, launch.launch(store.nest), WARP)
        request = warp.request(
            access, held.strides if held else strides_of(buffer), first, vector, vector.extent if vector else 1
        )
    if held:
        return Transfer("shared", *moved, request)
    in_block = [loop.var for loop in (*tile, *threads, *rolled)]
    everywhere = in_block + [loop.var for loop in store.loops if bound_to(loop, "blockIdx")]
    touched = footprint(access, everywhere, launch.SECTOR_BYTES)
    return Transfer("global", *moved, request, touched[len(in_block)], touched[-1])


def _moves_within(loops: Sequence[For], held: launch.HeldTile, moving: frozenset[Var]) -> bool:
    """Whether one of the loops moves an access within the buffer's box, and not just the box with it."""
    return any(loop.var in moving and all(loop.var not in start.vars for start in held.box.starts) for loop in loops)


def _unrolled(loops: Sequence[For], steps: int) -> int:
    """How many of the innermost loops become straight-line code."""
    size = 1
    for count, loop in enumerate(loops):
        size *= loop.extent
        if loop.kind == "serial" and size > steps:
            return count
    return len(loops)


def _product(loops: Sequence[For]) -> int:
    return max(prod(loop.extent for loop in loops), 1)
