"""Operators that write at indices from data. Only a subscript's negative index counts from the end."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sketchtune.errors import Error
from sketchtune.importers.torch.aten.elementwise import where
from sketchtune.importers.torch.aten.registry import axis, translates
from sketchtune.importers.torch.terms import Emitter, Term
from sketchtune.models.operators.operands import replaced
from sketchtune.models.operators.scatters import put_along, put_at

_REDUCTIONS = {None: "none", "add": "add", "sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


@translates("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(g: Emitter, x: Term, dim: int, index: Term, source: Any, *, reduce: str | None = None) -> Term:
    x, index = (g.reshape(each, each.shape or [1]) for each in (x, index))
    source = g.cast(source, x.dtype)
    source = source if source.ndim else g.expand(source, index.shape)
    return g.reshape(g(put_along, x, index, source, axis=axis(dim, x.ndim), reduction=_REDUCTIONS[reduce]), g.shape)


translates("scatter_add")(partial(scatter, reduce="add"))


@translates("scatter_reduce.two")
def scatter_reduce(
    g: Emitter, x: Term, dim: int, index: Term, source: Term, reduce: str, *, include_self: bool = True
) -> Term:
    if reduce not in _REDUCTIONS or not include_self:
        raise Error("it takes a mean, or leaves out the elements that are there")
    return scatter(g, x, dim, index, source, reduce=reduce)


def _by_rows(g: Emitter, x: Term, dim: int, index: Term, source: Term, reduction: str) -> Term:
    x, index = g.reshape(x, x.shape or [1]), g.reshape(index, index.shape or [1])
    source = g.reshape(source, replaced(x.shape, dim := axis(dim, x.ndim), index.shape[0]))
    return g.reshape(g(put_at, x, source, index, dims=[dim], wraps=False, reduction=reduction), g.shape)


@translates("index_add")
def index_add(g: Emitter, x: Term, dim: int, index: Term, source: Term, *, alpha: Any = 1) -> Term:
    return _by_rows(g, x, dim, index, source if alpha == 1 else g("Mul", source, alpha), "add")


translates("index_copy")(partial(_by_rows, reduction="none"))


@translates("index_put")
def index_put(g: Emitter, x: Term, indices: Sequence[Term | None], value: Term, accumulate: bool = False) -> Term:
    """Of the updates by a mask, only `x[mask] = number` has a shape that does not depend on data."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if all(index.dtype not in ("bool", "uint8") for index in given.values()):
        reduction = "add" if accumulate else "none"
        return g(put_at, x, g.cast(value, x.dtype), *given.values(), dims=list(given), wraps=True, reduction=reduction)
    mask, *others = indices
    if others or mask is None or mask.dtype != "bool" or accumulate or any(size != 1 for size in value.shape):
        raise Error("it is indexed by a mask")
    return where(g, g.reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), g.reshape(value, ()), x)
