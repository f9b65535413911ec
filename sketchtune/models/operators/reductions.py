"""Operators that reduce over some axes."""

import math
from collections.abc import Callable
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.models.dims import bounds
from sketchtune.models.operators.movement import reshaped
from sketchtune.models.operators.operands import (
    Element,
    Ints,
    Operand,
    axes_of,
    axis_of,
    converted,
    in_float32,
    only,
    replaced,
    stage,
)
from sketchtune.models.operators.registry import operator

_product = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype), "product")


def reduced(name: str, reducer: Any, x: Operand, dims: Ints, keepdims: int = 0, term: Element | None = None) -> Any:
    """Reduce `x`, or a `term` for each of its elements, over `dims`. Those are dropped, or kept with a size of 1."""
    over = {dim: te.reduce_axis((0, x.shape[dim]), "k") for dim in sorted(dims)}
    kept = [dim for dim in range(x.ndim) if keepdims or dim not in over]

    def element(at: tuple[Any, ...]) -> Any:
        indices = dict(zip(kept, at)) | over
        value = (term or x.__getitem__)(tuple(indices[dim] for dim in range(x.ndim)))
        return reducer(value, list(over.values())) if over else value

    return stage(name, (1 if dim in over else x.shape[dim] for dim in kept), element)


def outside(dims: Ints, at: tuple[Any, ...]) -> list[Any]:
    """Return the indices without those in `dims`, which is where a reduction over `dims` puts that element."""
    return [i for dim, i in enumerate(at) if dim not in dims]


def mean(x: Operand, dims: Ints, keepdims: int) -> Any:
    """Return the mean over `dims`. It is summed in 64 bits, so that the mean of equal numbers is that number."""
    count = math.prod(x.shape[dim] for dim in dims)
    if x.dtype in ("int64", "uint64") and count != 0:
        return _wide_mean(x, dims, keepdims, count)
    total = reduced("total", te.sum, converted(x, "float64" if dtypes.is_float(x.dtype) else "int64"), dims, keepdims)
    return stage("mean", total.shape, lambda at: te.div(total[at], count).astype(x.dtype))


