"""Programs whose stages reduce nothing, or only a few taps: stencils, image pipelines, transposes, element-wise."""

import itertools
import operator

from sketchtune import PrimFunc, te
from training.draw import ACTIVATIONS, Draw, axis, mapped

SIDES = {1: (1 << 15, 1 << 20), 2: (48, 2048), 3: (16, 160)}  # by rank
BINARY = operator.add, operator.sub, operator.mul, te.max, lambda a, b: te.sqrt(a * a + b * b)


def _shifted(tensor: te.Tensor, indices, offsets):
    return tensor[[index + offset for index, offset in zip(indices, offsets)]]


def _filtered(draw: Draw, name: str, tensor: te.Tensor, taps) -> te.Tensor:
    """A weighted sum of the elements at the offsets `taps`, wherever all of them lie inside."""
    weights = [round(draw.rng.uniform(0.05, 0.5), 2) for _ in taps]
    shape = [size - max(offsets) for size, offsets in zip(tensor.shape, zip(*taps))]
    return te.compute(shape, lambda *i: sum(_shifted(tensor, i, tap) * w for tap, w in zip(taps, weights)), name)


def _relaxed(name: str, grid: te.Tensor, taps, radius: int) -> te.Tensor:
    """The mean of the elements at `taps` around each element. The border stays as it is."""

    def element(*i):
        inside = te.all(*(side for x, size in zip(i, grid.shape) for side in (x >= radius, x < size - radius)))
        mean = sum(_shifted(grid, [x - radius for x in i], tap) for tap in taps) * (1 / len(taps))
        return te.if_then_else(inside, mean, grid[i])

    return te.compute(grid.shape, element, name)


def stencil(draw: Draw) -> PrimFunc:
    """One to three time steps of a star or a box."""
    rank, radius = draw.weighted({1: 1, 2: 5, 3: 3}), draw.weighted({1: 3, 2: 1})
    grid = draw.input([draw.size(*SIDES[rank]) for _ in range(rank)], "grid")
    taps = list(itertools.product(range(2 * radius + 1), repeat=rank))
    if len(taps) > 9 or draw.chance(0.6):
        taps = [tap for tap in taps if sum(offset != radius for offset in tap) <= 1]
    keeps_border = draw.chance(0.4)
    for step in range(draw.count(1, 3)):
        name = f"step{step}"
        grid = _relaxed(name, grid, taps, radius) if keeps_border else _filtered(draw, name, grid, taps)
    return draw.program("stencil", grid)


def _blur(draw: Draw, name: str, image: te.Tensor) -> te.Tensor:
    width = range(draw.one_of(3, 3, 5, 7))
    across = _filtered(draw, f"{name}_across", image, [(0, x) for x in width])
    return _filtered(draw, name, across, [(y, 0) for y in width])


def _sharpen(draw: Draw, name: str, image: te.Tensor) -> te.Tensor:
    blurred = _blur(draw, f"{name}_blurred", image)
    radius = (image.shape[0] - blurred.shape[0]) // 2
    return te.compute(blurred.shape, lambda y, x: image[y + radius, x + radius] * 2 - blurred[y, x], name)


def _edges(draw: Draw, name: str, image: te.Tensor) -> te.Tensor:
    taps = list(itertools.product((0, 1, 2), (0, 2)))
    dx, dy = _filtered(draw, f"{name}_dx", image, taps), _filtered(draw, f"{name}_dy", image, [t[::-1] for t in taps])
    return mapped(name, draw.one_of(*BINARY), dx, dy)


def _correlate(draw: Draw, name: str, image: te.Tensor) -> te.Tensor:
    side = draw.one_of(3, 5, 7)
    weight, ry, rx = draw.input((side, side), f"{name}_weight"), axis(side, "ry"), axis(side, "rx")
    shape = [size - side + 1 for size in image.shape]
    return te.compute(shape, lambda y, x: te.sum(image[y + ry, x + rx] * weight[ry, rx], [ry, rx]), name)


def _dilate(draw: Draw, name: str, image: te.Tensor) -> te.Tensor:
    ry, rx = axis(3, "ry"), axis(3, "rx")
    return te.compute([size - 2 for size in image.shape], lambda y, x: te.max(image[y + ry, x + rx], [ry, rx]), name)


def _halve(draw: Draw, name: str, image: te.Tensor) -> te.Tensor:
    def element(y, x):
        return sum(image[2 * y + a, 2 * x + b] for a in (0, 1) for b in (0, 1)) * 0.25

    return te.compute([size // 2 for size in image.shape], element, name)


def _double(draw: Draw, name: str, image: te.Tensor) -> te.Tensor:
    def element(y, x):
        return (image[y // 2, x // 2] + image[(y + 1) // 2, (x + 1) // 2]) * 0.5

    return te.compute([2 * size - 2 for size in image.shape], element, name)


def _tone(draw: Draw, name: str, image: te.Tensor) -> te.Tensor:
    return mapped(name, draw.one_of(*ACTIVATIONS), image)


def pipeline(draw: Draw) -> PrimFunc:
    """Two to four different filters of an image, which may be of bytes."""
    of_bytes = draw.chance(0.25)
    image = draw.input((draw.size(96, 1024), draw.size(96, 2048)), "image", "uint8" if of_bytes else None)
    if of_bytes:
        image = mapped("widened", lambda x: x.astype(draw.dtype) * (1 / 255), image)
    filters = draw.shuffled([_blur, _sharpen, _edges, _correlate, _dilate, _halve, _double, _tone])
    for apply in filters[: draw.count(2, 4)]:
        image = apply(draw, apply.__name__.strip("_"), image)
    return draw.program("pipeline", image)


def _tensor(draw: Draw, rank: int) -> te.Tensor:
    return draw.input([draw.size(3, {1: 1 << 20, 2: 4096, 3: 384, 4: 96}[rank]) for _ in range(rank)], "x")


def transpose(draw: Draw) -> PrimFunc:
    x = _tensor(draw, draw.weighted({2: 2, 3: 2, 4: 2}))
    order = draw.shuffled(range(x.ndim))
    if order == sorted(order):
        order.reverse()
    y = te.compute([x.shape[dim] for dim in order], lambda *i: x[[i[order.index(dim)] for dim in range(x.ndim)]], "y")
    return draw.program("transpose", draw.epilogue(y) if draw.chance(0.4) else y)


def _broadcast(draw: Draw, name: str, x: te.Tensor) -> te.Tensor:
    """`x` combined with a new input that has some of its dimensions."""
    dims = [dim for dim in range(x.ndim) if draw.chance(0.65)] or [x.ndim - 1]
    other, combine = draw.input([x.shape[dim] for dim in dims], f"{name}_operand"), draw.one_of(*BINARY)
    return te.compute(x.shape, lambda *i: combine(x[i], other[[i[dim] for dim in dims]]), name)


def elementwise(draw: Draw) -> PrimFunc:
    x = _tensor(draw, draw.count(1, 4))
    for step in range(draw.count(1, 5)):
        x = draw.one_of(_broadcast, _broadcast, _tone)(draw, f"step{step}", x)
    return draw.program("elementwise", x)
