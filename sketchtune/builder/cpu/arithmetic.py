"""The operators of `ir.ops` as instructions, on scalars and vectors alike. None of them traps or gives poison."""

from math import isnan

from sketchtune.builder.cpu import elementary
from sketchtune.builder.cpu.code import Code, Value, constant, suffix, type_of
from sketchtune.ir import dtypes, ops

_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", ops.PRODUCT: "fmul", "div": "fdiv", "ne": "fcmp une"}
_FLOAT |= {name: f"fcmp o{name}" for name in ("lt", "le", "gt", "ge", "eq")}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"} | {
    n: n for n in ("sqrt", "floor", "ceil", "sin", "cos", "pow")
}
_INTEGER = {"add": "add", "sub": "sub", "mul": "mul", "bitand": "and", "bitor": "or", "bitxor": "xor"}
_INTEGER |= {"eq": "icmp eq", "ne": "icmp ne"}

# This leaves a double 14 bits: over two more than a half float has, and few enough for a subnormal float32 to hold.
_DROPPED_BITS = 39


def apply(code: Code, name: str, *args: Value) -> Value:
    if name in ops.REINTERPRETS:
        return code.convert("bitcast", args[0], ops.REINTERPRETS[name])
    return (_on_floats if dtypes.is_float(args[0].dtype) else _on_integers)(code, name, args[0], args[-1])


def negation(code: Code, condition: Value) -> Value:
    if condition.known is not None:
        return constant(not condition.known, "bool")
    return code.binary("xor", condition, constant(True, "bool"))


def conjunction(code: Code, a: Value, b: Value) -> Value:
    for one, other in ((a, b), (b, a)):
        if one.known is not None:
            return other if one.known else one
    return code.binary("and", a, b)


def cast(code: Code, value: Value, dtype: str) -> Value:
    source = value.dtype
    if source == dtype:
        return value
    if dtype == "bool":
        return apply(code, "ne", value, constant(0, source))
    if dtype in dtypes.HALVES:
        # An integer that a float32 would round is an infinite float16 either way.
        if source == "float64" or (dtype == "bfloat16" and source != "float32" and dtypes.bits(source) > 16):
            value = _round_to_odd(code, cast(code, value, "float64"))
        single = cast(code, value, "float32")
        return (_to_half if dtype == "float16" else _to_bfloat)(code, single)
    if source in dtypes.HALVES:
        return cast(code, (_from_half if source == "float16" else _from_bfloat)(code, value), dtype)
    if dtypes.is_float(source) and dtypes.is_float(dtype):
        return code.convert("fpext" if dtypes.bits(dtype) > dtypes.bits(source) else "fptrunc", value, dtype)
    if dtypes.is_float(dtype):
        return code.convert("sitofp" if _is_signed(source) else "uitofp", value, dtype)
    if dtypes.is_float(source):
        wide = "int32" if dtypes.bits(dtype) < 32 or dtype == "int32" else "int64"
        whole = code.convert("fptoui" if dtype == "uint64" else "fptosi", value, wide)
        return cast(code, code.freeze(whole), dtype)
    if source != "bool" and dtypes.bits(source) >= dtypes.bits(dtype):
        same = dtypes.bits(source) == dtypes.bits(dtype)
        return Value(value.name, dtype, value.lanes, value.depth) if same else code.convert("trunc", value, dtype)
    return code.convert("sext" if _is_signed(source) else "zext", value, dtype)


def nearest_integer(code: Code, value: Value) -> Value:
    """Round a float32 to even and convert it to an int32, which x86 does in one instruction."""
    name = f"llvm.lrint.{suffix('int32', value.lanes)}.{suffix('float32', value.lanes)}"
    return code.pure("int32", value.lanes, code.call(type_of("int32", value.lanes), name, value), value)


def _is_signed(dtype: str) -> bool:
    return dtype.startswith("in")


def _round_to_odd(code: Code, double: Value) -> Value:
    """Narrow `double` to a float32 that rounds to the same half float. x86 has no direct conversion."""
    bits = code.convert("bitcast", double, "uint64")
    dropped = constant((1 << _DROPPED_BITS) - 1, "uint64")
    sticky = code.binary("add", code.binary("and", bits, dropped), dropped)
    kept = code.binary("and", code.binary("or", bits, sticky), constant(-1 << _DROPPED_BITS, "uint64"))
    return code.convert("fptrunc", code.convert("bitcast", kept, "float64"), "float32")


def _from_half(code: Code, half: Value) -> Value:
    if code.converts_float16:
        return code.convert("fpext", code.convert("bitcast", half, "half"), "float32")
    bits = code.convert("zext", half, "uint32")
    size = code.binary("shl", code.binary("and", bits, _u(0x7FFF)), _u(13))
    # The product moves the exponent's bias from 15 to 127, and so makes a subnormal normal.
    finite = code.binary("fmul", code.convert("bitcast", size, "float32"), constant(2.0**112, "float32"))
    is_finite = code.binary("icmp ult", size, _u(0x7C00 << 13))
    size = code.select(is_finite, code.convert("bitcast", finite, "uint32"), code.binary("or", size, _u(0x7F800000)))
    sign = code.binary("shl", code.binary("and", bits, _u(0x8000)), _u(16))
    return code.convert("bitcast", code.binary("or", size, sign), "float32")


