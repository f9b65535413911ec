"""Deriving each workload's inputs from example inputs of the model, so that candidates are checked on real data."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Size
from sketchtune.ir.sizes import size_of, value_at
from sketchtune.language.func import PrimFunc, at_sizes
from sketchtune.models.dims import is_ranged, sizes_in
from sketchtune.models.formulas import Call, Program, Step
from sketchtune.models.graph import TensorType
from sketchtune.runtime.arguments import as_array
from sketchtune.runtime.model.compiled import in_order
from sketchtune.runtime.sizes import SizeReader
from sketchtune.verify.evaluate import evaluate


def workload_inputs(
    program: Program, types: Mapping[str, TensorType], examples: object
) -> dict[PrimFunc, dict[str, NDArray[Any]]]:
    """Run the model in the evaluator, and return the inputs that the first layer of each workload gets."""
    count, found = len({call.func for call in program.calls}), {}
    for step, inputs, _ in evaluated_steps(program, types, examples):
        if isinstance(step, Call) and step.func not in found:
            found[step.func] = {param.name: array for param, array in zip(step.func.params, inputs)}
        if len(found) == count:
            break
    return found


def evaluated_steps(
    program: Program, types: Mapping[str, TensorType], examples: object
) -> Iterator[tuple[Step, list[NDArray[Any]], list[NDArray[Any]]]]:
    """Evaluate a lowered program at the sizes of these inputs, and yield each step with its inputs and outputs."""
    given = dict(zip(types, in_order(types, examples, {})))
    sizes = sizes_of(types, given)
    values: dict[Buffer, NDArray[Any]] = {}
    for name, kind in types.items():
        shape = tuple(value_at(size_of(extent), sizes) for extent in kind.shape)
        values[program.inputs[name]] = as_array(Buffer(name, shape, kind.dtype), given[name], False)
    readers = Counter(buffer for step in program.steps for buffer in step.inputs)
    for step in program.steps:
        inputs = outputs = [values[b] if b in values else program.constants[b]() for b in step.inputs]
        if isinstance(step, Call):
            func = at_sizes(step.func, [value_at(size, sizes) for size in step.sizes])
            inputs = [array.reshape(param.shape) for array, param in zip(inputs, func.params)]
            outputs = [np.zeros(param.shape, param.dtype) for param in func.params[len(inputs) :]]
            evaluate(func, *inputs, *outputs)
        yield step, inputs, outputs
        readers.subtract(step.inputs)
        values = {b: array for b, array in (values | dict(zip(step.outputs, outputs))).items() if readers[b]}


def sizes_of(types: Mapping[str, TensorType], given: Mapping[str, Any]) -> dict[Size, int]:
    """Read the model's sizes from the shapes of its inputs."""
    ranged = {name: list(map(size_of, kind.shape)) for name, kind in types.items() if is_ranged(kind.shape)}
    sizes = sizes_in(*(size for kind in types.values() for size in kind.dims))
    return SizeReader(sizes, ranged, "input").read({name: np.shape(given[name]) for name in ranged})
