"""Expanding a node into `te` stages, by calling its implementation on placeholders."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from sketchtune.analysis.bounds import check_bounds
from sketchtune.errors import Error
from sketchtune.ir.expr import Buffer
from sketchtune.language import te
from sketchtune.language.func import PrimFunc
from sketchtune.language.te.tensor import TensorBuffer
from sketchtune.models.graph import Constant, Node, TensorType
from sketchtune.models.operators.operands import InlineTensor, Operand, placeholder, stage

SHARED_EXPANSIONS = 1024  # of some kilobytes each; a large model has a few hundred distinct nodes


class Expansion:
    """The tensors that a node's implementation is given and those that it returns, by the names of their values."""

    def __init__(
        self, node: Node, types: Mapping[str, TensorType], constants: Mapping[str, Constant], hints: Mapping[str, str]
    ) -> None:
        """A placeholder has the name of its value, unless `hints` gives another."""
        self.inputs: dict[str, Operand] = {}
        for name in filter(None, node.inputs):
            shape, dtype = types[name].dims, types[name].dtype
            if name in constants and _is_literal(node, types[name], constants[name]):
                self.inputs[name] = _literal(types[name], constants[name])
            else:
                self.inputs[name] = placeholder(shape, dtype, hints.get(name, name))
        returned = node.implementation.function(*map(self.inputs.get, node.inputs), **node.settings)
        self.is_declined = returned is NotImplemented  # a user's function may leave a node to the library
        self.results = () if self.is_declined else returned if isinstance(returned, tuple | list) else (returned,)
        if not all(isinstance(result, Operand) for result in self.results):
            raise Error(f"your implementation must return te tensors, not {returned!r}")
        self.outputs: dict[str, Operand] = {name: result for name, result in zip(node.outputs, self.results) if name}
        self._funcs: dict[tuple[str, ...], tuple[PrimFunc, list[str]]] = {}
        if node.implementation.custom and self.outputs:
            self._check_custom()

    def as_func(self, outputs: Iterable[str]) -> tuple[PrimFunc, list[str]]:
        """Return a function that computes these outputs, and the inputs that it reads, which are its first parameters.

        Each output needs a buffer of its own, so an inline tensor, an input or a repeated result is copied.
        """
        if (outputs := tuple(outputs)) not in self._funcs:
            self._funcs[outputs] = self._new_func(outputs)
        return self._funcs[outputs]

    def _new_func(self, outputs: Iterable[str]) -> tuple[PrimFunc, list[str]]:
        tensors: list[te.Tensor] = []
        for result in map(self.outputs.__getitem__, outputs):
            if not isinstance(result, te.Tensor) or result in (*self.inputs.values(), *tensors):
                tensors.append(stage("copy", result.shape, result.__getitem__))
            else:
                tensors.append(result)
        sources = _sources(tensors)
        read = {name: x for name, x in self.inputs.items() if isinstance(x, te.Tensor) and x.buffer in sources}
        return te.create_prim_func([*read.values(), *tensors]), list(read)

    def _check_custom(self) -> None:
        """Refuse a user's stages if they read anything but the inputs, write to one, or index out of bounds."""
        inputs = {x.buffer for x in self.inputs.values() if isinstance(x, te.Tensor)}
        for buffer in _sources(self.results) - inputs:
            if not isinstance(buffer, TensorBuffer) or not buffer.stage:
                raise Error(f"your implementation reads {buffer.name}, which is not one of the node's inputs")
            if inputs.intersection(buffer.stage.updated):
                raise Error("your implementation overwrites an input, which other nodes may read; give it an output")
        check_bounds(self.as_func(self.outputs)[0])


class Use:
    """A node, with the `Expansion` that it shares with all nodes that differ from it only in names and weights."""

    def __init__(self, node: Node, types: Mapping[str, TensorType], constants: Mapping[str, Constant]) -> None:
        own = {name: str(position) for position, name in enumerate(node.inputs + node.outputs) if name}
        inputs, outputs = (tuple(own.get(name, "") for name in side) for side in (node.inputs, node.outputs))
        given = [name for name in node.inputs if name]
        uniform = [name for name in given if name in constants and _is_literal(node, types[name], constants[name])]
        literals = {own[name]: np.array(constants[name]().flat[0]) for name in uniform}
        hints = {own[name]: "weight" if name in constants else "data" for name in given}
        parts = (
            replace(node, inputs=inputs, outputs=outputs),
            {own[name]: types[name] for name in given},
            {name: array.copy for name, array in literals.items()},
            hints,
        )
        key = frozen((node.implementation, inputs, outputs, node.settings, parts[1], literals, hints))
        self._expansion = Expansion(*parts) if node.implementation.custom else _expanded(_Keyed(key, parts))
        self._own, self._names = own, {new: name for name, new in own.items()}
        self.inputs, self.outputs = (
            {self._names[name]: x for name, x in side.items()}
            for side in (self._expansion.inputs, self._expansion.outputs)
        )
        self.is_declined, self.count = self._expansion.is_declined, len(self._expansion.results)

    def as_func(self, outputs: Iterable[str]) -> tuple[PrimFunc, list[str]]:
        func, read = self._expansion.as_func(self._own[name] for name in outputs)
        return func, [self._names[name] for name in read]


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    arguments: tuple[Any, ...] = field(compare=False)


@lru_cache(maxsize=SHARED_EXPANSIONS)
def _expanded(keyed: _Keyed) -> Expansion:
    return Expansion(*keyed.arguments)


def frozen(value: Any) -> Hashable:
    """Return a key that tells apart what Python calls equal, such as 1 and 1.0, or 0.0 and -0.0."""
    match value:
        case Mapping():
            return tuple((name, frozen(item)) for name, item in value.items())
        case list() | tuple():
            return tuple(map(frozen, value))
        case np.ndarray():
            return value.dtype.name, value.shape, frozen(value.tolist())
    return type(value).__name__, repr(value) if isinstance(value, float | np.floating) else value


def _is_literal(node: Node, type: TensorType, constant: Constant) -> bool:
    """Whether a constant is one number, and goes into the formulas so that kernels take no buffer for it.

    Each layer has scales and zero points of its own, which as literals would keep layers from sharing a workload. The
    exceptions are the zero points of symmetric or unsigned numbers, since kernels that know them do less.
    """
    count = prod(type.dims)
    if not node.implementation.quantised:
        return count == 1 and not node.implementation.custom
    if not count or type.dtype not in ("int8", "uint8"):
        return False
    first = int((array := constant()).flat[0])
    return (first % 128 == 0 or count > 1) and array.flat[-1] == first and bool((array == first).all())


def _literal(type: TensorType, constant: Constant) -> InlineTensor:
    value = te.const(constant().flat[0].item(), type.dtype)
    return InlineTensor(type.dims, type.dtype, lambda at: value)


def _sources(results: Iterable[Operand]) -> set[Buffer]:
    """Return the buffers of these tensors, and all that they are computed from."""
    found: set[Buffer] = set()
    pending = [result.buffer for result in results if isinstance(result, te.Tensor)]
    while pending:
        if (buffer := pending.pop()) not in found:
            found.add(buffer)
            if isinstance(buffer, TensorBuffer) and buffer.stage:
                pending += buffer.stage.inputs
    return found
