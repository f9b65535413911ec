"""Operators that interpolate an image at places that come from data."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from sketchtune.errors import Error
from sketchtune.language import te
from sketchtune.models.dims import Mismatch, maximum
from sketchtune.models.operators.movement import reshaped
from sketchtune.models.operators.operands import Element, Ints, Operand, Sizes, clamped, in_float32, stage
from sketchtune.models.operators.registry import operator
from sketchtune.models.operators.resize import FILTERS, filter_weight
from sketchtune.models.operators.windows import conv, window_axes

FARTHEST = float(1 << 29)  # in pixels; a place beyond it is moved there, so that twice its index fits an int32


class Taps(NamedTuple):
    """The pixels along one axis that each place reads, and their weights. The first index of both counts the taps."""

    pixels: Operand  # -1 where a tap falls on zeros
    weights: Operand | None


def _taps(shape: Sizes, place: Element, mode: str, pixel: Callable[[Any], Any]) -> Taps:
    """Work out the taps once for all channels. `pixel` maps a position that may lie outside the image to its pixel."""
    places = stage("places", shape, lambda at: te.min(te.max(place(at), -FARTHEST), FARTHEST))
    reach = 0 if mode == "nearest" else FILTERS[mode]

    def position(at: tuple[Any, ...]) -> Any:
        own = te.Select(te.isnan(places[at[1:]]), -FARTHEST, places[at[1:]])
        return te.floor(own).astype("int32") + at[0] + 1 - reach if reach else te.round(own).astype("int32")

    def weight(at: tuple[Any, ...]) -> Any:
        return filter_weight(mode, places[at[1:]] - te.floor(places[at[1:]]) - (at[0] + 1 - reach))

    pixels = stage("pixels", (2 * reach or 1, *shape), lambda at: te.const(pixel(position(at)), "int32"))
    return Taps(pixels, stage("weights", pixels.shape, weight) if reach else None)


def _interpolated(x: Operand, outer: Sequence[Any], axes: Sequence[Taps], places: Sequence[Any]) -> Any:
    """Return the weighted sum of `x[*outer]` over the taps of a place, which has indices of its own for each axis."""
    if not axes:
        return x[*outer]
    (pixels, weights), size, terms = axes[0], x.shape[len(outer)], []
    for tap in range(pixels.shape[0]):
        pixel = pixels[tap, *places[0]]
        value = te.Select(pixel < 0, 0, _interpolated(x, [*outer, clamped(pixel, size)], axes[1:], places[1:]))
        terms.append(value if weights is None else value * weights[tap, *places[0]])
    return sum(terms[1:], terms[0])


def _or_zeros(position: Any, size: Any) -> Any:
    return te.Select(te.all(position >= 0, position < size), position, -1)


@operator("GridSample")
@in_float32
def grid_sample(
    x: Operand,
    grid: Operand,
    /,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Any:
    """The grid has a place's coordinates from the innermost axis to the outermost, each from -1 to 1."""
    *shape, rank = grid.shape
    if shape[0] != x.shape[0] or rank != x.ndim - 2:
        raise Mismatch(f"a grid of shape {grid.shape} does not fit an input of {x.shape}", (shape[0], x.shape[0]))

    def along(dim: int) -> Taps:
        size = x.shape[2 + dim]

        def place(at: tuple[Any, ...]) -> Any:
            share = grid[*at, rank - 1 - dim]
            return (share + 1.0) / 2.0 * (size - 1) if align_corners else ((share + 1.0) * size - 1.0) / 2.0

        def pixel(position: Any) -> Any:
            if padding_mode != "reflection":
                return (clamped if padding_mode == "border" else _or_zeros)(position, size)
            period = maximum(2 * size - 2, 1) if align_corners else 2 * size
            return te.min(position % period, period - (not align_corners) - position % period)

        return _taps(shape, place, mode.removeprefix("bi"), pixel)

    axes = list(map(along, range(rank)))
    return stage(
        "sampled",
        (*x.shape[:2], *shape[1:]),
        lambda at: _interpolated(x, at[:2], axes, [(at[0], *at[2:])] * rank).astype(x.dtype),
    )


