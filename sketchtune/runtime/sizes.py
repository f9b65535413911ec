"""Reading a call's sizes from the shapes of its arrays, and refusing those that are out of range or disagree."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import polynomials
from sketchtune.ir.index import Index, Size
from sketchtune.ir.sizes import value_at

Shapes = Mapping[str, Sequence[Index]]  # by the name of an argument


class _Source(NamedTuple):
    """A dimension in which a size occurs once, beside sizes that are known before it."""

    argument: str
    dim: int


class SizeReader:
    """Finds sizes in the shapes of the arguments that every call has. The others, `passed`, are given as numbers."""

    def __init__(self, sizes: Sequence[Size], shapes: Shapes, noun: str = "argument") -> None:
        self.sizes, self._shapes, self._noun = sizes, shapes, noun
        self._sources: dict[Size, _Source] = {}
        self.passed: list[Size] = []
        while unknown := [size for size in sizes if size not in self._sources and size not in self.passed]:
            found = [
                (size, _Source(name, dim))
                for name, shape in shapes.items()
                for dim, extent in enumerate(shape)
                for size in unknown
                if (step := extent.coefficient(size)) and (extent - size.index * step).vars.isdisjoint(unknown)
            ]
            self._sources |= dict(found[:1])
            self.passed += [] if found else unknown[:1]

    def read(self, shapes: Mapping[str, Sequence[int]], numbers: Sequence[object] = ()) -> dict[Size, int]:
        """Return each size, in order, once all the shapes have been checked."""
        numbers = [number[()] if isinstance(number, np.ndarray) else number for number in numbers]
        for size, number in zip(self.passed, numbers, strict=True):
            if isinstance(number, bool) or not isinstance(number, Integral) or int(number) not in size.values:
                raise Error(f"size {size.name} is {number!r}, and must be a whole number in {size.values}")
        for name, shape in shapes.items():
            if len(shape) != len(self._shapes[name]):
                raise Error(f"{self._described(name, shapes)}, but the program is for {self._declared(name)}")
        values = {size: int(value) for size, value in self.solved(shapes, numbers).items()}
        for size, (name, dim) in self._sources.items():
            if values[size] not in size.values or value_at(self._shapes[name][dim], values) != shapes[name][dim]:
                raise Error(
                    f"{self._described(name, shapes)}, but the program is for {self._declared(name)} with {size.name} "
                    f"in {size.values}; compile it for a range that holds this size"
                )
        for name, shape in shapes.items():
            self.require(name, self._shapes[name], shape, values, shapes)
        return {size: values[size] for size in self.sizes}

    def solved(self, shapes: Mapping[str, Sequence[Any]], numbers: Sequence[Any]) -> dict[Size, Any]:
        """Return each size as its source gives it, with nothing checked."""
        values = dict(zip(self.passed, numbers))
        for size, (name, dim) in self._sources.items():
            extent = self._shapes[name][dim]
            rest = polynomials.evaluated(extent, values | {size: 0})
            values[size] = (shapes[name][dim] - rest) // extent.coefficient(size)
        return values

    def require(
        self,
        name: str,
        declared: Sequence[Index],
        shape: Sequence[int],
        values: Mapping[Size, int],
        shapes: Mapping[str, Sequence[int]],
    ) -> None:
        """Refuse a shape that is not the declared one at these sizes, and name the arguments that gave them."""
        for extent, found in zip(declared, shape):
            if found != (wanted := value_at(extent, values)):
                reasons = [self._reason(size, values, shapes) for size in self.sizes if size in extent.vars]
                raise Error(
                    f"{self._described(name, {name: shape})}, but the program is for {_spelt(declared)}"
                    + f", and {' and '.join(reasons)}; its dimension of {found} must be {wanted}" * bool(reasons)
                )

    def _reason(self, size: Size, values: Mapping[Size, int], shapes: Mapping[str, Sequence[int]]) -> str:
        source = self._sources.get(size)
        return f"{size.name} is {values[size]}" + (f" since {self._described(source[0], shapes)}" if source else "")

    def _described(self, name: str, shapes: Mapping[str, Sequence[int]]) -> str:
        return f"{self._noun} {name} has shape {tuple(shapes[name])}"

    def _declared(self, name: str) -> str:
        return _spelt(self._shapes[name])


def _spelt(shape: Sequence[Index]) -> str:
    return f"({', '.join(map(polynomials.spelt, shape))}{',' * (len(shape) == 1)})"
