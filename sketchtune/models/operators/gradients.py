"""What the backward pass of a convolution or a pool needs beyond the forward operators."""

from typing import Any

from sketchtune.language import te
from sketchtune.models.operators.movement import padded
from sketchtune.models.operators.operands import Ints, Operand, in_float32, stage


@in_float32
def conv_weight_gradient(
    gradient: Operand, x: Operand, /, *, kernel_shape: Ints, strides: Ints, dilations: Ints, pads: Ints, group: int
) -> Any:
    """Return the gradient of a convolution's weights, given that of its result. `pads` lie on both sides."""
    whole, filters, depth = padded(x, (0, 0, *pads), (0, 0, *pads), 0), gradient.shape[1], x.shape[1] // group
    batch, *position = (te.reduce_axis((0, size), "k") for size in (x.shape[0], *gradient.shape[2:]))

    def element(at: tuple[Any, ...]) -> Any:
        out, channel, *taps = at
        under = (i * stride + tap * dilation for i, stride, tap, dilation in zip(position, strides, taps, dilations))
        pixel = whole[batch, out // (filters // group) * depth + channel, *under]
        return te.sum(gradient[batch, out, *position] * pixel, [batch, *position])

    return stage("weight_gradient", (filters, depth, *kernel_shape), element)


@in_float32
def pool_gradient(
    gradient: Operand, /, *, image: Ints, kernel_shape: Ints, strides: Ints, dilations: Ints, pads: Ints
) -> Any:
    """Return for each pixel the sum of the gradients of the windows over it."""
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations)]
    earlier = [te.reduce_axis((0, -(-span // stride)), "r") for span, stride in zip(spans, strides)]

    def element(at: tuple[Any, ...]) -> Any:
        window, conditions = [], []
        for i, back, pad, stride, span, count in zip(at[2:], earlier, pads, strides, spans, gradient.shape[2:]):
            window.append(place := (i + pad) // stride - back)
            conditions += [place >= 0, place < count, i + pad - place * stride < span]
        return te.sum(gradient[*at[:2], *window], earlier, where=te.all(*conditions))

    return stage("pool_gradient", (*gradient.shape[:2], *image), element)
