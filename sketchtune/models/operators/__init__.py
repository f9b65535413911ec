"""The library of operators, written in `te`, that every importer translates to.

Its vocabulary is ONNX's operator names and attribute conventions, but it does not use the `onnx` package. An operator
is a function that returns its outputs, or returns an input if it does nothing. Its signature says what it accepts:

- Parameters before `/`, and `*rest`, are inputs that it reads as tensors.
- Parameters between `/` and `*` are numbers or lists, from an attribute or from an input that must be constant. ONNX
  has turned many attributes into inputs over the years, and this serves both.
- Parameters after `*` are attributes, and a `Literal` lists the values accepted. The graph builder fills in two:
  `opset` is the version of ONNX's conventions that the node follows, and `outputs` is the number of its outputs.

A size, in a shape or in a setting, is an int or a `Dim`. Use `dims.minimum` and `dims.maximum` on them, and `== 0` to
ask whether one is always 0: Python's `min`, `max` and `if` refuse a range over which their answer changes.
"""

from sketchtune.models.operators import (
    block_quantised,
    elementwise,
    fourier,
    fused_attention,
    fused_layers,
    generators,
    integer,
    movement,
    normalisation,
    products,
    quantisation,
    recurrent,
    reductions,
    resize,
    sampling,
    scatters,
    selection,
    windows,
)
from sketchtune.models.operators.registry import OPERATORS

__all__ = [
    "OPERATORS",
    "block_quantised",
    "elementwise",
    "fourier",
    "fused_attention",
    "fused_layers",
    "generators",
    "integer",
    "movement",
    "normalisation",
    "products",
    "quantisation",
    "recurrent",
    "reductions",
    "resize",
    "sampling",
    "scatters",
    "selection",
    "windows",
]
