"""Resizing. The place of an output in the input is a ratio of integers, so that rounding it is index arithmetic."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.polynomials import MAX_POINTS, values_of
from sketchtune.language import te
from sketchtune.models.dims import Dim, Undecided, bounds, common_factor, maximum, minimum
from sketchtune.models.operators.operands import Ints, Operand, Sizes, axes_of, clamped, in_float32, replaced, stage
from sketchtune.models.operators.reductions import reduced
from sketchtune.models.operators.registry import operator

FILTERS = {"linear": 1, "cubic": 2}  # how many pixels each reaches to either side
FINEST_SCALE = 1 << 12  # a scale is read as the nearest fraction with no larger denominator: float32's 0.6 as 3/5


@operator("Resize")
@in_float32
def resize(
    x: Operand,
    /,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sizes = (),
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Literal[
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
    opset: int,
) -> Any:
    """Resize one axis after another. `roi` and `extrapolation_value` concern only cropping, which is refused."""
    if opset < 11 and mode != "cubic":
        return upsample(x, roi, mode=mode)  # its second input was then the scales
    if mode != "nearest" and not dtypes.is_float(x.dtype):
        raise Error(f"mode={mode!r} is not supported for {x.dtype}")
    dims = axes_of(axes or range(x.ndim), x.ndim)
    olds = [x.shape[dim] for dim in dims]
    found = _sized(olds, sizes, keep_aspect_ratio_policy) if sizes else map(_scaled, olds, scales)
    for dim, old, (new, (up, down)) in zip(dims, olds, found, strict=True):
        if up != down:
            placement = _placement(coordinate_transformation_mode, old, new, up, down)
            stretch = max(Fraction(int(down), int(up)), 1) if antialias and mode != "nearest" else 1
            if mode == "cubic" or stretch != 1:
                x = _filtered(x, dim, new, placement, mode, stretch, cubic_coeff_a, exclude_outside)
            else:
                x = _along(x, dim, new, *placement, nearest_mode if mode == "nearest" else mode)
    return x


@operator("Upsample")
def upsample(x: Operand, /, scales: Sequence[float], *, mode: Literal["nearest", "linear"] = "nearest") -> Any:
    if min(scales) < 1:
        raise Error("a scale below 1 is not supported before opset 11")
    return resize(x, (), scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor", opset=11)


def _sized(olds: Sizes, sizes: Sizes, policy: str) -> list[tuple[Any, tuple[Any, Any]]]:
    """Return each new size with its scale. To keep the aspect ratio, all take the least or the greatest scale."""
    if policy == "stretch":
        return [(new, _ratio(new, old)) for old, new in zip(olds, sizes, strict=True)]
    scales = (Fraction(int(new), int(old)) for old, new in zip(olds, sizes, strict=True))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [(int(old * scale + Fraction(1, 2)), scale.as_integer_ratio()) for old in olds]


def _ratio(new: Any, old: Any) -> tuple[Any, Any]:
    """Return `new / old` as a numerator and a denominator, which are numbers if it is the same at every size."""
    up, down = bounds(new)[1], bounds(old)[1]
    return (up, down) if new * down == old * up else (new, old)


def _scaled(old: Any, scale: float) -> tuple[Any, tuple[int, int]]:
    """Return the size that ONNX makes of `old` by a product in float32, and the scale as a fraction."""
    up, down = Fraction(float(scale)).limit_denominator(FINEST_SCALE).as_integer_ratio()
    if not isinstance(old, Dim):
        return int(np.float32(scale) * np.float32(old)), (up, down)
    tried = np.array((values := values_of(old.expr))[:MAX_POINTS])
    if len(tried) < len(values) or ((np.float32(scale) * np.float32(tried)).astype(int) != tried * up // down).any():
        raise Undecided(f"the rounding of {old} * {scale}", old)
    return old * up // down, (up, down)


def _placement(mode: str, old: Any, new: Any, up: Any, down: Any) -> tuple[Any, Any, Any]:
    """Return `step`, `start` and `unit`, such that output `i` lies at `(i * step + start) / unit` in the input."""
    if mode == "half_pixel_symmetric":
        return 2 * down, down - up + old * up - new * down, 2 * up
    if new == 1 and mode != "half_pixel":
        return 0, 0, 1
    if mode == "align_corners":
        return old - 1, 0, maximum(new - 1, 1)
    is_centred = {"asymmetric": 0, "half_pixel": 1}.get(mode, minimum(new - 1, 1))
    return 2 * down, (down - up) * is_centred, 2 * up


def _along(x: Operand, dim: int, size: Any, step: Any, start: Any, unit: Any, rounding: str) -> Any:
    parts = 2 * step, 2 * start + unit * {"round_prefer_floor": -1, "round_prefer_ceil": 1}.get(rounding, 0), 2 * unit
    step, start, unit = (part // common_factor(*parts) for part in parts)

    def element(at: tuple[Any, ...]) -> Any:
        def read(position: Any) -> Any:
            return x[replaced(at, dim, clamped(position, x.shape[dim]))]

        place = at[dim] * step + start
        if rounding != "linear":
            return read(te.ceildiv(place, unit) if rounding in ("ceil", "round_prefer_floor") else place // unit)
        weight = (place % unit).astype(x.dtype) / unit
        return read(place // unit) * (1.0 - weight) + read(place // unit + 1) * weight

    return stage("resize", replaced(x.shape, dim, size), element)


def filter_weight(mode: str, distance: Any, a: float = -0.75) -> Any:
    """Return the weight of a pixel at some distance: a triangle, or the cubic of Keys whose slope at 1 is `a`."""
    d = abs(distance)
    if mode == "linear":
        return te.max(1.0 - d, 0)
    return te.Select(
        d >= 2, 0, te.Select(d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1.0, (d - 1.0) * (d - 2.0) ** 2 * a)
    )


def _filtered(
    x: Operand, dim: int, size: Any, placement: tuple[Any, ...], mode: str, stretch: Any, a: float, exclude_outside: int
) -> Any:
    """Resize an axis by a filter that is `stretch` times as wide as usual. Its weights are a table, and add up to 1."""
    step, start, unit = (part // common_factor(*placement) for part in placement)
    reach, old = math.ceil(FILTERS[mode] * stretch), x.shape[dim]

    def position(tap: Any, i: Any) -> Any:
        return (i * step + start) // unit + tap + 1 - reach

    def weight(at: tuple[Any, ...]) -> Any:
        distance = ((at[1] * step + start) % unit).astype(x.dtype) / unit - (at[0] + 1 - reach)
        is_counted = te.all(position(*at) >= 0, position(*at) < old) if exclude_outside else te.all()
        return te.Select(is_counted, filter_weight(mode, distance / float(stretch), a), 0)

    raw = stage("filter", (2 * reach, size), weight)
    total = reduced("total", te.sum, raw, [0])
    weights = stage("weights", raw.shape, lambda at: raw[at] / total[at[1]])

    def element(at: tuple[Any, ...]) -> Any:
        def term(tap: Any) -> Any:
            return x[replaced(at, dim, clamped(position(tap, at[dim]), old))] * weights[tap, at[dim]]

        if stretch == 1:
            return sum(map(term, range(1, 2 * reach)), term(0))
        return te.sum(term(tap := te.reduce_axis((0, 2 * reach), "tap")), tap)

    return stage("resize", replaced(x.shape, dim, size), element)
