"""Products of dequantised factors run on integers, and packed weights stay packed."""

from random import Random

import numpy as np
import pytest

import sketchtune
from harness.dequantised import Product
from harness.onnx_cases import by_reference
from sketchtune import Target, te, workloads
from sketchtune.builder import compile_func
from sketchtune.schedule.schedule import replayed
from sketchtune.schedule.variants import joined, up_to, variant_ends, variants_of
from tests.dot_products import inner_loops, portable_kernel, x86
from tests.fuzz.contractions import VNNI
from tests.models.graphs import save_model

AVX2, ARM = Target(arch="x86-64-v3", cores=2), Target(arch="aarch64", extensions="dotprod", cores=2)


def usual(func, target):
    return sketchtune.design_space(func, target)[0].candidate(Random(0), {})


def check(product, kernel, m):
    varying, weights = product.operands(np.random.default_rng(m), m)
    expected, magnitude = product.expected(varying | weights)
    assert (abs(kernel.bind(**weights)(**varying) - expected) <= 1e-6 * magnitude).all()


def stored_bytes(product):
    return sum(array.nbytes for array in product.operands(np.random.default_rng(0), 1)[1].values())


PRODUCTS = [
    Product(1, 128, 128, "float32", 4, 32),
    Product(7, 50, 96, "float32", 4, 32, True),
    Product(3, 40, 36, "float32", 2, 36),
    Product(9, 64, 64, "float32", 8, 64),
    Product(1, 128, 128, "int8", 4, 32),
    Product(19, 70, 96, "int8", 4, 32, True),
    Product(1, 64, 128, "int8", 8, 32),
    Product(21, 45, 70, "uint8", 8, 70, True),
    Product(5, 64, 64, "uint8", 2, 64),
]


@x86
@pytest.mark.parametrize("target", [AVX2, VNNI[1]], ids=str)
@pytest.mark.parametrize("product", PRODUCTS, ids=lambda product: "-".join(map(str, product)))
def test_a_product_is_right_and_on_integers_just_if_both_factors_are_quantised(product, target):
    sch = sketchtune.design_space(product.program(), target)[0].sample(0)
    assert ("sketchtune.instruction" in sch.func.script()) == (product.activations != "float32")
    check(product, portable_kernel(sch, target), product.m)


@pytest.mark.parametrize("target", [AVX2, VNNI[1], ARM], ids=str)
@pytest.mark.parametrize("activations", ["float32", "int8"])
@pytest.mark.parametrize("bits", [4, 8])
def test_weights_take_no_more_memory_than_they_came_in(activations, bits, target):
    product = Product(1, 256, 256, activations, bits, 32)
    sch = usual(product.program(), target)
    compiled = compile_func(sch.func, target)
    assert compiled.packed_bytes <= 1.05 * stored_bytes(product)
    if activations == "int8":
        mnemonic = {AVX2: "vpmaddwd", VNNI[1]: "vpdpbusd", ARM: "sdot"}[target]
        assert inner_loops(sketchtune.Kernel(sch.original, compiled).assembly, mnemonic)


@pytest.mark.parametrize("activations", ["float32", "int8"])
def test_all_variants_of_a_range_of_rows_read_one_packing(activations):
    product = Product(range(1, 65), 80, 64, activations, 4, 32)
    func, target = product.program(), Target("cpu")
    variants = [(ends, usual(up_to(func, ends), target).trace) for ends in variant_ends(func)]
    whole = replayed(func, joined(func, usual(func, target).trace, variants))
    assert len(variants_of(whole.func)) == len(variants) + 1 > 1
    kernel = sketchtune.build(whole)
    for m in (1, 5, 37):
        check(product, kernel, m)


def test_a_sum_that_could_overflow_an_int32_stays_one_of_floats():
    product = Product(1, 16, 70_000, "uint8", 8, 70_000)
    given = {"x": np.full((1, 70_000), 255, "uint8"), "x_scale": np.float32(1), "x_zero": np.uint8(0)}
    weights = {"words": np.full((16, 70_000), -128, "int8"), "scales": np.ones((16, 1), "float32")}
    kernel = sketchtune.build(usual(product.program(), Target("cpu"))).bind(**weights)
    np.testing.assert_allclose(kernel(**given), 255 * -128 * 70_000, rtol=1e-5)


