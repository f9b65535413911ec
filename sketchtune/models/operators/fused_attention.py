"""The attention and rotary embeddings of ONNX Runtime, in the domain `com.microsoft`, on top of our `attention`.

A present cache is always the past one followed by the new keys or values, in a stage of its own.
"""

import math
from itertools import accumulate, pairwise
from typing import Any, Literal

from sketchtune.errors import Error
from sketchtune.language import te
from sketchtune.models.dims import Mismatch, minimum
from sketchtune.models.operators.attention import attention
from sketchtune.models.operators.elementwise import cast
from sketchtune.models.operators.fused_layers import added
from sketchtune.models.operators.indexing import positions_in, within
from sketchtune.models.operators.movement import concat, reshaped, slice_, transpose
from sketchtune.models.operators.operands import InlineTensor, Ints, Operand, broadcast, broadcast_to, stage, widened
from sketchtune.models.operators.products import matmul
from sketchtune.models.operators.registry import operator

MASKED = -10000.0  # what a mask adds to a score, unless a node gives its own number


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Operand,
    key: Operand | None,
    value: Operand | None,
    past_key: Operand | None,
    past_value: Operand | None,
    last_positions: Operand,
    total_length: Operand,
    cos: Operand | None = None,
    sin: Operand | None = None,
    position_ids: Operand | None = None,
    bias: Operand | None = None,
    sinks: Operand | None = None,
    /,
    *others: Operand | None,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0, 1] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> Any:
    """Attend to the cache and the new tokens. A cache must be full in every row, which `last_positions` has to confirm.

    Only a prompt, which has no past, may be padded at its end. No token before the padding sees that.
    With `sliding_window_cache` the cache may drop old rows, but need not: ours keeps them all.
    """
    _refuse(("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"), others)
    if min(num_heads, kv_num_heads) < 1 or num_heads % kv_num_heads:
        raise Error(f"{num_heads} heads cannot share {kv_num_heads} keys and values")
    if key is None or value is None:
        depth = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = _parts(query, [heads * depth for heads in (num_heads, kv_num_heads, kv_num_heads)])
    q, k, v = _by_heads(query, num_heads), _by_heads(key, kv_num_heads), _by_heads(value, kv_num_heads)
    _require_same_length(q, k)
    (batch, _, length, _), past = q.shape, 0 if past_key is None else past_key.shape[2]
    if do_rotary:
        if cos is None or sin is None:
            raise Error("do_rotary needs the inputs cos_cache and sin_cache")
        positions = positions_in(cos, past, length) if position_ids is None else _given(position_ids, past, q)
        q, k = (_rotated(x, cos, sin, positions, rotary_interleaved) for x in (q, k))

    least, lasts = minimum(past, 1) * (past + length - 1), reshaped(last_positions, (batch,))
    checked = stage("checked", k.shape, lambda at: within(lasts[at[0]] - least, past + length - least, k[at]))
    keys, values = _appended(past_key, checked), _appended(past_value, v)
    if sinks is None and smooth_softmax == 1:
        sinks = InlineTensor((num_heads,), "float32", lambda at: te.const(0, "float32"))
    window = local_window_size if local_window_size > 0 else None
    settings = {"causal": True, "past": past, "window": window, "softcap": softcap}
    return _attended(q, keys, values, bias, sinks, scale, **settings), keys, values