def _to_half(code: Code, single: Value) -> Value:
    if code.converts_float16:
        return code.convert("bitcast", code.convert("fptrunc", single, "half"), "float16")
    bits, magnitude = code.convert("bitcast", single, "uint32"), code.intrinsic("fabs", single)
    size = code.convert("bitcast", magnitude, "uint32")
    # Beside 0.5, the last bit of a float32 is worth that of a subnormal float16, so the addition does the rounding.
    tiny = code.convert("bitcast", code.binary("fadd", magnitude, constant(0.5, "float32")), "uint32")
    rebiased = _rounded_off(code, code.binary("sub", size, _u(112 << 23)), 13)
    half = code.select(code.binary("icmp ult", size, _u(113 << 23)), tiny, code.intrinsic("umin", rebiased, _u(0x7C00)))
    half = code.select(code.binary("fcmp uno", single, single), _u(0x7E00), half)
    sign = code.binary("and", code.binary("lshr", bits, _u(16)), _u(0x8000))
    return code.convert("trunc", code.binary("or", half, sign), "float16")


def _rounded_off(code: Code, bits: Value, count: int) -> Value:
    """`bits` shifted right by `count`, and rounded to even."""
    is_odd = code.binary("and", code.binary("lshr", bits, _u(count)), _u(1))
    return code.binary(
        "lshr", code.binary("add", bits, code.binary("add", is_odd, _u((1 << count - 1) - 1))), _u(count)
    )


def _u(number: int) -> Value:
    return constant(number, "uint32")


def _from_bfloat(code: Code, half: Value) -> Value:
    bits = code.binary("shl", code.convert("zext", half, "uint32"), _u(16))
    return code.convert("bitcast", bits, "float32")


def _to_bfloat(code: Code, single: Value) -> Value:
    """Round a float32 to its upper 16 bits, ties to even. A NaN is only made quiet: a carry could make it a number."""
    bits = code.convert("bitcast", single, "uint32")
    quiet = code.binary("or", code.binary("lshr", bits, _u(16)), _u(1 << 6))
    chosen = code.select(code.binary("fcmp uno", single, single), quiet, _rounded_off(code, bits, 16))
    return code.convert("trunc", chosen, "bfloat16")


def _on_floats(code: Code, name: str, a: Value, b: Value) -> Value:
    if a.dtype in dtypes.HALVES:
        result = _on_floats(code, name, cast(code, a, "float32"), cast(code, b, "float32"))
        return result if result.dtype == "bool" else cast(code, result, a.dtype)
    if name in _FLOAT:
        return code.binary(_FLOAT[name], a, b)
    if name == "neg":
        return code.pure(a.dtype, a.lanes, f"fneg {a}", a)
    if name in ("min", "max"):
        # `a > b ? a : b` is one instruction, and passes on a NaN in b. A NaN in a needs a test of its own.
        a, b = (a, b) if a.known is not None else (b, a)
        result = code.select(code.binary("fcmp olt" if name == "min" else "fcmp ogt", a, b), a, b)
        return result if a.known is not None and not isnan(a.known) else _or_nan(code, result, a)
    args = (a, b) if name in ops.BINARY_MATH else (a,)
    if name in _FLOAT_INTRINSICS:
        return code.intrinsic(_FLOAT_INTRINSICS[name], *args)
    if name in ops.LIBRARY:
        return elementary.from_libm(code, name, *args)
    if name == "rsqrt" and a.dtype == "float32" and code.has_avx512:
        return elementary.rsqrt(code, a)
    if name == "rsqrt":
        return code.binary("fdiv", constant(1, a.dtype), code.intrinsic("sqrt", a))
    if name in ("floordiv", "floormod"):
        return _float_divmod(code, a, b)[name == "floormod"]
    return elementary.apply(code, name, a)


def _or_nan(code: Code, value: Value, other: Value) -> Value:
    """Return `value`, or NaN where `other` is NaN. A true comparison sets all bits, so an `or` replaces a blend."""
    is_nan = code.binary("fcmp uno", other, other)
    if other.lanes == 1:
        return code.select(is_nan, other, value)
    bits = f"int{dtypes.bits(value.dtype)}"
    merged = code.binary("or", code.convert("bitcast", value, bits), code.convert("sext", is_nan, bits))
    return code.convert("bitcast", merged, value.dtype)


