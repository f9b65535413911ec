"""What a graph becomes, and that it still computes the same."""

import subprocess
import sys

import numpy as np
import pytest

from harness.onnx_cases import unscheduled
from sketchtune import T, from_onnx, parse, te
from sketchtune.analysis.constants import layout_free
from sketchtune.database import Database, Trial
from sketchtune.space.generate import design_space
from tests.models.graphs import Built, encoder, residual


def shapes(workload):
    return [param.shape for param in workload.func.params]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_convolution_takes_in_its_padding_bias_residual_and_activation(tmp_path, batch):
    built = residual(tmp_path, batch=batch)
    assert built.operators[:4] == [["Conv", "Relu"], ["MaxPool"], ["Conv", "Relu"], ["Conv", "Add", "Relu"]]
    assert len(built.operators) == 6
    built.check(unscheduled(built.model))


def test_images_get_their_channels_last_and_weights_are_marked(tmp_path):
    stem, pool, *_ = residual(tmp_path).model.workloads
    assert shapes(stem) == [(3, 32, 32), (3, 3, 3, 4), (4,), (16, 16, 4)] and shapes(pool)[-1] == (8, 8, 4)
    assert layout_free(stem.func) == stem.func.buffers[1:3]


@pytest.mark.parametrize(("taps", "stride", "pad", "is_padded"), [(2, 2, 0, False), (3, 3, 1, False), (4, 2, 1, True)])
def test_a_transposed_convolution_pads_its_input_only_if_its_windows_overlap(tmp_path, taps, stride, pad, is_padded):
    text = f"""g (float[1, 3, 5] x) => (float[1, 2, {4 * stride + taps - 2 * pad}] y) {{
        y = ConvTranspose <strides = [{stride}], pads = [{pad}, {pad}]> (x, w)
    }}"""
    built = Built(tmp_path, text, w=(3, 2, taps))
    assert bool(built.model.workloads[0].func.root.allocs) == is_padded
    built.check(unscheduled(built.model))


@pytest.mark.parametrize("batch", [1, 3])
def test_an_encoder_is_products_attention_and_a_norm_with_nothing_that_only_moves_data(tmp_path, batch):
    built = encoder(tmp_path, batch=batch)
    assert [(w.count, " ".join(operators)) for w, operators in zip(built.model.workloads, built.operators)] == [
        (1, "Gather"),
        (3, "MatMul Add"),
        (1, "Cast Mul"),
        (1, "Transpose Transpose Transpose MatMul Div Add Softmax MatMul Transpose"),
        (1, "MatMul Add"),
        (1, "ReduceMean Sub Pow ReduceMean Add Sqrt Div"),
        (1, "MatMul Add Div Erf Add Mul"),
    ]
    built.check(unscheduled(built.model))


def test_keys_are_the_same_in_another_process_and_survive_printing(tmp_path):
    funcs = [workload.func for workload in residual(tmp_path, 64, 12).model.workloads]
    script = "import sketchtune, sys; print(*(w.func.key for w in sketchtune.from_onnx(sys.argv[1]).workloads))"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.onnx"], text=True)
    assert printed.split() == [func.key for func in funcs] == [parse(func.script()).key for func in funcs]


def test_a_layer_keeps_its_prologue_and_epilogue_around_winograds_algorithm(tmp_path):
    text = """g (float[1, 64, 11, 14] x) => (float[n, c, h, w] y) {
        a = Conv <pads = [1, 0, 2, 2]> (x, w, bias)  b = Relu(a)  c = Conv <pads = [1, 1, 1, 1]> (b, w)  y = Add(c, b)
    }"""
    built = Built(tmp_path, text, w=(64, 64, 3, 3), bias=(64,))
    with Database(tmp_path / "records.db") as database:
        for workload in built.model.workloads:
            sketch = design_space(workload.func)[0]
            assert "use_winograd" in sketch.rules
            database.add(workload.func, "cpu", [Trial(sketch.sample(0).trace, 1.0)])
        run = built.model.compile(database=database, strict=True)
    built.check(run)
    (inputs := built.inputs())["x"][0, 0, 0, 0] = np.nan
    assert np.argwhere(np.isnan(run(inputs)["y"][0]).any(0)).max(0).tolist() == [2, 1]

    for workload in from_onnx(built.path, winograd=False).workloads:
        assert not any("use_winograd" in sketch.rules for sketch in design_space(workload.func))


