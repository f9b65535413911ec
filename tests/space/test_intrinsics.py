from collections import Counter
from random import Random

import pytest

import sketchtune
from sketchtune import Target, TensorIntrin, te, workloads
from tests.dot_products import portable_kernel, x86
from tests.fuzz.contractions import VNNI, check, check_rule
from tests.space.sketches import best_by_estimate

AVX2 = Target(arch="x86-64-v3", cores=2)
IMAGE = {"h": 10, "w": 10, "ci": 16, "co": 32, "kernel": 3, "stride": 1, "padding": 1}


def used(func, target):
    steps = [step for sketch in sketchtune.design_space(func, target) for step in sketch.apply({}).trace.instructions]
    return {step.args["tensor_intrin"] for step in steps if step.name == "tensorize"}


def register(loops, a, b, c, scope="global"):
    """An intrinsic in float32. Each operand is its shape and its indices."""
    lines = ["def f(a: T.handle, b: T.handle, c: T.handle):"]
    for name, (shape, _) in zip("ABC", (a, b, c)):
        lines.append(f"    {name} = T.match_buffer({name.lower()}, {shape}, 'float32', scope={scope!r})")
    lines.append(f"    for {', '.join(loops)} in T.grid({', '.join(map(str, loops.values()))}):")
    func = sketchtune.parse("\n".join([*lines, f"        C[{c[1]}] += A[{a[1]}] * B[{b[1]}]"]))
    TensorIntrin.register("own", func, func)


@pytest.mark.parametrize(
    ("target", "dtype", "expected"),
    [
        (AVX2, "int8", {"pmaddwd_256"}),
        (AVX2, "float32", set()),
        (AVX2, "int32", set()),
        (VNNI[1], "int16", {"vpdpwssd_512"}),
        (VNNI[1], "int8", {"vpdpbusd_512"}),
        (Target(arch="aarch64"), "int8", set()),
        (Target(arch="aarch64", extensions="dotprod"), "uint8", {"udot_128"}),
    ],
)
def test_the_space_has_the_best_instruction_that_the_target_has(target, dtype, expected):
    assert used(workloads.get("GMM", dtype=dtype, m=256, n=256, k=256), target) == expected


@x86
@pytest.mark.parametrize("target", [AVX2, VNNI[0]], ids=str)
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("GMM", {"batch": 2, "m": 61, "n": 47, "k": 67}),
        ("TBG", {"seq": 45, "heads": 2, "dim": 30}),
        ("CBR", {**IMAGE, "ci": 3, "kernel": 5}),
        ("GRP", {**IMAGE, "groups": 2}),
        ("C2D_NCHW", {**IMAGE, "w": 16}),
    ],
)
def test_products_and_convolutions_are_exact_on_dot_products(name, sizes, target):
    sch = sketchtune.design_space(workloads.get(name, dtype="int8", **sizes), target)[0].sample(0)
    assert "sketchtune.instruction" in sch.func.script()
    check(sch, 0, lambda sch: portable_kernel(sch, target))


@x86
@pytest.mark.parametrize("target", [AVX2, VNNI[1]], ids=str)
def test_two_quantised_layers_both_use_the_instruction(target):
    def layer(x, width, name):
        w, k = te.placeholder((width, x.shape[1]), "int8", f"{name}_weight"), te.reduce_axis((0, x.shape[1]), "k")
        shape = (x.shape[0], width)
        sums = te.compute(shape, lambda i, j: te.sum(x[i, k].astype("int32") * w[j, k].astype("int32"), k), name)
        return w, te.compute(shape, lambda i, j: te.min(te.max(sums[i, j] // 512, 0), 255).astype("uint8"), f"{name}_q")

    x = te.placeholder((96, 200), "uint8", "x")
    first, hidden = layer(x, 192, "first")
    second, out = layer(hidden, 128, "second")
    sketches = sketchtune.design_space(te.create_prim_func([x, first, second, out]), target)
    both = [sketch for sketch in sketches if str(sketch.apply({}).trace).count("sch.tensorize") == 2]
    for seed, sketch in enumerate([both[0], both[-1]]):
        check(sketch.sample(seed), seed, lambda sch: portable_kernel(sch, target))


@x86
@pytest.mark.parametrize(("dtype", "fits"), [("uint8", True), ("int16", False)])
def test_factors_less_their_zero_points_use_the_instruction_if_they_fit_it(dtype, fits):
    a, b, k = te.placeholder((37, 91), dtype, "A"), te.placeholder((91, 50), "int8", "B"), te.reduce_axis((0, 91), "k")
    zeros = te.placeholder((50,), "int8", "zeros")

    def total(i, j):
        return te.sum((a[i, k].astype("int32") - 128) * (b[k, j].astype("int32") - zeros[j].astype("int32")), k)

    func = te.create_prim_func([a, b, zeros, te.compute((37, 50), total, "C")])
    assert used(func, AVX2) == ({"pmaddwd_256"} if fits else set())
    check(sketchtune.design_space(func, AVX2)[0].sample(0), 0, lambda sch: portable_kernel(sch, AVX2))


def test_constant_weights_are_packed_ahead_and_the_estimate_prefers_the_instruction():
    func = workloads.get("GMM", dtype="int8", m=64, n=256, k=256).with_attr("layout_free_buffers", [1])
    best = best_by_estimate(sketchtune.design_space(func, AVX2), Random(0))[0].schedule
    assert "pmaddwd_256" in best.func.script()
    assert sketchtune.builder.compile_func(best.func, AVX2).packed_bytes >= 256 * 256 * 2


def test_a_product_without_reuse_is_left_to_the_other_rules():
    assert used(workloads.get("DEP", dtype="int8"), AVX2) == used(workloads.get("GEMV", dtype="int8"), AVX2) == set()


@pytest.mark.parametrize(
    "intrinsic",
    [
        ({"i": 4, "j": 16}, ((4, 1), "i, 0"), ((1, 16), "0, j"), ((4, 16), "i, j"), "local"),
        ({"k": 2, "i": 4, "j": 3}, ((2, 4), "k, i"), ((3, 2), "j, k"), ((3, 4), "j, i")),
        ({"k": 8}, ((8,), "k"), ((8,), "k"), ((), "()")),
        ({"b": 2, "k": 4}, ((2, 4), "b, k"), ((4, 2), "k, b"), ((2,), "b")),
    ],
    ids=["outer product", "transposed", "dot", "batched"],
)
def test_a_registered_intrinsic_is_found_in_random_contractions(intrinsic):
    register(*intrinsic)
    tally = Counter()
    for seed in range(4):
        check_rule(seed, tally, ["float32", "float16"], "float32")
    assert tally["own"] >= 2


def test_a_registered_intrinsic_joins_the_other_sketches_and_replaces_none():
    func = workloads.get("DENSE", m=24, n=48, k=32)
    before = {sketch.name for sketch in sketchtune.design_space(func)}
    register({"i": 4, "j": 16}, ((4,), "i"), ((16,), "j"), ((4, 16), "i, j"))
    assert before < {sketch.name for sketch in sketchtune.design_space(func)}
    assert used(func, "cpu") == {"own"}
