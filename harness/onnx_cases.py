"""Running one of the node tests that ship with `onnx` through compiled kernels.

The tests give shapes, axes and pads as inputs of the graph. Kernels have fixed sizes, so those are made constants here.
"""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import sketchtune
from sketchtune.builder import VERSION
from sketchtune.database.record import Trial
from sketchtune.importers.onnx import read_onnx
from sketchtune.importers.onnx.file import OLDEST_OPSET
from sketchtune.models.expansion import Expansion
from sketchtune.models.operators import OPERATORS

# The first that a message matches is its reason.
REASONS = {
    "an operator that is not supported": "the operator is not supported",
    "a type that is not supported": r"the type \S+ is not supported|is not a tensor|unknown dtype",
    "a size that depends on data": "must be constant|only on constants",
    "an attribute or output that is not supported": "is not supported|only its first|outputs of training",
}
SHAPED_BY_LAST_INPUT = ("AffineGrid", "CenterCropPad", "Unpack")  # these are read by their definitions


def node_by_node(path, inputs, **options):
    """Run a model with each node as an unscheduled kernel of its own, with no lowering."""
    graph = read_onnx(path, **options)
    values = {name: constant() for name, constant in graph.constants.items()} | inputs
    for node in graph.nodes:
        outputs = list(filter(None, node.outputs))
        func, read = Expansion(node, graph.types, graph.constants, hints={}).as_func(outputs)
        results = sketchtune.build(func)(*(values[name] for name in read))
        values.update(zip(outputs, results if isinstance(results, tuple) else [results]))
    return {name: values[name] for name in graph.outputs}


def unscheduled(model):
    """Compile a model on records of the empty schedule, which cost far less than choosing one."""
    with sketchtune.Database(None) as database:
        for workload in model.workloads:
            database.add(workload.func, "cpu", [Trial(sketchtune.Trace(), 1.0, codegen=VERSION)])
        return model.compile(database=database, strict=True)


def fused(path, inputs, **options):
    return unscheduled(sketchtune.from_onnx(path, **options))(inputs)


def scheduled(path, inputs, **options):
    """Run a model on guessed schedules, as a user does who has not tuned it."""
    with warnings.catch_warnings(action="ignore"):
        return sketchtune.from_onnx(path, **options).compile(database=None)(inputs)


def by_reference(path, inputs):
    evaluator = ReferenceEvaluator(str(path))
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs)))


def sizing_inputs(graph):
    """Return the names of the values that some size depends on."""
    found = set()
    for node in reversed(graph.node):
        if node.op_type in OPERATORS:
            found.update(name for at, name in enumerate(node.input) if at in OPERATORS[node.op_type].static_inputs())
        if node.op_type in SHAPED_BY_LAST_INPUT:
            found.add(node.input[-1])
        derived = found.intersection(node.output) and node.op_type not in ("Shape", "Size")
        if derived or node.op_type in ("ConstantOfShape", "If", "Range"):
            found.update(node.input[:1] if node.op_type == "CastLike" else node.input)
    return found - {""}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, run, folder, is_lenient=False):
    """Run one node test. It raises `sketchtune.Error` if the case is refused, and anything else if it fails."""
    ((given, expected),) = case.data_sets
    model, path = onnx.ModelProto(), Path(folder) / "model.onnx"
    model.CopyFrom(case.model)
    inputs = {each.name: as_array(value) for each, value in zip(model.graph.input, given)}
    for name in sizing_inputs(model.graph).intersection(inputs):
        if isinstance(inputs[name], np.ndarray | np.generic):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name))
    for opset in model.opset_import:
        if not opset.domain:  # a test has the opset in which its operator last changed, which for Not is 1
            opset.version = max(opset.version, OLDEST_OPSET)
    onnx.save(model, path)
    read_onnx(path)
    try:
        results = run(path, {name: np.asarray(value) for name, value in inputs.items()})
    except sketchtune.Error as error:
        raise AssertionError(f"imported, but then: {error}") from error
    for output, wanted in zip(model.graph.output, map(np.asarray, map(as_array, expected)), strict=True):
        result = results[output.name]
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), f"{result.dtype} {result.shape}"
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(result, wanted)
        else:
            # onnx's own runner has this for bfloat16.
            rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-9 * is_lenient}.get(wanted.dtype.name, 0))
            atol = max(case.atol, 2**-23 * np.abs(wanted).max()) if is_lenient else case.atol
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol=rtol, atol=atol)


def outcome_of(case, run, folder):
    """Return the row of the results table that counts the case, and the error if there was one."""
    try:
        check(case, run, folder)
    except sketchtune.Error as error:
        reason = next((name for name, words in REASONS.items() if re.search(words, str(error))), "other")
        return f"refused: {reason}", error
    except Exception as error:
        try:
            check(case, by_reference, folder)
        except AssertionError:
            return "failed, as onnx's own evaluator does", error
        try:  # The expected values are rounded at each step of an operator, and ours once.
            check(case, run, folder, is_lenient=True)
        except Exception:
            return "failed", error
        return "failed, by the rounding of the expected values", error
    return "passed", None
