"""Deriving each workload's inputs from example inputs of the model, so that candidates are checked on real data."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Index, Size, Var
from sketchtune.ir.rewrite import substitute
from sketchtune.ir.sizes import shape_at, size_of, value_at
from sketchtune.language.func import PrimFunc, at_sizes
from sketchtune.models.dims import from_index, is_ranged, sizes_in
from sketchtune.models.formulas import Append, Call, Program, Step
from sketchtune.models.graph import Graph, TensorType
from sketchtune.models.state import growth
from sketchtune.runtime.arguments import as_array
from sketchtune.runtime.model.compiled import in_order
from sketchtune.runtime.sizes import SizeReader
from sketchtune.verify.evaluate import evaluate


def workload_inputs(program: Program, graph: Graph, examples: object) -> dict[PrimFunc, dict[str, NDArray[Any]]]:
    """Run the model's first call in the evaluator, and return the inputs that the first layer of each workload gets."""
    types, start = graph.signature()[0], {size: size.lo for size in growth(graph)}
    count, found = len({call.func for call in program.calls}), {}
    for step, inputs, _ in evaluated_steps(program, types, examples, start):
        if isinstance(step, Call) and step.func not in found:
            found[step.func] = {param.name: array for param, array in zip(step.func.params, inputs)}
        if len(found) == count:
            break
    return found


def evaluated_steps(
    program: Program, types: Mapping[str, TensorType], examples: object, start: Mapping[Size, int] = {}
) -> Iterator[tuple[Step, list[NDArray[Any]], list[NDArray[Any]]]]:
    """Evaluate a lowered program at the sizes of these inputs, and yield each step with its inputs and outputs.

    The inputs that `types` lacks are state. They hold zeros, and the sizes that grow with them are as in `start`.
    """
    given = dict(zip(types, in_order(types, examples, {})))
    sizes = sizes_of(types, given, start)
    state = [buffer for name, buffer in program.inputs.items() if name not in types]
    values: dict[Buffer, NDArray[Any]] = {b: np.zeros(shape_at(b, sizes), b.dtype) for b in state}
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
        elif isinstance(step, Append):
            outputs = [inputs[0].copy()]
            rows = inputs[1].reshape(shape_at(step.rows, sizes))
            rows = rows if rows.ndim == len(step.source.shape) else np.expand_dims(rows, step.dim)
            first = value_at(step.start, sizes)
            outputs[0][(*[slice(None)] * step.dim, slice(first, first + rows.shape[step.dim]))] = rows
        yield step, inputs, outputs
        readers.subtract(step.inputs)
        values = {b: array for b, array in (values | dict(zip(step.outputs, outputs))).items() if readers[b]}


def sizes_of(
    types: Mapping[str, TensorType], given: Mapping[str, Any], known: Mapping[Size, int] = {}
) -> dict[Size, int]:
    """Read the model's sizes from the shapes of its inputs, but for those that are `known`."""
    numbers: dict[Var, Index] = {size: Index(value) for size, value in known.items()}
    ranged = {
        name: [substitute(size_of(n), numbers) for n in kind.shape]
        for name, kind in types.items()
        if is_ranged(kind.shape)
    }
    sizes = sizes_in(*(from_index(extent) for shape in ranged.values() for extent in shape))
    return SizeReader(sizes, ranged, "input").read({name: np.shape(given[name]) for name in ranged}) | dict(known)
