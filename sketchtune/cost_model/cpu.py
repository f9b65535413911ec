"""What decides a store's time on a CPU: its vector and register use, its traffic at each cache, and its threads.

This is the one estimate for a CPU. It works on many nests at once, and its features are relative to the target, so
that what is learnt on one processor holds on another.
"""

from collections.abc import Sequence

import numpy as np

from sketchtune.analysis.nest import Nest
from sketchtune.cost_model.batch import Batch
from sketchtune.cost_model.feature import Feature
from sketchtune.ir import ops
from sketchtune.ir.dtypes import Array
from sketchtune.target import Target
from sketchtune.target.cpu import RATES

# How the estimate prices generated code. It need only be roughly right; the trees learn what it misses.
OPERATIONS = dict.fromkeys(ops.MATH, 16) | {"div": 4}  # beyond the one: those of a polynomial such as exp's
LOOP_CYCLES = 0.5  # of each iteration that is not unrolled away
ENTRY_CYCLES = 2  # of entering the innermost such loop, and of each test on the way there
TILE_CYCLES = 8  # to work out the addresses of a tile of sums, and to enter and leave its loops
SHIFTED_MOVES = 1.5  # for a vector at any offset, since half of them cross a line
TRANSPOSED_MOVES = 0.75  # for each element, where lowering loads four columns at once
GATHERED_MOVES = 2  # for each element that is moved alone, and then inserted or extracted
OPERAND_REGISTERS = 2  # the least that a multiply-add needs beside its sums
PAIRWISE_CYCLES = 25  # of a whole loop whose terms are added up as a tree
EDGE_SHARE = 0.1  # of the tiles test their conditions; lowering spares the interior
SPILLS = 8  # a feature tells apart tiles that lack up to so many registers
EXPOSED = np.array([[1 / 8], [1 / 6], [1 / 2]])  # the share of each cache's filling that arithmetic does not hide


