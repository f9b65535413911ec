"""Masks: conditions on positions outside which a value is a known constant, as a causal mask makes a score -inf.

A position is compared with another, or with a length that is known at run time. A mask is followed through the stages
between it and a reduction. Their other operands are taken to be finite in every row that is not all masked.
"""

from dataclasses import replace
from math import inf
from typing import NamedTuple

from sketchtune.analysis import lengths, stage
from sketchtune.analysis.access import Facts, condition_of, facts_of
from sketchtune.analysis.dataflow import Dataflow
from sketchtune.analysis.image import inverse
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Const, Expr, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Definition, If, Store, memoised
from sketchtune.ir.trips import loads_in_bounds

# How many stages back a mask is looked for; each may double the work. Attention's is three behind its weights.
MAX_STAGES = 6


class Mask(NamedTuple):
    condition: Expr
    fill: float  # the value wherever the condition fails
    needs_a_term: bool = False  # whether a row that is all masked may be NaN instead, as its softmax or its mean is


def skipping(definition: Definition, flow: Dataflow) -> Definition | None:
    """Guard a reduction against the terms that a mask makes its identity: 0 in a sum, or -inf in a maximum."""
    guard, store = _guarded_store(definition)
    if store is None or not stage.commutes(definition) or (found := stage.reducer(store)) is None:
        return None
    (operator, term), reduced = found, [axis.var for axis in definition.axes if axis.reduce]
    mask = _both_masks(term, flow, reduced) or _mask(term, flow, MAX_STAGES)
    if mask is None or ops.const(mask.fill, term.dtype) != stage.identity(operator, term.dtype):
        return None
    facts, complete = facts_of(mask.condition, is_given=lambda buffer: not flow.writers(buffer))
    kept = tuple(f for f in facts if loads_in_bounds(f) and lengths.length_in(f).vars.isdisjoint(reduced))
    complete = complete and kept == facts
    if mask.needs_a_term and guard != ops.TRUE:
        return None
    if mask.needs_a_term and not leaves_a_term(kept, reduced):
        kept, complete = _with_a_term(kept, reduced), False
    if complete:
        store = replace(store, value=ops.op(operator, Load(store.buffer, store.indices), _live(term, mask)))
    is_static = MEMORY not in ops.variables(mask.condition)
    conditions = ops.conjuncts(mask.condition) if complete and is_static else map(condition_of, kept)
    new = ops.all_of(dict.fromkeys((*ops.conjuncts(guard), *conditions)))
    return None if new == guard else replace(definition, body=(If(new, (store,)),))


def _both_masks(term: Expr, flow: Dataflow, reduced: list[Var]) -> Mask | None:
    """Join a term's own mask, such as a range's padding, with a softmax's within it, if together they empty no row."""
    if (choice := _choice(term)) and (inner := _mask(choice[1], flow, MAX_STAGES)) and inner.fill == choice[0].fill:
        condition = ops.op("and", choice[0].condition, inner.condition)
        facts, complete = facts_of(condition)
        if complete and leaves_a_term(facts, reduced):
            return Mask(condition, inner.fill)
    return None


@memoised
def guard_facts(definition: Definition) -> Facts:
    """Return the facts that hold for every term that a reduction adds, with their lengths."""
    return facts_of(_guarded_store(definition)[0], is_given=lambda buffer: True)[0]


def guard_lengths(definition: Definition) -> list[Index]:
    """Return the lengths that limit a reduction's terms."""
    return [lengths.length_in(fact) for fact in guard_facts(definition) if MEMORY in fact.vars]


def mask_of(expr: Expr, flow: Dataflow) -> Mask | None:
    """Return a condition outside which an expression is a constant."""
    return _mask(expr, flow, MAX_STAGES)


def _guarded_store(definition: Definition) -> tuple[Expr, Store | None]:
    match definition.body:
        case (If(condition, (Store() as store,), ()),) if not definition.views:
            return condition, store
    return ops.TRUE, stage.sole_store(definition)


def _choice(expr: Expr) -> tuple[Mask, Expr] | None:
    """If an expression chooses between a value and a constant, return that mask and the value."""
    match expr:
        case Op("if_then_else" | "select", (condition, Const(fill), value)) if fill == -inf or type(value) is not Const:
            return Mask(ops.op("not", condition), fill), value
        case Op("if_then_else" | "select", (condition, value, Const(fill))):
            return Mask(condition, fill), value
    return None


def _live(expr: Expr, mask: Mask) -> Expr:
    """Simplify an expression for where a mask's condition holds."""
    if (choice := _choice(expr)) and {*ops.conjuncts(choice[0].condition)} <= {*ops.conjuncts(mask.condition)}:
        return _live(choice[1], mask)
    match expr:
        case Op("cast", (arg,)):
            return ops.cast(_live(arg, mask), expr.dtype)
        case Op("mul", factors):
            return ops.op("mul", *(_live(factor, mask) for factor in factors))
    return expr


