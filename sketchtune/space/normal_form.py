"""Rewrites that put a program in a normal form, so that its speed does not depend on how it is spelt.

In that form no reduction steps over terms that cannot count, none divides an axis in an index, and each finds its
operands laid out along an axis that can be a vector.
"""

from collections.abc import Callable, Iterator

from sketchtune.analysis import quantised, stage, windows
from sketchtune.analysis.access import Access, reads, writes
from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.dataflow import Dataflow, dataflow
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Digit, Index, Var
from sketchtune.ir.stmt import Definition, definitions
from sketchtune.language.value import Value
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import child_blocks, refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import inline, intrinsics, patterns
from sketchtune.space.branching import attempt
from sketchtune.space.strides import pad_rows
from sketchtune.target import Target

MANY_PARTS = 64  # of a split axis: a last one that is nearly empty then wastes under 2%
TINY = 4  # an axis this short, such as a point's coordinates or a pixel's channels, fills no vector


def trim_windows(sch: Schedule, target: Target) -> list[Schedule]:
    """Drop the taps that only ever meet padding, and those that meet the zeros which a transposed convolution inserts.

    Outputs a stride apart meet those zeros with the same taps, so their axis is first split into steps and phases.
    """
    for block in reductions(sch, lambda definition: any(_windows(definition, _flow(sch)))):
        with attempt(sch):
            if periods := _periods(sch.get(block).definition, _flow(sch)):
                _inline_zeros(sch, block)
            for var, period in periods.items():
                _split(sch, block, var, period)
            for var, _ in list(_windows(sch.get(block).definition, _flow(sch))):
                sch.trim_axis(block, position(sch, block, var))
    return [sch]


def _windows(definition: Definition, flow: Dataflow) -> Iterator[tuple[Var, windows.Window]]:
    for axis in definition.axes:
        if axis.reduce and (window := windows.live_window(definition, axis.var, flow)):
            yield axis.var, window


def _periods(definition: Definition, flow: Dataflow) -> dict[Var, int]:
    """The spatial axes on which it depends which taps count, each with the distance at which that repeats."""
    found = {var: window.step for _, window in _windows(definition, flow) for var in window.phase.vars}
    return {axis.var: found[axis.var] for axis in definition.axes if axis.var.extent > found.get(axis.var, 1) > 1}


def _inline_zeros(sch: Schedule, block: BlockRV) -> None:
    """Inline producers until the one that inserts the zeros is gone, so that those are never stored."""
    for _ in range(windows.MAX_STAGES):
        for producer in finding.producers(sch.cursor(block)):
            if _inserts_zeros(producer.definition, _flow(sch), windows.MAX_STAGES):
                inline.try_inline(sch, sch.find(producer))


def _inserts_zeros(definition: Definition, flow: Dataflow, stages: int) -> bool:
    """Whether a stage tests a remainder, or pads the result of one that does."""
    facts = [fact for access in patterns.inputs(definition) for fact in access.facts]
    if not stages or not facts or stage.is_reduction(definition):
        return False
    tests_remainder = any(digit.modulus for fact in facts for digit in _digits(fact))
    return tests_remainder or any(_inserts_zeros(each, flow, stages - 1) for each in _producers(definition, flow))


def split_divided_axes(sch: Schedule, target: Target) -> list[Schedule]:
    """Split each axis that a reduction divides in an index, as for packed weights or for groups of heads or channels.

    The program is also offered as it was where a split may lose.
    """
    before, may_lose = sch.copy(), False
    for block in reductions(sch, lambda own: any(map(_divided_axis, (own, *_producers(own, _flow(sch)))))):
        if _is_for_an_intrinsic(sch, sch.get(block).definition, target):
            continue
        if any(map(quantised.reads_word_panels, _producers(sch.get(block).definition, _flow(sch)))):
            continue  # It scales the sums of a register tile, whose axes it must keep.
        for producer in finding.producers(sch.cursor(block)):
            if _divided_axis(producer.definition):
                inline.inline_if_free(sch, sch.find(producer), target)
        with attempt(sch):
            unsplit = sch.func
            while found := _divided_axis(definition := sch.get(block).definition):
                may_lose |= _may_lose(sch, definition, *found, target)
                _split(sch, block, *found)
            if sch.func is not unsplit:
                _put_vectors_last(sch, block)
    return [before, sch] if may_lose else [sch]


