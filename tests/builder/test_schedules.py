"""Scheduled programs give the right result, and code of the shape that makes them fast."""

import pickle
import re

import numpy as np
import pytest

from sketchtune import workloads
from sketchtune.builder import compile_func
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.passes import run_passes
from sketchtune.ir.stmt import loops_in
from sketchtune.language import te
from sketchtune.language.func import parse
from sketchtune.runtime.kernel import Kernel
from sketchtune.schedule.schedule import Schedule
from sketchtune.space import design_space
from sketchtune.target import Target
from sketchtune.target.host import host_archs
from sketchtune.verify.evaluate import evaluate
from tests.builder.building import build, fenced, small_integers


def matmul(m, n, k):
    a, b = te.placeholder((m, k), "float32", name="A"), te.placeholder((k, n), "float32", name="B")
    r = te.reduce_axis((0, k), name="k")
    return te.create_prim_func([a, b, te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name="C")])


def tiled(m, n, k, tile=(6, 16), *, cache=False, decompose=True):
    sch = Schedule(matmul(m, n, k))
    block = sch.get_block("C")
    i, j, r = sch.get_loops(block)
    (i0, i1, i2), (j0, j1, j2) = sch.split(i, [None, 2, tile[0]]), sch.split(j, [None, 2, tile[1]])
    r0, r1 = sch.split(r, [None, 32])
    sch.reorder(i0, j0, r0, i1, j1, r1, i2, j2)
    sch.compute_at(sch.cache_read(block, 1, "global"), r0)
    if cache:
        sch.reverse_compute_at(sch.cache_write(block, 0, "global"), j0)
    sch.parallel(sch.fuse(i0, j0))
    sch.unroll(i2)
    sch.vectorize(j2)
    if decompose:
        sch.decompose_reduction(block, r0)
    return sch.func


def multiply_add_loops(assembly):
    """The instructions of each loop that is one basic block and holds a multiply-add."""
    blocks = re.findall(r"^(\.?LBB\w+):\n((?:\t.*\n)+?)\t(?:j\w+|b\.\w+)\t\1\n", assembly, re.MULTILINE)
    return [text.splitlines() for _, text in blocks if re.search("fmadd|fmla", text)]


@pytest.mark.parametrize("arch", host_archs())
@pytest.mark.parametrize("sizes", [(24, 64, 64), (29, 61, 37), (5, 3, 2), (13, 33, 65), (18, 48, 32)])
@pytest.mark.parametrize("options", [{}, {"cache": True}, {"decompose": False}])
def test_tiles_that_do_not_divide_give_the_product_and_touch_nothing_else(arch, sizes, options):
    func = tiled(*sizes, **options)
    a, b = small_integers(func)
    result = build(func, Target(arch=arch))(fenced(a), fenced(b), fenced(np.full(sizes[:2], np.nan, "float32")))
    np.testing.assert_array_equal(result, a @ b)


@pytest.mark.parametrize(
    ("arch", "tile", "accumulators"),
    [("x86-64-v3", (6, 16), 12), ("x86-64-v3", (4, 24), 12), ("x86-64-v4", (6, 64), 24), ("aarch64", (6, 16), 24)],
)
@pytest.mark.parametrize("sizes", [(96, 384, 64), (84, 192, 67), (101, 397, 67)])
@pytest.mark.parametrize("cache", [False, True])
def test_the_inner_loops_of_whole_tiles_and_of_tails_keep_accumulators_in_registers(
    arch, tile, accumulators, sizes, cache
):
    loops = multiply_add_loops(compile_func(tiled(*sizes, tile, cache=cache), Target(arch=arch)).assembly)
    assert len(loops) == (4 if sizes[0] == 101 else 1)
    assert max(sum(bool(re.search("fmadd|fmla", line)) for line in loop) for loop in loops) == accumulators
    for line in (line for loop in loops for line in loop):
        assert not re.search(r"\tst[rpu]|\tvmov\w+\t%\w+, \S*\(", line), f"a store in the inner loop: {line}"


