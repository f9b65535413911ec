"""Cutting long reductions into parts, so that threads share them, or so that a part stays in a cache."""

from sketchtune.schedule.primitives.formulas import Formula, formulas, size
from sketchtune.schedule.primitives.weighted_sums import weighted_sums
from sketchtune.schedule.sampling import divisors
from sketchtune.schedule.schedule import Schedule
from sketchtune.space import patterns
from sketchtune.space.branching import branch, pass_over
from sketchtune.target import Target

# Lengths of a softmax's chunk, in order of preference: a few rows of it fit L1, and merging costs little beside it.
CHUNKS = (1024, *range(1008, 511, -16), *range(1040, 2049, 16))
MIN_CHUNKS_PER_CORE = 4  # with fewer, a thread has hardly more work than it takes to wake it
TILE_VECTORS = 16  # the outputs of a good register tile; a thread with fewer waits for its own additions
MIN_WORK_PER_CORE = 1 << 16  # multiplications: a few microseconds, which pays for one more stage
MIN_TERMS_PER_PART = 256  # joining the parts then costs under a percent
MOST_PARTS_PER_CORE = 8  # tried in search of parts of equal length


def run_softmax_online(sch: Schedule, target: Target) -> list[Schedule]:
    """Offer one pass over chunks, where a second pass over a row would miss L2 or the rows are fewer than the cores."""
    root, results = sch.func.root, list[Schedule]()

    def misses_cache(top: Formula) -> bool:
        return size(top.reduced) * top.buffer.itemsize > target.l2_bytes

    def lacks_rows(top: Formula) -> bool:
        return size(top.spatial) < target.cores <= size(top.reduced) // (MIN_CHUNKS_PER_CORE * CHUNKS[0])

    tops = [
        top for top in formulas(root).values() if (misses_cache(top) or lacks_rows(top)) and weighted_sums(root, top)
    ]
    if not tops:
        return pass_over(sch, "it has no softmax whose rows are longer than L2, or long and fewer than the cores")
    with branch(sch, results) as online:
        for top in tops:
            length = next((length for length in CHUNKS if size(top.reduced) % length == 0), CHUNKS[0])
            online.online_reduce(online.find(top.block), length)
    return [*results, sch] if any(map(misses_cache, tops)) else [sch, *results]


def split_long_sums(sch: Schedule, target: Target) -> list[Schedule]:
    """Offer to give each thread a part of the terms of every reduction that has too few outputs to share.

    The parts are fixed in the trace and joined in order, so the result does not depend on how many threads run.
    """
    narrow = [formula for formula in formulas(sch.func.root).values() if _starves_threads(formula, target)]
    if not narrow:
        return pass_over(sch, "every long reduction has outputs enough for the threads, or runs along memory")
    results: list[Schedule] = []
    with branch(sch, results) as shared:
        for formula in narrow:
            loops = shared.get_loops(shared.find(formula.block))
            longest = max(patterns.with_role(shared, loops, "reduce"), key=lambda loop: loop.value.extent)
            position = loops.index(longest)
            part, _ = shared.split(longest, [_parts(longest.value.extent, target.cores), None])
            if position:
                shared.reorder(part, *loops[:position])
            shared.rfactor(part, 0)
    return [*results, sch]


def _starves_threads(formula: Formula, target: Target) -> bool:
    """A reduction along memory does not count, since the rule for vector accumulators shares it out."""
    if not formula.reduced or target.cores == 1:
        return False
    outputs, longest = size(formula.spatial), max(var.extent for var in formula.reduced)
    operands = patterns.inputs(formula.block.definition)
    largest = max(operands, key=lambda access: size(patterns.used_vars(access)), default=None)
    return (
        not (largest and patterns.offset(largest).coefficient(formula.reduced[-1]) == 1)
        and outputs * formula.buffer.itemsize <= TILE_VECTORS * target.vector_bytes * target.cores
        and outputs * size(formula.reduced) >= MIN_WORK_PER_CORE * target.cores
        and longest >= MIN_TERMS_PER_PART * target.cores
    )


def _parts(extent: int, cores: int) -> int:
    """Choose a count that divides the extent and loads the cores most evenly, or else one part for each core."""
    even = [count for count in divisors(extent) if cores <= count <= MOST_PARTS_PER_CORE * cores]
    return min(even, key=lambda count: -count % cores / count, default=cores)
