"""Softmax and the norms, in the stages that the rules for rows know."""

import math
from typing import Any, Literal

from sketchtune.errors import Error
from sketchtune.ir import te
from sketchtune.models.onnx.operators.elementwise import log1p
from sketchtune.models.onnx.operators.operands import (
    Ints,
    Operand,
    View,
    axis_of,
    in_float32,
    operator,
    replaced,
    stage,
    stretched,
    widened,
)
from sketchtune.models.onnx.operators.reductions import outside, reduced

EPSILON = 1e-5  # ONNX's default


@operator("Softmax")
def softmax(x: Operand, /, *, axis: int | None = None, opset: int) -> Any:
    """Half floats are rounded at each step, as in ONNX's definition; a sum is one step."""
    dims = _row(x, axis, opset)
    top = reduced("top", te.max, x, dims)
    exp = stage("exp", x.shape, lambda at: te.exp(x[at] - top[outside(dims, at)]))
    total = reduced("total", te.sum, widened(exp), dims)
    return stage("softmax", x.shape, lambda at: exp[at] / total[outside(dims, at)].astype(x.dtype))


@operator("LogSoftmax")
@in_float32
def log_softmax(x: Operand, /, *, axis: int | None = None, opset: int) -> Any:
    """The greatest terms, which are 1, are counted apart: added to 1, the small ones would be lost."""
    dims = _row(x, axis, opset)
    top = reduced("top", te.max, x, dims)

    def gap(at: tuple[Any, ...]) -> Any:
        return x[at] - top[outside(dims, at)]

    ties = reduced("ties", te.sum, View(x.shape, x.dtype, lambda at: (gap(at) == 0).astype(x.dtype)), dims)
    rest = reduced("rest", te.sum, View(x.shape, x.dtype, lambda at: te.Select(gap(at) == 0, 0, te.exp(gap(at)))), dims)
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
    shift = None if bias is None else stretched(bias, x.shape)
    normed, mean, factor = _standardised(x, first, stretched(scale, x.shape), shift, epsilon)
    rows = x.shape[:first] + (1,) * (x.ndim - first)
    return (
        normed,
        stage("mean", rows, lambda at: mean[at[:first]].astype("float32")),
        stage("inverse_deviation", rows, lambda at: factor[at[:first]].astype("float32")),
    )


@operator("InstanceNormalization")
@in_float32
def instance_norm(x: Operand, scale: Operand, bias: Operand, /, *, epsilon: float = EPSILON) -> Any:
    return _standardised(x, 2, _by_channel(scale, x), _by_channel(bias, x), epsilon)[0]


def _standardised(x: Operand, first: int, scale: View, shift: View | None, epsilon: float) -> tuple[Any, View, Any]:
    """`x` normalised over the axes from `first` on; its mean; and the inverse of its deviation."""
    dims, share = range(first, x.ndim), 1 / max(math.prod(x.shape[first:]), 1)
    total = reduced("total", te.sum, x, dims)
    mean = View(total.shape, x.dtype, lambda at: total[at] * share)
    centred = stage("centred", x.shape, lambda at: x[at] - mean[at[:first]])
    squares = reduced("squares", te.sum, View(x.shape, x.dtype, lambda at: centred[at] * centred[at]), dims)
    factor = stage("factor", total.shape, lambda at: 1.0 / te.sqrt(squares[at] * share + epsilon))

    def element(at: tuple[Any, ...]) -> Any:
        scaled = centred[at] * factor[at[:first]] * scale[at]
        return scaled if shift is None else scaled + shift[at]

    return stage("normed", x.shape, element), mean, factor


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
    """What is left for a kernel when the statistics are not constant."""
    if outputs > 1:
        raise Error("it has the outputs of training; export the model for inference")
    factor = stage("factor", scale.shape, lambda at: scale[at] / te.sqrt(variance[at] + epsilon))
    centre, by, shift = (_by_channel(each, x) for each in (mean, factor, bias))
    return stage("normed", x.shape, lambda at: ((x[at] - centre[at]) * by[at] + shift[at]).astype(x.dtype))


@operator("LpNormalization")
@in_float32
def lp_norm(x: Operand, /, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    dims = [axis_of(axis, x.ndim)]
    total = reduced("total", te.sum, View(x.shape, x.dtype, lambda at: x[at] * x[at] if p == 2 else abs(x[at])), dims)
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


def _by_channel(values: Operand, x: Operand) -> View:
    if values.shape != (x.shape[1:2] or (1,)):
        raise Error(f"an input of shape {x.shape} needs one value for each channel, not {values.shape}")
    return View(x.shape, values.dtype, lambda at: values[at[1:2] or 0])
