"""What a compiled model does in a call, as plain data. The native loop, the GPU, the file and the export all read it.

Every extent, offset and count of bytes is a *value*: a position in `Plan.values`, a straight-line program that
computes them all from the call's sizes. A saved model holds these fields by name, so they are part of its format.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array

Value: TypeAlias = int

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: b and a // b,
    "floormod": lambda a, b: b and a % b,
    "min": min,
    "max": max,
}


class Definition(NamedTuple):
    """An operation on two earlier values. For "const", `a` is the number; for "size" and "counter", its position."""

    operation: str
    a: int
    b: int = 0


class InputSize(NamedTuple):
    """A size with a range, `lo` to `hi` inclusive. An input's extent at `axis` is `scale * size + shift`."""

    name: str
    lo: int
    hi: int
    step: int
    input: int
    axis: int
    scale: int
    shift: int

    @property
    def extents(self) -> range:
        """The extent that goes with each of the size's values."""
        first, stride = self.scale * self.lo + self.shift, self.scale * self.step
        return range(first, first + stride * ((self.hi - self.lo) // self.step + 1), stride)


class Port(NamedTuple):
    """An input or an output of the model."""

    name: str
    dtype: str
    shape: Sequence[Value]
    nbytes: Value


class Place(NamedTuple):
    """Where an array lies: in a port or a weight, by position, or else at the offset `at`, which is a value."""

    kind: Literal["input", "output", "weight", "activation", "state"]
    at: int


class Copy(NamedTuple):
    """A copy of `pieces` of `nbytes`, which lie side by side at the source and `pitch` bytes apart at `to`.

    It appends to a cache, or fills an output that only reshapes something else.
    """

    before: int  # the number of a step, or that of all steps
    to: Place
    source: Place
    pieces: Value
    nbytes: Value
    pitch: Value


class Counter(NamedTuple):
    """A number from 0 to `hi` that the state carries. It starts as 0, and a call that succeeds sets it to `next`."""

    name: str
    hi: int
    next: Value


class Requirement(NamedTuple):
    """A call is refused, before any of its steps, unless the value `zero` is 0."""

    zero: Value
    message: Sequence[str | Value]

    def error(self, values: Sequence[int] | Array) -> Error:
        return Error("".join(part if isinstance(part, str) else str(values[part]) for part in self.message))


class State(NamedTuple):
    """What a session keeps between calls: `nbytes` that start as zeros. The counters come first, in 64 bits each."""

    counters: Sequence[Counter] = ()
    requirements: Sequence[Requirement] = ()
    nbytes: int = 0


class LayerTime(NamedTuple):
    name: str  # of its first node
    operators: tuple[str, ...]
    workload: str
    origin: str  # of its kernel: "record", "neighbour" or "estimate"
    latency: float  # in seconds
    flops: int


class Step(NamedTuple):
    """One call of a kernel."""

    kernel: int
    arguments: Sequence[Place | None]  # None for a constant that is read only in its packed form
    sizes: Sequence[Value]
    packed: int | None  # the weight that holds what the kernel's `prepare` made
    cleared: Sequence[tuple[int, Value]]  # the arguments that start as zeros, with their bytes
    names: Sequence[str]  # of the arguments, as the model's user knows them
    layer: LayerTime
    free_bytes: int = 0  # at the start of the block of activations, which the kernel may use as its workspace


class Plan(NamedTuple):
    sizes: Sequence[InputSize]
    values: Sequence[Definition]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    steps: Sequence[Step]
    copies: Sequence[Copy]
    activation_bytes: Value
    most_activation_bytes: int  # a number that no call exceeds
    state: State = State()

    def evaluate(self, sizes: Sequence[int], counters: Sequence[int] = ()) -> list[int]:
        """Compute every value for these sizes, and these counters of the state."""
        values: list[int] = []
        for operation, a, b in self.values:
            if operation in OPERATIONS:
                values.append(OPERATIONS[operation](values[a], values[b]))
            else:
                values.append(a if operation == "const" else (sizes if operation == "size" else counters)[a])
        return values

    def workspace(self, needs: Sequence[int]) -> tuple[int, int]:
        """Given each kernel's bytes of workspace, return where that starts in the block, and the block's bytes.

        Kernels that were built again for another processor may need more than was left free. Then it comes last.
        """
        fits = all(needs[step.kernel] <= step.free_bytes for step in self.steps)
        start = 0 if fits else self.most_activation_bytes
        return start, max(self.most_activation_bytes, start + max(needs, default=0))

    def as_json(self) -> dict[str, Any]:
        named = {field: [each._asdict() for each in getattr(self, field)] for field in ("sizes", "inputs", "outputs")}
        steps = [step._asdict() | {"layer": step.layer._asdict()} for step in self.steps]
        return self._asdict() | named | {"steps": steps}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Plan:
        def step(fields: Mapping[str, Any]) -> Step:
            layer = LayerTime(**fields["layer"])._replace(operators=tuple(fields["layer"]["operators"]))
            places = [place and Place(*place) for place in fields["arguments"]]
            return Step(**fields)._replace(arguments=places, layer=layer)

        counters, requirements, nbytes = data["state"]
        return Plan(**data)._replace(
            sizes=[InputSize(**size) for size in data["sizes"]],
            values=[Definition(*value) for value in data["values"]],
            inputs=[Port(**port) for port in data["inputs"]],
            outputs=[Port(**port) for port in data["outputs"]],
            steps=list(map(step, data["steps"])),
            copies=[Copy(before, Place(*to), Place(*source), *rest) for before, to, source, *rest in data["copies"]],
            state=State([Counter(*each) for each in counters], [Requirement(*each) for each in requirements], nbytes),
        )


class Recipe(NamedTuple):
    """What any release can build a kernel from, for any processor."""

    script: str
    trace: list[Any]  # as JSON


class Code(NamedTuple):
    """A CPU kernel, as much of it as a call needs."""

    object_code: bytes
    scratch_bytes: int
    errors: Sequence[Sequence[str | int]]  # for each status from 1 up, pieces of text and the positions of arguments

    def error(self, status: int, names: Sequence[str]) -> Error:
        return Error("".join(names[part] if isinstance(part, int) else part for part in self.errors[status - 1]))


class Parts(NamedTuple):
    """All of a compiled model but its code, which can be built from these."""

    target: Mapping[str, Any]  # as JSON
    plan: Plan
    recipes: Sequence[Recipe]
    weights: Sequence[Array]  # bytes, in the order of their first use
