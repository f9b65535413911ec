"""Operators that compute each element from the elements at the same place, with broadcasting."""

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, Literal

from sketchtune.ir import dtypes
from sketchtune.ir.expr import Const
from sketchtune.language import te
from sketchtune.language.value import Value
from sketchtune.models.operators.operands import Operand, broadcast, common_shape, stage, widened
from sketchtune.models.operators.registry import Function, operator


def pointwise(name: str) -> Callable[[Function], Function]:
    """Register a formula for one element as an operator. It gives bool, or its first numeric input's dtype."""

    def register(formula: Function) -> Function:
        @operator(name)
        @wraps(formula)
        def over_tensors(*inputs: Operand | None, **attributes: Any) -> Any:
            given = [x for x in inputs if x is not None]
            dtype = next((x.dtype for x in given if x.dtype != "bool"), "bool")

            def element(at: tuple[Any, ...]) -> Any:
                value = formula(*(None if x is None else broadcast(widened(x), at) for x in inputs), **attributes)
                return value if value.dtype == "bool" else value.astype(dtype)

            return stage(name.lower(), common_shape(*(x.shape for x in given)), element)

        return formula

    return register


_PLAIN: dict[str, Callable[..., Any]] = {
    "Abs": lambda x, /: abs(x),
    "Add": lambda a, b, /: a + b,
    "And": lambda a, b, /: a & b,
    "BitwiseAnd": lambda a, b, /: a & b,
    "BitwiseNot": lambda x, /: ~x,
    "BitwiseOr": lambda a, b, /: a | b,
    "BitwiseXor": lambda a, b, /: a ^ b,
    "Ceil": lambda x, /: te.ceil(x),
    "Cos": lambda x, /: te.cos(x),
    "Div": lambda a, b, /: te.div(a, b),
    "Equal": lambda a, b, /: a == b,
    "Erf": lambda x, /: te.erf(x),
    "Exp": lambda x, /: te.exp(x),
    "Floor": lambda x, /: te.floor(x),
    "Greater": lambda a, b, /: a > b,
    "GreaterOrEqual": lambda a, b, /: a >= b,
    "IsNaN": lambda x, /: te.isnan(x),
    "Less": lambda a, b, /: a < b,
    "LessOrEqual": lambda a, b, /: a <= b,
    "Log": lambda x, /: te.log(x),
    "Max": lambda *xs: reduce(te.max, xs),
    "Mean": lambda *xs: sum(xs[1:], xs[0]) / len(xs),
    "Min": lambda *xs: reduce(te.min, xs),
    "Mul": lambda a, b, /: a * b,
    "Neg": lambda x, /: -x,
    "Not": lambda x, /: ~x,
    "Or": lambda a, b, /: a | b,
    "PRelu": lambda x, slope, /: te.Select(x < 0, x * slope, x),
    "Reciprocal": lambda x, /: 1.0 / x,
    "Relu": lambda x, /: te.max(x, 0),
    "Round": lambda x, /: te.round(x),
    "Sigmoid": lambda x, /: te.sigmoid(x),
    "Sign": lambda x, /: te.Select(x > 0, 1, te.Select(x < 0, -1, x)),
    "Sin": lambda x, /: te.sin(x),
    "Sqrt": lambda x, /: te.sqrt(x),
    "Sub": lambda a, b, /: a - b,
    "Sum": lambda *xs: sum(xs[1:], xs[0]),
    "Tan": lambda x, /: te.tan(x),
    "Tanh": lambda x, /: te.tanh(x),
    "Where": lambda condition, a, b, /: te.Select(condition, a, b),
    "Xor": lambda a, b, /: a != b,
}
for _name, _formula in _PLAIN.items():
    pointwise(_name)(_formula)


def _applying(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x, /: function(x)


for _name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh"):
    pointwise(_name)(_applying(getattr(te, _name.lower())))


@pointwise("BitShift")
def bit_shift(x: Value, count: Value, /, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    """A count that is negative, or the type's width or more, shifts every bit out."""
    is_short, is_left = te.all(count >= 0, count < 8 * dtypes.itemsize(x.dtype)), direction == "LEFT"
    emptied = te.const(0, x.dtype) if is_left else -(x < 0).astype(x.dtype)
    return te.Select(is_short, x << count if is_left else x >> count, emptied)


@pointwise("Clip")
def clip(
    x: Value, low: Value | None = None, high: Value | None = None, /, *, min: Any = None, max: Any = None
) -> Value:
    for bound, keep in ((low, te.max), (min, te.max), (high, te.min), (max, te.min)):
        x = x if bound is None else keep(x, bound)
    return x


@pointwise("Expm1")
def expm1(x: Value, /) -> Value:
    """Compute `exp(x) - 1` without cancellation near 0."""
    return te.tanh(0.5 * x) * (te.exp(x) + 1.0)


@pointwise("Gelu")
def gelu(x: Value, /, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1.0 + te.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1.0 + te.erf(x * math.sqrt(0.5)))


@pointwise("HardSigmoid")
def hard_sigmoid(x: Value, /, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, min=0, max=1)


@pointwise("HardSwish")
def hard_swish(x: Value, /) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@pointwise("IsInf")
def is_inf(x: Value, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return te.any(te.all(bool(detect_negative), x == -math.inf), te.all(bool(detect_positive), x == math.inf))


@pointwise("LeakyRelu")
def leaky_relu(x: Value, /, *, alpha: float = 0.01) -> Value:
    return te.Select(x < 0, x * alpha, x)


@pointwise("Log1p")
def log1p(x: Value, /) -> Value:
    return te.log1p(x)


@pointwise("Mod")
def mod(a: Value, b: Value, /, *, fmod: Literal[0, 1] = 0) -> Value:
    if fmod and dtypes.is_float(a.dtype):
        return te.Select(a < 0, -(abs(a) % abs(b)), abs(a) % abs(b))
    return te.truncmod(a, b) if fmod else a % b


@pointwise("Pow")
def power(base: Value, exponent: Value, /) -> Value:
    if isinstance(exponent.expr, Const) and exponent.expr.value in (2, 3, 4):
        return base ** int(exponent.expr.value)  # which is a product
    if dtypes.is_float(base.dtype):
        return te.pow(base, exponent)
    if dtypes.is_float(exponent.dtype):
        return te.pow(base.astype("float64"), exponent.astype("float64"))
    return te.pow(base.astype("int64"), exponent.astype("int64"))


@pointwise("Softplus")
def softplus(x: Value, /) -> Any:
    return te.max(x, 0) + log1p(te.exp(-abs(x)))


@operator("Cast")
def cast(x: Operand, /, *, to: str, saturate: int = 1, round_mode: str = "up") -> Any:
    """Convert to the dtype named `to`. `saturate` and `round_mode` concern only floats of 8 bits."""
    return x if x.dtype == to else stage("cast", x.shape, lambda at: x[at].astype(to))


@operator("BitCast")
def bit_cast(x: Operand, /, *, to: str) -> Any:
    if "bool" in (x.dtype, to):  # which is a byte, 0 or 1
        return cast(x, to=to)
    return stage("bits", x.shape, lambda at: te.reinterpret(to, x[at]))


@operator("CastLike")
def cast_like(x: Operand, like: Operand, /, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return cast(x, to=like.dtype)
