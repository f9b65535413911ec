"""Tiling a sum of products for an intrinsic, once it is a product of matrices.

for blockIdx.x, threadIdx.y:                a warp or a warpgroup, whose lanes the builder adds as threadIdx.x
    sums = 0                                a fragment
    for each fetch:                         pipelined
        A_shared, B_shared = ...            by all threads in vectors, or by TMA
        for each step:
            A_fragment, B_fragment = ...    unless the instruction reads shared memory itself
            sums += ...                     the instruction
    C = epilogue(sums)

With split-K, each part of the sum has blocks of its own, which take the fetches in turns. A second kernel adds the
parts in order, and has the epilogue. A quantised operand is fetched as it is stored, and unpacked into its fragment.
"""

import logging
from collections.abc import Mapping, Sequence
from math import prod

from sketchtune.analysis import launch, stage
from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.boxes import BOX_ALIGNMENT, MAX_RANK, has_aligned_rows
from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.launch import DYNAMIC_SHARED, PIPELINE_STAGES, STORE_SLOTS, TMA_LOADS
from sketchtune.ir import dtypes
from sketchtune.ir.instructions import WARP, WARPGROUP_A
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, ExprRV, LoopRV
from sketchtune.space import inline, intrinsics, patterns, tiling
from sketchtune.space.branching import attempt, branch
from sketchtune.space.cuda.binding import bind_spatial
from sketchtune.space.cuda.operands import OperandLayout, layout_of
from sketchtune.space.cuda.tensor_tiles import TensorPlan, TensorTiling, best_tilings
from sketchtune.space.intrinsics import Fit
from sketchtune.target import Target

_log = logging.getLogger(__name__)

GREED = 8  # a tiling is drawn in proportion to its speed to this power
MAX_SLOWDOWN = 1.35  # a plan gets a sketch if it comes this close to the best; the best of `mma.sync` always does
MIN_SIDE = 4  # with fewer rows or columns it is a product with a vector, and bound by memory
MIN_THIN_WORK = 1 << 16  # elements of such a product's matrix; with fewer, its time is that of a launch
SPLIT_OUTPUTS = 2048  # for each multiprocessor: half of a good tile. Split-K is offered for a result with fewer.
MIN_SPLIT_DEPTH = 512
MOSTLY_USEFUL = 0.5  # with more padding than this, ordinary tiles stay in the running
PACK_THREADS = 256


def tile_for_intrinsics(sch: Schedule, block: BlockRV, fits: Sequence[Fit], target: Target) -> list[Schedule]:
    if not patterns.is_kernel(sch.cursor(block)):
        return [sch]
    results: list[Schedule] = []
    for fit in fits:
        if all(operand.scope in launch.SCOPES for operand in fit.pattern.operands):
            with branch(sch, results) as tiled:
                _tile_for_threads(tiled, block, fit)
    own = len(results)
    matrices = _facing_output(sch.get(block).definition, [fit for fit in fits if _is_for_tensor_cores(fit)])
    if not matrices or not (probed := _probe(sch, block, matrices[0])):
        reason = "its operands cannot be packed" if matrices else "none fits it, or it is too small"
        _log.debug("block %s gets no tensor-core instruction: %s", sch.get(block).name, reason)
        return [*results, sch]
    sources, result = probed
    plans = [plan for fit in matrices for plan in _plans(fit, sources, result, target)]
    rated = _rated(plans, target)
    portable = next((plan for _, plan in rated if plan.lanes == WARP), None)
    offered = [pair for pair in rated if pair[0][0][0] <= MAX_SLOWDOWN * rated[0][0][0][0] or pair[1] is portable]
    # The model has never been held against timings of the next kinds, so they are added, and displace nothing.
    unpacking = _unpacking(plans, sources)
    if unpacking and min(matrices[0].extents[x] for x in "mn") < MIN_SIDE:
        offered = []  # Weights that are read once must not be gathered element by element, nor packed first.
    for kind in unpacking, _split(plans, target), _split(unpacking, target):
        offered += _rated(kind, target)[:1]
    for tilings, plan in offered:
        with branch(sch, results) as tiled:
            _tile(tiled, block, plan, sources, tilings)
    suffices = len(results) > own and max(fit.useful for fit in matrices) >= MOSTLY_USEFUL
    return results if suffices else [*results, sch]


