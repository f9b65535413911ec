"""Element-wise operators. The library converts nothing by itself, so PyTorch's type promotion is spelt out here."""

from collections.abc import Callable
from typing import Any

import torch

from sketchtune.errors import Error
from sketchtune.importers.torch.aten.registry import translates
from sketchtune.importers.torch.tensors import DTYPES
from sketchtune.importers.torch.terms import Emitter, Term
from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.models.operators.elementwise import expm1
from sketchtune.models.operators.scalar_functions import mapped


def _operands(g: Emitter, *operands: Any, dtype: str | None = None) -> list[Term]:
    """Convert operands to the result's dtype. A number is not rounded to a half float, and bools count as 0 and 1."""
    dtype = dtype or g.dtype
    terms = [g.cast(x, dtype if isinstance(x, Term) else dtypes.widened(dtype)) for x in operands]
    return [g.cast(x, "uint8") for x in terms] if dtype == "bool" else terms


def _in_result_type(operator: str | Callable[..., Any]) -> Callable[..., Term]:
    if isinstance(operator, str):
        return lambda g, *operands: g(operator, *_operands(g, *operands))
    return lambda g, *operands: g(mapped, *_operands(g, *operands), function=operator)


def _rounding(operator: str | Callable[..., Any]) -> Callable[..., Term]:
    return lambda g, x: _in_result_type(operator)(g, x) if dtypes.is_float(x.dtype) else x


def _logical(operator: str) -> Callable[..., Term]:
    return lambda g, *operands: g(operator, *(g.cast(x, "bool") for x in operands))


def _bitwise(logical: str) -> Callable[..., Term]:
    return lambda g, *xs: (_logical(logical) if g.dtype == "bool" else _in_result_type(f"Bitwise{logical}"))(g, *xs)


def _comparison(operator: str) -> Callable[..., Term]:
    def compare(g: Emitter, a: Term, b: Any) -> Term:
        dtype = DTYPES[torch.result_type(*map(_of_same_kind, (a, b)))]
        return g(operator, *_operands(g, g.cast(a, dtype), g.cast(b, dtype), dtype=dtype))

    return compare


def _of_same_kind(x: Any) -> Any:
    """Return something that PyTorch promotes as it would `x`."""
    if isinstance(x, Term):
        return torch.empty([1] * min(x.ndim, 1), dtype=getattr(torch, x.dtype), device="meta")
    return x if isinstance(x, int | float) else 0


_PLAIN: dict[str, str | Callable[..., Any]] = {
    "abs": "Abs",
    **{name.lower(): name for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh")},
    "cos": "Cos",
    "erf": "Erf",
    "exp": "Exp",
    "exp2": te.exp2,
    "expm1": expm1,
    "log": "Log",
    "log10": te.log10,
    "log1p": "Log1p",
    "log2": te.log2,
    "maximum clamp_min clamp_min.Tensor": "Max",
    "minimum clamp_max clamp_max.Tensor": "Min",
    "mul.Tensor mul.Scalar": "Mul",
    "neg": "Neg",
    "reciprocal": "Reciprocal",
    "relu": "Relu",
    "rsqrt": te.rsqrt,
    "sigmoid": "Sigmoid",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "tan": "Tan",
    "tanh": "Tanh",
    "div.Tensor div.Scalar true_divide.Tensor": "Div",
    "hardswish": "HardSwish",
    "_prelu_kernel": "PRelu",
}
_ROUNDINGS: dict[str, str | Callable[..., Any]] = {
    "ceil": "Ceil",
    "floor": "Floor",
    "round": "Round",
    "trunc": te.trunc,
}
_COMPARISONS = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}

for _names, _operator in _PLAIN.items():
    translates(_names)(_in_result_type(_operator))
for _name, _operator in _ROUNDINGS.items():
    translates(_name)(_rounding(_operator))
for _name, _operator in _COMPARISONS.items():
    translates(f"{_name}.Tensor {_name}.Scalar")(_comparison(_operator))
