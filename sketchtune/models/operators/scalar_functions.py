"""Element-wise functions that ONNX has no name for."""

from collections.abc import Callable
from typing import Any

from sketchtune.language.value import Value
from sketchtune.models.operators.operands import Operand, broadcast, common_shape, stage, widened


def mapped(*inputs: Operand, function: Callable[..., Value]) -> Any:
    """Apply a function of scalars, with broadcasting. The result has the dtype of the first input."""

    def element(at: tuple[Any, ...]) -> Any:
        return function(*(broadcast(widened(x), at) for x in inputs)).astype(inputs[0].dtype)

    return stage(function.__name__, common_shape(*(x.shape for x in inputs)), element)
