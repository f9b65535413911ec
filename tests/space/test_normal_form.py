"""The rewrites of `normal_form` and `siblings`, on formulas as users write them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sketchtune
from sketchtune import Schedule, Target, te, workloads
from sketchtune.analysis.access import writes
from sketchtune.ir.stmt import definitions
from sketchtune.space import normal_form, siblings
from sketchtune.space.cpu import REWRITES
from tests.programs import extents, inputs_of, matmul

TARGET = Target.of("cpu")
OWN = [rewrite for rewrite in REWRITES if rewrite.__module__ in (normal_form.__name__, siblings.__name__)]


def axis(n):
    return te.reduce_axis((0, n), "k")


def rewritten(func):
    found = [Schedule(func)]
    for rewrite in OWN:
        found = [new for sch in found for new in rewrite(sch, TARGET)]
    return found


def shapes(sch):
    return {buffer.name: buffer.shape for buffer in sch.func.root.allocs}


def assert_candidates_give(func, formula, *inputs):
    """The first few sketches give the formula's result, and so do the bare rewritten programs."""
    inputs = inputs or inputs_of(func)
    candidates = [sketch.sample(0) for sketch in sketchtune.design_space(func)[:3]]
    for sch in candidates + rewritten(func):
        assert_allclose(sketchtune.build(sch)(*inputs), formula(*inputs), rtol=1e-4, atol=1e-4)


def test_a_program_in_normal_form_is_left_as_it_is():
    for func in (matmul(64, 64, 64, relu=True), workloads.get("C2D"), workloads.get("SFM")):
        (sch,) = rewritten(func)
        assert sch.func is func and not sch.trace.instructions


def test_a_pool_larger_than_its_image_runs_over_the_image():
    x, r, s = te.placeholder((4, 7, 7), name="X"), axis(300), axis(300)
    p = te.compute((4, 300, 300), lambda c, i, j: te.if_then_else(te.all(i < 7, j < 7), x[c, i, j], 0), name="P")
    func = te.create_prim_func([x, te.compute((4,), lambda c: te.sum(p[c, r, s], [r, s]), name="Y")])
    assert extents(rewritten(func)[0], "Y") == [4, 7, 7]
    assert_candidates_give(func, lambda x: x.sum((1, 2)))


@pytest.mark.parametrize(("kernel", "stride", "steps"), [(4, 2, [4, 2]), (3, 2, [4, 2]), (5, 3, [4, 3])])
def test_a_transposed_convolution_becomes_a_dense_one_for_each_phase(kernel, stride, steps):
    func = workloads.get("T2D", ci=4, co=16, kernel=kernel, stride=stride)
    (sch,) = rewritten(func)
    assert extents(sch, "conv2d_transpose_nhwc") == [1, *steps, *steps, 16, 2, 2, 4]
    assert "register_tiles" in sketchtune.design_space(func)[0].rules
    assert_candidates_give(func, lambda *inputs: sketchtune.evaluate(func, *inputs))


