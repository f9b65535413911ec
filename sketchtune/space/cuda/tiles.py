"""The sites of a reduction with data reuse that is tiled for warps, without tensor cores.

This file says which options are legal and sensible, and which is usual. It prices none: that is for the cost model.
"""

from collections.abc import Hashable, Mapping
from functools import cache
from itertools import takewhile
from math import gcd, isqrt, prod
from typing import NamedTuple

from sketchtune.analysis.access import Access, own_accesses
from sketchtune.analysis.dependence import used_vars
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.instructions import WARP
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.sampling import divisors, nearest
from sketchtune.space import patterns
from sketchtune.space.cuda.classic import UNROLL_STEPS
from sketchtune.space.cuda.kernels import MAX_VIRTUAL_THREADS, SCRATCH_BYTES
from sketchtune.space.cuda.split_sums import Merge, choose_merge
from sketchtune.space.planning import Choose
from sketchtune.target import Target
from sketchtune.target.cuda import CP_ASYNC_FEATURE

# How operands reach registers: through shared memory, where "transposed" ones run along a spatial axis and not along
# the reduction; or straight from the cache.
ROUTES = "transposed", "shared", "direct"
STAGES = (1, 2, 3, 4)

SPARE_REGISTERS = 32  # for addresses and counters
MAX_SUMS = 128  # words of a thread's results: half of its registers
MAX_UNROLLED = 1024  # multiply-adds in straight-line code; more outgrow the instruction cache
COLUMN_LANES = 8  # a quarter of a warp, whose 16-byte loads then cover each bank once

# The textbook's tile for a large product: 16x16 threads with 8x8 sums each, and a ring of three fetches of 16 terms.
USUAL_THREADS, USUAL_COLUMNS, USUAL_SUMS, USUAL_DEPTH, USUAL_STAGES = 256, 16, 64, 16, 3
USUAL_PART = 64  # terms at least, in a part of a split sum


class Side(NamedTuple):
    """A block's tile along one spatial axis, from the outermost factor. A thread has `groups` runs of `run`."""

    warps: int
    groups: int
    lanes: int
    run: int


class WarpTiling(NamedTuple):
    sides: tuple[Side, ...]
    depths: tuple[int, ...]  # K blocking: how much of each reduction axis one fetch covers
    held: tuple[int, ...]  # how much of that is in registers at once
    stages: int
    padded: tuple[bool, ...]  # by operand: whether its rows in shared memory are an odd number of wide loads apart
    unroll: int
    parts: int  # split-K: the blocks among which the longest reduction axis is divided
    merge: Merge | None

    @property
    def family(self) -> Hashable:
        return tuple(side.groups * side.run for side in self.sides)


