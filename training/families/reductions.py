"""Reductions of one tensor, and the norms that are made of them."""

import math

from sketchtune import PrimFunc, te
from training.draw import Draw, axis, mapped

# The reduction, and its term.
STATISTICS = (
    (te.sum, lambda x: x),
    (te.sum, lambda x: x * x),
    (te.sum, te.abs),
    (te.max, lambda x: x),
    (te.max, te.abs),
    (te.min, lambda x: x),
)


class Along:
    """A new input of two to four dimensions, and some of them to reduce: the last, the first, or any."""

    def __init__(self, draw: Draw, whole: bool = False) -> None:
        rank = draw.weighted({2: 6, 3: 3, 4: 1})
        self.input = draw.input([draw.size(4, {2: 16384, 3: 512, 4: 96}[rank]) for _ in range(rank)], "x")
        some = sorted(draw.shuffled(range(rank))[: draw.count(1, rank - 1)])
        self.dims = list(range(rank)) if whole else draw.one_of([rank - 1], [rank - 1], [0], some)
        self.extents = [self.input.shape[dim] for dim in self.dims]
        self.count = math.prod(self.extents)

    def kept(self, indices) -> tuple:
        return tuple(index for dim, index in enumerate(indices) if dim not in self.dims)

    def reduced(self, name: str, reduce, term, *tensors: te.Tensor) -> te.Tensor:
        """The reduction of `term` of the elements of `tensors`, which have the input's shape."""
        axes = {dim: axis(extent, f"k{dim}") for dim, extent in zip(self.dims, self.extents)}

        def element(*indices):
            rest = iter(indices)
            at = [axes[dim] if dim in axes else next(rest) for dim in range(self.input.ndim)]
            return reduce(term(*(tensor[at] for tensor in tensors)), list(axes.values()))

        return te.compute(self.kept(self.input.shape), element, name)

    def spread(self, name: str, function, tensor: te.Tensor, *reduced: te.Tensor) -> te.Tensor:
        """`function` of each element of `tensor`, and of the results of the reductions that it was part of."""
        return te.compute(tensor.shape, lambda *i: function(tensor[i], *(r[self.kept(i)] for r in reduced)), name)


def reduction(draw: Draw) -> PrimFunc:
    """One or two statistics of a tensor, or its inner product with another."""
    along = Along(draw, whole=draw.chance(0.12))
    if draw.chance(0.2):
        other = draw.input(along.input.shape, "y")
        return draw.program("reduction", along.reduced("dot", te.sum, lambda x, y: x * y, along.input, other))
    chosen = draw.shuffled(STATISTICS)[: draw.weighted({1: 3, 2: 1})]
    results = [along.reduced(f"statistic{number}", *each, along.input) for number, each in enumerate(chosen)]
    return draw.program("reduction", *results)


def softmax(draw: Draw) -> PrimFunc:
    """A softmax, its logarithm, or the logarithm of its denominator."""
    along = Along(draw)
    top = along.reduced("top", te.max, lambda x: x, along.input)
    powers = along.spread("powers", lambda x, m: te.exp(x - m), along.input, top)
    total = along.reduced("total", te.sum, lambda x: x, powers)
    if draw.chance(0.65):
        return draw.program("softmax", along.spread("softmax", lambda x, s: x / s, powers, total))
    logsumexp = mapped("logsumexp", lambda m, s: m + te.log(s), top, total)
    if draw.chance(0.4):
        return draw.program("softmax", logsumexp)
    return draw.program("softmax", along.spread("log_softmax", lambda x, s: x - s, along.input, logsumexp))


def norm(draw: Draw) -> PrimFunc:
    """A layer, batch or RMS norm, perhaps of a sum of two inputs."""
    along = Along(draw)
    x, n = along.input, along.count
    if draw.chance(0.2):
        x = mapped("added", lambda a, b: a + b, x, draw.input(x.shape, "skip"))
    if draw.chance(0.6):
        x = along.spread("centred", lambda a, s: a - s / n, x, along.reduced("total", te.sum, lambda a: a, x))
    factor = mapped("factor", lambda s: te.rsqrt(s / n + 1e-5), along.reduced("squares", te.sum, lambda a: a * a, x))
    scale = draw.input(x.shape[-1:], "scale")
    normed = te.compute(x.shape, lambda *i: x[i] * factor[along.kept(i)] * scale[i[-1]], "normed")
    return draw.program("norm", normed)
