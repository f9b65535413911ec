"""Products that leave a GPU idle unless their sum is split, and those whose weights are quantised or constant."""

import re
from random import Random

import pytest
from numpy.testing import assert_array_equal

import sketchtune
from harness import quantised
from sketchtune import Target, workloads
from sketchtune.builder import compile_func
from tests.builder.cuda import thin_sweep
from tests.builder.cuda.schedules import SM_90, build, on_device, sketches_with, whole_numbers


@pytest.mark.parametrize("number", [0, 1, 2, 4, 5])
def test_a_sampled_candidate_holds_its_instruction_and_equals_numpy(number):
    thin_sweep.check(number)


def test_the_guess_for_a_small_result_with_a_long_sum_fills_the_device_without_atomics():
    with pytest.warns(UserWarning, match="no working record"):
        func = workloads.get("GMM", m=64, n=64, k=65536, dtype="float16")
        code = sketchtune.compile(func, target=SM_90, database=None)._compiled
    assert len(code.launches) == 2 and code.launches[0].blocks >= SM_90.cores // 2
    assert "mma" in code.assembly and not re.search(r"\b(atom|red)\.", code.assembly)


def test_a_large_result_is_not_split():
    func = workloads.get("GMM", m=1024, n=1024, k=4096, dtype="float16")
    assert sketches_with(func, SM_90, "tensorize") and not sketches_with(func, SM_90, "tensorize", "rfactor")


def test_the_parts_of_one_row_take_no_memory_for_its_padding():
    code = compile_func((sch := thin_sweep.candidate(0)[0]).func, SM_90)
    (parts,) = [buffer for buffer in sch.func.root.allocs if buffer.name.endswith("_rf")]
    assert code.workspace_bytes * 16 <= parts.nbytes


def test_quantised_weights_reach_shared_memory_as_they_are_stored():
    sketch = sketchtune.design_space(quantised.program(1, 4096, 4096, "int4"), SM_90)[0]
    source = build(sketch.candidate(Random(0), {})).source
    assert re.search(r"copy_async<16>\(words_shared_, .*, words_,", source) and "Shared<unsigned char" in source


def test_a_split_sum_whose_length_has_a_range():
    func = workloads.get("GMM", m=range(1, 17), n=64, k=range(8, 2049, 8), dtype="float16")
    sketch = sketches_with(func, SM_90, "tensorize", "rfactor")[0]
    kernel = build(sketch.sample(0))
    for m, k in (1, 8), (13, 1096):
        a, b = whole_numbers(func.specialize(m=m, k=k))
        assert_array_equal(kernel.emulate(a, b), a.astype("float32") @ b)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(36))
def test_a_sampled_candidate_equals_numpy_on_the_device(number):
    sch, target, what, inputs, expected = thin_sweep.candidate(number, [Target("cuda")])
    assert_array_equal(on_device(sketchtune.build(sch, target), *inputs), expected, what)
