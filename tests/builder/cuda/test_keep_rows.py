"""Norms, softmax and their gradients, each as one kernel that loads a row once."""

import re

import numpy as np
import pytest

import sketchtune
from sketchtune import te, workloads
from sketchtune.analysis.launch import KEEP_ROWS
from sketchtune.builder import compile_func
from tests.builder.cuda.schedules import SM_90, build


def softmax_gradient(m, n):
    y, dy, k = te.placeholder((m, n), name="data"), te.placeholder((m, n), name="dy"), te.reduce_axis((0, n), "k")
    dot = te.compute((m,), lambda i: te.sum(y[i, k] * dy[i, k], k), "dot")
    return te.create_prim_func([y, dy, te.compute((m, n), lambda i, j: y[i, j] * (dy[i, j] - dot[i]), "dx")])


def layer_norm_gradient(m, n):
    x, dy = te.placeholder((m, n), name="data"), te.placeholder((m, n), name="dy")
    scale, k = te.placeholder((n,), name="scale"), te.reduce_axis((0, n), "k")
    total = te.compute((m,), lambda i: te.sum(x[i, k], k), "total")
    centred = te.compute((m, n), lambda i, j: x[i, j] - total[i] / n, "centred")
    squares = te.compute((m,), lambda i: te.sum(centred[i, k] * centred[i, k], k), "squares")
    factor = te.compute((m,), lambda i: te.rsqrt(squares[i] / n + 1e-5), "factor")
    scaled = te.compute((m, n), lambda i, j: dy[i, j] * scale[j], "scaled")
    mean = te.compute((m,), lambda i: te.sum(scaled[i, k], k), "mean")
    slope = te.compute((m,), lambda i: te.sum(scaled[i, k] * centred[i, k], k), "slope")

    def gradient(i, j):
        return factor[i] * (scaled[i, j] - (mean[i] + centred[i, j] * factor[i] * factor[i] * slope[i]) / n)

    return te.create_prim_func([x, dy, scale, te.compute((m, n), gradient, "dx")])


def rms_norm(m, n):
    x, k = te.placeholder((m, n), "float16", "data"), te.reduce_axis((0, n), "k")
    squares = te.compute((m,), lambda i: te.sum(x[i, k].astype("float32") * x[i, k].astype("float32"), k), "squares")
    normed = te.compute((m, n), lambda i, j: (x[i, j] * te.rsqrt(squares[i] / n)).astype("float16"), "normed")
    return te.create_prim_func([x, normed])


PROGRAMS = {
    "softmax": lambda: workloads.get("SFM", m=9, n=1001),
    "layer_norm": lambda: workloads.get("LNORM", m=10, n=768),
    "rms_norm": lambda: rms_norm(5, 1024),
    "softmax_gradient": lambda: softmax_gradient(7, 500),
    "layer_norm_gradient": lambda: layer_norm_gradient(6, 384),
}


def keeping(func, seed=0):
    return next(sketch for sketch in sketchtune.design_space(func, SM_90) if KEEP_ROWS in str(sketch)).sample(seed)


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_kernel_loads_each_row_once_and_holds_it_in_registers(run, name):
    code = compile_func((sch := keeping(func := PROGRAMS[name]())).func, SM_90)
    assert len(code.launches) == 1 and ".local" not in code.assembly
    first_pass, _, rest = code.source.partition("shuffle_down<float, ")
    assert "_row_[" in first_pass and "_row_[" in rest and not re.search(r"\b(data|dy|A)_[,\[]", rest)
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(p.shape).astype(p.dtype) for p in func.params[:-1]]
    expected = sketchtune.evaluate(func, *inputs)
    atol = 8 * np.finfo(expected.dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(run(sch, *inputs), expected, rtol=0, atol=atol)


def test_a_row_whose_length_has_a_range_is_kept_up_to_that_length():
    kernel = build(keeping(workloads.get("SFM", m=range(1, 9), n=range(1, 700))))
    x = np.random.default_rng(0).standard_normal((3, 333)).astype("float32")
    assert "_row_" in kernel.source
    np.testing.assert_allclose(kernel.emulate(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_a_row_too_long_for_the_registers_is_read_again():
    assert "_row_" not in build(keeping(workloads.get("SFM", m=4096, n=1 << 18))).source
