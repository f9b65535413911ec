"""Attention as one operator, in the stages that fusion joins into one kernel."""

from typing import Any

from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.models.operators.operands import Operand, broadcast, stage, widened
from sketchtune.models.operators.reductions import reduced


def attention(
    query: Operand, key: Operand, value: Operand, mask: Operand | None, /, *, scale: float, causal: bool
) -> Any:
    """Return attention over `[batch, head, position, depth]`, and the log of each row's sum of exponentials.

    The mask is added to the scores. Several heads may share a key and a value. A row that is all masked gives zeros.
    """
    q, k, v, bias = map(widened, (query, key, value, mask))
    sharing = q.shape[1] // k.shape[1]
    depth, position = te.reduce_axis((0, q.shape[3]), "k"), te.reduce_axis((0, k.shape[2]), "k")

    def score(at: tuple[Any, ...]) -> Any:
        scaled = products[at] * scale if bias is None else products[at] * scale + broadcast(bias, at)
        return te.Select(at[3] <= at[2], scaled, -te.infinity(q.dtype)) if causal else scaled

    def shift(row: tuple[Any, ...]) -> Any:
        return top[row] if mask is None else te.max(top[row], te.min_value(q.dtype))

    def divisor(row: tuple[Any, ...]) -> Any:
        return total[row] if mask is None else te.max(total[row], 1)  # the greatest score's term is 1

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
