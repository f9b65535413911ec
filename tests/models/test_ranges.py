"""Models whose sizes have ranges: each operator is right at every size of the range, or says why it cannot be."""

import random

import numpy as np
import pytest

from harness.onnx_cases import by_reference, unscheduled
from sketchtune import Error, from_onnx
from tests.models.graphs import save_model
from tests.models.ranged import check, evaluated, inputs_at, ranges_of, save_text

SIZES = {"b": range(1, 4), "n": range(1, 8), "p": range(5), "h": range(4, 12), "w": range(5, 10), "e": range(4, 17, 4)}
END = 2**63 - 1

# A model's inputs and its nodes, as `save_text` takes them.
CASES = {
    "heads apart": ("b,n,6 x", "a = Reshape(x, $[0, 0, 2, -1]) y = Transpose <perm = [0, 2, 1, 3]> (a)"),
    "rows together": (
        "b,n,6 x",
        "a = Reshape(x, $[-1, 6]) c = MatMul(a, $(6, 6)) s = Shape(x) d = Reshape(c, s) y = Add(d, x)",
    ),
    "batch with heads": (
        "b,2,n,3 x",
        "s = Concat <axis = 0> ($[-1], #x.2, $[3]) a = Reshape(x, s) y = Softmax <axis = 1> (a)",
    ),
    "other rows": ("b,n x", "s = Concat <axis = 0> (#x.1, #x.0) a = Reshape(x, s) y = Softmax(a)"),
    "transposed and flat": ("b,n,2 x", "a = Transpose(x) y = Flatten <axis = 2> (a)"),
    "a sum of sizes divides": (
        "b,n,4 x, b,p,4 z",
        "a = Concat <axis = 1> (z, x) s = Concat <axis = 0> ($[-1], #a.1, $[2]) y = Reshape(a, s)",
    ),
    "a step divides": ("b,e x", "a = Reshape(x, $[0, -1, 4]) y = ReduceMax <axes = [1]> (a)"),
    "squeeze": ("b,1,n x", "a = Squeeze(x, $[1]) y = Unsqueeze(a, $[0, -1])"),
    "last": ("b,n x", f"y = Slice(x, $[-1], $[{END}], $[1])"),
    "all but the first": ("b,n x", f"y = Slice(x, $[1], $[{END}], $[1])"),
    "at most three": ("b,n x", "y = Slice(x, $[0], $[3], $[1])"),
    "the last three at most": ("b,n x", f"y = Slice(x, $[-3], $[{END}], $[1])"),
    "backward": ("b,n x", f"y = Slice(x, $[-1], $[-{END}], $[1], $[-2])"),
    "a table up to the length": ("n,2 x", "t = Slice($(9, 2), $[0], #x.0) y = Add(x, t)"),
    "a table after the past": ("n x, p z", "t = Add(#x.0, #z.0) a = Slice($(12), #z.0, t) y = Mul(x, a)"),
    "halves": (
        "b,h x",
        "a = Div(#x.1, $[2]) c = Sub(#x.1, a) s = Concat <axis = 0> (a, c) y, z = Split <axis = 1> (x, s)",
    ),
    "equal parts": ("b,e x", "y, z = Split <axis = 1> (x)"),
    "expand": (
        "b,n x",
        "s = Concat <axis = 0> (#x.0, $[-1, -1]) m = Equal(s, $[-1]) t = Where(m, $[1], s) y = Expand($(1, 2, 3), t)",
    ),
    "tile": ("b,n x", "s = Concat <axis = 0> ($[2], #x.0) y = Tile(x, s)"),
    "join three": ("b,n x, b,p z", "y = Concat <axis = 1> (z, x, z)"),
    "positions": ("n x, p z", "a = Size(z) c = Size(x) t = Add(a, c) r = Range(a, t, $1) y = Gather($(11, 3), r)"),
    "positions from a table": ("n x", "r = Slice($[6, 5, 4, 3, 2, 1, 0], $[0], #x.0) y = Gather($(7, 3), r)"),
    "a range downward": ("n x", "c = Size(x) y = Range(c, $-2, $-3)"),
    "a range of floats": ("n x", "c = Size(x) f = Cast <to = 1> (c) r = Range($0.0, f, $1.0) a = Cos(r) y = Mul(a, x)"),
    "a causal mask": (
        "n,3 q, p,3 z",
        """k = Concat <axis = 0> (z, q) t = Transpose(k) s = MatMul(q, t) d = Shape(s) c = Size(z) c3 = Div(c, $3)
        ones = ConstantOfShape <value = bool[1] {1}> (d) m = Trilu <upper = 0> (ones, c3)
        a = Where(m, s, $-1e9) r = Softmax(a) y = MatMul(r, k)""",
    ),
    "a size as a float": ("b,n x", "f = Cast <to = 1> (#x.1) r = Sqrt(f) y = Div(x, r)"),
    "a shape as a result": ("b,n,3 x", "s = Shape(x) y = Mul(s, s) z = ReduceProd(s)"),
    "a comparison that varies": ("b,n x", "m = Greater(#x.1, #x.0) y = Where(m, x, $0.5)"),
    "a size by way of floats": (
        "1,1,h x",
        """f = Cast <to = 1> (#x.2) a = Div(f, $[3.0]) c = Ceil(a) d = Mul(c, $[1.5]) i = Cast <to = 7> (d)
        y = ConstantOfShape(i)""",
    ),
    "padded to a multiple": (
        "b,h x",
        """r = Mod(#x.1, $[4]) d = Sub($[4], r) m = Mod(d, $[4]) s = Concat <axis = 0> ($[0, 0, 0], m) a = Pad(x, s)
        c = Reshape(a, $[0, -1, 4]) y = ReduceSum(c, $[2])""",
    ),
    "a branch that the range decides": (
        "n x",
        """c = Greater(#x.0, $[0]) y = If (c) <
        then_branch = a () => (float[] u) { u = Neg(x) }, else_branch = d () => (float[] v) { v = Abs(x) }>""",
    ),
    "gathers": ("b,n,3 x", "y = Gather <axis = 1> (x, $-1) z = GatherND(x, $[0, -1])"),
    "the position of a maximum": ("b,n x", "i = ArgMax <axis = 1> (x) y = GatherElements <axis = 1> (x, i)"),
    "running sums": ("b,n x", "y = CumSum <reverse = 1> (x, $1) z = CumSum <exclusive = 1> (x, $0)"),
    "a mean of integers": ("b,n x", "a = Mul(x, $9.0) i = Cast <to = 7> (a) y = ReduceMean <axes = [1]> (i)"),
    "a sum of nothing": ("b,p x", "y = ReduceSum(x, $[1])"),
    "a product with itself": ("b,n,n x", 'y = MatMul(x, x) z = Einsum <equation = "bii->b"> (x)'),
    "a dense layer": ("b,n,4 x", "a = MatMul(x, $(4, 3)) c = Add(a, $(3)) y = LayerNormalization(c, $(3))"),
    "a product over a ranged axis": ("n,3 x, n,2 z", "y = Gemm <transA = 1> (x, z, $(2))"),
    "norms": ("b,4,h,w x", "y = InstanceNormalization(x, $(4), $(4)) z = LpNormalization <axis = 2> (x)"),
    "a batch norm": ("b,2,h x", "a = Conv(x, $(2, 2, 3)) y = BatchNormalization(a, $(2), $(2), $(2), $[1.0, 2.0])"),
    "softmaxes": ("b,n,h x", "y = Softmax <axis = 1> (x) z = LogSoftmax(x)"),
    "global pools": ("b,2,h,w x", "y = GlobalAveragePool(x) z = GlobalMaxPool(x)"),
    "blocks": ("b,4,e,e x", "y = SpaceToDepth <blocksize = 2> (x) z = DepthToSpace <blocksize = 2> (x)"),
    "a 1x1 convolution": ("b,2,h,w x", "a = Conv(x, $(3, 2, 1, 1)) c = Relu(a) y = Conv(c, $(2, 3, 1, 1), $(2))"),
    "two strides beside one": (
        "1,2,h x",
        """a = Conv <strides = [2], pads = [1, 1]> (x, $(2, 2, 3)) c = MaxPool <kernel_shape = [1], strides = [2]> (a)
        d = Conv <strides = [4]> (x, $(2, 2, 1)) y = Add(c, d)""",
    ),
    "down and up": (
        "1,2,e x",
        """a = MaxPool <kernel_shape = [4], strides = [4]> (x) c = ConvTranspose <strides = [4]> (a, $(2, 2, 4))
        y = Concat <axis = 1> (x, c)""",
    ),
    "patches": (
        "b,2,h,w x",
        """a = Conv <strides = [2, 2]> (x, $(3, 2, 2, 2)) c = Reshape(a, $[0, 3, -1])
        d = Transpose <perm = [0, 2, 1]> (c) s = Concat <axis = 0> (#x.0, $[1, 3]) t = Expand($(1, 1, 3), s)
        u = Concat <axis = 1> (t, d) y = MatMul(u, $(3, 2))""",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_graph_is_right_all_over_its_ranges(tmp_path, name):
    check(save_text(tmp_path, *CASES[name]), SIZES)


@pytest.mark.parametrize("name", ["rows together", "a causal mask", "the last three at most", "running sums"])
def test_one_compiled_model_serves_every_size(tmp_path, name):
    check(save_text(tmp_path, *CASES[name]), SIZES, unscheduled)


BRANCH = "y = If (c) <then_branch = a () => (u) { u = Neg(x) }, else_branch = d () => (v) { v = Abs(x) }>"


@pytest.mark.parametrize(
    ("inputs", "nodes", "expected"),
    [
        ("n x", "y = Add(x, $(7))", r"shapes \(n,\) and \(7,\) do not broadcast for all of n in 1..7"),
        ("n x", "t = Slice($(5), $[0], #x.0) y = Add(x, t)", r"\(n,\) and \(min\(n, 5\),\) do not broadcast"),
        ("h x", "y = Reshape(x, $[-1, 2])", r"cannot become \(h // 2, 2\) for all of h in 4..11; .* give them a step"),
        ("p,3 x", "s = Concat <axis = 0> ($[-1], #x.0) y = Reshape(x, s)", "whether p is 0"),
        ("b,2 x", "y = Squeeze(x)", "whether b equals 1 is not the same for all of b in 1..3"),
        ("b x", f"c = Equal(#x.0, $[1]) {BRANCH}", "its condition depends on sizes .* whether b equals 1"),
        ("n x", "s = Sub(#x.0, $[3]) y = Slice(x, s, $[9])", "whether n - 3 < 0"),
        ("n x", "y = Gather(x, $2)", "index 2 is outside a dimension of n if that is 1"),
        ("n x", "y = GatherND(x, $[-2])", "index -2 is outside a dimension of n"),
        ("n x", "y = Split(x, $[4])", r"dimension of n cannot be split into \[4\]"),
        ("n,2 x", "y = Concat <axis = 1> (x, $(3, 2))", "cannot be joined for all of n in 1..7"),
        ("n,2 x", "i = Reshape($[0, 1], $[2, 1]) y = GatherElements <axis = 1> (x, i)", "whether 2 > n|whether n < 2"),
        ("n x", "y = Pad(x, $[-2, 0])", "whether n - 2 < 0"),
        ("p x", 'y = Pad <mode = "edge"> (x, $[1, 1])', "whether p < 1"),
        ("p x", "y = CumSum(x, $0)", "runs along p, which may be 0"),
        ("1,1,n x", "y = Conv(x, $(1, 1, 3))", r"window of 3 does not fit the input, of shape \(1, 1, 1\)"),
        ("n x", "y = ReduceSum(x, #x.0)", "there is no axis n"),
        (
            "n x",
            "f = Cast <to = 1> (#x.0) r = Sqrt(f) i = Cast <to = 7> (r) y = ConstantOfShape(i)",
            "'shape' must be constant, but depends on sizes that have ranges: it is computed with sqrt",
        ),
        (
            "n x",
            "f = Cast <to = 1> (#x.0) a = Div(f, $[7.0]) c = Mul(a, $[7.0]) i = Cast <to = 7> (c) y = Expand(x, i)",
            "computed in floats, which may round it",
        ),
    ],
)
def test_what_is_not_the_same_all_over_a_range_is_refused(tmp_path, inputs, nodes, expected):
    path = save_text(tmp_path, inputs, nodes)
    with pytest.raises(Error, match=expected):
        from_onnx(path, ranges_of(path, SIZES))


def test_a_scale_is_refused_if_float32_rounds_its_products_unlike_a_fraction(tmp_path):
    path = save_text(tmp_path, "n x", 'y = Resize(x, "", $[1.05])')
    assert from_onnx(path, {"n": range(1, 50)}).outputs["y"].ranges == (range(1, 52),)
    with pytest.raises(Error, match="the rounding of n"):
        from_onnx(path, {"n": range(1, 500)})


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Size(x) r = Range($0, c, $1) y = Gather($(4, 2), r)",
        f"a = Slice($(9, 2), #x.0, $[{END}]) y = Gather(a, $[0, 4])",
    ],
)
def test_an_index_that_is_out_of_range_at_some_sizes_is_an_error_of_those_calls(tmp_path, nodes):
    path = save_text(tmp_path, "n x", nodes)
    run = unscheduled(from_onnx(path, {"n": SIZES["n"]}))
    fitting = inputs_at(path, {"n": 4})
    np.testing.assert_array_equal(run(fitting)["y"], by_reference(path, fitting)["y"])
    with pytest.raises(Error, match=r"out of|outside"):
        run(inputs_at(path, {"n": 5}))


