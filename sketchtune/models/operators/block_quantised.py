"""ONNX Runtime's operators on weights of a few bits, which have a scale for each block of them."""

from typing import Any, Literal

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.models.operators.movement import gather, padded
from sketchtune.models.operators.operands import InlineTensor, Operand, in_float32, replaced, stage, widened
from sketchtune.models.operators.products import matmul
from sketchtune.models.operators.quantisation import in_bits, nearest_level, real, spread, unpacked
from sketchtune.models.operators.registry import operator

INT8 = 4  # the accuracy level at which a model lets its activations be quantised


@operator("com.microsoft.MatMulNBits", quantised=True)
@in_float32
def matmul_n_bits(
    a: Operand,
    words: Operand,
    scales: Operand,
    zero_points: Operand | None = None,
    groups: Operand | None = None,
    bias: Operand | None = None,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Any:
    if groups is not None:
        raise Error("the input g_idx is not supported; quantise the model without reordering its channels")
    if a.shape[-1] != K or block_size < 1 or block_size * bits % 8:
        raise Error(f"an input of shape {a.shape} does not fit K={K} and block_size={block_size}")
    blocks = -(-K // block_size)
    if words.shape != (wanted := (N, blocks, block_size * bits // 8)) or words.dtype != "uint8":
        raise Error(f"its weights must be uint8 {wanted}, not {words.dtype} {words.shape}")
    levels, steps = unpacked(words, bits, block_size), _in_rows(scales, N, blocks, "scales")
    zeros = zero_points
    if zeros is not None:
        is_packed = not dtypes.is_float(zeros.dtype)
        zeros = _in_rows(zeros, N, -(-blocks * bits // 8) if is_packed else blocks, "zero points")
        zeros = unpacked(zeros, bits, blocks) if is_packed else zeros

    def weight(at: tuple[Any, ...]) -> Any:
        k, n = at
        zero = 1 << (bits - 1) if zeros is None else zeros[n, k // block_size]
        level = levels[n, k // block_size, k % block_size].astype("int32")
        # The last block may be padded with any levels, but its scale is that of real weights.
        return (level - zero).astype("float32") * steps[n, k // block_size]

    whole = padded(a, [0] * a.ndim, [0] * (a.ndim - 1) + [blocks * block_size - K], 0)
    whole = _in_bytes(whole, block_size) if accuracy_level == INT8 else whole
    product = matmul(whole, InlineTensor((blocks * block_size, N), "float32", weight))
    if bias is not None and bias.shape != (N,):
        raise Error(f"{N} columns need as many biases, not {bias.shape}")
    return product if bias is None else stage("bias", product.shape, lambda at: product[at] + bias[at[-1]])


def _in_bytes(x: Operand, block_size: int) -> Operand:
    """Return `x` rounded to signed bytes, with a scale for each block that takes its largest magnitude to 127."""
    k, shape = te.reduce_axis((0, block_size), "k"), (*x.shape[:-1], x.shape[-1] // block_size)
    largest = stage("largest", shape, lambda at: te.max(abs(x[*at[:-1], at[-1] * block_size + k]), k))
    scales = spread(stage("scale", shape, lambda at: largest[at] / 127), x, -1, block_size)
    return real(stage("quantise", x.shape, lambda at: nearest_level(x[at] / scales[at], None, "int8")), scales, None)


def _in_rows(x: Operand, rows: int, columns: int, what: str) -> Operand:
    """Return a matrix, which older files hold as a vector."""
    if x.shape == (rows, columns):
        return x
    if x.shape != (rows * columns,):
        raise Error(f"it needs {what} of shape {(rows, columns)}, not {x.shape}")
    return InlineTensor((rows, columns), x.dtype, lambda at: x[at[0] * columns + at[1]])


@operator("com.microsoft.GatherBlockQuantized", quantised=True)
def gather_block_quantized(
    data: Operand,
    indices: Operand,
    scales: Operand,
    zero_points: Operand | None = None,
    /,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    is_packed: bool = True,
    quantize_axis: int = 1,
) -> Any:
    """Gather from dequantised data. The importer gives levels of ONNX's own 4-bit types one to a byte, not packed."""
    levels = unpacked(data, bits, data.shape[-1] * 8 // bits) if is_packed else in_bits(data, bits)
    steps, zeros = spread(widened(scales), levels, quantize_axis, block_size), zero_points
    if zeros is not None:
        if is_packed and zeros.shape != replaced(scales.shape, scales.ndim - 1, -(-scales.shape[-1] * bits // 8)):
            raise Error(f"zero points of shape {zeros.shape} do not fit scales of shape {scales.shape}")
        zeros = spread(
            unpacked(zeros, bits, scales.shape[-1]) if is_packed else zeros, levels, quantize_axis, block_size
        )

    def element(at: tuple[Any, ...]) -> Any:
        zero = is_packed << (bits - 1) if zeros is None else zeros[at].astype("int32")
        return ((levels[at].astype("int32") - zero).astype("float32") * steps[at]).astype(scales.dtype)

    return gather(stage("dequantise", levels.shape, element), indices, axis=gather_axis)
