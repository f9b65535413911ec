"""Reductions over some dimensions, and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from sketchtune.importers.torch.aten.registry import axis, translates
from sketchtune.importers.torch.terms import Emitter, Term
from sketchtune.ir import dtypes

Dims: TypeAlias = Sequence[int] | int | None


def _axes(x: Term, dims: Dims) -> list[int]:
    """Return the dimensions to reduce. Naming none means all of them."""
    named = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(axis(dim, x.ndim) for dim in named) if x.ndim else []


def _reduced(g: Emitter, operator: str, x: Term, dims: Dims, keepdim: bool) -> Term:
    return g(operator, x, axes=_axes(x, dims), keepdims=int(keepdim), noop_with_empty_axes=1)


def _reduction(operator: str, on_bools: str | None = None) -> Callable[..., Term]:
    """Make a reduction in the result's dtype. Bools are reduced as numbers, by the operator `on_bools`."""

    def reduce(g: Emitter, x: Term, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Term:
        x = g.cast(x, g.dtype)
        if x.dtype == "bool":
            return _reduced(g, on_bools or operator, g.cast(x, "uint8"), dim, keepdim)
        return _reduced(g, operator, x, dim, keepdim)

    return reduce


def _truth(operator: str) -> Callable[..., Term]:
    def reduce(g: Emitter, x: Term, dim: Dims = None, keepdim: bool = False) -> Term:
        x = g.cast(g.cast(x, "bool"), "uint8")
        return x if dim == [] else _reduced(g, operator, x, dim, keepdim)

    return reduce


def _position(operator: str) -> Callable[..., Term]:
    def position(g: Emitter, x: Term, dim: int | None = None, keepdim: bool = False) -> Term:
        rows = g.reshape(x, [math.prod(x.shape)]) if dim is None or not x.ndim else x
        rows = g.cast(rows, "uint8") if x.dtype == "bool" else rows
        return g.reshape(g(operator, rows, axis=dim or 0, keepdims=int(keepdim)), g.shape)

    return position


def _with_position(name: str) -> Callable[..., list[Term]]:
    parts = _reduction(f"Reduce{name}"), _position(f"Arg{name}")
    return lambda g, x, dim, keepdim=False: [part(g, x, dim, keepdim) for part in parts]


translates("sum sum.dim_IntList")(_reduction("ReduceSum", "ReduceMax"))
translates("prod prod.dim_int")(_reduction("ReduceProd"))
translates("mean mean.dim")(_reduction("ReduceMean"))
translates("amax max")(_reduction("ReduceMax"))
translates("amin min")(_reduction("ReduceMin"))
translates("logsumexp")(_reduction("ReduceLogSumExp"))
translates("any any.dim any.dims")(_truth("ReduceMax"))
translates("all all.dim all.dims")(_truth("ReduceMin"))
translates("argmax")(_position("ArgMax"))
translates("argmin")(_position("ArgMin"))
translates("max.dim")(_with_position("Max"))
translates("min.dim")(_with_position("Min"))


@translates("var_mean.correction")
def variance_and_mean(
    g: Emitter, x: Term, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Term]:
    x = g.cast(x, dtypes.widened(x.dtype))
    mean = _reduced(g, "ReduceMean", x, dim, True)
    squares = _reduced(g, "ReduceSumSquare", g("Sub", x, mean), dim, keepdim)
    count = g.cast(math.prod(x.shape[each] for each in _axes(x, dim)), x.dtype)
    freedom = g("Max", g("Sub", count, 1 if correction is None else correction), 0)
    return [g("Div", squares, freedom), g.reshape(mean, g.shape)]


translates("var.correction")(lambda g, *args, **kwargs: variance_and_mean(g, *args, **kwargs)[0])


def _along_rows(operator: str) -> Callable[..., Term]:
    def along(g: Emitter, x: Term, dim: int, half_to_float: bool = False, *, dtype: Any = None) -> Term:
        return g.reshape(g(operator, g.reshape(g.cast(x, g.dtype), x.shape or [1]), axis=dim), g.shape)

    return along


translates("_softmax")(_along_rows("Softmax"))
translates("_log_softmax")(_along_rows("LogSoftmax"))
translates("cumsum")(_along_rows("CumSum"))
translates("cumprod")(_along_rows("CumProd"))
translates("logcumsumexp")(_along_rows("LogCumSumExp"))
