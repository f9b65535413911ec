"""Tensor cores in schedules written by hand, and in the rule's sketches of programs that are no built-in workload."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from sketchtune import Error, Schedule, Target, te, workloads
from sketchtune.analysis.launch import PIPELINE_STAGES, STORE_SLOTS, TMA_LOADS
from tests.builder.cuda.schedules import SM_90, build, sketches_with, whole_numbers

MMA, WGMMA = "mma_m16n16k16_f16_f16", "wgmma_m64n32k16_f16_f16"


def product(m, n, k, types=("float16", "float16", "float32"), epilogue=None):
    a, b = te.placeholder((m, k), types[0], "A"), te.placeholder((k, n), types[1], "B")
    r = te.reduce_axis((0, k), name="k")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r].astype(types[2]) * b[r, j].astype(types[2]), axis=r), name="C")
    return te.create_prim_func([a, b, *(epilogue(c) if epilogue else [c])])


def by_hand(name=MMA, *, shared=True, warps="threadIdx.y", tma=False, k=64, count=2):
    """So many warps or warpgroups a block, each with one instruction's tile."""
    rows, columns = (16, 16) if name == MMA else (64, 32)
    sch = Schedule(product(2 * count * rows, 2 * columns, k))
    out = sch.cache_write("C", 0, "wmma.accumulator" if name == MMA else "wgmma.accumulator")
    tiles = [sch.cache_read("C", position, "shared") for position in range(2 * shared)]
    fragments = [sch.cache_read("C", n, f"wmma.matrix_{x}") for n, x in enumerate("ab" * (name == MMA))]
    i, j, r = sch.get_loops("C")
    (i0, i1, i2), (j0, j1), (r0, r1) = (
        sch.split(i, [None, count, rows]),
        sch.split(j, [None, columns]),
        sch.split(r, [None, 16]),
    )
    sch.reorder(i0, j0, i1, r0, i2, j1, r1)
    sch.bind(sch.fuse(i0, j0), "blockIdx.x")
    sch.reverse_compute_at(out, i1)
    sch.bind(i1, warps)
    for copy in fragments + tiles:
        sch.compute_at(copy, r0)
    if tma:
        sch.annotate(r0, TMA_LOADS, 1)
        sch.annotate(r0, PIPELINE_STAGES, 3)
    sch.decompose_reduction("C", r0)
    sch.tensorize(i2, name)
    return sch


def tensor_sketches(func, target=SM_90):
    return sketches_with(func, target, "tensorize")


def needs_hopper(request):
    if request.node.get_closest_marker("gpu") and Target("cuda").arch != "sm_90":
        pytest.skip("needs an sm_90 device")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shared": False},
        {"name": WGMMA},
        {"name": WGMMA, "tma": True},
        {"name": WGMMA, "tma": True, "count": 5},
    ],
    ids=str,
)
def test_a_schedule_by_hand_gives_the_product(run, request, options):
    if "name" in options:
        needs_hopper(request)
    sch = by_hand(**options)
    a, b = whole_numbers(sch.func)
    assert_array_equal(run(sch, a, b), a.astype(float) @ b)


def test_a_tensorized_tree_still_means_its_serial_loops():
    sch = by_hand(WGMMA, tma=True)
    a, b = whole_numbers(sch.func)
    assert_array_equal(sketchtune.evaluate(sketchtune.parse(sch.func.script()), a, b), a.astype(float) @ b)


def test_bias_residual_relu_and_a_cast_are_fused_into_the_one_kernel(run, request):
    def epilogue(c):
        bias, skip = te.placeholder((40,), name="bias"), te.placeholder(c.shape, name="skip")
        shifted = te.compute(c.shape, lambda i, j: c[i, j] + bias[j] + skip[i, j], "shifted")
        return [bias, skip, te.compute((40, 70), lambda j, i: te.max(shifted[i, j], 0).astype("float16"), "out")]

    needs_hopper(request)
    func = product(70, 40, 96, epilogue=epilogue)
    a, b, bias, skip = inputs = whole_numbers(func)
    sketches = tensor_sketches(func)
    for sch in (sketches[0].sample(0), sketches[-1].sample(0)):
        assert build(sch).source.count("__global__") == 1
        assert_array_equal(run(sch, *inputs), np.maximum(a.astype(float) @ b + bias + skip, 0).T)


