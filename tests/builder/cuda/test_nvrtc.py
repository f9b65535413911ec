import pickle
import re
import sys

import pytest

from sketchtune import Error, Schedule, Target
from sketchtune.builder import compile_func
from sketchtune.builder.cuda.nvrtc import compile_source
from sketchtune.runner import building
from sketchtune.runner.building import key_of
from tests.builder.cuda.schedules import SM_90, build, matmul, row_reduction


def test_the_device_gets_the_instructions_that_were_meant():
    plain, pipelined = (compile_func(matmul(stages=stages).func, SM_90).cubin for stages in (None, 2))
    assert re.search(r"ld\.global\.nc\.v[24]", plain.ptx) and re.search(r"st\.global\.v[24]", plain.ptx)
    assert ".local" not in plain.ptx and 16 < plain.registers < 128 and plain.spilled_bytes == 0
    assert "cp.async.cg.shared.global" in pipelined.ptx and pipelined.code.startswith(b"\x7fELF")
    assert "shfl.sync.down" in compile_func(row_reduction(4, 100, 11).func, "cuda:arch=sm_75").assembly


@pytest.mark.parametrize("arch", ["sm_87", "sm_110"])
def test_a_kernel_compiles_for_a_jetson(arch):
    cubin = compile_func(matmul(stages=2).func, Target("cuda", arch=arch)).cubin
    assert f".target {arch}" in cubin.ptx and "cp.async" in cubin.ptx


def test_a_candidate_that_spills_heavily_is_not_measured():
    sch = Schedule(row_reduction(1024 * 250, 1000, 1).original)
    write = sch.cache_write("R", 0, "local")
    i, k = sch.get_loops("R")
    tile, thread, own = sch.split(i, [None, 1024, 250])
    sch.reorder(tile, thread, k, own)
    sch.bind(thread, "threadIdx.x")
    sch.reverse_compute_at(write, thread)
    sch.decompose_reduction("R", k)
    verdict, *_ = building.build(pickle.dumps(sch.original), SM_90, key_of(sch.trace), None)
    assert re.match(r"build: each thread spills [\d,]+ bytes beyond its \d\d registers", verdict.error)


def test_a_source_that_does_not_compile_gives_the_compiler_s_reason():
    with pytest.raises(Error, match=r'sm_80: .*"oops" is undefined'):
        compile_source('extern "C" __global__ void f() { oops(); }', "sm_80")


def test_the_source_needs_no_nvrtc_and_the_cubin_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    kernel = build(matmul(), Target("cuda", arch="sm_80"))
    assert "__global__" in kernel.source
    with pytest.raises(Error, match=r"NVRTC.*pip install cupy-cuda13x"):
        kernel._compiled.for_measuring()