def _mask(expr: Expr, flow: Dataflow, stages: int) -> Mask | None:
    if choice := _choice(expr):
        mask, value = choice
        if isinstance(value, Const) and mask.fill == 0 and MEMORY in ops.variables(mask.condition):
            return None  # Whoever multiplies by 0 or 1 is due the NaN that the other factor has.
        inner = _mask(value, flow, stages)
        if inner and inner.fill == mask.fill and not inner.needs_a_term:
            return Mask(ops.op("and", mask.condition, inner.condition), mask.fill)
        return mask
    match expr:
        case Load() if stages:
            return _of_stage(expr, flow, stages)
        case Op(name, args) if dtypes.is_float(expr.dtype) or not any(dtypes.is_float(arg.dtype) for arg in args):
            for position, arg in enumerate(args):
                found, other = _mask(arg, flow, stages), args[position - 1]
                if found and (result := _passed_on(name, position, found.fill, other)) is not None:
                    is_doubtful = len(args) > 1 and not _is_finite(name, other, flow)
                    return Mask(found.condition, result, found.needs_a_term or is_doubtful)
    return None


def _passed_on(operator: str, position: int, fill: float, other: Expr) -> float | None:
    """The result of an operator whose argument at `position` is `fill`, if the other argument cannot change it."""
    match operator, position:
        case "exp", _ if fill == -inf:
            return 0
        case ("add", _) | ("sub", 0) if fill == -inf:
            return fill
        case ("mul", _) | ("div", 0) if fill == 0 or (fill == -inf and isinstance(other, Const) and other.value > 0):
            return fill
        case "cast", _ if fill in (0, -inf):
            return fill
    return None


def _is_finite(operator: str, operand: Expr, flow: Dataflow) -> bool:
    """Whether an operand cannot make a NaN just because a row is all masked."""
    match operand:
        case Const():
            return True
        case Op("max", (_, Const(floor))) if operator == "sub":
            return floor > -inf
        case Op("cast" | "mul", args):
            return all(_is_finite(operator, arg, flow) for arg in args)
        case Load(buffer) if operator != "div":
            return not flow.writers(buffer)
    return not dtypes.is_float(operand.dtype) and operator != "div"


def _of_stage(load: Load, flow: Dataflow, stages: int) -> Mask | None:
    writers = flow.writers(load.buffer)
    if load.buffer not in flow.scope.allocs or len(writers) != 1 or writers[0] is None:
        return None
    definition = writers[0].definition
    store = stage.sole_store(definition)
    if store is None or stage.is_reduction(definition) or not stage.is_complete(definition):
        return None
    mask = _mask(store.value, flow, stages - 1)
    values = inverse(store.indices, [axis.var for axis in definition.axes], load.indices)
    if mask is None or values is None or any(MEMORY in index.vars for index in load.indices):
        return None
    return mask._replace(condition=Rewrite(values).expr(mask.condition))


def leaves_a_term(facts: Facts, reduced: list[Var]) -> bool:
    """Whether every output has a term for which the facts hold: its first, its last, or one on the edge of the mask."""
    last = reduced[-1]
    edges = [last.index - fact * step for fact in facts if abs(step := fact.coefficient(last)) == 1]
    places = [place for place in (ZERO, Index(last.hi), *edges) if 0 <= place.lo <= place.hi <= last.hi]
    witnesses = (Rewrite(dict.fromkeys(reduced, ZERO) | {last: place}) for place in places)
    return any(all(fact.lo >= 0 for fact in witness.indices(facts)) for witness in witnesses)


def _with_a_term(facts: Facts, reduced: list[Var]) -> Facts:
    """Widen the facts until they leave every output a term: `t < n` becomes `t < max(n, 1)`.

    The masked terms of a row are all 0 or all NaN, so one of them stands for the others.
    """
    *others, last = reduced
    first = Rewrite(dict.fromkeys(others, ZERO))

    def meeting(fact: Index, *opposites: Index) -> Index:
        """Widen a bound on the last axis until some value is within both it and each opposite bound."""
        length = wider = lengths.length_in(fact)
        for opposite in opposites:
            room = first.index(fact - length + opposite)
            needed = -lengths.length_in(room) - (room - lengths.length_in(room)).lo
            wider = ops.index(ops.op("max", wider, needed))
        return fact - length + wider

    bounds = [fact for fact in facts if last not in (fact - last.index * fact.coefficient(last)).vars]
    ends = [meeting(fact, last.index) for fact in bounds if fact.coefficient(last) == -1]
    starts = [meeting(fact, last.hi - last.index, *ends) for fact in bounds if fact.coefficient(last) == 1]
    return *starts, *ends
