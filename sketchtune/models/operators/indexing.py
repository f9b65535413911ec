"""Operators that read or replace elements as subscripts do, and the check of an index. Few have a name in ONNX."""

from collections.abc import Sequence
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.language import te
from sketchtune.language.value import Value, to_index
from sketchtune.models.dims import Mismatch, bounds, index_of, maximum
from sketchtune.models.operators.movement import slice_
from sketchtune.models.operators.operands import (
    Element,
    InlineTensor,
    Ints,
    Operand,
    axes_of,
    broadcast,
    clamped,
    common_shape,
    replaced,
    stage,
)
from sketchtune.models.operators.registry import operator


def indexed(x: Operand, /, *indices: Operand, dims: Ints, wraps: bool) -> Any:
    """Subscript some dimensions with tensors that broadcast together, as NumPy does.

    A negative index counts from the end if `wraps` is set, and is otherwise out of range.
    """
    shape, place = subscripts(x, indices, dims, wraps)
    return stage("gather", shape, lambda at: _checked(x, place(at)))


def subscripts(x: Operand, indices: Sequence[Operand], dims: Ints, wraps: bool) -> tuple[tuple[Any, ...], Element]:
    """Return the shape of what `indexed` picks, and a function from its indices to those in `x`."""
    chosen = common_shape(*(index.shape for index in indices))
    rest = [dim for dim in range(x.ndim) if dim not in dims]
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0  # where the chosen dimensions go
    sizes = [x.shape[dim] for dim in rest]

    def source(at: tuple[Any, ...]) -> Any:
        stop = first + len(chosen)
        places = dict(zip(rest, at[:first] + at[stop:]))
        for dim, index in zip(dims, indices):
            place = broadcast(index, at[first:stop])
            places[dim] = from_either_end(place, x.shape[dim]) if wraps else Value(to_index(place))
        return [places[dim] for dim in range(x.ndim)]

    return (*sizes[:first], *chosen, *sizes[first:]), source


def from_either_end(index: Any, size: Any) -> Any:
    index = Value(to_index(index))
    return te.Select(index < 0, index + size, index)


def taken_along(x: Operand, indices: Operand, /, *, axis: int) -> Any:
    """Pick elements along one axis, as `GatherElements` does, but take a negative index to be out of range."""
    return stage("gather", indices.shape, lambda at: _checked(x, replaced(at, axis, indices[at])))


def _checked(x: Operand, at: Sequence[Any]) -> Any:
    if isinstance(x, InlineTensor):  # a single number, which has no buffer to be out of
        return Value(ops.with_checks(x[at].expr, ops.bounds_checked(list(map(to_index, at)), x.shape)))
    return x[at]


def within(index: Any, extent: Any, value: Any) -> Any:
    """Return `value`, but make it an error of the call if an index from data is outside `range(extent)`."""
    place = to_index(index)
    if not place.terms and not 0 <= place.const < bounds(extent)[0]:  # no kernel would check it
        raise Error(f"the constant index {place} is out of bounds: it must be 0 to {extent - 1}")
    return Value(ops.with_checks(value.expr, [ops.index(ops.op("in_range", place, index_of(extent)))]))


def positions_in(table: Operand, first: Any, count: Any) -> Any:
    """Return `count` rows' numbers from `first` on. They are a stage, so that a call checks them against the table."""
    if bounds(first + count)[0] > bounds(table.shape[0])[1]:
        raise Error(f"{first + count} positions pass the end of a table of {table.shape[0]}; use shorter inputs")
    return stage("positions", (count,), lambda at: te.const(first + at[0], "int64"))


def strided(x: Operand, /, *, shape: Ints, starts: Ints, steps: Sequence[Ints]) -> Any:
    """Return an affine view: the index into dimension `d` of `x` is `starts[d]` plus the indices times `steps[d]`."""

    def element(at: tuple[Any, ...]) -> Any:
        return x[[sum((i * step for i, step in zip(at, row)), start) for start, row in zip(starts, steps)]]

    return stage("strided", shape, element)


def moving_slice(
    x: Operand, starts: Operand, /, axes: Ints | None = None, steps: Ints | None = None, *, spans: Sequence[Any]
) -> Any:
    """Slice as ONNX does, where a span is a pair of fixed bounds, or a length from one of `starts`.

    The shape cannot shrink, so a slice that would be cut short is an error of the call.
    """
    dims, steps = axes_of(range(len(spans)) if axes is None else axes, x.ndim), steps or [1] * len(spans)
    for position, (dim, span, step) in enumerate(zip(dims, spans, steps, strict=True)):
        if isinstance(span, tuple):
            x = slice_(x, span[:1], span[1:], [dim], [step])
        elif step < 1:
            raise Error("a negative step is not supported where the start depends on the model's inputs")
        else:
            x = _from(x, dim, Value(to_index(starts[position])), maximum(span, 0), step)
    return x


def _from(x: Operand, dim: int, start: Any, span: Any, step: int) -> Any:
    size, count = x.shape[dim], -(-span // step)
    if bounds(size - (count - 1) * step)[1] < 1:
        raise Error(f"a slice of {span} does not fit a dimension of {size}")
    first = te.Select(start + span < 0, start + size, start)  # one that ends at 0 or later does not wrap
    return stage(
        "slice", replaced(x.shape, dim, count), lambda at: _checked(x, replaced(at, dim, first + at[dim] * step))
    )


@operator("ReverseSequence")
def reverse_sequence(x: Operand, lengths: Operand, /, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    def element(at: tuple[Any, ...]) -> Any:
        time, length = at[time_axis], Value(to_index(lengths[at[batch_axis]]))
        source = clamped(te.Select(time < length, length - 1 - time, time), steps)
        return within(length, steps + 1, x[replaced(at, time_axis, source)])

    steps = x.shape[time_axis]
    if lengths.shape != (x.shape[batch_axis],):
        raise Mismatch(
            f"{lengths.shape} lengths do not fit an input of {x.shape}", (lengths.shape[0], x.shape[batch_axis])
        )
    return stage("reversed", x.shape, element)


def with_slice(x: Operand, part: Operand, /, *, axis: int, start: int, step: int) -> Any:
    """Return `x` with `part` in the place of its elements from `start` along one axis."""

    def element(at: tuple[Any, ...]) -> Any:
        offset = at[axis] - start
        is_inside = te.all(offset >= 0, offset < part.shape[axis] * step, offset % step == 0)
        return te.if_then_else(is_inside, part[replaced(at, axis, offset // step)], x[at])

    return stage("with_slice", x.shape, element)
