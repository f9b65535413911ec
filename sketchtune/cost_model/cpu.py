"""What decides a store's time on a CPU: its vector and register use, its traffic at each cache, and its threads."""

from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from math import prod

from sketchtune.cost_model import guards
from sketchtune.cost_model.footprint import Footprint
from sketchtune.cost_model.stores import PlacedStore
from sketchtune.ir import ops
from sketchtune.ir.index import Atom, Digit, Index, Var, ravel
from sketchtune.ir.primitives.cursor import child_blocks
from sketchtune.ir.stage import PAIRWISE
from sketchtune.ir.stmt import Block, For
from sketchtune.target import Target

LINE_BYTES = 64
ACCESSES = 3  # described one by one: the write, and the two reads that touch the most

# Round figures for a current core. They need only rank the first candidates; the trees learn what they miss.
HERTZ = 3e9
PORTS = 2  # for arithmetic, and for loads
LATENCY = 4.5  # cycles, of a floating-point add, and a little slack
OPERATIONS = dict.fromkeys(ops.MATH, 16) | {"div": 4}  # beyond the one: those of a polynomial such as exp's
LOOP_CYCLES = 0.5  # of each iteration that is not unrolled away
ENTRY_CYCLES = 2  # of entering the innermost such loop, and of each test on the way there
HIDDEN_CYCLES = 1 / 16  # of a load or store that arithmetic hides
TRANSPOSED_MOVES = 0.75  # for each element, where lowering loads four columns at once
PAIRWISE_CYCLES = 25  # of a whole loop whose terms are added up as a tree
EDGE_SHARE = 0.1  # of the tiles test their conditions; lowering spares the interior
CUT_SHARE = 0.25  # of the time of the part that a guard cuts off a tile is still spent
BYTES_PER_CYCLE = (64, 24, 8)  # into L1, L2 and L3
EXPOSED = (1 / 8, 1 / 6, 1 / 2)  # the share of that time which arithmetic does not hide
USABLE = (0.9, 0.7, 1)  # the share of each cache that data can fill and still stay
ROW_START_BYTES = 128  # what could have come in while the prefetcher finds a new row
SHARED_ROW_CYCLES = 50  # for the lines at which two threads' parts of a row meet
WAKE_SECONDS = 1e-6


