"""Decompositions of the operators into which PyTorch fuses a whole layer, and for which it has none of its own."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

KEY_PADDING = 1  # the `mask_type` of a mask with one row for each sequence of the batch


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The fast path of `nn.MultiheadAttention`. Its mask hides the keys where it is not zero."""
    operands = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (F.linear(*each).unflatten(2, (heads, -1)).transpose(1, 2) for each in operands)
    seen = None if mask is None else (mask[:, None, None] if mask_type == KEY_PADDING else mask) == 0
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if seen is None else scores.where(seen, -math.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_weights else weights
    else:
        mixed, weights = F.scaled_dot_product_attention(q, k, v, seen), query.new_empty(0)
        if seen is not None:  # A query that sees no key gets NaN on this path, and zeros on PyTorch's others.
            mixed = mixed.where(seen.any(-1, keepdim=True), math.nan)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    qkv_weight, qkv_bias, out_weight, out_bias, uses_gelu, norms_first, epsilon = arguments[:7]
    projections = qkv_weight, qkv_bias, out_weight, out_bias
    first_norm, second_norm, up, down = (arguments[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type, *_ = *arguments[15:], None, None

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, norm in (attend, first_norm), (feed_forward, second_norm):
        if norms_first:
            x = x + block(F.layer_norm(x, [width], *norm, epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], *norm, epsilon)
    return x


def attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """Compute the softmax again from its saved sums, and take the gradients of the two products."""
    sharing, scale = query.shape[1] // key.shape[1], 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    gradient, q, k, v, output = (x.to(log_sums.dtype) for x in (gradient, query, key, value, output))
    k, v = (x.repeat_interleave(sharing, 1) if sharing > 1 else x for x in (k, v))
    scores = q @ k.mT * scale if attn_mask is None else q @ k.mT * scale + attn_mask
    weights = (scores - log_sums[..., None]).exp()
    weights = weights.tril() if is_causal else weights
    of_scores = weights * (gradient @ v.mT - (gradient * output).sum(-1, keepdim=True)) * scale
    shared = (x.unflatten(1, (-1, sharing)).sum(2) for x in (of_scores.mT @ q, weights.mT @ gradient))
    # PyTorch's kernel puts the heads inside the positions, and the views that follow count on that.
    return tuple(x.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2) for x in (of_scores @ k, *shared))