def _is_for_tensor_cores(fit: Fit) -> bool:
    """`wgmma` with A in registers is left out: it pays only where A is made there, as attention's weights are."""
    takes_tiles = launch.lanes_of(fit.pattern.c.scope) > 1 and fit.pattern.a.scope != WARPGROUP_A
    thin, wide = sorted(fit.extents[x] for x in "mn")
    is_large = wide * fit.extents["k"] >= MIN_THIN_WORK and wide >= MIN_SIDE
    return takes_tiles and (thin >= MIN_SIDE or (is_large and fit.pattern.a.scope != "shared"))


def _rated(plans: list[TensorPlan], target: Target) -> list[tuple[list[tuple[float, TensorTiling]], TensorPlan]]:
    """The plans that have tilings, with those, the fastest first."""
    rated = ((best_tilings(plan, target), plan) for plan in plans)
    return sorted((pair for pair in rated if pair[0]), key=lambda pair: pair[0][0][0])


def _split(plans: list[TensorPlan], target: Target) -> list[TensorPlan]:
    return [
        plan._replace(split=True, staged=False, result_bytes=dtypes.itemsize(plan.fit.pattern.c.dtype))
        for plan in plans
        if prod(plan.fit.extents[x] for x in "bmn") <= SPLIT_OUTPUTS * target.cores
        and plan.fit.extents["k"] >= MIN_SPLIT_DEPTH
    ]


def _unpacking(plans: list[TensorPlan], sources: list[OperandLayout]) -> list[TensorPlan]:
    """The plans of `mma.sync` in which quantised operands are unpacked on their way from shared memory."""
    found = []
    for plan in (plan for plan in plans if plan.lanes == WARP and any(source.narrow for source in sources)):
        extents = plan.fit.extents
        shares = (s.narrow.nbytes / (extents[x] * extents["k"]) if s.narrow else 0 for s, x in zip(sources, "mn"))
        packed, gathered = (
            tuple(own and not s.narrow for own, s in zip(way, sources)) for way in (plan.packed, plan.gathered)
        )
        found.append(plan._replace(packed=packed, gathered=gathered, narrow_bytes=tuple(min(x, 1) for x in shares)))
    return found


def _facing_output(definition: Definition, fits: list[Fit]) -> list[Fit]:
    """Keep the fits whose columns run along the output's memory, since a lane holds neighbours in a row."""
    written = stage.element(definition) or ()
    last = next((index.vars for index in reversed(written) if index.hi > index.lo), frozenset())
    facing = [fit for fit in fits if any(definition.axes[position].var in last for position in fit.axes["n"])]
    return facing or [fit for fit in fits if not fit.swapped]


def _packed(sch: Schedule, block: BlockRV, fit: Fit, multiples: Mapping[str, int | ExprRV]) -> intrinsics.Copies:
    """Make the block a product of padded matrices, and merge the element-wise stages around it into the copies."""
    copies = intrinsics.pack(sch, block, fit, multiples)
    for copy in (copies.a, copies.b):
        tried: set[object] = set()
        while producer := next((p for p in sch.get_producers(copy) if p.value not in tried), None):
            tried.add(producer.value)
            inline.try_inline(sch, producer)
    intrinsics.fuse_epilogue(sch, copies.c)
    return copies


def _probe(sch: Schedule, block: BlockRV, fit: Fit) -> tuple[list[OperandLayout], Definition] | None:
    """Pack a copy of the schedule, to see how A and B lie in memory and which stage writes the result."""
    with attempt(probe := sch.copy()):
        a, b, c = _packed(probe, block, fit, {})
        constants = constant_buffers(sch.func)
        sources = [layout_of(probe.get(copy).definition, at, constants) for copy, at in ((a, -1), (b, -2))]
        return sources, probe.get(c).definition
    return None


