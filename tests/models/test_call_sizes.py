"""The workloads of a model with ranges: the fusions of fixed sizes, and sizes of their own."""

import pickle

import numpy as np
import onnx
import pytest

from sketchtune import Error, from_onnx, parse
from sketchtune.ir.sizes import size_variables
from sketchtune.models.examples import workload_inputs
from tests.models.graphs import encoder, residual
from tests.models.ranged import check, save_text


def with_named_sizes(path, names, **constants):
    """Name some dimensions of every input, given by position, and replace some of the weights."""
    model = onnx.load(path)
    for each in model.graph.input:
        for position, name in names.items():
            each.type.tensor_type.shape.dim[position].dim_param = name
    for tensor in model.graph.initializer:
        if tensor.name in constants:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(constants[tensor.name]), tensor.name))
    onnx.save(model, path)
    return path


def fusions(model):
    return [(workload.count, [node.name for node in workload.layers[0].nodes]) for workload in model.workloads]


def ranges(workload):
    return [size.values for size in size_variables(workload.func)]


def test_an_encoder_fuses_as_at_fixed_sizes_and_its_dense_layers_span_the_batch(tmp_path):
    fixed = encoder(tmp_path, batch=3)
    path = with_named_sizes(fixed.path, {0: "batch", -1: "length"}, apart=[0, 0, 2, 8], together=[0, 0, -1])
    model = from_onnx(path, {"batch": range(1, 9), "length": range(1, 513)})
    assert fusions(model) == fusions(fixed.model)
    rows, both = [range(1, 4097)], [range(1, 9), range(1, 513)]
    assert list(map(ranges, model.workloads)) == [rows, rows, rows, both, rows, rows, rows]
    assert model.workloads[1].name == "matmul_add_1to4096x16"


def test_a_network_fuses_as_at_fixed_sizes_and_each_convolution_has_its_own_height(tmp_path):
    fixed = residual(tmp_path, batch=2)
    path = with_named_sizes(fixed.path, {0: "batch", 2: "height", 3: "width"})
    sizes = {"batch": range(1, 3), "height": range(9, 41), "width": range(8, 33, 8)}
    model = from_onnx(path, sizes)
    assert fusions(model) == fusions(fixed.model)
    assert ranges(model.workloads[2]) == [range(1, 3), range(3, 11), range(1, 5)]
    assert repr(model.workloads[2].func.buffers[0].shape) == "(batch, height, width_8 * 2, 4)"
    for workload in model.workloads:
        assert parse(workload.func.script()) == pickle.loads(pickle.dumps(workload.func)) == workload.func
    check(path, sizes)


def test_layers_over_different_sizes_with_one_range_share_a_workload(tmp_path):
    nodes = "w = Neg($(4, 4)) y = MatMul(x, w) z = MatMul(other, w)"
    path, sizes = (
        save_text(tmp_path, "b,n,4 x, m,4 other", nodes),
        {"b": range(1, 3), "n": range(1, 5), "m": range(1, 9)},
    )
    assert [workload.count for workload in from_onnx(path, sizes).workloads] == [2]
    check(path, sizes)


def test_dimensions_that_an_operand_tells_apart_are_not_merged(tmp_path):
    path = save_text(tmp_path, "b,n,4 x, n,4 other", "y = Add(x, other)")
    assert ranges(*from_onnx(path, {"b": range(1, 3), "n": range(1, 5)}).workloads) == [range(1, 3), range(1, 5)]


def test_example_inputs_may_have_any_sizes_in_the_ranges(tmp_path):
    model = from_onnx(save_text(tmp_path, "b,n,4 x", "y = MatMul(x, $(4, 3))"), {"b": range(1, 3), "n": range(1, 5)})
    program = model._program("cpu")
    (found,) = workload_inputs(program, model._graph, {"x": np.ones((2, 3, 4), np.float32)}).values()
    assert [array.shape for array in found.values()] == [(6, 4), (4, 3)]
    with pytest.raises(Error, match=r"x has shape \(2, 5, 4\).* n in range\(1, 5\)"):
        workload_inputs(program, model._graph, {"x": np.ones((2, 5, 4), np.float32)})
