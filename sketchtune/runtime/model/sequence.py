"""What a compiled model asks of the object that runs its kernels, on a CPU or on a GPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from sketchtune.ir.dtypes import Array
from sketchtune.runtime.model.plan import Code, Parts, Plan, Recipe


class Memory(NamedTuple):
    """The state of one session."""

    counters: Array  # on the host
    block: Any  # on the host or on the device
    address: int  # of the block


class KernelSequence(Protocol):
    plan: Plan
    recipes: Sequence[Recipe]
    codes: Sequence[Code]  # none on a GPU, whose kernels are built whenever a model is loaded

    def parts(self) -> Parts:
        """Return the model's parts, with the weights in the host's memory."""

    def new_memory(self) -> Memory:
        """Return the state as it is before the first call."""

    def run(self, inputs: tuple[object, ...], state: Memory | None) -> Sequence[Any]:
        """Run the kernels on the inputs, in the model's order, and return new outputs."""

    def times(self, inputs: tuple[object, ...], state: Memory | None, runs: int) -> list[Sequence[float]]:
        """Return the seconds that each kernel takes, in each of several runs. They do not advance the state."""
