"""The signature of a program with ranges: which sizes a call passes as numbers, and what its arrays say of the rest."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sketchtune.analysis.roles import Param
from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.ir.index import Size
from sketchtune.ir.sizes import real_shape, size_variables
from sketchtune.language.func import PrimFunc
from sketchtune.runtime import dlpack
from sketchtune.runtime.arguments import bind
from sketchtune.runtime.sizes import SizeReader


class Signature:
    """`params` are the parameters that are not bound, and then a scalar for each size that no input has."""

    def __init__(self, func: PrimFunc, bound: Collection[int] = ()) -> None:
        own = [(param, func.buffers[at]) for at, param in enumerate(func.params) if at not in bound]
        self._shapes = {param.name: real_shape(buffer) for param, buffer in own if not buffer.scalar}
        given = {
            name: self._shapes[name] for name in (p.name for p, _ in own if p.role != "output") if name in self._shapes
        }
        self._reader = SizeReader(size_variables(func.original), given)
        self._outputs = self._shapes.keys() - given.keys()
        self.count = len(own)
        self.params = (
            *(param for param, _ in own),
            *(Param(n.name, (), "int64", "input") for n in self._reader.passed),
        )

    def matched(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """Split a call into the program's own arguments, with None for an output that is left out, and the numbers."""
        given = bind(self.params, args, keywords)
        return given[: self.count], given[self.count :]

    def is_array(self, param: Param) -> bool:
        return param.name in self._shapes

    def unchecked_sizes(self, args: Sequence[Any]) -> dict[Size, Any]:
        """Solve for the sizes of a call without outputs. Its shapes and numbers may be another library's symbols."""
        passed = [param for param in self.params if param.role != "output"]
        shapes = {param.name: arg.shape for param, arg in zip(passed, args) if self.is_array(param)}
        return self._reader.solved(shapes, args[len(args) - len(self._reader.passed) :])

    def numbers(self, sizes: Sequence[int]) -> list[Array]:
        """What a call at these sizes passes after the program's own arguments."""
        return [np.array(sizes[self._reader.sizes.index(size)], np.int64) for size in self._reader.passed]

    def sizes(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> tuple[int, ...]:
        """Return the value of each of the program's `size_variables` in a call."""
        shapes = {
            p.name: _shape_of(p.name, a)
            for p, a in zip(self.params, arrays)
            if p.name in self._shapes and a is not None
        }
        inputs = {name: shape for name, shape in shapes.items() if name not in self._outputs}
        values = self._reader.read(inputs, numbers)
        for name in self._outputs.intersection(shapes):
            self._reader.require(name, self._shapes[name], shapes[name], values, shapes)
        return tuple(values.values())


def _shape_of(name: str, array: Any) -> tuple[int, ...]:
    if hasattr(array, "shape"):
        return tuple(array.shape)
    if hasattr(array, "__dlpack__"):
        return dlpack.shape(array)
    raise Error(f"argument {name} must be an array or a DLPack tensor, not {type(array).__name__}")
