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
from sketchtune.analysis.boxes import BOX_ALIGNMENT
from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.kernel_work import KernelWork
from sketchtune.analysis.launch import DYNAMIC_SHARED, PIPELINE_STAGES, STORE_SLOTS, TMA_LOADS
from sketchtune.forks import cached_property
from sketchtune.ir import dtypes
from sketchtune.ir.instructions import INSTRUCTIONS, WARPGROUP_A
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import intrinsics, patterns, tiling
from sketchtune.space.branching import branch
from sketchtune.space.cuda import neighbours
from sketchtune.space.cuda.binding import bind_spatial
from sketchtune.space.cuda.operands import layout_of
from sketchtune.space.cuda.split_sums import add_parts
from sketchtune.space.cuda.tensor_tiles import METHODS, Packing, TensorProduct, TensorTiling
from sketchtune.space.cuda.tensor_work import PACK_THREADS, TensorWork
from sketchtune.space.intrinsics import Fit
from sketchtune.space.planning import Choose, Member, claim
from sketchtune.target import Target

_log = logging.getLogger(__name__)

KIND = "tensor"
MIN_SIDE = 4  # with fewer rows or columns it is a product with a vector, and bound by memory
MIN_THIN_WORK = 1 << 16  # elements of such a product's matrix; with fewer, its time is that of a launch
SPLIT_OUTPUTS = 2048  # for each multiprocessor: half of a good tile. Split-K is offered for a result with fewer.
MIN_SPLIT_DEPTH = 512
MOSTLY_USEFUL = 0.5  # with more padding than this, ordinary tiles stay in the running


def tile_for_intrinsics(sch: Schedule, block: BlockRV, fits: Sequence[Fit], target: Target) -> list[Schedule]:
    if not patterns.is_kernel(sch.cursor(block)):
        return [sch]
    results: list[Schedule] = []
    for fit in fits:
        if all(operand.scope in launch.SCOPES for operand in fit.pattern.operands):
            with branch(sch, results) as tiled:
                _tile_for_threads(tiled, block, fit)
    own = len(results)
    matrices = _matrices(sch.get(block).definition, fits)
    with branch(sch, []) as copied:
        roles = dict.fromkeys(neighbours.own_producers(copied, block) if matrices else (), "operand")
        probe = copied.copy()
        packing = _packing(probe, block, _fused(probe, block, matrices[0])) if matrices else None
        after = copied.get_consumers(block)
        while after and not probe.has(after[0]):
            roles[after[0]], after = "epilogue", copied.get_consumers(after[0])
        for way in _ways(matrices, packing, target) if packing else ():
            results.append(claimed := copied.copy())
            claim(claimed, KIND, {block: way, **roles})
    if len(results) == own:
        reason = "its operands cannot be packed" if matrices else "none fits it, or it is too small"
        _log.debug("block %s gets no tensor-core instruction: %s", sch.get(block).name, reason)
    suffices = len(results) > own and max(fit.useful for fit in matrices) >= MOSTLY_USEFUL
    return results if suffices else [*results, sch]


def _ways(fits: list[Fit], packing: Packing, target: Target) -> list[list[str]]:
    """The methods that suit a product, each with "whole" sums and with "split" ones; the likeliest first."""
    extents, methods = fits[0].extents, list(METHODS)
    if any(source.narrow for source in packing.sources) and min(extents["m"], extents["n"]) < MIN_SIDE:
        methods = ["unpack"]  # Weights that are read once must not be gathered element by element, nor packed first.
    if not all(source.is_box or source.is_constant for source in packing.sources):
        methods.sort(key="wgmma_tma".__eq__)  # It would copy an operand in every call.
    splits = prod(extents[x] for x in "bmn") <= SPLIT_OUTPUTS * target.cores and extents["k"] >= MIN_SPLIT_DEPTH
    ways = [[method, sums] for sums in ("whole", "split")[: 1 + splits] for method in methods]
    return [way for way in ways if TensorProduct(fits, packing, target, way[0], way[1] == "split").is_possible]


class TensorPlanner:
    def __init__(self, members: list[Member], sch: Schedule, target: Target) -> None:
        ((block, (method, sums)),) = (member for member in members if isinstance(member.role, list))
        fits = _matrices(block.definition, [f for f in intrinsics.fits(block.definition, target) if f.shifted is None])
        self._members, self.is_portable = members, all(fit.name in INSTRUCTIONS for fit in fits)
        probe = Schedule(sch.func, seed=0)
        packing = _packing(probe, *self._packed(probe, fits[0], {}))
        self._product = TensorProduct(fits, packing, target, method, sums == "split")

    @cached_property
    def _work(self) -> TensorWork:
        return TensorWork(self._product)

    def plan(self, choose: Choose) -> TensorTiling:
        return self._product.choose(choose)

    def nests(self, plan: TensorTiling) -> list[KernelWork]:
        return self._work.kernels(plan)

    def apply(self, sch: Schedule, plan: TensorTiling) -> None:
        multiples = {"m": plan.rows, "n": plan.columns, "k": plan.parts * plan.depth}
        _tile(sch, *self._packed(sch, self._product.fit(plan.columns), multiples), self._product, plan)

    def _packed(self, sch: Schedule, fit: Fit, multiples: Mapping[str, int]) -> tuple[BlockRV, intrinsics.Copies]:
        """Make the block a product of padded matrices, and merge the other members into the copies."""
        members = list(zip(neighbours.release(sch, self._members), (role for _, role in self._members)))
        block = next(block for block, role in members if isinstance(role, list))
        copies = intrinsics.pack(sch, block, fit, multiples)
        for member, role in members:
            if role == "operand":
                sch.compute_inline(member)
            elif role == "epilogue":
                sch.reverse_compute_inline(member, producer=copies.c)
        return block, copies


