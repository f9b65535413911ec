"""Kernels and the runner on a GPU. Without one, test_without_gpu.py runs these on a stand-in."""

import math
import weakref
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from harness import attention
from harness.formulas import example
from sketchtune import Error, Target, workloads
from sketchtune.runner.bench import Bench
from sketchtune.runner.gpu import require_gpu
from sketchtune.runner.local import LocalRunner
from sketchtune.runtime.cuda.device import Program
from sketchtune.target.cuda import CUDA_ARCHS, cupy
from sketchtune.verify.check import Check
from tests.builder.cuda.schedules import build, doubling, in_tiles, matmul, on_device, whole_numbers
from tests.runtime.cuda.kernels import by_tma
from tests.tensors import IS_COPIED, READ_ONLY, Negated, Tensor, Unversioned

pytestmark = pytest.mark.gpu

# NVRTC deletes a loop that only reads a local variable, even a volatile one.
HANG = "\n#ifdef __CUDACC__\nwhile (clock64() >= 0) {}\n#endif\nfor (volatile int i = 0; i < 1;) {}"


@pytest.fixture(scope="module")
def kernel():
    return build(matmul(32, 32, 32, stages=2), Target("cuda"))


@pytest.fixture
def arrays(kernel):
    a, b = whole_numbers(kernel.func)
    return cupy().asarray(a), cupy().asarray(b), cupy().asarray(np.zeros_like(a)), a @ b


def test_the_target_is_read_from_the_device():
    target, found = Target("cuda"), cupy().cuda.runtime.getDeviceProperties(0)
    assert (target.model, target.cores) == (found["name"].decode(), found["multiProcessorCount"])
    assert target.arch.startswith(f"sm_{found['major']}") and Target.from_json(target.as_json()) == target


def test_outputs_are_allocated_or_written_in_place_through_dlpack_on_the_current_stream(kernel, arrays):
    a, b, c, expected = arrays
    assert_array_equal(kernel(a, B=b).get(), expected)
    with cupy().cuda.Stream() as stream:
        assert kernel(Tensor(a), b, result := Tensor(c)) is result
        stream.synchronize()
    assert_array_equal(c.get(), expected)
    assert kernel.time(a, b, repeats=2) > 0


def test_an_input_may_be_read_only_or_older_than_dlpack_1(kernel, arrays):
    a, b, _, expected = arrays
    assert_array_equal(kernel(Tensor(a, READ_ONLY), Unversioned(b)).get(), expected)


def call_on_a_temporary(kernel, a, b):
    """A weak reference to the temporary, and an event from before the call."""
    temporary, before = a.copy(), cupy().cuda.Event()
    before.record()
    kernel(Tensor(temporary), b)
    return weakref.ref(temporary), before


def test_a_tensor_lives_until_the_work_on_it_is_done(kernel, arrays):
    a, b, *_ = arrays
    alive, before = call_on_a_temporary(kernel, a, b)
    assert alive() is not None
    kernel(a, b)
    assert alive() is not None or before.done
    cupy().cuda.runtime.deviceSynchronize()
    kernel(a, b)
    assert alive() is None


def test_a_call_waits_for_earlier_ones_rather_than_hold_too_much(kernel, arrays, monkeypatch):
    a, b, *_ = arrays
    monkeypatch.setattr("sketchtune.runtime.cuda.borrowed.MOST_HELD_BYTES", a.nbytes)
    (first, before), (second, _) = (call_on_a_temporary(kernel, a, b) for _ in range(2))
    assert first() is None and before.done and second() is not None


def test_a_call_on_tensors_can_be_captured_in_a_graph(kernel, arrays):
    a, b, c, expected = arrays
    kernel(Tensor(a), b)
    with cupy().cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kernel(Tensor(a), b, c)
        graph = stream.end_capture()
    graph.launch()
    assert_array_equal(c.get(), expected)


def test_a_weight_from_the_device_or_the_host_can_be_bound(kernel, arrays):
    a, b, c, expected = arrays
    kernels = kernel.bind(B=Tensor(b)), kernel.bind(B=b.get())
    b[...] = c
    for bound in kernels:
        assert_array_equal(bound(a).get(), expected)


def test_strided_inputs_and_misaligned_arrays_give_the_right_result(kernel, arrays):
    a, b, _, expected = arrays
    memory = cupy().asarray(np.zeros(1 + 32 * 32, "float32"))
    odd = cupy().ndarray((32, 32), "float32", memory.data + 4)
    kernel(a[::-1], b, odd)
    assert_array_equal(odd.get(), expected[::-1])
    assert_array_equal(kernel(odd, b).get(), expected[::-1] @ b.get())


