"""Scatters on a CPU. A sketch joins a way to share the updates between threads with a way for each to make its own.

    batches     threads take outer loops that carry no dependence, as for a histogram of each image
    bins        each thread takes a part of the updates into bins of its own, and those are merged
    owners      each thread reads all the labels, and makes the updates to its own part of the output
    columns     each thread makes all the updates, to its own stretch of each row
    one         one thread does all

A thread updates rows in vectors. Into few bins, it counts labels in pairs, or updates several copies in turn.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from sketchtune.analysis.access import Access, accesses
from sketchtune.analysis.dependence import carried
from sketchtune.analysis.scatters import Update, count_in, scalar_update, scattered
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import PAIRWISE, UNROLL_PRAGMA
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.stmt import For, walk
from sketchtune.schedule.primitives import formulas
from sketchtune.schedule.primitives.cursor import Cursor, child_blocks
from sketchtune.schedule.primitives.histograms import MAX_BINS
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import patterns, tiling
from sketchtune.space.branching import attempt, branch, pass_over
from sketchtune.space.cpu.classic import MAX_VECTOR
from sketchtune.space.cpu.loops import MAX_SERIAL_INSTANCES, MIN_PARALLEL_INSTANCES, TILE_ROWS
from sketchtune.space.scatters import Scatter, in_order, scatter_of
from sketchtune.target import Target
from sketchtune.target.cpu import RATES

# A run of equal labels waits for each of its own stores, unless the updates go to several copies of the bins in turn.
# Measured: two cost even data nothing; four cost them up to a tenth, and make skewed data twice as fast again.
COPIES, USUAL_COPIES = [1, 2, 4], 2
STEPS = 4  # that are unrolled for each copy; the loop's own instructions take a quarter of the time otherwise
UPDATES_PER_BIN = 4  # with fewer, clearing and merging private bins takes longer than the updates that they share out
MIN_STRETCH_LINES = 2  # of a row for each thread, since neighbours share a line unless the rows are aligned
LABELS_AHEAD = 256  # that are worked out in vectors at a time; they then stay in L1 beside the bins


class _Share(NamedTuple):
    """What a thread is left with."""

    carrier: LoopRV | None  # its innermost loop over updates, if copies of the bins could serve that
    parts: int = 1  # of the updates to one batch's bins


def share_scatter(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Schedule a nest that stores at loaded indices, in each of the ways that may be fastest; the likeliest first."""
    results, scatter = list[Schedule](), scatter_of(sch.cursor(block))
    if scatter is None:
        return pass_over(sch, "it stores at no loaded index, or its nest is already scheduled")
    ways = _Ways(scatter, block, target)
    for share, update in product(ways.to_share(), ways.to_update(sch.cursor(block))):
        with branch(sch, results) as shared:
            shared.annotate(block, patterns.TILED, "RS")
            update(shared, share)
    return results or [sch]


_ToShare = Callable[[Schedule], _Share]