SMALL = {
    "GMM": {"m": 23, "n": 36, "k": 19},
    "C2D": {"h": 13, "w": 13, "ci": 3, "co": 20},
    "DEP": {"h": 9, "w": 11, "c": 12},
    "T2D": {"ci": 6, "co": 10},
    "SFM": {"m": 7, "n": 150},
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("rules", ["classic", "default"])
def test_sampled_candidates_agree_with_the_evaluator(name, rules):
    func = workloads.get(name, **SMALL[name])
    inputs = small_integers(func)
    expected, sketches = evaluate(func, *inputs), design_space(func, Target(), rules)
    for seed in range(5):
        kernel = build(sketches[seed % len(sketches)].sample(seed).func)
        np.testing.assert_allclose(kernel(*map(fenced, inputs)), expected, rtol=1e-5)


@pytest.mark.parametrize("arch", ["x86-64-v3", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize("name", ["C2D", "SFM"])
def test_masks_and_math_are_generated_for_every_arch_on_any_host(arch, name):
    func, target = workloads.get(name, **SMALL[name]), Target(arch=arch)
    assembly = compile_func(design_space(func, target, "default")[0].sample(0).func, target).assembly
    assert re.search({"x86-64-v3": "%ymm", "x86-64-v4": "%zmm", "aarch64": r"\.4s"}[arch], assembly)


@pytest.mark.parametrize("arch", host_archs())
@pytest.mark.parametrize(("rows", "columns"), [(16, 12), (21, 4), (8, 7), (100, 64)])
def test_a_transposing_copy_stays_inside_its_arrays(arch, rows, columns):
    func = parse(f"""
def f(A: T.Buffer(({rows}, {columns}), "float32"), B: T.Buffer(({columns}, {rows}), "float32")):
    for o, j in T.grid({-(-rows // 16)}, {columns}):
        for i in T.vectorized(16):
            if o * 16 + i < {rows}:
                B[j, o * 16 + i] = A[o * 16 + i, j]
""")
    a, kernel = np.arange(rows * columns, dtype="float32").reshape(rows, columns), build(func, Target(arch=arch))
    for side in ("start", "end"):
        np.testing.assert_array_equal(kernel(fenced(a, side)), a.T)
    assert ("load float" not in kernel.source) == (rows % 4 == columns % 4 == 0)


def test_padding_with_three_channels_is_copied_in_full_vectors():
    kernel = build(
        """
def f(A: T.Buffer((9, 50, 3), "float32"), P: T.Buffer((13, 56, 3), "float32")):
    for h, w in T.grid(13, 56):
        for c in T.vectorized(3):
            P[h, w, c] = T.if_then_else(2 <= h and h < 11 and 3 <= w and w < 53, A[h - 2, w - 3, c], 0.0)
"""
    )
    (a,) = small_integers(kernel.func)
    for side in ("start", "end"):
        np.testing.assert_array_equal(kernel(fenced(a, side)), np.pad(a, [(2, 2), (3, 3), (0, 0)]))
    assert f"store <{Target().vector_bytes // 4} x float>" in kernel.source and "<3 x" not in kernel.source


@pytest.mark.parametrize("guard", ["i + k < 11", "i + k >= 6", "(i + k) % 2 == 0", "i + k * 3 < 11 and k > 0"])
def test_accumulators_under_a_guard_that_the_reduction_moves_touch_only_their_own_elements(guard):
    func = parse(f"""
def f(A: T.Buffer((4,), "float32"), C: T.Buffer((11,), "float32")):
    for k in range(4):
        for i in T.vectorized(16):
            if {guard} and i < 11:
                C[i] += A[k]
""")
    a, c = small_integers(func)
    build(func)(a, result := fenced(c))
    evaluate(func, a, c)
    np.testing.assert_array_equal(result, c)


def test_accumulators_that_overlap_each_other_stay_in_memory():
    kernel = build("""
def f(A: T.Buffer((5,), "float32"), C: T.Buffer((10,), "float32")):
    for k in range(5):
        for i in T.unroll(3):
            for j in T.vectorized(8):
                C[i + j] += A[k]
""")
    kernel(np.ones(5, "float32"), c := np.zeros(10, "float32"))
    assert c.tolist() == [5, 10, 15, 15, 15, 15, 15, 15, 10, 5]


def chain(stages, shape=(64, 512)):
    tensors = [te.placeholder(shape, "float32", name="A")]
    for n in range(stages):
        last = tensors[-1]
        tensors.append(te.compute(shape, (lambda x: lambda i, j: x[i, shape[1] - 1 - j] + 1)(last), name=f"S{n}"))
    return te.create_prim_func([tensors[0], tensors[-1]])


def test_stages_that_are_not_live_together_share_workspace():
    func = chain(8)
    compiled = compile_func(func)
    (a,) = small_integers(func)
    np.testing.assert_array_equal(Kernel(func, compiled)(a), a + 8)
    assert compiled.workspace_bytes == 2 * a.nbytes


@pytest.mark.parametrize(("columns", "bytes_per_core"), [(64, 0), (4096, 2 * 4096 * 4)])
def test_an_intermediate_shrinks_to_a_tile_for_each_thread(columns, bytes_per_core):
    sch = Schedule(chain(2, (64, columns)))
    outer, _ = sch.split(sch.get_loops("S1")[0], [None, 2])
    sch.compute_at("S0", outer)
    sch.parallel(outer)
    compiled = compile_func(sch.func, Target(cores=4))
    (a,) = small_integers(sch.func)
    np.testing.assert_array_equal(Kernel(sch.func, compiled)(a), a + 2)
    assert compiled.workspace_bytes == 4 * bytes_per_core


def test_storage_align_pads_the_rows_of_an_intermediate():
    sch = Schedule(chain(2))
    sch.storage_align("S0", 0, 0, 32, 16)
    compiled = compile_func(sch.func)
    (a,) = small_integers(sch.func)
    np.testing.assert_array_equal(Kernel(sch.func, compiled)(a), a + 2)
    assert compiled.workspace_bytes == (63 * 528 + 512) * 4


@pytest.mark.parametrize(("steps", "loops"), [(0, 3), (4, 2), (15, 2), (16, 1)])
def test_the_pragma_unrolls_inner_loops_of_at_most_so_many_steps(steps, loops):
    kernel = build(f"""
def f(A: T.Buffer((50, 4, 4), "float32"), S: T.Buffer((50,), "float32")):
    for u in T.serial(1, annotations={{"pragma_auto_unroll_max_step": {steps}}}):
        for i, j, k in T.grid(50, 4, 4):
            S[i] += A[i, j, k]
""")
    a, s = small_integers(kernel.func)
    expected = s + a.sum((1, 2))
    kernel(a, s)
    assert (s == expected).all() and kernel.source.count(" phi ") == loops


def test_a_tile_that_lies_scattered_in_its_buffer_is_unrolled_as_any_other():
    kernel = build("""
def f(A: T.Buffer((8, 34), "float32"), W: T.Buffer((8, 7, 16), "float32"), C: T.Buffer((16, 14), "float32")):
    for k in range(8):
        for i in T.unroll(14):
            for r in T.unroll(7):
                for j in T.vectorized(16):
                    C[j, i] += A[k, 2 * i + r] * W[k, r, j]
""")
    a, w, c = small_integers(kernel.func)
    expected = c + sum(w[:, r].T @ a[:, r : r + 28 : 2] for r in range(7))
    kernel(a, w, c)
    lowered = run_passes(kernel.func, kernel.target, PASSES)
    assert (c == expected).all()
    assert [loop.extent for loop in loops_in(lowered.root.body) if loop.kind == "serial"] == [8]


def test_unrolling_cannot_grow_the_code_without_bound():
    kernel = build("""
def f(S: T.Buffer((1,), "int64")):
    for i in T.unroll(1000):
        for j in T.unroll(100):
            S[0] += i * j
""")
    kernel(s := np.zeros(1, "int64"))
    assert s[0] == 499500 * 4950 and kernel.source.count("\n") < 5000


def test_compiled_code_can_be_pickled_and_is_the_same_every_time():
    func = tiled(29, 61, 37)
    compiled = pickle.loads(pickle.dumps(compile_func(func)))
    a, b = small_integers(func)
    np.testing.assert_array_equal(Kernel(func, compiled)(a, b), a @ b)
    assert compiled == compile_func(tiled(29, 61, 37))
