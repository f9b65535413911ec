"""Operators from levels to levels or to their sums: ONNX's integer and `QLinear` operators, and ONNX Runtime's."""

from collections.abc import Callable
from typing import Any, Literal

from sketchtune.errors import Error
from sketchtune.models.operators.operands import InlineTensor, Operand, broadcast, broadcast_to, stage
from sketchtune.models.operators.products import gemm, matmul
from sketchtune.models.operators.quantisation import (
    centred,
    dynamic_quantize_linear,
    nearest_level,
    quantize_linear,
    real,
    spread,
)
from sketchtune.models.operators.registry import OPERATORS, operator
from sketchtune.models.operators.windows import conv

ZeroPoint = Operand | None


def _along(parameter: Any, x: Operand, axis: int) -> Any:
    """Return a parameter for each element of `x`: a vector runs along this axis, and more dimensions broadcast."""
    if parameter is None:
        return None
    return spread(parameter, x, axis) if parameter.ndim < 2 else broadcast_to(parameter, x.shape)


def _step(a_scale: Operand, b_scale: Operand, alpha: float = 1.0) -> Callable[[Any], Any]:
    """Return what a sum of 1 stands for, at each element of a product."""

    def step(at: tuple[Any, ...]) -> Any:
        both = broadcast(a_scale, at).astype("float32") * broadcast(b_scale, at).astype("float32")
        return both if alpha == 1 else both * alpha

    return step


def _requantised(sums: Operand, step: Callable[[Any], Any], scale: Operand, zero_point: Operand) -> Any:
    scales, zeros = (_along(parameter, sums, -2) for parameter in (scale, zero_point))

    def element(at: tuple[Any, ...]) -> Any:
        steps = sums[at].astype("float32") * (step(at) / scales[at].astype("float32"))
        return nearest_level(steps, zeros[at], zero_point.dtype)

    return stage("requantise", sums.shape, element)


@operator("MatMulInteger", quantised=True)
def matmul_integer(a: Operand, b: Operand, a_zero: ZeroPoint = None, b_zero: ZeroPoint = None, /) -> Any:
    return matmul(centred(a, _along(a_zero, a, -2)), centred(b, _along(b_zero, b, -1)))


@operator("ConvInteger", quantised=True)
def conv_integer(x: Operand, w: Operand, x_zero: ZeroPoint = None, w_zero: ZeroPoint = None, /, **window: Any) -> Any:
    return conv(centred(x, _along(x_zero, x, 1)), centred(w, _along(w_zero, w, 0)), **window)


@operator("QLinearMatMul", quantised=True)
def qlinear_matmul(
    a: Operand, a_scale: Operand, a_zero: Operand, b: Operand, b_scale: Operand, b_zero: ZeroPoint, /, *y: Operand
) -> Any:
    sums = matmul_integer(a, b, a_zero, b_zero)
    return _requantised(sums, _step(_along(a_scale, sums, -2), _along(b_scale, sums, -1)), *y)


@operator("QLinearConv", quantised=True)
def qlinear_conv(
    x: Operand,
    x_scale: Operand,
    x_zero: Operand,
    w: Operand,
    w_scale: Operand,
    w_zero: ZeroPoint,
    y_scale: Operand,
    y_zero: Operand,
    bias: Operand | None = None,
    /,
    **window: Any,
) -> Any:
    sums = conv(centred(x, _single(x_zero)), centred(w, _along(w_zero, w, 0)), bias, **window)
    return _requantised(sums, _step(_single(x_scale), spread(w_scale, sums, 1)), y_scale, y_zero)


@operator("com.microsoft.QGemm", quantised=True)
def qgemm(
    a: Operand,
    a_scale: Operand,
    a_zero: ZeroPoint,
    b: Operand,
    b_scale: Operand,
    b_zero: ZeroPoint,
    c: Operand | None = None,
    y_scale: Operand | None = None,
    y_zero: ZeroPoint = None,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    factors = centred(a, _single(a_zero)), centred(b, _along(b_zero, b, 0 if transB else 1))
    sums = gemm(*factors, c, transA=transA, transB=transB)
    step = _step(_single(a_scale), spread(b_scale, sums, 1), alpha)
    if y_scale is None or y_zero is None:
        return stage("dequantise", sums.shape, lambda at: sums[at].astype("float32") * step(at))
    return _requantised(sums, step, y_scale, y_zero)


@operator("com.microsoft.MatMulIntegerToFloat", quantised=True)
def matmul_integer_to_float(
    a: Operand,
    b: Operand,
    a_scale: Operand,
    b_scale: Operand,
    a_zero: ZeroPoint = None,
    b_zero: ZeroPoint = None,
    bias: Operand | None = None,
    /,
) -> Any:
    sums = matmul_integer(a, b, a_zero, b_zero)
    step = _step(_along(a_scale, sums, -1), _along(b_scale, sums, -1))

    def element(at: tuple[Any, ...]) -> Any:
        value = sums[at].astype("float32") * step(at)
        return (value if bias is None else value + broadcast_to(bias, sums.shape)[at]).astype(b_scale.dtype)

    return stage("dequantise", sums.shape, element)


@operator("com.microsoft.DynamicQuantizeMatMul", quantised=True)
def dynamic_quantize_matmul(
    a: Operand, b: Operand, b_scale: Operand, b_zero: ZeroPoint = None, bias: Operand | None = None, /
) -> Any:
    levels, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


def _single(parameter: Any) -> Any:
    """Return a scale or a zero point that must be one number, as a tensor of no dimensions."""
    if parameter is not None and any(size != 1 for size in parameter.shape):
        raise Error(f"this operand takes one scale and one zero point, not a tensor of shape {parameter.shape}")
    return parameter and InlineTensor((), parameter.dtype, lambda at: parameter[(0,) * parameter.ndim])


def _between_levels(name: str, triples: tuple[Any, ...], result: tuple[Any, ...], *first: Any, **settings: Any) -> Any:
    """Run a float operator on triples of levels, scale and zero point, and quantise its result."""
    operands = [real(x, _single(s), _single(z)) for x, s, z in zip(*[iter(triples)] * 3, strict=True)]
    scale, zero, *_ = *result, None
    values = OPERATORS[name].function(*first, *operands, **settings)
    return quantize_linear(values, _single(scale), _single(zero), output_dtype=triples[0].dtype)


def _register(name: str, operands: int) -> None:
    @operator(f"com.microsoft.QLinear{name}", quantised=True)
    def on_levels(*inputs: Operand | None, channels_last: Literal[0] = 0, **settings: Any) -> Any:
        return _between_levels(name, inputs[: 3 * operands], inputs[3 * operands :], **settings)


for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"):
    _register(_name, 1)
for _name in ("Add", "Mul"):
    _register(_name, 2)


@operator("com.microsoft.QLinearConcat", quantised=True)
def qlinear_concat(scale: Operand, zero_point: Operand, /, *inputs: Operand, axis: int) -> Any:
    return _between_levels("Concat", inputs, (scale, zero_point), axis=axis)


@operator("com.microsoft.QLinearWhere", quantised=True)
def qlinear_where(condition: Operand, /, *inputs: Operand) -> Any:
    return _between_levels("Where", inputs[:6], inputs[6:], condition)


@operator("com.microsoft.QLinearSoftmax", quantised=True)
def qlinear_softmax(*inputs: Operand | None, axis: int = -1, **settings: Any) -> Any:
    """Compute the softmax of the opset that the node's own attribute `opset` names, which need not be the model's."""
    return _between_levels("Softmax", inputs[:3], inputs[3:], axis=axis, **settings)
