"""Winograd's algorithm: real kernels against NumPy, on ordinary data and on data that need the guard."""

from functools import cache

import numpy as np
import pytest

import sketchtune
from sketchtune import Schedule, ScheduleError, Target, parse, te, workloads
from sketchtune.analysis.constants import prepared
from sketchtune.ir.stmt import definitions
from sketchtune.schedule.trace import Trace
from sketchtune.space.generate import design_space

ROUNDOFF = 2.0**-24
ORDINARY, GUARDED = 64, 2048  # roundoffs of a result's own sum of |pixel * tap|, around what docs/winograd.md reports
TILES = [2, 4, (4, 2)]
WIDE = Target("cpu", arch="x86-64-v4", cores=2)
HEIGHT, WIDTH, INPUTS, OUTPUTS = 9, 11, 20, 24  # no multiples of a tile or of a vector


def conv2d(h=HEIGHT, w=WIDTH, ci=INPUTS, co=OUTPUTS, **others):
    sizes = {"kernel": 3, "stride": 1, "padding": 1} | others
    return workloads.get("C2D", h=h, w=w, ci=ci, co=co, **sizes).with_attr("layout_free_buffers", [1])


@cache
def kernel(tile):
    sch = Schedule(conv2d())
    sch.winograd("conv2d_nhwc", tile)
    return sketchtune.build(sch.func)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def operands():
    return normal((1, HEIGHT, WIDTH, INPUTS), (3, 3, INPUTS, OUTPUTS))


def direct(image, weight):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.einsum("nyxcij,ijco->nyxo", np.float64(windows), np.float64(weight))


def check(run, image, weight, roundoffs):
    found, wanted = run(image, weight), direct(image, weight)
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(found[~finite], wanted[~finite])
    bound = roundoffs * ROUNDOFF * direct(np.abs(image), np.abs(weight))
    assert np.all(np.abs(found[finite] - wanted[finite]) <= bound[finite])


def tiles_of(sketch):
    return [tuple(step.args["tile"]) for step in sketch.trace.instructions if step.name == "winograd"]


def offered(func):
    return list(dict.fromkeys(tuple(tiles_of(sketch)) for sketch in design_space(func, WIDE)))


@pytest.mark.parametrize("tile", TILES)
def test_ordinary_data_are_within_a_few_roundoffs(tile):
    image, weight = operands()
    check(kernel(tile), image, weight, ORDINARY)
    check(kernel(tile), np.maximum(image, 0), weight, ORDINARY)


def test_the_guard_recomputes_only_the_tiles_around_an_outlier():
    # The direct sum of small whole numbers is exact. The transforms divide by 3 and by 15, and so they are not.
    image, weight = (np.float32(np.ceil(np.abs(array)) * np.sign(array)) for array in operands())
    image = np.maximum(image, 0)
    weight[..., 0], weight[..., 1] = 0, weight[..., 1] * 2.0**-100  # dead filters, as trained networks have

    def exact_tiles():
        exact = (kernel(4)(image, weight) == np.float32(direct(image, weight)))[0]
        return [(y, x) for y in (0, 4, 8) for x in (0, 4, 8) if exact[y : y + 4, x : x + 4].all()]

    assert exact_tiles() == []
    image[0, 5, 7, 3] = 1e6
    assert exact_tiles() == [(4, 4), (4, 8)]


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("value", [1e2, 1e3, -1e4, 1e6, 1e12, -1e30, np.inf, -np.inf, np.nan])
def test_an_outlier_reaches_only_the_results_that_read_it(tile, value):
    for y, x in [(0, 0), (3, 4), (5, 6), (HEIGHT - 1, WIDTH - 1)]:
        image, weight = operands()
        image[0, y, x, -1] = value
        weight[1, 1, -1, :2] = 0, 1e-9  # results that have it in their window, and hardly depend on it
        check(kernel(tile), image, weight, GUARDED)
    for i, j in [(0, 0), (1, 1), (2, 1)]:
        image, weight = operands()
        weight[i, j, 2, -1] = value
        check(kernel(tile), np.maximum(image, 0), weight, GUARDED)
    image[0, 4, 4, 0] = value
    check(kernel(tile), image, np.full_like(weight, 0.3), GUARDED)


@pytest.mark.parametrize("tile", TILES)
def test_a_large_channel_does_not_hide_an_outlier_in_a_small_one(tile):
    image, weight = operands()
    image[..., 0] *= 1e8
    weight[:, :, 0, 1:] = 0
    image[0, 4, 4, 1] = 1e7
    check(kernel(tile), image, weight, GUARDED)