def describe(nests: Sequence[Nest], target: Target) -> tuple[list[Feature], Array]:
    """The features, each with a value for every nest, and the estimate of each nest's seconds."""
    batch = Batch(nests)
    tile = _Tile(batch, nests, target)
    given = np.array(
        [(nest.tasks, nest.forks, nest.shared_rows, nest.active, nest.edges, nest.prefetch) for nest in nests]
    )
    tasks, forks, shared_rows, active, edges, prefetch = given.T
    shared_rows = np.minimum(shared_rows, batch.bytes[-1, 0] / RATES.line_bytes)  # shorter rows meet in the same line
    threads, tiles = tasks / np.ceil(tasks / target.cores), batch.iterations[-1] / tile.size
    caches = _Caches(batch, tile, active, threads, target)

    compute = active * tiles * (tile.cycles + RATES.resume_cycles * caches.resumes / tile.run_length)
    waits = active * caches.filled / np.array(RATES.bytes_per_cycle)[:, None]
    busy = np.maximum(compute + (waits * EXPOSED).sum(0), waits.sum(0) + compute / 4) / threads
    sharing = (threads > 1) * (RATES.shared_row_cycles * shared_rows + RATES.fork_cycles * forks)
    cycles = busy + sharing + RATES.task_cycles * (tasks > 1) * forks * tasks / threads

    spare = target.vector_registers - tile.registers - tile.vectors
    features: list[Feature] = [
        ("cycles", cycles, "The estimate."),
        ("point_cycles", 1024 * cycles / (batch.iterations[-1] * active), "The estimate for 1024 instances."),
        ("instances", batch.iterations[-1] * active, "How often the store runs."),
        ("width", np.full(len(nests), target.vector_bytes), "The bytes in one of the target's vectors."),
        ("operations", 4 * tile.work / tile.statements, "The instructions of arithmetic in four statements."),
        ("math", 4 * tile.math / tile.statements, "Those of them that divisions and functions such as exp take."),
        ("conditions", tile.conditions, "The tests on indices that only its loads have."),
        ("tests", tile.tests, "The guards that are tested as the tile accumulates."),
        ("edges", 64 * edges, "The 64ths of its tiles in which one of those may fail."),
        ("uneven", tile.uneven, "Its operands whose indices divide a loop of the tile."),
        ("operands", batch.present.sum(0), "Its distinct operands."),
        ("depth", batch.depth - tile.end, "The loops around the tile, which is straight-line code."),
        ("first_extent", batch.extent[0], "The extent of the innermost loop."),
        ("second_extent", batch.extent[1], "The extent of the loop around that."),
        ("vectors", tile.vectors, "The vectors that its vector loop takes."),
        ("lanes_filled", 64 * tile.lanes / (tile.vectors * tile.width), "The 64ths of those that it uses."),
        ("tails", tile.tails.sum(0), "The loops of the tile that do not divide their axes."),
        ("tail_share", 64 * (tile.tails * tile.shares).sum(0), "The 64ths of the tiles that those cut short."),
        ("masked_share", 64 * tile.masked * tile.shares[0], "The 64ths of them that end in a part of a vector."),
        ("statements", tile.statements, "How often the store is written out in the tile."),
        ("code", tile.statements * 2 ** tile.tails.sum(0), "And in all copies of the tile, which each tail doubles."),
        ("terms", tile.terms, "The terms that the tile adds to each result."),
        ("registers", 32 * tile.registers / target.vector_registers, "The 32nds of the registers that results fill."),
        ("spare", np.maximum(spare + SPILLS, 0), f"The registers left beside those and a row, plus {SPILLS}."),
        ("run_length", tile.run_length, "The iterations over which the tile accumulates."),
        ("run_terms", tile.terms * tile.run_length, "The terms that each result gains in those."),
        ("run_cycles", tile.cycles * tile.run_length, "The cycles that they take, with their data in L1."),
        ("is_pairwise", tile.is_pairwise, "Whether its terms are added up as a tree."),
        ("prefetch", prefetch, "How many iterations ahead it prefetches."),
        ("tile_cycles", 64 * tile.cycles / tile.statements, "The cycles of 64 statements, with their data in L1."),
        ("load_bound", 16 * tile.moves.sum(0) / (tile.work + 1), "Its moves over its arithmetic, in sixteenths."),
        ("active", 256 * active, "The 256ths of its instances that guards let through."),
        ("resumes", 256 * caches.resumes / tile.run_length, "How often in 256 tiles sums come back from beyond L1."),
        ("term_blocks", caches.term_blocks, "How often a tile's sums are taken up, if it accumulates."),
        ("tasks", tasks / target.cores, "The parallel tasks for each core."),
        ("threads", 16 * threads / target.cores, "The sixteenths of the cores that those keep busy."),
        ("sharing", 64 * sharing / cycles, "The 64ths of its time that starting threads and shared lines take."),
        *_between_threads(batch, tile, threads, shared_rows, cycles, target),
        ("compute", 64 * compute / threads / cycles, "The 64ths of its time that it would take with its data in L1."),
    ]
    for cache, wait in zip(("l1", "l2", "l3"), waits):
        features.append((f"into_{cache}", 64 * wait / compute, "The time to fill this cache, in 64ths of its compute."))
    for place, level in (("tile", tile.end), *((f"run+{n}", tile.run_end + n) for n in range(3))):
        room = 64 * batch.at(caches.in_sets, level) / target.l1_bytes
        features += [
            (f"{place}.extent", batch.at(batch.extent, level), "The extent of the next loop out."),
            (f"{place}.working_set", room, "The 64ths of L1 that the loops so far need."),
        ]
    for cache, level, size in zip(("l1", "l2"), caches.levels, (target.l1_bytes, target.l2_bytes)):
        for side, at in (("held", level), ("next", level + 1)):
            room = 64 * batch.at(caches.in_sets, at) / size
            features.append(
                (f"{cache}.{side}", room, "The 64ths of it needed by the last level that fits, or the next.")
            )
    return features + _operands(batch, tile, caches, compute, target), cycles / RATES.hertz