def _plans(fit: Fit, sources: list[OperandLayout], result: Definition, target: Target) -> list[TensorPlan]:
    slow, neither = tuple(not source.in_vectors for source in sources), (False, False)
    output, size = writes(result)[0], dtypes.itemsize(writes(result)[0].dtype)
    in_rows = (stage.element(result) or ())[-1:] == (result.axes[-1].var.index,)
    staged = "sm_90a" in target.features and in_rows and output.shape[-1] * size % BOX_ALIGNMENT == 0
    staged = staged and has_aligned_rows(output)
    plain = TensorPlan(fit, by_tma=False, packed=neither, gathered=slow, staged=staged, result_bytes=size)
    plain = plain._replace(constant=tuple(source.is_constant for source in sources))
    plans = [plain, plain._replace(packed=slow, gathered=neither)] if any(slow) else [plain]
    if fit.pattern.a.scope == "shared" and len(fit.axes["b"]) + 2 <= MAX_RANK:  # the rank even if packed
        plans.append(plain._replace(by_tma=True, packed=tuple(not s.is_box for s in sources), gathered=neither))
    return plans


def _tile(
    sch: Schedule,
    block: BlockRV,
    plan: TensorPlan,
    sources: list[OperandLayout],
    rated: list[tuple[float, TensorTiling]],
) -> None:
    weights = [max(round((rated[0][0] / cycles) ** GREED, 4), 1e-4) for cycles, _ in rated]
    fields = TensorTiling._fields[: None if plan.split else -2]
    drawn = dict(zip(fields, sch.sample_tuple([list(tiling[: len(fields)]) for _, tiling in rated], weights)))
    pattern = plan.fit.pattern
    multiples = {"m": drawn["rows"], "n": drawn["columns"], "k": drawn["round" if plan.split else "depth"]}
    copies = _packed(sch, block, plan.fit, multiples)
    if plan.split:
        turns, part, _ = sch.split(sch.get_loops(block)[-1], [None, drawn["parts"], drawn["depth"]])
        sch.reorder(part, *sch.get_loops(block)[:-3], turns)
        total, block = block, sch.rfactor(part, 0)
        sch.fuse(*sch.get_loops(block)[-2:])
        _add_parts(sch, total, copies.c)
        copies = copies._replace(c=sch.cache_write(block, 0, pattern.c.scope))
    else:
        sch.set_scope(block, 0, pattern.c.scope)
    lanes = BOX_ALIGNMENT // dtypes.itemsize(pattern.a.dtype)

    tiles, fragments = list[tuple[BlockRV, bool, int]](), list[BlockRV]()
    for copy, operand, source, packed, narrow in zip(copies, pattern.operands, sources, plan.packed, plan.narrow_bytes):
        if narrow and source.narrow:
            stored = sch.cache_read(copy, reads(sch.get(copy).definition).index(source.narrow), "shared", [copy])
            sch.set_scope(copy, 0, operand.scope)
            # Lanes read down a column, and would meet in one bank unless rows are an odd number of vectors apart.
            vector = BOX_ALIGNMENT // source.narrow.itemsize
            if len(source.narrow.shape) > 1:
                sch.storage_align(stored, 0, -2, 2 * vector, vector)
            tiles.append((stored, False, vector))
            fragments.append(copy)
            continue
        along_depth = source.along_depth or (packed and dtypes.itemsize(operand.dtype) == 1)
        is_turned = along_depth != operand.axes.endswith("k")
        if packed:
            tile = _read(sch, block, copy, "shared")
            _pack_in_kernel(sch, copy, lanes, is_turned, along_depth != source.along_depth)
        else:
            sch.set_scope(tile := copy, 0, "shared")
        tiles.append((tile, is_turned, lanes))
        if operand.scope != "shared":
            fragments.append(_read(sch, block, tile, operand.scope))

    *batch, rows, columns, depth = sch.get_loops(block)
    m = sch.split(rows, [None, drawn["band"], drawn["warps_down"], drawn["tiles_down"], pattern.size("m")])
    n = sch.split(columns, [None, drawn["warps_across"], drawn["tiles_across"], pattern.size("n")])
    fetch, step, k = sch.split(depth, [None, drawn["steps"], pattern.size("k")])
    sch.reorder(m[0], n[0], m[1], m[2], n[1], fetch, step, m[3], n[2], m[4], n[3], k)
    grid, warps = sch.fuse(*batch, m[0], n[0], m[1]), sch.fuse(m[2], n[1])
    sch.reverse_compute_at(copies.c, warps, preserve_unit_loops=True)
    for fragment in fragments:
        sch.compute_at(fragment, step, preserve_unit_loops=True)
    sch.bind(warps, "threadIdx.y")
    for tile, is_turned, width in tiles:
        sch.compute_at(tile, fetch, preserve_unit_loops=True)
        loops = _last_two(sch, tile, is_turned)
        if not plan.by_tma:
            _, *threads, within = sch.split(sch.fuse(*loops), [None, drawn["warps"], plan.lanes, width])
            for loop, axis in zip(threads, ("threadIdx.y", "threadIdx.x")):
                sch.bind(loop, axis)
            sch.vectorize(within)
    sch.bind(grid, "blockIdx.x")
    sch.annotate(copies.c, DYNAMIC_SHARED, 1)
    sch.annotate(fetch, PIPELINE_STAGES, drawn["stages"])
    if plan.by_tma:
        sch.annotate(fetch, TMA_LOADS, 1)
    if plan.staged:
        sch.annotate(sch.get_loops(copies.c)[-1], STORE_SLOTS, drawn["slots"])
    sch.decompose_reduction(block, fetch)
    for loop in (step, m[3], n[2]):
        sch.unroll(loop)
    sch.tensorize(m[4], plan.fit.name)


