"""Softmax and the norms, written in the stages that the scheduling rules for row reductions recognise."""

import math
from typing import Any, Literal

from sketchtune.errors import Error
from sketchtune.language import te
from sketchtune.models.operators.elementwise import log1p
from sketchtune.models.operators.movement import reshaped
from sketchtune.models.operators.operands import (
    InlineTensor,
    Ints,
    Operand,
    axes_of,
    axis_of,
    broadcast_to,
    in_float32,
    replaced,
    stage,
    widened,
)
from sketchtune.models.operators.reductions import mean, outside, reduced
from sketchtune.models.operators.registry import operator

EPSILON = 1e-5  # ONNX's default


@operator("Softmax")
@in_float32
def softmax(x: Operand, /, *, axis: int | None = None, opset: int) -> Any:
    dims = _row(x, axis, opset)
    top = reduced("top", te.max, x, dims)
    exp = stage("exp", x.shape, lambda at: te.exp(x[at] - top[outside(dims, at)]))
    total = reduced("total", te.sum, exp, dims)
    return stage("softmax", x.shape, lambda at: exp[at] / total[outside(dims, at)])


@operator("LogSoftmax")
@in_float32
def log_softmax(x: Operand, /, *, axis: int | None = None, opset: int) -> Any:
    """Compute the log of a softmax. The maxima, whose terms are 1, are counted apart so as not to absorb the rest."""
    dims = _row(x, axis, opset)
    top = reduced("top", te.max, x, dims)

    def gap(at: tuple[Any, ...]) -> Any:
        return x[at] - top[outside(dims, at)]

    ties = reduced("ties", te.sum, x, dims, term=lambda at: (gap(at) == 0).astype(x.dtype))
    rest = reduced("rest", te.sum, x, dims, term=lambda at: te.Select(gap(at) == 0, 0, te.exp(gap(at))))
    log = stage("log", top.shape, lambda at: log1p(te.max(ties[at] - 1.0, 0) + rest[at]))
    return stage("log_softmax", x.shape, lambda at: gap(at) - log[outside(dims, at)])


def _row(x: Operand, axis: int | None, opset: int) -> Ints:
    if opset < 13:
        return range(axis_of(1 if axis is None else axis, x.ndim), x.ndim)
    return [axis_of(-1 if axis is None else axis, x.ndim)]


@operator("LayerNormalization")
@in_float32
def layer_norm(
    x: Operand,
    scale: Operand,
    bias: Operand | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: Literal[1] = 1,
) -> Any:
    first = axis_of(axis, x.ndim)
    shift = None if bias is None else broadcast_to(bias, x.shape)
    normed, centre, factor = _standardised(x, range(first, x.ndim), broadcast_to(scale, x.shape), shift, epsilon)
    rows = x.shape[:first] + (1,) * (x.ndim - first)
    return (
        normed,
        stage("mean", rows, lambda at: centre[at[:first]].astype("float32")),
        stage("inverse_deviation", rows, lambda at: factor[at[:first]].astype("float32")),
    )


@operator("SimplifiedLayerNormalization")
def rms_norm(
    x: Operand, scale: Operand, /, *, axis: int = -1, epsilon: float = EPSILON, stash_type: Literal[1] = 1
) -> Any:
    """Divide by the root mean square, and give its inverse too. ONNX Runtime has this in the standard's domain."""
    first, wide, by = axis_of(axis, x.ndim), widened(x), broadcast_to(widened(scale), x.shape)
    squares = reduced("squares", te.sum, x, range(first, x.ndim), term=lambda at: wide[at] * wide[at])
    factor = stage(
        "factor", squares.shape, lambda at: 1.0 / te.sqrt(squares[at] / math.prod(x.shape[first:]) + epsilon)
    )
    return (
        stage("normed", x.shape, lambda at: (wide[at] * factor[at[:first]] * by[at]).astype(scale.dtype)),
        stage("inverse_root", squares.shape + (1,) * (x.ndim - first), lambda at: factor[at[:first]].astype("float32")),
    )


@operator("InstanceNormalization")
@in_float32
def instance_norm(x: Operand, scale: Operand, bias: Operand, /, *, epsilon: float = EPSILON) -> Any:
    return _standardised(x, range(2, x.ndim), _by_channel(scale, x), _by_channel(bias, x), epsilon)[0]


