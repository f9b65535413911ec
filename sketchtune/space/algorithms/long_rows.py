"""Cutting long reductions into parts, so that threads share them, or so that a part stays in a cache."""

from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.dependence import used_vars
from sketchtune.schedule.primitives.formulas import Formula, formulas, size
from sketchtune.schedule.primitives.weighted_sums import weighted_sums
from sketchtune.schedule.sampling import divisors
from sketchtune.schedule.schedule import Schedule
from sketchtune.space import masked, patterns
from sketchtune.space.branching import branch, pass_over
from sketchtune.target import Target

# Lengths of a softmax's chunk, in order of preference: a few rows of it fit L1, and merging costs little beside it.
CHUNKS = (1024, *range(1008, 511, -16), *range(1040, 2049, 16))
MIN_CHUNKS_PER_CORE = 4  # with fewer, a thread has hardly more work than it takes to wake it
TILE_VECTORS = 16  # the outputs of a good register tile; a thread with fewer waits for its own additions
MIN_WORK_PER_CORE = 1 << 16  # multiplications: a few microseconds, which pays for one more stage
MIN_TERMS_PER_PART = 256  # joining the parts then costs under a percent
MOST_PARTS_PER_CORE = 8  # tried in search of parts of equal length
TURN = 1 << 15  # multiplications in a thread's turn at masked terms; turns of a quarter of that cost a fifth more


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
    Masked terms are dealt to the parts in turns, so that each gets its share of those that count.
    """
    known, flow = formulas(sch.func.root).values(), dataflow(sch.func.root)
    dealt = {formula for formula in known if masked.would_save(formula.block.definition, flow)}
    narrow = [formula for formula in known if _starves_threads(formula, formula in dealt, target)]
    if not narrow:
        return pass_over(sch, "every long reduction has outputs enough for the threads, or runs along memory")
    results: list[Schedule] = []
    with branch(sch, results) as shared:
        for formula in narrow:
            loops = shared.get_loops(block := shared.find(formula.block))
            longest = max(patterns.with_role(shared, loops, "reduce"), key=lambda loop: loop.value.extent)
            outside, extent = loops[: loops.index(longest)], longest.value.extent
            if formula in dealt:
                shared.skip_zero_terms(block)  # now, so that an empty row keeps one term, and not one in each part
                turn = max(TURN * extent // (size(formula.spatial) * size(formula.reduced)), 1)
                turns, part, _ = shared.split(longest, [None, target.cores, 1 << (turn.bit_length() - 1)])
                outside.append(turns)
            else:
                part, _ = shared.split(longest, [_parts(extent, target.cores), None])
            if outside:
                shared.reorder(part, *outside)
            shared.rfactor(part, 0)
    return [*results, sch]


def _starves_threads(formula: Formula, is_masked: bool, target: Target) -> bool:
    """A reduction along memory counts only if it is masked: the rule for vector accumulators shares it in halves."""
    if not formula.reduced or target.cores == 1:
        return False
    outputs, longest = size(formula.spatial), max(var.extent for var in formula.reduced)
    operands = patterns.inputs(formula.block.definition)
    largest = max(operands, key=lambda access: size(used_vars(access)), default=None)
    is_along = largest and patterns.offset(largest).coefficient(formula.reduced[-1]) == 1
    most_outputs = TILE_VECTORS * target.vector_bytes * target.cores // formula.buffer.itemsize
    return (
        (is_masked and outputs < 2 * target.cores if is_along else outputs <= most_outputs)
        and outputs * size(formula.reduced) >= MIN_WORK_PER_CORE * target.cores
        and longest >= MIN_TERMS_PER_PART * target.cores
    )


def _parts(extent: int, cores: int) -> int:
    """Choose a count that divides the extent and loads the cores most evenly, or else one part for each core."""
    even = [count for count in divisors(extent) if cores <= count <= MOST_PARTS_PER_CORE * cores]
    return min(even, key=lambda count: -count % cores / count, default=cores)
