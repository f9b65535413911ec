"""The layers that stay whole: products, attention, convolutions, pools and norms."""

import math
from collections.abc import Sequence
from typing import Any

from sketchtune.errors import Error
from sketchtune.importers.torch.aten.registry import translates
from sketchtune.importers.torch.terms import Emitter, Term
from sketchtune.ir import dtypes
from sketchtune.models.operators.attention import attention
from sketchtune.models.operators.gradients import conv_weight_gradient, pool_gradient
from sketchtune.models.operators.operands import Ints
from sketchtune.models.operators.scatters import put_along
from sketchtune.models.operators.windows import max_pool_positions


@translates("mm bmm mv dot")
def matmul(g: Emitter, a: Term, b: Term) -> Term:
    return g("MatMul", a, b)


@translates("addmm baddbmm addmv")
def add_product(g: Emitter, bias: Term, a: Term, b: Term, *, beta: float = 1, alpha: float = 1) -> Term:
    alpha, beta = (factor if dtypes.is_float(g.dtype) else int(factor) for factor in (alpha, beta))
    return g("Gemm", a, b, bias, alpha=alpha, beta=beta)


@translates("_scaled_dot_product_flash_attention_for_cpu")
def scaled_dot_product_attention(
    g: Emitter,
    query: Term,
    key: Term,
    value: Term,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Term | None = None,
    scale: float | None = None,
) -> list[Term]:
    if dropout_p:
        raise Error("it has dropout")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    return g.several(2, attention, query, key, value, attn_mask, scale=scale, causal=is_causal)


def _each(numbers: Ints | int, rank: int) -> list[int]:
    """Return a number for each spatial dimension. PyTorch lets one stand for all."""
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * rank if len(listed) == 1 else listed


@translates("convolution")
def convolution(
    g: Emitter,
    x: Term,
    weight: Term,
    bias: Term | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Term:
    strides, pads, dilations, extra = (_each(n, x.ndim - 2) for n in (stride, padding, dilation, output_padding))
    settings = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    if transposed:
        return g("ConvTranspose", x, weight, bias, output_padding=extra, **settings)
    return g("Conv", x, weight, bias, **settings)


@translates("convolution_backward")
def convolution_backward(
    g: Emitter,
    gradient: Term,
    x: Term,
    weight: Term,
    bias_sizes: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Sequence[bool],
) -> list[Term]:
    """A convolution and its transpose are each other's gradient, and swap the operands of their weights' gradient."""
    strides, pads, dilations = (_each(numbers, x.ndim - 2) for numbers in (stride, padding, dilation))
    geometry = zip(x.shape[2:], gradient.shape[2:], weight.shape[2:], strides, pads, dilations)
    unreached = [size - ((count - 1) * s - 2 * pad + (taps - 1) * d + 1) for size, count, taps, s, pad, d in geometry]
    of_input = convolution(g, gradient, weight, None, strides, pads, dilations, not transposed, unreached, groups)
    settings = {"kernel_shape": weight.shape[2:], "strides": strides, "dilations": dilations, "pads": pads}
    of_weight = g(conv_weight_gradient, *((x, gradient) if transposed else (gradient, x)), group=groups, **settings)
    return [of_input, of_weight, g("ReduceSum", gradient, axes=[0, *range(2, x.ndim)], keepdims=0)]


def _window(rank: int, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)) -> dict[str, list[int]]:
    named = {"kernel_shape": kernel_size, "strides": stride or kernel_size, "pads": padding, "dilations": dilation}
    return {name: _each(numbers, rank) for name, numbers in named.items()}


def _batched(g: Emitter, x: Term, rank: int) -> Term:
    return g.reshape(x, (1, *x.shape)[-rank - 2 :])


