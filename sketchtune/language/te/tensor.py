"""Tensors and variables. The graph is held by the loads themselves: each tensor's buffer knows its stage."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import Index, Size, Var
from sketchtune.ir.ops import as_index, exact_index
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body
from sketchtune.language.value import Array, Value, as_tuple, describe, dtype_name, shape_of, to_index


@dataclass(eq=False, repr=False)
class Stage:
    """The loop nests that compute some tensors from others."""

    inputs: tuple[Buffer, ...] = ()
    outputs: tuple[Buffer, ...] = ()
    body: Body = ()
    allocs: tuple[Buffer, ...] = ()  # buffers that are no tensor
    updated: tuple[Buffer, ...] = ()  # inputs that it overwrites
    layout_free: tuple[Buffer, ...] = ()
    serial: int = field(default_factory=count().__next__)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class TensorBuffer(Buffer):
    stage: Stage | None = None  # None for a placeholder


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class VariableBuffer(Buffer):
    """A `te.var`. It is loaded like a scalar argument until `create_prim_func` finds that it is a size."""

    size: Var = field(kw_only=True)


class Tensor(Array):
    """A placeholder or a computed tensor, with `name`, `shape`, `dtype` and `ndim`."""

    def __call__(self, *indices: Any) -> Any:
        return self[indices]

    def __getitem__(self, key: Any) -> Any:
        items = as_tuple(key)
        return _PartlyIndexed(self, items) if len(items) < self.ndim else super().__getitem__(items)


class _PartlyIndexed(Array):
    """The `A[i]` of `A[i][j]`."""

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        super().__init__(tensor.buffer)
        self._tensor, self._indices = tensor, indices

    def __getitem__(self, key: Any) -> Any:
        return self._tensor[self._indices + (key if isinstance(key, tuple) else (key,))]

    def _refuse(self, *_: object) -> Any:
        return Array.__getitem__(self, self._indices)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = _refuse


def placeholder(shape: Any, dtype: Any = None, name: str = "placeholder") -> Tensor:
    """An input, float32 unless stated."""
    dtype = "float32" if dtype is None else dtype_name(dtype)
    return Tensor(TensorBuffer(checked_name(name), shape_of(shape, to_size), dtype))


def var(name: str = "tindex", dtype: Any = "int32") -> Value:
    """A size to be fixed by `specialize`, or a scalar argument if it is in no shape and `create_prim_func` lists it."""
    size = Size(checked_name(name))
    return Value(Load(VariableBuffer(name, (), dtype_name(dtype), scalar=True, size=size), ()))


size_var = var


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise Error(f"a name must be a string, not {describe(name)}; pass it as name=")
    return name


def to_size(value: object) -> Index:
    """Convert a size in a shape or a range to an index, in which each `te.var` is a size variable."""
    index = to_index(value)
    return Resolve(sizes=[b for b in ops.loaded(index) if isinstance(b, VariableBuffer)]).index(index)


class Resolve(Rewrite):
    """Turns the loads of `sizes` into size variables, and the arithmetic around them back into index arithmetic."""

    def __init__(self, sizes: Iterable[VariableBuffer]) -> None:
        super().__init__()
        self.sizes: dict[Buffer, Index] = {buffer: buffer.size.index for buffer in sizes}

    def expr(self, expr: Expr) -> Expr:
        match expr:
            case Load(buffer) if buffer in self.sizes:
                return ops.cast(self.sizes[buffer], buffer.dtype)
            case Op("cast", (inner,), "index") if self.sizes:
                return as_index(self.expr(inner))
            case Op(name, args) if self.sizes and name in ops.COMPARISONS:
                a, b = map(self.expr, args)
                i, j = exact_index(a), exact_index(b)
                return ops.op(name, i, j) if i and j else ops.op(name, a, b)
        return super().expr(expr)
