import ctypes
import pickle
import re
import shutil
import subprocess
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from sketchtune import Error, Schedule, Target, TensorIntrin, workloads
from sketchtune.ir.instructions import INSTRUCTIONS
from sketchtune.target import host_runs
from tests.dot_products import DECLARATION, inner_loops, portable_kernel, x86

TARGETS = {
    "x86-64-v2": Target(arch="x86-64-v2"),
    "avx2": Target(arch="x86-64-v3"),
    "avx512bw": Target(arch="x86-64-v4"),
    "avxvnni": Target(arch="x86-64-v3", extensions="avxvnni"),
    "avx512vnni": Target(arch="x86-64-v4", extensions="avx512vnni"),
    "dotprod": Target(arch="aarch64", extensions="dotprod"),
}


def extremes(types, m, n, k):
    """The first row and column are all at their least, and the second at their greatest."""
    rng, arrays = np.random.default_rng(0), []
    for ends, count in zip(map(np.iinfo, types), (m, n)):
        array = rng.integers(ends.min, ends.max, (count, k), ends.dtype, endpoint=True)
        array[0], array[1] = ends.min, ends.max
        arrays.append(array)
    return arrays[0], arrays[1].T.copy()


def by_hand(name):
    """On operands that are not packed, so that the terms of a lane lie apart."""
    pattern = INSTRUCTIONS[name].pattern
    a, b = extremes((pattern.a.dtype, pattern.b.dtype), 3, 32, 12)
    sch = Schedule(workloads.einsum("ik,jk->ij", a, b.T, accumulate="int32"))
    _, j, k = sch.get_loops("out")
    (j0, j1), (k0, k1) = sch.split(j, [None, pattern.size("n")]), sch.split(k, [None, pattern.size("k")])
    sch.reorder(j0, k0, j1, k1)
    sch.tensorize(j1, name)
    return sch, a, b


@x86
@pytest.mark.parametrize("name", [name for name in INSTRUCTIONS if "dot" not in name and "mma" not in name])
def test_each_x86_instruction_is_exact_at_the_extremes(name):
    (sch, a, b), target = by_hand(name), TARGETS[INSTRUCTIONS[name].requires[0]]
    assert DECLARATION.search(sketchtune.build(sch, target).source)
    assert_array_equal(portable_kernel(sch, target)(a, b.T), a.astype("int32") @ b)


@pytest.mark.parametrize(
    ("feature", "mnemonic", "count"),
    [("avx2", "vpmaddwd", 10), ("avxvnni", "vpdpbusd", 12), ("avx512vnni", "vpdpbusd", 20), ("dotprod", "sdot", 20)],
)
def test_the_inner_loop_is_a_tile_of_the_instruction_and_spills_nothing(feature, mnemonic, count):
    target = TARGETS[feature]
    sch = sketchtune.design_space(workloads.get("GMM", dtype="int8", m=960, n=960, k=960), target)[0].candidate(
        Random(0), {}
    )
    (loop,) = inner_loops(sketchtune.build(sch, target).assembly, mnemonic)
    assert sum(mnemonic in line for line in loop) >= count
    assert not [line for line in loop if re.search(r"\b(r?sp|st[rp])\b|mm\d+, \S*\(", line)]


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")), reason="needs QEMU and a cross gcc"
)
@pytest.mark.parametrize("types", [("int8", "int8"), ("uint8", "uint8"), ("uint8", "int8")])
def test_arm_dot_products_are_exact_under_qemu_and_refused_by_a_core_without_them(types, tmp_path):
    a, b = extremes(types, 67, 75, 131)
    func, target = workloads.einsum("ik,kj->ij", a, b, accumulate="int32"), TARGETS["dotprod"]
    kernel = sketchtune.build(sketchtune.design_space(func, target)[0].sample(0), target)
    assert "dot\t" in kernel.assembly
    kernel.export(tmp_path / "product.o", "product")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "product.h"
        int main(void) {
            static char a[67 * 131], b[131 * 75];
            static int32_t c[67 * 75];
            fread(a, sizeof a, 1, stdin), fread(b, sizeof b, 1, stdin);
            int status = product((void *)a, (void *)b, c);
            fwrite(c, sizeof c, 1, stdout);
            return status;
        }""")
    link = ["aarch64-linux-gnu-gcc", "-static", "main.c", "product.o", "-lm", "-pthread"]
    subprocess.run(link, cwd=tmp_path, check=True)
    new, old = (
        subprocess.run(["qemu-aarch64", "-cpu", cpu, tmp_path / "a.out"], input=a.tobytes() + b.tobytes(), stdout=-1)
        for cpu in ("neoverse-n1", "cortex-a72")
    )
    assert (new.returncode, old.returncode) == (0, 1)
    assert_array_equal(np.frombuffer(new.stdout, "int32").reshape(67, 75), a.astype("int32") @ b)


@x86
@pytest.mark.skipif(not shutil.which("cc"), reason="a shared library needs a linker")
@pytest.mark.parametrize("name", ["vpdpbusd_256", "vpdpbusd_512"])
def test_pickles_and_exports_run_only_where_the_processor_has_the_extension(name, tmp_path):
    (sch, a, b), target = by_hand(name), TARGETS[INSTRUCTIONS[name].requires[0]]
    kernel, rows, out = pickle.loads(pickle.dumps(sketchtune.build(sch, target))), b.T.copy(), np.zeros((3, 32), "i4")
    library, _ = kernel.export(tmp_path / "product.so", "product")
    assert ctypes.CDLL(str(library)).product(a.ctypes, rows.ctypes, out.ctypes) == (0 if host_runs(target) else 1)
    if host_runs(target):
        assert_array_equal([out, kernel(a, rows)], [a.astype("int32") @ b] * 2)
    else:
        with pytest.raises(Error, match=f"built for {re.escape(target.instruction_set)}"):
            kernel(a, rows)


def test_an_instruction_that_the_target_lacks_is_an_error_that_names_the_feature():
    with pytest.raises(Error, match="needs the feature avx512vnni"):
        sketchtune.build(by_hand("vpdpbusd_512")[0], "cpu:arch=x86-64-v4")


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ("pmaddwd_256", "but it has loop j of 32 iterations where the description has loop n of 8"),
        ("sdot_128", "needs the feature dotprod"),
        ("fast", "which is unknown"),
        ([1], "which is unknown"),
    ],
)
def test_an_annotation_on_other_loops_is_an_error(claim, message):
    sch = Schedule(by_hand("pmaddwd_256")[0].original)
    sch.annotate(sch.get_loops("out")[1], "sketchtune.instruction", claim)
    with pytest.raises(Error, match=f"annotated as the instruction.*{message}"):
        sketchtune.build(sch, "cpu:arch=x86-64-v3")


def test_a_built_in_intrinsic_is_found_by_name_and_cannot_be_replaced():
    intrinsic = TensorIntrin.get("sdot_128")
    assert intrinsic.requires == ("dotprod",) and intrinsic.pattern == INSTRUCTIONS["sdot_128"].pattern
    with pytest.raises(Error, match="is a built-in intrinsic"):
        TensorIntrin.register("sdot_128", intrinsic.desc, intrinsic.desc, override=True)
