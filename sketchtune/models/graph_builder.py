"""Building a graph node by node. An importer drives this, and only has to choose each node's operator and settings.

The builder infers types, folds constants, skips nodes that do nothing, drops dead nodes and names the outputs.
Where sizes have ranges, it follows the graph's arithmetic on shapes, so that operators get `Dim`s in their settings.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.sizes import size_variables
from sketchtune.ir.spelling import Namer
from sketchtune.language import te
from sketchtune.language.func import PrimFunc
from sketchtune.models import shape_values
from sketchtune.models.dims import dims_of
from sketchtune.models.expansion import Use
from sketchtune.models.graph import Constant, Graph, Node, TensorType, without_dead_code
from sketchtune.models.operators import OPERATORS
from sketchtune.models.operators.generators import listed
from sketchtune.models.operators.registry import Implementation
from sketchtune.verify.evaluate import evaluate

_RESHAPES = [OPERATORS[name] for name in ("Flatten", "Reshape", "Squeeze", "Unsqueeze")]
_INDEXED = [OPERATORS[name] for name in ("Gather", "GatherElements", "ScatterElements")]
_LISTED = Implementation(listed)


class GraphBuilder:
    def __init__(self, inputs: Mapping[str, TensorType], outputs: Iterable[str]) -> None:
        self.names = Namer([*inputs, *outputs])  # gives each new value a name of its own
        self.types = dict(inputs)  # may lack the values that depend on a refused node
        self.constants: dict[str, Constant] = {}
        self.sizes: dict[str, NDArray[Any]] = {}  # the elements of small values that are computed from ranged sizes
        self._varying: dict[str, str] = {}  # why the elements of other values that depend only on sizes are not known
        self._inputs = tuple(inputs)
        self._nodes: list[Node] = []
        self._problems: dict[Node, tuple[str, ...]] = {}

    def set_constant(self, name: str, array: NDArray[Any]) -> str:
        self.constants[name], self.types[name] = lambda: array, TensorType(array.shape, array.dtype.name)
        return name

    def add_constant(self, hint: str, array: NDArray[Any]) -> str:
        return self.set_constant(self.names.fresh(hint), array)

    def set_sizes(self, node: Node, name: str, sizes: Any, dtype: str = "int64") -> str:
        """Make an output of `node` a small tensor of ints and `Dim`s, which is a constant if they are all ints."""
        values = np.array(sizes, object)
        if (numbers := shape_values.as_numbers(values, dtype)) is not None:
            return self.set_constant(name, numbers)
        settings = {"values": values, "dtype": dtype}
        self._nodes.append(replace(node, inputs=(), outputs=(name,), implementation=_LISTED, settings=settings))
        self.sizes[name], self.types[name] = values, TensorType(values.shape, dtype)
        return name

    def add_sizes(self, hint: str, sizes: Any, dtype: str = "int64") -> str:
        return self.set_sizes(Node(hint, "Shape", (), (), _LISTED), self.names.fresh(hint), sizes, dtype)

    def is_known(self, name: str) -> bool:
        return name in self.constants or name in self.sizes

    def producer(self, name: str) -> Node | None:
        return next((node for node in reversed(self._nodes) if name in node.outputs), None)

    def why_not_constant(self, name: str) -> str:
        """Return what a value that is no constant depends on, to end a message."""
        if name in self._varying:
            return f"depends on sizes that have ranges: {self._varying[name]}"
        return "depends on sizes that have ranges" if name in self.sizes else "depends on the model's inputs"

    def add(self, node: Node, opset: int) -> list[str] | None:
        """Add a node whose outputs have fresh names, and return the values that stand for those outputs from now on.

        `opset` says which version of ONNX's conventions the settings follow. The result is None if a user's function
        declines the node. An `Error` has each problem with the node as an argument.
        """
        is_typed = all(name in self.types for name in node.inputs if name)
        node = self._with_static_inputs(node, opset, is_typed)
        if not is_typed:
            return self.refuse(node)
        try:
            expansion = Use(node, self.types, self.constants)
        except (ArithmeticError, LookupError, TypeError, ValueError, StopIteration) as error:
            whose = "your implementation failed" if node.implementation.custom else "it is not valid"
            raise Error(f"{whose}: {error!r}") from error
        if expansion.is_declined:
            return None
        for name, result in expansion.outputs.items():
            type = TensorType(result.buffer.shape if isinstance(result, te.Tensor) else result.shape, result.dtype)
            if node.implementation.custom and (wanted := self.types.get(name, type)) != type:
                raise Error(f"your implementation gives {type.dtype} {type.dims}, not {wanted.dtype} {wanted.dims}")
            self.types[name] = type

        aliases = {name: own for name, y in expansion.outputs.items() for own, x in expansion.inputs.items() if x is y}
        count, computed = expansion.count, [name for name in expansion.outputs if name not in aliases]
        if node.implementation.custom or (computed and not self._fold(node, expansion, computed)):
            self._nodes.append(replace(node, outputs=node.outputs[:count]))
        if missing := node.outputs[count:]:
            supported = "output is" if count == 1 else f"{count} outputs are"
            self.refuse(replace(node, outputs=missing), f"only its first {supported} supported")
        return [aliases.get(name, name) for name in node.outputs]

    def refuse(self, node: Node, *problems: str) -> list[str]:
        """Add a node that cannot run, and return its outputs. One that only depends on such a node has no problems."""
        self._nodes.append(node)
        self._problems[node] = problems
        return list(node.outputs)

    def refusals(self, results: Iterable[str]) -> list[str]:
        """Return a line for each problem that stands in the way of these values, with every node that has it."""
        nodes: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for node in without_dead_code(self._nodes, results):
            for problem in self._problems.get(node, ()):
                nodes[node.operator, problem][repr(node.name)] = None
        return [
            " ".join(f"{operator}: {problem} (node{'s' * (len(names) > 1)} {', '.join(names)})".splitlines())
            for (operator, problem), names in nodes.items()
        ]

    def finish(self, outputs: Mapping[str, str]) -> Graph:
        """Return the graph, given the value for each of its outputs. Those values must have no `refusals`."""
        nodes = without_dead_code(self._nodes, outputs.values())
        for node in nodes:
            self._check_constant_indices(node)
        # A node's result takes the name of its output. An input, a constant or a repeated result has to be copied.
        computed = {name for node in nodes for name in node.outputs}
        renamed = {value: output for output, value in outputs.items() if value in computed}
        for output, value in outputs.items():
            self.types[output] = self.types[value]
            if renamed.get(value) != output:
                nodes.append(Node(output, "Identity", (value,), (output,), OPERATORS["Identity"]))
        used = {*self._inputs, *outputs, *(renamed.get(name, name) for node in nodes for name in node.inputs)}

        def final(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(new if (new := renamed.get(name, name)) in used else "" for name in names)

        nodes = [replace(node, inputs=final(node.inputs), outputs=final(node.outputs)) for node in nodes]
        types = {name: type for name, type in self.types.items() if name in used}
        constants = {name: constant for name, constant in self.constants.items() if name in used}
        return Graph(self._inputs, tuple(outputs), tuple(nodes), types, constants)

    def _with_static_inputs(self, node: Node, opset: int, is_typed: bool) -> Node:
        """Move the inputs that must be constant, such as shapes and axes, into the settings, and check all of those."""
        settings, problems, static = dict(node.settings), [], node.implementation.static_inputs()
        for position, name in enumerate(node.inputs):
            if position in static and name in self.constants:
                settings[static[position]] = self.constants[name]().tolist()
            elif position in static and (sizes := shape_values.as_setting(self.sizes.get(name))) is not None:
                settings[static[position]] = sizes
            elif position in static and name and is_typed:
                problems.append(f"its input {static[position]!r} must be constant, but {self.why_not_constant(name)}")
        if problems := node.implementation.problems_with(settings) + problems:
            raise Error(*problems)
        context = {"opset": opset, "outputs": len(node.outputs)}
        settings |= {name: value for name, value in context.items() if name in node.implementation.parameters}
        return replace(node, inputs=node.inputs[: min(static, default=None)], settings=settings)

    def _fold(self, node: Node, expansion: Use, outputs: list[str]) -> bool:
        """Find the outputs of a node that depends only on constants and sizes. Return whether they replace the node."""
        if not all(self.is_known(name) or name in self._varying for name in expansion.inputs):
            return False
        if (
            node.implementation is OPERATORS["DequantizeLinear"]
            and sum(n > 1 for n in self.types[outputs[0]].shape) > 1
        ):
            return False  # weights stay quantised in memory
        func, inputs = expansion.as_func(outputs)
        if all(name in self.constants for name in inputs) and not size_variables(func):
            for name, array in zip(outputs, self._evaluated(node, func, inputs, outputs)):
                self.set_constant(name, array)
            return True
        try:
            results = dict(zip(outputs, self._followed(func, inputs)))
        except Error as reason:
            self._varying |= dict.fromkeys(outputs, str(reason))
            return False
        kinds = {name: self.types[name].dtype for name in outputs}
        if any(
            dtypes.is_float(kinds[name]) and shape_values.as_numbers(results[name], kinds[name]) is None
            for name in outputs
        ):
            self.sizes |= results
            return False
        for name in outputs:
            self.set_sizes(node, name, results[name], kinds[name])
        return True

    def _followed(self, func: PrimFunc, inputs: list[str]) -> list[NDArray[Any]]:
        if reason := next(filter(None, map(self._varying.get, inputs)), None):
            raise Error(reason)
        for buffer in (*func.buffers, *func.root.allocs):
            if not shape_values.is_small(buffer.shape):
                raise Error(f"it is computed from a tensor of shape {dims_of(buffer.shape)}")
        return shape_values.run(func, [self.sizes[n] if n in self.sizes else self.constants[n]() for n in inputs])

    def _evaluated(self, node: Node, func: PrimFunc, inputs: list[str], outputs: list[str]) -> list[NDArray[Any]]:
        """Evaluate a node on constants. A transpose or a reshape gives a view, as it may be of the largest weight."""
        if node.implementation is OPERATORS["Transpose"]:
            return [self.constants[node.inputs[0]]().transpose(node.settings.get("perm"))]
        if node.implementation in _RESHAPES:
            return [self.constants[node.inputs[0]]().reshape(self.types[outputs[0]].shape)]
        arrays = [np.zeros(self.types[name].shape, dtypes.numpy(self.types[name].dtype)) for name in outputs]
        evaluate(func, *(self.constants[name]() for name in inputs), *arrays)
        return arrays

    def _check_constant_indices(self, node: Node) -> None:
        """Refuse indices that would fail on every call, as the positions of too long a sequence do."""
        if node.implementation in _INDEXED and node.inputs[1] in self.constants:
            indices = self.constants[node.inputs[1]]()
            # An index that is past a ranged dimension at only some sizes is an error of those calls.
            size = self.types[node.inputs[0]].shape[node.settings.get("axis", 0)]
            if ((indices < -size) | (indices >= size)).any():
                raise Error(
                    f"{node.operator} {node.name!r} has indices from {indices.min()} to {indices.max()} for an axis of "
                    f"{size}; the inputs may be larger than the model allows"
                )