class _Tile:
    """The innermost loops, which become straight-line code, and the run of those around them that accumulate."""

    def __init__(self, batch: Batch, nests: Sequence[Nest], target: Target) -> None:
        given = np.array([(nest.tile, nest.lanes, nest.tests, nest.is_pairwise) for nest in nests])
        self.end, self.lanes, self.tests, self.is_pairwise = given.T
        self.conditions, results = np.array([(work.conditions, work.results) for work in batch.works])[batch.owner].T
        self.width = target.vector_bytes // batch.itemsize[0]
        self.vectors, self.size = np.ceil(self.lanes / self.width), batch.at(batch.iterations, self.end)
        self.statements = self.size * self.vectors / self.lanes

        within = batch.levels[:-1] < self.end
        left, self.shares = batch.length % batch.extent, 1 / np.ceil(batch.length / batch.extent)
        self.tails = within & (left > 0) & (batch.length > batch.extent)
        self.masked = (self.lanes > 1) * np.where(
            self.lanes % self.width, 1 / self.shares[0], self.tails[0] & (left[0] % self.width > 0)
        )
        self.run_end = batch.first(batch.moves[:, 0] & ~within)
        self.run_length = batch.at(batch.iterations, self.run_end) / self.size
        self.elements = batch.at(batch.elements, self.end)
        self.terms = self.size / self.elements[0]
        self.registers = results * np.ceil(self.elements[0] * self.vectors / self.lanes)  # that its results fill
        fits = self.registers + OPERAND_REGISTERS <= target.vector_registers
        self.in_registers = fits & (self.run_length > 1)  # whether its results stay there for the whole run
        self.uneven = (batch.is_uneven & within[:, None]).any(0).sum(0)
        steps = np.where(
            batch.levels[:-1] == 0, np.ceil(batch.extent / np.where(self.lanes > 1, self.width, 1)), batch.extent
        )
        values = np.where(batch.varies & within[:, None], steps[:, None], 1).prod(0)  # of each group of operations
        prices = np.zeros((2, len(values), len(batch.works)))
        for number, work in enumerate(batch.works):
            for group, names in enumerate(work.varying.values()):
                prices[:, group, number] = _price(names)
        self.work, self.math = (prices[..., batch.owner] * values).sum(1)
        self.work += (EDGE_SHARE * self.conditions + 2 * self.uneven) * self.size / self.lanes

        rows = batch.moves & (within & (batch.levels[:-1] >= (self.lanes > 1)))[:, None]
        self.moves = self._moves(batch, rows) * batch.present
        # Sums that the registers cannot hold go to memory and back after each term.
        memory = self.moves[1:].sum(0) + 2 * self.moves[0] * np.where(fits, ~self.in_registers, self.terms)
        chain = RATES.latency * self.terms * ((self.run_length > 1) | (self.terms > 1))
        # Broadcast elements that are whole lines apart fall into the same bank of L1.
        in_column = (rows & (batch.stride * batch.itemsize % RATES.line_bytes == 0)).any(0) & ~batch.packed
        column = (self.moves * (in_column & (self.lanes > 1) & ~batch.moves[0])).max(0)
        bounds = self.work / RATES.ports, memory / RATES.ports, chain, RATES.column_load_cycles * column
        cycles = np.max(bounds, axis=0) + RATES.hidden_load_cycles * memory + LOOP_CYCLES
        cycles += ENTRY_CYCLES * (1 + self.tests / 4) / batch.at(batch.extent, self.end)
        cycles += self.in_registers * (self.moves[0] + TILE_CYCLES) / self.run_length
        # The time of one tile, with all its data in L1.
        self.cycles = np.where(self.is_pairwise, PAIRWISE_CYCLES * self.size / batch.extent[0], cycles)

    def _moves(self, batch: Batch, rows: Array) -> Array:
        """The loads or stores of each operand in one tile. Lanes that are not side by side move one by one."""
        elements, stride = self.elements, batch.stride
        apart = batch.accesses * np.where(rows, batch.extent[:, None], 1).prod(0)  # if no rows share their loads
        in_vectors = elements * self.vectors / self.lanes
        overlap = (rows & (stride < self.lanes / self.vectors)).any(0) | (batch.accesses > 1)
        is_shifted = (batch.moves & (stride <= 2))[1:].any(0) & ~batch.packed  # by a window along the vector axis
        moves: Array = np.select(
            [
                (self.lanes == 1) | ~batch.moves[0],
                (stride[0] <= 1) & overlap,
                stride[0] <= 1,
                (batch.itemsize < 4) & (batch.run[1] > 1),  # the few rows that a panel interleaves, or the panel
                stride[1] == 1,
            ],
            [
                np.minimum(elements, apart),
                SHIFTED_MOVES * self.vectors * apart,
                np.maximum(in_vectors, 1) * np.where(is_shifted, SHIFTED_MOVES, 1),
                np.maximum(elements / batch.run[1], in_vectors),
                TRANSPOSED_MOVES * elements,
            ],
            GATHERED_MOVES * elements,
        )
        return moves


