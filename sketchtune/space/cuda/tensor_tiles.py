"""Choosing tiles for tensor cores. As in `tiles.py`, a rough model puts the good ones on offer."""

from itertools import product
from math import gcd, inf
from typing import NamedTuple

from sketchtune.analysis import launch
from sketchtune.ir import dtypes
from sketchtune.ir.instructions import WARP
from sketchtune.space.intrinsics import Fit
from sketchtune.target import Target
from sketchtune.target.cuda import RATES

MAX_TILES = 24  # the tilings that a sketch's site offers

MAX_THREADS, MAX_SUMS = 256, 128  # threads in a block, and a thread's accumulators: half of its registers
SPARE_REGISTERS = 56  # for operands, addresses and counters
DEPTH_BYTES = (32, 64, 128, 256)  # K blocking: the bytes of a row of A in one fetch
STAGES = (2, 3, 4, 6)
SLOTS = (0, 2, 4)  # staging slots of each warp, from which TMA stores the result
PARTS = (2, 4, 8, 16, 32, 64, 128)  # of a split sum
MIN_FETCHES_IN_PART = 2
BAND = 16  # rows of tiles that blocks go down before they move right, so that those running at once share operands


class TensorPlan(NamedTuple):
    """An instruction, and how its operands A and B reach shared memory and its result leaves the registers."""

    fit: Fit
    by_tma: bool
    packed: tuple[bool, ...]  # through a copy in global memory, which is padded and aligned
    gathered: tuple[bool, ...]  # element by element, for want of aligned vectors
    staged: bool  # whether TMA can write the result
    result_bytes: int  # of an element
    split: bool = False  # whether blocks share the sum, and a second kernel adds their parts
    narrow_bytes: tuple[float, ...] = (0, 0)  # of an element that is fetched as it is stored, and unpacked in registers
    constant: tuple[bool, ...] = (False, False)  # so that packing is done once, ahead of the calls

    @property
    def lanes(self) -> int:
        return launch.lanes_of(self.fit.pattern.c.scope)


class TensorTiling(NamedTuple):
    """A block's tile and its split among warps. For `wgmma`, a "warp" here is a warpgroup."""

    rows: int  # of a block's tile
    columns: int
    depth: int
    warps: int
    warps_down: int
    warps_across: int
    tiles_down: int  # instructions of each warp
    tiles_across: int
    steps: int
    stages: int
    band: int
    slots: int
    parts: int = 1
    round: int = 0  # the depth of one fetch of each part


