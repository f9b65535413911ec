from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sketchtune
from sketchtune import Schedule, Target, te, workloads
from sketchtune.builder import compile_func
from sketchtune.runner.quick import QuickCheck
from sketchtune.schedule.primitives.formulas import formulas, size
from sketchtune.space import patterns
from sketchtune.space.algorithms.contraction_order import MOST_EXHAUSTIVE, order_contractions
from sketchtune.space.algorithms.long_rows import run_softmax_online, split_long_sums

CPU = Target("cpu", cores=4, l2_bytes=1 << 20)
einsum = workloads.einsum


def matrices(*extents, dtype="float32"):
    labels = "abcdefghijklmnop"[: len(extents)]
    subscripts = ",".join(map("".join, pairwise(labels))) + f"->a{labels[-1]}"
    return einsum(subscripts, *pairwise(extents), dtype=dtype)


def linear_attention(length, dim):
    q, k, v = (te.placeholder((length, dim), name=name) for name in "QKV")
    c, t = te.reduce_axis((0, dim), "c"), te.reduce_axis((0, length), "t")
    scores = te.compute((length, length), lambda i, j: te.sum(q[i, c] * k[j, c], c), "scores")
    return te.create_prim_func([q, k, v, te.compute(q.shape, lambda i, d: te.sum(scores[i, t] * v[t, d], t), "out")])


def multiplications(func):
    """For each program on offer, the points of its reductions."""
    programs = order_contractions(Schedule(func), CPU)
    return [sum(size(f.spatial + f.reduced) for f in formulas(p.func.root).values() if f.reduced) for p in programs]


def is_untouched(rewrite, func):
    return [sch.trace.instructions for sch in rewrite(Schedule(func), CPU)] == [()]


def test_a_chain_of_matrices_gets_the_textbook_order():
    assert multiplications(matrices(300, 350, 150, 50, 100, 200, 250))[0] == 15_125_000


def test_a_chain_of_stages_is_reordered_too():
    assert multiplications(linear_attention(1024, 16)) == [2 * 1024 * 16 * 16]


def test_the_fallback_does_not_hold_the_large_intermediate_that_the_new_order_avoids():
    (sch,) = order_contractions(Schedule(linear_attention(4096, 4)), CPU)
    assert compile_func(sch.func, CPU).workspace_bytes < 4096 * 4096 // 10


def test_an_axis_of_one_operand_is_summed_first():
    assert multiplications(einsum("ij,jk->i", (500, 400), (400, 300))) == [400 * 300 + 500 * 400]


def test_ties_are_offered_and_so_is_a_nest_that_is_about_as_cheap():
    assert multiplications(matrices(64, 64, 64, 64)) == [2 * 64**3] * 2
    bilinear = einsum("bi,oij,bj->bo", (256, 64), (64, 64, 64), (256, 64))
    assert multiplications(bilinear) == pytest.approx([256 * 64**3] * 3, rel=0.02)
    assert not order_contractions(Schedule(bilinear), CPU)[-1].trace.instructions


def test_many_operands_are_joined_greedily():
    func = matrices(*[12] * (MOST_EXHAUSTIVE + 3), 1, dtype="int64")
    (sch,) = order_contractions(Schedule(func), CPU)
    assert multiplications(func)[0] <= (MOST_EXHAUSTIVE + 2) * 12**3
    arrays = [np.random.default_rng(n).integers(-3, 4, p.shape) for n, p in enumerate(func.params[:-1])]
    assert_array_equal(sketchtune.evaluate(sch.func, *arrays), np.linalg.multi_dot(arrays))


@pytest.mark.parametrize("name", ["GMM", "C2D", "NRM", "SFM", "ATT", "TBG"])
@pytest.mark.parametrize("rewrite", [order_contractions, run_softmax_online, split_long_sums])
def test_programs_with_nothing_to_gain_stay_as_written(rewrite, name):
    assert is_untouched(rewrite, workloads.get(name))


@pytest.mark.parametrize("func", [linear_attention(32, 512), matrices(2, 3, 4, 2)], ids=["best already", "tiny"])
def test_contractions_with_nothing_to_gain_stay_as_written(func):
    assert is_untouched(order_contractions, func)


@pytest.mark.parametrize(("rows", "length", "offers"), [(64, 1 << 19, [1, 0]), (1, 50257, [0, 1]), (64, 50257, [0])])
def test_a_running_softmax_is_offered_for_rows_that_are_very_long_or_few(rows, length, offers):
    programs = run_softmax_online(Schedule(workloads.get("SFM", m=rows, n=length)), CPU)
    assert [str(sch.trace).count("online_reduce") for sch in programs] == offers


def test_a_sum_with_few_outputs_is_split_into_plain_stages():
    split, written = split_long_sums(Schedule(einsum("ki,kj->ij", (9000, 4), (9000, 16))), CPU)
    assert not written.trace.instructions
    assert [split.get(loop).extent for loop in split.get_loops("out_rf")] == [4, 4, 16, 2250]
    assert all(patterns.is_untouched(split.cursor(name)) for name in ("out_rf", "out"))
    assert is_untouched(split_long_sums, einsum("ki,kj->ij", (9000, 64), (9000, 64)))


@pytest.mark.parametrize(
    ("func", "rewrite"),
    [
        (matrices(37, 41, 43, 5), "order_contractions"),
        (linear_attention(301, 7), "order_contractions"),
        (workloads.get("SFM", m=1, n=20011), "run_softmax_online"),
        (einsum("kj->j", (20011, 17)), "split_long_sums"),
    ],
)
def test_a_scheduled_algorithm_passes_the_check_of_tuning(func, rewrite):
    sketch = next(sketch for sketch in sketchtune.design_space(func, CPU) if rewrite in sketch.rules)
    sch = sketch.sample(0)
    assert QuickCheck(func, CPU).mistake(compile_func(sch.func, CPU), sch.trace) is None


def test_tuning_delivers_a_reordered_kernel():
    result = sketchtune.tune(matrices(96, 96, 96, 96), trials=2, database=None, progress=False, seed=0)
    assert "reassociate" in str(result.record.trace)
    a, b, c = np.random.default_rng(0).standard_normal((3, 96, 96), "float32")
    assert_allclose(result.kernel(a, b, c), a @ b @ c, atol=1e-3)
