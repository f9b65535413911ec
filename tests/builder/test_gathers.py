from random import Random

import numpy as np
import pytest

from sketchtune import Schedule, Target, build, design_space, te
from tests.builder.building import fenced

WIDEST = Target("cpu", arch="x86-64-v4")


def resampled(dtype, scale, width, channels=1, length=150):
    """Five rows that are read at `x * scale`, backwards if that is negative, and clamped at both ends."""
    image = te.placeholder((5, length, channels), dtype, name="X")

    def pixel(y, x, c):
        place = te.floor(x.astype("float32") * scale).astype("int32") + (length + 2 if scale < 0 else -2)
        return image[y, te.min(te.max(place, 0), length - 1), c]

    places = np.floor(np.arange(width, dtype="float32") * np.float32(scale)).astype(int)
    places = np.clip(places + (length + 2 if scale < 0 else -2), 0, length - 1)
    return te.create_prim_func([image, te.compute((5, width, channels), pixel, "Y")]), places


def check(sch, places):
    param = sch.func.params[0]
    image, kernel = np.random.default_rng(0).integers(0, 120, param.shape).astype(param.dtype), build(sch)
    for side in ("start", "end"):
        np.testing.assert_array_equal(kernel(fenced(image, side)), image[:, places])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32", "float64"])
@pytest.mark.parametrize("scale", [0.4, 1.9, -1.0, 4.1])
def test_lanes_are_right_within_a_window_and_beyond_it_and_at_both_ends_of_a_buffer(dtype, scale):
    func, places = resampled(dtype, scale, 96)
    sch = Schedule(func)
    sch.vectorize(sch.split(sch.get_loops("Y")[1], [None, 32])[1])
    assert "vpermi2var" in build(sch, WIDEST).source
    check(sch, places)


@pytest.mark.parametrize(("channels", "width"), [(1, 100), (3, 101), (4, 96)])
def test_a_resize_gets_whole_vectors_whatever_its_channels(channels, width):
    func, places = resampled("uint8", 1.5, width, channels)
    sketch = next(sketch for sketch in design_space(func) if "resample_in_vectors" in sketch.rules)
    for rows in range(3):
        check(sch := sketch.candidate(Random(0), [rows]), places)
    assert f"T.vectorized({Target().vector_bytes // 4})" in sch.func.script()
