"""The values that translations of ATen's operators take and give, and the means to make new ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.models.dims import Dim
from sketchtune.models.graph import Node
from sketchtune.models.graph_builder import GraphBuilder
from sketchtune.models.operators import OPERATORS
from sketchtune.models.operators.registry import Implementation

OPSET = 21  # the version of ONNX's conventions that the translations follow


@dataclass(frozen=True)
class Term:
    """A value in the graph that is being built. It has no strides: those matter only at the graph's ends."""

    name: str
    shape: tuple[Any, ...]
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Emitter:
    """Adds the library's operators to a graph, on behalf of one ATen node."""

    builder: GraphBuilder
    name: str
    operator: str
    shape: tuple[Any, ...] = ()  # of the node's first result, as PyTorch infers it
    dtype: str = "float32"  # likewise
    source: Any = None  # the fake tensor of its first operand, for the one operator whose meaning depends on strides

    def __call__(self, operator: str | Callable[..., Any], *inputs: Any, **settings: Any) -> Term:
        return self.several(1, operator, *inputs, **settings)[0]

    def several(self, count: int, operator: str | Callable[..., Any], *inputs: Any, **settings: Any) -> list[Term]:
        """Add an operator, by its name or its function, and return its first `count` outputs.

        An input is a term, None, or a number, which takes the type in which the first term's arithmetic is done.
        """
        like = next((dtypes.widened(x.dtype) for x in inputs if isinstance(x, Term) and x.dtype != "bool"), "bool")
        names = tuple("" if x is None else (x if isinstance(x, Term) else self.cast(x, like)).name for x in inputs)
        outputs = tuple(self.builder.names.fresh(self.name) for _ in range(count))
        implementation = OPERATORS[operator] if isinstance(operator, str) else Implementation(operator)
        results = self.builder.add(Node(self.name, self.operator, names, outputs, implementation, settings), OPSET)
        return [self.term(name) for name in results or ()]

    def term(self, name: str) -> Term:
        return Term(name, self.builder.types[name].dims, self.builder.types[name].dtype)

    def cast(self, x: Any, dtype: str) -> Term:
        """Convert a term or a number."""
        if isinstance(x, Term):
            return x if x.dtype == dtype else self("Cast", x, to=dtype)
        if isinstance(x, Dim):
            return self.cast(self.term(self.builder.add_sizes("size", x)), dtype)
        if not isinstance(x, bool | int | float):
            raise Error(f"it is given a {type(x).__name__}")
        if dtype in dtypes.INTEGERS and not dtypes.limits(dtype)[0] <= x <= dtypes.limits(dtype)[1]:
            raise Error(f"{x} is beyond the range of {dtype}")
        with np.errstate(over="ignore"):
            return self.term(self.builder.add_constant("number", np.array(x).astype(dtypes.numpy(dtype))))

    def reshape(self, x: Term, shape: Any) -> Term:
        return x if x.shape == tuple(shape) else self("Reshape", x, shape=list(shape), allowzero=1)

    def permute(self, x: Term, order: Any) -> Term:
        return x if list(order) == list(range(x.ndim)) else self("Transpose", x, perm=list(order))

    def expand(self, x: Term, shape: Any) -> Term:
        return x if x.shape == tuple(shape) else self("Expand", x, shape=list(shape))
