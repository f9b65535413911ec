"""Layout: the order of each buffer's dimensions, chosen once for the whole model.

A product with weights is fastest when it is vectorised along the output axis that the weights have, since they can be
packed for that ahead. So that axis goes last in its result, and in what is computed from it: images become channels
last. The model's inputs and outputs keep their order, and the formulas beside them transpose as they read or write.
"""

from dataclasses import replace

import numpy as np

from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import Var, ravel
from sketchtune.models.formulas import Formula, Program, Step
from sketchtune.models.graph import Constant, derived

Moved = dict[Buffer, tuple[Buffer, list[int]]]  # for an old buffer: the new one, and the permutation of the dimensions


def choose_layouts(program: Program) -> Program:
    moved: Moved = {}
    constants = dict(program.constants)
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Formula):
            last = None if step.output in program.exposed else _last_axis(step, moved, program)
            if last and last is not step.axes[-1]:
                order = [dim for dim, axis in enumerate(step.axes) if axis is not last] + [step.axes.index(last)]
                moved[step.output] = _permuted(step.output, order)
            step = _order_weights(_order_reduction(_moved(step, moved), constants), constants)
        steps.append(step)
    return replace(program, steps=steps, constants=constants)


def _last_axis(formula: Formula, moved: Moved, program: Program) -> Var | None:
    if axis := _axis_of_weights(formula, program):
        return axis
    for load in formula.loads:
        if load.buffer in moved:
            return next((a for a in formula.axes if a in load.indices[moved[load.buffer][1][-1]].vars), None)
    match program.readers[formula.output]:
        case [Formula() as reader] if _axis_of_weights(reader, program) and not formula.reduce_axes:
            # A padded copy is made anyway, so it may as well put last what the windows do not slide along.
            indices = next(load.indices for load in reader.loads if load.buffer is formula.output)
            still = [axis for axis, index in zip(formula.axes, indices) if index.atom in reader.reduce_axes]
            is_padded = any(len(index.vars) > 1 for index in indices)
            return still[-1] if still and is_padded else None
    return None


def _axis_of_weights(formula: Formula, program: Program) -> Var | None:
    used = [{index.atom for index in load.indices} for load in formula.loads if load.buffer in program.constants]
    axes = [axis for axis in formula.axes if any(axis in atoms and atoms & {*formula.reduce_axes} for atoms in used)]
    return axes[-1] if axes else None


def _order_reduction(formula: Formula, constants: dict[Buffer, Constant]) -> Formula:
    """Order the reduction axes by their strides in the first activation that the formula reads, largest first."""
    offsets = [ravel(load.indices, load.buffer.shape) for load in formula.loads if load.buffer not in constants]
    if not offsets or not formula.reducer:
        return formula
    by_stride = sorted(formula.reduce_axes, key=lambda axis: -abs(offsets[0].coefficient(axis)))
    return replace(formula, reduce_axes=tuple(by_stride))


def _order_weights(formula: Formula, constants: dict[Buffer, Constant]) -> Formula:
    """Transpose each constant into the order of the loops that read it, such as `[k, n]` for a product."""
    loops, moved = [*formula.axes[:-1], *formula.reduce_axes, *formula.axes[-1:]], Moved()
    for load in formula.loads:
        depths = [loops.index(index.atom) for index in load.indices if isinstance(index.atom, Var)]
        if load.buffer in constants and len(depths) == len(load.indices) and depths != sorted(depths):
            new, order = moved[load.buffer] = _permuted(load.buffer, sorted(range(len(depths)), key=depths.__getitem__))
            constants[new] = derived(np.transpose, constants[load.buffer], order)
    return _moved(formula, moved)


def _moved(formula: Formula, moved: Moved) -> Formula:
    if moved.keys().isdisjoint((formula.output, *formula.inputs)):
        return formula

    def in_new_order(load: Load) -> Load:
        if load.buffer not in moved:
            return load
        buffer, order = moved[load.buffer]
        return Load(buffer, tuple(load.indices[dim] for dim in order))

    output, order = moved.get(formula.output, (formula.output, range(len(formula.axes))))
    return replace(formula.with_loads(in_new_order), output=output, axes=tuple(formula.axes[dim] for dim in order))


def _permuted(buffer: Buffer, order: list[int]) -> tuple[Buffer, list[int]]:
    return replace(buffer, shape=tuple(buffer.shape[dim] for dim in order)), order