class _Caches:
    """For each cache: the last level whose data it holds, and so the bytes that come into it."""

    def __init__(self, batch: Batch, tile: _Tile, active: Array, threads: Array, target: Target) -> None:
        cached = np.ones_like(batch.bytes)
        cached[:, 0] = ~(tile.in_registers & (batch.levels <= tile.run_end))
        # L1 and L2 pick a line's set by its place in the page, and L3 by a hash.
        self.in_sets, in_lines = (batch.claimed * cached).sum(1), (batch.bytes * cached).sum(1)
        rooms = (
            (self.in_sets, target.l1_bytes),
            (self.in_sets, target.l2_bytes),
            (in_lines, target.l3_bytes / target.cores),
        )
        self.levels, traffic = list[Array](), []
        for (sizes, room), usable in zip(rooms, RATES.usable):
            self.levels.append(np.clip((sizes * active <= usable * room).sum(0) - 1, tile.end, batch.depth))
            # The loop around that level finds what it uses again still there.
            reused = np.tile(self.levels[-1] + 1, (len(batch.home), 1))
            reused[0] = np.maximum(reused[0], tile.run_end * tile.in_registers)
            rows = batch.at(batch.elements, reused) / batch.at(batch.run, np.minimum(reused, batch.followed))
            repeats = batch.iterations[-1] / np.take_along_axis(batch.iterations, reused, 0)
            moved = (batch.at(batch.bytes, reused) + RATES.row_start_bytes * rows) * repeats * batch.present
            # What fits whole stays from call to call, and a buffer that is used again and again from its making.
            is_local = (batch.home < batch.depth) & (batch.home <= self.levels[-1])
            traffic.append(moved * (sizes[-1] > room * threads) * ~is_local)
        self.traffic = np.array(traffic)  # by cache and operand
        self.filled = self.traffic.sum(1) + self.traffic[:, 0]  # what is written must also go back

        # Whether a tile starts from sums that an earlier block of terms left, and that have since left L1.
        again = ~batch.moves[:, 0] & (batch.levels[:-1] >= tile.run_end) & (batch.levels[:-1] < batch.home[0])
        self.term_blocks = np.where(again & tile.in_registers, batch.extent, 1).prod(0)
        self.resumes = tile.in_registers & (again & (batch.bytes[:-1, 0] > target.l1_bytes / 2)).any(0)


def _price(names: Sequence[str]) -> tuple[int, int]:
    """The instructions of some operations, and those of them that functions take."""
    math = sum(OPERATIONS.get(name, 0) for name in names)
    return len(names) - min(names.count("mul"), names.count("add")) + math, math


