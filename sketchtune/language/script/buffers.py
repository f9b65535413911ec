"""Buffers as a script sees them: their elements, regions and flat memory."""

from collections.abc import Sequence
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Handle, Load, Region
from sketchtune.ir.index import ZERO, Index
from sketchtune.ir.rewrite import through_views
from sketchtune.ir.sizes import is_fixed, size_of
from sketchtune.language.script.forms import Directive, Intrinsic
from sketchtune.language.value import Array, Value, as_tuple, describe, extent_of, to_index


class ScriptBuffer(Array):
    def __getitem__(self, key: Any) -> Any:
        items = as_tuple(key)
        if len(items) == self.ndim and any(isinstance(item, slice) for item in items):
            return Slice(self.buffer, items)
        return super().__getitem__(items)

    @property
    def data(self) -> Handle:
        return Handle(self.buffer, "data")

    @property
    def strides(self) -> tuple[Value, ...]:
        steps = strides_of(self.buffer.base)
        return tuple(map(Value, steps[len(steps) - self.ndim :]))

    @property
    def elem_offset(self) -> Value:
        base, first = through_views(self.buffer, (ZERO,) * self.ndim)
        return Value(_position(first, base))

    def vload(self, begin: Any, dtype: Any = None) -> Any:
        if dtype not in (None, self.dtype):
            raise Error(f"vload can only read one {self.dtype} of {self.name}; for a vector, use a T.vectorized loop")
        return self[begin]

    def vstore(self, begin: Any, value: Any) -> Directive:
        return Directive("store", (self[begin], value))

    def access_ptr(self, access_mask: Any, ptr_type: Any = None, offset: Any = None, extent: Any = None) -> Any:
        mask = {1: "r", 2: "w", 3: "rw"}.get(access_mask, access_mask)
        if mask not in ("r", "w", "rw"):
            raise Error('the access mask is "r", "w" or "rw"')
        pointer = Handle(self.buffer, f'access_ptr("{mask}")')
        return pointer if offset is None else Intrinsic("pointer_offset")(pointer, offset, dtype="handle")


class Alias(ScriptBuffer):
    """A buffer that is declared on another's data. It only spells the elements of that `buffer` in another way."""

    def __init__(self, declared: Buffer, base: Buffer, offset: Index) -> None:
        super().__init__(declared)
        self.declared, self.buffer, self.offset = declared, base, offset

    def __getitem__(self, key: Any) -> Any:
        if isinstance(own := ScriptBuffer(self.declared)[key], Slice):
            return ScriptBuffer(self.buffer)  # which is enough for `T.reads` and `T.writes`
        return flat_element(self.data, Value(self.offset + _position(own.expr.indices, self.declared)))

    @property
    def shape(self) -> tuple[Any, ...]:
        return Array(self.declared).shape

    @property
    def strides(self) -> tuple[Value, ...]:
        return tuple(map(Value, strides_of(self.declared)))

    @property
    def elem_offset(self) -> Value:
        return Value(self.offset)


class Slice:
    """A subscript with `:` in it."""

    def __init__(self, buffer: Buffer, items: Sequence[Any]) -> None:
        self.buffer = buffer
        self.bounds: list[tuple[Index, Index]] = []
        for item, extent in zip(items, buffer.shape):
            if not isinstance(item, slice):
                self.bounds.append((to_index(item), to_index(item) + 1))
            elif item.step is None:
                start = ZERO if item.start is None else to_index(item.start)
                self.bounds.append((start, size_of(extent) if item.stop is None else to_index(item.stop)))
            else:
                raise Error("a region has no step; write it as start:stop")


def region_of(value: object, *, exact: bool = False) -> Region:
    """The region of a buffer, element or slice. A varying size is refused if `exact`, else widened to the extent."""
    match value:
        case Value(expr=Load(buffer, indices)):
            return Region(buffer, indices, (1,) * len(indices))
        case ScriptBuffer(buffer=buffer):
            return Region.whole(buffer)
        case Slice(buffer=buffer):
            spans = []
            for (start, stop), extent in zip(value.bounds, buffer.shape):
                spans.append((start, extent_of(stop - start)) if exact or is_fixed(stop - start) else (ZERO, extent))
            return Region(buffer, tuple(start for start, _ in spans), tuple(size for _, size in spans))
    raise Error(f"expected a region of a buffer, such as A[i, 0:16], not {describe(value)}")


def strides_of(buffer: Buffer) -> list[Index]:
    if buffer.strides:
        return list(map(Index, buffer.strides))
    strides = [Index(1)]
    for extent in reversed(buffer.shape):
        strides.append(ops.index(ops.op("mul", strides[-1], size_of(extent))))
    return strides[-2::-1]


def _position(indices: Sequence[Index], buffer: Buffer) -> Index:
    return sum((ops.index(ops.op("mul", *pair)) for pair in zip(indices, strides_of(buffer))), ZERO)


def memory_of(data: object) -> Buffer:
    """The buffer behind a pointer: `A.data`, or what `T.allocate` gave."""
    if not (isinstance(data, ScriptBuffer) or (isinstance(data, Handle) and data.suffix == "data")):
        raise Error(f"flat access needs the memory of a buffer, such as A.data, not {describe(data)}")
    return data.buffer.base


def flat_element(data: object, position: object) -> Value:
    """`A.data[position]`, as an element with an index for each dimension."""
    buffer, rest = memory_of(data), to_index(position)
    strides, indices = strides_of(buffer), [ZERO] * len(buffer.shape)
    dims = [dim for dim, extent in enumerate(buffer.shape) if extent != 1] or list(range(len(indices)))[-1:]
    if not dims and rest != ZERO:
        raise Error(f"{buffer.name} has one element, at position 0")
    for dim in sorted(dims, key=lambda dim: -buffer.strides[dim] if buffer.strides else dim):
        indices[dim], rest = (ops.index(ops.op(name, rest, strides[dim])) for name in ("floordiv", "floormod"))
    return Value(Load(buffer, tuple(indices)))