class _Ways:
    def __init__(self, scatter: Scatter, block: BlockRV, target: Target) -> None:
        self._scatter, self._block, self._target = scatter, block, target
        self._rows = {var for access in scatter.updates if (var := _row(access))}
        outer = scatter.updates[0].loops
        outer = outer[: outer.index(scatter.carriers[0])] if scatter.carriers else outer
        self._batch = [v for v in scatter.independent if (v in outer or v.extent == 1) and v not in self._rows]
        self._inner = sorted(
            (var for var in scatter.independent if var not in self._batch), key=self._rows.__contains__
        )
        self._itemsize = max(access.buffer.itemsize for access in scatter.updates)
        self._bins = scatter.bins * formulas.size(self._inner)  # of one batch
        self._updates = scatter.steps // formulas.size(self._batch)
        long = {stmt.var for stmt in walk((scatter.top,)) if isinstance(stmt, For) and stmt.extent > 1}
        self._is_scalar = long <= {*self._batch, *scatter.carriers}
        self._steps = STEPS if self._is_scalar else 1

    def to_share(self) -> Iterator[_ToShare]:
        scatter, cores = self._scatter, self._target.cores
        is_sure = False  # that threads will gain
        if cores > 1 and scatter.steps >= MIN_PARALLEL_INSTANCES:
            if formulas.size(self._batch) >= cores:
                is_sure = True
                yield self._by_batches
            elif scatter.carriers and self._has_updates_for(self._bins * cores):
                is_sure = self._bins * self._itemsize <= self._target.l2_bytes
                yield self._by_bins
            # An owner guesses wrong about every other label, which only a long update makes up for.
            if (
                not is_sure
                and scatter.labels >= cores
                and self._bins // scatter.labels * self._itemsize >= RATES.line_bytes
            ):
                yield self._by_owners
            if (
                not is_sure
                and formulas.size(self._inner) * self._itemsize >= MIN_STRETCH_LINES * RATES.line_bytes * cores
            ):
                yield self._by_columns
        if not is_sure or scatter.steps <= MAX_SERIAL_INSTANCES:
            yield self._by_one

    def to_update(self, at: Cursor) -> Iterator[Callable[[Schedule, _ToShare], None]]:
        is_scalar = self._is_scalar and bool(self._scatter.carriers)
        count = count_in(at.loops[-1]) if is_scalar else None
        if is_scalar and (update := scalar_update(at.definition)) and _gains_from_vectors(update):
            yield self._with_labels_ahead
        elif count and count.bins <= MAX_BINS and self._has_updates_for(count.bins**2):
            yield self._in_pairs
        yield self._plainly

    def _has_updates_for(self, bins: int) -> bool:
        return self._scatter.commutes and self._updates >= UPDATES_PER_BIN * bins

    # Sharing the updates out

    def _by_batches(self, sch: Schedule) -> _Share:
        batch, carriers, _ = self._arrange(sch)
        sch.parallel(tiling.fuse(sch, batch))
        return _Share(tiling.fuse(sch, carriers) if carriers else None)

    def _by_bins(self, sch: Schedule) -> _Share:
        (batch, carriers, _), cores = self._arrange(sch), self._target.cores
        whole = self._steps * COPIES[-1]  # so that only the last part has updates left over
        length = whole * -(-formulas.size(self._scatter.carriers) // (whole * cores))
        part, carrier = sch.split(tiling.fuse(sch, carriers), [None, length])
        sch.reorder(part, *batch)
        _privatize(sch, part)
        sch.parallel(part)
        return _Share(carrier, cores)

    def _by_owners(self, sch: Schedule) -> _Share:
        batch, carriers, inner = self._arrange(sch)
        sch.parallel(sch.partition_scatter([*batch, *carriers, *inner][0], self._target.cores))
        return _Share(None)

    def _by_columns(self, sch: Schedule) -> _Share:
        batch, carriers, inner = self._arrange(sch)
        widest = max(inner, key=lambda loop: loop.value.extent)
        line = RATES.line_bytes // self._itemsize if widest is inner[-1] else 1
        part, _ = sch.split(widest, [None, line * -(-widest.value.extent // (line * self._target.cores))])
        sch.reorder(part, *batch, *carriers, *inner[: inner.index(widest)])
        sch.parallel(part)
        return _Share(None)

    def _by_one(self, sch: Schedule) -> _Share:
        _, carriers, _ = self._arrange(sch)
        return _Share(tiling.fuse(sch, carriers) if carriers else None)

    def _arrange(self, sch: Schedule) -> list[list[LoopRV]]:
        """Put the band in the order of batches, carriers, and other independent loops with the row last."""
        return in_order(sch, self._block, self._batch, self._scatter.carriers, self._inner)

    # Making a thread's updates

    def _plainly(self, sch: Schedule, share: _ToShare) -> None:
        carrier, parts = share(sch)
        for each in child_blocks((self._scatter.top,)):
            with attempt(sch):
                _along_row(sch, sch.get_loops(sch.find(each))[-1])
        # Updates that miss the caches gain nothing from unrolling, and are prefetched one by one.
        if carrier and self._bins * self._itemsize <= self._target.l2_bytes:
            with attempt(sch):
                self._over_copies(sch, carrier, parts)

    def _with_labels_ahead(self, sch: Schedule, share: _ToShare) -> None:
        labels = sch.cache_label(self._block)
        carrier, parts = share(sch)
        assert carrier
        outer, _ = self._over_copies(sch, carrier, parts, LABELS_AHEAD)
        sch.compute_at(labels, outer)

    def _over_copies(self, sch: Schedule, carrier: LoopRV, parts: int, length: int = 0) -> list[LoopRV]:
        """Unroll the updates. Few bins get copies, which also keeps each thread's out of the others' cache lines."""
        fitting = [
            copies
            for copies in COPIES
            if copies * self._bins * self._itemsize <= self._target.l1_bytes // 2
            and self._has_updates_for(self._bins * copies * parts)
        ]
        copies = sch.sample_choice("copies", fitting, USUAL_COPIES) if USUAL_COPIES in fitting else 1
        rolled = sch.split(carrier, [None, length]) if length else [carrier]
        rolled[-1], step, copy = sch.split(rolled[-1], [None, self._steps, copies])
        if fitting:
            _privatize(sch, copy)
        sch.unroll(step)
        sch.unroll(copy)
        sch.annotate(rolled[-1], UNROLL_PRAGMA, TILE_ROWS)
        return rolled

    def _in_pairs(self, sch: Schedule, share: _ToShare) -> None:
        carrier, _ = share(sch)
        assert carrier
        pairs, rows, _ = sch.count_in_pairs(carrier)
        sch.unroll(sch.split(sch.get_loops(pairs)[-1], [None, STEPS])[1])
        lanes = patterns.lanes(sch.get(rows).definition, self._target)
        sch.rfactor(sch.split(sch.get_loops(rows)[-1], [None, lanes])[1], -1)
        sch.annotate(sch.get_loops(rows)[-1], PAIRWISE, 1)


def _along_row(sch: Schedule, loop: LoopRV) -> None:
    """Vectorise a block's last loop if it goes along a row. Lanes with labels of their own are faster one by one."""
    node = sch.get(loop)
    if node.kind != "serial" or len(node.body) > 1 or not scattered(node) or carried(node):
        return
    if node.var in {_row(access) for access in accesses((node,)) if access.write}:
        sch.vectorize(loop)
    elif node.extent > 1:
        sch.unroll(sch.split(loop, [None, min(node.extent, STEPS)])[1])


def _row(access: Access) -> Var | None:
    """The loop along which a store at a loaded index writes neighbouring elements."""
    offset = patterns.offset(access)
    along = (var for var in access.loops if var.extent > 1 and offset.coefficient(var) == 1)
    return next((var for var in along if MEMORY in offset.vars and var not in (offset - var.index).vars), None)


def _gains_from_vectors(update: Update) -> bool:
    """Whether an update has a condition on data, or an index that comes from floats."""
    parts = ops.subexpressions(update.element.indices[update.dim])
    return bool(ops.loaded(update.where)) or any(dtypes.is_float(part.dtype) for part in parts)


def _privatize(sch: Schedule, loop: LoopRV) -> None:
    """Give each iteration its own bins, and merge those a few vectors at a time."""
    for merge in sch.privatize(loop)[1::2]:
        *_, bins, part = sch.get_loops(merge)
        sch.reorder(part, sch.split(bins, [None, min(sch.get(bins).extent, MAX_VECTOR)])[1])