def test_an_index_from_data_is_checked_against_the_size_of_the_call(tmp_path):
    text = "g (float[n, 2] x, int64[2] i) => (y) { a = Slice(x, start, end) y = Gather(a, i) }"
    run = unscheduled(from_onnx(save_model(tmp_path, text, start=[0], end=[-1]), {"n": range(2, 9)}))
    x = np.float32([[1, 2], [3, 4], [5, 6]])
    assert run(x=x, i=np.int64([-1, 0]))["y"].tolist() == [[3, 4], [1, 2]]
    with pytest.raises(Error, match=r"out of|outside"):
        run(x=x, i=np.int64([0, 2]))


def window(rng):
    taps, stride = rng.randint(1, 3), rng.randint(1, 3)
    pads = f"pads = [{rng.randrange(taps)}, {rng.randrange(taps)}]"
    return taps, stride, rng.choice([pads, pads, 'auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"'])


def random_convolution(rng):
    taps, stride, pads = window(rng)
    return f"y = Conv <strides = [{stride}], {pads}, group = 2> (x, $(4, 1, {taps}))"


def random_transposed(rng):
    taps, stride, _ = window(rng)
    more = f"pads = [{rng.randrange(taps)}, {rng.randrange(taps)}], output_padding = [{rng.randrange(stride)}]"
    return f"y = ConvTranspose <strides = [{stride}], dilations = [{rng.randint(1, 2)}], {more}> (x, $(2, 3, {taps}))"


