"""Choosing tiles for a reduction with data reuse: a rough model of a multiprocessor, and a search through it.

The model only has to put the good shapes among the few dozen on offer. Measurement picks the best of them.
"""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from math import gcd, inf, prod
from typing import NamedTuple

from sketchtune.analysis import launch
from sketchtune.analysis.access import Access, own_accesses
from sketchtune.analysis.dependence import used_vars
from sketchtune.forks import cached_property
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.sampling import divisors
from sketchtune.space import patterns
from sketchtune.target import Target
from sketchtune.target.cuda import RATES

MAX_TILES = 48  # the tilings that a sketch's site offers
MAX_RATED = 700  # tilings that the search looks at; more seldom turn up a better one

SPARE_REGISTERS = 32  # for addresses and counters
USUAL_STAGES = 3  # pipeline stages that a tiling must leave room for in shared memory
MAX_UNROLLED = 1024  # multiply-adds in straight-line code; more outgrow the instruction cache
COLUMN_LANES = 8  # a quarter of a warp, whose 16-byte loads then cover each bank once

# These are guesses, never fitted. A warp's instructions for each load of a fetch, each barrier, and its start and end:
FETCH_COST, BARRIER_COST, FIXED_COST = 4, 16, 80
CACHE_COST = 2  # how much longer a load keeps the L1 cache busy than it would shared memory
GUARD_COST = 1.2  # how much slower a tile that may stick out is
PART_WARP_COST = 1.2  # how much slower a block is that ends in part of a warp, and so fetches raggedly


class Side(NamedTuple):
    """A block's tile along one spatial axis, from the outermost factor. A thread has `groups` runs of `run`."""

    warps: int
    groups: int
    lanes: int
    run: int


class WarpTiling(NamedTuple):
    sides: dict[Var, Side]
    depths: dict[Var, int]  # K blocking: how much of each reduction axis one fetch covers
    step: int  # how much of the last reduction axis is in registers at once
    parts: int  # split-K: the blocks among which the longest reduction axis is divided


Knobs = tuple[int, ...]  # the threads along each spatial axis, their tiles, the depths, the step, the parts


@dataclass(frozen=True)
class WarpPlan:
    """How a reduction's operands reach registers, without tensor cores. Each plan has its own best tilings."""

    definition: Definition
    target: Target
    shared: bool  # through shared memory, or straight from the cache to registers
    transposed: bool  # in shared memory, operands run along a spatial axis and not along the reduction
    split: bool  # split-K, with a second kernel that adds up the parts

    @cached_property
    def output(self) -> Access:
        return next(access for access in own_accesses(self.definition) if access.write)

    @cached_property
    def spatial(self) -> list[Var]:
        """The long spatial axes, with the one that runs along the output's memory last."""
        long = [axis.var for axis in self.definition.axes if not axis.reduce and axis.var.extent > 1]
        return sorted(long, key=lambda var: -abs(patterns.offset(self.output).coefficient(var)))

    @cached_property
    def reducing(self) -> list[Var]:
        return [axis.var for axis in self.definition.axes if axis.reduce and axis.var.extent > 1]

    @cached_property
    def longest(self) -> Var:
        return max(self.reducing, key=lambda var: var.extent)

    @cached_property
    def operands(self) -> list[Access]:
        return list({(a.buffer, a.indices): a for a in patterns.inputs(self.definition) if a.indices}.values())

    def row_dim(self, access: Access) -> int:
        """The dimension of an operand that is innermost in shared memory and in registers."""
        last = len(access.indices) - 1
        if not self.transposed or not access.indices[last].vars.isdisjoint(self.spatial):
            return last
        return next((dim for dim in range(last, -1, -1) if access.indices[dim].atom in self.spatial), last)

    def lanes(self, access: Access) -> int:
        """The elements in the widest load."""
        return self.target.vector_bytes // access.buffer.itemsize

    @cached_property
    def vector_lanes(self) -> dict[Var, int]:
        """The spatial axes that loads and stores run along, with the elements in each."""
        rows = [(access.indices[self.row_dim(access)].atom, access) for access in self.operands]
        rows.append((self.spatial[-1], self.output))
        return {var: self.lanes(access) for var, access in rows if isinstance(var, Var) and var in self.spatial}