def _is_for_an_intrinsic(sch: Schedule, definition: Definition, target: Target) -> bool:
    """Whether a product divides indices only to read weights, which its intrinsic packs or reads in place."""
    divided = {access.buffer for access in patterns.inputs(definition) if any(_digits(patterns.offset(access)))}
    are_weights = divided <= constant_buffers(sch.func) or quantised.reads_word_panels(definition)
    return bool(divided) and are_weights and bool(intrinsics.fits(definition, target))


def _may_lose(sch: Schedule, definition: Definition, var: Var, factor: int, target: Target) -> bool:
    """Whether a split leaves rows too short for vectors, or reshapes the rows by which several reductions are fused."""
    dims = [dim for dim, index in enumerate(reversed(stage.element(definition) or ())) if var in index.vars]
    if 0 in dims:
        return factor < patterns.lanes(definition, target)
    return bool(dims) and sum(map(stage.is_reduction, definitions(sch.func.root.body))) > 1


def _divided_axis(definition: Definition) -> tuple[Var, int] | None:
    """An axis of which the indices take a quotient or a remainder, and the least factor that undoes one of those."""
    found = []
    for digit in (
        digit for access in patterns.inputs(definition) for index in access.indices for digit in _digits(index)
    ):
        if isinstance(var := digit.source.atom, Var):
            factor = digit.divisor if digit.divisor > 1 else digit.modulus or 1
            if 1 < factor < var.extent and (var.extent % factor == 0 or _is_long(var, factor, definition)):
                found.append((var, factor))
    return min(found, key=lambda pair: pair[1], default=None)


def _is_long(var: Var, factor: int, definition: Definition) -> bool:
    """Whether an axis of the output has so many parts that a short last one costs nothing."""
    return var.extent >= MANY_PARTS * factor and var.index in (stage.element(definition) or ())


def _digits(index: Index) -> Iterator[Digit]:
    for part in ops.subexpressions(index):
        if isinstance(part, Index):
            yield from (atom for atom, _ in part.terms if isinstance(atom, Digit))


def _split(sch: Schedule, block: BlockRV, var: Var, factor: int) -> None:
    """Split an axis. An intermediate's dimension and its readers' axes follow, if that divides no reader's index."""
    dims = [dim for dim, index in enumerate(stage.element(sch.get(block).definition) or ()) if index.atom is var]
    readers = _readers_along(sch, block, dims[0], factor) if dims else None
    sch.split_axis(block, position(sch, block, var), factor, ragged=var.extent % factor > 0)
    if readers is not None:
        with attempt(sch):
            sch.transform_layout(block, ("write", 0), _in_two(dims[0], factor))
            for reader, axis in readers.items():
                if any(axis is other.var for other in sch.get(reader).definition.axes):
                    _split(sch, sch.find(sch.get(reader)), axis, factor)


