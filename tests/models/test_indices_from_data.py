"""Operators whose indices come from data: right over ranges of sizes and on awkward values, and checked."""

import numpy as np
import pytest

from harness.onnx_cases import by_reference, unscheduled
from sketchtune import Error, from_onnx
from tests.models.graphs import on_sampled_schedules, save_model
from tests.models.ranged import check, save_text

SIZES = {"b": range(1, 4), "n": range(1, 8), "p": range(5), "h": range(4, 12), "w": range(5, 10)}
PICKED = "i = ArgMax <axis = 1> (u)"  # for each row of `u`, one of its columns

CASES = {
    "top": ("b,h x", "y, z = TopK(x, $[3])"),
    "sorted": ("n,b x", "y, z = TopK <axis = 0, largest = 0> (x, #x.0)"),
    "elements": (
        "b,n x, b,n,4 u",
        f"{PICKED} j = Squeeze(i, $[1]) v = Cast <to = 1> (j) "
        'y = ScatterElements <axis = 1, reduction = "add"> (x, j, v)',
    ),
    "rows": ("n,3 x, p,n u, p,3 v", f'{PICKED} y = ScatterND <reduction = "max"> (x, i, v)'),
    "one hot": ("b,n u", f"{PICKED} d = Squeeze(#u.1) y = OneHot <axis = 1> (i, d, $[0.5, 2.0])"),
    "unpooled": (
        "b,2,h,w x",
        "y, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x) s = Shape(x) "
        "z = MaxUnpool <kernel_shape = [2, 2]> (y, i, s)",
    ),
    "moving slice": ("b,h x, 3 u", "i = ArgMax(u) e = Add($[2], i) y = Slice(x, i, e, $[1])"),
    "moving positions": (
        "n,2 x, 3 u",
        "i = ArgMax <keepdims = 0> (u) j = Unsqueeze(i, $[0]) e = Add(j, #x.0) y = Slice($(9, 2), j, e)",
    ),
    "cubic": ("1,1,h,w x", 'y = Resize <mode = "cubic", exclude_outside = 1> (x, , , $[1, 1, 7, 6])'),
    "antialiased": ("1,1,h,w x", 'y = Resize <mode = "linear", antialias = 1> (x, , $[1.0, 1.0, 0.5, 2.0])'),
    "sampled": ("b,2,h,w x, b,2,n,2 g", "y = GridSample(x, g)"),
    "reflected": ("1,1,h,w x, 1,2,n,2 g", 'y = GridSample <mode = "cubic", padding_mode = "reflection"> (x, g)'),
    "lstm": ("n,b,2 x", "y, z = LSTM <hidden_size = 3> (x, $(1, 12, 2), $(1, 12, 3))"),
    "running product": ("b,n x", "y = CumProd <reverse = 1> (x, $1)"),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_is_right_all_over_its_ranges(tmp_path, name):
    check(save_text(tmp_path, *CASES[name], opset=26), SIZES)


@pytest.mark.parametrize("name", ["sorted", "rows"])
def test_loops_with_ranges_can_be_scheduled(tmp_path, name):
    check(save_text(tmp_path, *CASES[name], opset=26), SIZES, on_sampled_schedules)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [8, 21], ids=["insertion", "heap"])
def test_top_k_takes_the_earlier_of_equals_and_nan_as_the_greatest(tmp_path, largest, k):
    text = f"g (float[40,30] x) => (y, z) {{ y, z = TopK <largest = {largest}> (x, k) }}"
    run = on_sampled_schedules(from_onnx(save_model(tmp_path, text, k=[k])))
    ranks = np.random.default_rng(0).integers(5, size=(40, 30))
    ranks[:5] = np.arange(5)[:, None]
    x = np.float32([-np.inf, -1, 2, np.inf, np.nan])[ranks]
    order = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
    np.testing.assert_equal(run(x=x), {"y": np.take_along_axis(x, order, 1), "z": order})


def test_a_scatter_counts_from_the_end_keeps_the_last_and_checks_its_indices(tmp_path):
    text = "g (float[4] x, int64[3] i, float[3] u) => (y) { y = ScatterElements(x, i, u) }"
    run = on_sampled_schedules(from_onnx(save_model(tmp_path, text)))
    inputs = {"x": np.zeros(4, np.float32), "u": np.float32([1, 2, 3])}
    assert run(inputs | {"i": np.int64([3, -4, -1])})["y"].tolist() == [2, 0, 0, 3]
    for index in (4, -5, 1 << 32):
        with pytest.raises(Error, match=r"out of bounds.*'i'"):
            run(inputs | {"i": np.int64([0, index, 1])})


def test_a_slice_from_an_input_is_whole_or_an_error(tmp_path):
    text = """g (float[2,6] x, int64[1] i) => (y) {
        e = Add(i, three)  starts = Concat <axis = 0> (one, i)  ends = Concat <axis = 0> (three, e)
        y = Slice(x, starts, ends)
    }"""
    path, x = save_model(tmp_path, text, one=[1], three=[3]), np.arange(12, dtype=np.float32).reshape(2, 6)
    run = unscheduled(from_onnx(path))
    for start in range(-8, 8):
        inputs = {"x": x, "i": np.int64([start])}
        if (wanted := by_reference(path, inputs)["y"]).shape == (1, 3):
            np.testing.assert_equal(run(inputs)["y"], wanted)
        else:
            with pytest.raises(Error, match="out of bounds"):
                run(inputs)


def test_a_slice_whose_length_depends_on_data_is_refused(tmp_path):
    with pytest.raises(Error, match="its ends are not its starts plus a constant"):
        from_onnx(save_model(tmp_path, "g (float[6] x, int64[1] i) => (y) { y = Slice(x, i, end) }", end=[6]))


def test_a_sample_far_outside_the_image_is_zero_whatever_the_image_holds(tmp_path):
    path = save_model(tmp_path, "g (float[1,1,2,2] x, float[1,1,4,2] g) => (y) { y = GridSample(x, g) }", 20)
    grid = np.float32([[9, 0], [0, -1e30], [np.inf, 0], [np.nan, 0]])[None, None]
    found = unscheduled(from_onnx(path))(x=np.full((1, 1, 2, 2), np.inf, np.float32), g=grid)["y"]
    np.testing.assert_equal(found.ravel(), [0, 0, 0, np.nan])


def test_a_scan_follows_its_axes_and_directions(tmp_path):
    text = """g (float[2] first, float[2,3] x) => (y, z) {
        y, z = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            scan_output_directions = [1], body = step (a, b) => (c, d) { c = Add(a, b)  d = Mul(c, first) }> (first, x)
    }"""
    first, x = np.float32([1, 2]), np.float32([[1, 2, 3], [4, 5, 6]])
    found = unscheduled(from_onnx(save_model(tmp_path, text)))(first=first, x=x)
    np.testing.assert_equal(found, {"y": [7, 17], "z": [[7, 6, 4], [34, 26, 16]]})
