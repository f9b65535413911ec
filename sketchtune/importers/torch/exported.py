"""The steps from a module to one graph, through `torch.export`."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from sketchtune.errors import Error
from sketchtune.importers.torch.decompositions import DECOMPOSITIONS
from sketchtune.importers.torch.folding import Folder
from sketchtune.importers.torch.partition import constants_of, part_for
from sketchtune.importers.torch.sizes import Sizes, as_range, element_counts, ranges_for
from sketchtune.importers.torch.translate import Ports, Translator, example, is_operator, why_refused
from sketchtune.ir.spelling import Namer
from sketchtune.models.graph import Graph


def convert(module: Any, args: Any, dynamic_shapes: Any) -> Graph:
    program = _exported(module, args, dynamic_shapes)
    signature, graph = program.graph_signature, program.graph
    if updated := [spec.target for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT]:
        raise Error(
            f"the module updates {updated[0]!r} in place, and a model cannot; call .eval(), or use torch.compile"
        )
    placeholders, state = graph.find_nodes(op="placeholder"), program.state_dict | program.constants
    weights = {
        node: state[spec.target]
        for node, spec in zip(placeholders, signature.input_specs)
        if spec.kind is not InputKind.USER_INPUT
    }
    given = [node for node in placeholders if node not in weights and isinstance(example(node), torch.Tensor)]
    inputs: Ports = {node.name: (node, range(example(node).ndim)) for node in given}
    outputs = _outputs(program, names := Namer(inputs))

    sizes, constants = _sizes(program, given, dynamic_shapes), constants_of(graph, weights)
    members = {node for node in graph.nodes if node.op == "call_function" and node not in constants}
    nodes = part_for(graph, [node for node, _ in outputs.values()], members, constants).nodes
    refused = defaultdict[str, list[str]](list)
    for node in filter(is_operator, nodes):
        if reason := why_refused(node, sizes):
            refused[f"{node.target}: {reason}"].append(repr(node.name))
    if refused:
        lines = (f"\n  {problem} ({', '.join(where)})" for problem, where in refused.items())
        advice = 'torch.compile(module, backend="sketchtune") leaves such operators to PyTorch'
        advice += "; a module in training mode may only need .eval()" if module.training else ""
        raise Error(f"cannot import {type(module).__name__}:{''.join(lines)}\n{advice}")

    folder = Folder(program.graph_module, weights)
    translator = Translator(inputs, outputs, sizes, lambda node: np.copy(folder.elements(node)), names)
    for node in nodes:
        translator.add(node)
    return translator.finish()


def _exported(module: Any, args: Any, dynamic_shapes: Any) -> Any:
    if not isinstance(module, torch.nn.Module):
        raise Error(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
    if not isinstance(args, Sequence | Mapping):
        raise Error(f"args must be a tuple of example inputs or a dict of them by name, not a {type(args).__name__}")
    positional, named = ((), dict(args)) if isinstance(args, Mapping) else (tuple(args), {})
    if any(isinstance(x, np.ndarray) for x in pytree.tree_leaves((positional, named))):
        raise Error("the example inputs must be tensors, not NumPy arrays; convert them with torch.from_numpy")
    dynamic_shapes = pytree.tree_map_only(range, _as_dim, dynamic_shapes)
    table = torch.export.default_decompositions().materialize()
    composite = {
        op: parts
        for op, parts in table.items()
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    }
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.export.export(module, positional, named, dynamic_shapes=dynamic_shapes)
            return program.run_decompositions(composite | DECOMPOSITIONS)
    except Exception as error:
        is_one = re.search(r"specialized it to be a constant \(1\)|0/1 specialized", str(error))
        cause = "it takes a size of 1 to be fixed; give an example of at least 2 where a size is dynamic. " * bool(
            is_one
        )
        raise Error(f"torch.export cannot trace {type(module).__name__}: {cause}{error}") from error


def _as_dim(values: range) -> Any:
    """Tracing finds out which of these sizes must be equal."""
    if values.step != 1 or not values:
        raise Error(f"{values} must be a range of step 1 with a value; write a step as in 32 * torch.export.Dim(name)")
    return torch.export.Dim.DYNAMIC(min=values[0], max=values[-1]) if len(values) > 1 else None


def _sizes(program: Any, inputs: Sequence[Node], dynamic_shapes: Any) -> Sizes:
    """Give each dynamic size the range that the user gave it, or if that has no upper end, one around the example's."""
    names, values = dict[Any, str](), dict[Any, int]()
    for node in inputs:
        for dim, size in enumerate(example(node).shape):
            for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
                names.setdefault(symbol, f"{node.name}_dim{dim}")
                values[symbol] = int(size.node.shape_env.backed_var_to_val[symbol])
    bounds = {symbol: program.range_constraints[symbol] for symbol in values}
    given = {symbol: int(each.upper) for symbol, each in bounds.items() if each.upper.is_Integer}
    allowed = {symbol: as_range(each, 1) for symbol, each in bounds.items()}
    # Tracing starts every size at 2, and itself restores a lower start of 1 only for a `Dim` with a name.
    from_one = {each.stop for each in pytree.tree_leaves(dynamic_shapes) if isinstance(each, range) and 1 in each}
    allowed |= {key: range(1, each.stop) for key, each in allowed.items() if each.start == 2 and each.stop in from_one}
    return Sizes(ranges_for(values, allowed, element_counts(program.graph), given), names)


def _outputs(program: Any, names: Namer) -> Ports:
    """Name the tensors that a module returns by their keys or fields, or else `output`, `output_1` and so on."""
    (results,) = program.graph.output_node().args
    ports = {}
    for path, at in pytree.tree_leaves_with_path(
        pytree.tree_unflatten(range(len(results)), program.call_spec.out_spec)
    ):
        if isinstance(node := results[at], Node) and isinstance(example(node), torch.Tensor):
            words = (getattr(step, "key", None) or getattr(step, "name", None) for step in path)
            ports[names.fresh(".".join(map(str, filter(None, words))) or "output")] = node, range(example(node).ndim)
    if not ports:
        raise Error("the module returns no tensor")
    return ports
