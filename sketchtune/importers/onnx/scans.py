"""`Scan`, which is unrolled: its body is translated once for each step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sketchtune.errors import Error
from sketchtune.models.graph import Node
from sketchtune.models.graph_builder import GraphBuilder
from sketchtune.models.operators import OPERATORS
from sketchtune.models.operators.operands import axis_of

MAX_STEPS = 128  # each has kernel calls of its own, and some of those are workloads of their own


def unrolled(node: Node, builder: GraphBuilder, opset: int, body: Callable[[Sequence[str]], list[str]]) -> list[str]:
    """Return a scan's outputs. `body` translates one step, from its states and slices to its states and results."""

    def listed(name: str, count: int) -> Any:
        return node.settings.get(name) or [0] * count

    def add(operator: str, *inputs: str, **settings: Any) -> str:
        output = builder.names.fresh(node.name)
        added = builder.add(Node(node.name, node.operator, inputs, (output,), OPERATORS[operator], settings), opset)
        return added[0] if added else output

    if opset < 9:
        raise Error("it is not supported before opset 9")
    if not 0 < (count := node.settings.get("num_scan_inputs", 0)) <= len(node.inputs) or not all(node.inputs):
        raise Error(f"it is not valid with num_scan_inputs={count} and these inputs")
    states, sequences = list(node.inputs[:-count]), node.inputs[-count:]
    inputs = list(zip(sequences, listed("scan_input_axes", count), listed("scan_input_directions", count)))
    steps, *others = ((shape := builder.types[name].dims)[axis_of(axis, len(shape))] for name, axis, _ in inputs)
    if not isinstance(steps, int) or not 0 < steps <= MAX_STEPS or any(other != steps for other in others):
        raise Error(f"it is not supported for {[steps, *others]} steps, only for one fixed number up to {MAX_STEPS}")
    rows: list[list[str]] = []
    for step in range(steps):
        slices = [
            add("Gather", name, builder.add_constant("step", np.array(steps - 1 - step if back else step)), axis=axis)
            for name, axis, back in inputs
        ]
        results = body([*states, *slices])
        states, rows = results[: len(states)], [*rows, results[len(states) :]]
    outputs = zip(zip(*rows), listed("scan_output_axes", len(rows[0])), listed("scan_output_directions", len(rows[0])))
    return states + [
        add("Concat", *(add("Unsqueeze", part, axes=[axis]) for part in parts[:: -1 if back else 1]), axis=axis)
        for parts, axis, back in outputs
    ]
