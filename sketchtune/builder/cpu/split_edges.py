"""Give each tile that still has tests a second copy without them, for the interior, where all have their usual outcome.

    for j in vectorized(16):                              if o * 16 >= 3:
        P[...] = A[...] if o * 16 + j >= 3 else 0    ->       for j in vectorized(16): P[...] = A[...]
                                                          else: the tile as it was

The tiles at the edges keep their tests, as masks and branches. Where a loop takes a tile across the edge of its guard,
as over the diagonal of a triangle, the interior and the edge get a loop each, and nothing runs beyond.
"""

from dataclasses import replace

from sketchtune.builder.cpu.tiles import FAILS, HOLDS, Test, assume, is_tile, tests_in
from sketchtune.builder.tree import branch, guarded, loops_in, map_bodies, slack, with_body
from sketchtune.ir import ops
from sketchtune.ir.expr import Expr
from sketchtune.ir.func import PrimFunc
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Body, For, Stmt
from sketchtune.target import Target


def split_edges(func: PrimFunc, target: Target) -> PrimFunc:
    return with_body(func, _body(func.root.body))


def _body(body: Body) -> Body:
    return tuple(new for stmt in body for new in _statement(stmt))


def _statement(stmt: Stmt) -> Body:
    if not isinstance(stmt, For):
        return map_bodies(stmt, _body)
    if not (is_tile(stmt) or (stmt.kind == "serial" and not loops_in(stmt.body))):
        return _across_edge(stmt) or map_bodies(stmt, _body)
    conditions: list[Expr] = []
    outcomes = {}
    for test in tests_in(stmt):
        outer, inner, is_guard = test
        usually_holds = is_guard or outer.hi + outer.lo + 2 * inner.hi >= 0
        throughout = ops.op("ge", outer + inner.lo, 0) if usually_holds else ops.op("lt", outer + inner.hi, 0)
        # The guard of a loop that stays a loop is its trip count, and costs nothing.
        if throughout != ops.FALSE and not (is_guard and stmt.kind == "serial"):
            conditions.append(throughout)
            outcomes[test] = HOLDS if usually_holds else FAILS
    return branch(dict.fromkeys(conditions), assume((stmt,), outcomes), (stmt,)) if outcomes else (stmt,)


def _across_edge(loop: For) -> Body:
    """What stands for a loop that is no more than a tile with guards that it moves; nothing for any other."""
    conditions, body = guarded(loop.body)
    match body:
        case (For() as tile,) if loop.kind == "serial" and is_tile(tile):
            moved = [test for test in _whole_guards(tile) if _moves_evenly(test, loop.var)]
        case _:
            return ()
    anywhere = [*conditions, *(ops.op("ge", test.outer + test.inner.hi, 0) for test in moved)]
    if len(moved) == 1:
        (test,), least = moved, moved[0].outer + moved[0].inner.lo
        inside = branch([*conditions, ops.op("ge", least, 0)], _body(assume(body, {test: HOLDS})))
        edge = branch([*anywhere, ops.op("lt", least, 0)], body)
        parts = [inside, edge] if test.outer.coefficient(loop.var) < 0 else [edge, inside]
    else:
        parts = [branch(anywhere, _body(body))] if moved else []
    return tuple(replace(loop, body=part) for part in parts if part)


def _moves_evenly(test: Test, var: Var) -> bool:
    return [atom for atom, _ in test.outer.terms if var in atom.vars] == [var]


def _whole_guards(tile: For) -> list[Test]:
    """The guards without which no part of a tile does anything."""
    conditions, stmt = list[Expr](), tile
    while True:
        own, body = guarded(stmt.body)
        conditions += own
        if len(body) > 1 or not isinstance(body[0], For):
            slacks = set(map(slack, conditions))
            return [
                test for test in dict.fromkeys(tests_in(tile)) if test.is_guard and test.outer + test.inner in slacks
            ]
        stmt = body[0]