@lru_cache(maxsize=16)  # A rule meets the same block in every sketch so far.
def best_tilings(plan: WarpPlan) -> list[tuple[float, WarpTiling]]:
    """Tilings with their estimated cycles, the fastest first. The search always goes on from the best so far."""
    ladders = _ladders(plan)
    start = tuple(ladder[0] for ladder in ladders)
    rated, frontier = {start: cycles(plan, _tiling(plan, start))}, [(0.0, start)]
    while frontier and len(rated) < MAX_RATED:
        for knobs in _neighbours(heapq.heappop(frontier)[1], ladders, len(plan.spatial)):
            if knobs not in rated:
                rated[knobs] = cycles(plan, _tiling(plan, knobs))
                heapq.heappush(frontier, (rated[knobs], knobs))
    best = heapq.nsmallest(MAX_TILES, rated, key=rated.__getitem__)
    return [(rated[knobs], _tiling(plan, knobs)) for knobs in best if rated[knobs] < inf]


def _ladders(plan: WarpPlan) -> list[list[int]]:
    """The values of each knob: what divides the axis, and powers of two whether they do or not."""

    def ladder(extent: int, most: int, most_odd: int) -> list[int]:
        powers = [1 << n for n in range(most.bit_length()) if 1 << n < 2 * extent]
        return sorted({*powers, *(d for d in range(1, most_odd + 1) if extent % d == 0)})

    threads = [ladder(var.extent, 256, 32) for var in plan.spatial]
    tiles = [ladder(var.extent, 16, 8) for var in plan.spatial]
    depths = [[d for d in ladder(var.extent, 64, 12) if d <= var.extent] for var in plan.reducing]
    steps = ladder(plan.reducing[-1].extent, 4, 7) if plan.shared else [1]
    parts = [d for d in divisors(plan.longest.extent)[1:] if d <= plan.target.cores] if plan.split else [1]
    return [*threads, *tiles, *depths, steps, parts or [1]]


def _neighbours(knobs: Knobs, ladders: list[list[int]], axes: int) -> Iterator[Knobs]:
    """One knob a rung up or down, doubled or halved; or a factor of two moved between threads and tiles."""

    def changed(values: Mapping[int, float]) -> Iterator[Knobs]:
        if all(value in ladders[position] for position, value in values.items()):
            yield tuple(int(values.get(position, value)) for position, value in enumerate(knobs))

    for position, (value, ladder) in enumerate(zip(knobs, ladders)):
        rung = ladder.index(value)
        for other in (*ladder[max(rung - 1, 0) : rung + 2], value * 2, value / 2):
            yield from changed({position: other})
    for up, down in permutations(range(2 * axes), 2):
        if up % axes == down % axes or up // axes == down // axes:
            yield from changed({up: knobs[up] * 2, down: knobs[down] / 2})


