"""The scalar functions that `te` and `T` share, under TVM's names."""

import builtins
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.index import Index
from sketchtune.language.value import Value, apply, cast, dtype_name, operand

__all__ = [
    "Select",
    "abs",
    "acos",
    "acosh",
    "all",
    "any",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "ceil",
    "ceildiv",
    "clz",
    "const",
    "copysign",
    "cos",
    "cosh",
    "div",
    "erf",
    "exp",
    "exp2",
    "exp10",
    "fabs",
    "floor",
    "floordiv",
    "floormod",
    "fma",
    "fmod",
    "hypot",
    "if_then_else",
    "indexdiv",
    "indexmod",
    "infinity",
    "isfinite",
    "isinf",
    "isnan",
    "ldexp",
    "likely",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "max_value",
    "min_value",
    "nearbyint",
    "nextafter",
    "popcount",
    "pow",
    "power",
    "q_multiply_shift",
    "q_multiply_shift_per_axis",
    "reinterpret",
    "round",
    "rsqrt",
    "shift_left",
    "shift_right",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "truncdiv",
    "truncmod",
]  # fmt: skip


def function(name: str, arity: int) -> Callable[..., Value]:
    def call(*args: Any, dtype: Any = None) -> Value:
        if len(args) != arity:
            raise Error(f"{name} takes {arity} argument{'s' * (arity > 1)}, not {len(args)}")
        if dtype is not None and name in ops.MATH:
            args = tuple(cast(arg, dtype) if isinstance(arg, int | float) else arg for arg in args)
        return apply(name, *args)

    return call


exp, sqrt, rsqrt = function("exp", 1), function("sqrt", 1), function("rsqrt", 1)
log, log2, log10 = function("log", 1), function("log2", 1), function("log10", 1)
tanh, sigmoid, erf = function("tanh", 1), function("sigmoid", 1), function("erf", 1)
sin, cos, floor, ceil = function("sin", 1), function("cos", 1), function("floor", 1), function("ceil", 1)
asin, acos, atan, atan2 = function("asin", 1), function("acos", 1), function("atan", 1), function("atan2", 2)
sinh, cosh, hypot = function("sinh", 1), function("cosh", 1), function("hypot", 2)
asinh, acosh, atanh = function("asinh", 1), function("acosh", 1), function("atanh", 1)
popcount, clz = function("popcount", 1), function("clz", 1)
abs = fabs = function("abs", 1)
round = nearbyint = function("round", 1)
pow = power = function("pow", 2)
floordiv = indexdiv = function("floordiv", 2)
floormod = indexmod = function("floormod", 2)
bitwise_and, bitwise_or, bitwise_xor = function("bitand", 2), function("bitor", 2), function("bitxor", 2)
bitwise_not, shift_left, shift_right = function("bitnot", 1), function("shl", 2), function("shr", 2)
if_then_else, Select = function("if_then_else", 3), function("select", 3)


def all(*conditions: Any) -> Value:
    return reduce(lambda a, b: apply("and", a, b), conditions, Value(ops.TRUE))


def any(*conditions: Any) -> Value:
    return reduce(lambda a, b: apply("or", a, b), conditions, Value(ops.FALSE))


def const(value: Any, dtype: Any = None) -> Value:
    """A constant. As in TVM, a Python float is a float32 and a Python int an int32 unless `dtype` says otherwise."""
    if dtype is None:
        number = operand(value)
        whole = "int32" if isinstance(number, int) and builtins.abs(number) < 1 << 31 else "int64"
        plain = "bool" if isinstance(number, bool) else "float32" if isinstance(number, float) else whole
        dtype = getattr(value, "dtype", plain)
    return cast(value, dtype)


def min_value(dtype: Any) -> Value:
    """The least finite value of a type."""
    name = dtype_name(dtype)
    return const(float(dtypes.finfo(name).min) if dtypes.is_float(name) else dtypes.limits(name)[0], name)


def max_value(dtype: Any) -> Value:
    """The greatest finite value of a type."""
    name = dtype_name(dtype)
    return const(float(dtypes.finfo(name).max) if dtypes.is_float(name) else dtypes.limits(name)[1], name)


def infinity(dtype: Any) -> Value:
    return const(math.inf, dtype)


def likely(condition: Any, dtype: Any = None) -> Value:
    return cast(condition, "bool")


def isnan(x: Any, dtype: Any = None) -> Value:
    return apply("ne", x, x)


def isinf(x: Any, dtype: Any = None) -> Value:
    return apply("eq", abs(x), math.inf)


def isfinite(x: Any, dtype: Any = None) -> Value:
    return apply("lt", abs(x), math.inf)