@pytest.mark.parametrize("types", [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8")], ids="-".join)
def test_bytes_are_exact_at_their_extremes(run, request, types):
    needs_hopper(request)
    func, rng = product(64, 48, 320, (*types, "int32")), np.random.default_rng(0)
    a, b = (
        rng.choice([np.iinfo(p.dtype).min, np.iinfo(p.dtype).max], p.shape).astype(p.dtype) for p in func.params[:2]
    )
    assert_array_equal(run(tensor_sketches(func)[0].sample(0), a, b), a.astype(int) @ b)


@pytest.mark.parametrize("batch", ["abc", "abcd"])
def test_tma_is_offered_for_as_many_dimensions_as_it_has(run, request, batch):
    needs_hopper(request)
    shapes = [(2,) * len(batch) + matrix for matrix in ((16, 256), (256, 16))]
    func = workloads.einsum(f"{batch}ik,{batch}kj->{batch}ij", *shapes, dtype="float16", accumulate="float32")
    a, b = whole_numbers(func)
    sketch = max(tensor_sketches(func), key=lambda sketch: TMA_LOADS in str(sketch.apply({}).trace))
    assert (TMA_LOADS in str(sketch.apply({}).trace)) == (len(batch) <= 3)
    assert_array_equal(run(sketch.sample(0), a, b), a.astype(float) @ b)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_tma_writes_results_of_any_width_up_to_their_edges(run, request, dtype):
    needs_hopper(request)
    func = product(330, 224, 96, epilogue=lambda c: [te.compute(c.shape, lambda i, j: (c[i, j] / 8).astype(dtype))])
    a, b = whole_numbers(func)
    sketch = tensor_sketches(func, Target("cuda", arch="sm_90", cores=1))[0]
    sch = next(sch for sch in map(sketch.sample, range(20)) if "tma_store" in build(sch).source)
    assert_array_equal(run(sch, a, b), (a.astype("float32") @ b / 8).astype(dtype))


@pytest.mark.parametrize("columns", [60, 61])
def test_tma_writes_no_row_that_it_would_round_up_into_the_gap_behind_it(columns):
    declared = f'C: T.Buffer((128, {columns}), "float32"'
    func = sketchtune.parse(product(128, columns, 256).script().replace(declared, f"{declared}, strides=(64, 1)"))
    sch = next(sketch for sketch in tensor_sketches(func) if "wgmma" in str(sketch)).sample(0)
    sch.annotate(sch.get_loops(sch.get_child_blocks("root")[-1])[-1], STORE_SLOTS, 2)
    kernel, (a, b) = build(sch), whole_numbers(func)
    assert ("tma_store" in kernel.source) == (columns == 60)
    assert_array_equal(kernel.emulate(a, b), a.astype(float) @ b)


def test_padding_does_not_spread_an_infinity(run, request):
    needs_hopper(request)
    func = product(20, 24, 40)
    a, b = (np.abs(array) for array in whole_numbers(func))
    a[3, 39] = np.inf
    assert_array_equal(run(tensor_sketches(func)[0].sample(0), a, b), a.astype(float) @ b)


@pytest.mark.parametrize(
    ("arch", "dtype", "names"),
    [
        ("sm_75", "float16", set()),
        ("sm_80", "float16", {"mma"}),
        ("sm_90", "float16", {"mma", "wgmma"}),
        ("sm_100", "bfloat16", {"mma"}),
        ("sm_90", "float32", set()),
    ],
)
def test_the_space_holds_only_what_the_target_has(arch, dtype, names):
    sketches = tensor_sketches(product(512, 512, 512, (dtype, dtype, "float32")), Target("cuda", arch=arch))
    assert {"wgmma" if "wgmma_" in str(sketch.apply({}).trace) else "mma" for sketch in sketches} == names


@pytest.mark.parametrize(
    ("options", "arch", "message"),
    [
        ({}, "sm_75", "needs the feature sm_80"),
        ({"name": WGMMA}, "sm_100", "needs the feature sm_90a"),
        ({"warps": "threadIdx.x"}, "sm_90", "bind warps to threadIdx.y"),
        ({"tma": True}, "sm_90", "TMA cannot feed loop k_0: it must hold copies .* and then wgmma"),
        ({"name": WGMMA, "tma": True, "count": 8}, "sm_90", "room for one more warp, within 1,024 threads"),
    ],
)
def test_what_cannot_be_built_is_refused_with_its_cause(options, arch, message):
    with pytest.raises(Error, match=message):
        build(by_hand(**options), Target("cuda", arch=arch))


FRAGMENT = """
def main(A: T.Buffer((16, 16), "float32"), B: T.Buffer((16, 16), "float32")):
    for b in T.thread_binding(1, thread="blockIdx.x"):
        F = T.alloc_buffer((16, 16), scope="wmma.accumulator")
        L = T.alloc_buffer(16, scope="local")
        R = T.alloc_buffer(16, scope="wmma.accumulator")
        for j in range(16): L[j] = A[0, j]
        for i, j in T.grid(16, 16): F[i, j] = A[i, j]
        %s
"""
ROW_SUMS = "for i in range(16): R[i] = 1.0\n        for i, j in T.grid(16, 13): R[i] += F[i, j]\n        "


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("for j, i in T.grid(16, 16): B[j, i] = F[i, j] * 2", lambda a: 2 * a.T),
        ("for i, j in T.grid(5, 11): B[i, j] = F[i, j]", lambda a: np.pad(a[:5, :11], [(0, 11), (0, 5)])),
        ("for j in range(16): B[7, j] = F[0, j]", lambda a: np.pad(a[:1], [(7, 8), (0, 0)])),
        (
            ROW_SUMS + "for i, j in T.grid(16, 16): B[i, j] = F[i, j] - R[i]",
            lambda a: a - 1 - a[:, :13].sum(1)[:, None],
        ),
        (ROW_SUMS + "for i in range(16): B[i, i] = R[i]", lambda a: np.diag(1 + a[:, :13].sum(1))),
    ],
)
def test_ordinary_loops_over_a_fragment_are_shared_out_among_the_lanes(run, use, expected):
    a = np.arange(1, 257, dtype="float32").reshape(16, 16)
    assert_array_equal(run(FRAGMENT % use, a), expected(a))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("for i, j in T.grid(16, 16): B[i, j] = F[i, j] + F[j, i]", "cannot share out a use of the fragment F"),
        ("for i, j in T.grid(16, 16): B[i, 0] = F[i, j]", "cannot share out"),
        (ROW_SUMS + "for i, j in T.grid(16, 16): B[i, j] = F[i, j] + R[j]", "cannot share out a use of the fragment R"),
        ("for i, j in T.grid(16, 16): R[i] = F[i, j]\n        for i in range(16): B[i, 0] = R[i]", "cannot share out"),
        ("for i, j in T.grid(15, 16): B[i, j] = F[i + 1, j]", "cannot share out"),
        ("for i, j in T.grid(16, 16): B[i, j] = F[i, j] + L[j]", "L is local to one thread"),
        ('for i in T.thread_binding(16, thread="threadIdx.y"): B[i, 0] = F[i, 0]', "F would pass between warps"),
    ],
)
def test_a_use_that_needs_another_lanes_registers_is_refused(use, message):
    with pytest.raises(Error, match=message):
        build(FRAGMENT % use)


def test_a_users_intrinsic_is_found_and_run_by_each_thread(run, monkeypatch):
    monkeypatch.setattr("sketchtune.schedule.intrinsics._REGISTRY", {})
    head = 'def f(A: T.Buffer((4, 1), "float32"), B: T.Buffer((1, 2), "float32"), C: T.Buffer((4, 2), "float32")):\n'
    bodies = (
        f"    for {loops}: C[i, j] += A[i, 0] * B[0, j]" for loops in ("i, j in T.grid(4, 2)", "j, i in T.grid(2, 4)")
    )
    sketchtune.TensorIntrin.register("outer", *(sketchtune.parse(head + body) for body in bodies))
    func = product(13, 9, 7, ("float32",) * 3)
    a, b = whole_numbers(func)
    assert_array_equal(run(tensor_sketches(func)[0].sample(0), a, b), a @ b)
