"""Offering Winograd's algorithm for the 3x3 convolutions that have enough channels to gain from it.

The transforms have one sensible schedule, which they get here. The batched product is left to the tiling rules.
"""

from itertools import accumulate, combinations_with_replacement, permutations
from math import prod
from operator import mul
from statistics import geometric_mean

from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.convolution import WINDOW, Convolution, convolution
from sketchtune.ir import ops
from sketchtune.ir.annotations import WINOGRAD
from sketchtune.ir.index import real_extent
from sketchtune.ir.sizes import has_ranges, value_at
from sketchtune.ir.stmt import Block
from sketchtune.schedule.primitives import tile_guard
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.primitives.transforms import LANES, padded
from sketchtune.schedule.primitives.winograd import POINTS
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.schedule.variants import deciding_sizes
from sketchtune.space import inline, patterns, tiling
from sketchtune.space.branching import attempt
from sketchtune.space.cpu import loops, padding
from sketchtune.space.strides import pad_rows
from sketchtune.target import Target
from sketchtune.target.cpu import RATES

Sides = tuple[int, ...]  # of a tile

MAX_TILES = 2  # each brings sketches of its own, and the count of cycles is seldom further off
TRANSFORM_TRIPS = 3  # of a transformed element through the cache: it is written, read, and its line is fetched
MIN_BALANCE = 0.95  # the mean of the cores' tasks over the most; the rest of a transform is within the noise
MIN_GAIN = 1.15  # over the direct sum; a smaller one is within the error of the count of cycles
MAX_SLOWDOWN = 1.35  # a second tile is offered if it looks no slower than this, since caches may favour it


def use_winograd(sch: Schedule, target: Target) -> list[Schedule]:
    """Give every convolution its best tile; then its second best, if any has one; then leave the direct sums.

    With ranges, only the first of these is offered: a time at one size cannot choose for all, and variants must agree.
    """
    if not sch.func.attrs.get(WINOGRAD, True):
        return [sch]
    found = [(block, conv) for block in child_blocks(sch.func.root.body) if (conv := convolution(block.definition))]
    offers = {block: tiles for block, conv in found if (tiles := _tiles(sch, conv, target))}
    results = []
    for rank in range(max(map(len, offers.values()), default=0)):
        copy = sch.copy()
        for block, tiles in offers.items():
            with attempt(copy):
                _rewrite(copy, copy.find(block), tiles[min(rank, len(tiles) - 1)], target)
        if copy.func is not sch.func:
            results.append(copy)
    return [*results, sch][: 1 if has_ranges(sch.func) else None]


def _tiles(sch: Schedule, conv: Convolution, target: Target) -> list[Sides]:
    """Return the sides of the tiles that look faster than the direct sum, the best first."""
    inputs, outputs = (prod(var.extent for var in axes) for axes in (conv.inputs, conv.outputs))
    is_constant = constant_buffers(sch.func).issuperset(ops.loaded(conv.weight))
    axes = [*conv.batch, *(slide.place for slide in conv.slides)]
    images = [[max(value_at(real_extent(var), values), 1) for var in axes] for values in deciding_sizes(sch.func)]

    def product_cycles(places: int, rows: int, columns: int) -> float:
        """A product waits for its arithmetic or for its weights, whichever takes longer."""
        arithmetic = rows / (RATES.ports * target.vector_bytes / 4)
        return places * inputs * columns * max(arithmetic, 4 / RATES.memory_bytes_per_cycle)

    def cycles_for(tile: Sides, image: list[int]) -> float:
        places = prod(side + WINDOW - 1 for side in tile) + tile_guard.PLACES
        tiles = prod(image[:-2]) * prod(-(-extent // side) for extent, side in zip(image[-2:], tile))
        transformed = tiles * (padded(inputs) + padded(outputs)) + (not is_constant) * inputs * padded(outputs)
        moving = places * transformed * 4 * TRANSFORM_TRIPS / RATES.copied_bytes_per_cycle
        return product_cycles(places, tiles, padded(outputs)) + moving

    def cycles(tile: Sides) -> float:
        return geometric_mean(cycles_for(tile, image) for image in images)

    direct = geometric_mean(product_cycles(WINDOW**2, prod(image), outputs) for image in images)
    shapes = (min(permutations(sides), key=cycles) for sides in combinations_with_replacement(POINTS, 2))
    best = sorted(shapes, key=cycles)[:MAX_TILES]
    return [tile for tile in best if cycles(tile) <= min(direct / MIN_GAIN, MAX_SLOWDOWN * cycles(best[0]))]


def _rewrite(sch: Schedule, block: BlockRV, tile: Sides, target: Target) -> None:
    for pad in [sch.find(pad) for pad in padding.pads(sch, block)]:
        sch.compute_inline(pad)
    taps, scales, filters, image, spread, _, sums, result = sch.winograd(block, tile)
    for writer in spread, block:  # A transform visits all the places of a tile.
        pad_rows(sch, writer, -3)
    if _is_channels_last(sch.get(image)):
        sch.compute_inline(image)
    # The epilogue takes each tile while it is in L1.
    while consumer := tiling.sole_consumer(sch, result):
        inline.inline_if_free(sch, result, target)
        if sch.has(result):
            break
        result = consumer
    with attempt(sch):
        sch.reverse_compute_at(result, sch.get_loops(sums)[-1], preserve_unit_loops=True)
    for transform in filters, spread, sums:
        if patterns.size(sch.get(transform).definition) * LANES * prod(tile) >= loops.MIN_PARALLEL_INSTANCES:
            _share_out(sch, sch.get_loops(transform), target.cores, has_ranges(sch.func) and transform is sums)
    for finished in taps, scales, filters, spread, sums:
        sch.annotate(finished, "schedule_rule", "None")


def _share_out(sch: Schedule, nest: list[LoopRV], cores: int, by_tile: bool) -> None:
    """Run as few outer loops in parallel as keep all cores about equally busy, or those down to a row of tiles."""
    tasks = accumulate((sch.get(loop).extent for loop in nest), mul)
    even = (depth for depth, count in enumerate(tasks, 1) if count >= MIN_BALANCE * cores * -(-count // cores))
    sch.parallel(tiling.fuse(sch, nest[: -2 if by_tile else next(even, len(nest))]))


def _is_channels_last(copy: Block) -> bool:
    channel = copy.definition.axes[-1].var
    return all(patterns.offset(access).coefficient(channel) == 1 for access in patterns.inputs(copy.definition))
