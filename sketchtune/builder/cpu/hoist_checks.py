"""Check an index that steps through a buffer once for the whole loop, and not for each element.

    for p in range(n):                          if 0 <= P[i] and P[i] + n <= 4096:
        ... V[check(P[i] + p, 4096)]     ->         for p in range(n): ... V[P[i] + p]
                                                else: the loop as it was

The loop may never make the access that would fail, so it is the second copy that finds the error, if there is one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sketchtune.analysis.access import Context, Facts, facts_of, guarded_loads
from sketchtune.analysis.region import may_leave
from sketchtune.analysis.uses import uses
from sketchtune.builder.check_indices import CHECKS
from sketchtune.builder.cpu.pin_counts import pin_between
from sketchtune.builder.tree import map_bodies, moved_by, replacing, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Expr, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.stmt import Body, For, If, Stmt, loops_in
from sketchtune.ir.trips import is_invariant, pinned, pinned_value
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


class _Walk(NamedTuple):
    """A checked index `start + offset`. The start is loaded once, and the offset stays from `least` to `most`."""

    check: Op
    extent: int
    start: Index
    offset: Index
    least: Index
    most: Index


def hoist_checks(func: PrimFunc, target: Target) -> PrimFunc:
    return with_body(func, _hoisted(func.root.body, (), frozenset())) if func.attrs[CHECKS] else func


def _hoisted(body: Body, facts: Facts, evaluated: frozenset[Expr]) -> Body:
    """Hoist the checks in `body`. Around it the facts hold, and the `evaluated` loads have been made."""

    def visit(stmt: Stmt) -> Body:
        if isinstance(stmt, If):
            then = _hoisted(stmt.body, facts + facts_of(stmt.condition)[0], evaluated)
            return branch([stmt.condition], then, _hoisted(stmt.orelse, facts, evaluated))
        made = evaluated
        if isinstance(stmt, For):
            if value := pinned_value(stmt):
                made |= {load for load, conditions in guarded_loads(value) if not conditions}
            elif walks := [walk for walk in _walks(stmt) if _is_safe(walk.start, facts, evaluated)]:
                return _versioned(stmt, walks, facts, evaluated)
            elif stmt.kind == "vectorized":
                return (stmt,)
        return map_bodies(stmt, lambda inner: _hoisted(inner, facts, made))

    return tuple(new for stmt in body for new in visit(stmt))


def _versioned(loop: For, walks: list[_Walk], facts: Facts, evaluated: frozenset[Expr]) -> Body:
    pins, starts = list[tuple[Var, Index]](), {ZERO: ZERO}
    for start in dict.fromkeys(walk.start for walk in walks if walk.start != ZERO):
        # Beyond these values every index is outside its buffer.
        lo = min(-walk.offset.hi - 1 for walk in walks if walk.start == start)
        hi = max(walk.extent - walk.offset.lo for walk in walks if walk.start == start)
        pins.append(pin_between("start", start, lo, hi))
        starts[start] = pins[-1][0].index + lo
    rooms = [room for w in walks for room in (starts[w.start] + w.least, w.extent - 1 - starts[w.start] - w.most)]
    unchecked = replacing({walk.check: starts[walk.start] + walk.offset for walk in walks}).body((loop,))
    tests = [ops.op("ge", room, 0) for room in dict.fromkeys(rooms)]
    body = branch(tests, _hoisted(unchecked, facts, evaluated), (loop,))
    for var, value in pins:
        body = (pinned(var, value, body),)
    return body


def _walks(loop: For) -> Iterator[_Walk]:
    """Find the checks in a loop whose index moves with its variable, and has a range that is known before the loop."""
    inside = loops_in((loop,))
    moving, counts = {each.var for each in inside}, {each.var for each in inside if pinned_value(each)}
    found: dict[Op, Facts] = {}  # the facts that hold wherever a check is made
    later: set[Op] = set()  # the checks under a count that is not loaded yet
    for use in uses((loop,)):
        for at, expr in enumerate((*use.conditions, *use.indices)):
            for check in _checks_in(expr):
                facts = Context().assuming(*use.conditions[:at]).facts
                found[check] = tuple(fact for fact in found.get(check, facts) if fact in facts)
                later.update([check] if counts.intersection(use.loops) else [])
    for check, facts in found.items():
        index, extent = ops.index(check.args[0]), ops.index(check.args[1]).const
        start = moved_by([MEMORY], index)
        offset = index - start
        if (
            check not in later
            and not ops.variables(check.args[1])
            and loop.var in offset.vars
            and start.vars.isdisjoint(moving)
        ):
            least, most = -_most(-offset, facts, moving), _most(offset, facts, moving)
            if (most - least).lo < extent and is_invariant(start, loop):
                yield _Walk(check, extent, start, offset, least, most)


def _checks_in(expr: Expr) -> Iterator[Op]:
    return (part for part in ops.subexpressions(expr) if isinstance(part, Op) and part.name == ops.CHECK)


def _most(offset: Index, facts: Facts, moving: set[Var]) -> Index:
    """Bound an offset from above in terms of the loops outside the `moving` ones, by a trip count if there is one."""
    for fact in facts:
        own = moved_by(moving, fact).terms
        times = [offset.coefficient(atom) // -step for atom, step in own]
        if own and times[0] > 0 and all(offset.coefficient(atom) == -step * times[0] for atom, step in own):
            offset += fact * times[0]
    rest = moved_by(moving, offset)
    return offset - rest + rest.hi


def _is_safe(expr: Expr, facts: Facts, evaluated: frozenset[Expr]) -> bool:
    """Whether an expression can be evaluated where the facts hold, without leaving a buffer or failing a new check."""
    if isinstance(expr, Load):
        if expr in evaluated:
            return True
        if may_leave(expr.indices[0], expr.buffer.shape[0], facts):
            return False
    is_check = isinstance(expr, Op) and expr.name == ops.CHECK
    return not is_check and all(_is_safe(child, facts, evaluated) for child in ops.children(expr))
