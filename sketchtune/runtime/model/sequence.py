"""What a compiled model asks of the object that runs its kernels, on a CPU or on a GPU."""

from collections.abc import Sequence
from typing import Any, Protocol

from sketchtune.runtime.model.plan import Code, Parts, Plan, Recipe


class KernelSequence(Protocol):
    plan: Plan
    recipes: Sequence[Recipe]
    codes: Sequence[Code]  # none on a GPU, whose kernels are built whenever a model is loaded

    def parts(self) -> Parts:
        """Return the model's parts, with the weights in the host's memory."""

    def run(self, inputs: tuple[object, ...]) -> Sequence[Any]:
        """Run the kernels on the inputs, in the model's order, and return new outputs."""

    def times(self, inputs: tuple[object, ...], runs: int) -> list[Sequence[float]]:
        """Return the seconds that each kernel takes, in each of several runs."""
