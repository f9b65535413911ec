"""Privatising scalars for the reference, so that a loop with an accumulator can run as whole arrays, or be sampled.

The schedule has its own analysis for this. The reference shares none of it, or a fault there would pass the check.
"""

from collections.abc import Collection
from math import prod

from sketchtune.builder.tree import allocated_in
from sketchtune.ir.edits import branch, guarded, scope
from sketchtune.ir.evaluator.plans import is_independent
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.flatten import elements
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, Evaluate, For, If, Stmt, Store, with_bodies
from sketchtune.ir.trips import has_loaded_trips


def with_private_scalars(body: Body, params: Collection[Buffer]) -> Body:
    """Give each iteration of a flattened program's loops its own scalars, where that makes them independent."""
    scalars = {element.buffer for element in elements(body) if prod(element.buffer.shape) == 1}
    return _privatised(body, scalars - {*params, *allocated_in(body)}, set())


def _privatised(body: Body, scalars: set[Buffer], live: set[Buffer]) -> Body:
    """Privatise `scalars` in the loops of `body`. The `live` buffers may be read after it."""
    done = []
    for stmt in reversed(body):
        done.append(_privatised_in(stmt, scalars, live))
        live = _live_before((stmt,), live)
    return tuple(reversed(done))


def _privatised_in(stmt: Stmt, scalars: set[Buffer], live: set[Buffer]) -> Stmt:
    # A nest with loaded trips runs natively, where nothing is gained.
    if not _written((stmt,), scalars) or has_loaded_trips((stmt,)):
        return stmt
    if isinstance(stmt, For):
        live = _live_before((stmt,), live)  # by the next iteration too
    stmt = with_bodies(stmt, lambda body: _privatised(body, scalars, live))
    if not isinstance(stmt, For):
        return stmt
    copies = {b: Buffer(b.name, b.shape, b.dtype) for b in _written(stmt.body, scalars - live)}
    # The guard stays outermost, since it gives the loop's trips.
    conditions, inside = guarded(Rewrite(buffers=copies).body(stmt.body))
    private = For(stmt.var, branch(conditions, scope(copies.values(), inside)))
    return private if copies and is_independent(private) else stmt


def _written(body: Body, among: set[Buffer]) -> list[Buffer]:
    return [element.buffer for element in elements(body) if isinstance(element, Store) and element.buffer in among]


def _live_before(body: Body, live: set[Buffer]) -> set[Buffer]:
    """Return the buffers whose values before `body` may be read, in it or after it. This is right for scalars only."""
    for stmt in reversed(body):
        match stmt:
            case Store():
                live = (live - {stmt.buffer}) | _read(stmt)
            case If():
                live = _live_before(stmt.body, live) | _live_before(stmt.orelse, live) | _read(Evaluate(stmt.condition))
            case For():
                live = live | _live_before(stmt.body, set())
            case Block():
                live = _live_before(stmt.definition.body, live)
    return live


def _read(stmt: Stmt) -> set[Buffer]:
    return {element.buffer for element in elements((stmt,)) if isinstance(element, Load)}
