"""Convolutions and pools, over any number of dimensions. Padding is a stage of its own, as the rules expect."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.models.dims import Mismatch, bounds, maximum, minimum
from sketchtune.models.operators.movement import padded
from sketchtune.models.operators.operands import (
    InlineTensor,
    Ints,
    Operand,
    Sizes,
    filled,
    flat_index,
    in_float32,
    stage,
)
from sketchtune.models.operators.registry import operator

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class WindowAxis(NamedTuple):
    """The geometry of a sliding window along one spatial axis."""

    size: Any  # an int or a `Dim`, as the padding is
    taps: int
    stride: int
    dilation: int
    before: Any
    after: Any
    ceil_mode: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def positions(self) -> Any:
        room = self.before + self.size + self.after - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        last = -(-room // self.stride)
        starts = (self.before + self.size - 1) // self.stride + 1  # no window starts past the input
        return minimum(maximum(starts, last), last + 1)

    @property
    def overhang(self) -> int:
        """The most elements by which the last window reaches past the padding, as it may with `ceil_mode`."""
        reach = (self.positions - 1) * self.stride + self.span
        return max(bounds(reach - (self.before + self.size + self.after))[1], 0) if self.ceil_mode else 0

    def trimmed(self) -> "WindowAxis":
        """The same windows without their first and last taps, as far as those only ever meet padding."""
        _, last_origin = bounds((self.positions - 1) * self.stride - self.before)
        first = min(max(-(last_origin // self.dilation), 0), bounds(self.before)[0] // self.dilation, self.taps - 1)
        end = min(max(bounds(self.before + self.size - 1)[1] // self.dilation + 1, first + 1), self.taps)
        before, after = self.before - first * self.dilation, self.after - (self.taps - end) * self.dilation
        return self._replace(taps=end - first, before=before, after=after + self.overhang, ceil_mode=0)

    def taps_within(self, position: Any, start: int, stop: int) -> Any:
        """Count the taps of the window at `position` that fall on the input's elements from `start` up to `stop`."""
        origin = position * self.stride - self.before
        first, end = (te.ceildiv(edge - origin, self.dilation) for edge in (start, stop))
        return te.min(end, self.taps) - te.max(first, 0)


