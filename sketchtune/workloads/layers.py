"""Layers of a transformer, as a user would write them: one stage for each step."""

from typing import Any

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.language.func import PrimFunc
from sketchtune.workloads.precision import SINGLE, Precision

EPSILON = 1e-5  # added to a layer norm's variance; PyTorch's and ONNX's default


def dense(m: int = 128, n: int = 3072, k: int = 768, types: Precision = SINGLE) -> PrimFunc:
    """A dense layer: `[m, k]` by the transpose of the weights `[n, k]`, then a bias and the exact GELU."""
    if not dtypes.is_float(types.dtype):
        raise Error(f"DENSE ends in a GELU, which needs floats, not {types.dtype}; use GMM for a product of integers")
    data = types.operand((m, k), "data")
    weight = types.operand((n, k), "weight")
    bias = te.placeholder((n,), types.accumulate, "bias")
    r = te.reduce_axis((0, k), "k")
    product = te.compute((m, n), lambda i, j: te.sum(types.product(data[i, r], weight[j, r]), r), "product")
    biased = te.compute((m, n), lambda i, j: product[i, j] + bias[j], "biased")
    gelu = te.compute((m, n), lambda i, j: 0.5 * biased[i, j] * (1.0 + te.erf(biased[i, j] * 0.5**0.5)), "gelu")
    return te.create_prim_func([data, weight, bias, gelu])


def lnorm(m: int = 512, n: int = 768) -> PrimFunc:
    """A layer norm: each row is brought to mean 0 and variance 1, then scaled and shifted."""
    data = te.placeholder((m, n), name="data")
    scale, shift = (te.placeholder((n,), name=name) for name in ("scale", "shift"))
    k = te.reduce_axis((0, n), "k")
    total = te.compute((m,), lambda i: te.sum(data[i, k], k), "total")
    centred = te.compute((m, n), lambda i, j: data[i, j] - total[i] / n, "centred")
    squares = te.compute((m,), lambda i: te.sum(centred[i, k] * centred[i, k], k), "squares")
    factor = te.compute((m,), lambda i: 1.0 / te.sqrt(squares[i] / n + EPSILON), "factor")
    normed = te.compute((m, n), lambda i, j: centred[i, j] * factor[i] * scale[j] + shift[j], "normed")
    return te.create_prim_func([data, scale, shift, normed])


def att(batch: int = 1, heads: int = 8, seq: int = 512, dim: int = 64, types: Precision = SINGLE) -> PrimFunc:
    """Causal attention: position `i` attends to the positions up to `i`. All four are `[batch, heads, seq, dim]`."""
    if not dtypes.is_float(types.dtype):
        raise Error(f"ATT has a softmax, which needs floats, not {types.dtype}; use TBG for its product of integers")
    query, key, value = (types.operand((batch, heads, seq, dim), name) for name in ("query", "key", "value"))
    rows, square = (batch, heads, seq), (batch, heads, seq, seq)
    c, k = te.reduce_axis((0, dim), "c"), te.reduce_axis((0, seq), "k")
    scores = te.compute(
        square, lambda b, h, i, j: te.sum(types.product(query[b, h, i, c], key[b, h, j, c]), c), "scores"
    )

    def seen(b: Any, h: Any, i: Any, j: Any) -> Any:
        return te.if_then_else(j <= i, scores[b, h, i, j] * dim**-0.5, -te.infinity(types.accumulate))

    def weight(b: Any, h: Any, i: Any, j: Any) -> Any:
        return te.if_then_else(j <= i, te.exp(masked[b, h, i, j] - top[b, h, i]), 0.0)

    def mix(b: Any, h: Any, i: Any, d: Any) -> Any:
        return te.sum(types.product(weights[b, h, i, k], value[b, h, k, d]), k)

    masked = te.compute(square, seen, "masked")
    top = te.compute(rows, lambda b, h, i: te.max(masked[b, h, i, k], k), "top")
    weights = te.compute(square, weight, "weights")
    total = te.compute(rows, lambda b, h, i: te.sum(weights[b, h, i, k], k), "total")
    mixed = te.compute(query.shape, mix, "mixed")
    result = te.compute(query.shape, lambda b, h, i, d: mixed[b, h, i, d] / total[b, h, i], "attention")
    return te.create_prim_func([query, key, value, result])
