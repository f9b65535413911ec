"""Computing the nodes that depend only on weights. PyTorch does it, once, so they may use any operator."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from sketchtune.importers.torch.tensors import borrowed
from sketchtune.ir.dtypes import Array


class Folder:
    def __init__(self, module: GraphModule, weights: Mapping[Node, torch.Tensor]) -> None:
        self._module = module
        self._values: dict[Node, Any] = dict(weights)
        self._storages = {weight.untyped_storage() for weight in weights.values()}

    def elements(self, node: Node) -> Array:
        """Return a constant's elements. Those of a weight, or of a view of one, are borrowed from it."""
        with torch.no_grad():
            tensor = self._value(node)
        return borrowed(tensor) if tensor.untyped_storage() in self._storages else borrowed(tensor, keeps_alive=True)

    def _value(self, wanted: Node) -> Any:
        pending = [wanted]
        while pending:
            node: Any = pending.pop()
            if missing := [each for each in node.all_input_nodes if each not in self._values]:
                pending += [node, *missing]
            elif node.op == "get_attr":
                self._values[node] = attrgetter(node.target)(self._module)
            elif node not in self._values:
                args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
                self._values[node] = node.target(*args, **kwargs)
        return self._values[wanted]
