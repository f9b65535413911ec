"""The layers that ONNX Runtime's tools fuse, in the domain `com.microsoft`. Each is taken apart again into ours."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from sketchtune.errors import Error
from sketchtune.language import te
from sketchtune.language.value import Value
from sketchtune.models.operators.elementwise import cast, gelu, pointwise
from sketchtune.models.operators.indexing import indexed, positions_in
from sketchtune.models.operators.movement import transpose
from sketchtune.models.operators.normalisation import layer_norm, rms_norm
from sketchtune.models.operators.operands import Operand, broadcast_to, in_float32, stage, widened
from sketchtune.models.operators.products import gemm
from sketchtune.models.operators.reductions import reduced
from sketchtune.models.operators.registry import OPERATORS, operator
from sketchtune.models.operators.windows import conv

EPSILON = 1e-12  # the default of this domain's norms

Activation: TypeAlias = Literal["", "Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Softplus", "Tanh"]
_PARAMETERS = {"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}


@pointwise("com.microsoft.Gelu")
def exact_gelu(x: Value, /) -> Value:
    return gelu(x)


@pointwise("com.microsoft.BiasGelu")
def bias_gelu(x: Value, bias: Value, /) -> Value:
    return gelu(x + bias)


@pointwise("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None, /) -> Value:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@pointwise("com.microsoft.QuickGelu")
def quick_gelu(x: Value, /, *, alpha: float = 1.702) -> Value:
    return x * te.sigmoid(x * alpha)


def added(x: Operand, *others: Operand | None) -> Any:
    """Return `x` plus those of the others that are given, which must broadcast to it. Half floats give float32."""
    terms = [broadcast_to(widened(other), x.shape) for other in others if other is not None]
    return stage("add", x.shape, lambda at: sum((term[at] for term in terms), widened(x)[at])) if terms else x


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Operand,
    skip: Operand,
    scale: Operand,
    shift: Operand | None = None,
    bias: Operand | None = None,
    /,
    *,
    epsilon: float = EPSILON,
) -> Any:
    total = added(x, bias, skip)
    normed, mean, factor = layer_norm(total, scale, shift, epsilon=epsilon)
    return cast(normed, to=x.dtype), mean, factor, cast(total, to=x.dtype)


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Operand, skip: Operand, scale: Operand, bias: Operand | None = None, /, *, epsilon: float = EPSILON
) -> Any:
    total = added(x, bias, skip)
    normed, factor = rms_norm(total, scale, epsilon=epsilon)
    return normed, stage("mean", factor.shape, lambda at: 0.0), factor, cast(total, to=x.dtype)


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Operand,
    segments: Operand | None,
    word_table: Operand,
    position_table: Operand,
    segment_table: Operand | None,
    scale: Operand,
    shift: Operand,
    mask: Operand | None = None,
    positions: Operand | None = None,
    /,
    *,
    epsilon: float = EPSILON,
    mask_index_type: Literal[0, 1] = 1,
) -> Any:
    """Return the norm of the sum of three embeddings, the number of ones in each row of the mask, and that sum."""
    if (segments is None) != (segment_table is None):
        raise Error("it needs both segment_ids and segment_embedding, or neither")
    positions = positions_in(position_table, 0, ids.shape[1]) if positions is None else positions
    pairs = (word_table, ids), (position_table, positions), (segment_table, segments)
    total = added(*(indexed(table, rows, dims=[0], wraps=False) for table, rows in pairs if table and rows))
    if mask is None:
        lengths = stage("lengths", ids.shape[:1], lambda at: te.const(0, "int32"))
    else:
        lengths = reduced("lengths", te.sum, mask, [1], term=lambda at: (mask[at] == 1).astype("int32"))
    normed = layer_norm(total, scale, shift, epsilon=epsilon)[0]
    return cast(normed, to=word_table.dtype), lengths, cast(total, to=word_table.dtype)


@operator("com.microsoft.FusedMatMul")
@operator("com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Operand,
    b: Operand,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    def batched(x: Operand, has_rows_first: int) -> Any:
        return transpose(x, perm=(*range(1, x.ndim - 1), 0, x.ndim - 1)) if has_rows_first else x

    a, b = batched(a, transBatchA), batched(b, transBatchB)
    return gemm(a, b, alpha=alpha, transA=transA, transB=transB and b.ndim > 1)


@operator("com.microsoft.FusedGemm")
@in_float32
def fused_gemm(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    /,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    product = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(product, activation, (activation_alpha, activation_beta))


@operator("com.microsoft.FusedConv")
@in_float32
def fused_conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    residual: Operand | None = None,
    /,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Any:
    if problems := OPERATORS["Conv"].problems_with(window):
        raise Error(*problems)
    return _activated(added(conv(x, weight, bias, **window), residual), activation, activation_params)


def _activated(x: Operand, name: Activation, numbers: Sequence[float | None]) -> Any:
    settings = {key: number for key, number in zip(_PARAMETERS.get(name, ()), numbers) if number is not None}
    return OPERATORS[name].function(x, **settings) if name else x