@pytest.mark.parametrize("tile", TILES)
def test_the_guard_holds_at_the_ends_of_the_range_and_windows_of_zeros_give_zero(tile):
    image, weight = operands()
    check(kernel(tile), image * 5e37, weight * 1e-20, GUARDED)
    check(kernel(tile), image * 1e-20, weight * 5e37, GUARDED)
    check(kernel(tile), image * 2e18, weight * 2e18, GUARDED)
    for small_image, small_weight in (1e-30, 1), (1, 1e-30), (1e-12, 1e-18):
        spiked = image * small_image
        spiked[0, 3, 4, 5] *= 1e6
        check(kernel(tile), spiked, weight * small_weight, GUARDED)
    image[:, :, 3:9] = 0
    check(kernel(tile), image, weight, GUARDED)


def axes(*extents):
    return [te.reduce_axis((0, extent), f"r{number}") for number, extent in enumerate(extents)]


def mirrored_channels_first():
    image, weight, (c, i, j) = te.placeholder((2, 5, 7, 8)), te.placeholder((6, 5, 3, 3)), axes(5, 3, 3)
    return (
        image,
        weight,
        (2, 6, 5, 6),
        lambda n, o, y, x: te.sum(weight[o, c, i, j] * image[n, c, y + 2 - i, x + j], [c, i, j]),
    )


def padded_in_the_term():
    image, weight, (i, j) = te.placeholder((5, 6), "float16"), te.placeholder((3, 3)), axes(3, 3)

    def pixel(y, x):
        return te.if_then_else(te.all(y >= 0, y < 5, x >= 0, x < 6), image[y, x].astype("float32"), 1.0)

    return image, weight, (5, 6), lambda y, x: te.sum(pixel(y + i - 1, x + j - 1) * weight[i, j], [i, j])


def grouped_volume():
    image, weight, (d, i, j, c) = te.placeholder((4, 5, 6, 2, 3)), te.placeholder((2, 3, 3, 3, 3, 4)), axes(3, 3, 3, 3)

    def element(z, y, x, g, o):
        return te.sum(image[z + d, y + i, x + j, g, c] * weight[g, d, i, j, c, o], [d, i, j, c])

    return image, weight, (2, 3, 4, 2, 4), element


@pytest.mark.parametrize(
    ("spelling", "tile"), [(mirrored_channels_first, 4), (padded_in_the_term, 2), (grouped_volume, (2, 4))]
)
def test_any_spelling_keeps_its_result(spelling, tile):
    image, weight, shape, element = spelling()
    func = te.create_prim_func([image, weight, te.compute(shape, element, "Y")])
    sch = Schedule(func)
    sch.winograd("Y", tile)
    arrays = [array.astype(p.dtype) for array, p in zip(normal(image.shape, weight.shape), func.params)]
    plain, fast = sketchtune.build(func), sketchtune.build(sch.func)
    np.testing.assert_allclose(fast(*arrays), plain(*arrays), atol=1e-4)
    arrays[0].flat[7] = np.inf
    np.testing.assert_allclose(fast(*arrays), plain(*arrays), atol=1e-4)


@pytest.mark.parametrize(
    ("func", "arguments", "reason"),
    [
        (conv2d(stride=2), [4], "steps of 1"),
        (conv2d(dilation=2), [4], "steps of 1"),
        (conv2d(kernel=5), [4], "3x3 window"),
        (conv2d(), [3], "2 or 4"),
        (conv2d(), [4, 2], "no version 2"),
        (conv2d(dtype="int8"), [4], "for float32"),
    ],
)
def test_other_programs_and_arguments_are_refused(func, arguments, reason):
    with pytest.raises(ScheduleError, match=reason):
        Schedule(func).winograd("conv2d_nhwc", *arguments)


def test_it_is_offered_ahead_of_the_direct_sum_where_it_gains():
    assert offered(conv2d(56, 56, 64, 64)) == [((4, 4),), ()]
    assert offered(conv2d(4, 2, 256, 256, batch=16))[0] == ((4, 2),)
    assert offered(conv2d(56, 56, 3, 64)) == offered(conv2d(56, 56, 64, 64).with_attr("winograd", False)) == [()]
    assert not any(map(tiles_of, design_space(conv2d(56, 56, 64, 64), WIDE, "classic")))


def test_a_candidate_replays_and_prints_and_transforms_its_weights_ahead():
    func = conv2d(14, 15, 64, 72)
    sch = design_space(func, WIDE)[0].sample(0)
    assert "version=1" in str(sch.trace)
    Trace.from_json(sch.trace.as_json()).apply_to_schedule(again := Schedule(parse(func.script())))
    assert again.func.key == sch.func.key == parse(sch.func.script()).key
    image, weight = normal((1, 14, 15, 64), (3, 3, 64, 72))
    image[0, 7, 7, 7] = 1e20
    assert "filters" in [block.name for block in definitions(prepared(sch.func))]
    bound = sketchtune.build(sch.func).bind(weight=weight)
    check(lambda image, _: bound(image), image, weight, GUARDED)
