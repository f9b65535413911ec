"""exp, logarithms, tanh, erf and sigmoid. For float32 they are emitted inline, the same way at any vector width.

The polynomials are minimax fits on the stated intervals, lowest power first, each coefficient rounded to float32 before
the later ones were fitted. Every fit is within 0.1 ULP, so the error is that of evaluating them.
"""

import math
from collections.abc import Callable
from functools import partial
from math import inf, nan

from sketchtune.builder.cpu.code import Code, Value, constant

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
EXP = (0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820743)
# (log(1 + f) - f) / f^2 for sqrt(1/2) <= 1 + f <= sqrt(2)
LOG = (-0.49999988, 0.33333325, -0.250016, 0.20001999, -0.16608757, 0.14181265, -0.13244839, 0.12908173, -0.076219074)
# (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.625
TANH = (-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203)
# erf(x) / x - 1 in x^2, for |x| <= 1
ERF = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
# log(1 - erf(x)) / x for 1 <= x <= 4
ERFC = (-1.1286972, -0.6349583, -0.10654902, 0.024025403, -0.0037645958, 0.00035231313, -1.41316605e-05)

# ln(2) in two parts. The first has so few bits that its product with an exponent is exact.
LN2 = (0.693359375, -2.12194440e-4)
LOG2_E = 1.4426950408889634
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
MANTISSA_BITS = 23
BIAS = 127  # of the exponent
ZMM_LANES = 16
SQRT_HALF_BITS = 0x3F3504F3


def apply(code: Code, name: str, x: Value) -> Value:
    """Emit one of `FUNCTIONS`. For float64 it comes from libm, which has all of them but sigmoid."""
    return FUNCTIONS[name](code, x) if x.dtype != "float64" or name == "sigmoid" else from_libm(code, name, x)


def from_libm(code: Code, name: str, *args: Value) -> Value:
    """Call the C library's function on each lane."""
    first, *_ = args = code.same_lanes(*args)
    lanes = [[code.shuffle(arg, [lane]) for arg in args] for lane in range(first.lanes)]
    name += "f" * (first.dtype == "float32")
    return code.concatenate([code.here(first.dtype, 1, code.call(lane[0].type, name, *lane)) for lane in lanes])


def exp(code: Code, x: Value) -> Value:
    # At the lower limit both halves of the power are 0. Underflow would be slow, and masked rows are full of -inf.
    x = _at_most(code, code.select(code.binary("fcmp ogt", _f(-176), x), _f(-176), x), 89)
    # The power of two is applied in halves, since it may itself be out of range where the product is not.
    fraction, exponents = _exp_parts(code, x, 2 * BIAS)
    half = code.binary("shl", code.binary("lshr", exponents, _i(1)), _i(MANTISSA_BITS))
    for part in (half, code.binary("sub", code.binary("shl", exponents, _i(MANTISSA_BITS)), half)):
        fraction = code.binary("fmul", fraction, code.convert("bitcast", part, "float32"))
    return fraction


def log(code: Code, x: Value) -> Value:
    def combined(exponent: Value, f: Value) -> Value:
        small = _log_rest(code, f, code.binary("fmul", exponent, _f(LN2[1])))
        return _fma(code, exponent, _f(LN2[0]), code.binary("fadd", f, small))

    return _logarithm(code, x, combined)


def _to_base(code: Code, x: Value, base: int) -> Value:
    """Emit a logarithm to `base`. Its parts are added in float64, so that a power of the base gives a whole number."""

    def combined(exponent: Value, f: Value) -> Value:
        e, first, rest = (code.convert("fpext", part, "float64") for part in (exponent, f, _log_rest(code, f, _f(0))))
        fraction = code.binary("fmul", code.binary("fadd", first, rest), constant(1 / math.log(base), "float64"))
        return code.convert("fptrunc", _fma(code, e, constant(math.log(2, base), "float64"), fraction), "float32")

    return _logarithm(code, x, combined)


def _log_rest(code: Code, f: Value, addend: Value) -> Value:
    """log(1 + f) - f + addend"""
    return _fma(code, code.binary("fmul", f, f), _polynomial(code, LOG, f), addend)


def _logarithm(code: Code, x: Value, combined: Callable[[Value, Value], Value]) -> Value:
    """Write x as 2^exponent * (1 + f) and return `combined(exponent, f)`, except at 0, negatives, infinity and NaN."""
    subnormal = code.binary("fcmp olt", x, _f(2.0**-126))
    normal = code.binary("fmul", x, code.select(subnormal, _f(2.0**MANTISSA_BITS), _f(1)))
    bits = code.binary("sub", code.convert("bitcast", normal, "int32"), _i(SQRT_HALF_BITS))
    exponent = code.convert("sitofp", code.binary("ashr", bits, _i(MANTISSA_BITS)), "float32")
    exponent = code.binary("fsub", exponent, code.select(subnormal, _f(MANTISSA_BITS), _f(0)))
    mantissa = code.binary("add", code.binary("and", bits, _i((1 << MANTISSA_BITS) - 1)), _i(SQRT_HALF_BITS))
    f = code.binary("fsub", code.convert("bitcast", mantissa, "float32"), _f(1))
    result = code.select(code.binary("fcmp olt", x, _f(inf)), combined(exponent, f), x)
    undefined = code.select(code.binary("fcmp oeq", x, _f(0)), _f(-inf), _f(nan))
    return code.select(code.binary("fcmp ole", x, _f(0)), undefined, result)


