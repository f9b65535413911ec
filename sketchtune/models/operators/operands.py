"""What the operators are written with: inline tensors, stages, broadcasting, axes and half floats."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.models.dims import Mismatch, dims_of

Ints: TypeAlias = Sequence[int]
Sizes: TypeAlias = Sequence[Any]  # ints and `Dim`s
Element: TypeAlias = Callable[[tuple[Any, ...]], Any]  # from a tuple of indices to the value there


@dataclass(frozen=True)
class InlineTensor:
    """A tensor with no stage or buffer: the formula for an element is inlined into whatever reads it."""

    shape: tuple[Any, ...]
    dtype: str
    element: Element

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        return self.element(tuple(key) if isinstance(key, tuple | list) else (key,))


class Tensor(te.Tensor):
    """A `te` tensor whose shape holds a `Dim` for each size that has a range."""

    @property
    def shape(self) -> tuple[Any, ...]:
        return dims_of(self.buffer.shape)


Operand: TypeAlias = te.Tensor | InlineTensor


def placeholder(shape: Sizes, dtype: str, name: str) -> Tensor:
    return Tensor(te.placeholder(tuple(shape), dtype, name).buffer)


def stage(name: str, shape: Iterable[Any], element: Element) -> Any:
    """Return `te.compute` of a function that takes the indices as one tuple."""
    shape = tuple(shape)
    if any(size < 0 for size in shape):
        raise Error(f"its result would have the shape {shape}, but a size cannot be negative")
    return Tensor(te.compute(shape, lambda *at: element(at), name).buffer)


def filled(shape: Sizes, value: Any, dtype: str) -> InlineTensor:
    return InlineTensor(tuple(shape), dtype, lambda at: te.const(value, dtype))


def only(setting: Any) -> Any:
    """Return the number in a setting that is a number, or a list of one."""
    return np.array(setting, object).item()


def broadcast(x: Operand, at: Sequence[Any]) -> Any:
    """Return the element of `x` that NumPy's broadcasting puts at these indices."""
    return x[[0 if size == 1 else i for size, i in zip(x.shape, at[len(at) - x.ndim :])]]


def common_shape(*shapes: Sizes) -> tuple[Any, ...]:
    """Broadcast shapes as NumPy does. A dimension stretches only if it is 1 at every size."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    found = [list(dict.fromkeys(size for size in column if size != 1)) or [1] for column in columns]
    if any(len(sizes) > 1 for sizes in found):
        raise Mismatch(f"the shapes {' and '.join(str(tuple(shape)) for shape in shapes)} do not broadcast", *found)
    return tuple(size for (size,) in reversed(found))


def broadcast_to(x: Operand, shape: Sizes) -> InlineTensor:
    """Return `x` broadcast to exactly this shape."""
    if common_shape(x.shape, shape) != tuple(shape):
        raise Error(f"the shape {x.shape} does not broadcast to {tuple(shape)}")
    return InlineTensor(tuple(shape), x.dtype, lambda at: broadcast(x, at))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"there is no axis {axis} among {rank} dimensions")
    return int(axis) % rank


def axes_of(axes: Ints | int, rank: int) -> list[int]:
    return [axis_of(axis, rank) for axis in np.ravel(axes).tolist()]


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position + 1 :])


def clamped(index: Any, size: Any) -> Any:
    return te.min(te.max(index, 0), size - 1)


def flat_index(at: Sequence[Any], shape: Sizes) -> Any:
    return te.const(sum(i * math.prod(shape[dim + 1 :]) for dim, i in enumerate(at)), "int64")


def converted(x: Operand, dtype: str) -> InlineTensor:
    return InlineTensor(x.shape, dtype, lambda at: x[at].astype(dtype))


def widened(x: Any) -> Any:
    return converted(x, "float32") if getattr(x, "dtype", None) in dtypes.HALVES else x


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make an operator compute half floats in float32, and round only its first output, once."""

    @wraps(function)
    def wide(x: Operand, /, *others: Any, **attributes: Any) -> Any:
        result = function(widened(x), *map(widened, others), **attributes)
        first, *rest = result if isinstance(result, tuple) else (result,)
        if x.dtype not in dtypes.HALVES:
            return result
        return (stage("narrow", first.shape, lambda at: first[at].astype(x.dtype)), *rest)

    return wide
