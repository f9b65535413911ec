"""Primitives for scans: a loop in which each iteration goes on from the result of the one before."""

from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import carried
from sketchtune.analysis.privatisation import used_by
from sketchtune.analysis.uses import uses
from sketchtune.ir import dtypes, ops
from sketchtune.ir.edits import scope
from sketchtune.ir.expr import Buffer, Const, Expr, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, For, Stmt, Store, nest, walk, with_bodies
from sketchtune.schedule.primitives import plain_loops
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind
from sketchtune.schedule.primitives.formulas import Formula


def carry_in_scalars(at: Cursor) -> Block:
    """                                          last = Y[0]
    for j in range(1, n):               ->       for j in range(1, n):
        Y[j] = Y[j - 1] * a + X[j]                   last = last * a + X[j];  Y[j] = last
    """  # fmt: skip
    scalars: list[Buffer] = []

    def visit(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in (with_bodies(each, visit) for each in body):
            while isinstance(stmt, For) and (found := _carried(stmt)):
                start, stmt = found
                scalars.append(start.buffer)
                result.append(start)
            result.append(stmt)
        return tuple(result)

    own = at.definition
    if plain_loops.obstacle(at.block) or any(s.kind != "serial" for s in walk(own.body) if isinstance(s, For)):
        raise at.refusal("has views, annotations or loops that are not serial; carry its values before marking those")
    body = visit(own.body)
    if not scalars:
        raise at.refusal("holds no loop that reads the element which its last iteration wrote")
    return at.redefine(replace(own, body=body, allocs=(*own.allocs, *scalars)))


def _carried(loop: For) -> tuple[Store, For] | None:
    """Keep one buffer's last value in a scalar. Return the store that starts the scalar, and the new loop."""
    found = accesses(loop.body)
    for position, store in enumerate(loop.body):
        if not isinstance(store, Store) or sum(a.write and a.buffer is store.buffer for a in found) > 1:
            continue
        last = Load(store.buffer, Rewrite({loop.var: loop.var.index - 1}).indices(store.indices))
        if last.indices == store.indices or any(MEMORY in index.vars for index in store.indices):
            continue
        ahead, first = loop.body[: position + 1], Rewrite({loop.var: ZERO})
        loads = [use for use in uses(ahead) if not use.write and Load(use.buffer, use.indices) == last]
        if not loads or any(isinstance(stmt, Block) and stmt.definition.axes for stmt in walk(ahead)):
            continue
        if any(not (load.conditions or load.loops) for load in loads):
            start = first.expr(last)
        elif all(first.expr(ops.all_of(load.conditions)) == ops.FALSE for load in loads):
            start = ops.const(0, last.dtype)  # which the first iteration does not read
        else:
            continue
        scalar = Load(Buffer(f"last_{store.buffer.name}", (), last.dtype, "local"), ())
        *before, new = Rewrite(on_load=lambda load: scalar if load == last else load).body(ahead)  # noqa: B023
        assert isinstance(new, Store)
        body = (*before, Store(scalar.buffer, (), new.value), replace(store, value=scalar), *loop.body[position + 1 :])
        return _without_first_case(Store(scalar.buffer, (), start), replace(loop, body=body))
    return None


def _without_first_case(start: Store, loop: For) -> tuple[Store, For]:
    """Turn `s if j > 0 else 0` into `s`, which starts as 0. That shortens the chain that the iterations wait for."""
    scalar, first = Load(start.buffer, ()), Rewrite({loop.var: ZERO})
    for position, stmt in enumerate(loop.body):
        if scalar.buffer in used_by(stmt):
            if not isinstance(stmt, Store) or stmt.buffer is not scalar.buffer:
                break
            steady, value = _steady(stmt.value, loop), first.expr(stmt.value)
            for const in (part for part in ops.subexpressions(value) if part.dtype == scalar.dtype):
                filled = Rewrite(on_load=lambda load: const if load == scalar else load)  # noqa: B023
                if isinstance(const, Const) and filled.expr(first.expr(steady)) == value:
                    body = (*loop.body[:position], replace(stmt, value=steady), *loop.body[position + 1 :])
                    return replace(start, value=const), replace(loop, body=body)
            break
    return start, loop


def _steady(value: Expr, loop: For) -> Expr:
    """Simplify a value for the iterations after the first."""
    later = Var("later", max(loop.extent - 1, 1) + 1)
    return Rewrite({later: loop.var.index - 1}).expr(Rewrite({loop.var: later.index + 1}).expr(value))


def split_scan(at: Cursor, chunk: int) -> tuple[Block, list[Block]]:
    """s = 0                           for c, j: totals[c] += X[c * chunk + j]
    for j:                      ->     s = 0;  for c: starts[c] = s;  s += totals[c]
        s += X[j];  Y[j] = s           for c: s = starts[c];  for j: s += X[c * chunk + j];  Y[c * chunk + j] = s

    A fourth block runs the steps that fill no chunk, and what follows the loop.
    """  # fmt: skip
    before, loop, after = _parts(at)
    update, operator, term, start = _update(at, loop)
    count, state = loop.extent // max(chunk, 1), Load(update.buffer, ())
    if chunk < 1 or count < 2:
        raise at.refusal(f"has {loop.extent} steps, which make fewer than two chunks of {chunk}")
    locals_ = set(at.definition.allocs) - {state.buffer}
    written = plain_loops.outputs_of((*before, *loop.body[: loop.body.index(update)]))
    shared = frozenset().union(*map(used_by, before)) & locals_ & frozenset().union(*map(used_by, (loop, *after)))
    if written.intersection(ops.loaded(term)) or shared or locals_ & used_by(loop):
        raise at.refusal("has a term that it computes in steps, or temporaries that outlive an iteration")

    rows = [axis.var for axis in at.definition.axes]
    row, shape = tuple(var.index for var in rows), tuple(var.extent for var in rows)
    c, j = Var("chunk", count), Var(loop.var.name, chunk)
    position = Rewrite({loop.var: c.index * chunk + j.index})
    totals = Formula.of_new(f"{at.block.name}_totals", [*rows, c], position.expr(term), [j], operator)
    starts = Buffer(f"{at.block.name}_starts", (*shape, count + 1), state.dtype)
    steps = tuple(replace(s, value=ops.op(operator, state, term)) if s is update else s for s in loop.body)

    def starting_at(index: Index) -> Store:
        return Store(state.buffer, (), Load(starts, (*row, index)))

    def saved(index: Index) -> Store:
        return Store(starts, (*row, index), state)

    added = Store(state.buffer, (), ops.op(operator, state, totals.output))
    prefix = (*before, Store(state.buffer, (), start), saved(ZERO), For(c, (added, saved(c.index + 1))))
    tail = Var(loop.var.name, loop.extent - count * chunk)
    rest = (For(tail, Rewrite({loop.var: tail.index + count * chunk}).body(steps)),) if tail.extent else ()
    parts = [
        ("starts", prefix, rows),
        ("chunks", (starting_at(c.index), For(j, position.body(steps))), [*rows, c]),
        *([("rest", (starting_at(Index(count)), *rest, *after), rows)] if rest or after else []),
    ]
    nests = [totals.as_stage(), *(_row(at, *part) for part in parts)]
    root = reallocate(refind(at.nest.replace(*nests), at.scope), add=(totals.buffer, starts))
    return root, [stmt for each in nests for stmt in plain_loops.perfect_nest(each)[1] if isinstance(stmt, Block)]


def _row(at: Cursor, suffix: str, body: Body, axes: list[Var]) -> Stmt:
    """Make a nest of a part of the scan, with loops and temporaries of its own."""
    twins = {var: Var(var.name.removeprefix("v"), var.extent) for var in axes}
    allocs = {buffer: replace(buffer) for buffer in at.definition.allocs if any(buffer in used_by(s) for s in body)}
    body = Rewrite({var: twin.index for var, twin in twins.items()}, allocs).body(body)
    block = plain_loops.as_block(f"{at.block.name}_{suffix}", scope(allocs.values(), body), list(twins.values()))
    return nest(list(twins.values()), (block,))[0]


def _parts(at: Cursor) -> tuple[Body, For, Body]:
    """A row's statements before its one loop, that loop, and those after it."""
    body, loops = at.definition.body, [loop.var for loop in at.loops]
    is_whole = [(b.atom, b.hi) for b in at.block.bindings] == [
        (var, a.var.hi) for var, a in zip(loops, at.definition.axes)
    ]
    is_row = is_whole and len(loops) == len(at.block.bindings) and len(at.nest.path) == 2 and not at.block.guard
    if not is_row or plain_loops.obstacle(at.nest.path[-1]) or at.definition.init or any(map(carried, at.loops)):
        raise at.refusal("is no row at the top of the program; make one with hoist_independent_loops")
    match [stmt for stmt in walk(body) if isinstance(stmt, For | Block)]:
        case [For(kind="serial") as loop] if loop in body:
            return body[: body.index(loop)], loop, body[body.index(loop) + 1 :]
    raise at.refusal("does not hold just one serial loop, with no blocks or loops in it")


def _update(at: Cursor, loop: For) -> tuple[Store, str, Expr, Expr]:
    """The store `s = s op term` that alone ties the iterations; its operator and term; and the s before the first."""
    states = carried(loop)
    stores = [stmt for stmt in walk(loop.body) if isinstance(stmt, Store) and stmt.buffer in states]
    if len(stores) != 1 or (update := stores[0]) not in loop.body or update.buffer not in at.definition.allocs:
        raise at.refusal("does not carry just one scalar through its loop; try carry_in_scalars first")
    steady = replace(update, value=_steady(update.value, loop))
    operator, term = (not update.indices and stage.reducer(steady)) or ("", update.value)
    if not operator or stage.multiplies_floats((steady,)) or term.dtype in dtypes.HALVES:
        raise at.refusal("is not `s = s op term` for +, min, max or an operator on integers, in 32 bits or more")
    first = Rewrite({loop.var: ZERO})
    value, own = first.expr(update.value), first.expr(term)
    starts = [arg for arg in ops.children(value) if value in (ops.op(operator, arg, own), ops.op(operator, own, arg))]
    starts += [stage.identity(operator, term.dtype)] if value == own else []
    reads_early = any(update.buffer in used_by(stmt) for stmt in loop.body[: loop.body.index(update)])
    if (
        not starts
        or (reads_early and starts[0] != Load(update.buffer, ()))
        or set(ops.loaded(starts[0])) - {update.buffer}
    ):
        raise at.refusal("has a first step that is unlike the others")
    return update, operator, term, starts[0]
