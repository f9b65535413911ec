"""What decides a kernel's time on a GPU: coalescing, bank conflicts, traffic, occupancy, and waves of blocks.

The units of a multiprocessor work at once, one store's fetch under another's arithmetic. So the stores' demands on each
unit are added up, the kernel's time follows from the sums, and the stores share it.
"""

from collections.abc import Sequence
from itertools import chain, repeat
from math import log2, prod
from typing import NamedTuple

from sketchtune.analysis import launch
from sketchtune.analysis.access import Access
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.launch import bound_loops, bound_to
from sketchtune.builder.flatten_buffers import strides_of
from sketchtune.cost_model import warp
from sketchtune.cost_model.feature import Feature
from sketchtune.cost_model.footprint import footprint
from sketchtune.cost_model.stores import PlacedStore
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import INSTRUCTION
from sketchtune.ir.index import Var
from sketchtune.ir.instructions import INSTRUCTIONS, WARP
from sketchtune.ir.stmt import Block, For, Stmt, walk
from sketchtune.target import Target
from sketchtune.target.cuda import RATES

ACCESSES = "write", "read1", "read2"  # described one by one: the write, and the two reads that cost the most

# What the compiler makes of a store. These are round guesses.
MATH_OPERATIONS = 8  # in exp, or in a division
LOOP_OPERATIONS = 3  # in each iteration that is not unrolled away
COMPILER_UNROLL = 16  # iterations that the compiler unrolls unasked
SPARE_REGISTERS = 24  # for addresses and counters
FRAGMENT_RUN = 2  # neighbours in a row that a lane holds

# Fitted together with `RATES`, to the times of 423 sampled float32 candidates on an H100, and rounded.
ADDRESS_OPERATIONS = 5  # for each access to global memory; digits and conditions in it are mostly hoisted
FETCH_TRIPS = 3  # that one operand's copy to shared memory costs with its barriers, if there is no pipeline
OVERLAP = 2.2  # the units' times add up as this norm: 1 would be their sum, and infinity the longest
TMA_OVERLAP = 6  # that norm where TMA fetches; set by the times of some float16 products at 4096^3
# Rows in registers have not been timed, so they rank just behind the same kernel without, and are tried right after it.
UNTIMED = 1.02


class KernelUsage(NamedTuple):
    """What a kernel takes of a multiprocessor."""

    shape: launch.LaunchShape
    occupancy: launch.Occupancy
    shared: int  # bytes
    registers: int  # that a thread would need, whether or not it gets them
    spills: bool
    lanes: int  # that hold a fragment together; 1 if it has none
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


class BlockLoops(NamedTuple):
    """A store's loops within a block, from the innermost."""

    tile: list[For]  # the loops that become straight-line code
    rolled: list[For]
    threads: list[For]
    lanes: int  # the threads that share a fragment's loops among them, though none of these is bound


