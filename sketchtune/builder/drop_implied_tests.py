"""Drop the tests that others imply. Clipping to the sizes adds many, and each that is left may double a tile's code.

if i < 512 and i < n and k <= i and k < n:      ->      if i < n and k <= i:
    S[i] += A[i, k] if k < n else 0                         S[i] += A[i, k]
"""

from sketchtune.analysis.access import Facts, condition_of, facts_of
from sketchtune.analysis.region import least
from sketchtune.builder.tree import Restate, map_bodies, slack, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Expr
from sketchtune.ir.index import MEMORY, ZERO
from sketchtune.ir.sizes import uses_sizes
from sketchtune.ir.stmt import Body, If, Stmt, Store
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def drop_implied_tests(func: PrimFunc, target: Target) -> PrimFunc:
    return with_body(func, _simplified(func.root.body, ())) if any(map(uses_sizes, func.root.body)) else func


def _simplified(body: Body, facts: Facts) -> Body:
    return tuple(new for stmt in body for new in _statement(stmt, facts))


def _statement(stmt: Stmt, facts: Facts) -> Body:
    if isinstance(stmt, Store):
        return Restate(lambda room: ZERO if least(room, facts) >= 0 else room).body((stmt,))
    if not isinstance(stmt, If):
        return map_bodies(stmt, lambda body: _simplified(body, facts))
    conditions = _needed(ops.conjuncts(stmt.condition), facts)
    then, otherwise = (facts + facts_of(ops.all_of(conditions), holds)[0] for holds in (True, False))
    return branch(conditions, _simplified(stmt.body, then), _simplified(stmt.orelse, otherwise))


def _needed(conditions: tuple[Expr, ...], facts: Facts) -> list[Expr]:
    """Spell the conditions alike, without the implied ones. Those ahead of a load stay, since they may protect it."""
    kept = list(dict.fromkeys(each if (room := slack(each)) is None else condition_of(room) for each in conditions))
    for condition in kept.copy():
        later = kept[kept.index(condition) + 1 :]
        others = kept[: kept.index(condition)] + ([] if any(MEMORY in ops.variables(each) for each in later) else later)
        if (room := slack(condition)) is not None and least(room, facts + facts_of(ops.all_of(others))[0]) >= 0:
            kept.remove(condition)
    return kept
