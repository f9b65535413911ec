"""Quantised operators give what their definitions do in NumPy. `onnx` has node tests of the standard ones too."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness.onnx_cases import by_reference, fused
from sketchtune import Error, from_onnx

TYPES = {"float32": "float"}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def model(save):
    def path(nodes, x, to="float", **weights):
        given = TYPES.get(x.dtype.name, x.dtype.name)
        return save(f"g ({given}{list(x.shape)} x) => ({to}[] y) {{ {nodes} }}", 21, **weights)

    return path


def packed(levels, bits):
    """The rows of levels in bytes, lowest bits first, and padded with ones."""
    count = 8 // bits
    whole = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % count)], constant_values=1)
    return sum(whole[..., n::count] << (n * bits) for n in range(count)).astype("uint8")


def levels_of(real, scale, zero):
    return np.clip(np.rint(real / scale) + zero, 0, 255).astype("uint8")


@pytest.mark.parametrize(
    ("bits", "k", "zeros"), [(4, 96, None), (4, 70, "packed"), (4, 96, "float"), (8, 64, "packed"), (2, 96, "packed")]
)
def test_matmul_n_bits_multiplies_by_the_dequantised_weights(model, normal, rng, bits, k, zeros):
    n, blocks, x = 5, -(-k // 32), normal(2, 3, k)
    levels, scales, bias = rng.integers(1 << bits, size=(n, blocks, 32)), normal(n, blocks), normal(n)
    points = rng.integers(1 << bits, size=(n, blocks)) if zeros else np.full((n, blocks), 1 << bits - 1)
    points = np.float32(points + 0.25) if zeros == "float" else points
    given = {"z": packed(points, bits).ravel() if zeros == "packed" else points} if zeros else {}
    settings = f"<K = {k}, N = {n}, bits = {bits}, block_size = 32>"
    node = f'y = com.microsoft.MatMulNBits {settings} (x, w, s, {"z" if zeros else chr(34) * 2}, "", b)'
    path = model(node, x, w=packed(levels, bits), s=scales.ravel(), b=bias, **given)
    weights = ((levels - points[..., None]) * scales[..., None]).reshape(n, -1)[:, :k]
    assert_allclose(fused(path, {"x": x})["y"], x @ weights.T + bias, atol=2e-5 * 2**bits)


def test_weights_of_the_wrong_shape_are_refused(model, normal):
    node = "y = com.microsoft.MatMulNBits <K = 64, N = 2, bits = 4, block_size = 32> (x, w, s)"
    with pytest.raises(Error, match=r"must be uint8 \(2, 2, 16\)"):
        from_onnx(model(node, normal(1, 64), w=np.arange(32, dtype="uint8").reshape(2, 1, 16), s=normal(4)))


@pytest.mark.parametrize("dtype", ["uint8", "int4", "uint4"])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_block_quantized_picks_dequantised_rows(model, normal, rng, dtype, has_zeros):
    low, x, scales = -8 * (dtype == "int4"), np.int64([[4, 0, -1]]), normal(6, 3)
    levels, points = (rng.integers(low, low + 16, size=(6, length)) for length in (48, 3))
    points = points if has_zeros else np.full_like(points, 8 * (dtype == "uint8"))
    stored = [packed(a, 4) if dtype == "uint8" else a.astype(getattr(ml_dtypes, dtype)) for a in (levels, points)]
    node = f"y = com.microsoft.GatherBlockQuantized <block_size = 16> (w, x, s{', z' * has_zeros})"
    path = model(node, x, s=scales, **dict(zip("wz", stored[: 1 + has_zeros])))
    assert_allclose(fused(path, {"x": x})["y"], ((levels - points.repeat(16, 1)) * scales.repeat(16, 1))[x], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_levels_of_four_bits_saturate_there_and_come_in_blocks(model, normal, rng, dtype):
    kind, x = getattr(ml_dtypes, dtype), 4 * normal(3, 40)
    w, z = (rng.integers(16, size=(rows, 6)).astype(kind) for rows in (40, 3))
    nodes = """q = QuantizeLinear (x, t, p) a = DequantizeLinear (q, t, p)
        b = DequantizeLinear <axis = 0, block_size = 16> (w, s, z) y = MatMul (a, b)"""
    path = model(nodes, x, w=w, z=z, s=normal(3, 6), t=np.float32(0.5), p=np.array(2).astype(kind))
    assert_allclose(fused(path, {"x": x})["y"], by_reference(path, {"x": x})["y"], atol=1e-3)


def test_an_output_of_four_bits_is_refused(model, normal):
    path = model("y = QuantizeLinear <output_dtype = 22> (x, s)", normal(4), "int4", s=np.float32(1))
    with pytest.raises(Error, match="the type int4 is not supported"):
        from_onnx(path)


def test_quantising_rounds_to_even_and_saturates_whatever_the_input(model):
    x = np.float32([0.25, 0.75, -0.25, 1e30, -1e30, np.inf, -np.inf])
    path = model("y = QuantizeLinear (x, s, z)", x, "int8", s=np.float32(0.5), z=np.int8(1))
    assert fused(path, {"x": x})["y"].tolist() == [1, 3, 1, 127, -128, 127, -128]


def test_a_tensor_of_zeros_is_quantised_dynamically(model):
    x = np.zeros((2, 3), "float32")
    path = model("q, s, z = DynamicQuantizeLinear (x) y = DequantizeLinear (q, s, z)", x)
    assert_array_equal(fused(path, {"x": x})["y"], x)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("node", "formula"),
    [
        ("Add (x, s, z, w, t, p, u, q)", lambda a, b: a + b),
        ("Mul (x, s, z, w, t, p, u, q)", lambda a, b: a * b),
        ("Sigmoid (x, s, z, u, q)", lambda a, b: 1 / (1 + np.exp(-a))),
        ("LeakyRelu <alpha = 0.25> (x, s, z, u, q)", lambda a, b: np.maximum(a, a / 4)),
        ("Softmax <axis = -1, opset = 13> (x, s, z, u, q)", lambda a, b: softmax(a)),
        ("GlobalAveragePool <channels_last = 0> (x, s, z, u, q)", lambda a, b: a.mean(2, keepdims=True)),
        ("AveragePool <kernel_shape = [2]> (x, s, z, u, q)", lambda a, b: (a[..., 1:] + a[..., :-1]) / 2),
        ("Concat <axis = 1> (u, q, x, s, z, w, t, p)", lambda a, b: np.concatenate([a, b], 1)),
        ("Where (c, x, s, z, w, t, p, u, q)", lambda a, b: np.where(np.arange(7) < 3, a, b)),
    ],
)
def test_an_operator_on_levels_is_the_float_one_between_conversions(model, rng, node, formula):
    x, w = (rng.integers(256, size=(1, rows, 7), dtype="uint8") for rows in (4, 1))
    scales, zeros = np.float32([0.0131, 0.0173, 0.0119]), np.uint8([120, 77, 101])
    given = dict(zip("stu", scales)) | dict(zip("zpq", zeros))
    path = model(f"y = com.microsoft.QLinear{node}", x, "uint8", w=w, c=np.arange(7) < 3, **given)
    expected = levels_of(formula((x - 120.0) * scales[0], (w - 77.0) * scales[1]), scales[2], 101)
    assert_array_equal(fused(path, {"x": x})["y"], expected)


@pytest.mark.parametrize("requantises", [False, True])
def test_qgemm_adds_its_bias_to_the_integer_sums(model, rng, requantises):
    x, w = rng.integers(256, size=(3, 9), dtype="uint8"), rng.integers(-128, 128, size=(5, 9), dtype="int8")
    t, p, c = np.float32(rng.random(5)), np.int8([1, -2, 0, 4, 9]), np.int32(rng.integers(9999, size=5))
    node = f"y = com.microsoft.QGemm <transB = 1, alpha = 0.5> (x, s, z, w, t, p, c{', u, z' * requantises})"
    given = {"s": np.float32(0.02), "z": np.uint8(99), "u": np.float32(1.7), "w": w, "t": t, "p": p, "c": c}
    real = ((x - 99.0) @ (w.T - np.float64(p)) + c) * 0.01 * t
    found = fused(model(node, x, "uint8" if requantises else "float", **given), {"x": x})["y"]
    assert_allclose(found, levels_of(real, 1.7, 99) if requantises else real, rtol=1e-6)


def test_the_fused_dynamic_product_is_the_one_that_is_spelt_out(model, normal, rng):
    x, w = normal(3, 9), rng.integers(-128, 128, size=(9, 5), dtype="int8")
    given = {"w": w, "t": normal(5), "p": np.int8([1, -2, 0, 4, 9]), "b": normal(5)}
    nodes = """q, s, z = DynamicQuantizeLinear (x) i = MatMulInteger (q, w, z, p) f = Cast <to = 1> (i)
        u = Mul (s, t) v = Mul (f, u) y = Add (v, b)"""
    expected = by_reference(model(nodes, x, **given), {"x": x})["y"]
    for text in (nodes, "y = com.microsoft.DynamicQuantizeMatMul (x, w, t, p, b)"):
        assert_allclose(fused(model(text, x, **given), {"x": x})["y"], expected, rtol=1e-5)