def _wide_mean(x: Operand, dims: Ints, keepdims: int, count: int) -> Any:
    """Return the mean of 64-bit integers. No type holds their total, so quotients and remainders are summed apart."""
    wholes = reduced("wholes", te.sum, x, dims, keepdims, lambda at: x[at] // count)
    rests = reduced("rests", te.sum, x, dims, keepdims, lambda at: x[at] % count)

    def element(at: tuple[Any, ...]) -> Any:
        below = wholes[at] + rests[at] // count
        return te.Select(te.all(below < 0, rests[at] % count != 0), below + 1, below)

    return stage("mean", wholes.shape, element)


def log_sum_exp(x: Operand, dims: Ints, keepdims: int) -> Any:
    dtype, x = x.dtype, _as_reals(x)
    top = reduced("top", te.max, x, dims)

    def shift(at: Any) -> Any:
        return te.Select(te.isinf(top[at]), 0, top[at])

    total = reduced("total", te.sum, x, dims, keepdims, lambda at: te.exp(x[at] - shift(outside(dims, at))))
    return stage(
        "log",
        total.shape,
        lambda at: (te.log(total[at]) + shift(outside(dims, at) if keepdims else at)).astype(dtype),
    )


def _as_reals(x: Operand) -> Operand:
    return x if dtypes.is_float(x.dtype) else converted(x, "float64")


def _folding(name: str, reducer: Callable[..., Any], before: Any = None, after: Any = None) -> Callable[..., Any]:
    def fold(x: Operand, dims: Ints, keepdims: int) -> Any:
        source = _as_reals(x) if after else x
        result = reduced(name, reducer, source, dims, keepdims, before and (lambda at: before(source[at])))
        return stage("norm", result.shape, lambda at: after(result[at]).astype(x.dtype)) if after else result

    return fold


def _reduction(fold: Callable[[Operand, Ints, int], Any]) -> Callable[..., Any]:
    @in_float32
    def reduce(x: Operand, /, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        return fold(x, axes_of(axes, x.ndim) or range(0 if noop_with_empty_axes else x.ndim), keepdims)

    return reduce


for _name, _fold in {
    "ReduceL1": _folding("total", te.sum, abs),
    "ReduceL2": _folding("squares", te.sum, lambda x: x * x, te.sqrt),
    "ReduceLogSum": _folding("total", te.sum, after=te.log),
    "ReduceLogSumExp": log_sum_exp,
    "ReduceMax": _folding("top", te.max),
    "ReduceMean": mean,
    "ReduceMin": _folding("bottom", te.min),
    "ReduceProd": _folding("product", _product),
    "ReduceSum": _folding("total", te.sum),
    "ReduceSumSquare": _folding("squares", te.sum, lambda x: x * x),
}.items():
    operator(_name)(_reduction(_fold))


@operator("GlobalAveragePool")
@in_float32
def global_average_pool(x: Operand, /) -> Any:
    return mean(x, range(2, x.ndim), keepdims=1)


@operator("GlobalLpPool")
@in_float32
def global_lp_pool(x: Operand, /, *, p: int = 2) -> Any:
    return _folding("total", te.sum, lambda value: abs(value) ** p, lambda total: te.pow(total, 1 / p))(
        x, range(2, x.ndim), 1
    )


@operator("GlobalMaxPool")
def global_max_pool(x: Operand, /) -> Any:
    return reduced("top", te.max, x, range(2, x.ndim), keepdims=1)


def _position_of(extremum: Callable[..., Any]) -> Callable[..., Any]:
    """Make ArgMax or ArgMin of two plain reductions, which vectorise where one over (value, index) pairs does not."""

    def position(x: Operand, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        dim = axis_of(axis, x.ndim)
        best = reduced("best", extremum, x, [dim])
        choose, elsewhere = (te.max, 0) if select_last_index else (te.min, x.shape[dim] - 1)

        def candidate(at: tuple[Any, ...]) -> Any:
            found = te.any(x[at] == best[outside([dim], at)], te.isnan(x[at]))
            return te.Select(found, te.const(at[dim], "int64"), te.const(elsewhere, "int64"))

        return reduced("position", choose, x, [dim], keepdims, candidate)

    return position


arg_max = operator("ArgMax")(_position_of(te.max))
operator("ArgMin")(_position_of(te.min))


@operator("Hardmax")
def hard_max(x: Operand, /, *, axis: int | None = None, opset: int) -> Any:
    """Put a 1 at each row's first maximum. Before opset 13, a row is all the axes from `axis` on."""
    dim = axis_of((1 if opset < 13 else -1) if axis is None else axis, x.ndim)
    rows = reshaped(x, (*x.shape[:dim], math.prod(x.shape[dim:]))) if opset < 13 else x
    first = arg_max(rows, axis=dim, keepdims=0)
    return reshaped(
        stage("hardmax", rows.shape, lambda at: (first[replaced(at, dim)] == at[dim]).astype(x.dtype)), x.shape
    )


@operator("CumSum")
@in_float32
def cumulative_sum(x: Operand, /, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Any:
    return _running(x, axis, exclusive, reverse, lambda a, b: a + b, 0)


@operator("CumProd")
@in_float32
def cumulative_product(x: Operand, /, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Any:
    return _running(x, axis, exclusive, reverse, lambda a, b: a * b, 1)


@operator("LogCumSumExp")
@in_float32
def cumulative_log_sum_exp(x: Operand, /, *, axis: int = 0) -> Any:
    return _running(x, axis, 0, 0, te.logaddexp, -math.inf)


def _running(x: Operand, axis: int, exclusive: int, reverse: int, combined: Callable[..., Any], neutral: Any) -> Any:
    dim = axis_of(only(axis), x.ndim)
    length, others = x.shape[dim], replaced(x.shape, dim)
    if 0 in x.shape:
        return x
    if bounds(length)[0] == 0:
        raise Error(f"it runs along {length}, which may be 0; start that range at 1")

    def place(step: Any) -> Any:
        return length - 1 - step if reverse else step

    def term(step: Any, rest: tuple[Any, ...]) -> Any:
        return x[(*rest[:dim], place(step), *rest[dim:])]

    state = te.placeholder((length, *others), x.dtype, "state")
    first = stage("first", (1, *others), lambda at: te.const(neutral, x.dtype) if exclusive else term(0, at[1:]))
    later = stage(
        "later",
        (length, *others),
        lambda at: combined(state[at[0] - 1, *at[1:]], term(at[0] - bool(exclusive), at[1:])),
    )
    sums = te.scan(first, later, state, name="sums")
    return stage("cumsum", x.shape, lambda at: sums[(place(at[dim]), *replaced(at, dim))])
