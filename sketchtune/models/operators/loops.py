"""Stages that are loop nests, for the operators that no formula for one element can say."""

from collections.abc import Callable, Sequence
from typing import Any

from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import Var
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Body, Store, nest
from sketchtune.language import te
from sketchtune.language.te.tensor import Stage, TensorBuffer
from sketchtune.language.value import Value
from sketchtune.models.dims import extents_of
from sketchtune.models.operators.operands import Sizes, Tensor


class Loops:
    """A stage under construction: declare its tensors, and then `finish` it with the statements that fill them."""

    def __init__(self) -> None:
        self._stage = Stage()

    def output(self, name: str, shape: Sizes, dtype: str) -> Tensor:
        self._stage.outputs += (TensorBuffer(name, extents_of(shape), dtype, stage=self._stage),)
        return Tensor(self._stage.outputs[-1])

    def variable(self, name: str, dtype: str) -> Value:
        self._stage.allocs += (Buffer(name, (), dtype),)
        return Value(Load(self._stage.allocs[-1], ()))

    def finish(self, *parts: Body) -> None:
        stage, body = self._stage, sum(parts, ())
        loaded = dict.fromkeys(expr.buffer for expr in all_expressions(body) if isinstance(expr, Load))
        stage.body, stage.inputs = body, tuple(b for b in loaded if b not in stage.outputs + stage.allocs)


def over(shape: Sizes, body: Callable[[tuple[Any, ...]], Sequence[Body]]) -> Body:
    """Return loops over a shape, in row-major order, around the statements that `body` gives for its indices."""
    counters = [Var(f"i{dim}", extent) for dim, extent in enumerate(extents_of(shape))]
    return nest(counters, sum(body(tuple(Value(var.index) for var in counters)), ()))


def assign(element: Value, value: Any) -> Body:
    assert isinstance(element.expr, Load)
    return (Store(element.expr.buffer, element.expr.indices, te.const(value, element.dtype).expr),)


def when(condition: Value, *parts: Body) -> Body:
    return branch([condition.expr], sum(parts, ()))
