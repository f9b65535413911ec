"""Operators that only move elements. Most are one load at an index that is computed, which fusion can see through."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.language import te
from sketchtune.language.value import Value, to_index
from sketchtune.models.dims import (
    Dim,
    Mismatch,
    Undecided,
    bounds,
    extents_of,
    is_equal,
    is_ranged,
    maximum,
    minimum,
    reshaped_element,
)
from sketchtune.models.operators.operands import (
    InlineTensor,
    Ints,
    Operand,
    Sizes,
    axes_of,
    axis_of,
    broadcast,
    common_shape,
    only,
    replaced,
    stage,
)
from sketchtune.models.operators.registry import operator


@operator("Identity")
def identity(x: Operand, /) -> Operand:
    return x


@operator("Dropout")
def dropout(x: Operand, /, ratio: float = 0.5, training_mode: Literal[False] = False, *, seed: int = 0) -> Any:
    return x, stage("kept", x.shape, lambda at: True)


@operator("Reshape")
def reshape(x: Operand, /, shape: Sizes, *, allowzero: int = 0) -> Any:
    sizes = [x.shape[dim] if size == 0 and not allowzero else size for dim, size in enumerate(shape)]
    if sizes.count(-1) == 1 and (others := -math.prod(sizes)) != 0:
        for dim, size in enumerate(() if allowzero else sizes):
            if isinstance(size, Dim) and bounds(size)[0] == 0 and x.shape[dim : dim + 1] != (size,):
                raise Undecided(f"whether {size} is 0, which stands for the input's size,", size)
        sizes[sizes.index(-1)] = math.prod(x.shape) // others
    return reshaped(x, sizes)


@operator("Flatten")
def flatten(x: Operand, /, *, axis: int = 1) -> Any:
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Operand, /, axes: Ints | None = None) -> Any:
    gone = [dim for dim, size in enumerate(x.shape) if is_equal(size, 1)] if axes is None else axes_of(axes, x.ndim)
    return reshaped(x, [size for dim, size in enumerate(x.shape) if dim not in gone])


@operator("Unsqueeze")
def unsqueeze(x: Operand, /, axes: Ints) -> Any:
    rank, sizes = x.ndim + np.size(axes), iter(x.shape)
    new = axes_of(axes, rank)
    return reshaped(x, [1 if dim in new else next(sizes) for dim in range(rank)])


def reshaped(x: Operand, shape: Sizes) -> Any:
    old, new = math.prod(x.shape), math.prod(shape)
    if old != new or any(size < 0 for size in shape):
        advice = "" if is_ranged((*x.shape, *shape)) else "; the model may be fixed to other input sizes"
        raise Mismatch(f"the shape {x.shape} cannot become {tuple(shape)}{advice}", (old, new))

    def element(at: tuple[Any, ...]) -> Any:
        return x[list(map(Value, reshaped_element(list(map(to_index, at)), shape, x.shape)))]

    return x if tuple(shape) == x.shape else stage("reshape", shape, element)


@operator("Transpose")
def transpose(x: Operand, /, *, perm: Ints | None = None) -> Any:
    order = list(reversed(range(x.ndim)) if perm is None else perm)
    if order == list(range(x.ndim)):
        return x
    return stage("transpose", (x.shape[dim] for dim in order), lambda at: x[[at[dim] for dim in np.argsort(order)]])


@operator("DepthToSpace")
def depth_to_space(x: Operand, /, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (n, c, h, w), b = x.shape, blocksize
    parts, order = ((b, b, c // b**2), (3, 4, 1, 5, 2)) if mode == "DCR" else ((c // b**2, b, b), (1, 4, 2, 5, 3))
    return reshaped(transpose(reshaped(x, (n, *parts, h, w)), perm=(0, *order)), (n, c // b**2, h * b, w * b))


@operator("SpaceToDepth")
def space_to_depth(x: Operand, /, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = transpose(reshaped(x, (n, c, h // b, b, w // b, b)), perm=order)
    return reshaped(blocks, (n, c * b**2, h // b, w // b))


@operator("Expand")
def expand(x: Operand, /, shape: Sizes) -> Any:
    whole = common_shape(x.shape, shape)
    return x if whole == x.shape else stage("expand", whole, lambda at: broadcast(x, at))


@operator("Tile")
def tile(x: Operand, /, repeats: Sizes) -> Any:
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return stage("tile", shape, lambda at: x[[i if n == 1 else i % size for i, size, n in zip(at, x.shape, repeats)]])


class _Span(NamedTuple):
    """The elements that a slice keeps of one dimension."""

    start: Any
    length: Any
    step: int = 1


def _span(size: Any, start: Any, end: Any, step: int) -> _Span:
    """Resolve a slice's bounds as ONNX does. Unlike in Python, one that goes backward never starts before 0."""
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        start, end = maximum(start, 0), minimum(end, size)
    else:
        start, end = minimum(maximum(start, 0), size - 1), maximum(end, -1)
    length = maximum(-((start - end) // step), 0)
    return _Span(0, 0) if length == 0 else _Span(start, length, 1 if length == 1 else step)


@operator("Slice")
def slice_(x: Operand, /, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None) -> Any:
    dims = axes_of(range(len(starts)) if axes is None else axes, x.ndim)
    given = zip(dims, starts, ends, steps or [1] * len(starts), strict=True)
    return _sliced(x, {dim: _span(x.shape[dim], start, end, int(step)) for dim, start, end, step in given})


@operator("Split")
def split(
    x: Operand, /, split: Sizes | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> Any:
    size = x.shape[dim := axis_of(axis, x.ndim)]
    if split and (sum(split) != size or any(part < 0 for part in split)):
        raise Mismatch(f"a dimension of {size} cannot be split into {list(split)}", (size, sum(split)))
    ends = [0, *accumulate(split or [-(-size // outputs)] * outputs)]
    return tuple(_sliced(x, {dim: _span(size, start, end, 1)}) for start, end in pairwise(ends))


def _sliced(x: Operand, spans: Mapping[int, _Span]) -> Any:
    whole = [_Span(0, size) for size in x.shape]
    if (kept := [spans.get(dim, span) for dim, span in enumerate(whole)]) == whole:
        return x
    return stage("slice", (p.length for p in kept), lambda at: x[[i * p.step + p.start for p, i in zip(kept, at)]])


@operator("Concat")
def concat(*inputs: Operand, axis: int) -> Any:
    dim = axis_of(axis, inputs[0].ndim)
    if len(others := dict.fromkeys(replaced(x.shape, dim) for x in inputs)) > 1:
        raise Mismatch(f"the shapes {' and '.join(str(x.shape) for x in inputs)} cannot be joined", *zip(*others))
    parts = [x for x in inputs if x.shape[dim] != 0] or inputs[:1]
    starts = [0, *accumulate(x.shape[dim] for x in parts)]

    def element(at: tuple[Any, ...], first: int = 0, stop: int = len(parts)) -> Any:
        if stop - first == 1:
            return parts[first][replaced(at, dim, at[dim] - starts[first])]
        middle = (first + stop) // 2
        return te.if_then_else(at[dim] < starts[middle], element(at, first, middle), element(at, middle, stop))

    return parts[0] if len(parts) == 1 else stage("concat", replaced(inputs[0].shape, dim, starts[-1]), element)


@operator("Pad")
def pad(
    x: Operand,
    /,
    pads: Sizes,
    value: Any = 0,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Any:
    before, after = [0] * x.ndim, [0] * x.ndim
    dims = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    for dim, first, last in zip(dims, pads[: len(dims)], pads[len(dims) :], strict=True):
        before[dim], after[dim] = first, last
    if mode == "constant":
        return padded(x, before, after, only(value) if np.size(np.array(value, object)) else 0)

    def source(i: Any, size: Any, first: Any, last: Any) -> Any:
        if is_ranged([size]) and first == last == 0:
            return i
        i, start = i - maximum(first, 0), maximum(-first, 0)
        size = size + minimum(first, 0) + minimum(last, 0)  # cropping comes first
        if is_ranged([size]) and size < 1:
            raise Error(f"there is nothing to pad with in a dimension of {size}")
        if mode == "edge" or size == 1 or bounds(maximum(first, last))[1] <= 0:
            return start + te.min(te.max(i, 0), size - 1)
        if mode == "reflect" and is_ranged([size]) and bounds(size - maximum(first, last))[0] > 0:
            return start + size - 1 - abs(abs(i) - (size - 1))  # one reflection needs no division by the size
        return start + (i % size if mode == "wrap" else size - 1 - abs(i % (2 * size - 2) - (size - 1)))

    shape = map(sum, zip(x.shape, before, after))
    return stage("pad", shape, lambda at: x[list(map(source, at, x.shape, before, after))])


def padded(x: Operand, before: Sizes, after: Sizes, fill: Any) -> Any:
    """Return `x` with `before` and `after` elements of `fill` around each dimension. A negative number crops."""

    def element(at: tuple[Any, ...]) -> Any:
        sides = []
        for i, size, first, last in zip(at, x.shape, before, after):
            sides += [i >= first] * (bounds(first)[1] > 0) + [i < first + size] * (bounds(last)[1] > 0)
        return te.if_then_else(te.all(*sides), x[[i - start for i, start in zip(at, before)]], te.const(fill, x.dtype))

    is_padded = any(amount != 0 for amount in (*before, *after))
    return stage("pad", map(sum, zip(x.shape, before, after)), element) if is_padded else x


@operator("Trilu")
def trilu(x: Operand, /, k: Any = 0, *, upper: int = 1) -> Any:
    diagonal, zero = only(k), te.const(0, x.dtype)

    def element(at: tuple[Any, ...]) -> Any:
        offset = at[-1] - at[-2]
        return te.Select(offset >= diagonal if upper else offset <= diagonal, x[at], zero)

    return stage("trilu", x.shape, element)


def _picked(x: Operand, at: Sequence[Any], chosen: Mapping[int, Any]) -> Any:
    """Return `x[at]` with indices from data in the `chosen` dimensions. A negative index counts from the end."""
    indices = list(at)
    for dim, index in chosen.items():
        index = Value(place := to_index(index))
        least, _ = bounds(size := x.shape[dim])
        if isinstance(size, Dim) and not place.terms and not -least <= place.const < least:  # no kernel would check it
            raise Error(f"the index {place} is outside a dimension of {size} if that is {least}; raise its range")
        indices[dim] = te.Select(index < 0, index + size, index)
    if isinstance(x, InlineTensor):  # a single number, which has no buffer to be out of
        return Value(
            ops.with_checks(x[indices].expr, ops.bounds_checked(list(map(to_index, indices)), extents_of(x.shape)))
        )
    return x[indices]


@operator("Gather")
def gather(x: Operand, indices: Operand, /, *, axis: int = 0) -> Any:
    stop = (dim := axis_of(axis, x.ndim)) + indices.ndim
    shape = replaced(x.shape, dim, *indices.shape)
    return stage("gather", shape, lambda at: _picked(x, (*at[:dim], 0, *at[stop:]), {dim: indices[at[dim:stop]]}))


@operator("GatherElements")
def gather_elements(x: Operand, indices: Operand, /, *, axis: int = 0) -> Any:
    dim = axis_of(axis, x.ndim)
    if any(own > size for own, size in zip(replaced(indices.shape, dim), replaced(x.shape, dim), strict=True)):
        raise Error(f"indices of shape {indices.shape} reach past the data, of shape {x.shape}")
    return stage("gather", indices.shape, lambda at: _picked(x, at, {dim: indices[at]}))


@operator("GatherND")
def gather_nd(x: Operand, indices: Operand, /, *, batch_dims: int = 0) -> Any:
    *outer, depth = indices.shape
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        pairs = zip(x.shape[:batch_dims], indices.shape)
        raise Mismatch(f"the shapes {x.shape} and {indices.shape} do not have the same batch", *pairs)

    def element(at: tuple[Any, ...]) -> Any:
        chosen = {batch_dims + dim: indices[*at[: len(outer)], dim] for dim in range(depth)}
        return _picked(x, (*at[:batch_dims], *[0] * depth, *at[len(outer) :]), chosen)

    return stage("gather", (*outer, *x.shape[batch_dims + depth :]), element)
