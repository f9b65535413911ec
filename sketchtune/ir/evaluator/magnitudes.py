"""How each operator propagates magnitudes, which are the scale of a value's rounding error.

A magnitude is a value's absolute size had nothing cancelled on the way: for a sum, the sum of |terms|. Rounding moves
the value by a small multiple of `eps * magnitude`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Number(NamedTuple):
    """Values and their magnitudes. A magnitude of None stands for the absolute value."""

    value: Any
    magnitude: Any = None


def magnitude_of(number: Number) -> Any:
    return abs(number.value) if number.magnitude is None else number.magnitude


# The derivative of the result `y` by each argument, up to sign. `xp` has NumPy's functions.
_SLOPES: dict[str, Callable[..., Sequence[Any]]] = {
    "div": lambda xp, y, a, b: (1 / b, y / b),
    "floormod": lambda xp, y, a, b: (1.0, xp.floor(a / b)),
    "pow": lambda xp, y, a, b: (b * y / a, y * xp.log(abs(a))),
    "exp": lambda xp, y, x: (y,),
    "log": lambda xp, y, x: (1 / x,),
    "log2": lambda xp, y, x: (1 / (x * math.log(2)),),
    "log10": lambda xp, y, x: (1 / (x * math.log(10)),),
    "sqrt": lambda xp, y, x: (0.5 / y,),
    "rsqrt": lambda xp, y, x: (0.5 * y / x,),
    "tanh": lambda xp, y, x: (1 - y * y,),
    "sigmoid": lambda xp, y, x: (y * (1 - y),),
    "erf": lambda xp, y, x: (2 / math.sqrt(math.pi) * xp.exp(-x * x),),
    "sin": lambda xp, y, x: (1.0,),
    "cos": lambda xp, y, x: (1.0,),
    **dict.fromkeys(("asin", "acos", "acosh"), lambda xp, y, x: (abs(1 - x * x) ** -0.5,)),
    "atan": lambda xp, y, x: (1 / (1 + x * x),),
    "atan2": lambda xp, y, a, b: (b / (a * a + b * b), a / (a * a + b * b)),
    **dict.fromkeys(("sinh", "cosh"), lambda xp, y, x: (abs(y) + 1,)),  # which is no less than either
    "asinh": lambda xp, y, x: ((1 + x * x) ** -0.5,),
    "atanh": lambda xp, y, x: (1 / (1 - x * x),),
    "hypot": lambda xp, y, a, b: (a / y, b / y),
}
# These operators have a pole or the end of their domain at 0 in the argument at this position, so the derivative holds
# only for errors that are small beside that argument. Other derivatives hold for errors that are small beside 1.
_POLES = {"div": 1, "pow": 0, "log": 0, "log2": 0, "log10": 0, "sqrt": 0, "rsqrt": 0, "atan2": 0}
_POLES_AT_ONE = ("asin", "acos", "acosh", "atanh")  # and at -1
_LINEAR = 1e300  # division is linear in its dividend, so that derivative holds for any finite error


class Magnitudes(NamedTuple):
    """The propagation rules. They work on NumPy arrays, or on any values for which `xp` has NumPy's functions."""

    error: float  # the largest error of any value, as a share of its magnitude
    wary: bool = False  # If set, a magnitude is infinite where the error is too large for the derivative to hold.
    xp: Any = np

    def of(self, name: str, result: Any, args: Sequence[Number]) -> Any:
        """Return the magnitude of an operator's result, or None if it is the result's absolute value."""
        xp = self.xp
        if name in ("add", "sub"):
            return magnitude_of(args[0]) + magnitude_of(args[1])
        if name in _SLOPES:
            slopes = _SLOPES[name](xp, result, *(arg.value for arg in args))
            # `fmax` drops the NaN of 0 * inf: exp(-inf) is exactly 0.
            total = sum((xp.fmax(abs(slope) * magnitude_of(arg), 0.0) for slope, arg in zip(slopes, args)), abs(result))
            if not self.wary:
                return total
            for position, arg in enumerate(args):
                if arg.magnitude is not None:
                    reach = abs(arg.value) if _POLES.get(name) == position else _LINEAR if name == "div" else 1.0
                    reach = abs(1 - abs(arg.value)) if name in _POLES_AT_ONE else reach
                    total = xp.where(self.error * self.excess(arg) <= 0.5 * reach, total, math.inf)
            return total
        if all(arg.magnitude is None for arg in args):
            return None
        if name == "mul":
            if any(arg.magnitude is None for arg in args):
                return magnitude_of(args[0]) * magnitude_of(args[1])
            (a, b), (c, d) = self.product_terms(*args)
            return a * b + c * d
        if name in ("min", "max"):
            return abs(result) + xp.maximum(self.excess(args[0]), self.excess(args[1]))
        return args[0].magnitude if name in ("neg", "abs") else None

    def product_terms(self, a: Number, b: Number) -> list[tuple[Any, Any]]:
        """Two pairs of factors, whose products add up to the magnitude of `a * b`."""
        beyond = self.excess(b)
        return [(magnitude_of(a), abs(b.value) + self.error * beyond), (abs(a.value), beyond)]

    def excess(self, number: Number) -> Any:
        """By how much a magnitude exceeds its value. An infinity or a NaN is taken as exact."""
        if number.magnitude is None:
            return 0.0
        beyond = number.magnitude - abs(number.value)
        if self.wary:  # A magnitude of 0 * inf is unknown too.
            beyond = self.xp.where((beyond == beyond) | (abs(number.value) == math.inf), beyond, math.inf)
        return self.xp.fmax(beyond, 0.0)