def tanh(code: Code, x: Value) -> Value:
    size = _at_most(code, code.intrinsic("fabs", x), 10)  # from here on the result rounds to 1
    square = code.binary("fmul", size, size)
    near = _fma(code, size, code.binary("fmul", square, _polynomial(code, TANH, square)), size)
    fraction, exponent = _exp_parts(code, code.binary("fadd", size, size), BIAS)
    above = _fma(code, fraction, _two_to_the(code, exponent), _f(1))
    far = code.binary("fsub", _f(1), code.binary("fdiv", _f(2), above))
    return code.intrinsic("copysign", code.select(code.binary("fcmp olt", size, _f(0.625)), near, far), x)


def erf(code: Code, x: Value) -> Value:
    size = _at_most(code, code.intrinsic("fabs", x), 4)  # from here on the result rounds to 1
    near = _fma(code, size, _polynomial(code, ERF, code.binary("fmul", size, size)), size)
    fraction, exponent = _exp_parts(code, code.binary("fmul", size, _polynomial(code, ERFC, size)), BIAS)
    far = code.binary("fsub", _f(1), code.binary("fmul", fraction, _two_to_the(code, exponent)))
    return code.intrinsic("copysign", code.select(code.binary("fcmp olt", size, _f(1)), near, far), x)


def sigmoid(code: Code, x: Value) -> Value:
    """Compute the sigmoid from exp(-|x|), which cannot overflow, so that tiny results keep their digits."""
    one = constant(1, x.dtype)
    small = apply(code, "exp", code.intrinsic("copysign", x, constant(-1, x.dtype)))
    numerator = code.select(code.binary("fcmp olt", x, constant(0, x.dtype)), small, one)
    return code.binary("fdiv", numerator, code.binary("fadd", one, small))


FUNCTIONS: dict[str, Callable[[Code, Value], Value]] = {f.__name__: f for f in (exp, log, tanh, erf, sigmoid)}
FUNCTIONS |= {f"log{base}": partial(_to_base, base=base) for base in (2, 10)}


def _exp_parts(code: Code, x: Value, bias: int) -> tuple[Value, Value]:
    """Split exp(x) into a factor near 1 and a power of two, given as bits that end in its exponent plus `bias`."""
    rounded = _fma(code, x, _f(LOG2_E), _f(ROUNDER + bias))
    n = code.binary("fsub", rounded, _f(ROUNDER + bias))
    r = _fma(code, n, _f(-LN2[1]), _fma(code, n, _f(-LN2[0]), x))
    return _polynomial(code, (1, 1, *EXP), r), code.convert("bitcast", rounded, "int32")


def _two_to_the(code: Code, exponent: Value) -> Value:
    return code.convert("bitcast", code.binary("shl", exponent, _i(MANTISSA_BITS)), "float32")


def rsqrt(code: Code, x: Value) -> Value:
    """With AVX-512: its estimate of 14 bits and one step of Newton's, in place of a root and a division."""
    parts = []
    for first in range(0, x.lanes, ZMM_LANES):
        count = min(x.lanes - first, ZMM_LANES)
        part = code.shuffle(x, [first + lane % count for lane in range(ZMM_LANES)])
        call = code.call(part.type, "llvm.x86.avx512.rsqrt14.ps.512", part, part, constant(-1, "int16"))
        parts.append(code.shuffle(code.pure("float32", ZMM_LANES, call, part), range(count)))
    y = code.concatenate(parts)
    error = _fma(code, code.binary("fmul", x, y), y, _f(-1))
    # At 0 and at infinity that is NaN. Any negative number in its place leaves the estimate, which is exact there.
    error = code.select(code.binary("fcmp ogt", error, _f(-1)), error, _f(-1))
    return _fma(code, code.binary("fmul", y, _f(-0.5)), error, y)


def _polynomial(code: Code, coefficients: tuple[float, ...], x: Value) -> Value:
    result = _f(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(code, result, x, _f(coefficient))
    return result


def _at_most(code: Code, x: Value, limit: float) -> Value:
    """Clamp `x` to `limit` from above. A NaN passes through."""
    return code.select(code.binary("fcmp olt", _f(limit), x), _f(limit), x)


def _fma(code: Code, a: Value, b: Value, c: Value) -> Value:
    return code.intrinsic("fmuladd", a, b, c)


def _f(number: float) -> Value:
    return constant(number, "float32")


def _i(number: int) -> Value:
    return constant(number, "int32")