def _matrices(definition: Definition, fits: Sequence[Fit]) -> list[Fit]:
    return _facing_output(definition, [fit for fit in fits if _is_for_tensor_cores(fit)])


def _is_for_tensor_cores(fit: Fit) -> bool:
    """`wgmma` with A in registers is left out: it pays only where A is made there, as attention's weights are."""
    takes_tiles = launch.lanes_of(fit.pattern.c.scope) > 1 and fit.pattern.a.scope != WARPGROUP_A
    thin, wide = sorted(fit.extents[x] for x in "mn")
    is_large = wide * fit.extents["k"] >= MIN_THIN_WORK and wide >= MIN_SIDE
    return takes_tiles and (thin >= MIN_SIDE or (is_large and fit.pattern.a.scope != "shared"))


def _facing_output(definition: Definition, fits: list[Fit]) -> list[Fit]:
    """Keep the fits whose columns run along the output's memory, since a lane holds neighbours in a row."""
    written = stage.element(definition) or ()
    last = next((index.vars for index in reversed(written) if index.hi > index.lo), frozenset())
    facing = [fit for fit in fits if any(definition.axes[position].var in last for position in fit.axes["n"])]
    return facing or [fit for fit in fits if not fit.swapped]


def _fused(sch: Schedule, block: BlockRV, fit: Fit) -> intrinsics.Copies:
    """Make the block a product of padded matrices, and merge all element-wise stages around it into the copies."""
    copies = intrinsics.pack(sch, block, fit, {})
    for copy in (copies.a, copies.b):
        neighbours.inline_producers(sch, copy)
    intrinsics.fuse_epilogue(sch, copies.c)
    return copies


def _packing(sch: Schedule, block: BlockRV, copies: intrinsics.Copies) -> Packing:
    a, b, c = (sch.get(copy).definition for copy in copies)
    constants = constant_buffers(sch.func)
    return Packing((a, b, c), sch.get(block).definition, (layout_of(a, -1, constants), layout_of(b, -2, constants)))


def _tile(sch: Schedule, block: BlockRV, copies: intrinsics.Copies, product: TensorProduct, plan: TensorTiling) -> None:
    fit, kernels = product.fit(plan.columns), [copies.c]
    pattern, sources = fit.pattern, product.packing.sources
    if plan.merge:
        turns, part, _ = sch.split(sch.get_loops(block)[-1], [None, plan.parts, plan.depth])
        sch.reorder(part, *sch.get_loops(block)[:-3], turns)
        total, block = block, sch.rfactor(part, 0)
        sch.fuse(*sch.get_loops(block)[-2:])
        add_parts(sch, total, copies.c, plan.merge)
        copies = copies._replace(c=sch.cache_write(block, 0, pattern.c.scope))
    else:
        sch.set_scope(block, 0, pattern.c.scope)
    lanes = BOX_ALIGNMENT // dtypes.itemsize(pattern.a.dtype)

    tiles, fragments = list[tuple[BlockRV, bool, int]](), list[BlockRV]()
    for copy, operand, source, packed in zip(copies, pattern.operands, sources, plan.packed):
        if product.unpacks and source.narrow:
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
            kernels.append(copy)
        else:
            sch.set_scope(tile := copy, 0, "shared")
        tiles.append((tile, is_turned, lanes))
        if operand.scope != "shared":
            fragments.append(_read(sch, block, tile, operand.scope))

    *batch, rows, columns, depth = sch.get_loops(block)
    tall, wide = plan.rows // plan.down // pattern.size("m"), plan.columns // plan.across // pattern.size("n")
    m = sch.split(rows, [None, product.band(plan), plan.down, tall, pattern.size("m")])
    n = sch.split(columns, [None, plan.across, wide, pattern.size("n")])
    fetch, step, k = sch.split(depth, [None, plan.depth // pattern.size("k"), pattern.size("k")])
    sch.reorder(m[0], n[0], m[1], m[2], n[1], fetch, step, m[3], n[2], m[4], n[3], k)
    grid, warps = sch.fuse(*batch, m[0], n[0], m[1]), sch.fuse(m[2], n[1])
    sch.reverse_compute_at(copies.c, warps, preserve_unit_loops=True)
    for fragment in fragments:
        sch.compute_at(fragment, step, preserve_unit_loops=True)
    sch.bind(warps, "threadIdx.y")
    for tile, is_turned, width in tiles:
        sch.compute_at(tile, fetch, preserve_unit_loops=True)
        loops = _last_two(sch, tile, is_turned)
        if not product.by_tma:
            _, *threads, within = sch.split(sch.fuse(*loops), [None, plan.down * plan.across, product.lanes, width])
            for loop, axis in zip(threads, ("threadIdx.y", "threadIdx.x")):
                sch.bind(loop, axis)
            sch.vectorize(within)
    sch.bind(grid, "blockIdx.x")
    sch.annotate(copies.c, DYNAMIC_SHARED, 1)
    sch.annotate(fetch, PIPELINE_STAGES, plan.stages)
    if product.by_tma:
        sch.annotate(fetch, TMA_LOADS, 1)
    if product.staged:
        sch.annotate(sch.get_loops(copies.c)[-1], STORE_SLOTS, plan.slots)
    sch.decompose_reduction(block, fetch)
    for loop in (step, m[3], n[2]):
        sch.unroll(loop)
    sch.tensorize(m[4], fit.name)
    neighbours.unroll_kernels(sch, [copies.c, *kernels], plan.unroll)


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
    copies, letters = _fused(sch, block, fit), "bmnk" if "b" in fit.pattern.sizes else "mnk"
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
