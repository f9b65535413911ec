import math
import random
import tracemalloc

import numpy as np
import pytest

from harness.formulas import CASES, example
from sketchtune import workloads
from sketchtune.errors import Error
from sketchtune.ir.evaluator import machine
from sketchtune.ir.evaluator.magnitudes import Magnitudes, magnitude_of
from sketchtune.language import te
from sketchtune.language.func import parse
from sketchtune.verify import demand
from sketchtune.verify.evaluate import evaluate, evaluate_elements

SIDE = 12


def evaluate_wide(func, arrays, magnitudes=False, samples=None):
    found = evaluate_elements(func, arrays, samples, wide=True, magnitudes=Magnitudes(0) if magnitudes else None)
    return {name: number._replace(magnitude=magnitude_of(number)) for name, number in found.items()}


def random_loops(rng):
    """Loops over arrays A, B and C, in the part of TVMScript that is also plain Python."""

    def index(names):
        a, b = rng.choice(names), rng.choice(names)
        forms = [a, a, a, a, "1", f"{a} + {b}", f"{a} * 2 + {b} % 2", f"{a} // 2", f"{a} % 3", f"7 - {a}", f"{a} + 1"]
        return rng.choice([*forms, f"A[{a}, {b}] % 5", f"({a} * 3 + {b}) // 4"])

    def element(names, arrays):
        return f"{rng.choice(arrays)}[{index(names)}, {index(names)}]"

    def condition(names):
        a, b = rng.choice(names), rng.choice(names)
        return rng.choice([f"{a} == 0", f"{a} + {b} < 4", f"{a} % 2 == 1 or {b} > 2", f"{element(names, 'AAB')} > 0"])

    def term(names):
        a, b, c = (element(names, "AAAAAABC") for _ in range(3))
        return rng.choice(
            [a, f"{a} * {b}", f"{a} * {b} * {c}", f"{a} - {names[-1]}", f"({a} if {condition(names)} else 2)"]
        )

    def suite(names, depth):
        lines = []
        for _ in range(rng.choice([1, 1, 1, 2])):
            kind, name = rng.random(), f"i{len(names)}"
            if not names or (kind < 0.65 and len(names) < 3):
                extent = rng.choice([1, 2, 3, 4, 6, 6, *names])
                lines += [f"for {name} in range({extent}):", *(f"  {x}" for x in suite([*names, name], depth))]
            elif kind > 0.85 and depth:
                lines += [f"if {condition(names)}:", *(f"  {x}" for x in suite(names, depth - 1))]
                lines += ["else:", *(f"  {x}" for x in suite(names, 0))] if rng.random() < 0.3 else []
            else:
                target, value = element(names, "BC"), term(names)
                lines += [f"if {names[-1]} == 0:", f"  {target} = 1"] if rng.random() < 0.2 else []
                updates = [f"= {value}", f"+= {value}", f"+= {value}", f"^= {value}", f"= max({target}, {value})"]
                if rng.random() < 0.15:
                    name = f"x{rng.getrandbits(30)}"
                    lines += [
                        f"{name} = {element(names, 'BC')}",
                        f"{target} = {value}",
                        f"{element(names, 'BC')} = {name}",
                    ]
                else:
                    lines.append(f"{target} {rng.choice(updates)}")
        return lines

    return suite([], 2)


@pytest.mark.parametrize("seed", range(8))
def test_random_loops_give_what_python_gives(seed, monkeypatch):
    rng = random.Random(seed)
    signature = ", ".join(f"{name}: T.Buffer(({SIDE}, {SIDE}), 'int64')" for name in "ABC")
    for _ in range(40):
        monkeypatch.setattr(machine, "TILE", rng.choice([1, 5, 16, 1 << 19]))
        lines = random_loops(rng)
        expected = dict(zip("ABC", np.random.default_rng(seed).integers(-3, 4, (3, SIDE, SIDE))))
        actual = {name: array.copy() for name, array in expected.items()}
        with np.errstate(over="ignore"):
            exec("\n".join(lines), {**expected, "max": lambda a, b: np.maximum(a, b)})
        func = parse("\n  ".join([f"def f({signature}):", *lines]))
        assert parse(func.script()) == func
        evaluate(func, **actual)
        np.testing.assert_equal(actual, expected, err_msg="\n".join(lines))


def test_a_scheduled_tree_with_guards_and_a_private_buffer():
    func = parse("""
def f(A: T.Buffer((7, 5)), C: T.Buffer(7)):
    for i0 in T.parallel(3):
        with T.block("tile"):
            L = T.alloc_buffer(3, scope="local")
            for k0, i1, k1 in T.grid(2, 3, 3):
                with T.block("sum"):
                    i = T.axis.spatial(3, i1)
                    k = T.axis.reduce(5, k0 * 3 + k1)
                    T.where(i0 * 3 + i1 < 7 and k0 * 3 + k1 < 5)
                    with T.init():
                        L[i] = -T.infinity("float32")
                    L[i] = T.max(L[i], A[i0 * 3 + i, k])
            for i1 in range(T.min(3, 7 - i0 * 3)):
                C[i0 * 3 + i1] = L[i1]
""")
    a = -np.random.default_rng(0).random((7, 5), "float32")
    a[2, 3] = np.nan
    np.testing.assert_array_equal(evaluate(func, a), a.max(1))


def test_an_init_runs_where_the_reduction_axis_is_zero_even_if_that_comes_last():
    func = parse("""
def f(A: T.Buffer(4), C: T.Buffer(())):
    for k in range(4):
        with T.block("C"):
            r = T.axis.reduce(4, 3 - k)
            with T.init():
                C[()] = 10.0
            C[()] += A[r]
""")
    evaluate(func, np.array([1, 2, 3, 4], "float32"), c := np.zeros((), "float32"))
    assert (c, func.params[1].role) == (11, "inplace")