def test_work_on_a_reshaped_product_is_still_done_with_the_product(tmp_path):
    text = """g (float[2, 3, 8] x) => (float[2, 3, 8] y) {
        a = Reshape(x, flat)  b = MatMul(a, w)  c = Reshape(b, back)  d = Add(c, bias)  e = Add(d, x)  y = Relu(e)
    }"""
    built = Built(tmp_path, text, flat=[6, 8], back=[2, 3, 8], w=(8, 8), bias=(8,))
    assert built.operators == [["MatMul", "Add", "Add", "Relu"]]
    built.check(unscheduled(built.model))


def test_outputs_may_be_read_again_or_be_views_of_each_other_and_of_inputs(tmp_path):
    text = """g (float[1, 4, 5, 5] x, float[2] unused) => (float[1, 4, 5, 5] a, float[1, 100] b, float[1, 100] c,
                                                           float[1, 8, 5, 5] f, int64[1, 1, 5, 5] g) {
        a = Conv(x, w)  b = Flatten(a)  c = Flatten(x)  d = Conv <group = 4, pads = [1, 1, 1, 1]> (a, each)
        e = Sigmoid(d)  f = Concat <axis = 1> (e, a)  g = ArgMax <axis = 1> (d)
    }"""
    built = Built(tmp_path, text, w=(4, 4, 1, 1), each=(4, 1, 3, 3))
    built.check(unscheduled(built.model))


def test_a_chain_that_uses_each_value_twice_does_not_explode(tmp_path):
    links = " ".join(f"v{n + 1} = Add(v{n}, v{n})" for n in range(40))
    built = Built(tmp_path, f"g (float[4] v0) => (float[4] v40) {{ {links} }}")
    assert len(built.model.workloads) == 1 and len(built.model.workloads[0].func.script()) < 20_000
    built.check(unscheduled(built.model))


@T.prim_func
def upper_rows(X: T.Buffer((1, 2, 4, 4), "float32"), Y: T.Buffer((1, 2, 4, 4), "float32")):
    for c, h, w in T.grid(2, 2, 4):
        Y[0, c, h, w] = X[0, c, h, w]


def test_your_own_operator_keeps_its_layout_and_what_it_leaves_unwritten_is_zero(tmp_path):
    text = """g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) {
        a = Conv(x, w)  b = Conv(a, w)  c = my.Upper(b)  y = Conv(c, w)
    }"""
    built = Built(tmp_path, text, {"my.Upper": upper_rows}, w=np.float32([[0, 2], [1, 0]]).reshape(2, 2, 1, 1))
    x = built.inputs()["x"]
    expected = 2 * x[:, ::-1] * np.float32([2, 1])[:, None, None] * (np.arange(4) < 2)[:, None]
    np.testing.assert_array_equal(unscheduled(built.model)(x=x)["y"], expected)


def test_an_activation_that_your_operator_calls_layout_free_is_not_packed_ahead(tmp_path):
    def double(x):
        return te.compute(x.shape, lambda i: x[i] * 2, attrs={"layout_free_placeholders": [x]})

    built = Built(tmp_path, "g (float[4] x) => (float[4] y) { y = my.Double(x) }", {"my.Double": double})
    assert layout_free(built.model.workloads[0].func) == ()


def test_packed_queries_keys_and_values_are_read_where_they_are(tmp_path):
    """The keys are transposed between two reshapes, as PyTorch's exporter writes it."""
    heads = "".join(f"{n}1 = Reshape({n}0, apart)  {n} = Transpose <perm = [0, 2, 1, 3]> ({n}1)\n" for n in "qkv")
    text = f"""g (float[2, 6, 16] x) => (y) {{
        packed = MatMul(x, w)  q0, k0, v0 = Split <axis = 2> (packed)
        {heads}
        k2 = Reshape(k, merged)  k3 = Transpose <perm = [0, 2, 1]> (k2)  k4 = Reshape(k3, back)
        s = MatMul(q, k4)  p = Softmax(s)  y = MatMul(p, v)
    }}"""
    built = Built(tmp_path, text, w=(16, 48), apart=[2, 6, 2, 8], merged=[4, 6, 8], back=[2, 2, 8, 6])
    assert [operators.count("MatMul") for operators in built.operators] == [1, 2]
    built.check(unscheduled(built.model))


def test_a_node_that_repeats_another_is_computed_once(tmp_path):
    text = "g (float[4, 8] x) => (y, z) { a = MatMul(x, w)  b = MatMul(x, w)  y = Add(a, b)  z = Add(a, b) }"
    built = Built(tmp_path, text, w=(8, 8))
    assert (
        sum(workload.count * own.count("MatMul") for workload, own in zip(built.model.workloads, built.operators)) == 1
    )
    built.check(unscheduled(built.model))
