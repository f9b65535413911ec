"""Operators that write elements at indices from data. An index that is out of range is an error of the call."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.language.value import Value, to_index
from sketchtune.models.dims import Mismatch, bounds
from sketchtune.models.operators.elementwise import cast
from sketchtune.models.operators.indexing import from_either_end, subscripts, within
from sketchtune.models.operators.loops import Loops, assign, over
from sketchtune.models.operators.movement import reshaped
from sketchtune.models.operators.operands import (
    InlineTensor,
    Ints,
    Operand,
    Sizes,
    axis_of,
    broadcast_to,
    converted,
    filled,
    only,
    replaced,
    stage,
    widened,
)
from sketchtune.models.operators.registry import operator

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
Place: TypeAlias = Callable[[tuple[Any, ...]], Sequence[Any]]  # from an update's indices to those of its target

_COMBINED: dict[str, Callable[[Any, Any], Any]] = {
    "none": lambda old, new: new,
    "add": lambda old, new: old | new if old.dtype == "bool" else old + new,
    "mul": lambda old, new: old & new if old.dtype == "bool" else old * new,
    "max": te.max,
    "min": te.min,
}


def scattered(x: Operand, updates: Operand, place: Place, reduction: Reduction = "none") -> Any:
    """Return `x` with each update combined into its place. Of several that replace one element, the last stays."""
    if 0 in updates.shape:
        return x
    if reduction == "mean":
        return _mean(x, updates, place)
    first, later = (x, updates) if reduction == "none" else (widened(x), widened(updates))
    loops, combined = Loops(), _COMBINED[reduction]
    result = loops.output("scatter", x.shape, first.dtype)
    loops.finish(
        over(x.shape, lambda at: [assign(result[at], first[at])]),
        over(updates.shape, lambda at: [assign(old := result[*place(at)], combined(old, later[at]))]),
    )
    return cast(result, to=x.dtype)


def _mean(x: Operand, updates: Operand, place: Place) -> Any:
    """Return the mean of each element and its updates. Integers are divided one by one, so that no total overflows."""
    counts = scattered(filled(x.shape, 1, "int64"), filled(updates.shape, 1, "int64"), place, "add")

    def total(term: Callable[[Any, Any], Any], dtype: str) -> Any:
        def terms(source: Operand, target: Place) -> InlineTensor:
            wide = converted(source, dtype)
            return InlineTensor(source.shape, dtype, lambda at: term(wide[at], counts[*target(at)].astype(dtype)))

        return scattered(terms(x, lambda at: at), terms(updates, place), place, "add")

    if dtypes.is_float(x.dtype):
        sums = total(lambda value, count: value, "float64")
        return stage("mean", x.shape, lambda at: (sums[at] / counts[at]).astype(x.dtype))
    dtype = "uint64" if x.dtype == "uint64" else "int64"
    wholes, rests = total(te.floordiv, dtype), total(te.floormod, dtype)
    return stage("mean", x.shape, lambda at: (wholes[at] + rests[at] // counts[at].astype(dtype)).astype(x.dtype))


def put_along(x: Operand, indices: Operand, updates: Operand, /, *, axis: int, reduction: Reduction) -> Any:
    """Write where `taken_along` reads. The updates may be larger than the indices."""
    used = InlineTensor(indices.shape, updates.dtype, updates.__getitem__)
    return scattered(x, used, lambda at: replaced(at, axis, indices[at]), reduction)


def put_at(x: Operand, updates: Operand, /, *indices: Operand, dims: Ints, wraps: bool, reduction: Reduction) -> Any:
    """Write where `indexed` reads. The updates broadcast."""
    shape, place = subscripts(x, indices, dims, wraps)
    return scattered(x, broadcast_to(updates, shape), place, reduction)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Operand, indices: Operand, updates: Operand, /, *, axis: int = 0, reduction: Reduction = "none"
) -> Any:
    dim = axis_of(axis, x.ndim)
    _require_shape(updates, indices.shape)
    if any(own > size for own, size in zip(replaced(indices.shape, dim), replaced(x.shape, dim), strict=True)):
        raise Error(f"indices of shape {indices.shape} reach past the data, of shape {x.shape}")
    return scattered(x, updates, lambda at: replaced(at, dim, from_either_end(indices[at], x.shape[dim])), reduction)


@operator("ScatterND")
def scatter_nd(x: Operand, indices: Operand, updates: Operand, /, *, reduction: Reduction = "none") -> Any:
    *outer, depth = indices.shape
    _require_shape(updates, (*outer, *x.shape[depth:]))

    def place(at: tuple[Any, ...]) -> Any:
        chosen = (from_either_end(indices[*at[: len(outer)], dim], x.shape[dim]) for dim in range(depth))
        return *chosen, *at[len(outer) :]

    return scattered(x, updates, place, reduction)


@operator("MaxUnpool")
def max_unpool(
    x: Operand,
    indices: Operand,
    /,
    output_shape: Sizes = (),
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    rank = x.ndim - 2
    _require_shape(x, indices.shape)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    windows = zip(x.shape[2:], strides, kernel_shape, pads[:rank], pads[rank:], strict=True)
    shape = output_shape or (*x.shape[:2], *((n - 1) * step + taps - a - b for n, step, taps, a, b in windows))
    return reshaped(scattered(filled([math.prod(shape)], 0, x.dtype), x, lambda at: [indices[at]]), shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Operand,
    update: Operand,
    starts: Operand | None = None,
    /,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Any:
    """Replace a run of each row's positions. That is a formula: an element knows whether it lies in the run."""
    dim = axis_of(axis, cache.ndim)
    room, count = cache.shape[dim], update.shape[dim]
    _require_shape(update, replaced(cache.shape, dim, count))
    if bounds(room - count)[0] < 0:
        raise Error(f"an update of {count} positions may not fit a cache of {room}")

    def element(at: tuple[Any, ...]) -> Any:
        start = 0 if starts is None else Value(to_index(starts[at[0]]))
        offset = (at[dim] - start) % room if mode == "circular" else at[dim] - start
        value = te.if_then_else(te.all(offset >= 0, offset < count), update[replaced(at, dim, offset)], cache[at])
        return value if mode == "circular" else within(start, room - count + 1, value)

    return stage("scatter", cache.shape, element)


@operator("OneHot")
def one_hot(indices: Operand, /, depth: Any, values: Sequence[Any], *, axis: int = -1, dtype: str) -> Any:
    """An index that is out of range gives a row of the first value. An importer gives `dtype`, that of the values."""
    dim, depth = axis_of(axis, indices.ndim + 1), only(depth)
    depth, (off, on) = int(depth) if isinstance(depth, float) else depth, (te.const(value, dtype) for value in values)

    def element(at: tuple[Any, ...]) -> Any:
        index = indices[replaced(at, dim)].astype("int64")
        return te.Select(te.any(index == at[dim], index == at[dim] - depth), on, off)

    return stage("one_hot", (*indices.shape[:dim], depth, *indices.shape[dim:]), element)


def _require_shape(updates: Operand, shape: Sizes) -> None:
    if updates.shape != tuple(shape):
        raise Mismatch(
            f"the updates must have the shape {tuple(shape)}, not {updates.shape}", *zip(updates.shape, shape)
        )
