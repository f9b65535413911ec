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
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Buffer, Const, Expr, Load
from sketchtune.ir.index import ZERO, Index, Padded, Var, ravel, real_extent, unravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import product_of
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
        # With ranges, the tiles of a call are numbered without gaps, so that the product has one run of rows.
        self.grid = [*map(real_extent, conv.batch)]
        self.grid += [-(-real_extent(slide.place) // side) for slide, side in zip(conv.slides, sides)]
        self.tiles = product_of(self.grid)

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
            return _within([(output, Index(self.outputs))], Rewrite(values).expr(conv.weight), 0.0)

        return _elementwise(self.taps, value)

    def copy_image(self) -> Definition:
        def value(*indices: Index) -> Expr:
            *outer, y, x, channel = indices
            conv, (rows, columns) = self.conv, self.conv.slides
            values = dict(zip(conv.groups + conv.batch, outer)) | _digits(conv.inputs, channel)
            pixel = Rewrite(values | rows.at(y) | columns.at(x)).expr(conv.image)
            ends = [(index, real_extent(slide.place) + WINDOW - 1) for slide, index in zip(conv.slides, (y, x))]
            ends += [(values[var], real_extent(var)) for var in conv.batch]
            return _within([*ends, (channel, Index(self.inputs))], pixel, 0.0)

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
        axes, (*batch, row, column), tile = self._by_number() if self.tiles.terms else self._by_position()
        axes, pixel, place = self._tile(self.image, self.spread, axes, (*batch, row, column), tile)
        (height, width), extents = self.sides, [real_extent(slide.place) for slide in self.conv.slides]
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
        *_, places, _, outputs = self.products.shape
        axes = [*_twins(self.conv.groups), Var("place", places), self._tile_axis(), Var("co", outputs)]
        ci = Var("ci", self.inputs)
        *batch, tile, co = element = tuple(var.index for var in axes)
        total = Load(self.products, element)
        term = ops.op("mul", Load(self.spread, (*batch, tile, ci.index)), Load(self.filters, (*batch, ci.index, co)))
        body, init = assign(total, ops.op("add", total, term)), assign(total, 0.0)
        return replace(old, axes=(*map(Axis, axes), Axis(ci, reduce=True)), body=(body,), init=(init,), read_order=())

    def transform_products(self) -> Definition:
        *_, tile = grid = self._by_position()
        axes, pixel, place = self._tile(self.sums, self.products, *grid)
        results, result = scratch("results", *self.sides)
        *outer, panel = (var.index for var in axes)

        def bounds(lane: Index) -> tuple[Expr, Expr, Expr]:
            scale = Load(self.scales, (*outer[: len(self.conv.groups)], panel, lane))
            return place(self.upper, lane), place(self.lower, lane), scale

        half, body = transform([a.T for a in self.a], self._as_tile(place), result)
        pixels, direct = self._direct_sum(axes, result)
        excess, guarded = tile_guard.if_unsound(bounds, direct)
        # One store writes the whole tile, which lets lowering shrink `sums` to a tile when its consumer is placed here.
        body = branch([ops.op("lt", tile, self.tiles)], (*body, *guarded))
        body += (in_lanes(self.sides, lambda *at: [assign(pixel(*at), result(*at))]),)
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

    def _tile_axis(self) -> Var:
        return Padded("tile", self.spread.shape[-2], self.tiles) if self.tiles.terms else Var("tile", self.tiles.const)

    def _by_position(self) -> tuple[list[Var], Sequence[Index], Index]:
        """Make an axis for each dimension of the grid of tiles. Return those, a tile's position, and its number."""
        axes = [*_twins(self.conv.batch), *map(Var, ("row", "column"), self.counts)]
        number = sum((product_of((var.index, *self.grid[dim + 1 :])) for dim, var in enumerate(axes)), ZERO)
        return axes, [var.index for var in axes], number

    def _by_number(self) -> tuple[list[Var], Sequence[Index], Index]:
        """Likewise, with one axis that counts the tiles. No analysis could tell that positions write apart."""
        rest, position = (axis := self._tile_axis()).index, []
        for count in reversed(self.grid):
            count = ops.index(ops.op("max", count, 1))
            position.append(ops.index(ops.op("floormod", rest, count)))
            rest = ops.index(ops.op("floordiv", rest, count))
        return [axis], position[::-1], axis.index

    def _tile(
        self, image: Buffer, transformed: Buffer, tiles: list[Var], position: Sequence[Index], tile: Index
    ) -> tuple[list[Var], Tile, Callable[[Index, Index], Load]]:
        """Make the axes of a transform between these buffers. Return them, its pixels, and its places."""
        groups, lanes = _twins(self.conv.groups), Var("panel", image.shape[-1] // LANES)
        axes, (*outer, row, column), panel = (
            [*groups, *tiles, lanes],
            [*(g.index for g in groups), *position],
            lanes.index,
        )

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


def _within(ends: Iterable[tuple[Index, Index]], value: Expr, otherwise: float) -> Expr:
    return ops.op("if_then_else", ops.all_of(ops.op("lt", index, end) for index, end in ends), value, otherwise)


def _magnitudes(tile: Tile, shape: Sequence[int], lane: Index) -> list[Expr]:
    return [ops.op("abs", tile(Index(i), Index(j), lane)) for i, j in product(*map(range, shape))]
