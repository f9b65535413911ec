"""A model in float16 has its products on tensor cores, and each of its layers is one kernel."""

from random import Random

import numpy as np
import pytest

import sketchtune
from sketchtune import Target
from sketchtune.analysis.launch import TMA_LOADS
from sketchtune.builder import compile_func
from sketchtune.space.cuda import RULE_SETS
from tests.builder.cuda.schedules import sketches_with
from tests.models.graphs import encoder, in_float16, residual

SM_80 = Target("cuda", arch="sm_80")


@pytest.mark.parametrize(("make", "sizes", "emulated"), [(residual, (16, 4), 2), (encoder, (37, 2, 16), 3)])
def test_each_layer_is_one_kernel_and_each_product_is_on_tensor_cores(tmp_path, make, sizes, emulated):
    for number, workload in enumerate(in_float16(make(tmp_path, *sizes)).workloads_for("cuda")):
        sch = sketchtune.design_space(func := workload.func, SM_80, RULE_SETS["default"][0])[0].candidate(Random(0), {})
        code, operators = compile_func(sch.func, SM_80), {node.operator for node in workload.layers[0].nodes}
        assert sum(not launch.prepares for launch in code.launches) == 1, func.name
        assert ("mma_sync" in code.source) == bool(operators & {"Conv", "MatMul"}), func.name
        if number == emulated:  # a padded convolution, or the attention
            rng = np.random.default_rng(0)
            inputs = [rng.normal(0, 0.5, param.shape).astype(param.dtype) for param in func.params[:-1]]
            actual = sketchtune.build(sch, SM_80).emulate(*inputs)
            np.testing.assert_allclose(actual, sketchtune.evaluate(func, *inputs), rtol=2e-3, atol=2e-3)


def test_tma_fetches_the_rows_of_a_whole_batch_without_a_copy(tmp_path):
    model, target = in_float16(encoder(tmp_path, 64, 2, 32, batch=3)), Target("cuda", arch="sm_90")
    dense = model.workloads_for(target)[-1].func
    assert dense.params[0].shape == (192, 64) and model.workloads[-1].func.params[0].shape == (3, 64, 64)
    code = compile_func(sketches_with(dense, target, TMA_LOADS)[0].candidate(Random(0), {}).func, target)
    assert len(code.launches) == 1 and "tma_load" in code.source


def test_attention_in_float32_is_three_workloads_as_it_cannot_be_one_launch(tmp_path):
    model = encoder(tmp_path).model
    for target, expected in ("cpu", [{"MatMul", "Softmax"}]), ("cuda", [{"Softmax"}]):
        operators = [{node.operator for node in workload.layers[0].nodes} for workload in model.workloads_for(target)]
        assert [own & {"MatMul", "Softmax"} for own in operators if "Softmax" in own] == expected
