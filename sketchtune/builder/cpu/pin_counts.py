"""Load each trip count once, into a variable, so that the passes after this one see only tests on loop variables.

    for o in range(256):                                for n in range(4097):
        for j in vectorized(16):               ->           if n == min(max(N[i], 0), 4096):
            if o * 16 + j < N[i]: ...                           for o in range(256):
                                                                    for j in vectorized(16):
                                                                        if o * 16 + j < n: ...

The new loop is pinned: it takes one trip, and the emitter writes no loop for it. Tails, diagonals and tiles in
registers then need to know nothing about data.
"""

from sketchtune.builder.hoist_guards import with_own_counts
from sketchtune.builder.tree import STRAIGHT_LINE, map_bodies, map_outermost, moved_by, replacing, with_body
from sketchtune.ir import dtypes, ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Expr
from sketchtune.ir.index import MEMORY, Index, Symbolic, Var
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Body, For, If, Stmt, loops_in
from sketchtune.ir.trips import LONGEST_BOUND, entry_conditions, is_harmless, is_invariant, margin, pinned
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def pin_counts(func: PrimFunc, target: Target) -> PrimFunc:
    body = _pin_lengths(func.root.body)
    return func if body is func.root.body else with_body(func, with_own_counts(body))


def pin_between(name: str, value: Index, lo: int, hi: int) -> tuple[Var, Index]:
    """Make a variable for a value that is clamped to a range. Return it, and its value: the excess over `lo`."""
    if not dtypes.fits(value.lo, value.hi, "int64"):  # It wraps when it is computed, and only then has a range.
        value = ops.index(ops.cast(value, "int64"))
    return Var(name, hi - lo + 1), ops.index(ops.op("max", ops.op("min", value, hi), lo)) - lo


def _pin_lengths(body: Body) -> Body:
    """Pin each count that is safe to load as far out as it is known, be it a guard's or a mask's. Tiles stay whole."""
    loops, rooms = loops_in(body), map(margin, all_expressions(body))
    counts = dict.fromkeys(moved_by([MEMORY], room) for room in rooms if room and MEMORY in room.vars)
    for count in counts if any(loop.kind not in STRAIGHT_LINE for loop in loops) else ():
        is_known = count.vars.isdisjoint(loop.var for loop in loops) and all(is_invariant(count, s) for s in body)
        if is_known and is_harmless(count) and (new := _with_variable(count, body)):
            return new
    return map_outermost(body, _pin) if counts else body


def _pin(stmt: Stmt) -> Body:
    """Pin the first count that a statement is sure to load. Each lane of a vector loop may have a count of its own."""
    conditions = entry_conditions((stmt,))
    if isinstance(stmt, If) and stmt.orelse:
        conditions = ops.conjuncts(stmt.condition)
    for position, condition in enumerate(conditions):
        count = moved_by([MEMORY], margin(condition) or Index(0))
        if count.terms and is_invariant(count, stmt) and (body := _with_variable(count, (stmt,))):
            if position and isinstance(stmt, If) and stmt.orelse:
                return branch(conditions[:position], body, stmt.orelse)
            return branch(conditions[:position], body)
    return (stmt,) if isinstance(stmt, For) and stmt.kind == "vectorized" else map_bodies(stmt, _pin_lengths)


def _with_variable(count: Index, body: Body) -> Body | None:
    """Put a variable in the place of `count` in a body's inequalities, if any of them limits one of its loops."""
    count = count if max(step for _, step in count.terms) > 0 else -count
    tests: dict[Expr, tuple[int, Index]] = {}  # each is `sign * (count - threshold) >= 0`
    for expr in all_expressions(body):
        if (room := margin(expr)) and (data := moved_by([MEMORY], room)) in (count, -count):
            sign = 1 if data == count else -1
            if (threshold := count - room * sign).terms or abs(threshold.const) <= LONGEST_BOUND:
                tests[expr] = sign, threshold
    inside = {loop.var for loop in loops_in(body)}
    if all(threshold.vars.isdisjoint(inside) for _, threshold in tests.values()):
        return None
    # Beyond these values no test changes its outcome.
    lo = max(min(threshold.lo - (sign > 0) for sign, threshold in tests.values()), count.lo)
    hi = min(max(threshold.hi + (sign < 0) for sign, threshold in tests.values()), count.hi)
    if not 0 < hi - lo < Symbolic.BOUND:
        return None
    var, value = pin_between("count", count, lo, hi)
    new = {expr: ops.op("ge", (var.index + lo - threshold) * sign, 0) for expr, (sign, threshold) in tests.items()}
    return (pinned(var, value, _pin_lengths(replacing(new).body(body))),)
