"""Sums of products: recognising one in a block, and the pattern of one that an intrinsic computes.

Axes are classed by a letter: "m" for the rows, which A and C use; "n" for the columns, of B and C; "k" for the
reduction axes, of A and B; and "b" for a batch, which all three use.
"""

from collections.abc import Mapping

from sketchtune.analysis import stage
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Const, Expr, Load, Op
from sketchtune.ir.flatten import flatten
from sketchtune.ir.function import Function
from sketchtune.ir.index import MEMORY, ZERO, Var
from sketchtune.ir.instructions import Operand, Pattern
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import For, Store

_LETTERS = {(True, True, True): "b", (True, False, True): "m", (False, True, True): "n", (True, True, False): "k"}


def factors(store: Store | None) -> tuple[Expr, Expr] | None:
    """Return `a` and `b` if the store is `x = x + a * b`, each in the narrowest type known to hold its value."""
    match store and stage.reducer(store):
        case "add", Op("mul", (a, b)):
            return narrowest(a), narrowest(b)
        case "add", Op("if_then_else", (mask, Op("mul", (a, b)), Const(0))) if _is_a_tail(mask, a, b):
            a, b = narrowest(a), narrowest(b)
            return ops.op("if_then_else", mask, a, 0), ops.op("if_then_else", mask, b, 0)
    return None


def _is_a_tail(mask: Expr, a: Expr, b: Expr) -> bool:
    """Whether a mask is the end of a size, along axes that both factors have. Each of them can then take it."""
    used = ops.variables(mask)
    return any(map(is_size, used)) and all(map(is_size, used - (ops.variables(a) & ops.variables(b) - {MEMORY})))


def narrowest(factor: Expr) -> Expr:
    """Return the same value in the narrowest type known to hold it."""
    match factor:
        case Op("if_then_else", (mask, inner, Const(0))) if (narrow := narrowest(inner)).dtype in dtypes.HALVES:
            return ops.op("if_then_else", mask, narrow, 0)
        case Op("cast", (inner,)) if dtypes.holds(factor.dtype, inner.dtype):
            return narrowest(inner)
        case Op() if factor.dtype != "int16" and dtypes.holds(factor.dtype, "int16"):
            # A byte less its zero point is written in the type of the sums, but needs only 9 bits.
            if dtypes.fits(*ops.value_range(factor), "int16"):
                return ops.cast(factor, "int16")
    return factor


def can_hold(dtype: str, factor: Expr) -> bool:
    """Whether a type has every value of a factor, which may be an integer with fewer bits than its own type."""
    is_integer = factor.dtype in dtypes.INTEGERS
    return dtypes.fits(*ops.value_range(factor), dtype) if is_integer else dtypes.holds(dtype, factor.dtype)


def axis_class(var: Var, a: Expr, b: Expr, c: Expr) -> str | None:
    """The class of an axis, by which of the factors and the output use it."""
    return _LETTERS.get((var in ops.variables(a), var in ops.variables(b), var in ops.variables(c)))


def pattern_of(description: Function) -> Pattern | None:
    """What an intrinsic's description computes, if that is one sum of products with at most a loop for each class."""
    body, loops = flatten(description.root.body), list[Var]()
    while len(body) == 1 and isinstance(loop := body[0], For):
        body, loops = loop.body, [*loops, loop.var]
    if len(body) != 1 or not isinstance(store := body[0], Store) or len(description.buffers) != 3:
        return None
    loads = [factor for factor in factors(store) or () if isinstance(factor, Load)]
    if len(loads) != 2 or not loops:
        return None
    a, b = sorted(loads, key=lambda load: description.buffers.index(load.buffer))
    c = Load(store.buffer, store.indices)
    along = [var for index in c.indices for var in index.vars][-1:]
    if along and axis_class(along[0], a, b, c) == "m":  # The columns are what C holds side by side.
        a, b = b, a
    letters = {var: letter for var in loops if (letter := axis_class(var, a, b, c))}
    if len(set(letters.values())) < len(loops):
        return None
    first, second, third = (_operand(load, own, letters) for load, own in ((a, "mk"), (b, "kn"), (c, "mn")))
    if not (first and second and third):
        return None
    return Pattern(first, second, third, {letter: var.extent for var, letter in letters.items()})


def _operand(load: Load, own: str, letters: Mapping[Var, str]) -> Operand | None:
    """Describe a load by its axis classes. A dimension of extent 1 takes one of the `own` classes that has no loop."""
    idle, axes = [letter for letter in own if letter not in letters.values()], ""
    for index, extent in zip(load.indices, load.buffer.shape):
        if isinstance(var := index.atom, Var) and var.extent == extent and letters[var] not in axes:
            axes += letters[var]
        elif index == ZERO and extent == 1 and idle:
            axes += idle.pop(0)
        else:
            return None
    return Operand(load.dtype, axes, load.buffer.scope)
