"""Attention from its plain formula, as one kernel on tensor cores."""

import re
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import sketchtune
from harness import attention
from harness.formulas import FORMULAS
from sketchtune import Error, Schedule, ScheduleError, Target, te, workloads
from sketchtune.builder import compile_func
from sketchtune.runtime.kernel import Kernel
from sketchtune.space.cuda.attention import fuse_attention
from tests.builder.cuda import attention_sweep
from tests.builder.cuda.attention_sweep import assert_close, inputs_for
from tests.builder.cuda.schedules import SM_90, build, on_device

M, N, D = 37, 150, 16


def fused(func, method="mma", **tiling):
    sch = Schedule(func)
    sch.fuse_attention("top", method, **tiling)
    return sch


def one_head(
    change, *extra, weight=lambda w, i, j: w, term=lambda w, v, i, j: w * v, dtype="float32", also=False, floors=None
):
    """Attention whose softmax is in `dtype`, with keys stored by columns."""

    def at_least(value, which):
        return te.max(value, floors[which]) if floors else value

    q, k, v = (te.placeholder(shape, "float16", name) for name, shape in zip("QKV", [(M, D), (D, N), (N, D)]))
    c, t = te.reduce_axis((0, D), "c"), te.reduce_axis((0, N), "t")
    scores = te.compute((M, N), lambda i, j: te.sum(q[i, c].astype(dtype) * k[c, j].astype(dtype), c), "S")
    x = te.compute((M, N), lambda i, j: change(scores[i, j], i, j), "X")
    top = te.compute((M,), lambda i: te.max(x[i, t], t), "top")
    w = te.compute((M, N), lambda i, j: weight(te.exp(x[i, j] - at_least(top[i], 0)), i, j), "W")
    total = te.compute((M,), lambda i: te.sum(w[i, t], t), "total")
    mixed = te.compute((M, D), lambda i, d: te.sum(term(w[i, t], v[t, d].astype(dtype), i, t), t), "mixed")
    out = te.compute((D, M), lambda d, i: (mixed[i, d] / at_least(total[i], 1)).astype("float16"), "O")
    return te.create_prim_func([q, k, v, *extra, out, *[total] * also])


def agrees_with_evaluator(func, *extra, edit=lambda q, k, v: None):
    edit(*(inputs := inputs_for(func, Random(0))))
    expected = sketchtune.evaluate(func, *inputs, *extra).astype("float64")
    actual = build(fused(func, keys=32)).emulate(*inputs, *extra)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01)
    return actual


@pytest.mark.parametrize("number", [0, 2, 3, 4, 14])
def test_a_sampled_candidate_holds_its_instruction_and_matches_numpy(number):
    attention_sweep.check(number)


