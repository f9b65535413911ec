"""Common subexpressions: a node that repeats an earlier one is dropped. Exporters make a mask anew for each layer."""

from collections.abc import Hashable
from dataclasses import replace

from sketchtune.models.expansion import frozen
from sketchtune.models.graph import Graph, Node


def merge_common_nodes(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}
    same: dict[str, str] = {}  # for the outputs of dropped nodes
    nodes, outputs = [], set(graph.outputs)
    for node in graph.nodes:
        if not same.keys().isdisjoint(node.inputs):
            node = replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))
        earlier = node
        if not node.implementation.custom:
            key = node.implementation, node.inputs, frozen(node.settings), *map(bool, node.outputs)
            earlier = first.setdefault(key, node)
        if earlier is node or not outputs.isdisjoint(node.outputs):
            nodes.append(node)
        else:
            same |= zip(node.outputs, earlier.outputs)
    return replace(graph, nodes=tuple(nodes))
