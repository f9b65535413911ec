"""The tree edits and queries that the lowering passes share.

Once blocks are opened, the only blocks left are scopes: they have no axes and no guard, and allocate buffers.
A pass that copies a statement keeps its loops' variables, so from then on a variable may have several loops.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import wraps
from typing import TypeAlias

from sketchtune.analysis.access import Facts, condition_of, facts_of
from sketchtune.analysis.region import least
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Stmt, Store, loops_in, walk
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

Pass: TypeAlias = Callable[[PrimFunc, Target], PrimFunc]

STRAIGHT_LINE = ("unroll", "vectorized")  # the kinds of loop that are emitted as straight-line code


def with_body(func: PrimFunc, body: Body) -> PrimFunc:
    return PrimFunc(func.name, func.buffers, Definition("root", (), body), func.attrs)


def map_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Body:
    """Apply `change` to each body directly inside `stmt`. A statement whose bodies end up empty is dropped."""
    match stmt:
        case For():
            body = change(stmt.body)
            return (For(stmt.var, body, stmt.kind, stmt.thread, stmt.attrs),) if body else ()
        case If():
            return branch([stmt.condition], change(stmt.body), change(stmt.orelse))
        case Block(old):
            parts = change(old.init), change(old.body)
            if parts != (old.init, old.body):
                new = replace(old, init=parts[0], body=parts[1])
                return (Block(new, stmt.bindings, stmt.guard),) if any(parts) else ()
    return (stmt,)


def map_loops(body: Body, change: Callable[[For], Body]) -> Body:
    """Replace each loop by what `change` makes of it, inner loops first."""
    rebuilt = [new for stmt in body for new in map_bodies(stmt, lambda inner: map_loops(inner, change))]
    return tuple(new for stmt in rebuilt for new in (change(stmt) if isinstance(stmt, For) else (stmt,)))


def map_outermost(body: Body, change: Callable[[Stmt], Body | None]) -> Body:
    """Replace each statement by what `change` makes of it. Where that is None, go on inside the statement."""
    result: list[Stmt] = []
    for stmt in body:
        new = change(stmt)
        result += map_bodies(stmt, lambda inner: map_outermost(inner, change)) if new is None else new
    return tuple(result)


def map_definitions(body: Body, change: Callable[[Definition], Definition]) -> Body:
    """Replace the definition of each outermost block in `body`."""
    return map_outermost(
        body, lambda stmt: (replace(stmt, definition=change(stmt.definition)),) if isinstance(stmt, Block) else None
    )


def loop_pass(change: Callable[[For, Target], Body]) -> Pass:
    """Turn a rewrite of one loop into a pass that applies it to every loop, inner loops first."""

    @wraps(change)
    def run(func: PrimFunc, target: Target) -> PrimFunc:
        return with_body(func, map_loops(func.root.body, lambda loop: change(loop, target)))

    return run


def replacing(new: Mapping[Expr, Expr]) -> Rewrite:
    """Make a rewrite that replaces these expressions, which load or are checks, and casts each to the type it had."""

    class Replace(Rewrite):
        def expr(self, expr: Expr) -> Expr:
            return ops.cast(new[expr], expr.dtype) if expr in new else super().expr(expr)

        def definition(self, old: Definition) -> Definition:
            return replace(old, body=self.body(old.body))

    return Replace()


def strip_mine(var: Var, inner: Var, body: Body) -> tuple[Var, Body]:
    """Split `var` into a new outer variable and `inner`. Return the former, and `body` with a guard for the tail."""
    outer = Var(var.name, -(-var.extent // inner.extent))
    position = outer.index * inner.extent + inner.index
    return outer, branch([ops.op("lt", position, var.extent)], Rewrite({var: position}).body(body))


def stores_in(body: Body) -> list[Store]:
    return [stmt for stmt in walk(body) if isinstance(stmt, Store)]


def allocated_in(body: Body) -> list[Buffer]:
    return [buffer for stmt in walk(body) if isinstance(stmt, Block) for buffer in stmt.definition.allocs]


def under_vector_loops(body: Body) -> set[Var]:
    """Return the variables of the loops that are nested in a vector loop."""
    return {inner.var for loop in loops_in(body) if loop.kind == "vectorized" for inner in loops_in(loop.body)}


def moved_by(variables: Collection[Var], index: Index) -> Index:
    """Return the sum of the terms of `index` that depend on any of these variables."""
    return Index(0, tuple(term for term in index.terms if not term[0].vars.isdisjoint(variables)))


def for_some(variables: Collection[Var], fact: Index) -> Index:
    """Return a fact without these variables, which holds wherever `fact` does for some value of theirs."""
    moving = moved_by(variables, fact)
    return fact - moving + moving.hi


def ever_reached(facts: Facts, steps: Collection[Var], element: Load | None) -> list[Expr]:
    """Return the guard for adding a partial result to its total: the facts of an update hold in one of its steps.

    Data may rule out more than the facts show, so the guard also keeps the total's `element` inside its buffer.
    """
    needed = [for_some(steps, fact) for fact in facts]
    for index, extent in zip(element.indices, element.buffer.shape) if element else ():
        needed += [index, extent - 1 - index]
    kept: list[Index] = []
    for fact in needed:
        if least(fact, tuple(kept)) < 0:
            kept.append(fact)
    return list(map(condition_of, kept))


def slack(expr: Expr) -> Index | None:
    """For an inequality on loop variables, return the index that is at least 0 exactly where it holds; else None."""
    match expr:
        case Op("lt" | "le" | "gt" | "ge", (Index() as a, Index() as b)) if MEMORY not in a.vars | b.vars:
            return facts_of(expr)[0][0]
    return None


class Restate(Rewrite):
    """Replaces the `slack` of each inequality by what `change` makes of it, and folds the branches that it decides."""

    def __init__(self, change: Callable[[Index], Index]) -> None:
        super().__init__()
        self.change = change

    def expr(self, expr: Expr) -> Expr:
        if (old := slack(expr)) is None:
            return super().expr(expr)
        new = self.change(old)
        return expr if new is old else ops.op("ge", new, 0)

    def body(self, body: Body) -> Body:
        return map_outermost(body, self._restated)

    def _restated(self, stmt: Stmt) -> Body | None:
        if isinstance(stmt, If):
            return branch([self.expr(stmt.condition)], self.body(stmt.body), self.body(stmt.orelse))
        return (self.stmt(stmt),) if isinstance(stmt, Store) else None
