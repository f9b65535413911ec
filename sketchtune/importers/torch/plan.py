"""An ATen graph, for one state of its weights, as a function that calls our parts and PyTorch's operators in turn."""

import logging
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from sketchtune.errors import Error
from sketchtune.importers.torch.folding import Folder
from sketchtune.importers.torch.options import Options
from sketchtune.importers.torch.partition import Part, constants_of, is_view, partition
from sketchtune.importers.torch.sizes import Sizes
from sketchtune.importers.torch.storages import resizable
from sketchtune.importers.torch.tensors import borrowed, inverse, is_dense, memory_order
from sketchtune.importers.torch.translate import Ports, Translator, example, is_operator, why_refused
from sketchtune.ir.spelling import Namer
from sketchtune.models.graph import Graph, TensorType
from sketchtune.runtime.pytorch.models import as_tensor

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    run: Callable[
        ..., Any
    ]  # takes a list of the values of the symbols that have ranges, and then the graph's arguments
    parts: Sequence["CompiledPart"]
    operators: int  # that compute on the graph's inputs; views, and those that were folded, do not count
    left: Counter[tuple[str, str]]  # of those, the ones that PyTorch runs, by operator and reason


class _Translated(NamedTuple):
    graph: Graph
    inputs: Ports
    outputs: Ports
    rulers: Sequence[str]  # an empty input for each symbol, whose length says its value: no tensor need have that size


class CompiledPart:
    """A part as a function of tensors. Each passes in the order of its memory, so only one with gaps is copied."""

    def __init__(self, model: Any, translated: _Translated) -> None:
        self.model, self._rulers = model, translated.rulers
        self._inputs = [(name, order) for name, (_, order) in translated.inputs.items()]
        self._outputs = [inverse(order) for _, order in translated.outputs.values()]

    def run(self, sizes: Sequence[int], *tensors: torch.Tensor) -> list[torch.Tensor]:
        arrays = {name: np.empty((size, 0), bool) for name, size in zip(self._rulers, sizes)}
        for (name, order), tensor in zip(self._inputs, tensors):
            arrays[name] = borrowed(tensor.permute(order).resolve_neg().contiguous(), keeps_alive=True)
        results = self.model(arrays)
        return [resizable(as_tensor(array.transpose(order))) for array, order in zip(results.values(), self._outputs)]


def make_plan(
    module: fx.GraphModule, weights: Mapping[fx.Node, torch.Tensor], sizes: Sizes, options: Options, tunes: bool
) -> Plan:
    """Divide a graph and compile its parts. Nodes that turn out to be in the way go to PyTorch, and it starts again."""
    constants, folder = constants_of(module.graph, weights), Folder(module, weights)
    operators = [node for node in module.graph.nodes if is_operator(node) and node not in constants]
    refused = {node: reason for node in operators if (reason := why_refused(node, sizes))}
    while True:
        steps = partition(module.graph, constants, set(operators) - refused.keys())
        parts, names = [step for step in steps if isinstance(step, Part)], Namer()
        # What PyTorch does next may depend on where each element lies, and our results have no gaps.
        if gapped := [node for part in parts for node in part.outputs if not is_dense(example(node))]:
            refused |= dict.fromkeys(map(_source, gapped), "its result has gaps")
            continue
        translated = {part: _translated(part, sizes, folder, names) for part in parts}
        if tunes:
            options.tune([each.graph for each in translated.values()])
        compiled, failed = _compiled(translated, options)
        if not failed:
            break
        refused, tunes = refused | dict.fromkeys(failed, "no kernel could be made for it"), False

    computing = [node for node in operators if not is_view(node) and "empty" not in str(node.target)]
    by_pytorch = set(steps)
    left = Counter((str(node.target), refused[node]) for node in computing if node in by_pytorch)
    plan = Plan(_stitched(module, steps, compiled), list(compiled.values()), len(computing), left)
    _report(plan)
    return plan


def _source(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _compiled(
    translated: Mapping[Part, _Translated], options: Options
) -> tuple[dict[Part, CompiledPart], list[fx.Node]]:
    """Return the parts that compile, and the nodes that keep the others from it."""
    compiled, failed = {}, []
    for part, each in translated.items():
        try:
            compiled[part] = CompiledPart(options.compile(each.graph), each)
        except Error as error:
            if options.is_strict:
                raise
            _log.warning("PyTorch will run what could not be compiled: %s", error)
            operators, culprits = list(filter(is_operator, part.nodes)), options.nodes_without_kernel(each.graph)
            failed += [node for node in operators if node.name in culprits and not is_view(node)] or operators
    return compiled, failed


def _translated(part: Part, sizes: Sizes, folder: Folder, names: Namer) -> _Translated:
    inputs, outputs = (
        {names.fresh(node.name): (node, memory_order(example(node))) for node in nodes}
        for nodes in (part.inputs, part.outputs)
    )
    rulers = {names.fresh(str(symbol)): TensorType((size, 0), "bool") for symbol, size in sizes.dims.items()}
    translator = Translator(inputs, outputs, sizes, folder.elements, names, rulers)
    for node in part.nodes:
        translator.add(node)
    return _Translated(translator.finish(), inputs, outputs, list(rulers))


def _stitched(module: fx.GraphModule, steps: Sequence[fx.Node | Part], compiled: Mapping[Part, CompiledPart]) -> Any:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    sizes = graph.placeholder("sizes")
    for step in steps:
        if isinstance(step, Part):
            call = graph.call_function(_as_function(compiled[step]), (sizes, *(copies[node] for node in step.inputs)))
            copies |= {node: graph.call_function(operator.getitem, (call, at)) for at, node in enumerate(step.outputs)}
        else:
            copies[step] = graph.node_copy(step, copies.__getitem__)
    return fx.GraphModule(module, graph).forward


def _as_function(part: CompiledPart) -> Callable[..., Any]:
    def sketchtune_part(*arguments: Any) -> list[torch.Tensor]:
        return part.run(*arguments)

    return sketchtune_part


def _report(plan: Plan) -> None:
    ours = plan.operators - plan.left.total()
    _log.info("%d of %d operators are ours (parts: %d)", ours, plan.operators, len(plan.parts), extra={"plan": plan})
    for (name, reason), count in plan.left.items():
        _log.info("PyTorch runs %s (%d of them): %s", name, count, reason)