GATHER = """
def f(A: T.Buffer(4), I: T.Buffer(3, "int32"), B: T.Buffer(3)):
    for i in range(3):
        if I[i] != 99:
            B[i] = A[I[i]]
"""


@pytest.mark.parametrize("bad", [4, -1])
def test_a_loaded_index_out_of_range_names_the_buffer_and_changes_nothing(bad):
    b = np.full(3, 7, "float32")
    with pytest.raises(Error, match=rf"A, of shape \(4,\), is accessed out of bounds at index {bad}"):
        evaluate(parse(GATHER), np.ones(4, "float32"), np.array([0, 99, bad], "int32"), b)
    assert b.tolist() == [7, 7, 7]


def test_elements_never_written_keep_the_callers_values_or_are_zero():
    inputs, b = (np.arange(8, dtype="float32")[::-2], np.array([3, 99, 0], "int32")), np.full(3, 9, "float32")
    assert evaluate(parse(GATHER), *inputs).tolist() == [1, 0, 7]
    assert evaluate(parse(GATHER), *inputs, B=b) is b
    assert b.tolist() == [1, 9, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"A": np.ones(5, "float32")}, r"argument A has shape \(5,\).*\(4,\)"),
        ({"A": np.ones(4)}, "argument A has dtype float64, not float32"),
        ({"A": [1.0] * 4}, "argument A must be a NumPy array"),
        ({"B": np.broadcast_to(np.float32(0), 3)}, "argument B is read-only"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(Error, match=message):
        evaluate(parse(GATHER), **{"A": np.ones(4, "float32"), "I": np.zeros(3, "int32"), **arguments})


def test_wide_evaluation_rounds_only_where_the_program_casts():
    a = te.placeholder(1)
    small = te.compute(1, lambda i: a[i] + 2.0**-40, "small")
    func = te.create_prim_func(
        [a, small, te.compute(1, lambda i: (small[i] / 3).astype("float16").astype("float32"), "half")]
    )
    wide = evaluate_wide(func, [np.ones(1, "float32")])
    assert (wide["small"].value, wide["half"].value) == (1 + 2.0**-40, float(np.float16(1 / 3)))


def test_the_magnitude_of_a_sum_is_the_sum_of_its_terms_sizes():
    (x, y), expected = example("GMM", m=5, n=7, k=11)
    values, magnitudes = evaluate_wide(workloads.get("GMM", m=5, n=7, k=11), [x, y], magnitudes=True)["Z"]
    np.testing.assert_allclose(values, expected, rtol=1e-12)
    np.testing.assert_allclose(magnitudes, abs(x).astype(float) @ abs(y), rtol=1e-12)


@pytest.mark.parametrize(("name", "sizes"), CASES)
def test_magnitudes_bound_the_rounding_and_samples_equal_the_whole(name, sizes, monkeypatch):
    func, (inputs, _) = workloads.get(name, **sizes), example(name, **sizes)
    ((output, whole),) = evaluate_wide(func, inputs, magnitudes=True).items()
    assert np.all(abs(evaluate(func, *inputs) - whole.value) <= 8 * np.finfo("float32").eps * whole.magnitude)
    positions = np.random.default_rng(0).integers(0, whole.value.size, 5)
    for largest_stored in (0, 1 << 20):
        monkeypatch.setattr(demand, "_WHOLE_ELEMENTS", largest_stored)
        sample = evaluate_wide(func, inputs, magnitudes=True, samples={output: positions})[output]
        np.testing.assert_allclose(sample, [part.ravel()[positions] for part in whole], rtol=1e-9, atol=1e-12)


def test_infinities_leave_the_magnitudes_of_a_softmax_small():
    row = np.array([[0, -np.inf, 1]], "float32")
    (wide,) = evaluate_wide(workloads.get("SFM", m=1, n=3), [row], magnitudes=True).values()
    assert np.all(wide.magnitude <= 10 * wide.value)


def peak_bytes(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_sample_never_stores_a_huge_intermediate():
    n = 1 << 17
    a, k = te.placeholder(n), te.reduce_axis((0, n))
    outer = te.compute((n, n), lambda i, j: a[i] * a[j])
    func = te.create_prim_func([a, te.compute(n, lambda i: te.sum(outer[i, k], k), "rows")])
    x, positions = (np.arange(n) % 7).astype("float32"), np.array([n - 1, 3, 3])
    result, peak = peak_bytes(lambda: evaluate_wide(func, [x], samples={"rows": positions}))
    np.testing.assert_array_equal(result["rows"].value, x[positions] * x.sum())
    assert peak < 64 << 20


def test_a_large_reduction_runs_in_bounded_memory():
    a, k = te.placeholder(6000), te.reduce_axis((0, 6000))
    func = te.create_prim_func([a, te.compute(6000, lambda i: te.max(a[i] - a[k], k))])
    x = np.arange(6000, dtype="float32")
    result, peak = peak_bytes(lambda: evaluate(func, x))
    np.testing.assert_array_equal(result, x)
    assert peak < 16 << 20


def test_erf_is_that_of_the_c_library_to_the_last_places():
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, 1e-300, 5e-324, 6, -6.5, 1e300, np.inf, -np.inf, np.nan]
    x = np.concatenate([special, rng.uniform(-7, 7, 20_000), np.exp(rng.uniform(-20, 0, 20_000))])
    X = te.placeholder(x.shape, "float64", name="X")
    found = evaluate(te.create_prim_func([X, te.compute(x.shape, lambda i: te.erf(X[i]))]), x)
    np.testing.assert_allclose(found, list(map(math.erf, x)), rtol=1e-15, atol=0)
    assert np.signbit(found[:2]).tolist() == [False, True]
