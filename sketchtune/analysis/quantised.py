"""Quantised numbers in a formula: levels, which are small integers, with their zero points and scales."""

from collections.abc import Collection, Iterator
from functools import reduce
from math import prod
from typing import NamedTuple

from sketchtune.analysis import products, stage
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Digit, Var
from sketchtune.ir.stmt import Definition

SUMS = "int32"  # the type in which levels are multiplied and added
LANE_BYTES = 4  # that a lane of an integer dot product takes from each factor
FIELD_BITS = (1, 2, 4, 8)  # that a level may be packed in; each divides a word


class Factor(NamedTuple):
    operator: str  # "mul" or "div"
    value: Expr


class ScaledProduct(NamedTuple):
    """A sum whose term is the product of two levels, times scales that do not change along the `inner` axes."""

    levels: tuple[Expr, Expr]
    inner: list[Var]
    unit: Expr  # the term as it is written, where both levels are 1
    zero: Expr  # and where both are 0


def factors_of(term: Expr) -> Iterator[Factor]:
    """Yield the factors of a product. One of half floats counts as a single factor, since it is rounded."""
    match term:
        case Op("mul", (a, b), dtype) if dtype not in dtypes.HALVES:
            yield from (*factors_of(a), *factors_of(b))
        case Op("div", (a, b), dtype) if dtype not in dtypes.HALVES:
            yield from (*factors_of(a), Factor("div", b))
        case Op("cast", (inner,), dtype) if dtypes.is_float(dtype) and dtypes.holds(dtype, inner.dtype):
            yield from factors_of(inner)
        case Op("if_then_else", (inside, real, Const(0))) if padded := padded_level(real, ops.variables(inside)):
            yield Factor("mul", _combined("sub", ops.op("if_then_else", inside, *padded), padded[1]))
            yield from (each for each in factors_of(real) if padded[0] not in ops.subexpressions(each.value))
        case _:
            yield Factor("mul", term)


def as_integer(value: Expr) -> Expr | None:
    """Return the same number as an integer, if it is always one of up to 16 bits."""
    found: Expr | None = None
    match value:
        case _ if value.dtype in dtypes.INTEGERS:
            found = value
        case Const(number) if dtypes.is_float(value.dtype) and float(number).is_integer() and abs(number) < 1 << 15:
            found = ops.const(int(number), SUMS)
        case Op("cast", (inner,)):
            found = as_integer(inner)
        case Op("add" | "sub" as name, (a, b)) if (first := as_integer(a)) and (second := as_integer(b)):
            found = _combined(name, first, second)
    if found is None or not dtypes.fits(*ops.value_range(found), "int16"):
        return None
    is_rounded = dtypes.is_float(value.dtype) and _magnitude(found) > dtypes.exact_limit(value.dtype)
    return None if is_rounded or value.dtype == "bool" else ops.cast(found, SUMS)


def scaled_product(definition: Definition) -> ScaledProduct | None:
    """Describe a sum of floats as one of integers, if it is such, and no data can make those overflow."""
    store, reducing = stage.sole_store(definition), [axis.var for axis in definition.axes if axis.reduce]
    operator, term = (store and stage.reducer(store)) or ("", ops.FALSE)
    if operator != "add" or term.dtype not in ("float32", "float64"):
        return None
    last = [var for var in reducing if var.extent > 1][-1:]
    varying = [each for each in factors_of(term) if not ops.variables(each.value).isdisjoint(last)]
    match [as_integer(value) if name == "mul" else None for name, value in varying]:
        case [a, b] if a and b:
            scales = [each for each in factors_of(term) if each not in varying]
            inner = [var for var in reducing if not any(var in ops.variables(each.value) for each in scales)]
            if _magnitude(a) * _magnitude(b) * prod(var.extent for var in inner) <= dtypes.limits(SUMS)[1]:
                return ScaledProduct((a, b), inner, *(_at_level(term, varying, level) for level in (1, 0)))
    return None


def _at_level(term: Expr, levels: Collection[Factor], level: int) -> Expr:
    """Return a product with a number in the place of these factors. The others keep their order and grouping."""
    match term:
        case _ if not any(each in levels for each in factors_of(term)):
            return term
        case _ if Factor("mul", term) in levels:
            return ops.const(level, term.dtype)
        case Op("mul" | "div" as name, (a, b)):
            return _applied(_at_level(a, levels, level), Factor(name, _at_level(b, levels, level)))
        case Op("cast", (inner,), dtype):
            return ops.cast(_at_level(inner, levels, level), dtype)
    scales = (each for each in factors_of(term) if each not in levels)  # of a padded number
    return reduce(_applied, scales, ops.const(level, term.dtype))


