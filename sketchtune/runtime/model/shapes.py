"""The shapes of a model's ports: what they are in terms of its sizes, and why some inputs do not fit them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir import ops, polynomials
from sketchtune.ir.index import Index, Size, Symbolic
from sketchtune.ir.sizes import size_of
from sketchtune.ir.tensor_type import TensorType
from sketchtune.runtime.arguments import check_dtype
from sketchtune.runtime.model.plan import Plan, Port, Value
from sketchtune.runtime.sizes import SizeReader

_IN_NORMAL_FORM = {"mul": polynomials.product, "floordiv": polynomials.quotient, "floormod": polynomials.remainder}


def sizes_of(plan: Plan, arrays: Sequence[Any], counters: Sequence[int]) -> tuple[int, ...]:
    """Read the sizes from the inputs, on the host or on a device. Inputs that do not fit are an `Error`."""
    for port, array in zip(plan.inputs, arrays):
        check_dtype(f"input {port.name}", array, port.dtype)
    shapes = Shapes(plan, counters=counters)
    declared = {name: list(map(size_of, kind.shape)) for name, kind in shapes.inputs.items()}
    given = {name: array.shape for name, array in zip(declared, arrays)}
    try:
        return tuple(SizeReader(shapes.sizes, declared, "input").read(given).values())
    except Error as error:
        used = {var.name for kind in Shapes(plan).inputs.values() for n in kind.shape for var in size_of(n).vars}
        held = [f"{each.name} is {value}" for each, value in zip(plan.state.counters, counters) if each.name in used]
        raise Error(f"{error}" + f" (in the state, {' and '.join(held)})" * bool(held)) from None


class Shapes:
    """A plan's values as expressions again. The sizes may be given other `names`, and the counters numbers."""

    def __init__(self, plan: Plan, names: Sequence[str] = (), counters: Sequence[int] = ()) -> None:
        self._plan = plan
        self._counters = list(map(Index, counters)) or [Size(c.name, 0, c.hi).index for c in plan.state.counters]
        self.sizes = [Size(names[n] if names else s.name, s.lo, s.hi, s.step) for n, s in enumerate(plan.sizes)]
        self._index = cache(self._expression)
        self.inputs = {port.name: self._type(port) for port in plan.inputs}
        self.outputs = {port.name: self._type(port) for port in plan.outputs}

    def _type(self, port: Port) -> TensorType:
        extents = map(self._index, port.shape)
        return TensorType(tuple(Symbolic(extent) if extent.terms else extent.const for extent in extents), port.dtype)

    def _expression(self, value: Value) -> Index:
        operation, a, b = self._plan.values[value]
        if operation in ("size", "const"):
            return self.sizes[a].index if operation == "size" else Index(a)
        if operation == "counter":
            return self._counters[a]
        if operation in _IN_NORMAL_FORM:
            return _IN_NORMAL_FORM[operation](self._index(a), self._index(b))
        return ops.index(ops.op(operation, self._index(a), self._index(b)))
