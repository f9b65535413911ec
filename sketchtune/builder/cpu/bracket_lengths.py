"""Where each row of a tile has a length of its own, test the longest and the shortest of them first.

    for t in range(4096):                   for t in range(4096):
        for i in unroll(4):          ->         for i in unroll(4):
            if t < L[i]: ...                        if t < max(L[0], ..., L[3]) and (t < min(...) or t < L[i]): ...

The longest then ends the loop around the tile, and up to the shortest the tile runs without tests.
"""

from functools import partial

from sketchtune.analysis import lengths
from sketchtune.analysis.access import condition_of, facts_of
from sketchtune.builder.tree import STRAIGHT_LINE, allocated_in, map_bodies, map_outermost, stores_in, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Expr
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Body, For, If, Stmt
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def bracket_lengths(func: PrimFunc, target: Target) -> PrimFunc:
    changing = {store.buffer for store in stores_in(func.root.body)}.union(allocated_in(func.root.body))

    def bracketed(condition: Expr, tile: tuple[Var, ...]) -> Expr:
        match facts_of(condition, is_given=lambda buffer: buffer not in changing):
            case (fact,), True if not lengths.length_in(fact).vars.isdisjoint(tile):
                some, every = (lengths.over_rows(extreme, fact, tile) for extreme in ("max", "min"))
                if some and every:
                    return ops.op("and", condition_of(some), ops.op("or", condition_of(every), condition))
        return condition

    def visit(stmt: Stmt, tile: tuple[Var, ...] = ()) -> Body | None:
        if isinstance(stmt, For):
            inner = (*tile, stmt.var) if stmt.kind in STRAIGHT_LINE else ()
            return map_bodies(stmt, lambda body: map_outermost(body, partial(visit, tile=inner)))
        if isinstance(stmt, If) and tile and not stmt.orelse and ops.loaded(stmt.condition):
            conditions = [bracketed(condition, tile) for condition in ops.conjuncts(stmt.condition)]
            return branch(conditions, map_outermost(stmt.body, partial(visit, tile=tile)))
        return None

    return with_body(func, map_outermost(func.root.body, visit))