@operator("GroupNormalization")
@in_float32
def group_norm(
    x: Operand,
    scale: Operand,
    bias: Operand,
    /,
    *,
    num_groups: int,
    epsilon: float = EPSILON,
    stash_type: Literal[1] = 1,
    opset: int,
) -> Any:
    """Normalise each group of channels. Before opset 21, the scale and the bias have one value for each group."""
    (batch, channels, *image), depth = x.shape, x.shape[1] // num_groups
    count = num_groups if opset < 21 else channels
    if channels % num_groups or scale.shape != (count,) or bias.shape != (count,):
        raise Error(
            f"{channels} channels in {num_groups} groups do not fit {scale.shape} scales and {bias.shape} biases"
        )
    shape = batch, num_groups, depth, *image
    groups = InlineTensor(shape, x.dtype, lambda at: x[at[0], at[1] * depth + at[2], *at[3:]])

    def spread(values: Operand) -> InlineTensor:
        return InlineTensor(shape, values.dtype, lambda at: values[at[1] if opset < 21 else at[1] * depth + at[2]])

    return reshaped(_standardised(groups, range(2, groups.ndim), spread(scale), spread(bias), epsilon)[0], x.shape)


@operator("MeanVarianceNormalization")
@in_float32
def mean_variance_norm(x: Operand, /, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Any:
    dims = axes_of(axes, x.ndim)
    _, centred, variance = _moments(x, dims)
    return stage("normed", x.shape, lambda at: centred[at] / (te.sqrt(variance[outside(dims, at)]) + epsilon))


def _moments(x: Operand, dims: Ints) -> tuple[Any, ...]:
    """Return the mean over some axes, `x` less that mean, and the variance."""
    centre = mean(x, dims, keepdims=0)
    centred = stage("centred", x.shape, lambda at: x[at] - centre[outside(dims, at)])
    squares = reduced("squares", te.sum, x, dims, term=lambda at: centred[at] * centred[at])
    count = math.prod(x.shape[dim] for dim in dims)
    return centre, centred, InlineTensor(centre.shape, x.dtype, lambda at: squares[at] / count)


def _standardised(x: Operand, dims: Ints, scale: Operand, shift: Operand | None, epsilon: float) -> tuple[Any, ...]:
    """Return `x` normalised over some axes, its mean, and the inverse of its standard deviation."""
    centre, centred, variance = _moments(x, dims)
    factor = stage("factor", centre.shape, lambda at: 1.0 / te.sqrt(variance[at] + epsilon))

    def element(at: tuple[Any, ...]) -> Any:
        scaled = centred[at] * factor[outside(dims, at)] * scale[at]
        return scaled if shift is None else scaled + shift[at]

    return stage("normed", x.shape, element), centre, factor


@operator("BatchNormalization")
@in_float32
def batch_norm(
    x: Operand,
    scale: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    /,
    *,
    epsilon: float = EPSILON,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
    outputs: int,
) -> Any:
    """Compute a batch norm in full. Lowering replaces this where the statistics are constant."""
    if outputs > 1:
        raise Error("it has the outputs of training; export the model for inference")
    factor = stage("factor", scale.shape, lambda at: scale[at] / te.sqrt(variance[at] + epsilon))
    return centred_and_scaled(x, mean, factor, bias)


@in_float32
def centred_and_scaled(x: Operand, mean: Operand, factor: Operand, bias: Operand, /) -> Any:
    centre, by, shift = (_by_channel(each, x) for each in (mean, factor, bias))
    return stage("normed", x.shape, lambda at: ((x[at] - centre[at]) * by[at] + shift[at]).astype(x.dtype))


@operator("LpNormalization")
@in_float32
def lp_norm(x: Operand, /, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    dims = [axis_of(axis, x.ndim)]
    total = reduced("total", te.sum, x, dims, term=lambda at: x[at] * x[at] if p == 2 else abs(x[at]))
    norm = stage(
        "norm", total.shape, lambda at: te.Select(total[at] == 0, 1, te.sqrt(total[at]) if p == 2 else total[at])
    )
    return stage("normed", x.shape, lambda at: x[at] / norm[outside(dims, at)])


@operator("LRN")
@in_float32
def local_response_norm(x: Operand, /, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Any:
    k = te.reduce_axis((0, size), "k")

    def window(at: tuple[Any, ...]) -> Any:
        channel = at[1] + k - (size - 1) // 2
        neighbour = x[replaced(at, 1, channel)]
        return te.sum(neighbour * neighbour, k, where=te.all(channel >= 0, channel < x.shape[1]))

    squares = stage("squares", x.shape, window)
    return stage("normed", x.shape, lambda at: x[at] * te.pow(bias + squares[at] * (alpha / size), -beta))


def _by_channel(values: Operand, x: Operand) -> InlineTensor:
    if values.shape != (x.shape[1:2] or (1,)):
        raise Error(f"an input of shape {x.shape} needs one value for each channel, not {values.shape}")
    return InlineTensor(x.shape, values.dtype, lambda at: values[at[1:2] or 0])
