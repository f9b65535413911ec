"""What decides a kernel's time on a GPU: coalescing, bank conflicts, traffic, occupancy, and waves of blocks.

The units of a multiprocessor work at once, one store's fetch under another's arithmetic. So the stores' demands on each
unit are added up, the kernel's time follows from the sums, and the stores share it.
"""

from itertools import chain, repeat
from math import inf, log2, prod
from typing import NamedTuple

from sketchtune.analysis import launch, warp
from sketchtune.analysis.kernel_work import KernelWork, StoreWork, Transfer
from sketchtune.cost_model.feature import Feature
from sketchtune.ir import dtypes, ops
from sketchtune.ir.instructions import INSTRUCTIONS, WARP
from sketchtune.target import Target
from sketchtune.target.cuda import RATES

ACCESSES = "write", "read1", "read2"  # described one by one: the write, and the two reads that cost the most

# What the compiler makes of a store. These are round guesses.
MATH_OPERATIONS = 8  # in exp, or in a division
LOOP_OPERATIONS = 3  # in each iteration that is not unrolled away
SPARE_REGISTERS = 24  # for addresses and counters

# Fitted together with `RATES`, to the times of 423 sampled float32 candidates on an H100, and rounded.
ADDRESS_OPERATIONS = 5  # for each access to global memory; digits and conditions in it are mostly hoisted
FETCH_TRIPS = 3  # that one operand's copy to shared memory costs with its barriers, if there is no pipeline
OVERLAP = 2.2  # the units' times add up as this norm: 1 would be their sum, and infinity the longest
TMA_OVERLAP = 6  # that norm where TMA fetches; set by the times of some float16 products at 4096^3
# How the steps of a pipeline on tensor cores overlap, fitted by eye together with the tensor cores' `RATES`.
TMA_HELD_STEPS = 2.1  # for which a slot that TMA filled is in use: it is freed only during the next step
LOCKSTEP = 0.2  # the share of the multiplying that is lost where the same threads fetch, and meet at barriers


class Occupancy(NamedTuple):
    """How the blocks of a launch fill the busiest multiprocessor."""

    turns: int  # the blocks that it runs in all
    warps: int  # in a block
    resident: int  # the blocks that fit it at once
    active: int  # the blocks that it runs at once
    waves: int  # the rounds in which it runs them all

    @property
    def issue_share(self) -> float:
        """The share of cycles in which a scheduler has a warp that is ready."""
        warps = self.active * self.warps
        return warps / (warps + RATES.schedulers * 0.4) * min((warps + 1) / (RATES.schedulers + 1), 1)

    @property
    def tensor_core_share(self) -> float:
        """The share of the tensor cores in use. Each scheduler has one, which one warp keeps busy."""
        return min(self.active * self.warps / RATES.schedulers, 1)


class KernelUsage(NamedTuple):
    """What a kernel takes of a multiprocessor."""

    occupancy: Occupancy
    registers: int  # that a thread would need, whether or not it gets them
    spills: bool
    has_fragments: bool
    by_tma: bool


class Demand(NamedTuple):
    """What one block asks of its multiprocessor."""

    instructions: float = 0  # of each warp
    wavefronts: float = 0  # the cycles of the L1 cache or of shared memory
    products: float = 0  # the cycles of the tensor cores
    l2_bytes: float = 0
    dram_bytes: float = 0  # of all blocks, for each multiprocessor
    trips: float = 0  # to global memory, that a thread waits for one after another
    shuffles: float = 0


class Traffic(NamedTuple):
    """The memory traffic of one access. Figures are for one thread, unless their comment says otherwise."""

    requests: float = 0
    wavefronts: float = 0  # that its warp takes
    l2_bytes: float = 0  # for each block, with a written byte counted `l2_write_cost` times
    dram_bytes: float = 0  # in all
    width: int = 0
    coalescing: float = 0  # bytes moved for each that is used
    conflicts: float = 0  # cycles taken for each that the bytes need
    is_global: bool = False


def describe(work: KernelWork, target: Target) -> list[tuple[list[Feature], float]]:
    """For each store of one kernel: its features, and its share of the estimated time."""
    kernel = _usage(work, target)
    rows, demands = zip(*(_store(store, kernel, target) for store in work.stores))
    total, alone = Demand(*map(sum, zip(*demands))), [_cycles(kernel, demand) for demand in demands]
    seconds = RATES.launch_seconds + _cycles(kernel, total) / RATES.hertz
    _, warps, resident, active, waves = kernel.occupancy
    occupancy = active * warps * WARP / target.limits.threads_per_multiprocessor
    common: list[Feature] = [
        ("blocks", work.blocks, "The blocks in the kernel's grid."),
        ("threads", work.threads, "The threads in a block."),
        ("virtual_threads", work.virtual_threads, "The virtual threads in a thread."),
        ("shared_bytes", work.shared_bytes, "The shared memory of a block."),
        ("registers", kernel.registers, "The registers that a thread needs, whether or not it gets them."),
        ("spills", kernel.spills, "1 if a thread needs more registers than it gets."),
        ("resident_blocks", resident, "The blocks that fit a multiprocessor at once."),
        ("occupancy", 64 * occupancy, "The share of a multiprocessor's thread slots in use, in 64ths."),
        ("waves", waves, "The rounds of resident blocks that the busiest multiprocessor runs."),
        ("wave_fill", 64 * (work.blocks / (waves * resident * target.cores)), "How full the waves are, in 64ths."),
        ("partial_warp", work.threads % WARP, "The threads in a block's last warp, if that is not whole."),
    ]
    return [([*common, *row], seconds * own / sum(alone)) for row, own in zip(rows, alone)]


