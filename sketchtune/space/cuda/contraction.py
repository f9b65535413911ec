"""Tiling a reduction with data reuse as fast libraries do: thread tiles inside warp tiles inside block tiles.

for blockIdx.x, vthread.y, vthread.x, threadIdx.x:      a thread's tile is several runs, one per virtual thread
    for each fetch:                                     pipelined
        A_shared, B_shared = ...                        padded, and transposed where that makes loads wider
        for each step:
            A_shared_local, B_shared_local = ...        16 bytes a load
            C_local += ...
    C = C_local                                         16 bytes a store
"""

import logging

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, reads, writes
from sketchtune.analysis.kernel_work import KernelWork
from sketchtune.analysis.launch import DYNAMIC_SHARED, PIPELINE_STAGES
from sketchtune.forks import cached_property
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns, tiling
from sketchtune.space.branching import branch
from sketchtune.space.cuda import neighbours
from sketchtune.space.cuda.classic import FETCH
from sketchtune.space.cuda.copies import LANES
from sketchtune.space.cuda.split_sums import add_parts
from sketchtune.space.cuda.tile_work import TileWork
from sketchtune.space.cuda.tiles import ROUTES, WarpProduct, WarpTiling
from sketchtune.space.planning import Choose, Member, claim
from sketchtune.target import Target

_log = logging.getLogger(__name__)

KIND = "tile"
MIN_OUTPUTS = 64  # with fewer, a block's threads do better to share the reduction axis
MIN_REUSE = 8  # an operand that is used less often than this may do best if it is simply streamed
MIN_SPLIT_TERMS = 64  # a shorter sum takes less time than a second kernel does to start