def test_dynamic_shared_memory_scalars_and_a_workspace_reach_the_kernels():
    sch = matmul(32, 32, 448, depth=224)
    a, b = whole_numbers(sch.func)
    assert_array_equal(on_device(build(sch, Target("cuda")), a, b), a @ b)
    chain = build("""
def main(A: T.Buffer(8, "float32"), alpha: T.int32, B: T.Buffer(9, "float32")):
    P = T.alloc_buffer(8)
    Q = T.alloc_buffer(8)
    for t in T.thread_binding(8, thread="threadIdx.x"): P[t] = A[t] * alpha
    for t in T.thread_binding(8, thread="threadIdx.x"): Q[t] = P[7 - t]
    for t in T.thread_binding(8, thread="threadIdx.x"): B[t] = P[t] - 2 * Q[t]
""", Target("cuda"))  # fmt: skip
    assert_array_equal(on_device(chain, x := np.arange(8, dtype="float32"), 3), [*(3 * x - 6 * x[::-1]), 0])


def test_tma_reads_the_arrays_of_each_call():
    kernel = by_tma()
    a, b = whole_numbers(kernel.func)
    pairs = [(x, y, cupy().asarray(x), cupy().asarray(y)) for x, y in ((a, b), (-a, b[:, ::-1].copy()))]
    for x, y, *on_card in pairs:
        assert_array_equal(kernel(*on_card).get(), x.astype("float32") @ y)


def test_a_bad_argument_is_named(kernel, arrays):
    a, b, c, expected = arrays
    for args, message in [
        ((expected, b), r"argument A is a ndarray on the host.*cupy\.asarray"),
        ((a, b[1:]), "argument B has shape"),
        ((a, cupy().asarray(expected.astype(float))), "argument B has dtype float64"),
        ((a, b, c[::-1]), "argument C has strides"),
        ((a, b, Tensor(c, READ_ONLY)), "argument C is read-only"),
        ((a, b, Tensor(c, IS_COPIED)), "argument C is read-only or is shared only as a copy"),
        ((a, b, Unversioned(c)), "argument C is read-only.*DLPack 1.0"),
        ((Negated(a), b), "argument A has its negative bit set"),
        ((a, b, b), "argument C is written, and overlaps argument B"),
    ]:
        with pytest.raises(Error, match=message):
            kernel(*args)


def test_an_array_on_another_device_is_named(kernel, arrays):
    runtime = cupy().cuda.runtime
    if runtime.getDeviceCount() < 2:
        pytest.skip("there is only one GPU")
    runtime.setDevice(1)
    try:
        with pytest.raises(Error, match="argument A is on device 0, and the current device is 1"):
            kernel(*arrays[:2])
    finally:
        runtime.setDevice(0)


def test_code_for_another_device_or_a_workload_too_large_is_refused_at_once(arrays):
    other = Target("cuda", arch=next(arch for arch in reversed(CUDA_ARCHS) if arch[:-1] != Target("cuda").arch[:-1]))
    with pytest.raises(Error, match=f"code for {other.arch} cannot run on device 0"):
        build(matmul(32, 32, 32), other)(*arrays[:2])
    with pytest.raises(Error, match=f"code for {other.arch} cannot run on device 0"):
        sketchtune.tune(workloads.get("GMM"), target=other, database=None)
    with pytest.raises(Error, match=r"arrays of GMM take 3,072\.0 GiB, and the .* has .* GiB free"):
        sketchtune.tune(workloads.get("GMM", m=2**19, n=2**19, k=2**19), target="cuda", database=None)


def test_tuning_gives_a_kernel_that_is_right_and_is_found_again(tmp_path):
    func, database = workloads.get("SFM", m=8, n=64), tmp_path / "gpu.db"
    result = sketchtune.tune(func, target="cuda", trials=3, seed=0, database=database, progress=False)
    with sketchtune.Database(database) as db:
        assert [record.error for record in db.records(func)] == [None] * 3
    inputs, expected = example("SFM", m=8, n=64)
    np.testing.assert_allclose(on_device(result.kernel, *inputs), expected, rtol=1e-5)
    assert sketchtune.compile(func, target="cuda", database=database).source == result.kernel.source