def _in_two(dim: int, factor: int) -> Callable[..., list[Value]]:
    return lambda *i: [*i[:dim], i[dim] // factor, i[dim] % factor, *i[dim + 1 :]]


def _readers_along(sch: Schedule, block: BlockRV, dim: int, factor: int) -> dict[BlockRV, Var] | None:
    """The readers that need a spatial axis split to follow a block's output. None if some could not follow."""
    (buffer, *others), found = writes(sch.get(block).definition), dict[BlockRV, Var]()
    if others or buffer not in sch.func.root.allocs:
        return None
    for reader in finding.consumers(sch.cursor(block)):
        spatial = {axis.var.index: axis.var for axis in reader.definition.axes if not axis.reduce}
        for index in (access.indices[dim] for access in _loads(reader.definition, buffer)):
            if any(_digits(index // factor)):
                var = spatial.get(index)
                if var is None or found.setdefault(BlockRV(reader.definition.identity), var) is not var:
                    return None
    return found


def _put_vectors_last(sch: Schedule, block: BlockRV) -> None:
    """Move a tiny last reduction axis before the one ahead of it, if an operand lies along that one in memory."""
    definition = sch.get(block).definition
    match [axis.var for axis in definition.axes if axis.reduce]:
        case [*_, ahead, last] if last.extent <= TINY < ahead.extent and stage.commutes(definition):
            if any(_step(access, ahead) == 1 for access in patterns.inputs(definition)):
                _swap_axes(sch, block, ahead, last)


def transpose_operands(sch: Schedule, target: Target) -> list[Schedule]:
    """Lay an operand out anew where that gives a reduction whole vectors."""
    for block in reductions(sch, lambda definition: _interleaved(definition, target)):
        with attempt(sch):
            for buffer, (dim, step) in _interleaved(sch.get(block).definition, target).items():
                _deinterleave(sch, block, buffer, dim, step)
    for block in reductions(sch, lambda definition: not stage.commutes(definition)):
        with attempt(sch):
            _put_rows_in_lanes(sch, block, target)
    return [sch]


def _interleaved(definition: Definition, target: Target) -> dict[Buffer, tuple[int, int]]:
    """The much-used operands that the last reduction axis reads a few elements apart, with its dimension and step."""
    last, found = [axis.var for axis in definition.axes if axis.reduce][-1], {}
    for access in patterns.inputs(definition) if last.extent >= patterns.lanes(definition, target) else ():
        if 1 < _step(access, last) <= TINY and patterns.reuse(definition, access) >= patterns.MIN_REUSE:
            dim = next(dim for dim, index in enumerate(access.indices) if index.coefficient(last))
            if (step := access.indices[dim].coefficient(last)) > 0 and access.buffer.shape[dim] % step == 0:
                found[access.buffer] = dim, step
    return found


def _deinterleave(sch: Schedule, block: BlockRV, buffer: Buffer, dim: int, step: int) -> None:
    """P[j, c] -> P[c, j], or X[i, 2 * k + c] -> X[i, c, k], in a copy."""

    def moved(*i: Value) -> list[Value]:
        return [*i[:dim], *([i[dim] % step] if step > 1 else []), *i[dim + 1 :], i[dim] // step]

    copy = sch.cache_read(block, reads(sch.get(block).definition).index(buffer), "global", [block])
    sch.transform_layout(copy, ("write", 0), moved)
    if step > 1:
        sch.split_axis(copy, dim, step)
    sch.reorder_axes(copy, [*(n for n in range(len(sch.get(copy).bindings)) if n != dim), dim])
    pad_rows(sch, copy)
    sch.annotate(copy, "meta_schedule.inline_rule", "disable")
    sch.annotate(copy, patterns.TILED, "S")  # so that no later rule moves it


def _put_rows_in_lanes(sch: Schedule, block: BlockRV, target: Target) -> None:
    """Transpose the product that an argmin scans: its terms must keep their order, so only its rows can be lanes."""
    at = sch.cursor(block)
    terms = {axis.var for axis in at.definition.axes if axis.reduce}
    for producer in finding.producers(at):
        source, buffer = refind(at.root, producer), writes(producer.definition)[0]
        is_own = buffer in sch.func.root.allocs and len(finding.consumers(source)) == 1
        if not (is_own and patterns.has_data_reuse(source)):
            continue
        scans = all(
            [index.atom in terms for index in a.indices[-2:]] == [False, True] for a in _loads(at.definition, buffer)
        )
        match [index.atom for index in stage.element(producer.definition) or ()]:
            case [*_, Var() as row, Var() as column] if scans and row.extent >= patterns.lanes(
                producer.definition, target
            ):
                sch.transform_layout(own := sch.find(producer), ("write", 0), lambda *i: [*i[:-2], i[-1], i[-2]])
                _swap_axes(sch, own, row, column)


def _swap_axes(sch: Schedule, block: BlockRV, first: Var, second: Var) -> None:
    swapped = {first: second, second: first}
    order = [swapped.get(axis.var, axis.var) for axis in sch.get(block).definition.axes]
    sch.reorder_axes(block, [position(sch, block, var) for var in order])


def reductions(sch: Schedule, wanted: Callable[[Definition], object]) -> Iterator[BlockRV]:
    """The wanted reductions that have plain loops at the top of the program to themselves, each in its turn."""
    for block in child_blocks(sch.func.root.body):
        if stage.is_reduction(block.definition) and sch.has(own := BlockRV(block.definition.identity)):
            at = sch.cursor(own)
            is_plain = patterns.is_kernel(at) and all(loop.kind == "serial" and not loop.attrs for loop in at.loops)
            if is_plain and stage.is_complete(at.definition) and wanted(at.definition):
                yield sch.find(at.block)


def position(sch: Schedule, block: BlockRV, var: Var) -> int:
    return [axis.var for axis in sch.get(block).definition.axes].index(var)


def _flow(sch: Schedule) -> Dataflow:
    return dataflow(sch.func.root)


def _producers(definition: Definition, flow: Dataflow) -> list[Definition]:
    return [writer.definition for buffer in reads(definition) for writer in flow.writers(buffer) if writer]


def _loads(definition: Definition, buffer: Buffer) -> list[Access]:
    return [access for access in patterns.inputs(definition) if access.buffer is buffer]


def _step(access: Access, var: Var) -> int:
    return patterns.offset(access).coefficient(var)
