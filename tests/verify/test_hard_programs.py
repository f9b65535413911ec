"""The check raises no false alarm on an ordinary program, and sees the faults that only harsh inputs show."""

from random import Random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sketchtune
from sketchtune import Target, parse, te, workloads
from sketchtune.builder import block_sums, compile_func
from sketchtune.ir.evaluator import machine
from sketchtune.ir.evaluator.magnitudes import Magnitudes, magnitude_of
from sketchtune.runner.quick import QuickCheck
from sketchtune.verify.evaluate import evaluate_elements
from sketchtune.verify.native_reference import run_natively
from tests.fuzz.loops import LoopProgram
from tests.fuzz.programs import Program, arguments

pytestmark = pytest.mark.filterwarnings("ignore:.*no working record")
CPU = Target("cpu")


def layers(count, n=64, last=te.tanh):
    params = [x := te.placeholder((n, n))]
    for layer in range(count):
        params.append(w := te.placeholder((n, n)))
        k, function = te.reduce_axis((0, n)), last if layer == count - 1 else te.tanh
        y = te.compute((n, n), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k))  # noqa: B023
        x = te.compute((n, n), lambda i, j: function(y[i, j]))  # noqa: B023
    return te.create_prim_func([*params, x])


@pytest.mark.parametrize("count", [10, 16])
def test_a_deep_program_passes_and_a_fault_in_it_does_not(count):
    check = QuickCheck(func := layers(count), CPU)
    assert check.mistake(compile_func(func)) is None
    assert check.mistake(compile_func(sketchtune.design_space(func)[0].sample(0).func)) is None
    assert check.mistake(compile_func(layers(count, last=lambda y: te.tanh(y) * 1.02))).startswith("mismatch")


@pytest.mark.parametrize(
    ("formula", "inside"),
    [
        (lambda x, xp: xp.log(x - 273.15), 300),
        (lambda x, xp: xp.log(x - 273.15) + xp.sqrt(373.15 - x), 300),
        (lambda x, xp: xp.sqrt(-x - 40.0), -50),
        (lambda x, xp: xp.log(x * 1.8 - 459.67), 300),
    ],
)
def test_inputs_are_found_within_a_domain_that_the_programs_constants_bound(formula, inside):
    x, given = te.placeholder((64,)), np.full(64, inside, "float32")
    kernel = sketchtune.compile(te.create_prim_func([x, te.compute((64,), lambda i: formula(x[i], te))]), database=None)
    assert_allclose(kernel(given), formula(given, np), 1e-5)


def test_a_long_serial_sum_fails_on_the_harsh_inputs(monkeypatch):
    check = QuickCheck(func := workloads.einsum("kj->j", (1 << 18, 8)), CPU)
    assert check.mistake(compile_func(func)) is None
    monkeypatch.setattr(block_sums, "LONGEST_CHAIN", {"cpu": 1 << 30})
    assert check.mistake(compile_func(func)).startswith("mismatch")


def variance(formula):
    x, k = te.placeholder((64, 256)), te.reduce_axis((0, 256))
    total = te.compute((64,), lambda i: te.sum(x[i, k], k))
    return te.create_prim_func([x, te.compute((64,), lambda i: te.sum(formula(x[i, k], total[i] / 256), k))])


def test_a_variance_that_cancels_fails_on_the_harsh_inputs():
    check = QuickCheck(centred := variance(lambda x, mean: (x - mean) * (x - mean)), CPU)
    assert check.mistake(compile_func(centred)) is None
    assert check.mistake(compile_func(variance(lambda x, mean: x * x - mean * mean))).startswith("mismatch")


@pytest.mark.parametrize("weights", ["(48, 64)", "(64, 48)"])
def test_a_product_that_adds_into_its_output_gets_a_kernel(weights):
    func = parse(f"""
def main(X: T.Buffer((32, 48)), W: T.Buffer({weights}), Y: T.Buffer((32, 64))):
    for a, b, c in T.grid(32, 64, 48):
        with T.block("Y"):
            i, j, k = T.axis.remap("SSR", [a, b, c])
            Y[i, j] += X[i, k] * W[{"k, j" if weights == "(48, 64)" else "j, k"}]
""")
    sketchtune.compile(func, database=None)(*(arrays := [np.ones(param.shape, "float32") for param in func.params]))
    assert (arrays[2] == 49).all()


RECURRENCE = """
def f(X: T.Buffer((3, 40)), Y: T.Buffer((3, 40), "float16")):
    for i in range(3):
        with T.block("row"):
            h = T.alloc_buffer(())
            h[()] = 1
            for t in range(40):
                gate = T.sigmoid(X[i, t] - h[()])
                h[()] = T.max(gate * h[()] + T.if_then_else(t > 0, X[i, t - 1], 0.5) / T.sqrt(gate + 2), -1)
                Y[i, t] = h[()] * h[()]
"""


@pytest.mark.parametrize("wary", [False, True])
@pytest.mark.parametrize("seed", [None, *range(20)])
def test_the_native_reference_gives_the_evaluators_values_and_magnitudes(seed, wary, monkeypatch):
    func = parse(RECURRENCE if seed is None else (LoopProgram if seed % 2 else Program)(Random(seed)).script())
    arrays, options = arguments(func, seed or 0), {"wide": True, "magnitudes": Magnitudes(1e-6, wary)}
    expected = evaluate_elements(func, arrays, **options)
    monkeypatch.setattr(machine, "STEPS_PER_BUILD", -1000)
    for name, found in evaluate_elements(func, arrays, native=run_natively, **options).items():
        assert_allclose(found.value, expected[name].value, 1e-12)
        assert_allclose(magnitude_of(found), magnitude_of(expected[name]), 1e-9)


@pytest.mark.parametrize("summed", [False, True])
def test_a_mask_that_is_scaled_to_the_least_float_can_be_checked(summed):
    mask, k = te.placeholder((64, 1), "int64"), te.reduce_axis((0, 1))
    low = te.compute((64, 1), lambda i, j: (1 - mask[i, j].astype("float32")) * te.min_value("float32"))
    func = te.create_prim_func([mask, te.compute((64,), lambda i: te.sum(low[i, k], k)) if summed else low])
    assert QuickCheck(func, CPU).mistake(compile_func(func)) is None