def window_axes(
    x: Operand, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad, ceil_mode: int = 0
) -> list[WindowAxis]:
    rank = x.ndim - 2
    ones, pads = [1] * rank, pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    axes = []
    for settings in zip(x.shape[2:], kernel, strides or ones, dilations or ones, pads[:rank], pads[rank:], strict=True):
        axis = WindowAxis(*settings)._replace(ceil_mode=ceil_mode and auto_pad == "NOTSET")
        if min(axis.taps, axis.stride, axis.dilation) < 1:
            raise Error("kernel sizes, strides and dilations must be positive")
        if auto_pad.startswith("SAME"):
            total = maximum((axis.size - 1) // axis.stride * axis.stride + axis.span - axis.size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            axis = axis._replace(before=before, after=total - before)
        if bounds(axis.positions)[0] < 1:
            least = tuple(bounds(size)[0] for size in x.shape)
            raise Error(f"a window of {axis.span} does not fit the input, of shape {least}; use a larger one")
        axes.append(axis)
    return axes


def _windows(x: Operand, axes: Sequence[WindowAxis], fill: Any) -> tuple[Callable[..., Any], list[Any]]:
    """Return a function from a batch, a channel and a position to the element under the taps, and the taps' axes."""
    after = [a.after + a.overhang for a in axes]
    whole = padded(x, (0, 0, *(a.before for a in axes)), (0, 0, *after), fill)
    taps = [te.reduce_axis((0, a.taps), f"r{dim}") for dim, a in enumerate(axes)]

    def under(batch: Any, channel: Any, *position: Any) -> Any:
        return whole[batch, channel, *(i * a.stride + r * a.dilation for i, a, r in zip(position, axes, taps))]

    return under, taps


@operator("Conv")
@in_float32
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise Error(f"kernel_shape={list(kernel_shape)} is not that of the weights, {weight.shape}")
    return _convolved(x, weight, bias, group, window_axes(x, weight.shape[2:], strides, dilations, pads, auto_pad))


def _convolved(x: Operand, weight: Operand, bias: Operand | None, group: int, axes: Sequence[WindowAxis]) -> Any:
    filters, depth = weight.shape[:2]
    if x.shape[1] != depth * group or filters % group:
        raise Error(f"an input of shape {x.shape} does not fit weights of shape {weight.shape} with group={group}")
    if bias is not None and bias.shape != (filters,):
        raise Error(f"{filters} filters need as many biases, not {bias.shape}")
    under, taps = _windows(x, axes, 0)
    channels = [te.reduce_axis((0, depth), "rc")] if depth != 1 else []

    def element(at: tuple[Any, ...]) -> Any:
        (batch, out, *position), rc = at, channels[0] if channels else 0
        pixel = under(batch, out // (filters // group) * depth + rc, *position)
        return te.sum(pixel * weight[out, rc, *taps], [*taps, *channels])

    result = stage("conv", (x.shape[0], filters, *(a.positions for a in axes)), element)
    return result if bias is None else stage("bias", result.shape, lambda at: result[at] + bias[at[1]])


@operator("ConvTranspose")
@in_float32
def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    """Compute a transposed convolution as a plain one, by flipped weights, of the input interleaved with zeros."""
    rank, kernel = x.ndim - 2, weight.shape[2:]
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads, output_padding = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank, output_padding or [0] * rank
    axes = []
    for dim, size in enumerate(x.shape[2:]):
        axis = WindowAxis((size - 1) * strides[dim] + 1, kernel[dim], 1, dilations[dim], 0, 0)
        first, last = pads[dim], pads[rank + dim]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[dim - rank] if output_shape else size * strides[dim]
            total = axis.size + axis.span - 1 + output_padding[dim] - wanted
            first = maximum(total + (auto_pad != "SAME_UPPER"), 0) // 2
            last = total - first
        axes.append(axis._replace(before=axis.span - 1 - first, after=axis.span - 1 - last + output_padding[dim]))
    depth, filters = weight.shape[0] // group, weight.shape[1]

    # Only the input is padded and stored; the zeros between its elements are a condition in the sum.
    lead = [maximum(a.before // stride, 0) for a, stride in zip(axes, strides)]
    whole = padded(x, (0, 0, *lead), (0, 0, *(maximum(a.after // stride, 0) for a, stride in zip(axes, strides))), 0)

    def spread(at: tuple[Any, ...]) -> Any:
        places = [(i + n * stride - a.before, stride) for i, n, stride, a in zip(at[2:], lead, strides, axes)]
        on_element = te.all(*(i % stride == 0 for i, stride in places))
        return te.if_then_else(on_element, whole[*at[:2], *(i // stride for i, stride in places)], 0)

    def flipped(at: tuple[Any, ...]) -> Any:
        out, rc, *taps = at
        return weight[out // filters * depth + rc, out % filters, *(size - 1 - r for size, r in zip(kernel, taps))]

    unpadded = [a._replace(size=a.before + a.size + a.after, before=0, after=0) for a in axes]
    sparse = InlineTensor((*x.shape[:2], *(a.size for a in unpadded)), x.dtype, spread)
    weights = InlineTensor((filters * group, depth, *kernel), weight.dtype, flipped)
    return _convolved(sparse, weights, bias, group, unpadded)


@operator("MaxPool")
def max_pool(
    x: Operand,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int = 1,
) -> Any:
    axes = window_axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    under, taps = _windows(
        x, [a.trimmed() for a in axes], -math.inf if dtypes.is_float(x.dtype) else dtypes.limits(x.dtype)[0]
    )
    top = stage("pool", (*x.shape[:2], *(a.positions for a in axes)), lambda at: te.max(under(*at), taps))
    if outputs == 1:
        return top
    sizes, steps, gaps, before = zip(*((a.taps, a.stride, a.dilation, a.before) for a in axes))
    positions = max_pool_positions(x, top, kernel_shape=sizes, strides=steps, dilations=gaps, pads=before)

    def index(at: tuple[Any, ...]) -> Any:
        image, own = x.shape[2:], positions[at]
        if storage_order:  # column-major
            own = sum(own // math.prod(image[dim + 1 :]) % n * math.prod(image[:dim]) for dim, n in enumerate(image))
        return flat_index((*at[:2], 0), (*x.shape[:2], math.prod(image))) + own

    return top, stage("indices", top.shape, index)


def max_pool_positions(
    x: Operand, top: Operand, /, *, kernel_shape: Ints, strides: Ints, dilations: Ints, pads: Ints
) -> Any:
    """Return where in its image each maximum lies, in row-major order. It is a window's first, or its last NaN."""
    image, taps = x.shape[2:], [te.reduce_axis((0, size), "r") for size in kernel_shape]

    def element(at: tuple[Any, ...]) -> Any:
        under = [i * s + tap * d - pad for i, s, tap, d, pad in zip(at[2:], strides, taps, dilations, pads)]
        is_inside = te.all(*(side for i, size in zip(under, image) for side in (i >= 0, i < size)))
        value, position = x[*at[:2], *under], flat_index(under, image)
        rank = te.Select(te.isnan(value), -position - 1, te.Select(value == top[at], position, te.max_value("int64")))
        return te.min(rank, taps, where=is_inside)

    least = stage("least", top.shape, element)
    return stage("position", top.shape, lambda at: te.Select(least[at] < 0, -least[at] - 1, least[at]))


@operator("AveragePool")
@in_float32
def average_pool(
    x: Operand,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    axes = window_axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and any(a.overhang and a.dilation > 1 for a in axes):
        # onnx's reference counts the taps past the padding, and ONNX Runtime does not.
        raise Error("count_include_pad is not supported with both ceil_mode and dilations")
    under, taps = _windows(x, [a.trimmed() for a in axes], 0)
    total = stage("pool", (*x.shape[:2], *(a.positions for a in axes)), lambda at: te.sum(under(*at), taps))
    counted = [(-a.before, a.size + a.after) if count_include_pad else (0, a.size) for a in axes]

    def element(at: tuple[Any, ...]) -> Any:
        counts = (a.taps_within(i, *edges).astype(x.dtype) for a, i, edges in zip(axes, at[2:], counted))
        return total[at] / math.prod(counts, start=next(counts))

    return stage("average", total.shape, element)


@operator("LpPool")
@in_float32
def lp_pool(
    x: Operand,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    axes = window_axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    under, taps = _windows(x, [a.trimmed() for a in axes], 0)
    total = stage("pool", (*x.shape[:2], *(a.positions for a in axes)), lambda at: te.sum(abs(under(*at)) ** p, taps))
    return stage("norm", total.shape, lambda at: te.pow(total[at], 1 / p))


@operator("Col2Im")
@in_float32
def columns_to_image(
    x: Operand, /, image_shape: Sizes, block_shape: Ints, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Any:
    """Give each pixel the sum of the taps that lie on it."""
    shape = x.shape[0], x.shape[1] // math.prod(block_shape), *image_shape
    axes = window_axes(filled(shape, 0, x.dtype), block_shape, strides, dilations, pads, "NOTSET")
    positions, taps = [a.positions for a in axes], [te.reduce_axis((0, a.taps), "r") for a in axes]
    if x.shape[1:] != (wanted := (shape[1] * math.prod(block_shape), math.prod(positions))):
        raise Mismatch(f"columns of shape {x.shape} do not make an image of {shape}", *zip(x.shape[1:], wanted))

    def element(at: tuple[Any, ...]) -> Any:
        origins = [(i + a.before - r * a.dilation, a) for i, r, a in zip(at[2:], taps, axes)]
        is_window = te.all(*(te.all(i >= 0, i % a.stride == 0, i // a.stride < a.positions) for i, a in origins))
        column = flat_index([i // a.stride for i, a in origins], positions)
        return te.sum(x[at[0], flat_index([at[1], *taps], [shape[1], *block_shape]), column], taps, where=is_window)

    return stage("image", shape, element)