def tile_for_warps(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Make a sketch for each way for the operands to reach registers, with and without split-K."""
    at = sch.cursor(block)
    definition = at.definition
    if not (patterns.is_plain_reduction(at) and patterns.is_kernel(at)):
        return [sch]
    reuses = [patterns.reuse(definition, access) for access in patterns.inputs(definition) if access.indices]
    needs = {
        "a commutative reduction into one buffer": stage.commutes(definition) and len(writes(definition)) == 1,
        f"at least {MIN_OUTPUTS} outputs": patterns.size(definition, False) >= MIN_OUTPUTS,
        "a reduction axis longer than 1": patterns.size(definition, True) > 1,
        "an operand that several outputs share": max(reuses, default=1) > 1,
    }
    if lacking := [need for need, holds in needs.items() if not holds]:
        _log.debug("block %s gets no warp tiles, which need %s", definition.name, " and ".join(lacking))
        return [sch]
    results: list[Schedule] = []
    with branch(sch, []) as copied:
        roles = dict.fromkeys(neighbours.own_producers(copied, block), "operand")
        roles[copied.cache_write(block, 0, "local")] = "result"  # into which later rules inline the consumers
        for way in _ways(definition, target):
            results.append(claimed := copied.copy())
            claim(claimed, KIND, {block: way, **roles})
    return [*results, sch] if not results or min(reuses) < MIN_REUSE else results


def _ways(definition: Definition, target: Target) -> list[list[str]]:
    """The routes of the operands, each with "whole" sums and with "split" ones; the likeliest first."""
    product = WarpProduct(definition, target, ROUTES[0], split=True)
    transposes = any(product.row_dim(access) != len(access.indices) - 1 for access in product.operands)
    routes = ROUTES[not transposes :] if all(map(product.has_tile, product.operands)) else ROUTES[-1:]
    # Split-K only pays while the outputs alone leave threads idle.
    outputs, terms = patterns.size(definition, False), patterns.size(definition, True)
    splits = product.parts and terms >= MIN_SPLIT_TERMS and outputs < target.cores * target.limits.registers // 8
    sums = ["split", "whole"][:: 1 if terms > outputs else -1] if splits else ["whole"]
    return [[route, kind] for kind in sums for route in routes]


class WarpPlanner:
    is_portable = True

    def __init__(self, members: list[Member], sch: Schedule, target: Target) -> None:
        ((block, (route, sums)),) = (member for member in members if isinstance(member.role, list))
        self._members, self._product = members, WarpProduct(block.definition, target, route, sums == "split")

    @cached_property
    def _work(self) -> TileWork:
        stages = {writes(block.definition)[0]: block.definition for block, role in self._members if role == "operand"}
        return TileWork(self._product, stages | {self._product.output.buffer: self._members[-1].block.definition})

    def plan(self, choose: Choose) -> WarpTiling:
        return self._product.choose(choose)

    def nests(self, plan: WarpTiling) -> list[KernelWork]:
        return self._work.kernels(plan)

    def apply(self, sch: Schedule, plan: WarpTiling) -> None:
        *producers, block, result = neighbours.release(sch, self._members)
        _tile(sch, block, producers, result, self._product, plan)


def _tile(
    sch: Schedule, block: BlockRV, producers: list[BlockRV], result: BlockRV, product: WarpProduct, plan: WarpTiling
) -> None:
    loops = dict(zip([axis.var for axis in product.definition.axes], sch.get_loops(block)))
    outermost, last = [loop for var, loop in loops.items() if var.extent == 1], result
    if plan.merge:
        parts, loops[product.longest] = sch.split(loops[product.longest], [plan.parts, None])
        total, block, outermost = block, sch.rfactor(parts, 0), [*outermost, parts]
        sch.set_scope(block, 0, "global")
        add_parts(sch, total, result, plan.merge)
        result = sch.cache_write(block, 0, "local")
    sch.annotate(block, patterns.TILED, "SSSSRRRS")

    # The caches come first, while the loops are few and the proofs quick.
    sch.annotate(result, LANES, product.lanes(product.output))
    operands = zip(product.operands, plan.padded)
    copies = [_cache(sch, block, product, access, padded) for access, padded in operands if product.has_tile(access)]
    for producer in producers:
        sch.compute_inline(producer)

    sides = [sch.split(loops[var], [None, *side]) for var, side in zip(product.spatial, plan.sides)]
    cuts = zip(product.reducing, plan.depths, plan.held)
    depths = [sch.split(loops[var], [None, depth // held, held]) for var, depth, held in cuts]
    blocks, warps, groups, lanes, runs = map(list, zip(*sides))
    fetches, steps, held = map(list, zip(*depths))
    units = patterns.with_role(sch, outermost, "reduce")
    blocks = [loop for loop in outermost if loop not in units] + blocks
    sch.reorder(*blocks, *groups, *warps, *lanes, *fetches, *steps, *units, *held, *runs)
    virtual = {"vthread.y": tiling.fuse(sch, groups[:-1])} if groups[:-1] else {}
    grid, threads, fetch = tiling.fuse(sch, blocks), sch.fuse(*warps, *lanes), tiling.fuse(sch, fetches)

    sch.reverse_compute_at(result, threads, preserve_unit_loops=True)
    for _, local in copies:
        sch.compute_at(local, steps[-1], preserve_unit_loops=True)
    for thread, loop in (virtual | {"vthread.x": groups[-1], "threadIdx.x": threads}).items():
        sch.bind(loop, thread)
    for shared, _ in copies:
        if shared:
            sch.compute_at(shared, fetch, preserve_unit_loops=True)
    sch.bind(grid, "blockIdx.x")
    for loop in (steps[-1], *held, *runs):
        sch.unroll(loop)
    if product.shared:
        sch.annotate(block, DYNAMIC_SHARED, 1)
    if plan.stages > 1:
        sch.annotate(fetch, PIPELINE_STAGES, plan.stages)
    neighbours.unroll_kernels(sch, [block, last], plan.unroll)


def _cache(
    sch: Schedule, block: BlockRV, product: WarpProduct, access: Access, padded: bool
) -> tuple[BlockRV | None, BlockRV]:
    """An operand's copy in shared memory, if its route has one, and its copy in registers."""
    buffer, shared, lanes = access.buffer, None, product.lanes(access)
    if product.shared:
        shared = sch.cache_read(block, reads(sch.get(block).definition).index(buffer), "shared", [block])
        dim = product.row_dim(access)
        is_transposed = dim != len(buffer.shape) - 1
        if is_transposed:
            sch.transform_layout(shared, ("write", 0), lambda *i: [*i[:dim], *i[dim + 1 :], i[dim]])
        sch.annotate(shared, FETCH, 1 if is_transposed else lanes)
        if padded:
            sch.storage_align(shared, 0, -2, 2 * lanes, lanes)
        (buffer,) = writes(sch.get(shared).definition)
    local = sch.cache_read(block, reads(sch.get(block).definition).index(buffer), "local", [block])
    sch.annotate(local, LANES, lanes)
    return shared, local