@pytest.mark.parametrize(("arch", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma.mma_async")])
def test_the_guess_is_one_kernel_without_spills_or_workspace(arch, instruction):
    func = attention.program(attention.VARIANTS["soft_cap"], 4099, heads=16, group=4)
    with pytest.warns(UserWarning, match="no working record"):
        code = sketchtune.compile(func, target=Target("cuda", arch=arch), database=None)._compiled
    assert (len(code.launches), code.workspace_bytes, code.cubin.spilled_bytes) == (1, 0, 0)
    assert instruction in code.assembly and ("cp.async.bulk.tensor" in code.assembly) == (arch == "sm_90")


def test_tiles_behind_the_mask_are_not_read():
    variant, seen = attention.window(40), slice(120, 201)  # by the rows from 192 on, in chunks of 32
    func = attention.program(variant, 201, heads=1, dim=16)
    expected = attention.expected(variant, *(inputs := inputs_for(func, Random(0))))
    inputs[2][:, :, : seen.start] = np.nan
    assert_close(build(fused(func, keys=32)).emulate(*inputs)[:, :, 192:], expected[:, :, 192:])


def test_one_query_splits_a_long_cache_between_blocks_and_heads_share_their_keys():
    func = attention.program(attention.VARIANTS["full"], 1, 8191, heads=32, group=4)
    (sketch,) = sketchtune.design_space(func, SM_90, [fuse_attention])
    first, merge = compile_func(sketch.candidate(Random(0), {}).func, SM_90).launches
    assert first.blocks == 8 * 16 and merge.blocks * merge.threads == 32 * 64


def test_the_built_in_workload_is_fused_and_keeps_float32s_precision():
    sizes = {"heads": 1, "seq": 70, "dim": 16}
    func = workloads.get("ATT", dtype="float16", **sizes)
    inputs = inputs_for(func, Random(0))
    expected = FORMULAS["ATT"](*(array.astype("float64") for array in inputs), **sizes)
    assert_close(build(fused(func, "wgmma_tma")).emulate(*inputs), expected)


def test_a_batch_and_a_length_with_ranges_launch_only_their_own_tiles():
    func = workloads.get("ATT", dtype="float16", batch=range(1, 5), heads=2, seq=range(1, 513), dim=16)
    kernel, sizes = build(fused(func, "wgmma_tma")), {"batch": 3, "seq": 70}
    inputs = inputs_for(func.specialize(sizes), Random(0))
    assert_close(kernel.emulate(*inputs), FORMULAS["ATT"](*(a.astype("float64") for a in inputs), seq=70, dim=16))
    assert [launch.blocks for launch in kernel._compiled.launches_at((3, 70))] == [3 * 2 * 2]


def test_a_single_chunk_is_fetched_by_all_threads():
    source = build(fused(attention.program(attention.CAUSAL, 64), "wgmma_tma")).source
    assert "tma_load" not in source and "load_vector<8>" in source


def test_the_emulator_finds_weights_that_wgmma_takes_without_a_fence():
    kernel = build(fused(func := attention.program(attention.CAUSAL, 64, heads=1, dim=32), "wgmma"))
    code = replace(kernel._compiled, source=kernel.source.replace("wgmma_operand(weights_, 0);", ""))
    with pytest.raises(Error, match="multiplies registers that it has used since its last wgmma"):
        Kernel(func, code).emulate(*inputs_for(func, Random(0)))


def test_a_softmax_in_half_floats_and_a_bias_from_data():
    bias = te.placeholder((M, N), "float16", "bias")
    func = one_head(lambda s, i, j: s * 0.25 + bias[i, j], bias, dtype="float16")
    agrees_with_evaluator(func, np.random.default_rng(0).standard_normal((M, N)).astype("float16"))


def test_a_mask_that_is_added_and_one_on_the_weights_alone():
    def change(score, i, j):
        return score + te.if_then_else(j > i + 20, -te.infinity("float32"), 0.0)

    agrees_with_evaluator(one_head(change, weight=lambda w, i, j: te.if_then_else(j % 5 == 1, 0.0, w)))


@pytest.mark.parametrize("length", [0, 45])
def test_a_length_from_data_ends_the_loop_and_hides_what_lies_beyond(length):
    n = te.placeholder((1,), "int32", "n")
    func = one_head(
        lambda s, i, j: te.if_then_else(j < n[0], s, -te.infinity("float32")),
        n,
        term=lambda w, v, i, j: te.if_then_else(j < n[0], w * v, 0.0),
    )
    assert re.search(r"chunk_end_ = .*n_\[0\]", build(fused(func)).source)
    actual = agrees_with_evaluator(func, np.array([length], "int32"), edit=lambda q, k, v: v[length:].fill(np.nan))
    assert np.isnan(actual).all() == (length == 0)


def test_a_softmax_that_gives_zeros_for_a_row_that_is_all_masked():
    def change(score, i, j):
        return te.if_then_else(j < i, score, -te.infinity("float32"))

    actual = agrees_with_evaluator(one_head(change, floors=(-3e38, 1.0)))
    assert not actual[:, 0].any() and actual[:, 1:].all()


def test_huge_scores_do_not_overflow_and_a_nan_stays_in_its_row():
    def edit(q, k, v):
        q[:5] *= 2000
        q[7, 3] = np.nan

    actual = agrees_with_evaluator(one_head(lambda s, i, j: s), edit=edit)
    assert np.isnan(actual).any(0).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize(
    ("func", "reason"),
    [
        (lambda: workloads.get("ATT"), "must all be float16"),
        (lambda: one_head(lambda s, i, j: s, also=True), "total is needed elsewhere"),
        (lambda: one_head(lambda s, i, j: s, weight=lambda w, i, j: w * w), "the one weight"),
        (
            lambda: one_head(lambda s, i, j: s, term=lambda w, v, i, j: te.if_then_else(j <= i, w * v, 0.0)),
            "depends on the row",
        ),
    ],
)
def test_what_is_not_such_an_attention_is_refused_with_the_reason(func, reason):
    with pytest.raises(ScheduleError, match=reason):
        fused(func())


def test_the_schedule_prints_and_parses():
    func = fused(attention.program(attention.CAUSAL, 1, 600), parts=2).func
    assert compile_func(sketchtune.parse(func.script()), SM_90).launches == compile_func(func, SM_90).launches


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(63))
def test_a_sampled_candidate_matches_numpy_on_the_device(number):
    sch, target, _, inputs, expected = attention_sweep.candidate(number, [Target("cuda")])
    assert_close(on_device(sketchtune.build(sch, target), *inputs), expected)
