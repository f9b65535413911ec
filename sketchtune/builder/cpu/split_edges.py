"""Give each tile that still has tests, such as padding's, a second copy without them for the interior.

    for j in vectorized(16):                              if o * 16 >= 3:
        P[...] = A[...] if o * 16 + j >= 3 else 0    ->       for j in vectorized(16): P[...] = A[...]
                                                          else: the tile as it was

The tiles at the edges keep their tests, as masks and branches. Many tiles lie wholly beyond a diagonal, so those get
a third copy, which is empty if the test is a guard.
"""

from sketchtune.builder.cpu.split_diagonals import is_diagonal
from sketchtune.builder.cpu.tiles import FAILS, HOLDS, assume, is_tile, tests_in
from sketchtune.builder.tree import map_outermost, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Expr
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import Body, For, Stmt, loops_in
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def split_edges(func: PrimFunc, target: Target) -> PrimFunc:
    return with_body(func, map_outermost(func.root.body, _split))


def _split(stmt: Stmt) -> Body | None:
    if not isinstance(stmt, For) or not (is_tile(stmt) or (stmt.kind == "serial" and not loops_in(stmt.body))):
        return None
    conditions: list[Expr] = []
    outcomes = {}
    for test in tests_in(stmt):
        outer, inner, is_guard = test
        is_within_size = any(step > 0 and atom.vars and all(map(is_size, atom.vars)) for atom, step in outer.terms)
        usually_holds = is_guard or is_within_size or is_diagonal(test) or outer.hi + outer.lo + 2 * inner.hi >= 0
        throughout = ops.op("ge", outer + inner.lo, 0) if usually_holds else ops.op("lt", outer + inner.hi, 0)
        # The guard of a loop that stays a loop is its trip count, and costs nothing.
        if throughout != ops.FALSE and not (is_guard and stmt.kind == "serial"):
            conditions.append(throughout)
            outcomes[test] = HOLDS if usually_holds else FAILS
    edge: Body = (stmt,)
    if diagonal := next(filter(is_diagonal, outcomes), None):
        edge = branch([ops.op("ge", diagonal.outer + diagonal.inner.hi, 0)], edge, assume(edge, {diagonal: FAILS}))
    return branch(dict.fromkeys(conditions), assume((stmt,), outcomes), edge) if outcomes else (stmt,)