def _cycles(kernel: KernelUsage, demand: Demand) -> float:
    """The cycles that the busiest multiprocessor takes to meet this demand of each of its blocks."""
    turns, warps, *_, waves = occupancy = kernel.occupancy
    issuing = demand.instructions * warps / RATES.schedulers / occupancy.issue_share
    products = demand.products / occupancy.tensor_core_share
    l2, dram = turns * demand.l2_bytes / RATES.l2_read_bytes_per_cycle, demand.dram_bytes / RATES.dram_bytes_per_cycle
    waiting = waves * (demand.trips * RATES.load_cycles + demand.shuffles * RATES.shuffle_cycles)
    times = turns * issuing, turns * demand.wavefronts, turns * products, max(l2, dram), waiting
    norm = TMA_OVERLAP if kernel.by_tma else OVERLAP
    return float(sum(time**norm for time in times) ** (1 / norm))


def _usage(work: KernelWork, target: Target) -> KernelUsage:
    limits, wanted = target.limits, work.local_bytes // warp.BANK_BYTES + SPARE_REGISTERS
    warps, turns = -(-work.threads // WARP), -(-work.blocks // target.cores)
    given = max(min(wanted, limits.registers_per_thread, limits.registers // (warps * WARP)), 1)
    resident = max(launch.resident_blocks(work.threads, given, work.shared_bytes, target), 1)
    occupancy = Occupancy(turns, warps, resident, min(resident, turns), -(-turns // resident))
    has_fragments, by_tma = any(store.lanes > 1 for store in work.stores), any(store.by_tma for store in work.stores)
    return KernelUsage(occupancy, wanted, wanted > given, has_fragments, by_tma)


def _store(store: StoreWork, kernel: KernelUsage, target: Target) -> tuple[list[Feature], Demand]:
    turns, warps, *_, waves = kernel.occupancy
    iterations = store.unrolled * store.rolled / store.lanes
    traffic = [_traffic(transfer, kernel, target) for transfer in store.transfers]
    traffic[1:] = sorted(traffic[1:], key=lambda one: -one.wavefronts)
    requests, wavefronts, l2_bytes, dram_bytes, *_ = map(sum, zip(*traffic))
    math = sum(name in ops.MATH or name == "div" for name in store.operations)
    fused = min(store.operations.count("mul"), store.operations.count("add"))
    work = len(store.operations) - fused + MATH_OPERATIONS * math
    addressing = ADDRESS_OPERATIONS * sum(one.requests for one in traffic if one.is_global)
    issued = iterations * (work + store.guards / 4) + requests + addressing + LOOP_OPERATIONS * store.rolled + 1

    loads = max((one.requests for one in traffic[1:] if one.is_global), default=0)
    trips = 1 + loads / RATES.loads_in_flight if loads else 0
    if loads and store.fetches:
        trips = (1 + store.fetches * FETCH_TRIPS / max(store.stages - 1, 0.5)) / 2
    demand = Demand(issued, wavefronts * warps, 0, l2_bytes, dram_bytes / target.cores, trips, log2(store.sharing))
    if store.instruction:
        demand = _on_tensor_cores(store, kernel)
    elif store.by_tma:
        moved = iterations * store.transfers[0].itemsize
        # One trip only: `_on_tensor_cores` charges the waits for TMA to the products.
        demand = Demand(1, moved / RATES.l1_bytes_per_cycle, 0, moved, demand.dram_bytes, 1)
    elif store.slots:
        demand = demand._replace(wavefronts=demand.wavefronts / (1 + store.slots), l2_bytes=l2_bytes / 2)

    row: list[Feature] = [
        ("iterations", iterations, "How often a thread runs the store."),
        ("unrolled_iterations", store.unrolled, "The iterations of the loops that become straight-line code."),
        ("rolled_iterations", store.rolled, "The iterations of the loops that stay loops."),
        ("store_threads", store.threads, "The iterations of the thread loops around the store."),
        ("auto_unroll", store.auto_unroll, "The steps that the unroll pragma around the store allows."),
        ("stages", store.slots or store.stages, "The stages of the pipeline around the store, or its slots for TMA."),
        ("reducing_threads", store.sharing, "The threads that write one element together, as in a shuffled sum."),
        ("arithmetic", work, "The arithmetic instructions in one iteration; a multiply-add is one."),
        ("math_calls", math, "The divisions and math functions in one iteration."),
        ("guards", store.guards, "The conditions in the guard of the store's block."),
        ("irregularities", store.irregularities, "The conditions and non-affine indices in its accesses."),
        ("instructions", 16 * issued / iterations, "The instructions that a thread issues in 16 iterations."),
        ("wavefronts", 16 * wavefronts / iterations, "A warp's cycles of L1 or shared memory in 16 iterations."),
        ("all_instructions", turns * demand.instructions * warps, "Warp instructions on the busiest multiprocessor."),
        ("l2_bytes", turns * demand.l2_bytes, "The busiest multiprocessor's traffic with L2, with writes weighted."),
        ("dram_bytes", demand.dram_bytes, "The traffic with device memory, for each multiprocessor."),
        ("trips", waves * demand.trips, "The busiest multiprocessor's waits in a row for global memory."),
        ("tensor_core_cycles", turns * demand.products, "The cycles of the busiest multiprocessor's tensor cores."),
    ]
    for role, one in zip(ACCESSES, chain(traffic, repeat(Traffic()))):
        row += [
            (f"{role}_requests", 64 * one.requests / iterations, "A thread's requests to memory in 64 iterations."),
            (f"{role}_l2_bytes", one.l2_bytes, "The bytes that a block moves to or from L2, with writes weighted."),
            (f"{role}_width", one.width, "The elements that a thread moves in one request."),
            (f"{role}_coalescing", 4 * one.coalescing, "The bytes of global memory moved for every 4 that are used."),
            (f"{role}_conflicts", 4 * one.conflicts, "Cycles of shared memory for every 4 without bank conflicts."),
        ]
    return row, demand


def _on_tensor_cores(store: StoreWork, kernel: KernelUsage) -> Demand:
    """The demand of a matrix instruction, which reads its shared operands each time and waits for each fetch."""
    pattern = INSTRUCTIONS[store.instruction].pattern
    each, size = prod(pattern.sizes.values()), dtypes.itemsize(pattern.a.dtype)
    own = store.unrolled * store.rolled / each
    read = sum(prod(map(pattern.size, operand.axes)) for operand in pattern.operands if operand.scope == "shared")
    rate = RATES.wgmma_bytes_per_cycle * (RATES.mma_share if store.lanes == WARP else 1)
    cycles = own * store.threads * each * size / rate
    if store.fetches:
        cycles = store.fetches * _step_cycles(cycles / store.fetches, store, kernel.occupancy.active)
    return Demand(own, own * store.threads * read * size / RATES.l1_bytes_per_cycle, cycles)


def _step_cycles(busy: float, store: StoreWork, active: int) -> float:
    """The cycles from one fetch of a tensor-core pipeline to the next, where the work alone takes `busy` of them."""
    if store.by_tma:
        waiting = (RATES.tile_fetch_cycles + TMA_HELD_STEPS * busy) / (store.stages * active)
    else:
        busy, waiting = busy * (1 + LOCKSTEP / active), RATES.tile_fetch_cycles / (max(store.stages - 1, 1) * active)
    return max(busy, waiting) + min(busy, waiting) / 4


def _traffic(transfer: Transfer, kernel: KernelUsage, target: Target) -> Traffic:
    if not (one := transfer.request):
        return Traffic(transfer.elements, transfer.elements) if kernel.spills or transfer.is_indexed else Traffic()
    requests, least = transfer.elements / one.width, one.width * transfer.itemsize / 8
    if transfer.scope == "shared":
        needed = -(-one.used // launch.LINE_BYTES)
        conflicts = needed if kernel.has_fragments else one.conflicts  # The tensor cores' tiles are swizzled.
        return Traffic(requests, requests * max(conflicts, least), width=one.width, conflicts=conflicts / needed)
    asked, distinct = requests * one.moved * kernel.occupancy.warps, transfer.block_bytes
    # The L1 cache serves what a block reads again, if that fits. Stores go straight through.
    held = distinct * kernel.occupancy.resident
    if not transfer.write and held <= target.l1_bytes:
        l2_bytes = 0 if transfer.is_repeat else min(asked, distinct)
    else:
        l2_bytes = asked * (RATES.l2_write_cost if transfer.write else 1)
    from_l2 = min(transfer.all_bytes, held * target.cores if transfer.is_repeat else inf) <= target.l2_bytes // 2
    wavefronts, dram_bytes = requests * max(one.lines, least), 0 if from_l2 else transfer.all_bytes
    return Traffic(requests, wavefronts, l2_bytes, dram_bytes, one.width, one.moved / one.used, 0, is_global=True)