def _tiling(plan: WarpPlan, knobs: Knobs) -> WarpTiling:
    """Arrange the threads in warps, and each one's tile in runs of one load, so that lanes read side by side."""
    count, column, left = len(plan.spatial), plan.spatial[-1], plan.target.limits.warp_size
    threads, lanes = dict(zip(plan.spatial, knobs)), dict.fromkeys(plan.spatial, 1)
    turns = [(column, COLUMN_LANES if plan.shared else left), *((var, left) for var in plan.spatial[-2::-1])]
    for var, most in (*turns, (column, left)):
        taken = gcd(threads[var] // lanes[var], left, most)
        lanes[var], left = lanes[var] * taken, left // taken
    sides = {}
    for var, tile in zip(plan.spatial, knobs[count:]):
        run = gcd(tile, plan.vector_lanes.get(var, tile))
        sides[var] = Side(threads[var] // lanes[var], tile // run, lanes[var], run)
    depths = dict(zip(plan.reducing, knobs[2 * count :]))
    return WarpTiling(sides, depths, gcd(knobs[-2], depths[plan.reducing[-1]]), knobs[-1])


def cycles(plan: WarpPlan, tiling: WarpTiling) -> float:
    """The estimated cycles of the busiest multiprocessor; infinite if the tiling does not fit it."""
    target, sides = plan.target, tiling.sides
    threads = prod(side.warps * side.lanes for side in sides.values())
    sums = prod(side.groups * side.run for side in sides.values())
    block = {var: prod(side) for var, side in sides.items()} | tiling.depths
    extents = {var: var.extent // (tiling.parts if var is plan.longest else 1) for var in block}
    counts = {var: -(-extents[var] // size) for var, size in block.items()}
    blocks, fetches = tiling.parts * prod(counts[v] for v in sides), prod(counts[v] for v in plan.reducing)
    held = {plan.reducing[-1]: tiling.step} if plan.shared else tiling.depths
    steps = prod(tiling.depths.values()) // prod(held.values())

    loads = [_register_loads(plan, access, sides, held) for access in plan.operands]
    values, instructions, wavefronts = (sum(column) for column in zip(*loads))
    boxes = [(access, patterns.box(access, block)) for access in plan.operands]
    tile_bytes = sum(prod(box) * access.buffer.itemsize for access, box in boxes)
    shared = tile_bytes * min(USUAL_STAGES, fetches) if plan.shared else 0
    registers = (sums + 3 * values // 2) * -(-plan.output.buffer.itemsize // 4) + SPARE_REGISTERS
    resident = launch.resident_blocks(threads, registers, shared, target)
    if not resident or sums * max(tiling.depths[plan.reducing[-1]], prod(held.values())) > MAX_UNROLLED:
        return inf

    issued: float = steps * (sums * prod(held.values()) + instructions) + 2
    wavefronts *= steps
    for access, box in boxes if plan.shared else ():
        width = gcd(box[-1], plan.lanes(access)) if plan.row_dim(access) == len(box) - 1 else 1
        moves = -(-prod(box) // (width * threads))
        issued, wavefronts = issued + FETCH_COST * moves, wavefronts + width * moves
    issued += BARRIER_COST * plan.shared
    issued *= GUARD_COST if any(extents[var] % size for var, size in block.items()) else 1

    turns, warps, _, active, waves = occupancy = launch.occupancy(blocks, threads, resident, target)
    issuing = (fetches * issued + 2 * sums + FIXED_COST) / RATES.schedulers
    compute = turns * warps * launch.overlapped(issuing, fetches * wavefronts)
    compute += turns * fetches * RATES.drain_cycles * plan.shared / active**2
    written = _sector_bytes(plan.output, patterns.box(plan.output, block))
    traffic = turns * (fetches * sum(_sector_bytes(*pair) for pair in boxes) + written) / RATES.l2_mixed_bytes_per_cycle
    waiting = waves * (fetches + 1) * RATES.load_cycles / (2 if plan.shared else 1)
    if tiling.parts > 1:
        traffic += turns * written / RATES.l2_mixed_bytes_per_cycle
    time = launch.overlapped(compute / occupancy.issue_share, traffic, waiting)
    time *= PART_WARP_COST if threads % target.limits.warp_size else 1
    return time + RATES.extra_kernel_cycles * (tiling.parts > 1)


def _register_loads(
    plan: WarpPlan, access: Access, sides: dict[Var, Side], held: dict[Var, int]
) -> tuple[int, int, int]:
    """For one step of an operand: a thread's values, its loads, and the cycles that its warp keeps the memory busy."""
    box, dim = patterns.box(access, {var: side.run for var, side in sides.items()} | held), plan.row_dim(access)
    row, used = access.indices[dim], used_vars(access)
    values = prod(box) * prod(side.groups for var, side in sides.items() if var in used)
    width = gcd(box[dim], plan.lanes(access)) if isinstance(row.atom, Var) else 1
    along = prod(side.lanes for var, side in sides.items() if var in row.vars)
    across = prod(side.lanes for var, side in sides.items() if var in used) // along
    # Rows lie apart: in shared memory by a multiple of the widest load, and elsewhere in lines of their own.
    reach = along * box[dim] * access.buffer.itemsize
    grain = plan.target.vector_bytes if plan.shared else launch.LINE_BYTES
    lines = -(-across * max(reach, grain) // launch.LINE_BYTES)
    wavefronts = max(lines, 2 * width // plan.lanes(access)) * (1 if plan.shared else CACHE_COST)
    return values, values // width, values // width * wavefronts


def _sector_bytes(access: Access, box: list[int]) -> int:
    """What moves to or from the L2 cache for a box, each row of which takes whole sectors."""
    run = 1
    for size, extent in zip(box[::-1], access.buffer.shape[::-1]):
        run *= size
        if size < extent:
            break
    return prod(box) // run * -(-run * access.buffer.itemsize // launch.SECTOR_BYTES) * launch.SECTOR_BYTES
