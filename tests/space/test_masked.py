"""A length, a window or a triangle saves its work. What must not be read lies in pages that cannot be."""

import ctypes
import mmap
from collections import Counter

import numpy as np
import pytest

import sketchtune
from sketchtune import Schedule, Target, design_space, te
from sketchtune.analysis.launch import bound_loops
from tests.builder.building import fenced
from tests.fuzz import masked

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TARGET = "cpu:cores=2"
CAPACITY = 2048
SLACK = 256  # places; no tile is longer


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def readable(array, start, stop):
    """A copy of `array` of which only the pages with the rows from `start` to `stop` can be read."""
    memory = np.frombuffer(mmap.mmap(-1, array.nbytes), array.dtype).reshape(array.shape)
    memory[...] = array
    first, end = max(start, 0) * array.strides[0] // mmap.PAGESIZE, -(-stop * array.strides[0] // mmap.PAGESIZE)
    for offset, size in ((0, first * mmap.PAGESIZE), (end * mmap.PAGESIZE, array.nbytes - end * mmap.PAGESIZE)):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), max(size, 0), 0) == 0
    return memory


def attention(sees, length, capacity=CAPACITY, rows=8, dim=32):
    q, k, v = te.placeholder((rows, dim)), te.placeholder((capacity, dim)), te.placeholder((capacity, dim))
    c, r = te.reduce_axis((0, dim)), te.reduce_axis((0, capacity))
    scores = te.compute((rows, capacity), lambda i, t: te.sum(q[i, c] * k[t, c], c), "scores")
    z = te.compute(scores.shape, lambda i, t: te.if_then_else(sees(i, t, length), scores[i, t], masked.MINUS_INF), "z")
    top = te.compute((rows,), lambda i: te.max(z[i, r], r), "top")
    powers = te.compute(z.shape, lambda i, t: te.exp(z[i, t] - top[i]), "powers")
    total = te.compute((rows,), lambda i: te.sum(powers[i, r], r), "total")
    mixed = te.compute(q.shape, lambda i, j: te.sum(powers[i, r] / total[i] * v[r, j], r), "mixed")
    return te.create_prim_func([q, k, v, length, mixed])


def kernels(func, count=3):
    sketch = design_space(func, TARGET)[0]
    return [sketchtune.build(sketch.sample(seed), TARGET) for seed in range(count)]


