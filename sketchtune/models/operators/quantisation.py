"""Between real numbers and levels, the small integers that stand for them: `real = (level - zero point) * scale`."""

from collections.abc import Sequence
from typing import Any, Literal

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.expr import Const
from sketchtune.language import te
from sketchtune.language.value import Value
from sketchtune.models.operators.operands import InlineTensor, Operand, axis_of, broadcast, replaced, stage, widened
from sketchtune.models.operators.registry import operator

MOST_STEPS = 1 << 17  # that fit an int32, and saturate any level from any zero point
Bits = Literal[0, 2, 4]  # of a level that is held in a byte; 0 where it fills its type


def spread(parameter: Operand, x: Operand, axis: int, block_size: int = 0) -> InlineTensor:
    """Return the scale or zero point of each element of `x`, given one in all, along an axis, or for each block."""
    if all(size == 1 for size in parameter.shape) and not block_size:
        return InlineTensor(x.shape, parameter.dtype, lambda at: parameter[(0,) * parameter.ndim])
    dim = axis_of(axis, x.ndim)
    wanted = replaced(x.shape, dim, -(-x.shape[dim] // block_size)) if block_size > 0 else (x.shape[dim],)
    if parameter.shape != wanted:
        raise Error(
            f"a tensor of shape {x.shape} needs scales and zero points of shape {wanted}, not {parameter.shape}"
        )

    def element(at: tuple[Any, ...]) -> Any:
        return parameter[replaced(at, dim, at[dim] // block_size) if block_size > 0 else at[dim]]

    return InlineTensor(x.shape, parameter.dtype, element)


def centred(x: Operand, zero_point: Operand | None) -> InlineTensor:
    """Return the levels less their zero point, which broadcasts to them."""

    def element(at: tuple[Any, ...]) -> Any:
        level = x[at].astype("int32")
        zero = None if zero_point is None else broadcast(zero_point, at).astype("int32")
        return level if zero is None or zero.expr == Const(0, "int32") else level - zero

    return InlineTensor(x.shape, "int32", element)


def real(x: Operand, scale: Operand, zero_point: Operand | None) -> InlineTensor:
    """Return what the levels stand for, in float32. The scale and the zero point broadcast to them."""
    steps = centred(x, zero_point)
    return InlineTensor(x.shape, "float32", lambda at: steps[at].astype("float32") * broadcast(widened(scale), at))


def nearest_level(steps: Value, zero_point: Any, dtype: str, bits: int = 0) -> Any:
    """Round a number of steps to even, add the zero point, and saturate. NaN may give any level."""
    lo, hi = (limit >> (dtypes.bits(dtype) - bits if bits else 0) for limit in dtypes.limits(dtype))
    level = te.round(te.min(te.max(steps, -MOST_STEPS), MOST_STEPS)).astype("int32")
    level = level if zero_point is None else level + zero_point.astype("int32")
    return te.min(te.max(level, lo), hi).astype(dtype)


def in_bits(x: Operand, bits: int) -> Operand:
    """Return the same levels by a formula that shows how few bits they have, so that a kernel can pack them."""
    if not bits:
        return x
    offset = 0 if x.dtype.startswith("u") else 1 << (bits - 1)
    return InlineTensor(x.shape, "int32", lambda at: ((x[at].astype("int32") + offset) & ((1 << bits) - 1)) - offset)


def unpacked(words: Operand, bits: int, length: int) -> InlineTensor:
    """Return the first `length` levels of each row of bytes, in which the lowest bits come first."""
    count = 8 // bits

    def element(at: tuple[Any, ...]) -> Any:
        word = words[*at[:-1], at[-1] // count]
        return word if count == 1 else (word.astype("int32") >> (at[-1] % count * bits)) & ((1 << bits) - 1)

    return InlineTensor((*words.shape[:-1], length), "int32" if count > 1 else words.dtype, element)


@operator("QuantizeLinear", quantised=True)
def quantize_linear(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None = None,
    /,
    *,
    axis: int = 1,
    bits: Bits = 0,
    block_size: int = 0,
    output_dtype: Literal["", "int8", "uint8", "int16", "uint16"] = "",
    precision: Literal["", "float16", "bfloat16", "float32"] = "",
    saturate: int = 1,
) -> Any:
    dtype = output_dtype or ("uint8" if zero_point is None else zero_point.dtype)
    divides_in = precision or (scale.dtype if dtypes.is_float(scale.dtype) else "float32")
    scales, zeros = (p if p is None else spread(p, x, axis, block_size) for p in (scale, zero_point))
    assert scales
    if dtypes.bits(dtype) > 16:
        raise Error(f"levels of {dtype} are not supported")

    def element(at: tuple[Any, ...]) -> Any:
        steps = (x[at].astype(divides_in) / scales[at].astype(divides_in)).astype("float32")
        return nearest_level(steps, zeros and zeros[at], dtype, bits)

    return stage("quantise", x.shape, element)


@operator("DequantizeLinear", quantised=True)
def dequantize_linear(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None = None,
    /,
    *,
    axis: int = 1,
    bits: Bits = 0,
    block_size: int = 0,
    output_dtype: str = "",
) -> Any:
    zeros = None if zero_point is None else spread(zero_point, x, axis, block_size)
    values = real(in_bits(x, bits), spread(scale, x, axis, block_size), zeros)
    return stage("dequantise", x.shape, lambda at: values[at].astype(output_dtype or scale.dtype))


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Operand, /) -> Any:
    """Quantise to bytes whose range is that of `x` and 0. A tensor of zeros has the scale 1."""
    low, high = _extreme(x, te.min, "low"), _extreme(x, te.max, "high")

    def step(at: tuple[Any, ...]) -> Any:
        width = te.max(high[()], 0) - te.min(low[()], 0)
        return te.Select(width == 0, 1, width / 255)

    scale = stage("scale", (), step)
    zero = stage("zero_point", (), lambda at: nearest_level(-te.min(low[()], 0) / scale[()], None, "uint8"))
    return quantize_linear(x, scale, zero), scale, zero


def _extreme(x: Operand, reducer: Any, name: str) -> Any:
    axes: Sequence[Any] = [te.reduce_axis((0, size), "k") for size in x.shape]
    return stage(name, (), lambda at: reducer(x[axes], axes) if axes else x[()])
