"""Tiling a reduction around a tile of accumulators that the target's vector registers can hold."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from sketchtune.analysis import guards, stage
from sketchtune.analysis.access import writes
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, ExprRV, LoopRV
from sketchtune.space import patterns, tiling
from sketchtune.space.branching import attempt, branch, pass_over
from sketchtune.space.cpu import lanes, microkernels, padding, panels, widening
from sketchtune.space.cpu.blocking import Blocking, Blocks
from sketchtune.space.cpu.microkernels import GREED, Tile
from sketchtune.target import Target

GOOD_ENOUGH = 0.85  # of the peak: if the natural axis comes this close with no window on it, no other is tried
MIN_SHARE = 0.5  # a way to vectorise that looks half as good as another is not offered
MAX_SLOWDOWN = 1.25  # nor is a sketch or a plan that looks this much slower than the best, which the model may miss by
MAX_SLOWDOWN_OF_K_BLOCKING = 1.01  # summing in several blocks is worth a sketch only where the caches call for it
MIN_ACTIVE = 0.01  # skipping terms takes time too
PLANS_PER_TILE = 4
MAX_PLANS = 16

# The inner loop is unrolled to at most this many steps. Past four, its own instructions no longer show.
UNROLL_STEPS = 4


class _Way(NamedTuple):
    """What one sketch is made from."""

    sch: Schedule
    definition: Definition
    efficiency: float  # of its best tile
    blocking: Blocking
    blocks_k: bool
    plans: list[Blocks]  # the best first

    @property
    def cycles(self) -> float:
        return self.plans[0].cycles


def register_tiles(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """A sketch for each good way to pad, to vectorise and to block. A site draws the register tile with its blocks."""
    at = sch.cursor(block)
    if patterns.is_root(at) or not patterns.is_plain_reduction(Cursor((*at.path[:-1], replace(at.block, guard=())))):
        return pass_over(sch, "it is not a reduction, shares its loop nest, or is already scheduled")
    ways = list(_ways(sch, block, target))
    if inlined := padding.inlined(sch, block):
        ways += [way for way in _ways(inlined, block, target) if not _tests_lanes(way)]
    rating = max((way.efficiency for way in ways), default=0.0)
    rival = lanes.efficiency(at.definition, target)
    results: list[Schedule] = []
    ways.sort(key=lambda way: way.cycles)
    for way in ways:
        if way.efficiency >= MIN_SHARE * rival and way.cycles <= MAX_SLOWDOWN * ways[0].cycles:
            with branch(way.sch, results) as tiled:
                _tile(tiled, block, way)
    if not results:
        return pass_over(sch, "no spatial axis vectorises half as well as the reduction axis")
    return [*results, sch] if rival >= MIN_SHARE * rating else results


def _ways(sch: Schedule, block: BlockRV, target: Target) -> Iterator[_Way]:
    definition = sch.get(block).definition
    free, operands = panels.constant_buffers(sch.func), microkernels.operands_of(definition)
    pads = {writes(pad.definition)[0] for pad in padding.pads(sch, block)}
    tests = {fact for access in operands for fact in access.facts} if _has_zeros(definition) else set()
    active = max(prod(map(guards.share, tests)), MIN_ACTIVE)

    def planned(vector: Var, tiles: list[tuple[float, Tile]], padded: set[Buffer], blocks_k: bool) -> _Way:
        """The `padded` buffers are made for each block, and the other pads once."""
        packed = {a.buffer for a in operands if panels.panel_dim(definition, a, vector, free) is not None}
        blocking = Blocking(definition, vector, packed, (packed - free) | padded, 1, target)
        ahead, plans = sum(map(blocking.copying_cycles, pads - padded)), list[Blocks]()
        for efficiency, tile in tiles:
            found = blocking.plans(_unrolled(definition, tile), efficiency / active, blocks_k)
            plans += [plan._replace(cycles=plan.cycles + ahead) for plan in _fastest(found, PLANS_PER_TILE)]
        return _Way(sch, definition, tiles[0][0], blocking, blocks_k, _fastest(plans, MAX_PLANS))

    for vector, tiles in _vector_axes(definition, free, target).items():
        ways = [planned(vector, tiles, padded, False) for padded in ([pads, set()] if pads else [pads])]
        yield (whole := min(ways, key=lambda way: way.cycles))
        # One vector's worth of an operand over the whole reduction should leave room in L1 for the others.
        is_long = patterns.size(definition, True) * target.vector_bytes > target.l1_bytes // 4
        # Sums that are resumed stay in registers only across a loop that skips none of their terms.
        if is_long and not _is_tested(definition, whole.blocking.reduction_axes[-1]):
            cut = planned(vector, tiles, pads.intersection(whole.blocking.copied), True)
            if cut.plans and cut.cycles <= MAX_SLOWDOWN_OF_K_BLOCKING * whole.cycles:
                yield cut


def _vector_axes(definition: Definition, free: set[Buffer], target: Target) -> dict[Var, list[tuple[float, Tile]]]:
    """The axis along which the output lies in memory, and the best other, each with its tiles."""
    output = patterns.offset(microkernels.output_of(definition))
    spatial = sorted(microkernels.long_axes(definition, False), key=lambda var: abs(output.coefficient(var)))
    rated: dict[Var, list[tuple[float, Tile]]] = {}
    for var in spatial:
        if tiles := microkernels.ranked_tiles(definition, var, target, free):
            rated[var] = tiles
            is_shifted = any(microkernels.is_shifted(access, var) for access in patterns.inputs(definition))
            if var is spatial[0] and tiles[0][0] >= GOOD_ENOUGH and not is_shifted:
                break
    best = max(filter(rated.__contains__, spatial[1:]), key=lambda var: rated[var][0][0], default=None)
    return {var: tiles for var, tiles in rated.items() if var in (spatial[0], best)}


def _has_zeros(definition: Definition) -> bool:
    """Whether the indices alone make some terms 0."""
    found = stage.zero_factor(definition)
    return found is not None and MEMORY not in ops.variables(found[0])


def _tests_lanes(way: _Way) -> bool:
    """Whether a condition differs from lane to lane, and so can only be a mask."""
    *_, vector = way.plans[0].tile
    return _is_tested(way.definition, vector)


def _is_tested(definition: Definition, var: Var) -> bool:
    return any(var in fact.vars for access in patterns.inputs(definition) for fact in access.facts)


def _fastest(plans: Iterable[Blocks], count: int) -> list[Blocks]:
    ranked = sorted(plans, key=lambda plan: plan.cycles)[:count]
    return [plan for plan in ranked if plan.cycles <= MAX_SLOWDOWN * ranked[0].cycles]


def _unrolled(definition: Definition, tile: Tile) -> Tile:
    """The tile inside a few steps of the last reduction axis, unless that is a window, whose steps share loads."""
    *_, vector = tile
    if not (terms := microkernels.long_axes(definition, True)) or microkernels.sliding_axis(definition, vector):
        return tile
    return {terms[-1]: max(n for n in range(1, UNROLL_STEPS + 1) if terms[-1].extent % n == 0)} | tile


def _tile(sch: Schedule, block: BlockRV, way: _Way) -> None:
    definition, blocking = way.definition, way.blocking
    sch.annotate(block, patterns.TILED, "SRSRS" if way.blocks_k else "SSRS")
    loops = dict(zip(definition.axes, sch.get_loops(block)))
    sides, counts = _draw(sch, way)

    # Each axis has up to three loops: over the blocks, over the tiles of a block, and within a tile.
    leading, blocks, tiles, within = list[LoopRV](), dict[Var, LoopRV](), dict[Var, LoopRV](), dict[Var, LoopRV]()
    for axis, loop in loops.items():
        var = axis.var
        if var in sides:
            loop, within[var] = sch.split(loop, [None, sides[var]])
        if var in counts:
            blocks[var], tiles[var] = sch.split(loop, [None, counts[var]])
        elif var.extent > 1 or axis.reduce:
            tiles[var] = loop
        else:
            leading.append(loop)
    terms = [axis.var for axis in definition.axes if axis.reduce]
    tasks = leading + _ordered(blocks, blocking.batch, blocking.columns, blocking.rows)
    outer, strips = tasks + _ordered(blocks, terms), _ordered(tiles, blocking.batch, blocking.rows, blocking.columns)
    *rows, vector_loop = _ordered(within, sides)
    sch.reorder(*outer, *strips, *_ordered(tiles, terms), *rows, vector_loop)

    # The sums are finished with their tile, or with their block's last terms.
    if (consumer := tiling.sole_consumer(sch, block)) and (done := tasks if way.blocks_k else strips):
        with attempt(sch):
            sch.reverse_compute_at(consumer, done[-1], preserve_unit_loops=True)
    pads = {sch.find(pad): writes(pad.definition)[0] for pad in padding.pads(sch, block)}
    copies = panels.add_packing(sch, block, definition, sides)
    for pad, buffer in pads.items():
        if buffer in blocking.copied:
            copies.append(pad)
        else:
            sch.annotate(pad, patterns.TILED, "S")  # so that no later rule moves it
    for copy in copies if outer else ():
        with attempt(sch):
            sch.compute_at(copy, outer[-1], preserve_unit_loops=True)
    *_, vector = sides
    strip = next(reversed(_ordered(tiles, blocking.rows)), None)
    widening.convert_ahead(sch, block, vector, panels.constant_buffers(sch.func), strip)
    for loop in rows:
        sch.unroll(loop)
    sch.vectorize(vector_loop)
    # Unrolled any further, the copies of a tile would share loads, and spill them.
    sch.annotate(tiles[terms[0]], "pragma_auto_unroll_max_step", 0)
    if _has_zeros(definition) and not _tests_lanes(way):
        sch.skip_zero_terms(block)


def _draw(sch: Schedule, way: _Way) -> tuple[dict[Var, ExprRV], dict[Var, ExprRV]]:
    """The sides of the tile, in the order of its loops, and of the block in tiles, for the axes that any plan cuts."""
    definition, plans = way.definition, way.plans
    *_, vector = plans[0].tile
    terms, window = way.blocking.reduction_axes, microkernels.sliding_axis(definition, vector)
    rows = [var for var in microkernels.long_axes(definition, False) if var is not vector]
    order = [*rows, window, vector] if window else [*terms, *rows, vector]
    tiled = [var for var in order if any(plan.tile.get(var, 1) > 1 for plan in plans)]
    cut = [var for var in (*rows, vector, *terms) if any(p.block[var] * p.tile.get(var, 1) < var.extent for p in plans)]
    choices = [[*(plan.tile.get(var, 1) for var in tiled), *(plan.block[var] for var in cut)] for plan in plans]
    drawn = sch.sample_tuple(choices, [round((way.cycles / plan.cycles) ** GREED, 4) for plan in plans])
    return dict(zip(tiled, drawn)), dict(zip(cut, drawn[len(tiled) :]))


def _ordered(loops: dict[Var, LoopRV], *groups: Iterable[Var]) -> list[LoopRV]:
    return [loops[var] for group in groups for var in group if var in loops]