def test_a_wrong_kernel_an_illegal_access_and_a_hang_cost_one_trial_each(capfd):
    sch, target = matmul(32, 32, 32), Target("cuda")
    code = build(sch, target)._compiled

    def trial(statement, limit=30):
        edited = replace(code, source=f"{code.source.rstrip().removesuffix('}')} {statement} }}")
        return runner._run(Bench.trial, sch.trace, edited.for_measuring(), limit, None, deadline=math.inf)

    with LocalRunner(sch.original, target, cold_cache=True) as runner:
        assert trial("__syncthreads(); if (thread_ == 0) C_[33] = 0.5f;").error.startswith("mismatch: C[1, 1] is 0.5")
        assert trial("C_[1LL << 44] = 0;").error.startswith("crash: ")
        assert trial(HANG, 0.5).error.startswith("timeout: ")
        assert trial("").latency > 0
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("array", "offset", "message"),
    [(2, 33, "C[1, 1] is"), (0, 5, "the input A was changed"), (2, 1024, "past the end of C"), (1, -1, "start of B")],
)
def test_results_that_passed_are_not_fetched_again_but_any_other_byte_shows(
    kernel, monkeypatch, array, offset, message
):
    jobs = Bench(kernel.func, Target("cuda"), gpu=require_gpu(kernel.func, Target("cuda")))
    jobs.prepare()
    assert jobs.trial(kernel._compiled, None, None).latency > 0
    check, stray = jobs.checks[0], np.array(0.5, "float32")
    with monkeypatch.context() as patch:
        patch.delattr(Check, "mistake")
        assert jobs.device.mistake(check) is None
    (jobs.device.pointer(check.arrays[array]) + 4 * offset).copy_from_host(stray.ctypes.data, 4)
    assert message in jobs.device.mistake(check)


def test_an_array_that_is_updated_in_place_is_restored_for_each_call():
    func = sketchtune.parse("""
def main(A: T.Buffer((4, 8), "float32", strides=(9, 1)), alpha: T.float32):
    for i in T.thread_binding(4, thread="blockIdx.x"):
        for j in T.thread_binding(8, thread="threadIdx.x"): A[i, j] = A[i, j] * alpha + 1
""")
    record = sketchtune.measure(func, target="cuda", database=None)
    assert record.error is None and record.latency > 0


def test_an_index_from_data_that_is_out_of_range_is_an_error_and_the_next_call_is_right():
    pick = build("""
def main(A: T.Buffer(5, "float32"), I: T.Buffer(4, "int32"), B: T.Buffer(4, "float32")):
    for t in T.thread_binding(4, thread="threadIdx.x"): B[t] = A[I[t]]
""", Target("cuda"))  # fmt: skip
    table = np.arange(10, 15, dtype="float32")
    with pytest.raises(Error, match="an index into A is out of bounds"):
        on_device(pick, table, np.array([0, 1, 5, 2], "int32"))
    assert_array_equal(on_device(pick, table, np.array([4, 0, 1, 2], "int32")), [14, 10, 11, 12])


def test_a_kernel_with_ranges_is_called_and_checked_at_several_sizes(tmp_path):
    sch = in_tiles(doubling(range(10), range(4, 41, 4)))
    kernel = build(sch, Target("cuda"))
    for shape in (9, 40), (0, 4), (3, 12):
        a = np.random.default_rng(0).random(shape, np.float32)
        assert_array_equal(on_device(kernel, a), a * 2)
    assert sketchtune.measure(sch, target="cuda", database=tmp_path / "ranges.db").error is None


@pytest.mark.parametrize("style", ["late", "softmax", "wide"])
def test_fused_attention_passes_the_check(style, tmp_path):
    sch = sketchtune.Schedule(attention.program(attention.CAUSAL, 45, heads=1, dim=16, style=style))
    sch.fuse_attention("top", "mma", keys=32)
    assert sketchtune.measure(sch, target="cuda", database=tmp_path / "attention.db").error is None


PACKS = """
def main(A: T.Buffer(8), W: T.Buffer(8), B: T.Buffer(8)):
    T.func_attr({"layout_free_buffers": [1]})
    P = T.alloc_buffer(8)
    Q = T.alloc_buffer(8)
    for t in T.thread_binding(8, thread="threadIdx.x"): P[t] = W[7 - t]
    for t in T.thread_binding(8, thread="threadIdx.x"): Q[t] = A[t] * P[t]
    for t in T.thread_binding(8, thread="threadIdx.x"): B[t] = Q[7 - t] + P[t]
"""


def test_bound_weights_are_packed_once_and_others_in_each_call(monkeypatch, tmp_path):
    kernel, launched, queue = build(PACKS, Target("cuda")), [], Program._queue
    monkeypatch.setattr(Program, "_queue", lambda self, *args: (launched.append(args[0].prepares), queue(self, *args)))
    a, w = whole_numbers(kernel.func)
    bound = kernel.bind(W=w)
    for result in on_device(bound, a), on_device(bound, a), on_device(kernel, a, w), bound.emulate(a):
        assert_array_equal(result, a[::-1] * w + w[::-1])
    assert launched == [True, False, False, False, False, True, False, False]
    assert sketchtune.measure(kernel.func, target="cuda", database=tmp_path / "packs.db").error is None
