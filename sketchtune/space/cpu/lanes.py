"""Reductions along memory: each lane of a few vectors keeps a partial result, and threads keep their own too."""

from itertools import pairwise

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses, writes
from sketchtune.ir.annotations import PAIRWISE
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import patterns, tiling
from sketchtune.space.branching import attempt, branch, pass_over
from sketchtune.space.normal_form import TINY
from sketchtune.space.postprocess import blocks
from sketchtune.target import Target

LANES = "sketchtune.lanes"  # on a reduction: how many partial results to keep for a row, and how many rows at once

VECTORS = (1, 2, 4, 8)  # eight hide the latency of two pipelined units; fewer are quicker to add up at the end
MIN_TERMS_PER_THREAD = 4096  # about a microsecond of work, the cost of waking a thread
ACCUMULATORS = 0.5  # the share of the registers that siblings' partial results may take; operands need the rest
FINISH_CYCLES = 24  # adding up the lanes of a vector

# Where rows share an operand: vectors for each row and rows at once, and how likely each pair is drawn. More rows load
# that operand less often, but past four the prefetcher has too many streams to follow.
SHARING = {(2, 4): 0.4, (1, 8): 0.2, (4, 2): 0.2, (1, 4): 0.1, (8, 1): 0.1}


def vector_accumulators(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    at = sch.cursor(block)
    if not patterns.is_plain_reduction(at) or not efficiency(at.definition, target):
        return pass_over(sch, "it is no untouched reduction whose last axis runs along memory for a vector or more")
    definition, results = at.definition, list[Schedule]()
    width, terms = _width(definition, target), patterns.size(definition, True)
    usual = usual_count(definition, target)
    options = {(usual, 1): 0.7, (max(usual // 2, width), 1): 0.3}
    if row := _sharing_axis(definition):
        outputs = len(writes(definition))
        most = max(int(target.vector_registers * ACCUMULATORS) // outputs, 1)
        fitting = {
            (v * width, min(rows, most // v)): p
            for (v, rows), p in SHARING.items()
            if v * width <= usual and rows <= row.extent
        }
        options = fitting or options
    tile = sch.sample_tuple(list(options), list(options.values()))
    if patterns.size(definition, False) < 2 * target.cores and terms >= MIN_TERMS_PER_THREAD * target.cores:
        with branch(sch, results) as shared:
            outermost = tiling.fuse_reduction(shared, block) if _is_dense(definition) else _longest(shared, block)
            share, _ = shared.split(outermost, [target.cores, None])
            partial = shared.rfactor(share, -1)
            shared.annotate(partial, LANES, [tile[0], 1])
    sch.annotate(block, LANES, tile)
    if len(writes(definition)) > 1:  # placed under a reader of one of the siblings, it would compute them all again
        sch.annotate(block, patterns.TILED, "S")
    return [*results, sch]


def usual_count(definition: Definition, target: Target) -> int:
    """How many partial results to keep: as many vectors as each then gets terms, which balances the two steps."""
    width, terms = _width(definition, target), patterns.size(definition, True)
    fitting = [vectors for vectors in VECTORS if vectors * len(writes(definition)) <= VECTORS[-1]]
    return width * max((vectors for vectors in fitting if vectors * vectors * width <= terms), default=1)


def efficiency(definition: Definition, target: Target) -> float:
    """The share of the multiply-add peak within reach this way; 0 if no reduction axis runs along memory."""
    operands = {patterns.offset(access) for access in patterns.inputs(definition)}
    if not (stage.commutes(definition) and stage.is_complete(definition)):
        return 0
    last, width = [axis.var for axis in definition.axes if axis.reduce][-1], _width(definition, target)
    terms = patterns.size(definition, True)
    steps = [position.coefficient(last) for position in operands]
    if 1 not in steps or (terms if _is_dense(definition) else last.extent) < width:
        return 0
    loads = sum(1 if step in (0, 1) else 2 * width for step in steps)
    return 1 / (max(loads, 1) + 2 * FINISH_CYCLES * width / terms)


def split_accumulators(sch: Schedule, target: Target) -> None:
    for block in blocks(sch, lambda definition: LANES in definition.attrs):
        count, rows = sch.get(block).definition.attrs[LANES]
        sch.unannotate(block, LANES)
        with attempt(sch):
            _keep_partials(sch, block, count, rows)


def _keep_partials(sch: Schedule, block: BlockRV, count: int, rows: int) -> None:
    own = patterns.own_loops(sch, block)
    reducing = patterns.with_role(sch, own, "reduce")
    spatial = [loop for loop in own if loop not in reducing]
    if not reducing:
        return
    axis = _sharing_axis(sch.get(block).definition) if rows > 1 else None
    moving = [loop for loop in spatial if axis and loop.value in sch.get(block).axis_values[axis].vars]
    together = []
    if moving and sch.get(moving[-1]).extent >= rows:
        position = spatial.index(moving[-1])
        spatial[position], *together = sch.split(moving[-1], [None, rows])
    if own != spatial + reducing:
        sch.reorder(*spatial, *together, *reducing)
    run, found = [reducing.pop()], accesses((sch.get(block),))
    while reducing and patterns.are_contiguous(found, sch.get(reducing[-1]).var, sch.get(run[0]).var):
        run.insert(0, reducing.pop())
    loop = tiling.fuse(sch, run)
    if sch.get(loop).extent > count or reducing:
        partial = sch.rfactor(sch.split(loop, [None, min(count, sch.get(loop).extent)])[1], -1)
        if any(outer.value.extent > 1 for outer in spatial) or together:
            sch.compute_at(partial, patterns.own_loops(sch, block)[len(spatial) - 1])
            own = patterns.own_loops(sch, partial)
            lane, *others = patterns.with_role(sch, own, "spatial") or own
            sch.reorder(*(loop for loop in own if loop not in (lane, *others)), *others, lane)
            for other in others:
                sch.unroll(other)
        for short in patterns.with_role(sch, patterns.own_loops(sch, partial), "reduce")[1:]:
            if sch.get(short).extent <= TINY:
                sch.unroll(short)
        with attempt(sch):
            sch.vectorize(sch.get_loops(partial)[-1])
    sch.annotate(sch.get_loops(block)[-1], PAIRWISE, 1)


def _sharing_axis(definition: Definition) -> Var | None:
    """The last spatial axis whose rows all read the same terms of some operand, as a matrix's rows do the vector's."""
    reduced = {axis.var for axis in definition.axes if axis.reduce}
    operands = [used for used in map(patterns.used_vars, patterns.inputs(definition)) if used & reduced]
    spatial = [axis.var for axis in definition.axes if not axis.reduce and axis.var.extent > 1]
    return next((var for var in reversed(spatial) if any(var not in used for used in operands)), None)


def _width(definition: Definition, target: Target) -> int:
    return target.vector_bytes // writes(definition)[0].itemsize


def _is_dense(definition: Definition) -> bool:
    """Whether the reduction axes together step through every operand as one axis would."""
    axes = [axis.var for axis in definition.axes if axis.reduce]
    found = patterns.inputs(definition)
    return all(patterns.are_contiguous(found, outer, inner) for outer, inner in pairwise(axes))


def _longest(sch: Schedule, block: BlockRV) -> LoopRV:
    return max(patterns.with_role(sch, sch.get_loops(block), "reduce"), key=lambda loop: loop.value.extent)
