"""Chains of row reductions are fused for each tile of rows, and stay right."""

from random import Random

import numpy as np
import pytest

import sketchtune
from harness.formulas import example
from sketchtune import Schedule, ScheduleError, design_space, te, workloads
from sketchtune.builder import compile_func
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.target.host import usable_cores
from tests.builder.building import fenced
from tests.programs import assert_computes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TARGET = "cpu:cores=2"
MINUS_INF = -te.infinity("float32")


def fused(func, seed=0, target=TARGET):
    """A candidate of the first sketch, which must have all the program's stages in one nest."""
    sch = design_space(func, target)[0].sample(seed)
    own = {block.definition.identity for block in child_blocks(func.root.body)}
    nests = [nest for nest in sch.func.root.body if own & {b.definition.identity for b in child_blocks((nest,))}]
    assert len(nests) == 1
    return sch


def normal(func):
    rng = np.random.default_rng(0)
    return [fenced(rng.standard_normal(p.shape).astype(p.dtype)) for p in func.params if p.role == "input"]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def plain_attention(seq, dim, sees):
    """With one mask, and a whole softmax before the second product."""
    q, k, v = (te.placeholder((seq, dim), name=name) for name in "qkv")
    c, r = te.reduce_axis((0, dim)), te.reduce_axis((0, seq))
    scores = te.compute((seq, seq), lambda i, j: te.sum(q[i, c] * k[j, c], c), "scores")
    masked = te.compute((seq, seq), lambda i, j: te.if_then_else(sees(i, j), scores[i, j], MINUS_INF), "masked")
    top = te.compute((seq,), lambda i: te.max(masked[i, r], r), "top")
    powers = te.compute((seq, seq), lambda i, j: te.exp(masked[i, j] - top[i]), "powers")
    total = te.compute((seq,), lambda i: te.sum(powers[i, r], r), "total")
    shares = te.compute((seq, seq), lambda i, j: powers[i, j] / total[i], "shares")
    mixed = te.compute((seq, dim), lambda i, d: te.sum(shares[i, r] * v[r, d], r), "mixed")
    return te.create_prim_func([q, k, v, mixed])


def log_softmax(m, n):
    x, r = te.placeholder((m, n)), te.reduce_axis((0, n))
    top = te.compute((m,), lambda i: te.max(x[i, r], r), "top")
    total = te.compute((m,), lambda i: te.sum(te.exp(x[i, r] - top[i]), r), "total")
    return te.create_prim_func([x, te.compute((m, n), lambda i, j: x[i, j] - top[i] - te.log(total[i]), "y")])


def rms_norm(b, m, n):
    x, r = te.placeholder((b, m, n)), te.reduce_axis((0, n))
    squares = te.compute((b, m), lambda b, i: te.sum(x[b, i, r] * x[b, i, r], r), "squares")
    return te.create_prim_func([x, te.compute(x.shape, lambda b, i, j: x[b, i, j] / te.sqrt(squares[b, i] / n), "y")])


def mlp(m, n, hidden):
    x, up, down = te.placeholder((m, n), name="x"), te.placeholder((hidden, n)), te.placeholder((hidden, n), name="w")
    r, s = te.reduce_axis((0, n)), te.reduce_axis((0, hidden))
    wide = te.compute((m, hidden), lambda i, j: te.sum(x[i, r] * up[j, r], r), "wide")
    active = te.compute((m, hidden), lambda i, j: te.max(wide[i, j], 0), "active")
    return te.create_prim_func(
        [x, up, down, te.compute((m, n), lambda i, j: te.sum(active[i, s] * down[s, j], s), "y")]
    )


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("SFM", {"m": 37, "n": 131}),
        ("LNORM", {"m": 29, "n": 257}),
        ("ATT", {"heads": 3, "seq": 101, "dim": 23}),
        ("ATT", {"heads": 2, "seq": 600, "dim": 16}),
    ],
)
def test_built_in_chains_are_fused_and_give_the_same_bits_on_any_number_of_threads(name, sizes):
    inputs, expected = example(name, **sizes)
    kernel = sketchtune.build(fused(workloads.get(name, **sizes)), TARGET)
    result = kernel(*map(fenced, inputs))
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
    sketchtune.set_num_threads(1)
    try:
        np.testing.assert_array_equal(kernel(*inputs), result)
    finally:
        sketchtune.set_num_threads(usable_cores())


