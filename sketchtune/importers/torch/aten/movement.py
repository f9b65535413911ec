"""Operators that only move elements, or make them from nothing. Sizes are those that PyTorch infers for the result."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from sketchtune.errors import Error
from sketchtune.importers.torch.aten.registry import TRANSLATIONS, axis, translates
from sketchtune.importers.torch.tensors import is_dense, memory_order
from sketchtune.importers.torch.terms import Emitter, Term
from sketchtune.ir import dtypes
from sketchtune.models.dims import maximum
from sketchtune.models.operators.indexing import indexed, strided, taken_along, with_slice
from sketchtune.models.operators.operands import replaced


@translates("alias clone detach lift_fresh_copy _to_copy")
def same_values(g: Emitter, x: Term, *dtype: Any, **form: Any) -> Term:
    return x


TRANSLATIONS[torch.ops.prims.convert_element_type.default] = same_values


@translates("view _unsafe_view _reshape_alias squeeze squeeze.dim squeeze.dims unsqueeze")
def reshape(g: Emitter, x: Term, *sizes: Any) -> Term:
    return g.reshape(x, g.shape)


@translates("expand")
def expand(g: Emitter, x: Term, sizes: Any, *, implicit: bool = False) -> Term:
    return g.expand(x, g.shape)


@translates("copy")
def copy(g: Emitter, destination: Term, source: Term, non_blocking: bool = False) -> Term:
    return g.expand(source, g.shape)


@translates("full fill.Scalar fill.Tensor full_like")
def full(g: Emitter, like: Any, value: Any, **form: Any) -> Term:
    return g.expand(g.cast(value, g.dtype), g.shape)


@translates("new_full")
def new_full(g: Emitter, like: Term, sizes: Any, value: Any, **form: Any) -> Term:
    return full(g, like, value)


translates("scalar_tensor")(lambda g, value, **form: full(g, None, value))
translates("zeros zeros_like new_zeros zero")(lambda g, *like, **form: full(g, None, 0))
translates("ones ones_like new_ones")(lambda g, *like, **form: full(g, None, 1))


@translates("arange.start arange.start_step")
def arange(g: Emitter, start: Any, end: Any, step: Any = 1, **form: Any) -> Term:
    counts = g("Range", start=0, limit=g.shape[0], delta=1)
    return g("Add", g("Mul", g.cast(counts, "float64" if dtypes.is_float(g.dtype) else "int64"), step), start)


translates("arange")(lambda g, end, **form: arange(g, 0, end))


@translates("permute")
def permute(g: Emitter, x: Term, dims: Sequence[int]) -> Term:
    return g.permute(x, [axis(dim, x.ndim) for dim in dims])


@translates("transpose.int t")
def transpose(g: Emitter, x: Term, first: int = 0, second: int = -1) -> Term:
    first, second = axis(first, x.ndim), axis(second, x.ndim)
    return g.permute(x, [{first: second, second: first}.get(dim, dim) for dim in range(x.ndim)])


@translates("slice.Tensor")
def slice_(g: Emitter, x: Term, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Term:
    return _sliced(g, x, dim, _from_start(start, x.shape[dim]), g.shape[dim], step)


@translates("select.int")
def select(g: Emitter, x: Term, dim: int, index: Any) -> Term:
    return g.reshape(_sliced(g, x, dim, _from_start(index, x.shape[dim]), 1), g.shape)


@translates("split_with_sizes")
def split_with_sizes(g: Emitter, x: Term, sizes: Sequence[Any], dim: int = 0) -> list[Term]:
    return [_sliced(g, x, dim, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]


def _sliced(g: Emitter, x: Term, dim: int, start: Any, count: Any, step: int = 1) -> Term:
    if count == x.shape[dim]:
        return x
    return _along(g, x, axis(dim, x.ndim), start, count, step)


def _along(g: Emitter, x: Term, dim: int, start: Any, count: Any, step: int) -> Term:
    steps = np.diag(replaced([1] * x.ndim, dim, step)).tolist()
    return g(strided, x, shape=replaced(x.shape, dim, count), starts=replaced([0] * x.ndim, dim, start), steps=steps)


def _from_start(index: Any, size: Any) -> Any:
    return 0 if index is None else maximum(index + size, 0) if index < 0 else index


@translates("flip")
def flip(g: Emitter, x: Term, dims: Sequence[int]) -> Term:
    for dim in dims if x.ndim else ():
        x = _along(g, x, axis(dim, x.ndim), x.shape[dim] - 1, x.shape[dim], -1)
    return x


@translates("diagonal")
def diagonal(g: Emitter, x: Term, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Term:
    starts = {axis(dim1, x.ndim): max(-offset, 0), axis(dim2, x.ndim): max(offset, 0)}
    rest, unit = [dim for dim in range(x.ndim) if dim not in starts], np.eye(x.ndim - 1, dtype=int).tolist()
    steps = [unit[-1 if dim in starts else rest.index(dim)] for dim in range(x.ndim)]
    return g(strided, x, shape=g.shape, starts=[starts.get(dim, 0) for dim in range(x.ndim)], steps=steps)


@translates("unfold")
def unfold(g: Emitter, x: Term, dimension: int, size: int, step: int) -> Term:
    steps = np.eye(x.ndim, x.ndim + 1, dtype=int)
    if x.ndim:
        steps[dimension, [axis(dimension, x.ndim), -1]] = step, 1
    return g(strided, x, shape=g.shape, starts=[0] * x.ndim, steps=steps.tolist())


@translates("as_strided")
def as_strided(g: Emitter, x: Term, sizes: Sequence[Any], strides: Sequence[Any], offset: Any = None) -> Term:
    start, count = offset or 0, math.prod(x.shape)
    if not is_dense(g.source) or start + sum((size - 1) * stride for size, stride in zip(sizes, strides)) >= count:
        raise Error("it reads memory beyond its operand's elements")
    memory = g.reshape(g.permute(x, memory_order(g.source)), [count])
    return g(strided, memory, shape=g.shape, starts=[start], steps=[list(strides)])


@translates("repeat")
def repeat(g: Emitter, x: Term, repeats: Sequence[Any]) -> Term:
    return g("Tile", g.reshape(x, (1,) * (len(repeats) - x.ndim) + x.shape), repeats=list(repeats))


@translates("roll")
def roll(g: Emitter, x: Term, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Term:
    x = x if dims and x.ndim else g.reshape(x, [math.prod(x.shape)])
    for shift, dim in zip(shifts, dims or [0]):
        if moved := shift % (size := x.shape[dim]):
            x = g("Concat", _sliced(g, x, dim, size - moved, moved), _sliced(g, x, dim, 0, size - moved), axis=dim)
    return g.reshape(x, g.shape)


@translates("cat")
def concatenate(g: Emitter, tensors: Sequence[Term], dim: int = 0) -> Term:
    return g("Concat", *(g.cast(x, g.dtype) for x in tensors if 0 not in x.shape), axis=dim)


@translates("slice_scatter")
def slice_scatter(
    g: Emitter, x: Term, part: Term, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Term:
    if part.shape == x.shape:
        return part
    start = _from_start(start, x.shape[dim])
    return g(with_slice, x, g.cast(part, x.dtype), axis=axis(dim, x.ndim), start=start, step=step)


@translates("select_scatter")
def select_scatter(g: Emitter, x: Term, part: Term, dim: int, index: Any) -> Term:
    return slice_scatter(g, x, g.reshape(part, replaced(x.shape, axis(dim, x.ndim), 1)), dim, index)


@translates("constant_pad_nd")
def pad(g: Emitter, x: Term, pads: Sequence[Any], value: Any = 0, mode: str = "constant") -> Term:
    axes = [x.ndim - 1 - dim for dim in range(len(pads) // 2)]
    if mode != "constant" and any(size < 0 for size in pads):
        raise Error("it crops as well as pads")
    return g("Pad", x, pads=[*pads[::2], *pads[1::2]], value=value, axes=axes, mode=mode)


for _rank in "123":
    translates(f"reflection_pad{_rank}d")(lambda g, x, pads: pad(g, x, pads, mode="reflect"))
    translates(f"replication_pad{_rank}d")(lambda g, x, pads: pad(g, x, pads, mode="edge"))
translates("tril")(lambda g, x, diagonal=0: g("Trilu", x, k=diagonal, upper=0))
translates("triu")(lambda g, x, diagonal=0: g("Trilu", x, k=diagonal, upper=1))


@translates("embedding")
def embedding(g: Emitter, weight: Term, indices: Term, *for_training: Any) -> Term:
    return g(indexed, weight, indices, dims=[0], wraps=False)


@translates("index_select")
def index_select(g: Emitter, x: Term, dim: int, index: Term) -> Term:
    picked = g(indexed, g.reshape(x, x.shape or [1]), index, dims=[axis(dim, x.ndim)], wraps=False)
    return g.reshape(picked, g.shape)


@translates("index.Tensor _unsafe_index.Tensor")
def index(g: Emitter, x: Term, indices: Sequence[Term | None]) -> Term:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in given.values()):
        raise Error("it is indexed by a mask")
    return g(indexed, x, *given.values(), dims=list(given), wraps=True)


@translates("gather")
def gather(g: Emitter, x: Term, dim: int, index: Term, *, sparse_grad: bool = False) -> Term:
    x, index = (g.reshape(each, each.shape or [1]) for each in (x, index))
    return g.reshape(g(taken_along, x, index, axis=axis(dim, x.ndim)), g.shape)
