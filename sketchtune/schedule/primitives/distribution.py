"""Loop distribution: giving each statement of plain loops a nest of its own, as far as dependences allow.

    for i:                          for i: s[i] = 0
        s = 0                 ->    for i, k: s[i] += X[i, k]
        for k: s += X[i, k]         for i: Y[i] = sqrt(s[i])
        Y[i] = sqrt(s)

A temporary that then passes between nests is expanded by a dimension. One that only names a value is substituted.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from math import prod

from sketchtune.analysis.dependence import conflicting, written_in
from sketchtune.analysis.privatisation import is_scope, used_by, written_by
from sketchtune.ir import ops
from sketchtune.ir.edits import redirect, scope
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Block, Body, For, If, Stmt, Store
from sketchtune.schedule.primitives import plain_loops
from sketchtune.schedule.primitives.inlining import MAX_NODES


def distributed(body: Body, room: float) -> tuple[Body, list[Buffer]]:
    """Distribute the loops of a privatised body. Return it, with the temporaries that its nests now share.

    No temporary is expanded to more than `room` elements.
    """
    stmts, shared = list[Stmt](), list[Buffer]()
    for stmt in body:
        new: Body = (stmt,)
        temporaries: Sequence[Buffer] = ()
        if isinstance(stmt, For):
            new, temporaries = _loop(stmt, room)
        elif isinstance(stmt, If):
            new, temporaries = _condition(stmt, room)
        stmts += new
        shared += temporaries
    return tuple(stmts), shared


def _contents(body: Body, room: float) -> tuple[Body, list[Buffer]]:
    """Distribute the body of a loop or branch, taking it out of its scope."""
    own: Sequence[Buffer] = ()
    if len(body) == 1 and isinstance(only := body[0], Block) and is_scope(only) and only.name != plain_loops.ZEROED:
        body, own = only.definition.body, only.definition.allocs
    kept = []
    for buffer in own:
        if substituted := _substituted(body, buffer, into_loops=room < 1):
            body = substituted
        else:
            kept.append(buffer)
    body, shared = distributed(body, room)
    return body, kept + shared


def _loop(loop: For, room: float) -> tuple[Body, list[Buffer]]:
    body, private = _contents(loop.body, room / loop.extent)
    found = written_in(For(loop.var, body))
    ties = [buffer for buffer in private if prod(buffer.shape) * loop.extent > room]
    ties += [buffer for buffer, uses in found.items() if buffer not in private and conflicting(uses, [loop.var])]
    groups = _groups(body, ties)
    homes = {buffer: [group for group in groups if any(buffer in used_by(s) for s in group)] for buffer in private}
    expanded = {
        buffer: replace(buffer, shape=(loop.extent, *buffer.shape), scope="global", strides=None)
        for buffer in private
        if len(homes[buffer]) > 1
    }
    nests = []
    for group in groups:
        var = Var(loop.var.name, loop.extent)
        expand = redirect(
            lambda at, var=var: Load(expanded[at.buffer], (var.index, *at.indices)) if at.buffer in expanded else at,  # type: ignore[misc]
            values={loop.var: var.index},
        )
        nests.append(For(var, scope([buffer for buffer in private if homes[buffer] == [group]], expand.body(group))))
    return tuple(nests), list(expanded.values())


def _groups(body: Body, ties: Iterable[Buffer]) -> list[Body]:
    """Cut a body between its statements, but nowhere between the first and the last use of a buffer that ties them."""
    cuts = set(range(len(body) + 1))
    for buffer in ties:
        if users := [position for position, stmt in enumerate(body) if buffer in used_by(stmt)]:
            cuts.difference_update(range(users[0] + 1, users[-1] + 1))
    return [body[start:end] for start, end in pairwise(sorted(cuts))]


def _condition(stmt: If, room: float) -> tuple[Body, list[Buffer]]:
    """Give each statement its own copy of a condition that they cannot change."""
    loaded = ops.loaded(stmt.condition)
    if not written_by(stmt).isdisjoint(loaded):
        return (stmt,), []
    stmts, shared = list[Stmt](), list[Buffer]()
    for condition, branch in (stmt.condition, stmt.body), (ops.op("not", stmt.condition), stmt.orelse):
        body, temporaries = _contents(branch, room)
        if temporaries and not all(buffer.scalar for buffer in loaded):
            return (stmt,), []  # Nothing could prove later that they are written wherever they are read.
        stmts += [_under(condition, inner) for inner in body]
        shared += temporaries
    return tuple(stmts), shared


def _under(condition: Expr, stmt: Stmt) -> Stmt:
    """Put a statement under a condition, which goes inside its loops unless it reads an array."""
    match stmt:
        case For(var, (inner,)) if all(buffer.scalar for buffer in ops.loaded(condition)):
            return For(var, (_under(condition, inner),))
        case If(inner_condition, body, ()):
            return If(ops.op("and", condition, inner_condition), body)
    return If(condition, (stmt,))


def _substituted(body: Body, buffer: Buffer, into_loops: bool) -> Body | None:
    """Replace the loads of a scalar that is stored once by its value, if that is the same where they stand."""
    first, *readers = [position for position, stmt in enumerate(body) if buffer in used_by(stmt)] or [0]
    store = body[first]
    if buffer.shape or not readers or not isinstance(store, Store) or store.buffer is not buffer:
        return None
    between = body[first + 1 : readers[-1] + 1]
    before_last_read = between[:-1] if isinstance(between[-1], Store) else between
    if buffer in plain_loops.outputs_of(between) or plain_loops.outputs_of(before_last_read) & used_by(store):
        return None
    if not into_loops and any(plain_loops.has_loops(body[position]) for position in readers):
        return None
    new = Rewrite(on_load=lambda load: store.value if load.buffer is buffer else load).body(between)
    if any(next(islice(all_expressions((stmt,)), MAX_NODES, None), None) is not None for stmt in new):
        return None
    return body[:first] + new + body[readers[-1] + 1 :]
