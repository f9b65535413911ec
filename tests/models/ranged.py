"""Small models with named sizes, and their lowered programs evaluated at any values of those."""

import ast
import random
import re

import numpy as np
import onnx

from harness.onnx_cases import by_reference
from sketchtune import from_onnx
from sketchtune.ir.sizes import size_of, value_at
from sketchtune.models.examples import evaluated_steps, sizes_of
from tests.models.graphs import save_model


def save_text(folder, inputs, nodes, opset=17):
    """Write a model whose float inputs are given as "b,n x, b,4 z". Its outputs are `y`, and `z` if a node gives one.

    In the nodes, `$[1, 2]` and `$0.5` are constants, `$(3, 4)` is random weights of that shape, and `#x.1` is a vector
    of one element, the size of that dimension of `x`.
    """
    rng, weights, lines = np.random.default_rng(0), {}, []

    def constant(match):
        if match[1].startswith("("):
            array = rng.standard_normal(ast.literal_eval(match[1]))
        else:
            array = np.array(ast.literal_eval(match[1]))
        weights[name := f"constant{len(weights)}"] = array.astype("float32" if array.dtype.kind == "f" else "int64")
        return name

    for node in re.split(r"(?<=\))\s+(?=[\w, ]+ = [A-Z])", re.sub(r"\$(\[.*?]|\(.*?\)|[-\d.e]+)", constant, nodes)):
        for name, dim in re.findall(r"#(\w+)\.(\d)", node):
            lines.append(f"{name}_{dim} = Shape <start = {dim}, end = {int(dim) + 1}> ({name})")
        lines.append(re.sub(r"#(\w+)\.(\d)", r"\1_\2", node))
    declared = ", ".join("float[{}] {}".format(*each.split()) for each in inputs.split(", "))
    outputs = "y, z" if re.search(r"\bz = ", nodes) else "y"
    return save_model(folder, f"g ({declared}) => ({outputs}) {{ {' '.join(dict.fromkeys(lines))} }}", opset, **weights)


def declared_shapes(path):
    inputs = onnx.load(path).graph.input
    return {x.name: [dim.dim_param or dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in inputs}


def ranges_of(path, ranges):
    """Return those of the ranges that the model has a size for."""
    return {n: ranges[n] for shape in declared_shapes(path).values() for n in shape if n in ranges}


def inputs_at(path, sizes):
    rng = np.random.default_rng(0)
    shapes = declared_shapes(path).items()
    return {name: rng.standard_normal([sizes.get(n, n) for n in shape], np.float32) for name, shape in shapes}


def evaluated(model, inputs):
    program, sizes = model._program("cpu"), sizes_of(model.inputs, inputs)
    steps = evaluated_steps(program, model.inputs, inputs)
    found = {buffer: array for step, _, outputs in steps for buffer, array in zip(step.outputs, outputs)}
    return {
        name: found[program.outputs[name]].reshape([value_at(size_of(extent), sizes) for extent in kind.shape])
        for name, kind in model.outputs.items()
    }


def check(path, ranges, runner=lambda model: lambda inputs: evaluated(model, inputs), **options):
    """Compare a model with onnx's evaluator at both ends of the ranges that it uses, and at some points between."""
    ranges = ranges_of(path, ranges)
    run, rng = runner(from_onnx(path, ranges, **options)), random.Random(0)
    for pick in (min, max, rng.choice, rng.choice, rng.choice):
        inputs = inputs_at(path, sizes := {name: pick(values) for name, values in ranges.items()})
        found = run(inputs)
        for name, wanted in by_reference(path, inputs).items():
            np.testing.assert_allclose(found[name], wanted, rtol=1e-4, atol=1e-4, strict=True, err_msg=f"at {sizes}")
