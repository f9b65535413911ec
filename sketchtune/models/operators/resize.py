"""Resizing. The place of an output in the input is a ratio of integers, so that rounding it is index arithmetic."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.polynomials import MAX_POINTS, values_of
from sketchtune.language import te
from sketchtune.models.dims import Dim, Undecided, bounds, common_factor, maximum, minimum
from sketchtune.models.operators.operands import Ints, Operand, Sizes, axes_of, in_float32, replaced, stage
from sketchtune.models.operators.registry import operator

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
    antialias: Literal[0] = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Literal["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"] = (
        "half_pixel"
    ),
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
    opset: int,
) -> Any:
    """Resize one axis after another. The attributes that are not used concern only modes that are refused."""
    if opset < 11:
        return upsample(x, roi, mode=mode)  # its second input was then the scales
    if mode == "linear" and not dtypes.is_float(x.dtype):
        raise Error(f"mode='linear' is not supported for {x.dtype}")
    for dim, given in zip(axes_of(axes or range(x.ndim), x.ndim), sizes or scales, strict=True):
        old = x.shape[dim]
        new, (up, down) = (given, _ratio(given, old)) if sizes else _scaled(old, given)
        if up != down:
            step, start, unit = _placement(coordinate_transformation_mode, old, new, up, down)
            x = _along(x, dim, new, step, start, unit, nearest_mode if mode == "nearest" else mode)
    return x


@operator("Upsample")
def upsample(x: Operand, /, scales: Sequence[float], *, mode: Literal["nearest", "linear"] = "nearest") -> Any:
    if min(scales) < 1:
        raise Error("a scale below 1 is not supported before opset 11")
    return resize(x, (), scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor", opset=11)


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
            return x[replaced(at, dim, te.min(te.max(position, 0), x.shape[dim] - 1))]

        place = at[dim] * step + start
        if rounding != "linear":
            return read(te.ceildiv(place, unit) if rounding in ("ceil", "round_prefer_floor") else place // unit)
        weight = (place % unit).astype(x.dtype) / unit
        return read(place // unit) * (1.0 - weight) + read(place // unit + 1) * weight

    return stage("resize", replaced(x.shape, dim, size), element)