@operator("RoiAlign")
@in_float32
def roi_align(
    x: Operand,
    boxes: Operand,
    images: Operand,
    /,
    *,
    coordinate_transformation_mode: Literal["", "half_pixel", "output_half_pixel"] = "",
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Any:
    """Average a square of samples in each bin of each box. A sample over a pixel outside the image is 0."""
    if sampling_ratio < 1:
        raise Error("sampling_ratio=0 is not supported; export the model with a fixed number of samples")
    if images.shape != boxes.shape[:1]:
        raise Mismatch(f"{boxes.shape} boxes do not fit {images.shape} indices", (boxes.shape[0], images.shape[0]))
    is_centred = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else opset >= 16
    bins = output_height, output_width

    def along(dim: int) -> Taps:
        def place(at: tuple[Any, ...]) -> Any:
            start, end = (boxes[at[0], corner - dim] * spatial_scale - 0.5 * is_centred for corner in (1, 3))
            side = end - start if is_centred else te.max(end - start, 1)
            own = start + (at[1].astype(x.dtype) + 0.5) * side / samples
            return te.Select(te.any(own < -1, own > size), -FARTHEST, clamped(own, size))

        size, samples = x.shape[2 + dim], bins[dim] * sampling_ratio
        return _taps((boxes.shape[0], samples), place, "linear", lambda position: _or_zeros(position, size))

    axes, over = [along(0), along(1)], [te.reduce_axis((0, sampling_ratio), "r") for _ in bins]

    def element(at: tuple[Any, ...]) -> Any:
        places = [(at[0], i * sampling_ratio + r) for i, r in zip(at[2:], over)]
        return te.sum(_interpolated(x, (images[at[0]], at[1]), axes, places), over)

    total = stage("sampled", (boxes.shape[0], x.shape[1], *bins), element)
    return stage("average", total.shape, lambda at: total[at] / sampling_ratio**2)


@operator("DeformConv")
@in_float32
def deformable_conv(
    x: Operand,
    weight: Operand,
    offsets: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    /,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    """Sample each channel at each tap's own place, and convolve those samples as channels, with a window of 1."""
    (batch, channels, *image), kernel = x.shape, weight.shape[2:]
    windows, taps = window_axes(x, kernel, strides, dilations, pads, "NOTSET"), math.prod(kernel)
    positions = tuple(window.positions for window in windows)
    for given, depth in ((offsets, offset_group * taps * len(image)), (mask, offset_group * taps)):
        if given is not None and given.shape != (wanted := (batch, depth, *positions)):
            raise Mismatch(f"an input of shape {given.shape} must have the shape {wanted}", *zip(given.shape, wanted))

    def along(dim: int) -> Taps:
        def place(at: tuple[Any, ...]) -> Any:
            tap, window = at[1] // math.prod(kernel[dim + 1 :]) % kernel[dim], windows[dim]
            usual = at[2 + dim] * window.stride + tap * window.dilation - window.before
            return offsets[at[0], at[1] * len(image) + dim, *at[2:]] + usual

        return _taps((batch, offset_group * taps, *positions), place, "linear", lambda i: _or_zeros(i, image[dim]))

    def sample(at: tuple[Any, ...]) -> Any:
        own = at[0], at[1] // (channels // offset_group) * taps + at[2], *at[3:]
        value = _interpolated(x, at[:2], axes, [own] * len(axes))
        return value if mask is None else value * mask[own]

    axes = list(map(along, range(len(image))))
    samples = reshaped(
        stage("sampled", (batch, channels, taps, *positions), sample), (batch, channels * taps, *positions)
    )
    return conv(
        samples, reshaped(weight, (weight.shape[0], weight.shape[1] * taps, *[1] * len(image))), bias, group=group
    )