def _pools(rank: int) -> None:
    @translates(f"max_pool{rank}d_with_indices")
    def max_pool(
        g: Emitter,
        x: Term,
        kernel_size: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        ceil_mode: bool = False,
    ) -> list[Term]:
        x, window = _batched(g, x, rank), _window(rank, kernel_size, stride, padding, dilation)
        top = g("MaxPool", x, ceil_mode=int(ceil_mode), **window | {"pads": window["pads"] * 2})
        return [g.reshape(each, g.shape) for each in (top, g(max_pool_positions, x, top, **window))]

    @translates(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(g: Emitter, gradient: Term, x: Term, *arguments: Any) -> Term:
        """Add each gradient at its maximum's position, which touches far fewer elements than the windows cover."""
        zero = g.cast(0, x.dtype)
        zeros, positions, gradient = (
            g.reshape(each, (math.prod(each.shape[:-rank]), math.prod(each.shape[-rank:])))
            for each in (g.expand(zero, x.shape), arguments[-1], gradient)
        )
        inside = g("Clip", positions, 0, zeros.shape[1] - 1)  # A dilated window may lie wholly in the padding.
        gradient = g("Where", g("Equal", inside, positions), gradient, zero)
        return g.reshape(g(put_along, zeros, inside, gradient, axis=1, reduction="add"), g.shape)

    @translates(f"avg_pool{rank}d")
    def average_pool(
        g: Emitter,
        x: Term,
        kernel_size: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Term:
        if divisor_override or not dtypes.is_float(x.dtype):
            raise Error("it has a divisor of its own, or averages integers")
        window: dict[str, Any] = _window(rank, kernel_size, stride, padding)
        window |= {"pads": window["pads"] * 2, "ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
        return g.reshape(g("AveragePool", _batched(g, x, rank), **window), g.shape)

    @translates(f"avg_pool{rank}d_backward")
    def average_pool_backward(g: Emitter, gradient: Term, x: Term, *arguments: Any) -> Term:
        *sizes, ceil_mode, count_include_pad, divisor = arguments
        window = _window(rank, *sizes)
        if not divisor and (ceil_mode or (any(window["pads"]) and not count_include_pad)):
            raise Error("its windows differ in their divisors")
        total = g(pool_gradient, _batched(g, gradient, rank), image=x.shape[-rank:], **window)
        return g.reshape(g("Div", total, divisor or math.prod(window["kernel_shape"])), g.shape)

    @translates(f"_adaptive_avg_pool{rank}d")
    def adaptive_average_pool(g: Emitter, x: Term, output_size: Ints) -> Term:
        if any(size % count != 0 for size, count in zip(x.shape[-rank:], output_size)):
            raise Error("its windows differ in size")
        return average_pool(g, x, [size // count for size, count in zip(x.shape[-rank:], output_size)])


_pools(2)
_pools(3)


@translates("native_layer_norm")
def layer_norm(g: Emitter, x: Term, shape: Ints, weight: Term | None, bias: Term | None, eps: float) -> list[Term]:
    scale = 1 if weight is None else weight
    return g.several(3, "LayerNormalization", x, scale, bias, axis=x.ndim - len(shape), epsilon=eps)


@translates("native_group_norm")
def group_norm(
    g: Emitter, x: Term, weight: Term | None, bias: Term | None, n: Any, c: int, image: Any, groups: int, eps: float
) -> list[Term]:
    normed = g("GroupNormalization", x, *_affine(g, x, weight, bias), num_groups=groups, epsilon=eps)
    rows = g.reshape(x, (n, groups, c // groups * image))
    return [normed, *(g.reshape(each, (n, groups)) for each in layer_norm(g, rows, [-1], None, None, eps)[1:])]


@translates("_native_batch_norm_legit_no_training")
def batch_norm(
    g: Emitter, x: Term, weight: Term | None, bias: Term | None, mean: Term, variance: Term, momentum: float, eps: float
) -> list[Term]:
    return [g("BatchNormalization", x, *_affine(g, x, weight, bias), mean, variance, epsilon=eps)]


def _affine(g: Emitter, x: Term, weight: Term | None, bias: Term | None) -> list[Term]:
    """Return a norm's factor and shift for each channel, with ones and zeros for those that it lacks."""
    return [given or g.expand(g.cast(n, x.dtype), x.shape[1:2]) for given, n in ((weight, 1), (bias, 0))]


@translates("grid_sampler_2d grid_sampler_3d")
def grid_sampler(g: Emitter, x: Term, grid: Term, interpolation: int, padding: int, align_corners: bool) -> Term:
    mode, padding_mode = ("linear", "nearest", "cubic")[interpolation], ("zeros", "border", "reflection")[padding]
    if (mode, padding_mode) == ("nearest", "reflection"):
        raise Error("it rounds a place after reflecting it, and the library before")
    return g("GridSample", x, grid, mode=mode, padding_mode=padding_mode, align_corners=int(align_corners))