def _applied(value: Expr, factor: Factor) -> Expr:
    if factor.operator == "mul" and Const(1.0, value.dtype) in (value, factor.value):
        return ops.cast(factor.value if value == Const(1.0, value.dtype) else value, value.dtype)
    return ops.op(factor.operator, value, ops.cast(factor.value, value.dtype))


def uncast(value: Expr) -> Expr:
    """Return an integer without the conversions to other integer types that leave it as it is."""
    match value:
        case Op("cast", (inner,)) if inner.dtype in dtypes.INTEGERS and products.can_hold(value.dtype, inner):
            return uncast(inner)
    return value


def centred(factor: Expr, along: Collection[Var]) -> tuple[Expr, Expr] | None:
    """Return an integer factor as a level of at most 8 bits and its zero point, which does not change `along` these."""
    match factor := uncast(factor):
        case Op("add" | "sub" as name, (level, offset)) if ops.variables(offset).isdisjoint(along):
            offset = ops.cast(offset, SUMS) if name == "sub" else ops.op("neg", ops.cast(offset, SUMS))
            wraps = ops.value_range(factor) == dtypes.limits(factor.dtype)
            if (deeper := centred(level, along)) and not wraps:
                return deeper[0], ops.op("add", deeper[1], offset)
            return (level, offset) if _is_a_byte(level) and not wraps else None
    return None


def padded_level(real: Expr, tested: Collection[Var]) -> tuple[Load, Expr] | None:
    """Return the level that a number is dequantised from, and the level that would give 0.

    Only the level may depend on the `tested` variables, so that all else can be computed in the padding too.
    """
    match [each for each in factors_of(real) if not ops.variables(each.value).isdisjoint(tested)]:
        case [Factor("mul", value)] if MEMORY not in tested and (steps := as_integer(value)):
            level, zero_point = map(products.narrowest, centred(steps, tested) or (steps, ops.const(0, SUMS)))
            if isinstance(level, Load) and level.buffer.itemsize == 1 and products.can_hold(level.dtype, zero_point):
                return level, ops.cast(zero_point, level.dtype)
    return None


def narrowest_level(expr: Expr, buffer: Buffer) -> Expr | None:
    """Return the part of `expr` that has the fewest bits of all integers that are computed from `buffer` alone."""

    def candidates(part: Expr) -> Iterator[Expr]:
        # Beneath a choice, a part may be out of bounds where it is not chosen.
        if isinstance(part, Op) and part.name not in (*ops.CHOICES, *ops.LOGIC):
            for arg in part.args:
                yield from candidates(arg)
        if part.dtype in dtypes.INTEGERS and ops.loaded(part) == (buffer,) and field_bits(part):
            loads = (each for each in ops.subexpressions(part) if isinstance(each, Load))
            yield from [part] * all(MEMORY not in index.vars for load in loads for index in load.indices)

    return min(candidates(expr), key=field_bits, default=None)


def field_bits(level: Expr) -> int:
    """Return the bits that a level is packed in, or 0 if it needs more than a byte."""
    lo, hi = ops.value_range(level)
    return next((bits for bits in FIELD_BITS if hi - lo < 1 << bits), 0)


def field_axes(definition: Definition) -> set[Var]:
    """Return the axes that choose a field within a word."""
    parts = ops.subexpressions(store.value) if (store := stage.sole_store(definition)) else ()
    shifts = [part.args[1] for part in parts if isinstance(part, Op) and part.name == "shr"]
    return set().union(*map(ops.variables, shifts))


def word_panels(*exprs: Expr) -> dict[Buffer, int]:
    """Return the levels that lie as a dot product reads them, `[..., column % width, byte]`, each with that width."""
    loads = (part for expr in exprs for part in ops.subexpressions(expr) if isinstance(part, Load))
    return {
        load.buffer: column.modulus
        for load in loads
        if load.buffer.itemsize == 1 and load.buffer.shape[1:][-1:] == (LANE_BYTES,)
        if isinstance(column := load.indices[-2].atom, Digit) and column.divisor == 1 and column.modulus
    }


def reads_word_panels(definition: Definition) -> bool:
    return bool(word_panels(*products.factors(stage.sole_store(definition)) or ()))


def _combined(name: str, level: Expr, offset: Expr) -> Expr:
    """Add or subtract an offset, unless that is 0."""
    level, offset = ops.cast(level, SUMS), ops.cast(offset, SUMS)
    return level if offset == Const(0, SUMS) else ops.op(name, level, offset)


def _is_a_byte(level: Expr) -> bool:
    return any(dtypes.fits(*ops.value_range(level), dtype) for dtype in ("int8", "uint8"))


def _magnitude(level: Expr) -> int:
    return max(map(abs, ops.value_range(level)))
