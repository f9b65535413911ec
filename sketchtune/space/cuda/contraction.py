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
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.launch import DYNAMIC_SHARED, PIPELINE_STAGES
from sketchtune.ir.index import MEMORY
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns, tiling
from sketchtune.space.branching import branch
from sketchtune.space.cuda.classic import FETCH
from sketchtune.space.cuda.copies import LANES
from sketchtune.space.cuda.tiles import Side, WarpPlan, WarpTiling, best_tilings
from sketchtune.target import Target
from sketchtune.target.cuda import CP_ASYNC_FEATURE

_log = logging.getLogger(__name__)

GREED = 10  # a tiling is drawn in proportion to its speed to this power: one that is 7% slower, half as often
MAX_SLOWDOWN = 1.3  # a plan gets a sketch if its best tiling comes this close to the best of all
MIN_OUTPUTS = 64  # with fewer, a block's threads do better to share the reduction axis
MIN_REUSE = 8  # an operand that is used less often than this may do best if it is simply streamed

STAGES = {1: 0.1, 2: 0.35, 3: 0.4, 4: 0.15}  # with how often each is drawn


def tile_for_warps(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Make a sketch for each good way for the operands to reach registers, with and without split-K."""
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
    rated = [(plan, best_tilings(plan)) for plan in _plans(WarpPlan(definition, target, False, False, False))]
    rated = sorted((pair for pair in rated if pair[1]), key=lambda pair: pair[1][0][0])
    results: list[Schedule] = []
    best = None
    for plan, tilings in rated:
        if best is None or tilings[0][0] <= MAX_SLOWDOWN * best:
            with branch(sch, results) as tiled:
                _tile(tiled, block, plan, tilings)
                best = best or tilings[0][0]
    return [*results, sch] if not results or min(reuses) < MIN_REUSE else results


def _plans(direct: WarpPlan) -> list[WarpPlan]:
    definition, target, plans = direct.definition, direct.target, [direct]
    if all(_has_tile(direct, access) for access in direct.operands):
        plans.append(WarpPlan(definition, target, True, False, False))
        transposed = WarpPlan(definition, target, True, True, False)
        if any(transposed.row_dim(access) != direct.row_dim(access) for access in direct.operands):
            plans.append(transposed)
    # Split-K only pays while the outputs alone leave threads idle.
    if patterns.size(definition, False) < target.cores * target.limits.registers // 8:
        plans += [WarpPlan(definition, target, plan.shared, plan.transposed, True) for plan in plans]
    return plans


def _has_tile(plan: WarpPlan, access: Access) -> bool:
    """Whether a box holds little more than what is read: the buffer is read at one place, and by no gather."""
    alone = sum(other.buffer is access.buffer for other in plan.operands) == 1
    return alone and MEMORY not in used_vars(access)


def _tile(sch: Schedule, block: BlockRV, plan: WarpPlan, tilings: list[tuple[float, WarpTiling]]) -> None:
    weights = [round((tilings[0][0] / cycles) ** GREED, 4) for cycles, _ in tilings]
    drawn = iter(sch.sample_tuple([_factors(plan, tiling) for _, tiling in tilings], weights))
    loops = dict(zip([axis.var for axis in plan.definition.axes], sch.get_loops(block)))
    outermost = [loop for var, loop in loops.items() if var.extent == 1]
    if plan.split:
        if all(tiling.parts == 1 for _, tiling in tilings):
            raise sch.cursor(block).refusal("has no reduction axis that can be split evenly")
        parts, loops[plan.longest] = sch.split(loops[plan.longest], [next(drawn), None])
        block, outermost = sch.rfactor(parts, 0), [*outermost, parts]
    sch.annotate(block, patterns.TILED, "SSSSRRRS")

    # The caches come first, while the loops are few and the proofs quick.
    result = sch.cache_write(block, 0, "local")
    sch.annotate(result, LANES, plan.lanes(plan.output))
    copies = [_cache(sch, block, plan, access) for access in plan.operands if _has_tile(plan, access)]

    sides = [sch.split(loops[var], [None, *(next(drawn) for _ in Side._fields)]) for var in plan.spatial]
    depths = [sch.split(loops[var], [None, next(drawn), next(drawn)]) for var in plan.reducing]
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
    if plan.shared:
        sch.annotate(block, DYNAMIC_SHARED, 1)
        if CP_ASYNC_FEATURE in plan.target.features:
            sch.annotate(fetch, PIPELINE_STAGES, sch.sample_categorical(list(STAGES), list(STAGES.values())))


def _factors(plan: WarpPlan, tiling: WarpTiling) -> list[int]:
    """A tiling as the numbers that `_tile` splits by, in its order."""
    held = {plan.reducing[-1]: tiling.step} if plan.shared else tiling.depths
    depths = [(depth // held.get(var, 1), held.get(var, 1)) for var, depth in tiling.depths.items()]
    return [tiling.parts] * plan.split + [factor for factors in (*tiling.sides.values(), *depths) for factor in factors]


def _cache(sch: Schedule, block: BlockRV, plan: WarpPlan, access: Access) -> tuple[BlockRV | None, BlockRV]:
    """An operand's copy in shared memory, if the plan has one, and its copy in registers."""
    buffer, shared, lanes = access.buffer, None, plan.lanes(access)
    if plan.shared:
        shared = sch.cache_read(block, reads(sch.get(block).definition).index(buffer), "shared", [block])
        dim = plan.row_dim(access)
        is_transposed = dim != len(buffer.shape) - 1
        if is_transposed:
            sch.transform_layout(shared, ("write", 0), lambda *i: [*i[:dim], *i[dim + 1 :], i[dim]])
        sch.annotate(shared, FETCH, 1 if is_transposed else lanes)
        # Lanes that go down a column would meet in one bank, unless rows are an odd number of wide loads apart.
        goes_down = any(not index.vars.isdisjoint(plan.spatial) for index in access.indices[:-1])
        if goes_down:
            factor, offset = sch.sample_tuple([[2 * lanes, lanes], [1, 0]], [0.8, 0.2])
            sch.storage_align(shared, 0, -2, factor, offset)
        (buffer,) = writes(sch.get(shared).definition)
    local = sch.cache_read(block, reads(sch.get(block).definition).index(buffer), "local", [block])
    sch.annotate(local, LANES, lanes)
    return shared, local
