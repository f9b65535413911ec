"""The stages of Winograd's algorithm for a 3x3 convolution. `tile_guard.py` says which tiles get the direct sum.

Stored traces replay through these stages, so other arithmetic or other loops need a new version of the primitive.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from math import inf, prod

from sketchtune.analysis.convolution import WINDOW, Convolution, convolution
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load
from sketchtune.ir.index import Index, Var, ravel, unravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Body, Definition, Stmt, Store
from sketchtune.schedule.primitives import tile_guard
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind
from sketchtune.schedule.primitives.packing import in_new_loops, sum_of_products
from sketchtune.schedule.primitives.transforms import (
    LANES,
    Tile,
    assign,
    fold,
    in_lanes,
    loops,
    matrices,
    padded,
    scratch,
    transform,
)

# The interpolation points for each side of a tile. Those of 4 round half as much as 0, 1, -1, 2, -2 would.
POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 1.0, -1.0, 0.5, -2.0)}


@lru_cache(maxsize=8)  # Every candidate of a sketch replays this step, and so they share its nodes' analyses.
def winograd(at: Cursor, sides: tuple[int, ...]) -> tuple[Block, list[Block]]:
    """Return the new root, and the blocks in the order in which they run."""
    store, start, _ = sum_of_products(at)
    if len(sides) != 2 or not POINTS.keys() >= set(sides):
        raise at.refusal(f"can have tiles of {' or '.join(map(str, POINTS))} results a side, not {list(sides)}")
    if (found := convolution(at.definition)) is None:
        raise at.refusal("is not a convolution with a 3x3 window that slides in steps of 1")
    if store.buffer.dtype != "float32":
        raise at.refusal(f"sums in {store.buffer.dtype}; Winograd's algorithm is for float32")
    stages = _Stages(found, sides)
    definitions = (
        stages.copy_taps(),
        stages.measure_taps(),
        stages.transform_taps(),
        stages.copy_image(),
        stages.transform_image(),
        stages.multiply(at.definition),
        stages.transform_products(),
        stages.copy_out(at.definition, store, start),
    )
    nests, blocks = zip(*map(in_new_loops, definitions))
    return reallocate(refind(at.nest.replace(*nests), at.scope), add=stages.buffers), list(blocks)


class _Stages:
    """The buffers and blocks for one convolution. Channels go last, padded to whole panels of `LANES`."""

    def __init__(self, conv: Convolution, sides: tuple[int, ...]) -> None:
        self.conv, self.sides, self.spans = conv, sides, [side + WINDOW - 1 for side in sides]
        self.a, self.g, self.b = zip(*(matrices(POINTS[side], WINDOW) for side in sides))
        self.upper, self.lower = (Index(prod(self.spans) + extra) for extra in range(tile_guard.PLACES))
        self.inputs, self.outputs = (prod(_extents(axes)) for axes in (conv.inputs, conv.outputs))
        self.counts = [-(-slide.place.extent // side) for slide, side in zip(conv.slides, sides)]

        groups, batch, places = _extents(conv.groups), _extents(conv.batch), prod(self.spans) + tile_guard.PLACES
        inputs, outputs = padded(self.inputs), padded(self.outputs)
        tiles, area = prod((*batch, *self.counts)), [count * side for count, side in zip(self.counts, sides)]
        self.taps = Buffer("taps", (*groups, outputs // LANES, WINDOW, WINDOW, self.inputs, LANES))
        self.scales = Buffer("scales", (*groups, outputs // LANES, LANES))
        self.filters = Buffer("filters", (*groups, places, self.inputs, outputs))
        self.image = Buffer("image", (*groups, *batch, *(extent + WINDOW - 1 for extent in area), inputs))
        self.spread = Buffer("spread", (*groups, places, tiles, inputs))
        self.products = Buffer("products", (*groups, places, tiles, outputs))
        self.sums = Buffer("sums", (*groups, *batch, *area, outputs))
        self.buffers = self.taps, self.scales, self.filters, self.image, self.spread, self.products, self.sums

    def copy_taps(self) -> Definition:
        def value(*indices: Index) -> Expr:
            *groups, panel, i, j, channel, lane = indices
            conv, output = self.conv, panel * LANES + lane
            values = dict(zip(conv.groups, groups)) | _digits(conv.inputs, channel) | _digits(conv.outputs, output)
            values |= {slide.tap: slide.offset(pixel) for slide, pixel in zip(conv.slides, (i, j))}
            return _within([(output, self.outputs)], Rewrite(values).expr(conv.weight), 0.0)

        return _elementwise(self.taps, value)

    def copy_image(self) -> Definition:
        def value(*indices: Index) -> Expr:
            *outer, y, x, channel = indices
            conv, (rows, columns) = self.conv, self.conv.slides
            values = dict(zip(conv.groups + conv.batch, outer)) | _digits(conv.inputs, channel)
            pixel = Rewrite(values | rows.at(y) | columns.at(x)).expr(conv.image)
            ends = [(index, slide.place.extent + WINDOW - 1) for slide, index in zip(conv.slides, (y, x))]
            return _within([*ends, (channel, self.inputs)], pixel, 0.0)

        return _elementwise(self.image, value)

    def measure_taps(self) -> Definition:
        """Find the largest magnitude among the weights of each output channel."""
        axes = [*_twins(self.conv.groups), Var("panel", self.scales.shape[-2])]
        outer = tuple(var.index for var in axes)

        def include(channel: Index, lane: Index) -> list[Stmt]:
            sizes = _magnitudes(lambda i, j, _: Load(self.taps, (*outer, i, j, channel, lane)), (WINDOW, WINDOW), lane)
            scale = Load(self.scales, (*outer, lane))
            return [assign(scale, ops.op("max", scale, fold("max", sizes)))]

        clear = in_lanes([], lambda lane: [assign(Load(self.scales, (*outer, lane)), 0.0)])
        return Definition("scales", tuple(map(Axis, axes)), (clear, in_lanes([self.inputs], include, "serial")))

    def transform_taps(self) -> Definition:
        axes = [*_twins(self.conv.groups), Var("ci", self.inputs), Var("panel", self.filters.shape[-1] // LANES)]
        *groups, channel, panel = (var.index for var in axes)

        def tap(i: Index, j: Index, lane: Index) -> Load:
            return Load(self.taps, (*groups, panel, i, j, channel, lane))

        def place(position: Index, lane: Index) -> Load:
            return Load(self.filters, (*groups, position, channel, panel * LANES + lane))

        def bounds(lane: Index) -> Body:
            sizes = _magnitudes(tap, (WINDOW, WINDOW), lane)
            upper, lower = tile_guard.of_taps(sizes, Load(self.scales, (*groups, panel, lane)))
            return assign(place(self.upper, lane), upper), assign(place(self.lower, lane), lower)

        half, body = transform(self.g, tap, self._as_tile(place))
        return Definition("filters", tuple(map(Axis, axes)), (*body, in_lanes([], bounds)), allocs=(half,))

    def transform_image(self) -> Definition:
        axes, pixel, place = self._tile(self.image, self.spread)
        *_, row, column, _ = (var.index for var in axes)
        (height, width), extents = self.sides, [slide.place.extent for slide in self.conv.slides]
        patch, held = scratch("patch", *self.spans)
        strips, strip = scratch("strips", height, self.spans[1])

        def strip_sums(j: Index, lane: Index) -> list[Stmt]:
            sizes = [ops.op("abs", held(Index(i), j, lane)) for i in range(self.spans[0])]
            return [assign(strip(Index(i), j, lane), fold("add", sizes[i : i + WINDOW])) for i in range(height)]

        def window(i: int, j: int, lane: Index) -> Expr:
            total = fold("add", [strip(Index(i), Index(j + step), lane) for step in range(WINDOW)])
            return _within(zip((row * height + i, column * width + j), extents), total, inf)

        def bounds(lane: Index) -> Body:
            windows = [window(i, j, lane) for i, j in product(range(height), range(width))]
            upper, lower = tile_guard.of_pixels(_magnitudes(held, self.spans, lane), windows)
            return assign(place(self.upper, lane), upper), assign(place(self.lower, lane), lower)

        load = in_lanes(self.spans, lambda *at: [assign(held(*at), pixel(*at))])
        half, body = transform([b.T for b in self.b], held, self._as_tile(place))
        body = load, *body, in_lanes(self.spans[1:], strip_sums), in_lanes([], bounds)
        return Definition("spread", tuple(map(Axis, axes)), body, allocs=(patch, half, strips))

    def multiply(self, old: Definition) -> Definition:
        names = [*(var.name for var in self.conv.groups), "place", "tile", "co"]
        axes, ci = list(map(Var, names, self.products.shape)), Var("ci", self.inputs)
        *batch, tile, co = element = tuple(var.index for var in axes)
        total = Load(self.products, element)
        term = ops.op("mul", Load(self.spread, (*batch, tile, ci.index)), Load(self.filters, (*batch, ci.index, co)))
        body, init = assign(total, ops.op("add", total, term)), assign(total, 0.0)
        return replace(old, axes=(*map(Axis, axes), Axis(ci, reduce=True)), body=(body,), init=(init,), read_order=())

    def transform_products(self) -> Definition:
        axes, pixel, place = self._tile(self.sums, self.products)
        results, result = scratch("results", *self.sides)
        *outer, panel = (var.index for var in axes)

        def bounds(lane: Index) -> tuple[Expr, Expr, Expr]:
            scale = Load(self.scales, (*outer[: len(self.conv.groups)], panel, lane))
            return place(self.upper, lane), place(self.lower, lane), scale

        half, body = transform([a.T for a in self.a], self._as_tile(place), result)
        pixels, direct = self._direct_sum(axes, result)
        excess, guarded = tile_guard.if_unsound(bounds, direct)
        # One store writes the whole tile, which lets lowering shrink `sums` to a tile when its consumer is placed here.
        body += *guarded, in_lanes(self.sides, lambda *at: [assign(pixel(*at), result(*at))])
        return Definition("sums", tuple(map(Axis, axes)), body, allocs=(half, results, excess, pixels))

    def _direct_sum(self, axes: Sequence[Var], result: Tile) -> tuple[Buffer, Body]:
        """Return the statements that compute a tile again, and their buffer for its pixels."""
        *outer, row, column, panel = (var.index for var in axes)
        pixels = Buffer("pixels", (*self.spans, self.image.shape[-1]))

        def load(i: Index, j: Index, channels: Index, lane: Index) -> list[Stmt]:
            channel = channels * LANES + lane
            pixel = Load(self.image, (*outer, row * self.sides[0] + i, column * self.sides[1] + j, channel))
            return [Store(pixels, (i, j, channel), pixel)]

        def add(y: Index, x: Index, channel: Index, i: Index, j: Index, lane: Index) -> list[Stmt]:
            tap = Load(self.taps, (*outer[: len(self.conv.groups)], panel, y, x, channel, lane))
            term = ops.op("mul", Load(pixels, (i + y, j + x, channel)), tap)
            return [assign(result(i, j, lane), ops.op("add", result(i, j, lane), term))]

        body = (
            in_lanes([*self.spans, pixels.shape[-1] // LANES], load, "serial"),
            in_lanes(self.sides, lambda *at: [assign(result(*at), 0.0)]),
            *loops([WINDOW, WINDOW, self.inputs], lambda *term: [in_lanes(self.sides, partial(add, *term))]),
        )
        return pixels, body

    def copy_out(self, old: Definition, store: Store, start: Expr) -> Definition:
        conv, spatial = self.conv, [axis.var for axis in old.axes if not axis.reduce]
        outer = [*conv.groups, *conv.batch, *(slide.place for slide in conv.slides)]
        channel = ravel([var.index for var in conv.outputs], _extents(conv.outputs))
        total: Expr = Load(self.sums, (*(var.index for var in outer), channel))
        total = total if start == Const(0.0, "float32") else ops.op("add", start, total)
        axes = _twins(spatial)
        body = Rewrite({var: twin.index for var, twin in zip(spatial, axes)}).stmt(replace(store, value=total))
        return Definition(f"{store.buffer.name}_unpack", tuple(map(Axis, axes)), (body,))

    def _tile(self, image: Buffer, transformed: Buffer) -> tuple[list[Var], Tile, Callable[[Index, Index], Load]]:
        """Make the axes of a transform between these buffers. Return them, its pixels, and its places."""
        groups = _twins(self.conv.groups)
        tiles = [*_twins(self.conv.batch), *map(Var, ("row", "column"), self.counts)]
        axes = [*groups, *tiles, Var("panel", image.shape[-1] // LANES)]
        *outer, row, column, panel = (var.index for var in axes)
        tile = ravel([var.index for var in tiles], _extents(tiles))

        def pixel(i: Index, j: Index, lane: Index) -> Load:
            return Load(image, (*outer, row * self.sides[0] + i, column * self.sides[1] + j, panel * LANES + lane))

        def place(position: Index, lane: Index) -> Load:
            return Load(transformed, (*outer[: len(groups)], position, tile, panel * LANES + lane))

        return axes, pixel, place

    def _as_tile(self, place: Callable[[Index, Index], Load]) -> Tile:
        return lambda i, j, lane: place(i * self.spans[1] + j, lane)


def _extents(axes: Iterable[Var]) -> tuple[int, ...]:
    return tuple(var.extent for var in axes)


def _twins(axes: Iterable[Var]) -> list[Var]:
    return [Var(var.name, var.extent) for var in axes]


def _digits(axes: Sequence[Var], position: Index) -> dict[Var, Index]:
    return dict(zip(axes, unravel(position, _extents(axes))))


def _elementwise(buffer: Buffer, value: Callable[..., Expr]) -> Definition:
    axes = [Var(f"v{dim}", extent) for dim, extent in enumerate(buffer.shape)]
    indices = tuple(var.index for var in axes)
    return Definition(buffer.name, tuple(map(Axis, axes)), (Store(buffer, indices, value(*indices)),))


def _within(ends: Iterable[tuple[Index, int]], value: Expr, otherwise: float) -> Expr:
    return ops.op("if_then_else", ops.all_of(ops.op("lt", index, end) for index, end in ends), value, otherwise)


def _magnitudes(tile: Tile, shape: Sequence[int], lane: Index) -> list[Expr]:
    return [ops.op("abs", tile(Index(i), Index(j), lane)) for i, j in product(*map(range, shape))]
