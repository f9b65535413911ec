"""Choosing the order in which a contraction of several operands is multiplied out."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

from sketchtune.analysis.quantised import field_axes
from sketchtune.ir import dtypes, ops
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.primitives.contractions import Contraction, Order, contraction
from sketchtune.schedule.primitives.formulas import Formula, formulas, size
from sketchtune.schedule.schedule import Schedule
from sketchtune.space.branching import attempt, pass_over
from sketchtune.target import Target

MOST_EXHAUSTIVE = 8  # operands: trying all orders takes 3^n steps, some 10 ms for these. More are joined greedily.
ELEMENT_COST = 8  # to store or scan an element, in multiplications: L2 moves a vector while a core multiplies eight
STAGE_COST = 4096  # to start a stage and its threads, likewise: about 100 ns
MIN_GAIN = 1.5  # counts are rough, so an order that saves less is not worth its intermediates
SURE_GAIN = 4  # no schedule of the program as written makes up for this, so it is not offered
NEAR_TIE = 1.25  # an order within this of the best may lie better in memory
MOST_ORDERS = 2  # each multiplies the sketches

Group = frozenset[int]  # operands, by their positions as written


class _Plan(NamedTuple):
    cost: int
    steps: tuple[tuple[Group, ...], ...]  # each joins the results of these groups


def order_contractions(sch: Schedule, target: Target) -> list[Schedule]:
    """Offer each contraction in its cheapest orders. The n-th sketch has the n-th order of them all."""
    root, seen = sch.func.root, set[Definition | None]()
    offers: list[tuple[Formula, list[Order | None]]] = []
    for formula in reversed(formulas(root).values()):
        if formula.origin not in seen and (found := contraction(root, formula)):
            seen.update(stage.origin for stage in found.stages)
            # Weights that are unpacked as they are used would be unpacked ahead in another order.
            if not (formula.origin and field_axes(formula.origin)) and (orders := _worth_trying(found)):
                offers.append((formula, orders))
    if not offers:
        return pass_over(sch, "no contraction has a much cheaper order")
    results = [sch.copy() for _ in range(max(len(orders) for _, orders in offers))]
    for number, result in enumerate(results):
        for formula, orders in offers:
            # The last sketch is as written wherever that is on offer.
            is_written = orders[-1] is None and number == len(results) - 1
            if not is_written and (order := orders[number % len(orders)] or orders[0]):
                with attempt(result):
                    result.reassociate(result.find(formula.block), order)
    return results


def _worth_trying(found: Contraction) -> list[Order | None]:
    """List the best orders, and last None for the order as written if that may still win. Empty if it is best."""
    if not found.reduced:
        return []
    operands = [ops.variables(operand).intersection(found.axes) for operand in found.operands]
    plans = cheapest_plans(operands, frozenset(found.result.spatial))
    scanned = [*operands, found.result.spatial] if dtypes.is_float(found.result.buffer.dtype) else []
    cost = plans[0].cost + sum(ELEMENT_COST * size(axes) + STAGE_COST for axes in scanned)
    # One nest of many factors has them all to multiply, unless a schedule can hoist some out of its inner loops.
    least = sum(_stage_cost({*stage.spatial, *stage.reduced}, stage.spatial) for stage in found.stages)
    extra = (len(operands) - len(found.stages) - 1) * size(found.axes) if len(found.stages) == 1 else 0
    if least + max(extra, 0) < MIN_GAIN * cost:
        return []
    orders: list[Order | None] = [_as_order(plan, len(operands)) for plan in plans]
    return orders if least >= SURE_GAIN * cost else [*orders, None]


def cheapest_plans(operands: Sequence[frozenset[Var]], output: frozenset[Var]) -> list[_Plan]:
    """Find the cheapest way to contract operands with these axes, and the near ties that end in another step."""
    everything = frozenset(range(len(operands)))

    @cache
    def axes(group: Group) -> frozenset[Var]:
        """The axes of a group's result: those that something outside it needs."""
        outside = output.union(*(operands[n] for n in everything - group))
        return outside & frozenset().union(*(operands[n] for n in group))

    def joined(a: Group, b: Group, first: _Plan, second: _Plan) -> _Plan:
        cost = first.cost + second.cost + _stage_cost(axes(a) | axes(b), axes(a | b))
        return _Plan(cost, (*first.steps, *second.steps, (a, b)))

    @cache
    def plans(group: Group) -> list[_Plan]:
        lowest, *others = sorted(group)
        if not others:  # An axis that only this operand has is summed first.
            is_summed = axes(group) != operands[lowest] or group == everything
            return [_Plan(_stage_cost(operands[lowest], axes(group)), ((group,),)) if is_summed else _Plan(0, ())]
        sides = (frozenset(side) for count in range(len(others)) for side in combinations(others, count + 1))
        found = (joined(group - b, b, plans(group - b)[0], plans(b)[0]) for b in sides)
        return sorted(found, key=lambda plan: plan.cost)[:MOST_ORDERS]

    if len(operands) <= MOST_EXHAUSTIVE:
        return [plan for plan in plans(everything) if plan.cost <= NEAR_TIE * plans(everything)[0].cost]
    done = {group: plans(group)[0] for group in (frozenset([n]) for n in range(len(operands)))}
    while len(done) > 1:  # Join the two whose result is smallest beside themselves.
        a, b = min(combinations(done, 2), key=lambda p: size(axes(p[0] | p[1])) - size(axes(p[0])) - size(axes(p[1])))
        done[a | b] = joined(a, b, done.pop(a), done.pop(b))
    return [done[everything]]


def _stage_cost(axes: frozenset[Var] | set[Var], kept: Sequence[Var] | frozenset[Var]) -> int:
    return size(axes) + ELEMENT_COST * size(kept) + STAGE_COST


def _as_order(plan: _Plan, count: int) -> Order:
    groups, order = [frozenset([n]) for n in range(count)], []
    for step in plan.steps:
        order.append([groups.index(group) for group in step])
        groups = [*(group for group in groups if group not in step), frozenset().union(*step)]
    return order