class WarpProduct:
    """A reduction, with one route for its operands."""

    def __init__(self, definition: Definition, target: Target, route: str, split: bool) -> None:
        self.definition, self.target, self.split = definition, target, split
        self.shared, self._transposed = route != "direct", route == "transposed"
        self.output = next(access for access in own_accesses(definition) if access.write)
        self.operands = list({(a.buffer, a.indices): a for a in patterns.inputs(definition) if a.indices}.values())
        long = [axis for axis in definition.axes if axis.var.extent > 1]
        # The axis that runs along the output's memory comes last.
        self.spatial = [axis.var for axis in long if not axis.reduce]
        self.spatial.sort(key=lambda var: -abs(patterns.offset(self.output).coefficient(var)))
        self.reducing = [axis.var for axis in long if axis.reduce]
        self.longest = max(self.reducing, key=lambda var: var.extent)
        self.parts = [d for d in divisors(self.longest.extent)[1:] if d <= target.cores] if split else [1]
        rows = [(access.indices[self.row_dim(access)].atom, access) for access in self.operands]
        # The axes that loads and stores run along, with the elements in each.
        self._vector_lanes = {var: self.lanes(access) for var, access in (*rows, (self.spatial[-1], self.output))}
        self._words = -(-self.output.buffer.itemsize // 4)

    def has_tile(self, access: Access) -> bool:
        """Whether a box holds little more than what is read: the buffer is read at one place, and by no gather."""
        alone = sum(other.buffer is access.buffer for other in self.operands) == 1
        return alone and MEMORY not in used_vars(access)

    def row_dim(self, access: Access) -> int:
        """The dimension of an operand that is innermost in shared memory and in registers."""
        last = len(access.indices) - 1
        if not self._transposed or not access.indices[last].vars.isdisjoint(self.spatial):
            return last
        return next((dim for dim in range(last, -1, -1) if access.indices[dim].atom in self.spatial), last)

    def lanes(self, access: Access) -> int:
        """The elements in the widest load."""
        return self.target.vector_bytes // access.buffer.itemsize

    def extent(self, var: Var, parts: int) -> int:
        """That of an axis within one part of the sum."""
        return var.extent // parts if var is self.longest else var.extent

    def shared_strides(self, access: Access, box: list[int], padded: bool) -> tuple[list[int], int]:
        """The strides of an operand's box in shared memory, and its bytes."""
        row, lanes = self.row_dim(access), self.lanes(access)
        strides, size = [1] * len(box), box[row] + (lanes - box[row]) % (2 * lanes) * padded
        for dim in (dim for dim in reversed(range(len(box))) if dim != row):
            strides[dim], size = size, size * box[dim]
        return strides, size * access.buffer.itemsize

    def choose(self, choose: Choose) -> WarpTiling:
        outputs, cores = patterns.size(self.definition, False), self.target.cores
        wanted = min(cores * USUAL_THREADS * USUAL_SUMS / outputs, self.longest.extent / USUAL_PART)
        parts = choose("parts", self.parts, wanted)
        share = outputs * parts / cores  # of a multiprocessor
        tiles = self._choose_tiles(choose, min(share / USUAL_THREADS, USUAL_SUMS))
        sides = self._sides(
            tiles, self._choose_threads(choose, tiles, min(share / prod(tiles.values()), USUAL_THREADS))
        )
        depths, held = self._choose_depths(choose, sides, parts)
        padded, stages = (False,) * len(self.operands), 1
        if self.shared:
            padded = tuple(
                self._goes_down(access) and choose(f"rows.{number}", ("padded", "dense"), None) == "padded"
                for number, access in enumerate(self.operands)
            )
        if self.shared and CP_ASYNC_FEATURE in self.target.features:
            fetches = prod(-(-self.extent(var, parts) // depth) for var, depth in depths.items())
            most = min(fetches, self._tiles_that_fit(sides, depths))
            stages = choose("stages", STAGES[: max(most, 1)], USUAL_STAGES)
        unroll, shape = choose("unroll", UNROLL_STEPS, UNROLL_STEPS[-1]), self.output.buffer.shape
        merge = choose_merge(choose, shape, self.output.buffer.itemsize, self.target) if self.split else None
        blocking = tuple(sides.values()), tuple(depths.values()), tuple(held.values())
        return WarpTiling(*blocking, stages, padded, unroll, parts, merge)

    def _choose_tiles(self, choose: Choose, sums: float) -> dict[Var, int]:
        """A thread's tile, usually of about so many sums. Its last side is one wide load before any other grows."""
        tiles: dict[Var, int] = {}
        for number, var in enumerate(reversed(self.spatial)):
            taken, left = prod(tiles.values()), sums / prod(tiles.values())
            options = [n for n in _ladder(var.extent, 16, 8) if n * taken * self._words <= MAX_SUMS]
            options = [n for n in options if self._groups(tiles | {var: n}) <= MAX_VIRTUAL_THREADS]
            usual = left if tiles else max(isqrt(int(sums)), min(left, self.lanes(self.output)))
            is_shared = any(var not in used_vars(access) for access in self.operands)
            tiles[var] = choose(f"tile.s{number}", options, _even(var, options, usual if is_shared or not tiles else 1))
        return tiles

    def _choose_threads(self, choose: Choose, tiles: dict[Var, int], usual: float) -> dict[Var, int]:
        """Whole warps, if the axes allow it."""
        runs = {var: self._run(var, tile) for var, tile in tiles.items()}
        most = self.target.limits.registers // self._registers(tiles, runs) // WARP * WARP
        most, threads = min(most, self.target.limits.max_threads), dict[Var, int]()
        for number, var in enumerate(reversed(self.spatial)):
            taken, needed = prod(threads.values()), -(-var.extent // tiles[var])
            options = [n for n in _ladder(var.extent, 256, 32) if n * taken <= most and n < 2 * needed]
            if var is self.spatial[0]:
                options = [n for n in options if n * taken % WARP == 0] or options
            wanted = max(usual, WARP) / taken if threads or len(tiles) == 1 else USUAL_COLUMNS
            threads[var] = choose(f"threads.s{number}", options, _even(var, options, wanted, tiles[var]))
        return threads

    def _choose_depths(
        self, choose: Choose, sides: dict[Var, Side], parts: int
    ) -> tuple[dict[Var, int], dict[Var, int]]:
        """What one fetch covers of each reduction axis, and what is in registers at once."""
        tiles, runs = ({var: side.run * side.groups**n for var, side in sides.items()} for n in (1, 0))
        limits, sums, last = self.target.limits, prod(tiles.values()), self.reducing[-1]
        threads = -(-prod(side.warps * side.lanes for side in sides.values()) // WARP) * WARP
        depths = dict.fromkeys(self.reducing, 1)

        def may_hold(held: Mapping[Var, int]) -> bool:
            room = min(limits.registers_per_thread, limits.registers // threads)
            return sums * prod(held.values()) <= MAX_UNROLLED and self._registers(tiles, {**runs, **held}) <= room

        def may_fetch(wanted: Mapping[Var, int]) -> bool:
            if not self.shared:
                return may_hold(wanted)
            return sums * wanted[last] <= MAX_UNROLLED and self._tiles_that_fit(sides, wanted) >= 2

        for number, var in enumerate(reversed(self.reducing)):
            ladder = [n for n in _ladder(var.extent, 64, 12)[1:] if n <= self.extent(var, parts)]
            options = [1, *takewhile(lambda n, var=var: may_fetch(depths | {var: n}), ladder)]  # type: ignore[misc]
            usual = _even(var, options, USUAL_DEPTH / prod(depths.values()))
            depths[var] = choose(f"depth.r{number}", options, usual)
        if not self.shared:
            return depths, depths
        steps = [n for n in _ladder(last.extent, 4, 7) if n == 1 or (depths[last] % n == 0 and may_hold({last: n}))]
        step = choose("step", steps, self._vector_lanes.get(last, 1))
        return depths, dict.fromkeys(self.reducing, 1) | {last: step}

    def _sides(self, tiles: dict[Var, int], threads: dict[Var, int]) -> dict[Var, Side]:
        """Arrange the threads in warps, and each one's tile in runs of one load, so that lanes read side by side."""
        column, left, lanes = self.spatial[-1], WARP, dict.fromkeys(self.spatial, 1)
        turns = [(column, COLUMN_LANES if self.shared else left), *((var, left) for var in self.spatial[-2::-1])]
        for var, most in (*turns, (column, left)):
            taken = gcd(threads[var] // lanes[var], left, most)
            lanes[var], left = lanes[var] * taken, left // taken
        runs = {var: self._run(var, tiles[var]) for var in self.spatial}
        return {var: Side(threads[var] // lanes[var], tiles[var] // run, lanes[var], run) for var, run in runs.items()}

    def _run(self, var: Var, tile: int) -> int:
        return gcd(tile, self._vector_lanes.get(var, tile))

    def _groups(self, tiles: Mapping[Var, int]) -> int:
        return prod(tile // self._run(var, tile) for var, tile in tiles.items())

    def _goes_down(self, access: Access) -> bool:
        """Whether lanes go down a column of an operand, where they would meet in one bank unless it is padded."""
        return any(not index.vars.isdisjoint(self.spatial) for index in access.indices[:-1])

    def _registers(self, tiles: Mapping[Var, int], held: Mapping[Var, int]) -> int:
        """For a thread's sums, and for its operands with half as many again on their way."""
        values = 0
        for access in self.operands:
            groups = prod(tile // held[var] for var, tile in tiles.items() if var in used_vars(access))
            values += groups * prod(patterns.box(access, held))
        return (prod(tiles.values()) + 3 * values // 2) * self._words + SPARE_REGISTERS

    def _tiles_that_fit(self, sides: Mapping[Var, Side], depths: Mapping[Var, int]) -> int:
        """How many fetches shared memory holds."""
        block = {**{var: prod(side) for var, side in sides.items()}, **depths}
        sizes = [self.shared_strides(a, patterns.box(a, block), self._goes_down(a))[1] for a in self.operands]
        return (self.target.l1_bytes - SCRATCH_BYTES) // max(sum(sizes), 1)


@cache
def _ladder(extent: int, most: int, most_odd: int) -> list[int]:
    """What divides an axis, and powers of two whether they do or not."""
    powers = [1 << n for n in range(most.bit_length()) if 1 << n < 2 * extent]
    return sorted({*powers, *(d for d in range(1, most_odd + 1) if extent % d == 0)})


def _even(var: Var, options: list[int], wanted: float, unit: int = 1) -> int:
    """The option nearest to what is wanted, of those whose tiles overhang the axis by an eighth at most."""
    even: int = nearest([n for n in options if -var.extent % (n * unit) <= var.extent // 8] or options, wanted)
    return even
