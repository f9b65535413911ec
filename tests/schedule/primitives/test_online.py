import numpy as np
import pytest
from numpy.testing import assert_allclose

import sketchtune
from sketchtune import Schedule, ScheduleError, te, workloads
from sketchtune.schedule.trace import Trace

ROWS, LENGTH, COLUMNS, CHUNK = 9, 50, 3, 16


def attention(weight=lambda x, top, keep: te.exp(x - top), normalise_first=False, reducer=te.max):
    """`V` is made by a stage that comes after the maximum."""
    x, raw = te.placeholder((ROWS, LENGTH), name="X"), te.placeholder((LENGTH, COLUMNS), name="raw")
    keep, k = te.placeholder(x.shape, "bool", "keep"), te.reduce_axis((0, LENGTH), "k")
    top = te.compute((ROWS, 1), lambda i, _: reducer(x[i, k], k), "top")
    weights = te.compute(x.shape, lambda i, j: weight(x[i, j], top[i, 0], keep[i, j]), "weights")
    total = te.compute((ROWS,), lambda i: te.sum(weights[i, k], k), "total")
    if normalise_first:
        unscaled = weights
        weights = te.compute(x.shape, lambda i, j: unscaled[i, j] / total[i], "shares")
    v = te.compute(raw.shape, lambda j, d: raw[j, d] * 1.0, "V")
    mixed = te.compute((COLUMNS, ROWS), lambda d, i: te.sum(weights[i, k] * v[k, d], k), "mixed")
    return te.create_prim_func([x, raw, keep, top, total, mixed])


def online(func, block="top", chunk=CHUNK):
    sch = Schedule(func)
    sch.online_reduce(block, chunk)
    return sch


def shapes(sch):
    return {buffer.name: buffer.shape for buffer in sch.func.root.allocs}


def awkward_inputs():
    rng = np.random.default_rng(0)
    x, keep = rng.standard_normal((ROWS, LENGTH), "float32"), rng.random((ROWS, LENGTH)) < 0.7
    x[0, :40] = -np.inf  # whole chunks are masked
    x[1] = x[2] = -np.inf
    x[3] = np.linspace(-3000, 3000, LENGTH)
    x[4] -= 1e30
    x[5, 20], x[6, 20], x[7, 20] = np.inf, np.nan, np.inf
    keep[2], keep[6], keep[7, 20] = False, False, False
    return x, rng.standard_normal((LENGTH, COLUMNS), "float32"), keep


@pytest.mark.parametrize(
    ("weight", "normalise_first"),
    [
        (lambda x, top, keep: te.exp(x - top), False),
        (lambda x, top, keep: te.exp(x - top), True),
        (lambda x, top, keep: te.exp((x - top) / 0.7) * keep, False),
        (lambda x, top, keep: te.if_then_else(keep, te.exp(2 * (x - top)), 0.0), False),
        (lambda x, top, keep: te.if_then_else(keep, 0.0, te.exp(x - top)), True),
    ],
    ids=["plain", "normalised", "temperature", "masked", "masked and normalised"],
)
def test_every_spelling_gives_what_the_program_does_on_masks_outliers_and_non_finite_values(weight, normalise_first):
    sch = online(func := attention(weight, normalise_first))
    assert {"total_chunk", "mixed_chunk"} <= shapes(sch).keys()
    assert "weights" not in shapes(sch)
    kernel, (x, v, keep) = sketchtune.build(sch), awkward_inputs()
    spoilt = v.copy()
    spoilt[3, 0] = np.nan
    for values in v, spoilt:
        for ours, theirs in zip(kernel(x, values, keep), sketchtune.evaluate(func, x, values, keep), strict=True):
            assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_a_chunk_of_huge_values_with_tiny_weights_does_not_overflow():
    x, v = np.zeros((ROWS, LENGTH), "float32"), np.full((LENGTH, COLUMNS), 3e38, "float32")
    x[:, -1], v[-1] = 30, 1
    *_, mixed = sketchtune.build(online(attention()))(x, v, x == 0)
    assert_allclose(mixed, (np.exp(x - 30.0) @ v.astype(float)).T, rtol=1e-5)


def test_a_softmax_keeps_the_exponentials_that_its_output_needs():
    sch = online(workloads.get("SFM", m=ROWS, n=LENGTH), "T_softmax_maxelem")
    x = awkward_inputs()[0]
    with np.errstate(invalid="ignore"):
        weights = np.exp(x - x.max(1, keepdims=True))
    assert_allclose(sketchtune.build(sch)(x), weights / weights.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("chunk", [8, 7])
def test_the_scores_of_causal_attention_are_made_chunk_by_chunk(chunk):
    sch = online(workloads.get("ATT", heads=2, seq=24, dim=5), chunk=chunk)
    assert shapes(sch)["scores"] == (-(-24 // chunk), 2, 24, chunk)
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 24, 5), "float32")
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / 5**0.5))
    assert_allclose(sketchtune.build(sch)(q, k, v), weights @ v / weights.sum(3, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    "func",
    [
        attention(reducer=te.min),
        attention(lambda x, top, keep: te.exp(top - x)),
        attention(lambda x, top, keep: te.exp(2 * x - top)),
        attention(lambda x, top, keep: te.exp(-2 * (x - top))),
        attention(lambda x, top, keep: te.exp(x - top) + 1),
        attention(lambda x, top, keep: te.exp(x - top) * (x - top)),
        attention(lambda x, top, keep: te.if_then_else(x > top - 5, te.exp(x - top), 0.0)),
        attention(lambda x, top, keep: te.if_then_else(keep, te.exp(x - top), 1.0)),
    ],
)
def test_a_sum_that_cannot_be_rescaled_safely_is_refused(func):
    with pytest.raises(ScheduleError, match=r"factor `exp\(x - m\)`"):
        online(func)


@pytest.mark.parametrize("chunk", [0, LENGTH])
def test_a_chunk_must_be_a_part_of_the_row(chunk):
    with pytest.raises(ScheduleError, match="give a shorter chunk"):
        online(attention(), chunk=chunk)


def test_the_trace_holds_the_version_and_replays():
    sch = online(attention())
    sch.compute_inline("top_scale")
    assert "chunk=16, version=1)" in str(sch.trace)
    Trace.from_json(sch.trace.as_json()).apply_to_schedule(again := Schedule(attention()))
    assert again.func == sch.func == sketchtune.parse(sch.func.script())
    with pytest.raises(ScheduleError, match="no version 0 of online_reduce"):
        Schedule(attention()).online_reduce("top", CHUNK, version=0)
