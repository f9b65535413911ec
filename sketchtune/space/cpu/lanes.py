"""Reductions along memory, in which each lane of a few vectors keeps a partial result. `partials` has their sites."""

from itertools import pairwise

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import used_vars
from sketchtune.ir.annotations import PAIRWISE, PREFETCH_DISTANCE
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns, tiling
from sketchtune.space.branching import attempt
from sketchtune.space.cpu import microkernels
from sketchtune.space.normal_form import TINY
from sketchtune.space.postprocess import blocks
from sketchtune.target import Target

LANES = "sketchtune.lanes"  # on a reduction: the partial results of a row, the rows at once, the prefetch distance


def runs_along_memory(definition: Definition, target: Target) -> bool:
    """Whether a reduction may add its terms in any order, and has a vector or more of them side by side."""
    if not (stage.commutes(definition) and stage.is_complete(definition)):
        return False
    last = [axis.var for axis in definition.axes if axis.reduce][-1]
    length = patterns.size(definition, True) if is_dense(definition) else last.extent
    steps = [patterns.offset(access).coefficient(last) for access in patterns.inputs(definition)]
    return 1 in steps and length >= patterns.lanes(definition, target)


def split_accumulators(sch: Schedule, target: Target) -> None:
    for block in blocks(sch, lambda definition: LANES in definition.attrs):
        count, rows, prefetch = sch.get(block).definition.attrs[LANES]
        sch.unannotate(block, LANES)
        with attempt(sch):
            _keep_partials(sch, block, count, rows, prefetch)


def _keep_partials(sch: Schedule, block: BlockRV, count: int, rows: int, prefetch: int) -> None:
    own = patterns.own_loops(sch, block)
    reducing = patterns.with_role(sch, own, "reduce")
    spatial = [loop for loop in own if loop not in reducing]
    if not reducing:
        return
    axis = sharing_axis(sch.get(block).definition) if rows > 1 else None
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
        serial = patterns.with_role(sch, patterns.own_loops(sch, partial), "reduce")
        for inner in [each for each in serial if sch.get(each).kind == "serial"][-1:] if prefetch else ():
            sch.annotate(inner, PREFETCH_DISTANCE, prefetch)
        with attempt(sch):
            sch.vectorize(sch.get_loops(partial)[-1])
    sch.annotate(sch.get_loops(block)[-1], PAIRWISE, 1)


def sharing_axis(definition: Definition) -> Var | None:
    """The spatial axis whose rows read the same terms of the largest operand, as a matrix's rows do the vector's."""
    reduced, spatial = set(microkernels.long_axes(definition, True)), microkernels.long_axes(definition, False)
    for access in sorted(patterns.inputs(definition), key=lambda access: -access.buffer.nbytes):
        if (used := used_vars(access)) & reduced and (rows := [var for var in spatial if var not in used]):
            return rows[-1]
    return None


def is_dense(definition: Definition) -> bool:
    """Whether the reduction axes together step through every operand as one axis would."""
    axes = [axis.var for axis in definition.axes if axis.reduce]
    found = patterns.inputs(definition)
    return all(patterns.are_contiguous(found, outer, inner) for outer, inner in pairwise(axes))
