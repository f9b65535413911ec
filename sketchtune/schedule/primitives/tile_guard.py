"""The guard of Winograd's algorithm: a test at run time for the tiles that it would compute too inexactly.

A tile's results are mixed from all its pixels and all nine taps, so their rounding errors are in proportion to

    upper = the 2-norm, over the input channels, of (the largest |pixel| of the tile) * (the largest |tap|)

The direct sum's error is in proportion to a result's own sum of |pixel * tap|, which is at least

    lower = the sum, over the input channels, of (the least sum of |pixel| over a window) * (the least |tap|)

The square of `upper`, and `lower`, are sums of products over the channels, so they are two more places of the batched
product. A tile is sound if `upper <= MAX_RATIO * lower`, and both are finite.
"""

from collections.abc import Callable, Sequence

from sketchtune.ir import ops
from sketchtune.ir.annotations import PAIRWISE, UNLIKELY
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import Index, Var
from sketchtune.ir.stmt import Body, For, If
from sketchtune.schedule.primitives.transforms import LANES, assign, fold

PLACES = 2

# On photographs, upper / lower in a trained ResNet is typically 2 to 30, by layer, and at most about 130.
MAX_RATIO = 128
# Much of that is slack in `lower`, since the least of nine taps is typically this share of the largest. Where taps are
# more alike it is taken to be no more, or the guard would let far larger errors through for them.
LEAST_TAP = 1 / 16

# The squares must not underflow, which would hide an outlier. So taps are divided by the largest of their output
# channel, and a factor of `upper` that is not 0 is raised to a floor. The floors' product is the root of the least
# normal float32. Data below a floor get the direct sum, as do those whose square overflows.
TAP_FLOOR, PIXEL_FLOOR = 2.0**-19, 2.0**-44
# More than the transforms and the sum amplify `upper` by. Times this, it overflows before any of them does.
HEADROOM = 2.0**24


def of_taps(taps: Sequence[Expr], scale: Expr) -> tuple[Expr, Expr]:
    """Return a filter's factors in both sums, from its taps' magnitudes and the largest of its output channel."""
    largest = fold("max", taps)
    upper = _square(largest, ops.op("div", largest, scale), TAP_FLOOR)
    return upper, fold("min", [*taps, ops.op("mul", largest, LEAST_TAP)])


def of_pixels(pixels: Sequence[Expr], windows: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Return a tile's factors in both sums, from its pixels' magnitudes and their sum over each window."""
    largest = fold("max", pixels)
    return _square(largest, largest, PIXEL_FLOOR), fold("min", windows)


def if_unsound(bounds: Callable[[Index], tuple[Expr, Expr, Expr]], body: Body) -> tuple[Buffer, Body]:
    """Return a scratch buffer, and statements that run `body` unless the tile is sound in every lane.

    `bounds` gives a lane's two sums, and the scale of its taps.
    """
    worst, lane = Load(Buffer("excess", ()), ()), Var("lane", LANES)
    squares, lower, scale = bounds(lane.index)
    upper = ops.op("mul", ops.op("sqrt", squares), ops.op("mul", scale, HEADROOM))
    # The difference is NaN if either bound is, and also if both are infinite.
    excess = ops.op("sub", ops.op("mul", upper, 1 / (MAX_RATIO * HEADROOM)), lower)
    test = For(lane, (assign(worst, ops.op("max", worst, excess)),), attrs={PAIRWISE: 1})
    rare = For(Var("once", 1), body, attrs={UNLIKELY: 1})
    return worst.buffer, (assign(worst, 0.0), test, If(ops.op("ne", worst, 0.0), (rare,)))


def _square(largest: Expr, scaled: Expr, floor: float) -> Expr:
    raised = ops.op("max", scaled, floor)
    return ops.op("select", ops.op("eq", largest, 0.0), 0.0, ops.op("mul", raised, raised))
