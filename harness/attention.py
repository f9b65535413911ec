"""Variants of attention on half floats, each as a user would write it and as NumPy computes it.

A variant's functions use only operators, so that the same ones serve `te`, NumPy and PyTorch's FlexAttention.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sketchtune import te


class Variant(NamedTuple):
    mask: Callable | None = None  # of a query's and a key's position: whether the key is seen
    change: Callable | None = None  # of a module with `tanh`, a scaled score, its head, and the two positions


def window(width):
    return Variant(lambda i, j: (j <= i) & (i - j < width))


CAUSAL = Variant(lambda i, j: j <= i)
VARIANTS = {
    "full": Variant(),
    "causal": CAUSAL,
    "window": window(50),
    "distance": CAUSAL._replace(change=lambda xp, score, h, i, j: score + (j - i) * ((h + 1) * 0.03125)),
    "soft_cap": CAUSAL._replace(change=lambda xp, score, h, i, j: xp.tanh(score * 0.25) * 4.0),
    "documents": Variant(lambda i, j: i // 48 == j // 48),
    "dilated": Variant(lambda i, j: (i - j) % 3 == 0),
}


def program(variant, queries, keys=None, *, heads=2, group=1, batch=1, dim=64, dtype="float16", style="late"):
    """Attention of `[batch, heads, queries, dim]`, whose keys and values have a head for each `group` of those.

    A length may be a range. Without `keys`, those are as many as the queries. The styles are "late", which divides the
    mixed values; "softmax", which rounds the probabilities before it mixes; and "wide", which gives float32.
    """
    ranges = {name: size for name, size in (("queries", queries), ("keys", keys)) if isinstance(size, range)}
    m = te.var("queries") if "queries" in ranges else queries
    n = te.var("keys") if "keys" in ranges else keys or m
    q = te.placeholder((batch, heads, m, dim), dtype, "Q")
    k, v = (te.placeholder((batch, heads // group, n, dim), dtype, name) for name in "KV")
    c, t = te.reduce_axis((0, dim), "c"), te.reduce_axis((0, n), "t")
    rows, square = (batch, heads, m), (batch, heads, m, n)

    def wide(value):
        return value.astype("float32")

    def seen(b, h, i, j):
        score = scores[b, h, i, j] * dim**-0.5
        score = variant.change(te, score, h, i, j) if variant.change else score
        return te.if_then_else(variant.mask(i, j), score, -te.infinity("float32")) if variant.mask else score

    def mix(factors):
        return lambda b, h, i, d: te.sum(wide(factors[b, h, i, t]) * wide(v[b, h // group, t, d]), t)

    scores = te.compute(square, lambda b, h, i, j: te.sum(wide(q[b, h, i, c]) * wide(k[b, h // group, j, c]), c), "S")
    masked = te.compute(square, seen, "X")
    top = te.compute(rows, lambda b, h, i: te.max(masked[b, h, i, t], t), "top")
    weights = te.compute(square, lambda b, h, i, j: te.exp(masked[b, h, i, j] - top[b, h, i]), "W")
    total = te.compute(rows, lambda b, h, i: te.sum(weights[b, h, i, t], t), "total")
    if style == "softmax":
        shares = te.compute(square, lambda b, h, i, j: (weights[b, h, i, j] / total[b, h, i]).astype(dtype), "P")
        mixed = te.compute(q.shape, mix(shares), "mixed")
        out = te.compute(q.shape, lambda *i: mixed[i].astype(dtype), "O")
    else:
        mixed, result = te.compute(q.shape, mix(weights), "mixed"), "float32" if style == "wide" else dtype
        out = te.compute(q.shape, lambda b, h, i, d: (mixed[b, h, i, d] / total[b, h, i]).astype(result), "O")
    func = te.create_prim_func([q, k, v, out])
    return func.specialize(ranges) if ranges else func


def expected(variant, q, k, v):
    q, k, v = (np.repeat(array.astype("float64"), q.shape[1] // array.shape[1], 1) for array in (q, k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    _, h, i, j = np.indices(scores.shape, sparse=True)
    scores = variant.change(np, scores, h, i, j) if variant.change else scores
    scores = np.where(variant.mask(i, j), scores, -np.inf) if variant.mask else scores
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v