def _float_divmod(code: Code, a: Value, b: Value) -> tuple[Value, Value]:
    """Emit Python's `divmod`. The quotient is derived from the exact remainder, so that the two agree."""
    zero = constant(0, a.dtype)
    remainder, plain = code.binary("frem", a, b), code.binary("fdiv", a, b)
    inexact = code.binary("fcmp une", remainder, zero)
    opposed = code.binary("xor", code.binary("fcmp olt", remainder, zero), code.binary("fcmp olt", b, zero))
    adjust = code.binary("and", inexact, opposed)
    quotient = code.binary("fdiv", code.binary("fsub", a, remainder), b)
    quotient = code.select(adjust, code.binary("fsub", quotient, constant(1, a.dtype)), quotient)
    below = code.intrinsic("floor", quotient)
    nearer_above = code.binary("fcmp ogt", code.binary("fsub", quotient, below), constant(0.5, a.dtype))
    whole = code.select(nearer_above, code.binary("fadd", below, constant(1, a.dtype)), below)
    whole = code.select(code.binary("fcmp oeq", quotient, zero), code.intrinsic("copysign", zero, plain), whole)
    remainder = code.select(adjust, code.binary("fadd", remainder, b), remainder)
    return (
        code.select(code.binary("fcmp oeq", b, zero), plain, whole),
        code.select(inexact, remainder, code.intrinsic("copysign", zero, b)),
    )


def _on_integers(code: Code, name: str, a: Value, b: Value) -> Value:
    if name in _INTEGER:
        return code.binary(_INTEGER[name], a, b)
    sign, zero = "s" if _is_signed(a.dtype) else "u", constant(0, a.dtype)
    match name:
        case "lt" | "le" | "gt" | "ge":
            return code.binary(f"icmp {sign}{name}", a, b)
        case "min" | "max":
            return code.intrinsic(sign + name, a, b)
        case "neg":
            return code.binary("sub", zero, a)
        case "abs":
            return _on_integers(code, "max", a, code.binary("sub", zero, a)) if sign == "s" else a
        case "pow":
            return _integer_power(code, a, b)
        case "popcount":
            return code.intrinsic("ctpop", a)
        case "clz":  # The flag says that 0 is a valid argument.
            call = code.call(a.type, f"llvm.ctlz.{suffix(a.dtype, a.lanes)}", a, constant(False, "bool"))
            return code.pure(a.dtype, a.lanes, call, a)
        case "bitnot":
            return code.binary("xor", a, constant(-1, a.dtype))
        case "shl" | "shr":
            last = constant(dtypes.bits(a.dtype) - 1, a.dtype)
            instruction = "shl" if name == "shl" else "ashr" if sign == "s" else "lshr"
            plain = b.known is not None and 0 <= b.known < dtypes.bits(a.dtype)
            shifted = code.binary(instruction, a, b if plain else code.intrinsic("umin", b, last))
            return (
                shifted
                if plain or instruction == "ashr"
                else code.select(code.binary("icmp ugt", b, last), zero, shifted)
            )
    assert name in ("floordiv", "floormod"), f"lowering left {name}"
    return _integer_divide(code, name, a, b)


def _integer_power(code: Code, base: Value, exponent: Value) -> Value:
    """Emit exponentiation by squaring, with a step for each bit that the exponent may have."""
    zero, one = constant(0, base.dtype), constant(1, base.dtype)
    known = exponent.known if isinstance(exponent.known, int) and exponent.known >= 0 else None
    result, square = one, base
    for bit in range(dtypes.bits(base.dtype) if known is None else known.bit_length()):
        if known is None:
            is_set = code.binary("icmp ne", code.binary("and", exponent, constant(1 << bit, base.dtype)), zero)
        else:
            is_set = constant(bool(known >> bit & 1), "bool")
        result = code.select(is_set, code.binary("mul", result, square), result)
        square = code.binary("mul", square, square)
    if known is None and _is_signed(base.dtype):
        is_unit = code.binary("icmp eq", _on_integers(code, "abs", base, base), one)
        return code.select(code.binary("or", is_unit, code.binary("icmp sge", exponent, zero)), result, zero)
    return result


def _integer_divide(code: Code, name: str, a: Value, b: Value) -> Value:
    signed, zero, one = _is_signed(a.dtype), constant(0, a.dtype), constant(1, a.dtype)
    divisor = b
    if b.known is None or b.known <= 0:
        # The processor traps on 0, and on the least number over -1. Dividing by 1 gives the remainder for both.
        b = code.freeze(b)  # it may come from an element that was never written
        unit = code.binary("icmp ule", code.binary("add", b, one), one) if signed else code.binary("icmp eq", b, zero)
        divisor = code.select(unit, one, b)
    remainder = code.binary("srem" if signed else "urem", a, divisor)
    result = remainder if name == "floormod" else code.binary("sdiv" if signed else "udiv", a, divisor)
    if signed:
        opposed = code.binary("icmp slt", code.binary("xor", remainder, divisor), zero)
        adjust = code.binary("and", code.binary("icmp ne", remainder, zero), opposed)
        step = divisor if name == "floormod" else constant(-1, a.dtype)
        result = code.select(adjust, code.binary("add", result, step), result)
    return code.select(unit, code.binary("mul", a, b), result) if name == "floordiv" and divisor is not b else result
