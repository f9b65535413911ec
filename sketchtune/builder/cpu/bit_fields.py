"""Cheap ways to unpack a bit field, as packed weights need for each element.

A field of a word becomes a float32 without a shift or a conversion. Beneath the right exponent, a field that stays
where it is counts in ones: the bits are the float `2^e + field`. So `float(field - zero_point)` is one logical
operation and one exact subtraction, and neither takes a multiplier's port.
"""

from typing import NamedTuple

from sketchtune.analysis.quantised import uncast
from sketchtune.builder.cpu.arithmetic import cast
from sketchtune.builder.cpu.code import Code, Value, constant
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Const, Expr, Op
from sketchtune.ir.index import Index

MANTISSA, BIAS = 23, 127  # of a float32
HALF = 16  # bits; the upper half of a word is shifted down once, since the mantissa does not reach it


class Field(NamedTuple):
    """The integer `(word >> shift & mask) - zero_point`."""

    word: Expr
    shift: Index
    mask: int
    zero_point: Expr | None = None


def field_of(expr: Expr) -> Field | None:
    match expr:
        case Op("bitand", (Op("shr", (word, Op("cast", (Index() as shift,)))), Const(mask)), "int32") if 0 < mask < 256:
            return Field(word, shift, int(mask))
        case Op("add" | "sub" as name, (level, offset), "int32") if field := field_of(level):
            offset = offset if name == "sub" else ops.op("neg", offset)
            zero_point = ops.op("add", field.zero_point, offset) if field.zero_point else offset
            return field._replace(zero_point=zero_point) if dtypes.fits(*ops.value_range(zero_point), "int16") else None
    return None


def in_bytes(conversion: Op) -> Expr | None:
    """Return a byte's field as a byte, if it is converted to a narrow integer. LLVM would widen it to shift it."""
    match conversion.dtype in ("int8", "uint8", "int16") and field_of(uncast(conversion.args[0])):
        case Field(Op("cast", (byte,)), shift, mask, None) if byte.dtype == "uint8" and 0 <= shift.lo <= shift.hi < 8:
            return ops.op("bitand", ops.op("shr", byte, ops.cast(shift, "uint8")), ops.const(mask, "uint8"))
    return None


def as_float(code: Code, word: Value, shift: int, mask: int, zero_point: Value) -> Value:
    upper, within = divmod(shift, HALF)
    half = code.binary("ashr", word, constant(HALF, "int32")) if upper else word
    bits = code.binary("and", half, constant(mask << within, "int32"))
    biased = code.binary("or", bits, constant((BIAS + MANTISSA - within) << MANTISSA, "int32"))
    offset = code.binary("fadd", cast(code, zero_point, "float32"), constant(2.0 ** (MANTISSA - within), "float32"))
    return code.binary("fsub", code.convert("bitcast", biased, "float32"), offset)