def test_zeros_that_a_stage_inserts_are_never_stored():
    x, w, k = te.placeholder((20,), name="X"), te.placeholder((4,), name="W"), axis(4)
    spread = te.compute((39,), lambda i: te.if_then_else(i % 2 == 0, x[i // 2], 0), name="spread")
    p = te.compute((45,), lambda i: te.if_then_else(te.all(i >= 3, i < 42), spread[i - 3], 0), name="P")
    func = te.create_prim_func([x, w, te.compute((42,), lambda i: te.sum(p[i + k] * w[k], k), name="Y")])
    (sch,) = rewritten(func)
    assert extents(sch, "Y") == [21, 2, 2] and not shapes(sch)
    assert_candidates_give(func, lambda x, w: np.convolve(np.kron(x, [1, 0])[:-1], w[::-1]))


@pytest.mark.parametrize("rows", [1, 3])
def test_packed_weights_are_unpacked_in_registers_once_for_all_rows(rows):
    x, q, s = te.placeholder((rows, 128)), te.placeholder((20, 64), "uint8"), te.placeholder((20, 4))
    nibble = lambda j, k: (q[j, k // 2].astype("int32") >> (k % 2 * 4)) & 15  # noqa: E731
    w, k = te.compute((20, 128), lambda j, k: (nibble(j, k) - 8).astype("float32") * s[j, k // 32], name="W"), axis(128)
    func = te.create_prim_func([x, q, s, te.compute((rows, 20), lambda i, j: te.sum(x[i, k] * w[j, k], k), name="Y")])
    (sch,) = rewritten(func)
    assert extents(sch, "Y")[-4:] == [20, 4, 2, 16] and len(writes(sch.get("Y").definition)) == rows
    assert "W" not in shapes(sch) and (rows, 2, 64) in shapes(sch).values()
    assert_candidates_give(
        func, lambda x, q, s: x @ ((np.dstack([q & 15, q >> 4]).reshape(20, -1) - 8.0) * s.repeat(32, 1)).T
    )


def test_the_stages_after_grouped_heads_follow_their_split():
    q, keys, k, t = te.placeholder((6, 16)), te.placeholder((2, 32, 16)), axis(16), axis(32)
    s = te.compute((6, 32), lambda h, t: te.sum(q[h, k] * keys[h // 3, t, k], k), name="S")
    m = te.compute((6,), lambda h: te.max(s[h, t], t), name="M")
    func = te.create_prim_func([q, keys, te.compute((6, 32), lambda h, t: s[h, t] - m[h], name="Y")])
    _, sch = rewritten(func)
    assert shapes(sch) == {"S": (2, 3, 32), "M": (2, 3)} and "//" not in sch.func.script()

    def formula(q, keys):
        scores = np.einsum("hk,htk->ht", q, keys.repeat(3, 0))
        return scores - scores.max(1, keepdims=True)

    assert_candidates_give(func, formula)


def test_groups_too_small_for_a_vector_are_also_offered_unsplit():
    assert len(rewritten(workloads.get("GRP", ci=8, co=8, groups=4))) == 2
    assert len(rewritten(workloads.get("GRP", ci=8, co=128, groups=4))) == 1


@pytest.mark.parametrize("as_reduction", [False, True])
def test_pairwise_forces_store_nothing_for_each_pair(as_reduction):
    p, j, c = te.placeholder((80, 3), name="P"), axis(80), axis(3)
    if as_reduction:
        d = te.compute((80, 80, 3), lambda i, j, c: p[j, c] - p[i, c], name="D")
        squared = te.compute((80, 80), lambda i, j: te.sum(d[i, j, c] * d[i, j, c], c), name="S")
        r = te.compute((80, 80), lambda i, j: te.rsqrt(squared[i, j] + 1), name="R")
    else:
        squares = lambda i, j: sum((p[j, c] - p[i, c]) * (p[j, c] - p[i, c]) for c in range(3))  # noqa: E731
        r = te.compute((80, 80), lambda i, j: te.rsqrt(squares(i, j) + 1), name="R")
    pull = (lambda i, c: d[i, j, c]) if as_reduction else (lambda i, c: p[j, c] - p[i, c])
    func = te.create_prim_func([p, te.compute((80, 3), lambda i, c: te.sum(r[i, j] * pull(i, c), j), name="A")])
    (sch,) = rewritten(func)
    assert shapes(sch) == {"A_0": (80,), "A_1": (80,), "A_2": (80,), "P_global": (3, 80)}

    def formula(p):
        d = p[None] - p[:, None]
        return (d / np.sqrt((d * d).sum(2, keepdims=True) + 1)).sum(1)

    assert_candidates_give(func, formula)


def test_the_distances_that_an_argmin_scans_are_stored_transposed():
    argmin = te.comm_reducer(
        lambda a, b: tuple(te.Select(a[1] <= b[1], x, y) for x, y in zip(a, b)),
        lambda index, value: (te.const(-1, index), te.max_value(value)),
    )
    x, c, k, r = te.placeholder((40, 8)), te.placeholder((10, 8)), axis(8), axis(10)
    d = te.compute((40, 10), lambda i, j: te.sum((x[i, k] - c[j, k]) * (x[i, k] - c[j, k]), k), name="D")
    func = te.create_prim_func([x, c, te.compute((40,), lambda i: argmin((r, d[i, r]), axis=r))[0]])
    assert shapes(rewritten(func)[0])["D"] == (10, 40)
    assert_candidates_give(func, lambda x, c: ((x[:, None] - c) ** 2).sum(2).argmin(1))


def test_a_sum_and_a_sum_of_squares_share_one_pass_in_vector_accumulators():
    x, k, q = te.placeholder((8, 1100)), axis(1100), axis(1100)
    total = te.compute((8,), lambda i: te.sum(x[i, k], k), name="S")
    squares = te.compute((8,), lambda i: te.sum(x[i, q] * x[i, q], q), name="Q")
    func = te.create_prim_func([x, te.compute((8,), lambda i: squares[i] * 1100 - total[i] * total[i])])
    assert len(definitions(rewritten(func)[0].func.root.body)) == 2
    sketch = next(s for s in sketchtune.design_space(func) if "merge_siblings" in s.rules)
    assert {"S_rf", "Q_rf"} <= shapes(sketch.sample(0)).keys()
    assert_candidates_give(func, lambda x: (x * x).sum(1) * 1100 - x.sum(1) ** 2)
