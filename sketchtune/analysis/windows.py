"""The terms of a reduction that can change its result, unlike those that fall on padding or on inserted zeros."""

from math import gcd
from typing import NamedTuple

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, Context
from sketchtune.analysis.dataflow import Dataflow
from sketchtune.analysis.region import greatest, least
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Digit, Index, Var, linear
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Definition, If, Store

MAX_STAGES = 3  # how far back a condition is looked for: zeros that are inserted, then padded, then converted


class Window(NamedTuple):
    """The values `start + phase % step + n * step` of an axis, for `n` below `length`."""

    start: int
    length: int
    step: int = 1
    phase: Index = ZERO  # in terms of the spatial axes


def live_window(definition: Definition, var: Var, flow: Dataflow) -> Window | None:
    """Find the part of a reduction axis outside which no term changes the result. None if that is all of it.

    A term with a factor of 0 is taken to be 0, even if the other factor may be infinite.
    """
    conditions = _live_conditions(definition, flow)
    spatial = {axis.var for axis in definition.axes if not axis.reduce}
    for condition in conditions:
        match condition:
            case Op("eq", (Index(atom=Digit(source, 1, int(step))), Index(terms=(), const=residue))):
                weight = source.coefficient(var)
                rest = source - var.index * weight - residue
                if gcd(weight, step) == 1 and rest.vars <= spatial and var.extent > 1:
                    phase = rest * -pow(weight, -1, step)
                    phase = linear(phase.const % step, [(atom, c % step) for atom, c in phase.terms])
                    return Window(0, -(-var.extent // step), step, phase)
    facts = Context().assuming(*conditions).facts
    first = min(least(var.index, facts), var.hi)
    count = max(greatest(var.index, facts) - first + 1, 1)
    return Window(first, count) if count < var.extent else None


def _live_conditions(definition: Definition, flow: Dataflow) -> list[Expr]:
    """Conditions on a reduction's axes that all hold wherever a term changes its result."""
    body, conditions = definition.body, list[Expr]()
    if not stage.commutes(definition):
        return []
    while len(body) == 1 and isinstance(branch := body[0], If):
        body, conditions = branch.body, [*conditions, *ops.conjuncts(branch.condition)]
    match body, definition.init:
        case (Store() as store,), (Store(value=start),) if found := stage.reducer(store):
            operator, term = found
            neutral = [stage.identity(operator, term.dtype), *([start] if operator in ("min", "max") else [])]
            fills = {fill.value for fill in neutral if isinstance(fill, Const)}
            conditions += _where_other_than(fills, term, flow, MAX_STAGES)
    return [condition for condition in conditions if MEMORY not in ops.variables(condition)]


def _where_other_than(fills: set[float], expr: Expr, flow: Dataflow, stages: int) -> list[Expr]:
    """Conditions that all hold wherever an expression has none of the values in `fills`."""
    match expr:
        case Op("if_then_else" | "select", (condition, value, Const(fill))) if fill in fills:
            return [*ops.conjuncts(condition), *_where_other_than(fills, value, flow, stages)]
        case Op("mul" | "cast", args) if 0 in fills:
            return [condition for arg in args for condition in _where_other_than({0}, arg, flow, stages)]
        case Load(buffer, indices) if stages and (store := _defining_store(buffer, flow)):
            values = {var: index for own, index in zip(store.indices, indices) for var in own.vars}
            return list(map(Rewrite(values).expr, _where_other_than(fills, store.value, flow, stages - 1)))
    return []


def _defining_store(buffer: Buffer, flow: Dataflow) -> Store | None:
    """The store `B[i, j] = value` that gives every element of an intermediate its only value, before any is read."""
    match [access for access in flow.accesses(buffer) if access.write]:
        case [Access(block=Block(definition=definition) as block, loops=loops)] if buffer in flow.scope.allocs:
            axes, store = [axis.var for axis in definition.axes], stage.sole_store(definition)
            is_plain = store and store.buffer is buffer and [index.atom for index in store.indices] == axes
            is_whole = buffer.shape == tuple(var.extent for var in axes) and stage.domain(block, loops) == ()
            if is_plain and is_whole and stage.is_complete(definition) and all(map(flow.is_final, flow.reads(buffer))):
                return store
    return None
