"""A primitive that contracts the operands of a sum of products in another order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Const, Expr, Load, Op
from sketchtune.ir.index import Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Definition
from sketchtune.schedule.primitives import range_guard
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.primitives.formulas import (
    Formula,
    formula_at,
    formulas,
    loads_of,
    nest_of,
    readers,
    size,
    used,
)

# As in `numpy.einsum_path`, each step takes the operands at its positions out of the list, and appends their result.
Order = Sequence[Sequence[int]]


class Contraction(NamedTuple):
    """A stage as one sum of products, once the sums and products that it alone reads are multiplied out."""

    stages: list[Formula]  # as they are written, the last one last
    operands: list[Expr]
    reduced: list[Var]

    @property
    def result(self) -> Formula:
        return self.stages[-1]

    @property
    def axes(self) -> list[Var]:
        return [*self.result.spatial, *self.reduced]


def contraction(root: Definition, result: Formula) -> Contraction | None:
    """Return None unless the stage is a product or a sum, of integers or of floats of at least 32 bits."""
    dtype = result.buffer.dtype
    if result.operator not in (None, "add") or dtype in (*dtypes.HALVES, "bool"):
        return None
    found = Contraction([], [], list(result.reduced))

    def multiply_out(expr: Expr, reader: Formula) -> None:
        if isinstance(expr, Op) and expr.name == "mul":
            for factor in expr.args:
                multiply_out(factor, reader)
        elif isinstance(expr, Load) and (inner := _sole_use(root, expr, reader)) and (at := inner.axes_at(expr)):
            twins = {var: Var(var.name, var.extent) for var in inner.reduced}
            found.reduced.extend(twins.values())
            multiply_out(Rewrite(at | {var: twin.index for var, twin in twins.items()}).expr(inner.term), inner)
            found.stages.append(inner)
        else:
            found.operands.append(expr)

    multiply_out(result.term, result)
    found.stages.append(result)
    return found


def _sole_use(root: Definition, load: Load, reader: Formula) -> Formula | None:
    """Return the sum from 0, or the product, that makes an operand, if nothing but this load reads it."""
    match formulas(root).get(load.buffer):
        case (Formula(operator="add", start=Const(0)) | Formula(operator=None, term=Op("mul"))) as inner:
            count = len(loads_of(load.buffer, reader.term, reader.start))
            return inner if count == 1 and readers(root, load.buffer) == {reader.origin} else None
    return None


def reassociate(at: Cursor, order: Order) -> Block:
    root, result = at.root.definition, formula_at(at)
    if (found := contraction(root, result)) is None:
        raise at.refusal("is not a product or a sum, of integers or of floats of at least 32 bits")
    *parts, last = _steps(at, found, order)
    if dtypes.is_float(result.buffer.dtype):
        if size(found.reduced) > range_guard.most_terms(result.buffer.dtype):
            raise at.refusal("has so many terms in all that no guard could rule out an overflow; keep its order")
        nests, buffers = range_guard.guarded([*parts, last], found.stages, found.operands, found.axes)
    else:  # Integers wrap, so every order gives the same bits.
        nests = [formula.as_stage() for formula in (*parts, replace(last, output=result.output, origin=result.origin))]
        buffers = [part.buffer for part in parts]
    gone, place = {nest_of(root, formula) for formula in found.stages}, nest_of(root, result)
    body = tuple(new for old in root.body for new in (nests if old is place else () if old in gone else (old,)))
    inner = {formula.buffer for formula in found.stages[:-1]}
    return Block(replace(root, body=body, allocs=(*(b for b in root.allocs if b not in inner), *buffers)))


def _steps(at: Cursor, found: Contraction, order: Order) -> list[Formula]:
    """Make a formula for each step. It sums over the axes that neither the result nor a remaining operand has."""
    result, operands, steps = found.result, list(found.operands), list[Formula]()
    unsummed = list(found.reduced)
    for number, step in enumerate(order):
        if not step or len(set(step)) < len(step) or not set(step) <= set(range(len(operands))):
            raise at.refusal(f"has {len(operands)} operands at step {number}; give distinct positions, not {step}")
        factors, operands = [operands[n] for n in step], [x for n, x in enumerate(operands) if n not in step]
        term = reduce(lambda a, b: ops.op("mul", a, b), factors)
        if not operands and number == len(order) - 1:
            last = Formula.of_new(f"{result.buffer.name}_reordered", result.spatial, term, unsummed, "add")
            return [*steps, replace(last, operator="add", start=result.start) if result.start else last]
        needed = set(result.spatial).union(*map(ops.variables, operands))
        own = used(term, found.axes)
        kept, summed = [var for var in own if var in needed], [var for var in own if var not in needed]
        kept.sort(key=lambda var: not all(var in ops.variables(factor) for factor in factors))  # a batch comes first
        steps.append(Formula.of_new(f"{result.buffer.name}_part{number}", kept, term, summed, "add"))
        operands.append(steps[-1].output)
        unsummed = [var for var in unsummed if var not in summed]
    raise at.refusal(f"has {len(found.operands)} operands; give steps of which the last takes all that are left")
