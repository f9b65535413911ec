"""Operators give what float64 NumPy does, on data that careless arithmetic fails on."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness.onnx_cases import unscheduled
from sketchtune import Error, from_onnx
from sketchtune.importers.onnx import read_onnx

pytestmark = pytest.mark.filterwarnings("ignore:.*no working record")
TYPES = {"float32": "float", "float64": "double"}


@pytest.fixture
def run(save):
    """The output y of some nodes on the input x."""

    def output(nodes, x, opset=18, to=None, **weights):
        given, made = (TYPES.get(name, name) for name in (x.dtype.name, to or x.dtype.name))
        path = save(f"g ({given}{list(x.shape)} x) => ({made}[] y) {{ {nodes} }}", opset, **weights)
        return unscheduled(from_onnx(path))(x=x)["y"]

    return output


def standardised(x, axes, epsilon=1e-5):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def test_a_float16_softmax_over_a_vocabulary_adds_up_to_one(run):
    assert run("y = Softmax (x)", np.zeros((1, 2**17), "float16")).sum(dtype=float) == 1


@pytest.mark.parametrize("value", [1, 0.1, 1234.567, 3e38])
@pytest.mark.parametrize("count", [41, 100_003])
def test_the_mean_of_equal_numbers_is_that_number_and_their_norm_is_zero(run, value, count):
    x = np.full((1, 1, count), value, "float32")
    assert run("y = ReduceMean (x)", x) == run("y = GlobalAveragePool (x)", x) == np.float32(value)
    assert not run("y = LayerNormalization <epsilon = 1e-12> (x, s)", x, s=np.ones(count, "float32")).any()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_an_integer_mean_does_not_overflow(run, dtype):
    lo, hi = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[hi, hi, hi - 1], [lo, lo + 1, lo + 1], [lo, hi, 8]]
    expected = [abs(sum(row)) // 3 * (-1 if sum(row) < 0 else 1) for row in rows]
    assert run("y = ReduceMean <keepdims = 0> (x, axes)", np.array(rows, dtype), axes=[1]).tolist() == expected


def test_an_integer_norm_does_not_overflow(run):
    assert run("y = ReduceL2 (x)", np.int32([300_000, 400_000])) == 500_000


@pytest.mark.parametrize(
    ("node", "opset", "scales", "axes"),
    [
        ("InstanceNormalization (x, s, b)", 18, 4, (2, 3)),
        ("GroupNormalization <num_groups = 4> (x, s, b)", 21, 4, (2, 3)),
        ("GroupNormalization <num_groups = 1> (x, s, b)", 18, 1, (1, 2, 3)),
        ("MeanVarianceNormalization <axes = [0, 2, 3]> (x)", 18, 1, (2, 3)),
    ],
)
def test_a_norm_of_a_large_image_with_little_contrast_is_accurate(run, normal, node, opset, scales, axes):
    x, one = 200 + normal(1, 4, 512, 512), np.ones(scales, "float32")
    assert_allclose(run(f"y = {node}", x, opset, s=one, b=0 * one), standardised(x, axes), atol=1e-4)


@pytest.mark.parametrize(("opset", "scale"), [(18, [2, 3]), (21, [2, 2, 2, 3, 3, 3])])
def test_a_group_norm_scales_each_group_before_opset_21(run, normal, opset, scale):
    x, scale = normal(2, 6, 5), np.float32(scale)
    expected = standardised(x.reshape(2, 2, 15), 2) * [[2], [3]] - [[2], [3]]
    y = run("y = GroupNormalization <num_groups = 2> (x, s, b)", x, opset, s=scale, b=-scale)
    assert_allclose(y, expected.reshape(x.shape), atol=1e-5)


@pytest.mark.parametrize("before", ["t = Identity (x)", "t = Conv (x, w)"])
def test_a_float16_batch_norm_is_rounded_once(run, before):
    x = np.float16([[[998, 1000.5, 1001]]])
    weights = {name: np.float16([value]) for name, value in {"s": 1, "b": 0, "m": 1000, "v": 9}.items()}
    y = run(f"{before}  y = BatchNormalization (t, s, b, m, v)", x, w=np.ones((1, 1, 1), "float16"), **weights)
    assert_array_equal(y, ((x.astype(float) - 1000) / 3).astype("float16"))


def test_an_operator_by_definition_is_wide_inside_too(run):
    x = np.full((1, 1, 2, 64), 100, "float16")  # whose scores are past the largest float16
    assert_array_equal(run("y = Attention (x, x, x)", x, 23), x, strict=True)


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("BatchNormalization ({}, s, s, s, s)", 13),
        ("MaxPool <kernel_shape = [3], pads = [1, 2], ceil_mode = 1> ({})", 17),
        ("Softmax <axis = 1> ({})", 11),
        ("LpNormalization <p = 1> ({})", 13),
        ("LRN <size = 3, alpha = 1.0> ({})", 13),
        ("Transpose ({})", 13),
    ],
)
def test_a_constant_is_folded_to_what_the_kernel_would_give(run, save, normal, node, opset):
    c, s = normal(1, 4, 5), np.float32([1, 2, 3, 4])
    path = save(f"g (float x) => (float[] y) {{ t = {node.format('c')}  y = Add (x, t) }}", opset, c=c, s=s)
    (folded,) = read_onnx(path).constants.values()
    assert_allclose(folded(), run(f"y = {node.format('x')}", c, opset, s=s), 1e-6, 1e-6)


GATHERS = {
    "after another": "ids = Gather <axis = 1> (x, one)  y = Gather (table, ids)",
    "after arithmetic": "twice = Add (x, x)  ids = Sub (twice, x)  y = Gather (table, ids)",
    "of a slice": "part = Slice (longer, start, stop)  y = Gather (part, x)",
    "of computed rows": "rows = Cast <to = 1> (x)  m = ReduceMin (rows)  z = Sub (m, m)  t = Add (table, z)  "
    "y = GatherElements <axis = 1> (t, x)",
    "by coordinates": "ids = Transpose (x)  y = GatherND (table, ids)",
}


@pytest.mark.parametrize("kind", GATHERS)
def test_a_gather_counts_back_from_the_end_and_refuses_what_is_out_of_range(run, kind):
    weights = {"table": np.arange(10, dtype="float32"), "longer": np.arange(30, dtype="float32")}

    def last(index):
        return run(GATHERS[kind], np.array([[0, index]]), to="float32", one=1, start=[0], stop=[10], **weights).flat[-1]

    assert (last(9), last(-1), last(-10)) == (9, 9, 0)
    for stray in (10, -11):
        with pytest.raises(Error, match="out of bounds: it must be 0 to 9"):
            last(stray)


@pytest.mark.parametrize("shape", [(1,), (1, 3)])
def test_a_table_of_one_row_is_checked_too(run, shape):
    assert run("y = Gather (table, x)", np.array([0, -1]), to="float32", table=np.ones(shape, "float32")).all()
    with pytest.raises(Error, match="must be 0 to 0"):
        run("y = Gather (table, x)", np.array([0, 1]), to="float32", table=np.ones(shape, "float32"))


def test_an_outlier_stays_within_its_windows_by_default(run, normal):
    x, w = normal(1, 64, 12, 12), normal(64, 64, 3, 3) / 24
    nodes, same = "a = Conv (x, e)  b = Conv (a, w)  y = Conv (b, e)", np.eye(64, dtype="float32")[:, :, None, None]
    plain = run(nodes, x, w=w, e=same)
    x[0, 0, 0, 0] = 1e9
    assert_array_equal(run(nodes, x, w=w, e=same)[..., 1:, 1:], plain[..., 1:, 1:])


def test_example_inputs_of_a_model_reach_a_layer_that_random_ones_do_not_suit(save):
    text = """g (float[2,8] x) => (float[] y) {
        p = MatMul (x, w)  q = MatMul (p, w)  s = Sin (q)  d = Sub (s, c)  y = Log (d)
    }"""
    model = from_onnx(save(text, w=np.eye(8, dtype="float32"), c=np.float32(0.999)))
    x = np.full((2, 8), 1.57, "float32")
    with pytest.raises(Error, match="example inputs of the model"):
        model.compile(database=None)
    assert_allclose(model.compile(database=None, inputs={"x": x})(x=x)["y"], np.log(np.sin(x) - 0.999), 1e-3)
    assert all(model.tune(trials=16, database=None, progress=False, inputs={"x": x}))
    with pytest.raises(Error, match="there is no input 'z'"):
        model.compile(database=None, inputs={"z": x})


@pytest.mark.parametrize(("pool", "formula"), [("AveragePool", np.mean), ("MaxPool", np.max)])
def test_a_pool_far_larger_than_its_image_visits_only_the_image(run, pool, formula):
    x = np.random.default_rng(0).standard_normal((1, 3, 7, 5)).astype("float32")
    y = run(f"y = {pool} <kernel_shape = [100000, 100000], strides = [100000, 100000], ceil_mode = 1> (x)", x, 19)
    assert_allclose(y, formula(x, (2, 3), keepdims=True), atol=1e-6)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_a_cumulative_sum_of_any_length(run, axis, exclusive, reverse):
    x = np.random.default_rng(0).integers(-9, 9, (1, 100_003, 3), "int32")
    flipped = np.flip(x, axis) if reverse else x
    sums = flipped.cumsum(axis) - exclusive * flipped
    y = run(f"y = CumSum <exclusive = {exclusive}, reverse = {reverse}> (x, axis)", x, axis=np.array(axis))
    assert_array_equal(y, np.flip(sums, axis) if reverse else sums)
