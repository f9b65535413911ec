"""Reduction axes and the reducers that run over them."""

import builtins
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from sketchtune.analysis import stage
from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.index import ZERO, Index, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import size_of
from sketchtune.language import functions
from sketchtune.language.te.tensor import checked_name, to_size
from sketchtune.language.value import Value, apply, as_tuple, cast, describe, extent_of


class ReduceAxis(Value):
    def __init__(self, var: Var, start: Index) -> None:
        super().__init__(var.index + start)
        self.variable = var

    @property
    def var(self) -> Value:
        return self


@dataclass(frozen=True, eq=False)
class Reduction(Value):
    """What a reducer returns. It is a `Value` only so that arithmetic on it raises an error that names the fix."""

    axes: tuple[Var, ...]
    inits: tuple[Value, ...]
    update: Callable[[tuple[Value, ...]], tuple[Value, ...]]  # from the results so far to the next ones
    rounded_to: str | None = None  # the type of the result, if that is narrower than the one that it is summed in
    hidden: int = 0  # how many of the last results only serve the others, and are not returned

    @property
    def dtype(self) -> NoReturn:
        raise Error("a reduction must be the whole formula of a te.compute; use its result in a second te.compute")


def reduce_axis(dom: Any, name: str = "rv") -> ReduceAxis:
    """An axis to reduce over, from `dom[0]` up to but not including `dom[1]`."""
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise Error("the range of a reduce_axis is a pair, as in te.reduce_axis((0, 128))")
    start, stop = map(to_size, dom)
    return ReduceAxis(Var(checked_name(name), extent_of(stop - start)), start)


def comm_reducer(
    fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Callable[..., Any]:
    """A reducer, from `fcombine(so_far, next)` and `fidentity(*dtypes)`. Over tuples it gives several tensors."""

    def reducer(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Reduction:
        several = isinstance(expr, tuple | list)
        sources = tuple(map(functions.const, as_tuple(expr)))

        def typed(values: Any, what: str) -> tuple[Value, ...]:
            if len(as_tuple(values)) != len(sources):
                raise Error(f"{name} reduces {len(sources)} values, but its {what} gives {len(as_tuple(values))}")
            return tuple(cast(value, source.dtype) for value, source in zip(as_tuple(values), sources))

        def update(old: tuple[Value, ...]) -> tuple[Value, ...]:
            new = typed(fcombine(old, sources) if several else fcombine(old[0], sources[0]), "fcombine")
            return new if where is None else tuple(functions.if_then_else(where, *pair) for pair in zip(new, old))

        first = fidentity(*(source.dtype for source in sources)) if init is None else init
        return Reduction(_axes(axis), typed(first, "identity"), update)

    return reducer


def sum(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Reduction:
    """The sum over one axis or a list of them, of the terms for which `where` holds.

    Half floats are summed in float32 and rounded once. Integers of under 32 bits give an int32, or if that could
    overflow, an int64.
    """
    source = functions.const(expr)
    if source.dtype in dtypes.HALVES:
        wide = _fold("add", Value(ops.widened(source.expr), source), axis, where, init)
        return replace(wide, rounded_to=source.dtype)
    if dtypes.bits(source.dtype) < 32:
        count = math.prod(var.extent for var in _axes(axis) if var.extent < Symbolic.BOUND)
        fits = count * builtins.max(map(abs, ops.value_range(source.expr))) < 1 << 31
        source = cast(source, "int32" if fits else "int64")
    return _fold("add", source, axis, where, init)


def wrapping_sum(expr: Value, axis: Any) -> Reduction:
    """Sum as `sum` does, but let integers keep their type, as they do in `numpy.einsum`."""
    return _fold("add", expr, axis) if expr.dtype in dtypes.INTEGERS else sum(expr, axis)


def max(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Any:
    """The maximum over axes, starting from -inf; or, as `max(a, b)`, of two values."""
    return _extremum("max", expr, axis, where, init)


def min(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Any:
    """The minimum over axes, starting from inf; or, as `min(a, b)`, of two values."""
    return _extremum("min", expr, axis, where, init)


def argmax(expr: Any, axis: Any, where: Any = None) -> Reduction:
    """The first index of the maximum, or as in NumPy of a NaN. Over several axes, it counts terms in row-major order.

    A term for which `where` does not hold counts as the least value of its type.
    """
    return _position_of("max", "gt", expr, axis, where)


def argmin(expr: Any, axis: Any, where: Any = None) -> Reduction:
    """The first index of the minimum, as `argmax` gives that of the maximum."""
    return _position_of("min", "lt", expr, axis, where)


def _position_of(name: str, beats: str, expr: Any, axis: Any, where: Any) -> Reduction:
    axes, source = _axes(axis), functions.const(expr)
    if not axes or not all(var.extent for var in axes):
        raise Error(f"arg{name} has no terms to choose from; give it an axis that is not empty")
    worst = Value(stage.identity(name, source.dtype))
    term = source if where is None else functions.if_then_else(where, source, worst)
    position = as_tuple(axis)[0] if len(axes) == 1 else Value(axes[0].index)
    for var in axes[1:]:
        position = position * Value(size_of(var.extent)) + Value(var.index)
    first = Value(Rewrite(dict.fromkeys(axes, ZERO)).expr(position.expr))

    def update(old: tuple[Value, ...]) -> tuple[Value, ...]:
        wins = apply(beats, term, old[1])
        if dtypes.is_float(term.dtype):  # A NaN fails the opposite test, and nothing replaces it.
            wins = ~apply("le" if beats == "gt" else "ge", term, old[1]) & apply("eq", old[1], old[1])
        return tuple(functions.Select(wins, cast(new, own.dtype), own) for new, own in zip((position, term), old))

    return Reduction(axes, (cast(first, ops.index_dtype(ops.index(position.expr))), worst), update, hidden=1)


def _extremum(name: str, expr: Any, axis: Any, where: Any, init: Any) -> Reduction | Value:
    if not isinstance(axis, ReduceAxis | tuple | list):
        pair = apply(name, expr, axis)
        return pair if where is None else _extremum(name, pair, where, init, None)
    return _fold(name, functions.const(expr), axis, where, init)


def _fold(name: str, source: Value, axis: Any, where: Any = None, init: Any = None) -> Reduction:
    identity = Value(stage.identity(name, source.dtype))
    # The condition goes inside the term, so that the update keeps the form `C = C + term` that rfactor needs.
    term = source if where is None else functions.if_then_else(where, source, identity)
    first = cast(identity if init is None else init, source.dtype)
    return Reduction(_axes(axis), (first,), lambda old: (cast(apply(name, old[0], term), source.dtype),))


def _axes(axis: Any) -> tuple[Var, ...]:
    for item in as_tuple(axis):
        if not isinstance(item, ReduceAxis):
            raise Error(f"axis= takes what te.reduce_axis returns, or a list of those, not {describe(item)}")
    axes = tuple(item.variable for item in as_tuple(axis))
    if len(set(axes)) < len(axes):
        raise Error("a reduction lists one axis twice; make a te.reduce_axis for each")
    return axes