def describe(store: PlacedStore, target: Target) -> tuple[list[float], float]:
    """A store's features, and an estimate of its time."""
    loops, instances = store.loops, max(store.instances, 1)
    prints = [Footprint(a, store.vars, level, LINE_BYTES) for a, level in zip(store.accesses, store.allocated_at)]
    prints[1:] = sorted(prints[1:], key=lambda footprint: -footprint.elements[-1])
    written, width = prints[0], target.vector_bytes // prints[0].itemsize

    # The tile is the innermost loops that become straight-line code; the run, those around it that accumulate.
    vector = loops[0].extent if loops and loops[0].kind == "vectorized" else 1
    tile = _unrolled(loops, store.auto_unroll)
    tile_size, vectors = _product(loops[:tile]), -(-vector // width)
    run = next((level for level in range(tile, len(loops)) if written.strides[level]), len(loops))
    run_length = _product(loops[tile:run])
    registers = -(-written.elements[tile] * vectors // vector)

    moves = [_moves(footprint, tile, vector, vectors) for footprint in prints]
    math = sum(OPERATIONS.get(name, 0) for name in store.operations)
    fused = min(store.operations.count("mul"), store.operations.count("add"))
    work = (len(store.operations) - fused + math) * tile_size * vectors / vector
    conditions = len({fact for access in store.accesses for fact in access.facts}.difference(store.accesses[0].facts))
    digits = sum(_is_irregular(a.indices, store.vars[: tile + 1]) for a in store.accesses)
    in_registers = registers < target.vector_registers and run_length > 1
    chain = LATENCY * tile_size / written.elements[tile] if run_length > 1 or tile_size > written.elements[tile] else 0
    scalar = (EDGE_SHARE * conditions + 2 * digits) * tile_size / vector
    memory = sum(moves[1:]) + (0 if in_registers else 2 * moves[0])
    cycles = max((work + scalar) / PORTS, memory / PORTS, chain) + HIDDEN_CYCLES * memory + LOOP_CYCLES
    if tile < len(loops):
        tests = sum(not fact.vars.isdisjoint(store.vars[tile:run]) for fact in store.accesses[0].facts)
        cycles += ENTRY_CYCLES * (1 + tests / 4) / loops[tile].extent + in_registers * moves[0] / run_length
    if loops and PAIRWISE in loops[0].attrs:
        cycles = PAIRWISE_CYCLES * tile_size / loops[0].extent
    active = _active(store, tile)
    compute = active * cycles * instances / tile_size

    parallel = prod(loop.extent for loop in loops if loop.kind == "parallel")
    threads = parallel / -(-parallel // target.cores) if parallel else 1
    cached = [prints[1:] if in_registers and level <= run else prints for level in range(len(loops) + 1)]
    working_set = [sum(footprint.claimed[level] for footprint in some) for level, some in enumerate(cached)]
    in_lines = [sum(footprint.bytes[level] for footprint in some) for level, some in enumerate(cached)]
    # Only L1 picks a line's set by its address within the page alone.
    caches = (working_set, target.l1_bytes), (in_lines, target.l2_bytes), (in_lines, target.l3_bytes / target.cores)
    levels = [max(sum(size <= usable * room for size in sizes) - 1, 0) for (sizes, room), usable in zip(caches, USABLE)]
    traffic = [[_traffic(footprint, loops, max(level, tile)) for level in levels] for footprint in prints]
    traffic[0] = [_traffic(written, loops, max(level, run - 1 if in_registers else tile)) for level in levels]
    totals = [sum(column) + column[0] for column in zip(*traffic)]  # what is written must also go back
    # What a thread's cache holds stays there from call to call.
    waits = [
        active * total / rate * (sizes[-1] > room * threads)
        for total, rate, (sizes, room) in zip(totals, BYTES_PER_CYCLE, caches)
    ]
    stalls, exposed = sum(waits), sum(wait * share for wait, share in zip(waits, EXPOSED))
    total_cycles = max(compute + exposed, stalls + compute / 4)
    if len(prints) == 1 and 1 < tile < len(loops) and len(child_blocks(loops[tile].body)) > 1:
        total_cycles = compute / 2  # an init, which only sets the registers of the tile that follows
    elif threads > 1 and store.allocated_at[0] == len(loops):
        total_cycles += SHARED_ROW_CYCLES * threads * _shared_rows(store, written)
    seconds = total_cycles / threads / HERTZ + WAKE_SECONDS * (parallel > 1)

    row: list[float] = [instances, len(store.operations), math, conditions, digits, _guards(store), len(loops)]
    row += [vector, 16 * vector / (vectors * width), tile_size, store.auto_unroll, registers, run_length, cycles]
    row += [parallel, 16 * threads, 256 * compute / instances, 16 * stalls / compute, 16 * sum(moves) / (work + 1)]
    row += [loops[level].extent if level < len(loops) else 0 for level in (tile, run, run + 1)]
    row += [working_set[level] for level in (tile, run, min(run + 1, len(loops)))]
    row += [256 * active, *(256 * total / instances for total in totals)]
    for number in range(ACCESSES):
        described = _access(prints[number], loops, tile, run) if number < len(prints) else [0.0] * 8
        own = (
            [moves[number], *(256 * t / instances for t in traffic[number][:2])] if number < len(prints) else [0.0] * 3
        )
        row += described + own
    return row, seconds


def _active(store: PlacedStore, tile: int) -> float:
    """The share of its time that guards leave to the busiest thread."""
    parallel = {loop.var for loop in store.loops if loop.kind == "parallel"}
    active = 1.0
    for fact in store.accesses[0].facts:
        # Only the last thread gains from the tail of the loop that they share.
        if not any(step < 0 and _is_leading(atom, parallel) for atom, step in fact.terms):
            active *= 1 - (1 - guards.share(fact)) * (1 - CUT_SHARE * bool(fact.vars & {*store.vars[:tile]}))
    return max(active, 1 / max(store.instances, 1))


def _shared_rows(store: PlacedStore, written: Footprint) -> float:
    """Into how many stretches the threads cut what each of them writes."""
    parallel = {loop.var for loop in store.loops if loop.kind == "parallel"}
    access = store.accesses[0]
    terms = ravel(access.indices, access.buffer.shape).terms
    rows = [abs(step) * (atom.hi + 1) for atom, step in terms if _is_leading(atom, parallel)]
    return written.elements[-1] / max(rows, default=written.elements[-1])


def _is_leading(atom: Atom, parallel: AbstractSet[Var]) -> bool:
    """Whether it is the digit of a parallel loop that threads get stretches of."""
    return not (atom.vars.isdisjoint(parallel) or (isinstance(atom, Digit) and atom.modulus))


def _access(footprint: Footprint, loops: Sequence[For], tile: int, run: int) -> list[float]:
    strides = [footprint.strides[level] if level < len(loops) else 0 for level in (0, tile, run)]
    reused = next((level for level in range(tile, len(loops)) if not footprint.strides[level]), len(loops))
    reuse = loops[reused].extent if reused < len(loops) else 0
    return [*strides, footprint.runs[run], footprint.bytes[run], footprint.bytes[-1], footprint.bytes[reused], reuse]


def _unrolled(loops: Sequence[For], steps: int) -> int:
    count, size = 0, 1
    for loop in loops:
        size *= 1 if loop.kind == "vectorized" else loop.extent
        if loop.kind not in ("vectorized", "unroll") and (size > steps or loop.kind != "serial"):
            break
        count += 1
    return count


def _moves(footprint: Footprint, tile: int, vector: int, vectors: int) -> float:
    """The loads or stores for one tile. Lanes that are not side by side in memory move one by one."""
    if vector > 1 and footprint.strides[0] == 1:
        return footprint.elements[tile] * vectors / vector
    if vector > 1 and footprint.elements[1] > 1 and footprint.strides[1:2] == [1]:
        return footprint.elements[tile] * TRANSPOSED_MOVES
    return footprint.elements[tile] * (2 if vector > 1 and footprint.elements[1] > 1 else 1)


def _traffic(footprint: Footprint, loops: Sequence[For], level: int) -> float:
    """The bytes that come into a cache which holds the innermost `level` loops' data, and so the next one's reuse."""
    level = min(level + 1, len(loops))
    rows = footprint.elements[level] / footprint.runs[level]
    return (footprint.bytes[level] + ROW_START_BYTES * rows) * _product(loops[level:])


def _guards(store: PlacedStore) -> int:
    return len(store.stmt.guard) if isinstance(store.stmt, Block) else 0


def _is_irregular(indices: Sequence[Index], inner: Sequence[Var]) -> bool:
    return any(not isinstance(a, Var) and not a.vars.isdisjoint(inner) for index in indices for a, _ in index.terms)


def _product(loops: Sequence[For]) -> int:
    return max(prod(loop.extent for loop in loops), 1)
