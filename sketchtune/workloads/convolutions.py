"""Convolutions. Data has its channels last, and weights are `[*window, ci, co]`, unless stated."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir.index import ZERO
from sketchtune.language import te
from sketchtune.language.func import PrimFunc
from sketchtune.language.value import to_index
from sketchtune.workloads.precision import SINGLE, Precision


def convolution(
    batch: int,
    ci: int,
    co: int,
    kernel: int,
    stride: int,
    padding: int,
    dilation: int,
    groups: int,
    types: Precision = SINGLE,
    **image: int,
) -> PrimFunc:
    """A convolution of any rank. `image` has the size of each spatial axis, which is named by its first letter."""
    if to_index(ci % groups) != ZERO or to_index(co % groups) != ZERO:
        raise Error(f"groups={groups} must divide both ci={ci} and co={co}")
    axes, rank = "".join(name[0] for name in image), len(image)
    data = types.operand((batch, *image.values(), ci), "inputs")
    weight = types.operand((*[kernel] * rank, ci // groups, co), "weight")
    result = _convolve(f"conv{rank}d_n{axes}c", pad_image(data, padding, rank), weight, axes, stride, dilation, types)
    return te.create_prim_func([data, weight, result])


c1d = partial(convolution, batch=1, length=256, ci=64, co=128, kernel=3, stride=2, padding=1, dilation=1, groups=1)
c2d = partial(convolution, batch=1, h=224, w=224, ci=3, co=64, kernel=7, stride=2, padding=3, dilation=1, groups=1)
c3d = partial(
    convolution, batch=1, d=16, h=224, w=224, ci=3, co=64, kernel=7, stride=2, padding=3, dilation=1, groups=1
)
dil = partial(c2d, dilation=2)
grp = partial(c2d, h=56, w=56, ci=64, co=128, kernel=3, padding=1, groups=4)


def c2d_nchw(
    batch: int = 1,
    h: int = 56,
    w: int = 56,
    ci: int = 64,
    co: int = 64,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    types: Precision = SINGLE,
) -> PrimFunc:
    """A convolution with channels first, and weights `[co, ci, kernel, kernel]`, as PyTorch and ONNX have them."""
    data = types.operand((batch, ci, h, w), "inputs")
    weight = types.operand((co, ci, kernel, kernel), "weight")
    padded = padded_with(0, data, (0, 0, padding, padding), (batch, ci, h + 2 * padding, w + 2 * padding), "PadInput")
    rc, rh, rw = (te.reduce_axis((0, size), name) for size, name in zip(weight.shape[1:], ("rc", "rh", "rw")))

    def element(n: Any, co: Any, h: Any, w: Any) -> Any:
        pixel = padded[n, rc, h * stride + rh, w * stride + rw]
        return te.sum(types.product(pixel, weight[co, rc, rh, rw]), [rc, rh, rw])

    shape = (batch, co, *positions(padded.shape[2:], kernel, stride))
    return te.create_prim_func([data, weight, te.compute(shape, element, "conv2d_nchw")])


def cbr(
    batch: int = 1,
    h: int = 224,
    w: int = 224,
    ci: int = 3,
    co: int = 64,
    kernel: int = 7,
    stride: int = 2,
    padding: int = 3,
    dilation: int = 1,
    types: Precision = SINGLE,
) -> PrimFunc:
    """A convolution, then a bias, a batch norm's scale and offset, and a ReLU."""
    data = types.operand((batch, h, w, ci), "data")
    weight = types.operand((kernel, kernel, ci, co), "kernel")
    bias, offset, scale = (te.placeholder((co,), types.accumulate, name) for name in ("bias", "bn_offset", "bn_scale"))
    padded = pad_image(data, padding, name="PaddedInput")
    conv = _convolve("Conv2dOutput", padded, weight, "hw", stride, dilation, types)
    biased = te.compute(conv.shape, lambda *i: conv[i] + bias[i[-1]], "bias_add")
    scaled = te.compute(conv.shape, lambda *i: biased[i] * scale[i[-1]], "bn_mul")
    shifted = te.compute(conv.shape, lambda *i: scaled[i] + offset[i[-1]], "bn_add")
    relu = te.compute(conv.shape, lambda *i: te.max(shifted[i], 0))
    return te.create_prim_func([data, weight, bias, offset, scale, relu])


