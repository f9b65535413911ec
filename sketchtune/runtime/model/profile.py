"""The time and the arithmetic of each layer within a running model."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from sketchtune.analysis.flops import flops
from sketchtune.ir import dtypes
from sketchtune.language.func import at_sizes, parse
from sketchtune.runtime.model.plan import LayerTime, Plan
from sketchtune.runtime.model.sequence import KernelSequence, Memory

RUNS = 9  # Their median ignores the first, which is cold, and a few that are disturbed.


def ones_beside(plan: Plan, given: Mapping[str, Any], state: Memory | None) -> dict[str, Any]:
    """Return ones for the inputs that are not given, in shapes that go with those that are."""
    values = _values_for(plan, given, state)
    missing = [port for port in plan.inputs if port.name not in given]
    return {port.name: np.ones([values[n] for n in port.shape], dtypes.numpy(port.dtype)) for port in missing}


def profile(sequence: KernelSequence, inputs: Sequence[Any], state: Memory | None) -> list[LayerTime]:
    plan, latencies = sequence.plan, np.median(sequence.times(tuple(inputs), state, RUNS), axis=0)
    values = _values_for(plan, {port.name: array for port, array in zip(plan.inputs, inputs)}, state)

    @cache
    def counted(kernel: int, *sizes: int) -> int:
        return flops(at_sizes(parse(sequence.recipes[kernel].script), sizes))

    layers = [step.layer._replace(latency=float(latency)) for step, latency in zip(plan.steps, latencies)]
    return [
        layer._replace(flops=counted(step.kernel, *(values[n] for n in step.sizes))) if step.sizes else layer
        for step, layer in zip(plan.steps, layers)
    ]


def _values_for(plan: Plan, given: Mapping[str, Any], state: Memory | None) -> list[int]:
    """Evaluate a plan at the sizes of some inputs. A size that none of them has is at its upper end."""
    sizes = [size.hi for size in plan.sizes]
    for port in plan.inputs:
        for value, extent in zip(port.shape, getattr(given.get(port.name), "shape", ())):
            for n, size in enumerate(plan.sizes):
                if value == plan.inputs[size.input].shape[size.axis] and extent in size.extents:
                    sizes[n] = (int(extent) - size.shift) // size.scale
    return plan.evaluate(sizes, state.counters.tolist() if state else ())
