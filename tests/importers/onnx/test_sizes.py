"""How `shapes=` gives sizes their numbers and ranges."""

import numpy as np
import pytest

from harness.onnx_cases import unscheduled
from sketchtune import Error, from_onnx
from tests.models.ranged import check, save_text

TWO = "g (float[batch, length] x, float[batch, length] mask) => (y) { y = Mul(x, mask) }"
PAST = """g (float[past] old, float[length] new, float[{}] mask) => (y) {{
    a = Concat <axis = 0> (old, new)  y = Mul(a, mask)
}}"""


@pytest.mark.parametrize(
    "shapes",
    [
        {"batch": 2, "length": range(1, 9)},
        {"x": (2, range(1, 9))},
        {"x": (2, range(1, 9)), "mask": [2, range(1, 9)]},
        {"x": (2, "n"), "n": range(1, 9)},
        {"batch": range(2, 3), "length": range(1, 9)},
    ],
)
def test_a_range_is_given_by_the_name_of_its_size_or_in_a_shape(save, shapes):
    model = from_onnx(save(TWO), shapes)
    assert model.inputs["x"] == model.inputs["mask"] == model.outputs["y"]
    assert model.outputs["y"].ranges == (2, range(1, 9))


def test_a_vector_may_be_given_its_size_alone(save):
    path = save("g (float[n] x) => (y) { y = Neg(x) }")
    assert [from_onnx(path, {"x": n}).inputs["x"].ranges for n in (4, range(1, 5))] == [(4,), (range(1, 5),)]


def test_types_and_workloads_show_their_ranges(save):
    model = from_onnx(save(TWO), {"batch": 2, "length": range(1, 513)})
    assert repr(model.inputs["x"]) == "TensorType(shape=(2, length in range(1, 513)), dtype='float32')"
    assert model.inputs["x"] != from_onnx(save(TWO), {"x": (2, 512)}).inputs["x"]
    assert [workload.name for workload in model.workloads] == ["mul_2to1024"]


def test_a_range_with_a_step_takes_only_its_values(save):
    run = unscheduled(model := from_onnx(save(TWO), {"batch": 1, "length": range(5, 20, 4)}))
    assert model.inputs["x"].ranges == (1, range(5, 20, 4))
    x = np.full((1, 13), 3, np.float32)
    assert run(x=x, mask=x)["y"].tolist() == [[9] * 13]
    with pytest.raises(Error, match="length"):
        run(x=x[:, :12], mask=x[:, :12])


@pytest.mark.parametrize(
    ("name", "given"),
    [('"past + length"', {}), ("total", {"total": "length+past"}), ("total", {"total": range(1, 99)})],
)
def test_a_size_follows_from_others_by_its_name_by_a_formula_or_by_its_use(save, name, given):
    model = from_onnx(save(PAST.format(name)), {"past": range(5), "length": range(1, 4)} | given)
    assert model.inputs["mask"].ranges == (range(1, 8),)
    run, ones = unscheduled(model), np.ones(9, np.float32)
    assert run(old=ones[:0], new=ones[:2], mask=2 * ones[:2])["y"].tolist() == [2, 2]
    with pytest.raises(Error, match="mask"):
        run(old=ones[:2], new=ones[:2], mask=ones[:3])


def test_unnamed_sizes_that_must_be_equal_become_the_narrower_one(save):
    path = save("g (float[?, ?] a, float[?, 2] b) => (y) { y = MatMul(a, b) }")
    model = from_onnx(path, {"a": (range(1, 5), range(1, 9)), "b": (range(2, 7), 2)})
    assert model.inputs["a"].ranges == (range(1, 5), range(2, 7))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"batch": 1}, r"takes a range, .* by its name: shapes=\{'length': range\(1, 9\)\}"),
        ({"batch": 1, "lenght": range(9)}, "no input or size 'lenght'; it has 'x' .batch, length."),
        ({"batch": 1, "length": range(9, 1)}, "range of size length must go up"),
        ({"batch": 1, "length": range(-1, 9)}, "range of size length must go up from 0"),
        ({"batch": 1, "length": range(1 << 40)}, "upper end of size length is past the limit"),
        ({"batch": 1, "length": (1, 9)}, "'length' must be a whole number or a range"),
        ({"batch": True, "length": 1}, "'batch' must be a whole number or a range"),
        ({"batch": 1, "length": "1..8"}, r"in Python, write range\(1, 9\)"),
        ({"x": np.ones((1, 4))}, r"not an array; pass its \.shape"),
        ({"x": range(1, 9)}, "shape of 'x' must be a tuple of sizes"),
        ({"x": (1, 4), "length": range(1, 9)}, "'length' is given as range.1, 9., but as 4 in 'x'"),
        ({"batch": "length", "length": "batch"}, "sizes are left dynamic"),
        ({"batch": range(1, 9), "length": "batch - 2"}, "'batch - 2' can be -1"),
        ({"batch": 1, "length": "n * n", "n": range(1, 4)}, "no input has a dimension from which a call could read n"),
    ],
)
def test_bad_sizes_name_the_size_and_the_fix(save, shapes, expected):
    with pytest.raises(Error, match=expected):
        from_onnx(save(TWO), shapes)


def test_an_operator_by_definition_takes_ranges(tmp_path):
    nodes = 'y, keys, values = Attention <is_causal = 1> (q, k, k, "", old, old) z = RMSNormalization(y, $(4))'
    path = save_text(tmp_path, "b,4,n,4 q, b,2,n,4 k, b,2,p,4 old", nodes, opset=23)
    check(path, {"b": range(1, 3), "n": range(1, 6), "p": range(4)})
