"""Dividing an ATen graph into parts of ours, and the nodes that PyTorch runs between them.

Each node goes to the earliest stage that its operands allow. PyTorch runs the even stages, and each odd one is a part.
Views are shared: a part translates those that it reads, and PyTorch makes those that it needs from their bases. So a
view costs no copy on either side, and aliases its base as it would in eager mode.
"""

import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from sketchtune.importers.torch.translate import operands


@dataclass(frozen=True, eq=False)
class Part:
    inputs: list[Node]
    nodes: list[Node]  # in order; any other operand that they have is a constant
    outputs: list[Node]


def constants_of(graph: Graph, weights: Collection[Node]) -> set[Node]:
    """Return the nodes whose values are the same in every call, as long as those of these placeholders are."""
    found = set(weights)
    for node in graph.nodes:
        if node.op in ("get_attr", "call_function") and not has_effect(node) and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def has_effect(node: Node) -> bool:
    """Whether a call may draw random numbers, or do more than give a result. A user's operator may keep a state."""
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return node.op == "call_function" and (is_foreign or node.is_impure(impure_random=True))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False)) or node.target is torch.ops.aten._unsafe_view.default


def partition(graph: Graph, constants: Collection[Node], translatable: Collection[Node]) -> list[Node | Part]:
    """Return the parts and PyTorch's nodes, in the order in which they run."""
    stages, last_effect = dict[Node, int](), 0
    ours = set[Node]()
    for node in graph.nodes:
        stage = max((stages[each] for each in node.all_input_nodes), default=0)
        if node in translatable or (node.target is operator.getitem and node.args[0] in ours):
            ours.add(node)
            stage |= not is_view(node)
        elif has_effect(node) or node.op == "output":  # These keep their order, so the random numbers are eager's.
            stage = last_effect = max(stage + stage % 2, last_effect)
        else:
            stage += stage % 2
        stages[node] = stage

    by_stage = defaultdict[int, list[Node]](list)
    for node, stage in stages.items():
        by_stage[stage].append(node)
    views = set(filter(is_view, ours))
    needed = {
        node for node in stages if node not in ours and (node.op in ("placeholder", "output") or has_effect(node))
    }
    steps: list[Node | Part] = []
    for _, nodes in sorted(by_stage.items(), reverse=True):
        own = ours.intersection(nodes) - views
        for node in reversed(nodes):
            if node in needed and node not in own:
                steps.append(node)
                needed.update(node.all_input_nodes)
        if outputs := [node for node in nodes if node in own and node in needed]:
            steps.append(part := part_for(graph, outputs, own | views, constants))
            needed.update(part.inputs)
    return steps[::-1]


def part_for(graph: Graph, outputs: list[Node], members: Collection[Node], constants: Collection[Node]) -> Part:
    """Return the part that computes these outputs with as many of the `members` as they depend on."""
    needed, nodes, inputs = set(outputs), [], []
    for node in reversed(graph.nodes):
        if node in needed and node in members:
            nodes.append(node)
            needed.update(operands(node))
        elif node in needed and node not in constants:
            inputs.append(node)
    return Part(inputs[::-1], nodes[::-1], outputs)
