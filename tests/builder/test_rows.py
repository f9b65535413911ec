"""The passes that make rows quick change no value that is used, beyond what they state."""

import numpy as np
import pytest

import sketchtune
from sketchtune import Schedule, parse, te
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.passes import run_passes
from sketchtune.ir.annotations import PAIRWISE
from sketchtune.ir.stmt import If, Store, walk
from sketchtune.target import Target
from tests.builder.building import build, fenced
from tests.programs import row_sums

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def lower_half_doubled(also_whole):
    a = te.placeholder((40, 64))
    doubled = te.compute(a.shape, lambda i, j: a[i, j] * 2, "doubled")
    outputs = [te.compute(a.shape, lambda i, j: te.if_then_else(j <= i, doubled[i, j], 0.0), "half")]
    if also_whole:
        outputs.append(te.compute(a.shape, lambda i, j: doubled[i, j] + 1, "whole"))
    sch = Schedule(te.create_prim_func([a, *outputs]))
    sch.vectorize(sch.split(sch.get_loops("doubled")[1], [None, 16])[1])
    return sch.func


@pytest.mark.parametrize("also_whole", [False, True])
def test_tiles_are_skipped_only_if_no_reader_needs_them(also_whole):
    func, a = lower_half_doubled(also_whole), np.arange(40 * 64, dtype="float32").reshape(40, 64)
    branches = [stmt for stmt in walk(run_passes(func, Target(), PASSES).root.body) if isinstance(stmt, If)]
    guarded = {store.buffer.name for stmt in branches for store in walk(stmt.body) if isinstance(store, Store)}
    assert ("doubled" in guarded) != also_whole
    np.testing.assert_array_equal(build(func)(a), (np.tril(a * 2), a * 2 + 1) if also_whole else np.tril(a * 2))


def test_a_pairwise_loop_adds_as_a_tree():
    sch, a = Schedule(row_sums(1, 8)), np.array([[2**24, 1, 1, 1, -(2**24), 1, 1, 1]], "float32")
    k = sch.get_loops("S")[1]
    sch.decompose_reduction("S", k)
    assert build(sch.func)(a) == 3  # in order, the first three ones are rounded away
    sch.annotate(k, PAIRWISE, 1)
    assert build(sch.func)(a) == 6


def test_dividing_a_row_by_a_sum_is_a_true_division_at_any_size():
    sizes = np.array([0, 1e-45, 1e-39, 1e-31, 0.3, 1, 3, 7e20, 3e38, np.inf, np.nan], "float32")
    values = np.concatenate([sizes, -sizes])
    x, y, k = te.placeholder((22, 22), name="x"), te.placeholder((22, 2), name="y"), te.reduce_axis((0, 2))
    total = te.compute((22,), lambda i: te.sum(y[i, k], k), "total")
    kernel = build(te.create_prim_func([x, y, te.compute(x.shape, lambda i, j: x[i, j] / total[i], "z")]))
    terms = np.stack([values, np.zeros_like(values)], 1)
    expected = values / terms.sum(1, keepdims=True)
    np.testing.assert_array_equal(kernel(np.tile(values, (22, 1)), terms), expected)


def test_dividing_a_row_by_an_input_is_exact():
    x, y = te.placeholder((50, 64), name="x"), te.placeholder((50,), name="y")
    kernel = build(te.create_prim_func([x, y, te.compute(x.shape, lambda i, j: x[i, j] / y[i], "z")]))
    divisors, quotients = np.arange(1, 51, dtype="float32"), np.tile(np.arange(64, dtype="float32"), (50, 1))
    np.testing.assert_array_equal(kernel(quotients * divisors[:, None], divisors), quotients)


def test_a_pairwise_loop_inside_a_vector_loop_keeps_the_lanes_apart():
    func = parse(f"""
@T.prim_func
def chosen_sums(A: T.Buffer((8, 8), "float32"), S: T.Buffer((8,), "float32")):
    for i in T.vectorized(8):
        if A[i, 0] > T.float32(10):
            for k in T.serial(8, annotations={{"{PAIRWISE}": 1}}):
                S[i] = S[i] + A[i, k]
""")
    a, sums = np.arange(64, dtype="float32").reshape(8, 8), np.zeros(8, "float32")
    build(func)(a, sums)
    np.testing.assert_array_equal(sums, a.sum(1) * (a[:, 0] > 10))


@pytest.mark.parametrize("rows", [10, range(1, 13)], ids=["a split's tail", "a range"])
def test_the_lanes_of_a_serial_sum_are_added_to_no_row_past_the_end(rows):
    x, k = te.placeholder((te.var("n"), 64)), te.reduce_axis((0, 64))
    sums = te.compute(x.shape[:1], lambda i: te.sum(x[i, k], k), "sums")
    sch = Schedule(te.create_prim_func([x, sums]).specialize(n=rows))
    sch.decompose_reduction("sums", sch.split(sch.get_loops("sums")[0], [None, 4])[0])
    data, result = np.arange(640, dtype="float32").reshape(10, 64), fenced(np.zeros(10, "float32"))
    sketchtune.build(sch)(data, result)
    np.testing.assert_array_equal(result, data.sum(axis=1))