def _add_parts(sch: Schedule, total: BlockRV, result: BlockRV) -> None:
    """Make the kernel in which each thread adds up the parts of one element, and writes that."""
    grid, threads = sch.split(sch.fuse(*sch.get_loops(result)), [None, PACK_THREADS])
    sch.compute_at(total, threads)
    sch.set_scope(total, 0, "local")
    sch.bind(grid, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")


def _read(sch: Schedule, block: BlockRV, producer: BlockRV, scope: str) -> BlockRV:
    (buffer,) = writes(sch.get(producer).definition)
    return sch.cache_read(block, reads(sch.get(block).definition).index(buffer), scope, [block])


def _last_two(sch: Schedule, copy: BlockRV, is_turned: bool) -> list[LoopRV]:
    """A copy's loops over its matrix, with the one that runs along memory last."""
    loops = sch.get_loops(copy)[-2:]
    if is_turned:
        loops.reverse()
        sch.reorder(*loops)
    return loops


def _pack_in_kernel(sch: Schedule, copy: BlockRV, lanes: int, is_turned: bool, transposes: bool) -> None:
    """Make an operand's packing a kernel, with a vector a thread. In a transpose, neighbours read whole sectors."""
    if is_turned:
        sch.transform_layout(copy, ("write", 0), lambda *i: [*i[:-2], i[-1], i[-2]])
    row, column = _last_two(sch, copy, is_turned)
    column, vector = sch.split(column, [None, lanes])
    if transposes:
        column, pair = sch.split(column, [None, launch.SECTOR_BYTES // BOX_ALIGNMENT])
        sch.reorder(column, row, pair)
    grid, threads = sch.split(sch.fuse(*sch.get_loops(copy)[:-1]), [None, PACK_THREADS])
    sch.bind(grid, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    sch.vectorize(vector)


def _tile_for_threads(sch: Schedule, block: BlockRV, fit: Fit) -> None:
    """Tile for an intrinsic that a single thread runs: each thread computes one of the intrinsic's tiles."""
    copies, letters = _packed(sch, block, fit, {}), "bmnk" if "b" in fit.pattern.sizes else "mnk"
    loops = sch.get_loops(block)
    parts = {x: sch.split(loop, [None, fit.pattern.size(x)]) for x, loop in zip(letters, loops[-len(letters) :])}
    *spatial, fetch = (*loops[: -len(letters)], *(outer for outer, _ in parts.values()))
    inner = [parts[x][1] for x in sorted(letters, key=[*fit.pattern.sizes, *letters].index)]
    sch.reorder(*spatial, fetch, *inner)
    thread = tiling.fuse(sch, spatial)
    sch.reverse_compute_at(copies.c, thread, preserve_unit_loops=True)
    for writer, operand in zip((copies.a, copies.b, block), fit.pattern.operands):
        if writer is not block:
            sch.compute_at(writer, fetch, preserve_unit_loops=True)
        sch.set_scope(writer, 0, operand.scope)
    sch.decompose_reduction(block, fetch)
    sch.tensorize(inner[0], fit.name)
    bind_spatial(sch, thread)
