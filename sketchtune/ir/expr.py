"""Expression nodes and the buffers they load from. Build them with `ops`, which keeps them typed and folded."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from sketchtune.ir import dtypes
from sketchtune.ir.index import ZERO, Index


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """An array. Buffers are told apart by identity; the name is a hint for the printer."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    scope: str = "global"
    strides: tuple[int, ...] | None = None  # in elements; None is row-major and dense
    scalar: bool = False  # a parameter of rank 0 that is written `alpha: T.float32` and passed as a number
    window: Region | None = None  # set on a view: the part of another buffer whose last dimensions it shows
    # Set on a parameter that is padded to `shape`: the array's real extents. Loads beyond give 0, and stores are lost.
    sizes: tuple[Index, ...] | None = None

    @property
    def base(self) -> Buffer:
        """The real buffer behind a view, or this buffer if it is no view."""
        return self.window.buffer.base if self.window else self

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.dtype)

    @property
    def nbytes(self) -> int:
        """The size of its elements, without the gaps that strides may leave."""
        return prod(self.shape) * self.itemsize

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Region:
    """A box of elements: in each dimension a start and a constant size."""

    buffer: Buffer
    starts: tuple[Index, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def whole(buffer: Buffer) -> Region:
        return Region(buffer, (ZERO,) * len(buffer.shape), buffer.shape)


@dataclass(frozen=True, slots=True, eq=False)
class Const:
    value: bool | int | float
    dtype: str

    def __eq__(self, other: object) -> bool:
        # By spelling, so that NaN equals itself and -0.0 differs from 0.0.
        return isinstance(other, Const) and (repr(self.value), self.dtype) == (repr(other.value), other.dtype)

    def __hash__(self) -> int:
        return hash((repr(self.value), self.dtype))


@dataclass(frozen=True, slots=True)
class Load:
    buffer: Buffer
    indices: tuple[Index, ...]

    @property
    def dtype(self) -> str:
        return self.buffer.dtype


@dataclass(frozen=True, slots=True)
class Op:
    """One of `ops.OPERATORS` applied to arguments. They all have one type, except for the condition of a choice."""

    name: str
    args: tuple[Expr, ...]
    dtype: str


@dataclass(frozen=True, slots=True)
class Handle:
    """A buffer that is passed to an unknown intrinsic: `A.data`, `A.elem_offset`, `A.access_ptr("r")`."""

    buffer: Buffer
    suffix: str  # what is printed after the dot


@dataclass(frozen=True, slots=True)
class Extern:
    """A call of an intrinsic that we do not know. It parses and prints, and is refused when built."""

    name: str
    args: tuple[Expr | Handle | str, ...]
    dtype: str


# An expression of dtype "index" is always an `Index`; an `Op` of that dtype occurs only as one of its atoms.
Expr: TypeAlias = Index | Const | Load | Op | Extern