def _between_threads(
    batch: Batch, tile: _Tile, threads: Array, shared_rows: Array, cycles: Array, target: Target
) -> list[Feature]:
    """What threads have in common. A line that goes from core to core can cost more than all the arithmetic on it."""
    # Threads get stretches of the outermost loop, so each needs all of an operand that does not move along it.
    is_common = (threads > 1) & (batch.home >= batch.depth) & ~batch.at(batch.moves, batch.depth - 1)
    whole, written = batch.bytes[-1], batch.at(batch.run, tile.end)[0] * batch.itemsize[0]
    stores = batch.iterations[-1] / tile.terms / np.where(tile.in_registers, tile.run_length, 1) / batch.elements[-1, 0]
    contended = (threads > 1) * shared_rows * stores * np.maximum(RATES.line_bytes / written, 1)
    own = (whole / np.where(is_common, 1, threads)).sum(0)
    return [
        ("shared_rows", 4096 * shared_rows / cycles, "The rows that threads share, in 4096 cycles."),
        ("contended", 4096 * contended / cycles, "The stores to the lines where their parts meet, in 4096 cycles."),
        ("common", 64 * (whole * is_common).sum(0) / cycles, "The bytes that every thread needs, in 64 cycles."),
        ("written", 64 * whole[0] / cycles, "The bytes of its result, in 64 cycles."),
        ("thread_bytes", 64 * own / target.l2_bytes, "All that one thread touches, in 64ths of L2."),
    ]


def _operands(batch: Batch, tile: _Tile, caches: _Caches, compute: Array, target: Target) -> list[Feature]:
    """Those of the written operand, of the largest that is read in vectors, and of the largest other."""
    run, itemsize = tile.run_end, batch.itemsize
    reused = batch.first(~batch.moves & (batch.levels[:-1] >= tile.end)[:, None])
    into_l1, into_l2, _ = 64 * caches.traffic / compute
    own: list[Feature] = [
        ("itemsize", itemsize, "The bytes of an element."),
        ("accesses", batch.accesses, "At how many offsets it is used."),
        ("is_parameter", batch.is_parameter * ~batch.packed, "Whether it is the caller's array."),
        ("is_local", batch.home < batch.depth, "Whether it is allocated inside a loop."),
        ("vector_stride", batch.stride[0], "Its stride in the innermost loop, in elements."),
        ("tile_stride", batch.at(batch.stride, tile.end) * itemsize, "Its bytes' stride in the loop around the tile."),
        ("run_stride", batch.at(batch.stride, run) * itemsize, "And in the loop around those that accumulate."),
        ("moves", 64 * tile.moves / tile.statements, "Its loads or stores in 64 statements."),
        ("tile_rows", batch.at(batch.rows, tile.end), "The separate stretches of it that one tile touches."),
        ("row", batch.at(batch.run, run) * itemsize, "The bytes that it touches side by side as a tile accumulates."),
        ("rows", batch.at(batch.rows, run), "How many such rows it touches."),
        ("alignment", batch.at(batch.alignment, run + 1), "The largest power of two in the bytes between its rows."),
        ("run_room", 64 * batch.at(batch.claimed, run) / target.l1_bytes, "The 64ths of L1 that they need."),
        ("bytes", 64 * batch.bytes[-1] / target.l2_bytes, "All that it touches, in 64ths of L2."),
        ("reuse_distance", 64 * batch.at(batch.bytes, reused) / target.l1_bytes, "The 64ths of L1 between two uses."),
        ("reuse", np.take_along_axis(batch.extent, reused, 0), "How often it is then used."),
        ("into_l1", into_l1, "Its bytes that enter L1 in 64 cycles of compute."),
        ("into_l2", into_l2, "Its bytes that enter L2 in 64 cycles of compute."),
    ]
    table = np.array([values for _, values, _ in own], np.float64)
    is_read, in_lanes = batch.present & (np.arange(len(itemsize)) > 0)[:, None], batch.moves[0] & (tile.lanes > 1)
    features: list[Feature] = []
    for role, fits in (
        ("write", batch.present & ~is_read),
        ("vector", is_read & in_lanes),
        ("scalar", is_read & ~in_lanes),
    ):
        chosen = table[:, (fits * batch.bytes[-1]).argmax(0), np.arange(len(compute))] * fits.any(0)
        features += [(f"{role}.{name}", values, meaning) for (name, _, meaning), values in zip(own, chosen)]
    return features