def _given(position_ids: Operand, past: Any, q: Operand) -> Any:
    """Return the positions of the new tokens. Those of a prompt count on from the very first id."""
    ids = broadcast_to(position_ids, (q.shape[0], q.shape[2]))
    return stage("positions", ids.shape, lambda at: te.Select(te.const(past) > 0, ids[at], ids[0, 0] + at[1]))


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Operand,
    key: Operand | None = None,
    value: Operand | None = None,
    bias: Operand | None = None,
    padding: Operand | None = None,
    score_bias: Operand | None = None,
    past_key: Operand | None = None,
    past_value: Operand | None = None,
    /,
    *others: Operand | None,
    num_heads: int,
    mask_filter_value: float = MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    _refuse(("past_sequence_length", "cache_indirection"), others)
    if key is None or value is None:
        raise Error("a query, key and value that are packed in five dimensions are not supported")
    is_cached = key.ndim == 4  # the encoder's keys and values, which are split into heads and have their biases
    widths = [query.shape[2], query.shape[2], value.shape[-1] * (num_heads if is_cached else 1)]
    biases = [None] * 3 if bias is None else _parts(bias, widths)
    q, k, v = (
        x if x.ndim == 4 else _by_heads(cast(added(x, own), to=x.dtype), num_heads)
        for x, own in zip((query, key, value), biases)
    )
    if unidirectional:
        _require_same_length(q, k)
    keys, values = _appended(past_key, k), _appended(past_value, v)
    mask = _mask(padding, score_bias, (*q.shape[:3], keys.shape[2]), mask_filter_value)
    mixed = _attended(q, keys, values, mask, None, scale, causal=bool(unidirectional), past=keys.shape[2] - k.shape[2])
    return mixed if is_cached else (mixed, keys, values)