def dep(
    batch: int = 1,
    h: int = 112,
    w: int = 112,
    c: int = 32,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    dilation: int = 1,
    factor: int = 1,
    types: Precision = SINGLE,
) -> PrimFunc:
    """A depthwise convolution: each channel is convolved on its own, with `factor` filters."""
    data = types.operand((batch, h, w, c), "data")
    weight = types.operand((factor, kernel, kernel, c), "placeholder")
    padded = pad_image(data, padding)
    rh, rw = te.reduce_axis((0, kernel), "rh"), te.reduce_axis((0, kernel), "rw")

    def element(n: Any, h: Any, w: Any, c: Any) -> Any:
        pixel = padded[n, h * stride + rh * dilation, w * stride + rw * dilation, c // factor]
        return te.sum(types.product(pixel, weight[c % factor, rh, rw, c // factor]), [rh, rw])

    shape = (batch, *positions(padded.shape[1:3], kernel, stride, dilation), c * factor)
    return te.create_prim_func([data, weight, te.compute(shape, element, "depth_conv2d_nhwc")])


def cap(
    batch: int = 1,
    h: int = 16,
    w: int = 16,
    ci: int = 32,
    co: int = 32,
    kernel: int = 3,
    stride: int = 2,
    padding: int = 1,
    capsule: int = 4,
    types: Precision = SINGLE,
) -> PrimFunc:
    """A convolution whose elements are square matrices, multiplied as such."""
    data = types.operand((batch, h, w, capsule, capsule, ci), "inputs")
    weight = types.operand((kernel, kernel, capsule, capsule, ci, co), "weight")
    padded = pad_image(data, padding)
    rh, rw = te.reduce_axis((0, kernel), "rh"), te.reduce_axis((0, kernel), "rw")
    cap_k, rc = te.reduce_axis((0, capsule), "cap_k"), te.reduce_axis((0, ci), "rc")

    def element(n: Any, h: Any, w: Any, cap_i: Any, cap_j: Any, co: Any) -> Any:
        pixel = padded[n, h * stride + rh, w * stride + rw, cap_i, cap_k, rc]
        return te.sum(types.product(pixel, weight[rh, rw, cap_k, cap_j, rc, co]), [rh, rw, cap_k, rc])

    shape = (batch, *positions(padded.shape[1:3], kernel, stride), capsule, capsule, co)
    return te.create_prim_func([data, weight, te.compute(shape, element, "conv2d_capsule_nhwijc")])


def t2d(
    batch: int = 1,
    h: int = 4,
    w: int = 4,
    ci: int = 512,
    co: int = 256,
    kernel: int = 4,
    stride: int = 2,
    padding: int = 1,
    types: Precision = SINGLE,
) -> PrimFunc:
    """A transposed convolution: the flipped window slides over the input with `stride - 1` zeros between its pixels."""
    out_h, out_w = ((size - 1) * stride + kernel - 2 * padding for size in (h, w))
    if least(out_h, out_w) < 1:
        raise Error(f"a padding of {padding} leaves no output; use less padding or a larger input")
    data = types.operand((batch, h, w, ci), "inputs")
    weight = types.operand((kernel, kernel, ci, co), "weight")
    reach = kernel - 1 - padding  # of the window past the first pixel, counted with the zeros
    border = max(-(-reach // stride), 0)
    padded = pad_image(data, border)
    rh, rw = te.reduce_axis((0, kernel), "rh"), te.reduce_axis((0, kernel), "rw")
    rc = te.reduce_axis((0, ci), "rc")

    def element(n: Any, h: Any, w: Any, co: Any) -> Any:
        y, x = (i + border * stride - reach for i in (h + rh, w + rw))
        pixel = te.if_then_else(te.all(y % stride == 0, x % stride == 0), padded[n, y // stride, x // stride, rc], 0)
        return te.sum(types.product(pixel, weight[kernel - 1 - rh, kernel - 1 - rw, rc, co]), [rh, rw, rc])

    return te.create_prim_func([data, weight, te.compute((batch, out_h, out_w, co), element, "conv2d_transpose_nhwc")])


def _convolve(
    name: str, data: te.Tensor, weight: te.Tensor, axes: Sequence[str], stride: int, dilation: int, types: Precision
) -> Any:
    (batch, *image, ci), (kernel, *_, group_ci, co) = data.shape, weight.shape
    is_grouped = to_index(ci) != to_index(group_ci)
    if is_grouped and not isinstance(ci * co, int):
        raise Error("the channels of a convolution with groups cannot be ranges; give ci and co as numbers")
    window = [te.reduce_axis((0, kernel), f"r{axis}") for axis in axes]
    rc = te.reduce_axis((0, group_ci), "rc")

    def element(n: Any, *rest: Any) -> Any:
        *position, channel = rest
        pixel = [i * stride + r * dilation for i, r in zip(position, window)]
        value = data[n, *pixel, channel // (co // (ci // group_ci)) * group_ci + rc if is_grouped else rc]
        return te.sum(types.product(value, weight[*window, rc, channel]), [*window, rc])

    shape = (batch, *positions(image, kernel, stride, dilation), co)
    return te.compute(shape, element, name, varargs_names=[*axes, "co"])


def positions(image: Sequence[int], kernel: int, stride: int = 1, dilation: int = 1) -> list[int]:
    """How many places a window takes along each side of a padded image."""
    window = (kernel - 1) * dilation + 1
    if window > least(*image):
        raise Error(
            f"a window of {window} does not fit a padded input of {least(*image)}; use a smaller kernel or pad more"
        )
    return [(size - window) // stride + 1 for size in image]


def least(*sizes: Any) -> int:
    """The least value that any of these sizes can have."""
    return min(to_index(size).lo for size in sizes)


def pad_image(data: te.Tensor, padding: int, rank: int = 2, name: str = "PadInput", fill: Any = 0) -> Any:
    """Pad both sides of the `rank` dimensions that follow the batch."""
    before = [padding if 1 <= dim <= rank else 0 for dim in range(data.ndim)]
    return padded_with(fill, data, before, [size + 2 * each for size, each in zip(data.shape, before)], name)


def padded_with(
    fill: Any, data: te.Tensor, before: Sequence[int], shape: Sequence[int], name: str, **attrs: Any
) -> Any:
    """A tensor of `fill` that holds `data` from the position `before` on."""

    def element(*indices: Any) -> Any:
        sides = [side for i, start, size in zip(indices, before, data.shape) for side in (i >= start, i < start + size)]
        return te.if_then_else(te.all(*sides), data[[i - start for i, start in zip(indices, before)]], fill)

    return te.compute(shape, element, name, attrs=attrs)
