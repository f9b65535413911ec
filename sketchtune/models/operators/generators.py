"""Operators that read no tensor. They are folded to constants, unless they depend on a size that has a range."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.models.dims import is_ranged, maximum
from sketchtune.models.operators.operands import Operand, Sizes, only, stage
from sketchtune.models.operators.registry import operator

_ZERO = np.zeros(1, np.float32)


@operator("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: NDArray[Any] = _ZERO) -> Any:
    return stage("filled", shape, lambda at: te.const(value.item(), value.dtype.name))


@operator("Range")
def range_(start: Any, limit: Any, delta: Any, *, dtype: str = "int64", stash_type: int = 1) -> Any:
    """Count from `start` up to `limit`. An importer gives `dtype`, which in ONNX is that of the inputs."""
    start, limit, delta = numbers = only(start), only(limit), only(delta)
    if delta == 0:
        raise Error("its step is 0")
    if all(not isinstance(number, float) or number.is_integer() for number in numbers):
        start, limit, delta = (int(number) if isinstance(number, float) else number for number in numbers)
        count = -((start - limit) // delta)
    elif is_ranged(numbers):
        raise Error("with a size that has a range, its start, limit and step must be whole numbers")
    else:
        count = math.ceil((limit - start) / delta)

    def element(at: tuple[Any, ...]) -> Any:
        steps = at[0].astype("float64") if dtypes.is_float(dtype) else at[0]
        return te.const(steps * delta + start, dtype)

    return stage("range", [maximum(count, 0)], element)


@operator("EyeLike")
def eye_like(x: Operand, /, *, dtype: str | None = None, k: int = 0) -> Any:
    return stage("eye", x.shape, lambda at: (at[1] - at[0] == k).astype(dtype or x.dtype))


def listed(*, values: NDArray[Any], dtype: str) -> Any:
    """Return a small tensor of whole numbers and `Dim`s, such as a shape."""

    def element(at: tuple[Any, ...]) -> Any:
        (_, result), *others = ((place, te.const(value, dtype)) for place, value in np.ndenumerate(values))
        for place, value in others:
            result = te.Select(te.all(*(i == j for i, j in zip(at, place))), value, result)
        return result

    return stage("sizes", values.shape, element)
