"""Move each condition of a guard out of the loops that it does not depend on.

A condition ends up just inside the innermost loop that it depends on, where the emitter turns it into a loop bound.
"""

from dataclasses import replace
from itertools import takewhile
from math import gcd

from sketchtune.builder.tree import map_loops, moved_by, slack, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, guarded
from sketchtune.ir.expr import Expr
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import Body, For, If, loops_in, walk
from sketchtune.ir.trips import entry_conditions, is_harmless, is_invariant, pinned_value, trips_of
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def hoist_guards(func: PrimFunc, target: Target) -> PrimFunc:
    body = with_own_counts(func.root.body)
    return with_body(func, map_loops(body, lambda loop: (loop,) if pinned_value(loop) else hoisted(loop)))


def with_own_counts(body: Body) -> Body:
    """Give the outer loop of a split a guard for its share of a run-time count. A pass may hide the inner loop's."""
    tested = (var for stmt in walk(body) if isinstance(stmt, If) for var in ops.variables(stmt.condition))
    if not (counts := {var for var in tested if var is MEMORY or is_size(var)}):
        return body
    counts |= {loop.var for loop in loops_in(body) if pinned_value(loop)}
    return map_loops(body, lambda loop: (loop if loop.var in counts else _with_own_count(loop, counts),))


def _with_own_count(loop: For, counts: set[Var]) -> For:
    if loop.kind == "vectorized" or loop.thread:
        return loop
    (own, body), entry = guarded(loop.body), entry_conditions(loop.body)
    implied = [each for each in entry if (room := slack(each)) and loop.var in room.vars and room.vars & counts]
    guard = dict.fromkeys([*own, *(entry if trips_of(loop).is_loaded else implied)])
    return replace(loop, body=branch(guard, body)) if len(guard) > len(own) else loop


def hoisted(loop: For) -> Body:
    guards = [guarded((stmt,)) for stmt in loop.body]
    parts = [([_without(loop.var, condition) for condition in conditions], rest) for conditions, rest in guards]
    # A condition on the loop's variable stays behind one on data, which may be the loop's trip count.
    leading = list(takewhile(lambda condition: MEMORY not in ops.variables(condition), parts[0][0]))
    shared = [
        condition
        for condition in parts[0][0]
        if condition in leading or _is_the_same_throughout(condition, loop)
        if all(condition in conditions for conditions, _ in parts)
    ]
    if not shared:
        return (loop,)
    body = tuple(
        stmt for conditions, rest in parts for stmt in branch((c for c in conditions if c not in shared), rest)
    )
    own = [condition for condition in shared if loop.var in ops.variables(condition)]
    return branch((condition for condition in shared if condition not in own), (replace(loop, body=branch(own, body)),))


def _is_the_same_throughout(condition: Expr, loop: For) -> bool:
    """Whether a condition can be tested once, before a loop. One that loads must be safe to load there."""
    used = ops.variables(condition)
    can_move = MEMORY not in used or (not loop.thread and is_harmless(condition) and is_invariant(condition, loop))
    return can_move and loop.var not in used


def _without(var: Var, condition: Expr) -> Expr:
    """Drop `var` from a condition whose outcome it never changes, as in `tile * 14 + var < 784`."""
    if (index := slack(condition)) is None or var not in index.vars:
        return condition
    own = moved_by([var], index)
    rest = index - own
    step = gcd(*(coefficient for _, coefficient in rest.terms))
    is_idle = step and (rest.const + own.lo) // step == (rest.const + own.hi) // step
    return ops.op("ge", rest + own.lo, 0) if is_idle else condition