def random_pool(rng):
    taps, stride, pads = window(rng)
    kind = rng.choice(["MaxPool <", "AveragePool <", "AveragePool <count_include_pad = 1, "])
    return f"y = {kind}kernel_shape = [{taps}], strides = [{stride}], {pads}, ceil_mode = {rng.randrange(2)}> (x)"


def random_pad(rng):
    mode = rng.choice(["constant", "edge", "reflect", "wrap"])
    return f'y = Pad <mode = "{mode}"> (x, $[0, 0, {rng.randint(-1, 5)}, 0, 0, {rng.randint(-1, 5)}])'


def random_slice(rng):
    start, end = (rng.choice([-END, END, *range(-9, 10)]) for _ in range(2))
    return f"y = Slice(x, $[{start}], $[{end}], $[2], $[{rng.choice([1, 1, 2, 3, -1, -2])}])"


def random_resize(rng):
    place = rng.choice(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
    rounding = rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    mode = rng.choice(['mode = "linear"', f'nearest_mode = "{rounding}"'])
    size = rng.choice([f"$[{rng.choice([0.25, 0.5, 1.5, 2.0])}]", '"", $[5]', '"", #x.0', '"", twice'])
    settings = f'axes = [2], {mode}, coordinate_transformation_mode = "{place}"'
    return f'twice = Add(#x.2, #x.2) y = Resize <{settings}> (x, "", {size})'


@pytest.mark.parametrize(
    "make", [random_convolution, random_transposed, random_pool, random_pad, random_slice, random_resize]
)
def test_an_operator_with_random_settings_gives_what_it_does_at_fixed_sizes(tmp_path, make):
    for seed in range(8):
        path = save_text(tmp_path, "b,2,h x", make(random.Random(seed)), opset=19)
        model = from_onnx(path, {name: SIZES[name] for name in "bh"})
        for h in SIZES["h"]:
            inputs = inputs_at(path, {"b": h % 3 + 1, "h": h})
            wanted = evaluated(from_onnx(path, {"x": inputs["x"].shape}), inputs)["y"]
            message = f"{make(random.Random(seed))} at {h}"
            np.testing.assert_allclose(evaluated(model, inputs)["y"], wanted, atol=1e-6, strict=True, err_msg=message)
