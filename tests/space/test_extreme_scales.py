"""Scales that leave a sum, or are multiplied ahead, give the formula's result even at the ends of their range."""

from itertools import product

import numpy as np
import pytest

import sketchtune
from harness.dequantised import Product
from sketchtune import Target, te
from tests.space.test_quantised import usual

SCALES = np.float32([0, 1e-44, 1e-35, 1e-20, -0.03, 1, 1e20, -1e35, np.inf, np.nan])
LEAST_NORMAL = np.finfo("float32").smallest_normal


def built(func, *steps):
    sch = usual(func, Target("cpu"))
    assert {step.name for step in sch.trace.instructions} >= set(steps)
    return sketchtune.build(sch)


@pytest.mark.parametrize("kind", [Product(3, 40, 64, "int8", 4, 32), Product(3, 40, 64, "uint8", 8, 64)], ids=str)
@np.errstate(all="ignore")
def test_a_product_is_finite_where_its_formula_is_and_not_where_a_scale_is_not(kind):
    kernel = built(kind.program(), "factor_scales")
    varying, weights = kind.operands(np.random.default_rng(0), kind.m)
    varying["x"][0] = varying.get("x_zero", 0)  # All terms of this row are 0, however large the scales' product is.
    weights["scales"][:] = np.resize(SCALES, kind.n)[:, None]
    bound, own = kernel.bind(**weights), varying.get("x_scales", varying.get("x_scale"))
    for scale in SCALES:
        own[...] = scale
        (expected, magnitude), result = kind.expected(varying | weights), bound(**varying)
        is_finite = magnitude < np.finfo("float32").max
        assert (abs(result - expected) <= 1e-6 * magnitude + kind.k * LEAST_NORMAL)[is_finite].all(), scale
        assert not np.isfinite(result[:, ~np.isfinite(weights["scales"][:, 0]) | ~np.isfinite(scale)]).any(), scale


@np.errstate(all="ignore")
def test_requantising_gives_the_formulas_levels_whatever_the_scales():
    x, w = te.placeholder((8, 16), "uint8"), te.placeholder((16, 32), "int8")
    s, t, bias, r = (te.placeholder(shape) for shape in ((), (32,), (32,), ()))
    k = te.reduce_axis((0, 16))
    sums = te.compute(
        (8, 32), lambda i, j: te.sum(x[i, k].astype("float32") * s[()] * (w[k, j].astype("float32") * t[j]), k)
    )
    y = te.compute((8, 32), lambda i, j: te.round(te.min(te.max((sums[i, j] + bias[j]) / r[()], -128), 127)))
    kernel, rng = built(te.create_prim_func([x, w, s, t, bias, r, y]), "fold_scales"), np.random.default_rng(0)
    x, w = rng.integers(256, size=(8, 16), dtype="uint8"), rng.integers(-128, 128, (16, 32), "int8")
    for s, t, r in product(np.float32([0, 1e-20, 0.01, 1e35]), np.float32([1e-35, 1e-8, 0.01]), SCALES):
        scales, bias = np.full(32, t), np.float32(rng.standard_normal(32) * 1e4 * s * t)
        sums = (x[..., None] * s * (w * scales)).sum(1)
        if np.isfinite(sums).all() and not 0 < np.float64(s) * t < LEAST_NORMAL:
            result = kernel(x, w, np.array(s), scales, bias, np.array(r))
            np.testing.assert_allclose(result, ((sums + bias) / r).clip(-128, 127), atol=0.51, err_msg=f"{s, t, r}")
