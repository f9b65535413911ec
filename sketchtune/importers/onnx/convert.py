"""The steps from an ONNX file to a graph."""

import warnings
from collections.abc import Mapping
from typing import Any

from sketchtune.errors import Error
from sketchtune.importers.onnx.file import load, opsets
from sketchtune.importers.onnx.inputs import input_types, tied
from sketchtune.importers.onnx.levels import check_outputs
from sketchtune.importers.onnx.walk import Scope, Walk, operator_of
from sketchtune.models.graph import Graph
from sketchtune.models.graph_builder import GraphBuilder
from sketchtune.models.operators.registry import custom_implementation


def convert(path: str, shapes: Mapping[str, Any], operators: Mapping[str, Any]) -> Graph:
    custom = {name: custom_implementation(name, given) for name, given in operators.items()}
    model, weights = load(path)
    check_outputs(model.graph)
    # Old exporters list the weights among the inputs.
    inputs = input_types([each for each in model.graph.input if each.name not in weights], shapes)
    outputs = [each.name for each in model.graph.output]
    functions = {operator_of(function.name, function): function for function in model.functions}
    while True:
        builder = GraphBuilder(inputs, outputs)
        scope = Scope(opsets(model.opset_import), {name: name for name in inputs})
        scope.names.update((name, builder.add_constant(name, array)) for name, array in weights.items())
        walk = Walk(builder, path, functions, custom)
        walk.translate(model.graph.node, scope)
        refusals = builder.refusals(filter(None, map(scope.names.get, outputs)))
        if not refusals or not (narrower := tied(inputs, walk.unequal)):
            break
        inputs = narrower  # with one size less, so this ends

    for operator in custom:
        if operator not in walk.seen:
            message = f"{path} has no operator {operator!r} for you to implement; it has {', '.join(sorted(walk.seen))}"
            warnings.warn(message, stacklevel=4)
    if both := [name for name in outputs if name in inputs]:
        raise Error(f"{both[0]!r} is both an input and an output of {path}; rename the output with an Identity node")
    if missing := [name for name in outputs if name not in scope.names]:
        raise Error(f"no node of {path} gives the output {missing[0]!r}; export the model again, or without it")
    if refusals:
        advice = "docs/onnx.md lists what is supported; from_onnx(operators=) takes your own implementations"
        raise Error("\n  ".join([f"cannot import {path}:", *refusals]) + f"\n{advice}")
    return builder.finish({name: scope.names[name] for name in outputs})