for _name in ("and", "or", "xor", "not"):
    translates(f"logical_{_name}")(_logical(_name.title()))
    translates("bitwise_not" if _name == "not" else f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(
        _bitwise(_name.title())
    )


@translates("ne.Tensor ne.Scalar")
def not_equal(g: Emitter, a: Term, b: Any) -> Term:
    return g("Not", _comparison("Equal")(g, a, b))


@translates("add.Tensor add.Scalar")
def add(g: Emitter, a: Any, b: Any, alpha: Any = 1) -> Term:
    return _combined(g, "Add", a, b, alpha)


@translates("sub.Tensor sub.Scalar")
def subtract(g: Emitter, a: Any, b: Any, alpha: Any = 1) -> Term:
    return _combined(g, "Sub", a, b, alpha)


@translates("rsub.Tensor rsub.Scalar")
def subtract_from(g: Emitter, a: Any, b: Any, alpha: Any = 1) -> Term:
    return _combined(g, "Sub", b, a, alpha)


def _combined(g: Emitter, operator: str, a: Any, b: Any, alpha: Any) -> Term:
    a, b = _operands(g, a, b)
    return g(operator, a, b if alpha == 1 else g("Mul", g.cast(b, dtypes.widened(b.dtype)), alpha))


@translates("div.Tensor_mode div.Scalar_mode")
def divide(g: Emitter, a: Any, b: Any, *, rounding_mode: str | None) -> Term:
    if rounding_mode == "floor":
        return floor_divide(g, a, b)
    quotient = g("Div", *_division_operands(g, a, b))
    return _rounding(te.trunc)(g, quotient) if rounding_mode else quotient


@translates("floor_divide floor_divide.Scalar")
def floor_divide(g: Emitter, a: Any, b: Any) -> Term:
    if dtypes.is_float(g.dtype):
        raise Error("it divides floats and rounds down")
    return g(mapped, *_division_operands(g, a, b), function=te.floordiv)


@translates("remainder.Tensor remainder.Scalar")
def remainder(g: Emitter, a: Any, b: Any) -> Term:
    return g("Mod", *_division_operands(g, a, b))


@translates("fmod.Tensor fmod.Scalar")
def fmod(g: Emitter, a: Any, b: Any) -> Term:
    return g("Mod", *_division_operands(g, a, b), fmod=1)


def _division_operands(g: Emitter, a: Any, b: Any) -> list[Term]:
    if not dtypes.is_float(g.dtype) and (isinstance(b, Term) or b == 0):
        raise Error("an integer divisor may be zero, which has to raise an error")
    return _operands(g, a, b)


@translates("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(g: Emitter, base: Any, exponent: Any) -> Term:
    if not dtypes.is_float(g.dtype) and (isinstance(exponent, Term) or exponent < 0):
        raise Error("an integer's exponent may be negative")
    special: dict[Any, Any] = {0.5: "Sqrt", -0.5: te.rsqrt, -1: "Reciprocal", 1: "Identity"}
    if isinstance(exponent, int | float) and exponent in special:
        return _in_result_type(special[exponent])(g, base)
    return g("Pow", *_operands(g, base, exponent))


@translates("where.self")
def where(g: Emitter, condition: Term, a: Any, b: Any) -> Term:
    return g("Where", g.cast(condition, "bool"), g.cast(a, g.dtype), g.cast(b, g.dtype))


@translates("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(g: Emitter, x: Term, mask: Term, value: Any) -> Term:
    return where(g, mask, value, x)


@translates("clamp clamp.Tensor")
def clamp(g: Emitter, x: Term, min: Any = None, max: Any = None) -> Term:
    (x,), bounds = _operands(g, x), (None if bound is None else _operands(g, bound)[0] for bound in (min, max))
    return g("Clip", x, *bounds)


@translates("hardtanh")
def hardtanh(g: Emitter, x: Term, min_val: Any = -1, max_val: Any = 1) -> Term:
    return clamp(g, x, min_val, max_val)


@translates("sign sgn")
def sign(g: Emitter, x: Term) -> Term:
    if x.dtype == "bool":
        return x
    return g("Where", g("IsNaN", x), g.cast(0, x.dtype), g("Sign", x))


@translates("isnan")
def is_nan(g: Emitter, x: Term) -> Term:
    return not_equal(g, x, x)


@translates("isinf")
def is_infinite(g: Emitter, x: Term) -> Term:
    return g("IsInf", x if dtypes.is_float(x.dtype) else g.cast(x, "float32"))


@translates("gelu")
def gelu(g: Emitter, x: Term, *, approximate: str = "none") -> Term:
    return g("Gelu", x, approximate=approximate)


@translates("silu")
def silu(g: Emitter, x: Term) -> Term:
    x = g.cast(x, dtypes.widened(x.dtype))
    return g("Mul", x, g("Sigmoid", x))


@translates("hardsigmoid")
def hard_sigmoid(g: Emitter, x: Term) -> Term:
    return g("HardSigmoid", x, alpha=1 / 6)


@translates("leaky_relu")
def leaky_relu(g: Emitter, x: Term, negative_slope: float = 0.01) -> Term:
    return g("LeakyRelu", x, alpha=negative_slope)