@operator("com.microsoft.Attention")
def projected_attention(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    padding: Operand | None = None,
    past: Operand | None = None,
    score_bias: Operand | None = None,
    /,
    *others: Operand | None,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = MASKED,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    """Project `x` to queries, keys and values, and attend. One tensor holds the cache of the keys and of the values."""
    _refuse(("past_sequence_length",), others)
    packed = cast(added(matmul(widened(x), widened(weight)), bias), to=x.dtype)
    q, k, v = _parts(packed, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    caches = [None if past is None else _half_of(past, half) for half in range(2)]
    settings: dict[str, Any] = {"mask_filter_value": mask_filter_value, "unidirectional": unidirectional}
    mixed, keys, values = multi_head_attention(
        q, k, v, None, padding, score_bias, *caches, num_heads=num_heads, scale=scale, **settings
    )
    if keys.shape != values.shape:
        return mixed
    return mixed, stage("present", (2, *keys.shape), lambda at: te.Select(at[0] == 0, keys[at[1:]], values[at[1:]]))


def _half_of(past: Operand, half: int) -> InlineTensor:
    return InlineTensor(past.shape[1:], past.dtype, lambda at: past[half, *at])


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Operand,
    position_ids: Operand,
    cos: Operand,
    sin: Operand,
    /,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Any:
    """Rotate each head by its token's position. A single id is the position of the first token."""
    if scale != 1:
        raise Error(f"scale={scale} is not supported, only 1")
    heads = x if x.ndim == 4 else _by_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if (width := rotary_embedding_dim or heads.shape[3]) != 2 * cos.shape[1]:
        raise Error(f"rotating {width} elements of a head needs tables of {width // 2} columns, not {cos.shape[1]}")
    positions = position_ids
    if position_ids.shape in ((), (1,)):
        positions = stage("positions", heads.shape[2:3], lambda at: broadcast(position_ids, at) + at[0])
    rotated = _rotated(heads, cos, sin, positions, interleaved)
    return rotated if x.ndim == 4 else _joined(rotated)


def _rotated(x: Operand, cos: Operand, sin: Operand, positions: Operand, interleaved: int) -> Any:
    """Rotate one pair of a head's elements for each column of the tables. Pairs are neighbours, or in two halves."""
    (batch, _, length, depth), half, wide = x.shape, cos.shape[1], widened(x)
    if 2 * half > depth or cos.shape != sin.shape:
        raise Error(f"tables of shapes {cos.shape} and {sin.shape} do not fit heads of {depth}")
    rows = broadcast_to(positions, (batch, length))

    def element(at: tuple[Any, ...]) -> Any:
        def turned(pair: Any, other: Any, sign: int) -> Any:
            c, s = (widened(table)[rows[at[0], at[2]], pair] for table in (cos, sin))
            own, across = wide[at] * c, wide[*at[:3], other] * s
            return (own + across if sign > 0 else own - across).astype(x.dtype)

        i = at[3]
        if interleaved:
            result = te.if_then_else(i % 2 == 0, turned(i // 2, i // 2 * 2 + 1, -1), turned(i // 2, i // 2 * 2, 1))
        else:
            result = te.if_then_else(i < half, turned(i, i + half, -1), turned(i - half, i - half, 1))
        return te.if_then_else(i < 2 * half, result, x[at])

    return stage("rotary", x.shape, element)


def _mask(padding: Operand | None, bias: Operand | None, shape: tuple[Any, ...], masked: float) -> Operand | None:
    """Return what is added to the scores. `padding` has a flag for each key, or each row's end and then its start."""
    if padding is None:
        return bias
    batch, _, length, total = shape
    if padding.shape not in ((batch,), (2 * batch,), (batch, 1), (1, 1), (batch, total), (batch, length, total)):
        flags = zip(padding.shape[::-1], (total, length, batch) if padding.ndim == 3 else (total, batch))
        raise Mismatch(f"a mask of shape {padding.shape} is not supported for scores of shape {shape}", *flags)

    def element(at: tuple[Any, ...]) -> Any:
        row, _, query, key = at
        if padding.ndim == 1:
            is_seen = te.all(key < padding[row], padding.shape == (batch,) or key >= padding[batch + row])
        else:
            is_seen = broadcast(padding, (row, query, key) if padding.ndim == 3 else (row, key)) > 0
        penalty = te.Select(is_seen, 0.0, masked)
        return penalty if bias is None else penalty + broadcast(widened(bias), at)

    return InlineTensor(shape, "float32", element)


def _attended(
    q: Operand, k: Operand, v: Operand, mask: Operand | None, sinks: Operand | None, scale: float, **settings: Any
) -> Any:
    pairs = (q.shape[0], k.shape[0]), (q.shape[3], k.shape[3]), *zip(k.shape[:3], v.shape)
    if any(a != b for a, b in pairs):
        raise Mismatch(f"queries {q.shape}, keys {k.shape} and values {v.shape} do not fit each other", *pairs)
    mask = None if mask is None else broadcast_to(mask, (*q.shape[:3], k.shape[2]))
    return _joined(attention(q, k, v, mask, sinks, scale=scale or 1 / math.sqrt(q.shape[3]), **settings)[0])


def _appended(past: Operand | None, new: Operand) -> Any:
    if past is not None and past.dtype != new.dtype:
        raise Error(f"a cache of {past.dtype} is not supported for keys and values of {new.dtype}")
    return new if past is None else concat(past, new, axis=2)


def _parts(x: Operand, widths: Ints) -> list[Any]:
    if sum(widths) != x.shape[-1]:
        raise Error(f"a dimension of {x.shape[-1]} cannot be split into a query, key and value of {list(widths)}")
    return [slice_(x, [start], [end], [-1]) for start, end in pairwise([0, *accumulate(widths)])]


def _by_heads(x: Operand, heads: int) -> Any:
    """Turn `[batch, position, width]` into `[batch, head, position, depth]`. `_joined` turns it back."""
    batch, length, width = x.shape
    return transpose(reshaped(x, (batch, length, heads, width // heads)), perm=(0, 2, 1, 3))


def _joined(x: Operand) -> Any:
    batch, heads, length, depth = x.shape
    return reshaped(transpose(x, perm=(0, 2, 1, 3)), (batch, length, heads * depth))


def _require_same_length(q: Operand, k: Operand) -> None:
    if q.shape[2] != k.shape[2]:
        lengths = q.shape[2], k.shape[2]
        raise Mismatch(f"causal attention of {lengths[0]} queries to {lengths[1]} new keys is not supported", lengths)


def _refuse(names: tuple[str, ...], inputs: tuple[Operand | None, ...]) -> None:
    given = [names[at] if at < len(names) else f"after {names[-1]}" for at, x in enumerate(inputs) if x is not None]
    if given:
        raise Error(*(f"the input {name} is not supported" for name in given))