def best_tilings(plan: TensorPlan, target: Target) -> list[tuple[float, TensorTiling]]:
    """Tilings with their estimated cycles, the fastest first."""
    (m, n, k), size = map(plan.fit.pattern.size, "mnk"), dtypes.itemsize(plan.fit.pattern.a.dtype)
    across = (1, 2, 4) if plan.lanes == WARP else (1,)  # `wgmma` has a wider form instead
    extents, rated = plan.fit.extents, []
    for down, right, tall, wide, depth, stages in product((1, 2, 4), across, (1, 2, 4), across, DEPTH_BYTES, STAGES):
        if (down > 1 and tall * m >= extents["m"]) or (right > 1 and wide * n >= extents["n"]):
            continue  # one warp covers that side, and the others would idle
        rows, columns, depth = down * tall * m, right * wide * n, depth // size
        band = gcd(-(-extents["m"] // rows), BAND)
        for slots, parts in product(SLOTS if plan.staged else SLOTS[:1], PARTS if plan.split else [1]):
            tiling = TensorTiling(
                rows,
                columns,
                depth,
                down * right,
                down,
                right,
                tall,
                wide,
                depth // k,
                stages,
                band,
                slots,
                parts,
                parts * depth,
            )
            if (time := cycles(plan, tiling, target)) < inf:
                rated.append((time, tiling))
    return sorted(rated)[:MAX_TILES]


def cycles(plan: TensorPlan, tiling: TensorTiling, target: Target) -> float:
    """The estimated cycles of the busiest multiprocessor; infinite if the tiling does not fit it."""
    extents, size = plan.fit.extents, dtypes.itemsize(plan.fit.pattern.a.dtype)
    sides, threads = (tiling.rows, tiling.columns), tiling.warps * plan.lanes
    outputs, fetches = tiling.rows * tiling.columns, -(-extents["k"] // tiling.round)
    fetched = int(sum(side * (narrow or size) for side, narrow in zip(sides, plan.narrow_bytes)) * tiling.depth)
    if plan.split and fetches < MIN_FETCHES_IN_PART:
        return inf
    staging = tiling.slots * launch.SLOT_BYTES * threads // WARP
    ring = fetched * (tiling.stages if plan.by_tma else min(tiling.stages, fetches))
    shared = (ring + staging if plan.by_tma else max(ring, staging)) + launch.SPARE_SHARED_BYTES
    resident = launch.resident_blocks(threads, outputs // threads + SPARE_REGISTERS, shared, target)
    has_idle_stages = tiling.stages > max(fetches, STAGES[0]) + plan.by_tma * 2
    if not resident or threads > MAX_THREADS or outputs > threads * MAX_SUMS or has_idle_stages:
        return inf
    written = outputs * plan.result_bytes
    if (plan.by_tma and fetches == 1) or (tiling.slots > SLOTS[1] and staging > written):  # no loop; idle slots
        return inf

    blocks = extents["b"] * -(-extents["m"] // tiling.rows) * -(-extents["n"] // tiling.columns) * tiling.parts
    occupancy = launch.occupancy(blocks, threads, resident, target)
    # A warp loads each operand once for its whole tile; `wgmma` reads both anew in every instruction.
    reads = tiling.warps_across * tiling.rows + tiling.warps_down * tiling.columns
    reads += (tiling.tiles_down - 1) * tiling.warps_down * tiling.columns * (plan.lanes > WARP)
    gathers = sum(side for side, gathered in zip(sides, plan.gathered) if gathered) * tiling.depth
    uses = tiling.warps_across * tiling.rows, tiling.warps_down * tiling.columns
    unpacked = sum(count for count, narrow in zip(uses, plan.narrow_bytes) if narrow) * tiling.depth
    busy = launch.overlapped(
        outputs * tiling.depth * size / (launch.tensor_core_rate(plan.lanes) * occupancy.tensor_core_share),
        (reads * tiling.depth * size + fetched) / RATES.l1_bytes_per_cycle,
        fetched / RATES.l2_line_bytes_per_cycle * max(launch.LINE_BYTES / (tiling.depth * size), 1) ** 0.5,
        gathers * RATES.gather_cycles + unpacked * RATES.unpack_cycles / occupancy.issue_share,
    )
    step = launch.step_cycles(busy, plan.by_tma, 2 if gathers else tiling.stages, occupancy.active)
    store_rate = RATES.fragment_store_bytes_per_cycle
    if tiling.slots:  # What fits the slots is sent while the next tile is under way, if this block has one.
        stores = (max(written - staging * plan.by_tma, 0) + written / 8) / (1.5 * store_rate)
    else:
        stores = outputs * max(plan.result_bytes, 4) / store_rate
    ends = stores + RATES.tile_fetch_cycles * (not plan.by_tma)
    tile = launch.overlapped(fetches * step + ends / occupancy.active, written / RATES.dram_bytes_per_cycle)
    each_call = (packed and not constant for packed, constant in zip(plan.packed, plan.constant))
    packs = [extents["b"] * extents[x] * extents["k"] * size for x, packed in zip("mn", each_call) if packed]
    packs += [extents["b"] * extents["m"] * extents["n"] * tiling.parts * plan.result_bytes // 2] * plan.split
    packing = sum(RATES.extra_kernel_cycles + 2 * n / (RATES.pack_bytes_per_cycle * target.cores) for n in packs)
    return float(occupancy.turns * tile + RATES.tile_fetch_cycles + packing)