@pytest.mark.parametrize("pads_apart", [False, True])
def test_a_convolution_of_dequantised_numbers_pads_with_the_zero_point(pads_apart):
    x, w, zero = te.placeholder((20, 16), "uint8"), te.placeholder((3, 16, 32), "int8"), te.placeholder((), "uint8")
    r, c = te.reduce_axis((0, 3)), te.reduce_axis((0, 16))

    def pixel(i, c):
        real = (x[i - 1, c].astype("int32") - zero[()].astype("int32")).astype("float32") * 0.5
        return te.if_then_else(te.all(i >= 1, i < 21), real, 0)

    padded = te.compute((22, 16), pixel)
    read = (lambda i, c: padded[i, c]) if pads_apart else pixel
    y = te.compute((20, 32), lambda i, o: te.sum(read(i + r, c) * (w[r, c, o].astype("float32") / 4), [r, c]))
    sch = usual(te.create_prim_func([x, w, zero, y]), Target("cpu"))
    assert "factor_scales" in str(sch.trace)
    rng = np.random.default_rng(0)
    levels, weights = rng.integers(256, size=(20, 16), dtype="uint8"), rng.integers(-128, 128, (3, 16, 32), "int8")
    real = np.pad((levels - 77.0) / 2, [(1, 1), (0, 0)])
    expected = sum(real[tap : tap + 20] @ weights[tap] / 4 for tap in range(3))
    np.testing.assert_array_equal(sketchtune.build(sch)(levels, weights, np.array(77, "uint8")), expected)


@pytest.mark.parametrize("target", [AVX2, VNNI[1]], ids=str)
@pytest.mark.parametrize(
    "func",
    [
        workloads.get("DEP", dtype="int8", h=14, w=14, c=64),
        workloads.einsum("ik,k->i", np.zeros((256, 512), "int8"), np.zeros(512, "uint8"), accumulate="int32"),
    ],
    ids=["depthwise", "matrix by vector"],
)
def test_bytes_that_are_not_worth_packing_are_still_multiplied_by_a_dot_product(func, target):
    sch = usual(func, target)
    assembly = sketchtune.Kernel(sch.original, compile_func(sch.func, target)).assembly
    assert "vpmulld" not in assembly
    assert "vpmaddwd" in assembly or "vpdp" in assembly


@pytest.mark.filterwarnings("ignore:.*no working record")
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_residual_block_between_conversions_is_a_kernel_of_integers_for_each_convolution(tmp_path, dtype):
    rng, low = np.random.default_rng(0), np.iinfo(dtype).min
    text = f"""g ({dtype}[1,16,9,9] x) => ({dtype}[1,16,9,9] y) {{
        a = DequantizeLinear (x, s, z)  u = DequantizeLinear <axis = 0> (w, t)
        b = Conv <pads = [1, 1, 1, 1]> (a, u, bias)
        c = QuantizeLinear (b, r, p)  d = DequantizeLinear (c, r, p)  v = DequantizeLinear <axis = 0> (k, t)
        e = Conv <group = 16, pads = [1, 1, 1, 1]> (d, v)  f = QuantizeLinear (e, s, z)  h = DequantizeLinear (f, s, z)
        i = Add (h, a)  y = QuantizeLinear (i, r, p)
    }}"""
    weights = {name: rng.integers(-128, 128, (16, depth, 3, 3), "int8") for name, depth in (("w", 16), ("k", 1))}
    weights |= {"t": np.float32(rng.uniform(1e-3, 2e-3, 16)), "bias": rng.standard_normal(16, "float32")}
    weights |= {"s": np.float32(0.0213), "r": np.float32(0.0471)}
    weights |= {"z": np.array(low + 100, dtype), "p": np.array(low + 131, dtype)}
    model = sketchtune.from_onnx(path := save_model(tmp_path, text, 21, **weights))
    steps = [{step.name for step in usual(each.func, Target("cpu")).trace.instructions} for each in model.workloads]
    assert [names >= {"factor_scales", "pad_levels", "fold_scales"} for names in steps] == [True, True]
    x = {"x": rng.integers(low, low + 256, (1, 16, 9, 9), dtype)}
    differences = abs(np.int32(model.compile(database=None)(x)["y"]) - by_reference(path, x)["y"])
    assert differences.max() <= 1  # where a sum lies next to a tie
    assert differences.mean() < 0.01


@pytest.mark.filterwarnings("ignore:.*no working record")
def test_weights_with_zero_points_need_not_be_constant():
    product = Product(2, 512, 128, "int8", 4, 32, True)
    kernel = sketchtune.compile(product.program().with_attr("layout_free_buffers", []), database=None)
    varying, weights = product.operands(np.random.default_rng(0), product.m)
    expected, magnitude = product.expected(varying | weights)
    assert (abs(kernel(**varying, **weights) - expected) <= 1e-6 * magnitude).all()
