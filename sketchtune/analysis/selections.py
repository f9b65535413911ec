"""Recognising selections: reductions, such as an argmax, that keep what belongs to their greatest or least term.

The spelling does not matter. The update is evaluated symbolically for a term that is worse than the best so far, for
one that is better, and for a tie. Nothing is assumed about NaNs.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses, writes
from sketchtune.analysis.image import injective_in
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import ZERO, Index, Var, ravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, If, Store, walk

Values: TypeAlias = dict[Load, Expr]  # what each element holds, in terms of what the elements held at the start
Signs: TypeAlias = Mapping[tuple[Expr, Expr], int]  # of the difference between two expressions that are no NaNs


class Selection(NamedTuple):
    """All its expressions are in terms of the loops around the block."""

    rows: tuple[Var, ...]  # the loops that pick an element of the outputs
    terms: tuple[Var, ...]  # the others
    operator: str  # "max" or "min"
    key: Expr  # by which a term is compared
    where: Expr  # which terms count
    start: Expr  # what the first term is compared with
    takes_last: Mapping[Buffer, bool]  # for each output, whether a tie goes to the later term


def selection(block: Block, loops: Sequence[Var]) -> Selection | None:
    """Describe a block that is alone under these loops, or return None if it is no selection."""
    definition, bind = block.definition, Rewrite(block.axis_values)
    if definition.views or not all(isinstance(stmt, Store | If) for stmt in walk(definition.init + definition.body)):
        return None
    outputs, found = writes(definition), accesses((block,))
    elements = {Load(access.buffer, access.indices): None for access in found if access.buffer in outputs}
    if not outputs or len(elements) > len(outputs) or any(buffer.shape for buffer in definition.allocs):
        return None
    rows = [var for var in loops if any(var in index.vars for element in elements for index in element.indices)]
    terms = tuple(var for var in loops if var not in rows)
    if any(ops.loaded(*e.indices) or injective_in(e.indices, (), rows) != set(rows) for e in elements):
        return None
    if ops.loaded(*block.bindings) or (definition.init and not _starts_once(block, loops, terms)):
        return None

    state = {*outputs, *definition.allocs}
    before = _run(Rewrite(dict.fromkeys(terms, ZERO)).body(bind.body(definition.init)), {})
    after = _run((If(ops.all_of(block.guard), bind.body(definition.body)),), {})
    update = {element: after[element] for element in elements if element in after}
    position = ravel([var.index for var in terms], [var.extent for var in terms])
    for (best, key), name in product(_compared(update, state), ("max", "min")):
        if outcome := _selects(update, state, best, key, 1 if name == "max" else -1, position):
            where, takes_last = outcome
            return Selection(tuple(rows), terms, name, key, where, _given(before, best), takes_last)
    return None


def _starts_once(block: Block, loops: Sequence[Var], terms: Sequence[Var]) -> bool:
    """Whether the init runs just before the first term of each row."""
    reduced = stage.bound_loops(block)[1]
    is_declared = all((var in reduced) == (var in terms) for var in loops if var.extent > 1)
    return is_declared and not block.guard and stage.reduces_once(block, loops)


def _run(body: Body, values: Values) -> Values:
    """Execute stores and conditions symbolically."""
    for stmt in body:
        if isinstance(stmt, Store):
            values = values | {Load(stmt.buffer, stmt.indices): _given(values, stmt.value)}
        elif isinstance(stmt, If):
            condition, then, otherwise = (
                _given(values, stmt.condition),
                *(_run(b, values) for b in (stmt.body, stmt.orelse)),
            )
            values = {e: ops.op("select", condition, then.get(e, e), otherwise.get(e, e)) for e in then | otherwise}
    return values


def _given(values: Values, expr: Expr) -> Expr:
    return Rewrite(on_load=lambda load: values.get(load, load)).expr(expr)


def _compared(update: Values, state: set[Buffer]) -> Iterator[tuple[Expr, Expr]]:
    """Yield each pair of a running result and a term that the update compares."""
    for part in dict.fromkeys(part for value in update.values() for part in ops.subexpressions(value)):
        if isinstance(part, Op) and part.name in (*ops.COMPARISONS, "max", "min"):
            for best, key in (part.args, part.args[::-1]):
                if state.intersection(ops.loaded(best)) and state.isdisjoint(ops.loaded(key)):
                    yield best, key


def _selects(
    update: Values, state: set[Buffer], best: Expr, key: Expr, better: int, position: Index
) -> tuple[Expr, dict[Buffer, bool]] | None:
    """If an update keeps the term whose `key - best` has the sign `better`, return its `where` and its `takes_last`."""

    def outcome(sign: int, others: Signs) -> Values:
        assume = _Assume({(key, best): sign, (key, key): 0, (best, best): 0, **others})
        return {element: assume.expr(value) for element, value in update.items()}

    if any(value != element for element, value in outcome(-better, {}).items()):
        return None
    taken = outcome(better, {})
    conditions, values = zip(*(_conditional(value, element) for element, value in taken.items()))
    if len(set(conditions)) > 1 or not state.isdisjoint(ops.loaded(conditions[0], *values)):
        return None
    winner = dict(zip(update, values))
    # An output that holds a position is less than the next term's, which a tie-break may test.
    tied = outcome(0, {(value, element): 1 for element, value in winner.items() if _counts_up(value, position)})
    if any(value not in (element, taken[element]) for element, value in tied.items()):
        return None
    takes_last = {element.buffer: value != element for element, value in tied.items()}
    after_tie = {element: value for element, value in winner.items() if takes_last[element.buffer]}
    return (
        (conditions[0], takes_last) if _given(winner, best) == key and _given(after_tie, best) in (best, key) else None
    )


def _conditional(value: Expr, element: Load) -> tuple[Expr, Expr]:
    """Split `new if condition else element` into the condition and the new value."""
    match value:
        case Op(name, (test, then, otherwise)) if name in ops.CHOICES and element in (then, otherwise):
            inner, new = _conditional(then if otherwise == element else otherwise, element)
            return ops.op("and", test if otherwise == element else ops.op("not", test), inner), new
    return ops.TRUE, value


def _counts_up(value: Expr, position: Index) -> bool:
    """Whether a value is a term's position, plus something that is the same for the whole row."""
    exact = ops.exact_index(value)
    return exact is not None and all(var.extent == 1 for var in (exact - position).vars & position.vars)


class _Assume(Rewrite):
    """Folds the comparisons, maxima and minima that some signs decide."""

    def __init__(self, signs: Signs) -> None:
        super().__init__()
        self.signs = {**signs, **{(b, a): -sign for (a, b), sign in signs.items()}}

    def expr(self, expr: Expr) -> Expr:
        match folded := super().expr(expr):
            case Op(name, (a, b)) if name in ops.COMPARISONS and (a, b) in self.signs:
                return ops.const(getattr(operator, name)(self.signs[a, b], 0), "bool")
            case Op("max" | "min" as name, (a, b)) if (a, b) in self.signs:
                return a if (self.signs[a, b] >= 0 if name == "max" else self.signs[a, b] <= 0) else b
            case Op(name, (_, then, otherwise)) if name in ops.CHOICES and then == otherwise:
                return then
        return folded