@pytest.mark.parametrize(
    ("func", "formula"),
    [
        (log_softmax(19, 100), lambda x: np.log(softmax(x))),
        (rms_norm(3, 7, 67), lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True))),
        (mlp(53, 24, 41), lambda x, up, down: np.maximum(x @ up.T, 0) @ down),
    ],
    ids=["log_softmax", "rms_norm", "mlp"],
)
def test_any_chain_whose_stages_share_their_rows_is_fused(func, formula):
    inputs = normal(func)
    np.testing.assert_allclose(sketchtune.build(fused(func))(*inputs), formula(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "sees",
    [
        lambda i, j: j <= i,
        lambda i, j: j >= i,
        lambda i, j: (j <= i) & (j > i - 20),
        lambda i, j: j < i,  # the first row is all masked, and so NaN
    ],
    ids=["causal", "ahead", "window", "strict"],
)
def test_masked_terms_are_skipped(sees):
    func = plain_attention(83, 16, sees)
    sch, (q, k, v) = fused(func), normal(func)
    assert "skip_zero_terms" in str(sch.trace)
    expected = softmax(np.where(sees(*np.indices((83, 83))), q @ k.T, -np.inf)) @ v
    np.testing.assert_allclose(sketchtune.build(sch)(q, k, v), expected, rtol=1e-4, atol=1e-4)


def test_tiles_are_cut_along_the_queries_where_the_heads_come_after_them():
    q, k, v = (te.placeholder((50, 2, 16), name=name) for name in "qkv")
    c, r = te.reduce_axis((0, 16)), te.reduce_axis((0, 50))
    scores = te.compute((2, 50, 50), lambda h, i, j: te.sum(q[i, h, c] * k[j, h, c], c), "scores")
    mixed = te.compute(q.shape, lambda i, h, d: te.sum(scores[h, i, r] * v[r, h, d], r), "mixed")
    sch = fused(te.create_prim_func([q, k, v, mixed]))
    assert str(sch.trace).count("cache_read") == 2
    assert_computes(sch, lambda q, k, v: np.einsum("ihc,jhc,jhd->ihd", q, k, v))


def test_a_mask_that_leaves_a_term_its_weight_is_not_skipped():
    x, r = te.placeholder((8, 8)), te.reduce_axis((0, 8))
    masked = te.compute((8, 8), lambda i, j: te.if_then_else(j <= i, x[i, j], 0.0), "masked")
    func = te.create_prim_func([x, te.compute((8,), lambda i: te.sum(te.exp(masked[i, r]), r), "total")])
    with pytest.raises(ScheduleError, match="mask"):
        Schedule(func).skip_zero_terms("total")


def test_softmax_is_right_for_huge_scores_infinities_and_nan():
    x = np.random.default_rng(0).standard_normal((16, 75)).astype("float32")
    x[0] *= 1e4
    x[1] -= 1e4
    x[2, 1:] = x[3] = x[4, ::2] = -np.inf
    x[5, 74] = x[6, 0] = np.nan
    x[7, 40] = np.inf
    result = sketchtune.build(fused(workloads.get("SFM", m=16, n=75)))(x)
    np.testing.assert_allclose(result, softmax(x.astype(float)), rtol=1e-5, atol=1e-40)
    assert result[2, 0] == 1 and not result[4, ::2].any()


@pytest.mark.parametrize("arch", ["x86-64-v3", "x86-64-v4", "aarch64"])
def test_attention_at_8192_holds_a_small_part_of_its_scores(arch):
    func, target = workloads.get("ATT", heads=1, seq=8192), f"cpu:cores=2,arch={arch}"
    assert compile_func(fused(func, target=target).func, target).workspace_bytes < 8192 * 8192 * 4 // 8


def test_a_chain_is_one_sketch_with_a_register_tile_for_each_product():
    (sketch,) = design_space(workloads.get("ATT"), TARGET)
    assert sum(site.name.endswith(".width") for site in sketch.sites) == 2


@pytest.mark.parametrize("choice", range(4))
def test_rows_of_a_matrix_share_the_loads_of_the_vector(choice):
    inputs, expected = example("GEMV", m=67, n=521)
    sch = design_space(workloads.get("GEMV", m=67, n=521), TARGET)[0].candidate(Random(0), [choice])
    assert "T.unroll" in sch.func.script()
    np.testing.assert_allclose(sketchtune.build(sch)(*map(fenced, inputs)), expected, rtol=1e-4, atol=1e-4)
