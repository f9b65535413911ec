"""One of onnx's node tests for each operator, and what those leave out. `benchmarks/onnx_nodes.py` runs them all."""

import re
import warnings
from pathlib import Path

import numpy as np
from onnx.backend.test.loader import load_model_tests

from harness.onnx_cases import by_reference, node_by_node, outcome_of
from sketchtune.models.operators import OPERATORS

MANUAL = (Path(__file__).parents[3] / "docs" / "onnx.md").read_text("utf-8")
QUANTISED = {name for name, each in OPERATORS.items() if "." in name and each.quantised}


def listed(heading):
    section = MANUAL.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    return [name for row in rows for name in re.findall(r"`(\w+)`", row)]


def test_the_manual_lists_just_the_operators_that_there_are():
    found = listed("Operators") + listed("Operators of ONNX Runtime")
    assert sorted(found) == sorted(name.removeprefix("com.microsoft.") for name in OPERATORS if name not in QUANTISED)


def test_each_operator_of_the_manual_passes_a_node_test(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if len(case.model.graph.node) == 1]
    outcomes = {}
    for operator in [*listed("Operators"), *listed("Operators by definition")]:
        own = (case for case in reversed(cases) if case.model.graph.node[0].op_type == operator)
        tried = (outcome_of(case, node_by_node, tmp_path) for case in own)
        outcomes[operator] = next((outcome for outcome in tried if not outcome[0].startswith("refused")), ("refused",))
    assert {operator: outcome for operator, outcome in outcomes.items() if outcome[0] != "passed"} == {}


def test_old_opsets_have_attributes_for_inputs_and_a_softmax_over_all_later_axes(save, normal):
    path = save(
        """g (float[2,3,4] x) => (float[2,1,3,4] y) {
            a = Pad <pads = [0, 0, 1, 0, 0, 0], value = 0.25> (x)
            b = Slice <starts = [0], ends = [-1], axes = [2]> (a)
            c = Clip <min = -0.5, max = 1.0> (b)
            d = Softmax (c)
            y = Unsqueeze <axes = [1]> (d)
        }""",
        opset=7,
    )
    x = normal(2, 3, 4)
    exp = np.exp(np.pad(x, [(0, 0), (0, 0), (1, 0)], constant_values=0.25)[:, None, :, :-1].clip(-0.5, 1))
    np.testing.assert_allclose(node_by_node(path, {"x": x})["y"], exp / exp.sum((2, 3), keepdims=True), rtol=1e-5)


def test_operators_that_the_standard_defined_only_later_work_in_an_old_opset(save, normal):
    text = """g (float[1,8,2,3] x) => (float[] y) {
        a = DepthToSpace <blocksize = 2, mode = "CRD"> (x)
        b = Elu (a)
        c = Selu (b)
        d = Softsign (c)
        y = SpaceToDepth <blocksize = 2> (d)
    }"""
    path, inputs = save(text, opset=11), {"x": normal(1, 8, 2, 3)}
    np.testing.assert_allclose(node_by_node(path, inputs)["y"], by_reference(path, inputs)["y"], atol=1e-6)


def test_a_division_by_a_constant_is_exact(save):
    path = save("g (float[3] x) => (float[3] y) { a = Div (x, d) y = Floor (a) }", d=np.float32(41))
    assert node_by_node(path, {"x": np.float32([41, 82, 164])})["y"].tolist() == [1, 2, 4]


def test_a_power_of_integers_keeps_every_bit(save):
    path = save("g (int64[5] x, int64[5] n) => (int64[5] y) { y = Pow (x, n) }")
    inputs = {"x": np.int64([3, -1, 1, 2, 0]), "n": np.int64([39, 101, -5, -1, 0])}
    assert node_by_node(path, inputs)["y"].tolist() == [3**39, -1, 1, 0, 1]


def test_half_floats_are_summed_in_float32(save):
    path = save("g (float16[1,4096] x) => (float16[1,1] y) { t = Transpose (x) y = MatMul (x, t) }")
    assert node_by_node(path, {"x": np.ones((1, 4096), np.float16)})["y"].item() == 4096
