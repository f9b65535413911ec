"""The backend of `torch.compile`. AOTAutograd gives it graphs of ATen's operators that update nothing in place."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import MutationType
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from sketchtune.errors import Error
from sketchtune.importers.torch.compiled_graph import CompiledGraph
from sketchtune.importers.torch.decompositions import DECOMPOSITIONS
from sketchtune.importers.torch.options import Options
from sketchtune.importers.torch.tensors import why_unreadable
from sketchtune.importers.torch.translate import example

AUTOGRAD_REFERENCES = 2  # to each argument of a forward graph, which the `autograd.Function` around it holds


def compile_graph(
    module: GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    if mode:
        raise Error(f"mode={mode!r} is Inductor's; to tune, give a budget, as in options={{'time_limit': 600}}")
    checked = Options(options or {})
    return aot_autograd(
        inference_compiler=partial(_forward, checked, False),
        fw_compiler=partial(_forward, checked, True),
        bw_compiler=lambda backward, _: CompiledGraph(backward, [], checked).boxed(),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=DECOMPOSITIONS,
    )(module, examples)


def _forward(options: Options, is_training: bool, module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Compile a forward graph. Its weights are the parameters and buffers that it neither updates nor trains."""
    _fix_heads(module)
    known = torch._guards.TracingContext.get().fw_metadata
    changing = {
        at
        for at, info in enumerate(known.input_info)
        if info.mutation_type is not MutationType.NOT_MUTATED or (is_training and info.requires_grad)
    }
    readable = {at for at, x in enumerate(examples) if isinstance(x, torch.Tensor) and not why_unreadable(x)}
    weights = sorted(readable.intersection(known.static_input_indices) - changing)
    return CompiledGraph(module, weights, options, AUTOGRAD_REFERENCES if is_training else 0).boxed()


def _fix_heads(module: GraphModule) -> None:
    """Have Dynamo guard on the sizes that attention needs as numbers: a head's depth, and how many share a key."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    for node in module.graph.find_nodes(op="call_function", target=attention):
        query, key = (example(each).shape for each in node.args[:2])
        for size in (query[3],) if query[1] == key[1] else (query[3], query[1], key[1]):
            int(size)
