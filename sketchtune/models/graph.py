"""A model as a graph of operators, whose sizes are fixed or have ranges. It is the same for every format and target."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray

from sketchtune.ir import tensor_type
from sketchtune.models.dims import Dim, dims_of, extents_of
from sketchtune.models.operators.registry import Implementation

# A constant gives its elements on demand, so that a rescaled or transposed weight takes no memory until it is packed.
# The array may be read-only and strided.
Constant: TypeAlias = Callable[[], NDArray[Any]]


def derived(function: Callable[..., NDArray[Any]], constant: Constant, *arguments: Any) -> Constant:
    """Return the constant whose elements are `function(elements, *arguments)`, computed whenever they are asked for."""
    return lambda: function(constant(), *arguments)


class TensorType(tensor_type.TensorType):
    """The type of a value in a graph, which is built from ints and `Dim`s and gives them back as `dims`."""

    def __init__(self, shape: Iterable[int | Dim], dtype: str) -> None:
        super().__init__(extents_of(shape), dtype)

    @property
    def dims(self) -> tuple[Any, ...]:
        return dims_of(self.shape)


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One use of an operator. Its inputs and outputs are names of values, and "" stands for one that is left out."""

    name: str
    operator: str  # as the source model calls it, for workloads' names, tables and errors
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    implementation: Implementation = field(repr=False)
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)  # the implementation's keyword arguments


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """The nodes are in topological order, and each one leads to an output.

    Names are the user's text, and need not be identifiers. An output is always a node's, never an input or a constant.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    types: Mapping[str, TensorType]  # of every value: inputs, constants and the nodes' outputs
    constants: Mapping[str, Constant] = field(repr=False)
    state: Mapping[str, str] = field(default_factory=dict)  # from an input to the output that feeds it

    def signature(self) -> tuple[dict[str, TensorType], dict[str, TensorType]]:
        """Return the types of the inputs and the outputs that a caller sees, which are all but the state's."""
        inputs = {name: self.types[name] for name in self.inputs if name not in self.state}
        return inputs, {name: self.types[name] for name in self.outputs if name not in self.state.values()}


class _Operation(Protocol):
    @property
    def inputs(self) -> Iterable[Hashable]: ...
    @property
    def outputs(self) -> Iterable[Hashable]: ...


Operation = TypeVar("Operation", bound=_Operation)


def without_dead_code(operations: Sequence[Operation], results: Iterable[Hashable]) -> list[Operation]:
    """Return the nodes of a graph, or the steps of a program, that these results depend on."""
    needed, kept = set(results), []
    for operation in reversed(operations):
        if needed.intersection(operation.outputs):
            needed.update(value for value in operation.inputs if value != "")
            kept.append(operation)
    return kept[::-1]
