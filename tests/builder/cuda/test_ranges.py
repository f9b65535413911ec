"""Kernels whose sizes are known only at the call."""

import ctypes
import pickle
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from sketchtune import Error, Target, te, workloads
from sketchtune.builder import compile_func
from sketchtune.runtime.kernel import Kernel
from sketchtune.schedule.schedule import replayed
from sketchtune.schedule.variants import joined, up_to
from tests.builder.cuda import range_sweep
from tests.builder.cuda.schedules import SM_90, build, doubling, in_tiles

# Notes the grid and the block of each launch, in place of the CUDA runtime's function.
RECORDER = """
#include <cuda_runtime.h>
extern "C" {
int launched[2];
cudaError_t __wrap_cudaLaunchKernel(const void *, dim3 grid, dim3 block, void **, size_t, cudaStream_t) {
  launched[0] = grid.x, launched[1] = block.x;
  return cudaSuccess;
}
}
"""


@pytest.fixture(scope="module")
def with_variant():
    func = doubling(range(65), range(4, 257, 4))
    trace = joined(func, in_tiles(func).trace, [((8, 32), in_tiles(up_to(func, (8, 32)), threads=2).trace)])
    return Kernel(func, compile_func(replayed(func, trace).func, SM_90), trace=trace)


@pytest.mark.parametrize("number", [0, 2, 3, 4, 14])
def test_a_sampled_candidate_matches_numpy_at_both_ends_and_between(number):
    range_sweep.check(number)


@pytest.mark.parametrize(
    ("sizes", "launches"),
    [
        ((0, 4), []),
        ((1, 4), [(1, 2)]),
        ((8, 32), [(8, 2)]),
        ((9, 32), [(3, 8)]),
        ((8, 36), [(4, 8)]),
        ((64, 256), [(128, 8)]),
    ],
)
def test_a_call_launches_the_live_blocks_of_the_first_variant_that_holds_it(with_variant, sizes, launches):
    assert [(each.blocks, each.threads) for each in with_variant._compiled.launches_at(sizes)] == launches
    a = np.random.default_rng(0).random(sizes, np.float32)
    assert_array_equal(with_variant.emulate(a), a * 2)


def test_code_and_kernels_can_be_pickled(with_variant):
    code = with_variant._compiled
    assert pickle.loads(pickle.dumps(code)).launches_at((9, 100)) == code.launches_at((9, 100))
    assert pickle.loads(pickle.dumps(with_variant)).source == code.source


@pytest.mark.parametrize(("columns", "in_vectors"), [(range(4, 65, 4), True), (range(1, 65), False), (64, True)])
def test_rows_move_in_vectors_only_if_every_size_aligns_them(run, columns, in_vectors):
    sch = in_tiles(doubling(range(1, 10), columns))
    assert ("load_vector" in build(sch).source) == in_vectors
    a = np.random.default_rng(0).random((7, columns if isinstance(columns, int) else columns[-2]), np.float32)
    assert_array_equal(run(sch, a), a * 2)


def test_the_emulator_checks_an_access_against_the_size_of_the_call():
    kernel = build(in_tiles(doubling(range(1, 10), 32)))
    code = replace(kernel._compiled, source=kernel.source.replace("= m_given", "= 9"))
    with pytest.raises(Error, match=r"out of bounds: element .* of a global buffer of 96"):
        Kernel(kernel.func, code).emulate(np.ones((3, 32), "float32"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_sum_on_tensor_cores_takes_only_the_trips_that_its_size_needs(arch):
    target = Target("cuda", arch=arch)
    func = workloads.get("GMM", m=2048, n=2048, k=range(8, 4097, 8), dtype="float16")
    source = build(sketchtune.design_space(func, target)[0].sample(0), target).source
    assert "_end_" in source and ("mma_sync" if arch == "sm_80" else "tma_load") in source


def test_a_sum_of_no_terms_is_zero_on_tensor_cores():
    a, b = te.placeholder((128, k := te.var("k")), "float16"), te.placeholder((k, 128), "float16")
    r = te.reduce_axis((0, k))
    c = te.compute((128, 128), lambda i, j: te.sum(a[i, r].astype("float32") * b[r, j].astype("float32"), r))
    func = te.create_prim_func([a, b, c]).specialize(k=range(0, 257, 8))
    kernel = build(sketchtune.design_space(func, SM_90)[0].sample(0))
    for k in 0, 72:
        assert_array_equal(kernel.emulate(np.ones((128, k), "float16"), np.ones((k, 128), "float16")), k)
    assert "mma" in kernel.source


@pytest.mark.gpu
@pytest.mark.parametrize("case", range(len(range_sweep.CASES)))
def test_a_guess_passes_its_check_at_the_edges_on_the_device(case, tmp_path):
    name, sizes = range_sweep.CASES[case]
    sch = sketchtune.design_space(workloads.get(name, **sizes), "cuda")[0].sample(case)
    assert sketchtune.measure(sch, target="cuda", database=tmp_path / "ranges.db").error is None


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_an_export_works_out_the_same_launches_and_refuses_other_sizes(with_variant, tmp_path):
    code, header = with_variant.export(tmp_path / "twice.cu")
    assert "int twice(const float *A_, float *B_, int64_t m_, int64_t n_);" in header.read_text()
    code.write_text(code.read_text() + RECORDER)
    options = "-arch=sm_90", "-Werror=all-warnings", "-shared", "-Xcompiler=-fPIC", "-Xlinker=--wrap=cudaLaunchKernel"
    subprocess.run(["nvcc", *options, code, "-o", tmp_path / "twice.so"], check=True)
    library = ctypes.CDLL(tmp_path / "twice.so")
    library.twice.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 2
    launched = (ctypes.c_int * 2).in_dll(library, "launched")

    def call(*sizes):
        launched[:] = 0, 0
        return library.twice(256, 512, *sizes), *launched

    assert [call(8, 32), call(9, 32), call(0, 4)] == [(0, 8, 2), (0, 3, 8), (0, 0, 0)]
    assert {call(65, 4), call(-1, 4), call(1, 6), call(1, 0)} == {(-2, 0, 0)}