def describe(stores: Sequence[PlacedStore], target: Target) -> list[tuple[list[Feature], float]]:
    """For each store of one kernel: its features, and its share of the estimated time."""
    kernel = _kernel(stores[0].nest, target)
    rows, demands = zip(*(_store(store, kernel, target) for store in stores))
    total, alone = Demand(*map(sum, zip(*demands))), [_cycles(kernel, demand) for demand in demands]
    seconds = RATES.launch_seconds + _cycles(kernel, total) / RATES.hertz
    seconds *= UNTIMED if any(launch.KEEP_ROWS in loop.attrs for loop in bound_loops((stores[0].nest,), "")) else 1
    shape, (_, warps, resident, active, waves) = kernel.shape, kernel.occupancy
    occupancy = active * warps * WARP / target.limits.threads_per_multiprocessor
    common: list[Feature] = [
        ("blocks", shape.blocks, "The blocks in the kernel's grid."),
        ("threads", shape.threads, "The threads in a block."),
        ("virtual_threads", shape.virtual_threads, "The virtual threads in a thread."),
        ("shared_bytes", kernel.shared, "The shared memory of a block."),
        ("registers", kernel.registers, "The registers that a thread needs, whether or not it gets them."),
        ("spills", kernel.spills, "1 if a thread needs more registers than it gets."),
        ("resident_blocks", resident, "The blocks that fit a multiprocessor at once."),
        ("occupancy", 64 * occupancy, "The share of a multiprocessor's thread slots in use, in 64ths."),
        ("waves", waves, "The rounds of resident blocks that the busiest multiprocessor runs."),
        ("wave_fill", 64 * (shape.blocks / (waves * resident * target.cores)), "How full the waves are, in 64ths."),
        ("partial_warp", shape.threads % WARP, "The threads in a block's last warp, if that is not whole."),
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


def _kernel(nest: Stmt, target: Target) -> KernelUsage:
    shape, limits, shared = launch.launch(nest), target.limits, launch.shared_bytes(nest)
    wanted = launch.local_bytes(nest) // warp.BANK_BYTES + SPARE_REGISTERS
    warps = -(-shape.threads // limits.warp_size)
    given = max(min(wanted, limits.registers_per_thread, limits.registers // (warps * limits.warp_size)), 1)
    resident = max(launch.resident_blocks(shape.threads, given, shared, target), 1)
    lanes = max((launch.lanes_of(buffer.scope) for buffer in launch.storage(nest)), default=1)
    by_tma = any(isinstance(loop, For) and launch.TMA_LOADS in loop.attrs for loop in walk((nest,)))
    occupancy = launch.occupancy(shape.blocks, shape.threads, resident, target)
    return KernelUsage(shape, occupancy, shared, wanted, wanted > given, lanes, by_tma)


def _store(store: PlacedStore, kernel: KernelUsage, target: Target) -> tuple[list[Feature], Demand]:
    turns, warps, *_, waves = kernel.occupancy
    loops, written = _loops(store), used_vars(store.accesses[0])
    iterations = _product(loops.tile) * _product(loops.rolled) / loops.lanes
    traffic = [_traffic(store, access, kernel, loops, target) for access in store.accesses]
    traffic[1:] = sorted(traffic[1:], key=lambda one: -one.wavefronts)
    requests, wavefronts, l2_bytes, dram_bytes = (sum(one[column] for one in traffic) for column in range(4))
    math = sum(name in ops.MATH or name == "div" for name in store.operations)
    fused = min(store.operations.count("mul"), store.operations.count("add"))
    work = len(store.operations) - fused + MATH_OPERATIONS * math
    guards = len(store.stmt.guard) if isinstance(store.stmt, Block) else 0
    addressing = ADDRESS_OPERATIONS * sum(one.requests for one in traffic if one.is_global)
    issued = iterations * (work + guards / 4) + requests + addressing + LOOP_OPERATIONS * _product(loops.rolled) + 1

    stages = max((loop.attrs.get(launch.PIPELINE_STAGES, 1) for loop in store.loops), default=1)
    sharing = prod(loop.extent for loop in loops.threads if loop.var not in written)
    loads = max((one.requests for one in traffic[1:] if one.is_global), default=0)
    trips = 1 + loads / RATES.loads_in_flight if loads else 0
    if loads and sharing == 1 and store.accesses[0].buffer.scope.startswith("shared"):
        fetches = _product([loop for loop in store.loops[store.allocated_at[0] :] if not loop.thread])
        trips = (1 + fetches * FETCH_TRIPS / max(stages - 1, 0.5)) / 2
    demand = Demand(issued, wavefronts * warps, 0, l2_bytes, dram_bytes / target.cores, trips, log2(sharing))
    if name := next((loop.attrs[INSTRUCTION] for loop in store.loops if INSTRUCTION in loop.attrs), None):
        demand = _on_tensor_cores(store, name, kernel)
    elif any(launch.TMA_LOADS in loop.attrs for loop in store.loops):
        moved = iterations * store.accesses[0].buffer.itemsize
        # One trip only: `_on_tensor_cores` charges the waits for TMA to the products.
        demand = Demand(1, moved / RATES.l1_bytes_per_cycle, 0, moved, demand.dram_bytes, 1)
    elif slots := max((loop.attrs.get(launch.STORE_SLOTS, 0) for loop in store.loops), default=0):
        demand, stages = demand._replace(wavefronts=demand.wavefronts / (1 + slots), l2_bytes=l2_bytes / 2), slots

    row: list[Feature] = [
        ("iterations", iterations, "How often a thread runs the store."),
        ("unrolled_iterations", _product(loops.tile), "The iterations of the loops that become straight-line code."),
        ("rolled_iterations", _product(loops.rolled), "The iterations of the loops that stay loops."),
        ("store_threads", _product(loops.threads), "The iterations of the thread loops around the store."),
        ("auto_unroll", store.auto_unroll, "The steps that the unroll pragma around the store allows."),
        ("stages", stages, "The stages of the pipeline around the store, or its staging slots for TMA."),
        ("reducing_threads", sharing, "The threads that write one element together, as in a cross-thread reduction."),
        ("arithmetic", work, "The arithmetic instructions in one iteration; a multiply-add is one."),
        ("math_calls", math, "The divisions and math functions in one iteration."),
        ("guards", guards, "The conditions in the guard of the store's block."),
        ("irregularities", sum(map(_irregularities, store.accesses)), "Conditions and non-affine indices in accesses."),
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


def _loops(store: PlacedStore) -> BlockLoops:
    # A copy that binds threads again is run once by all of them, not by each.
    threads = list({loop.thread: loop for loop in reversed(store.loops) if bound_to(loop, "threadIdx")}.values())
    used = frozenset[Var]().union(*map(used_vars, store.accesses))
    virtual = [loop for loop in store.loops if bound_to(loop, "vthread") and loop.var in used]
    own = [loop for loop in store.loops if not loop.thread]
    lanes = max(launch.lanes_of(access.buffer.scope) for access in store.accesses)
    straight = _unrolled(own, max(store.auto_unroll, COMPILER_UNROLL) * lanes)
    return BlockLoops([*own[:straight], *virtual], own[straight:], threads, lanes)


def _on_tensor_cores(store: PlacedStore, name: str, kernel: KernelUsage) -> Demand:
    """The demand of a matrix instruction, which reads its shared operands each time and waits for each fetch."""
    pattern = INSTRUCTIONS[name].pattern
    each, size = prod(pattern.sizes.values()), dtypes.itemsize(pattern.a.dtype)
    count = _product([loop for loop in store.loops if not bound_to(loop, "blockIdx")]) / each
    read = sum(prod(map(pattern.size, operand.axes)) for operand in pattern.operands if operand.scope == "shared")
    own = count / _product([loop for loop in store.loops if bound_to(loop, "threadIdx")])
    cycles = count * each * size / launch.tensor_core_rate(launch.lanes_of(pattern.c.scope))
    for loop in (loop for loop in store.loops if launch.PIPELINE_STAGES in loop.attrs):
        how = launch.TMA_LOADS in loop.attrs, loop.attrs[launch.PIPELINE_STAGES], kernel.occupancy.active
        cycles = loop.extent * launch.step_cycles(cycles / loop.extent, *how)
    return Demand(own, count * read * size / RATES.l1_bytes_per_cycle, cycles)


def _traffic(store: PlacedStore, access: Access, kernel: KernelUsage, loops: BlockLoops, target: Target) -> Traffic:
    """An access's traffic. An element moves once for the unrolled tile and the next loops that do not index it."""
    (tile, rolled, threads, _), buffer, moving = loops, access.buffer, used_vars(access)
    still = next((level for level, loop in enumerate(rolled) if loop.var in moving), len(rolled))
    elements = _product([loop for loop in tile if loop.var in moving]) * _product(rolled[still:]) / loops.lanes
    held, size = launch.storage(store.nest).get(buffer), buffer.itemsize
    if held and not buffer.scope.startswith("shared"):
        # Registers have no addresses, so an array that a rolled loop moves through is in memory too.
        in_memory = kernel.spills or (loops.lanes == 1 and _moves_within(rolled, held, moving))
        return Traffic(elements, elements) if in_memory else Traffic()
    if loops.lanes > 1:
        one = warp.of_fragment(warp.WIDEST_BYTES // size if held else FRAGMENT_RUN, size)
    else:
        vector = tile[0].var if tile and tile[0].kind == "vectorized" else None
        lanes = warp.first_warp(threads, kernel.shape, target.limits.warp_size)
        one = warp.request(access, held.strides if held else strides_of(buffer), lanes, vector)
    requests, needed, least = elements / one.width, -(-one.used // launch.LINE_BYTES), one.width * size / 8
    if held:
        conflicts = one.conflicts if kernel.lanes == 1 else needed  # The tensor cores' tiles are swizzled.
        return Traffic(requests, requests * max(conflicts, least), width=one.width, conflicts=conflicts / needed)
    in_block = [loop.var for loop in (*tile, *threads, *rolled)]
    everywhere = in_block + [loop.var for loop in store.loops if bound_to(loop, "blockIdx")]
    touched = footprint(access, everywhere, launch.SECTOR_BYTES)
    asked, distinct = requests * one.moved * kernel.occupancy.warps, touched[len(in_block)]
    # The L1 cache serves what a block reads again, if that fits. Stores go straight through.
    is_cached = not access.write and distinct * kernel.occupancy.resident <= target.l1_bytes
    l2_bytes = min(asked, distinct) if is_cached else asked * (RATES.l2_write_cost if access.write else 1)
    dram_bytes = touched[-1] if touched[-1] > target.l2_bytes // 2 else 0
    wavefronts = requests * max(one.lines, least)
    return Traffic(requests, wavefronts, l2_bytes, dram_bytes, one.width, one.moved / one.used, 0, is_global=True)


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


def _irregularities(access: Access) -> int:
    return len(access.facts) + sum(not isinstance(atom, Var) for index in access.indices for atom, _ in index.terms)


def _product(loops: Sequence[For]) -> int:
    return max(prod(loop.extent for loop in loops), 1)
