import sys

import numpy as np
import onnx
import pytest

from sketchtune import Error
from sketchtune.importers.onnx import read_onnx

DYNAMIC = "g (float[batch,3,?] x, float[length] z) => (float[] y) { y = Add (x, z) }"


def refusal(*arguments):
    with pytest.raises(Error) as caught:
        read_onnx(*arguments)
    return str(caught.value)


def test_all_that_is_unsupported_is_listed_at_once_by_node(save):
    path = save(
        """g (float[1,1,4,4] x, int64[2] shape) => (float[] y, float[] z) {
            [first] a = RandomNormalLike (x)
            [second] b = RandomNormalLike (a)
            [moved] z = Reshape (b, shape)
            [pool] c = MaxPool <kernel_shape = [2, 2]> (b)
            [own] d = my.Thing (c)
            [fine] e = Relu (d)
            [blurred] f = Resize <mode = "area", nearest_mode = "even"> (e, , shape)
            [odd] y = Relu <slope = 1> (f)
            [dead] unused = Det (x)
        }"""
    )
    assert refusal(path).splitlines()[1:-1] == [
        "  RandomNormalLike: the operator is not supported (nodes 'first', 'second')",
        "  Reshape: its input 'shape' must be constant, but depends on the model's inputs (node 'moved')",
        "  my.Thing: the operator is not supported (node 'own')",
        "  Resize: mode='area' is not supported, only 'nearest' or 'linear' or 'cubic' (node 'blurred')",
        "  Resize: nearest_mode='even' is not supported, only 'round_prefer_floor' or 'round_prefer_ceil' or 'floor' "
        "or 'ceil' (node 'blurred')",
        "  Relu: the attribute 'slope' is not supported (node 'odd')",
    ]


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("Add (x, w)", "not valid for inputs of float32 (1, 3, 4), float32 (2, 2, 3)"),
        ("Conv (x, w)", "Conv: "),
        ("Reshape (x, i)", "(1, 3, 4) cannot become (2, 7)"),
        ("Gather <axis = 2> (x, i)", "indices from 2 to 7 for an axis of 4"),
        ("Cast <to = 8> (x)", "the type string is not supported"),
        ("Relu (nothing)", "reads 'nothing', which no earlier node gives"),
        ("RandomUniformLike (w)", "RandomUniformLike: the operator is not supported"),
    ],
)
def test_a_node_that_cannot_run_is_refused(save, normal, node, expected):
    path = save(f"g (float[1,3,4] x) => (float[] y) {{ y = {node} }}", w=normal(2, 2, 3), i=np.int64([2, 7]))
    assert expected in refusal(path)


@pytest.mark.parametrize(("output", "expected"), [("x", "both an input and an output"), ("z", "no node of")])
def test_an_output_that_no_node_gives_is_refused(save, output, expected):
    assert expected in refusal(save(f"g (float[1] x) => (float[1] {output}) {{ y = Relu (x) }}"))


def test_a_function_that_calls_itself_is_refused(save):
    function = '<domain: "my", opset_import: ["my": 1]> Again (a) => (b) { b = my.Again (a) }'
    assert "nested more than" in refusal(save(f"g (float[1] x) => (float[1] y) {{ y = my.Again (x) }} {function}"))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (None, "input 'x' (batch, 3, ?), input 'z' (length); put numbers for N in --shape x=N,3,N --shape z=N"),
        ({"x": (1, 3, 2)}, "--shape z=N, or in shapes={'z': (N,)}"),
        ({"X": (1, 3, 2)}, "no input 'X'; it has 'x' (batch, 3, ?), 'z' (length)"),
        ({"x": (3, 2)}, "'x' has 3 dimensions"),
        ({"x": (1, 4, 2)}, "'x' is fixed at (batch, 3, ?) and cannot be (1, 4, 2)"),
        ({"x": (-1, 3, 2)}, "must be a tuple of sizes"),
        ({"x": "1,3,2"}, "must be a tuple of sizes"),
        ([(1, 3, 2)], "must be a dict by input name"),
    ],
)
def test_bad_shapes_name_the_input_and_the_fix(save, shapes, expected):
    assert expected in refusal(save(DYNAMIC), shapes)


def test_a_file_cut_at_any_byte_is_refused(save, normal):
    path = save("g (float[2] x) => (float[2] y) { y = Add (x, w) }", w=normal(2))
    model = onnx.load(path)
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert f"({length} bytes) is cut short, or is not an ONNX model" in refusal(path)


def test_a_name_that_is_not_text_is_refused(save):
    path = save("g (float[2] x) => (float[2] y) { y = Relu (x) }")
    path.write_bytes(path.read_bytes().replace(b"Relu", b"Rel\xff"))
    assert "is damaged" in refusal(path)


def test_what_is_no_model_is_refused(tmp_path):
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "is not an ONNX model" in refusal(tmp_path / "pointer.onnx")
    assert "No such file" in refusal(tmp_path / "missing.onnx")
    assert "Is a directory" in refusal(tmp_path)
    assert "by the path of its file" in refusal(onnx.ModelProto())


@pytest.mark.parametrize(("opset", "fix"), [(6, "onnx.version_converter"), (999, "upgrade onnx")])
def test_an_opset_out_of_range_is_refused(save, opset, fix):
    assert fix in refusal(save(DYNAMIC, opset=opset))


@pytest.mark.parametrize(
    "location",
    ["missing.bin", "short.bin", "../whole.bin", "{outside}/whole.bin", "link.bin", "up/whole.bin", "loop.bin", ""],
)
def test_weights_must_be_whole_and_in_the_folder_of_the_model(save, normal, tmp_path, location):
    model = onnx.load(save("g (float[2] x) => (float[2] y) { y = Add (x, w) }", w=(w := normal(2))))
    (folder := tmp_path / "inner").mkdir()
    (tmp_path / "whole.bin").write_bytes(w.tobytes())
    (folder / "short.bin").write_bytes(w.tobytes()[:4])
    (folder / "link.bin").symlink_to(tmp_path / "whole.bin")
    (folder / "up").symlink_to(tmp_path)
    (folder / "loop.bin").symlink_to("loop.bin")
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], location := location.format(outside=tmp_path)
    )
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert f"cannot read the weights 'w' from {location!r}" in refusal(folder / "model.onnx")


def test_without_onnx_its_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install onnx" in refusal("model.onnx")
