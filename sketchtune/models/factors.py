"""Moving a constant factor from the larger operand of a product to the smaller.

Exporters scale both the queries and the keys of attention. The keys may be a whole cache, which that would copy.
"""

from dataclasses import replace
from math import prod

from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Load, Op
from sketchtune.ir.index import Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.models.formulas import Formula, Program, Step

LEAST_FACTOR = 2.0**-8  # From here to 1, a factor overflows nothing, and only numbers near the subnormals lose bits.


def move_factors(program: Program) -> Program:
    changed: dict[Step, list[Step]] = {}
    for step in program.steps:
        if isinstance(step, Formula) and step.output not in program.exposed and (scaled := _scaled_load(step)):
            product, *others = program.readers[step.output]
            if (
                isinstance(product, Formula)
                and not others
                and (moved := _with_factor(product, step, scaled[1], program))
            ):
                changed |= {step: [replace(step, value=scaled[0])], product: moved}
    return replace(program, steps=[new for step in program.steps for new in changed.get(step, [step])])


def _scaled_load(formula: Formula) -> tuple[Load, Const] | None:
    match formula.value:
        case Op("mul", (Load() as load, Const() as factor) | (Const() as factor, Load() as load)):
            is_wide = dtypes.is_float(load.dtype) and load.dtype not in dtypes.HALVES
            if is_wide and not formula.reduce_axes and LEAST_FACTOR <= abs(factor.value) <= 1:
                return load, factor
    return None


def _with_factor(product: Formula, scaled: Formula, factor: Const, program: Program) -> list[Step]:
    """Return the product's other operand times the factor, and the product with that, if it is the smaller."""
    match product.reducer:
        case "add", Op("mul", (Load() as a, Load() as b)) if a.buffer is not b.buffer:
            own, other = (a, b) if a.buffer is scaled.output else (b, a)
        case _:
            return []
    own_axes, axes = ([v for v in product.axes + product.reduce_axes if v in ops.variables(x)] for x in (own, other))
    is_smaller = prod(axis.extent for axis in axes) < prod(axis.extent for axis in own_axes)
    if own.buffer is not scaled.output or other.buffer in program.constants or not is_smaller:
        return []
    new = {axis: Var(f"i{dim}", axis.extent) for dim, axis in enumerate(axes)}
    output = Buffer(scaled.output.name, tuple(axis.extent for axis in axes), other.dtype)
    value = ops.op("mul", Rewrite({old: var.index for old, var in new.items()}).expr(other), factor)
    read = Load(output, tuple(axis.index for axis in axes))
    operand = Formula(output, tuple(new.values()), value, scaled.nodes[-1:])
    return [operand, product.with_loads(lambda load: read if load == other else load)]
