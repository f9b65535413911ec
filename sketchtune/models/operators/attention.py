"""Attention as one operator, in the stages that fusion joins into one kernel."""

from typing import Any

from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.models.operators.operands import Operand, broadcast, stage, widened
from sketchtune.models.operators.reductions import reduced


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    sinks: Operand | None = None,
    /,
    *,
    scale: float,
    causal: bool,
    past: Any = 0,
    window: int | None = None,
    softcap: float = 0.0,
) -> Any:
    """Return attention over `[batch, head, position, depth]`, and the log of each row's sum of exponentials.

    The mask is added to the scores. Several heads may share a key and a value. A row that is all masked gives zeros.
    A causal query follows `past` keys, and sees only the last `window` keys up to its own. `softcap` bounds the scores
    before the mask. A head's sink is one more score in each of its rows, whose value is 0.
    """
    q, k, v, bias, sink = map(widened, (query, key, value, mask, sinks))
    sharing = q.shape[1] // k.shape[1]
    depth, position = te.reduce_axis((0, q.shape[3]), "k"), te.reduce_axis((0, k.shape[2]), "k")

    def score(at: tuple[Any, ...]) -> Any:
        scaled = te.tanh(products[at] * (scale / softcap)) * softcap if softcap else products[at] * scale
        scaled = scaled if bias is None else scaled + broadcast(bias, at)
        is_seen = te.all(at[3] <= at[2] + past, window is None or at[3] > at[2] + past - window)
        return te.Select(is_seen, scaled, -te.infinity(q.dtype)) if causal else scaled

    def shift(row: tuple[Any, ...]) -> Any:
        return top[row] if mask is None else te.max(top[row], te.min_value(q.dtype))

    def divisor(row: tuple[Any, ...]) -> Any:
        own = total[row] if mask is None else te.max(total[row], 1)  # the greatest score's term is 1
        return own if sink is None else own + te.exp(sink[row[1]] - shift(row))

    products = stage(
        "products",
        (*q.shape[:3], k.shape[2]),
        lambda at: te.sum(q[*at[:3], depth] * k[at[0], at[1] // sharing, at[3], depth], depth),
    )
    scores = stage("scores", products.shape, score)
    top = reduced("top", te.max, scores, [3])
    exp = stage("exp", scores.shape, lambda at: te.exp(scores[at] - shift(at[:3])))
    total = reduced("total", te.sum, exp, [3])
    weights = stage("softmax", scores.shape, lambda at: exp[at] / divisor(at[:3]))
    mixed = stage(
        "attention",
        (*q.shape[:3], v.shape[3]),
        lambda at: te.sum(weights[*at[:3], position] * v[at[0], at[1] // sharing, position, at[3]], position),
    )
    if query.dtype in dtypes.HALVES:
        mixed = stage("narrow", (wide := mixed).shape, lambda at: wide[at].astype(query.dtype))
    return mixed, stage("log", top.shape, lambda at: te.Select(total[at] == 0, 0, top[at] + te.log(total[at])))