def reinterpret(*args: Any, dtype: Any = None) -> Value:
    """`reinterpret("float32", x)`, or `reinterpret(x, dtype="float32")`: the same bits as a type of the same width."""
    if len(given := args if dtype is None else (dtype, *args)) != 2 or (name := dtype_name(given[0])) == "bool":
        raise Error('reinterpret takes a type of numbers and a value, as in reinterpret("float32", x)')
    return Value(ops.op(f"as_{name}", operand(given[1])), given[1])


def _bits(x: Value) -> Value:
    """Return a float's bits as a signed integer."""
    return reinterpret(f"int{dtypes.bits(x.dtype)}", x)


def _floats(*args: Any) -> list[Value]:
    """Convert arguments to the type that a math function of them has."""
    dtype = apply("hypot", *args).dtype
    return [cast(arg, dtype) for arg in args]


def copysign(x: Any, sign: Any, dtype: Any = None) -> Value:
    x, sign = _floats(x, sign)
    return Select(_bits(sign) < 0, -abs(x), abs(x))


def nextafter(x: Any, goal: Any, dtype: Any = None) -> Value:
    x, goal = _floats(x, goal)
    outward = apply("eq", x < goal, x > 0)
    neighbour = reinterpret(x.dtype, Select(outward, _bits(x) + 1, _bits(x) - 1))
    moved = Select(x == 0, copysign(reinterpret(x.dtype, 1), goal), neighbour)
    return Select(any(x < goal, x > goal), moved, Select(isnan(x), x, goal))


def fmod(a: Any, b: Any, dtype: Any = None) -> Value:
    """The remainder that has the sign of `a`, as C's has."""
    return copysign(abs(a) % abs(b), a) if dtypes.is_float(apply("add", a, b).dtype) else truncmod(a, b)


def fma(a: Any, b: Any, c: Any, dtype: Any = None) -> Value:
    return apply("add", apply("mul", a, b), c)


def ldexp(x: Any, exponent: Any, dtype: Any = None) -> Value:
    """`x * 2**exponent`. It goes in two steps and in float64, since the power alone may overflow."""
    first = floordiv(exponent, 2)
    steps = (exp2(cast(part, "float64")) for part in (first, apply("sub", exponent, first)))
    return cast(reduce(Value.__mul__, steps, cast(x, "float64")), _floats(x, x)[0].dtype)


def log1p(x: Any, dtype: Any = None) -> Value:
    """Compute `log(1 + x)` accurately for a small `x`. The quotient undoes the rounding of `1 + x`."""
    rounded = apply("add", 1.0, x)
    return Select(any(rounded == 1, x == math.inf), x, log(rounded) * (x / (rounded - 1.0)))


def logaddexp(a: Any, b: Any) -> Value:
    gap = Select(apply("eq", a, b), 0.0, abs(apply("sub", a, b)))  # Equal infinities have no difference.
    return apply("max", a, b) + log1p(exp(-gap))


def q_multiply_shift(x: Any, y: Any, q: Any, s: Any, dtype: Any = None) -> Value:
    """Multiply fixed-point numbers: `x * y * 2**(s - q)` as an int32, with halves rounded up."""
    return q_multiply_shift_per_axis(x, y, apply("max", s, 0), apply("max", apply("neg", s), 0), q)


def q_multiply_shift_per_axis(
    x: Any, y: Any, left: Any, right: Any, q: Any, shifts_left: Any = True, shifts_right: Any = True, dtype: Any = None
) -> Value:
    product = shift_left(cast(x, "int64"), Select(shifts_left, left, 0)) * cast(y, "int64")
    shift = cast(apply("add", right, q), "int64")
    return cast((product + (const(1, "int64") << shift - 1)) >> shift, "int32")


def exp10(x: Any, dtype: Any = None) -> Value:
    return pow(10.0, x)


def exp2(x: Any, dtype: Any = None) -> Value:
    return pow(2.0, x)


def tan(x: Any, dtype: Any = None) -> Value:
    return sin(x) / cos(x)


def trunc(x: Any, dtype: Any = None) -> Value:
    return Select(apply("lt", x, 0), ceil(x), floor(x))


def ceildiv(a: Any, b: Any) -> Value:
    return floordiv(apply("add", a, b) - 1, b)


def truncdiv(a: Any, b: Any) -> Value:
    """Integer division that rounds toward zero, as C's does."""
    down = floordiv(a, b)
    if isinstance(down.expr, Index) and builtins.min(ops.index(operand(x)).lo for x in (a, b)) >= 0:
        return down
    return Select(all(down < 0, floormod(a, b) != 0), down + 1, down)


def truncmod(a: Any, b: Any) -> Value:
    return floormod(a, b) if truncdiv(a, b).expr == floordiv(a, b).expr else apply("sub", a, truncdiv(a, b) * b)


def div(a: Any, b: Any) -> Value:
    """Divide as C does: floats give the quotient, and integers round toward zero."""
    return apply("div", a, b) if dtypes.is_float(apply("add", a, b).dtype) else truncdiv(a, b)
