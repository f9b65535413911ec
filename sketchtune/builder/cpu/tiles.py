"""Tiles, which are nests of unrolled and vector loops, and the tests on indices inside them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sketchtune.builder.tree import STRAIGHT_LINE, Restate, moved_by, slack
from sketchtune.ir import ops
from sketchtune.ir.expr import Expr, Op
from sketchtune.ir.index import Index
from sketchtune.ir.stmt import Body, For, If, Store, loops_in, substatements, walk

HOLDS, FAILS = Index(0), Index(-1)


class Test(NamedTuple):
    """The inequality `outer + inner >= 0`, where `inner` moves within a tile and `outer` from tile to tile."""

    outer: Index
    inner: Index
    is_guard: bool  # nothing happens where it fails


def is_tile(loop: For) -> bool:
    return loop.kind == "vectorized" or all(inner.kind in STRAIGHT_LINE for inner in loops_in((loop,)))


def tiles_in(body: Body) -> Iterator[For]:
    for stmt in body:
        yield from (stmt,) if isinstance(stmt, For) and is_tile(stmt) else tiles_in(substatements(stmt))


def tests_in(tile: For) -> Iterator[Test]:
    moving = {loop.var for loop in loops_in((tile,))}
    for stmt in walk(tile.body):
        if isinstance(stmt, If | Store):
            guards = ops.conjuncts(stmt.condition) if isinstance(stmt, If) and not stmt.orelse else ()
            for expr, index in _inequalities(stmt.condition if isinstance(stmt, If) else stmt.value):
                inner = moved_by(moving, index)
                outer = Index(index.const, tuple(term for term in index.terms if term[0].vars.isdisjoint(moving)))
                yield Test(outer, inner, expr in guards)


def assume(body: Body, outcomes: Mapping[Test, Index]) -> Body:
    """Replace each of these tests in `body` by `outcome >= 0`, which is constant for `HOLDS` and `FAILS`."""
    replacements = {test.outer + test.inner: outcome for test, outcome in outcomes.items()}
    return Restate(lambda index: replacements.get(index, index)).body(body)


def _inequalities(expr: Expr) -> Iterator[tuple[Expr, Index]]:
    if (index := slack(expr)) is not None:
        yield expr, index
    elif isinstance(expr, Op):
        for arg in expr.args:
            yield from _inequalities(arg)