@pytest.mark.parametrize(
    ("sees", "length", "start"),
    [
        (lambda i, t, n: t < n, 901, 0),
        (lambda i, t, n: t <= i + n, 901, 0),
        (lambda i, t, n: (n - 100 <= t) & (t < n), 901, 801),
        (lambda i, t, n: t < n[i], np.arange(894, 902, dtype="int32"), 0),
        (lambda i, t, n: t < n[i // 4], np.array([5, 901], "int64"), 0),
    ],
    ids=["length", "causal", "window", "rows", "groups"],
)
def test_attention_reads_only_the_live_part_of_its_cache(sees, length, start):
    n = te.var("n", "int32") if isinstance(length, int) else te.placeholder(length.shape, length.dtype.name)
    func, (q, k, v) = attention(sees, n), (normal(8, 32), normal(CAPACITY, 32), -normal(CAPACITY, 32))
    expected = sketchtune.evaluate(func, q, k, v, length)
    k, v = (readable(array, start - SLACK, 901 + SLACK) for array in (k, v))
    for kernel in kernels(func):
        np.testing.assert_allclose(kernel(q, k, v, length), expected, rtol=1e-4, atol=1e-4)


def test_a_row_without_terms_is_nan_and_a_length_past_the_capacity_takes_all():
    func = attention(lambda i, t, n: t < n, te.var("n", "int32"), capacity=70)
    (kernel,), (q, k) = kernels(func, 1), (normal(8, 32), fenced(normal(70, 32)))
    for n in (-(2**31), -1, 0):
        assert np.isnan(kernel(q, k, k, n)).all()
    for n in (1, 70, 71, 2**31 - 1):
        np.testing.assert_allclose(kernel(q, k, k, n), sketchtune.evaluate(func, q, k, k, n), rtol=1e-4, atol=1e-4)


def test_nan_past_the_length_is_not_passed_on():
    (kernel,) = kernels(attention(lambda i, t, n: t < n, te.var("n", "int32")), 1)
    q, k = normal(8, 32), normal(CAPACITY, 32)
    spoilt = np.where(np.arange(CAPACITY)[:, None] < 37, k, np.float32("nan"))
    np.testing.assert_array_equal(kernel(q, spoilt, spoilt, 37), kernel(q, k, k, 37))


@pytest.mark.parametrize("factor", [lambda c: c.astype("float32"), lambda c: te.if_then_else(c, 1.0, 0.0)])
def test_multiplying_by_a_mask_passes_nan_on(factor):
    x, n, r = te.placeholder((4, 100)), te.var("n", "int32"), te.reduce_axis((0, 100))
    func = te.create_prim_func([x, n, te.compute((4,), lambda i: te.sum(x[i, r] * factor(r < n), r))])
    values = np.ones((4, 100), "float32")
    values[1, 99] = np.nan
    for kernel in kernels(func):
        np.testing.assert_array_equal(kernel(values, 3), [3, np.nan, 3, 3])


def test_a_running_softmax_skips_the_chunks_past_the_length():
    func = attention(lambda i, t, n: t < n, te.var("n", "int32"), capacity=1 << 14, rows=1, dim=16)
    sketch = next(each for each in design_space(func, TARGET) if "run_softmax_online" in each.rules)
    kernel, q, k = sketchtune.build(sketch.sample(0), TARGET), normal(1, 16), normal(1 << 14, 16)
    for n in (0, 1500):
        expected, live = sketchtune.evaluate(func, q, k, k, n), readable(k, 0, n + SLACK)
        np.testing.assert_allclose(kernel(q, live, live, n), expected, rtol=1e-4, atol=1e-4)


def test_threads_take_turns_at_the_terms_of_a_long_masked_sum():
    x, n, r = te.placeholder((1 << 20,)), te.var("n", "int32"), te.reduce_axis((0, 1 << 20))
    func = te.create_prim_func([x, n, te.compute((1,), lambda _: te.sum(x[r], r, where=r < n), "total")])
    sch = design_space(func, TARGET)[0].sample(0)
    assert sketchtune.build(sch, TARGET)(readable(np.ones(1 << 20, "float32"), 0, 1 << 18), 200_001) == 200_001
    split = next(step for step in sch.trace.instructions if step.name == "split")
    turns, parts, turn = split.args["factors"]
    assert turns is None and parts == 2 and turn <= 1 << 16


@pytest.mark.parametrize("is_inside", [False, True], ids=["after", "where"])
def test_only_the_first_rows_of_a_product_are_computed(is_inside):
    a, b, n, r = te.placeholder((CAPACITY, 64)), te.placeholder((64, 48)), te.var("n", "int32"), te.reduce_axis((0, 64))
    c = te.compute((CAPACITY, 48), lambda i, j: te.sum(a[i, r] * b[r, j], r, where=i < n if is_inside else None), "c")
    out = c if is_inside else te.compute(c.shape, lambda i, j: te.if_then_else(i < n, c[i, j], 0.0), "out")
    x, y = normal(CAPACITY, 64), normal(64, 48)
    for kernel in kernels(te.create_prim_func([a, b, n, out])):
        expected = np.where(np.arange(CAPACITY)[:, None] < 101, x @ y, 0)
        np.testing.assert_allclose(kernel(readable(x, 0, 101 + SLACK), y, 101), expected, rtol=1e-4, atol=1e-4)


def test_a_triangle_is_skipped_but_padding_is_left_to_the_planner():
    def rules(sees):
        a, b, r = te.placeholder((64, 64)), te.placeholder((64, 64)), te.reduce_axis((0, 64))
        c = te.compute(a.shape, lambda i, j: te.sum(a[i, r] * b[r, j], r, where=sees(i, j, r)))
        return design_space(te.create_prim_func([a, b, c]), TARGET)[0].rules

    assert "skip_masked_terms" in rules(lambda i, j, r: r <= j)
    assert "skip_masked_terms" in rules(lambda i, j, r: j <= i)
    assert "skip_masked_terms" not in rules(lambda i, j, r: i + r >= 2)


def test_a_length_that_the_program_writes_is_no_mask():
    x, r = te.placeholder((8, 64)), te.reduce_axis((0, 64))
    count = te.compute((8,), lambda i: te.sum((x[i, r] > 0).astype("int32"), r), "count")
    func = te.create_prim_func([x, te.compute((8,), lambda i: te.max(x[i, r], r, where=r < count[i]), "top")])
    with pytest.raises(sketchtune.ScheduleError, match="mask"):
        Schedule(func).skip_zero_terms("top")


def test_random_masked_programs_keep_their_result_at_any_length():
    tally = Counter()
    for seed in range(30):
        masked.check_case(seed, tally)
    assert tally[True] > tally[False]


def test_on_cuda_masked_attention_binds_its_rows_and_is_right():
    func = attention(lambda i, t, n: t < n[i], te.placeholder((8,), "int32"), capacity=70)
    target, lengths = Target("cuda", arch="sm_80"), np.array([-1, 0, 1, 31, 33, 69, 70, 99], "int32")
    sch, inputs = design_space(func, target)[0].sample(0), (normal(8, 32), normal(70, 32), -normal(70, 32), lengths)
    assert all(bound_loops((nest,), "blockIdx") and bound_loops((nest,), "threadIdx") for nest in sch.func.root.body)
    result = sketchtune.build(sch, target).emulate(*inputs)
    np.testing.assert_allclose(result, sketchtune.evaluate(func, *inputs), rtol=1e-4, atol=1e-4)
