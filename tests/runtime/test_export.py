import ctypes
import os
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from sketchtune import Error, Target, te
from sketchtune.target.cpu import CPU_ARCHS
from sketchtune.target.host import host_archs
from tests.builder.cuda import schedules
from tests.runtime import layers

STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic"

# Calls both kernels, from several threads and then in a forked child, and writes the results.
PROGRAM = r"""
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "bound.h"
#include "plain.h"

static float x[48 * 96], w[96 * 70], b[70], y[2][48 * 70];

static int differs(void) {
  float mine[2][48 * 70];
  return plain(x, w, b, 2.0f, mine[0]) || bound(x, mine[1]) || memcmp(mine, y, sizeof y);
}

static void *repeat(void *failed) {
  for (int n = 0; n < 50; n++) if (differs()) *(int *)failed = 1;
  return NULL;
}

static int threads(void) {
  int count = -2;
  for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) count++;
  return count;
}

int main(void) {
  if (!fread(x, sizeof x, 1, stdin) || !fread(w, sizeof w, 1, stdin) || !fread(b, sizeof b, 1, stdin)) return 1;
  if (plain(x, w, b, 2.0f, y[0]) || bound(x, y[1])) return 2;
  int started = threads(), failed = 0, status;
  pthread_t callers[3];
  for (int n = 0; n < 3; n++) pthread_create(&callers[n], NULL, repeat, &failed);
  for (int n = 0; n < 3; n++) pthread_join(callers[n], NULL);
  if (!fork()) _exit(differs() || threads() != started);
  wait(&status);
  fwrite(y, sizeof y, 1, stdout);
  fprintf(stderr, "%d", started);
  return failed ? 3 : status ? 4 : 0;
}
"""


@pytest.fixture(scope="module")
def kernel():
    return layers.kernel("cpu:cores=2")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done


def call(library, name, *args):
    args = [ctypes.c_void_p(arg.ctypes.data) if isinstance(arg, np.ndarray) else arg for arg in args]
    return ctypes.CDLL(library)[name](*args)


@pytest.mark.parametrize("suffix", [".o", ".so"])
def test_two_kernels_in_one_c_program_share_a_pool(kernel, tmp_path, suffix):
    x, w, b = layers.inputs()
    first, header = kernel.export(tmp_path / f"plain{suffix}")
    second, _ = kernel.bind(W=w + 1, b=b, alpha=3).export(tmp_path / f"bound{suffix}")
    assert (
        "int plain(const float *X_, const float *W_, const float *b_, float alpha_, float *Y_);" in header.read_text()
    )
    assert "aligned to 4 bytes" in header.read_text() and "must overlap no other" in header.read_text()
    (tmp_path / "main.c").write_text(PROGRAM)
    run("cc", *STRICT, "main.c", first, second, "-lm", "-pthread", "-o", "main", cwd=tmp_path)
    cores = min(len(os.sched_getaffinity(0)), 2)
    for cap, threads in [({}, cores), ({"SKETCHTUNE_NUM_THREADS": "1"}, 1)]:
        done = run(tmp_path / "main", input=b"".join(array.tobytes() for array in (x, w, b)), env=cap)
        results = np.frombuffer(done.stdout, "float32").reshape(2, 48, 70)
        assert_array_equal(results, [2 * (x @ w + b), 3 * (x @ (w + 1) + b)])
        assert int(done.stderr) == threads


@pytest.mark.parametrize("arch", [name for name, arch in CPU_ARCHS.items() if arch.machine == os.uname().machine])
def test_a_kernel_runs_or_returns_an_error_as_the_processor_allows(arch, tmp_path):
    (x, w, b), y = layers.inputs(), np.zeros((48, 70), "float32")
    library, _ = layers.kernel(Target(arch=arch)).bind(W=w).export(tmp_path / "libdense.so", name="dense")
    status = call(library, "dense", x, b, ctypes.c_float(1), y)
    assert status == (0 if arch in host_archs() else 1)
    assert_array_equal(y, 0 if status else x @ w + b)


def test_a_workspace_that_cannot_be_allocated_is_an_error_code(tmp_path):
    func = sketchtune.parse("""
def f(I: T.Buffer(1, "int64"), Y: T.Buffer(1, "int8")):
    S = T.alloc_buffer((1 << 25, 1 << 25), "int8")
    for i, j in T.grid(1 << 25, 1 << 25): S[i, j] = T.Cast("int8", i + j)
    Y[0] = S[I[0], I[0]]
""")
    library, _ = sketchtune.build(func).export(tmp_path / "huge.so")
    assert call(library, "huge", np.zeros(1, "int64"), np.zeros(1, "int8")) == 2


def test_scalars_of_each_kind_are_passed_by_value(tmp_path):
    func = sketchtune.parse("""
def f(a: T.int8, b: T.float64, c: T.bool, d: T.uint64, Y: T.Buffer((), "float64")):
    Y[()] = T.if_then_else(c, T.Cast("float64", a) * T.sin(b) + T.Cast("float64", d), 0.0)
""")
    library, _ = sketchtune.build(func).export(tmp_path / "post.so")  # as one of the pool's own functions is named
    scalars, y = (ctypes.c_int8(-3), ctypes.c_double(0.5), ctypes.c_bool(True), ctypes.c_uint64(2**33)), np.zeros(())
    assert call(library, "post", *scalars, y) == 0 and y == pytest.approx(2**33 - 3 * np.sin(0.5), abs=1e-3)


def test_no_name_in_a_program_becomes_code(tmp_path):
    names = ["int", "I", "*/ oops /*", 'say "x"\\', "a.b", "a-b", "\n#error", "é", "1"]
    parts = [te.placeholder((4,), name=name) for name in names]
    func = te.create_prim_func([*parts, te.compute((4,), lambda i: sum(part[i] for part in parts), name="??/")])
    _, header = sketchtune.build(func.with_attr("global_symbol", '*/ "')).export(tmp_path / 'a "b*.o', name="total")
    for language in ("c", "c++"):
        run("cc", *STRICT, "-fsyntax-only", "-include", "complex.h", "-x", language, header)


@pytest.mark.parametrize(
    "name", ["", "2x", "a b", "f\n", "f(){}", "é", "_f", "int", "class", "main", "llvm", "int8_t", "exp", "free", 7]
)
def test_a_name_that_c_cannot_use_is_refused_with_nothing_written(kernel, tmp_path, name):
    with pytest.raises(Error, match="cannot name a C function"):
        kernel.export(tmp_path / "kernel.o", name=name)
    assert not list(tmp_path.iterdir())


def test_only_a_header_that_an_export_wrote_is_replaced(kernel, tmp_path):
    (header := tmp_path / "util.h").write_text(mine := "#ifndef UTIL_H\n#define UTIL_H\nint mine(void);\n#endif\n")
    with pytest.raises(Error, match=r"would replace .*util\.h, which sketchtune did not write"):
        kernel.export(tmp_path / "util.o")
    assert (os.listdir(tmp_path), header.read_text()) == (["util.h"], mine)
    header.write_text("#ifndef SKETCHTUNE_EXPORTED_old\n#define SKETCHTUNE_EXPORTED_old\n")  # as 0.1.0 began one
    for name in ("first", "second"):
        kernel.export(tmp_path / "util.o", name)
        assert f"int {name}(" in header.read_text()


def test_a_bad_path_or_a_missing_linker_is_explained(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for path, message in [("k.cu", r"end in \.o or \.so"), ("no/k.o", "cannot write"), ("k.so", r"export a \.o file")]:
        with pytest.raises(Error, match=message):
            kernel.export(tmp_path / path)
    assert not list(tmp_path.iterdir())
    assert all(path.stat().st_size for path in kernel.export(str(tmp_path / "k.o")))


CHAIN = """
def main(A: T.Buffer(8), alpha: T.int32, beta: T.float32, W: T.Buffer(8), B: T.Buffer(8)):
    P = T.alloc_buffer(8)
    for t in T.thread_binding(8, thread="threadIdx.x"): P[t] = T.max(A[t] * alpha, W[t])
    for t in T.thread_binding(8, thread="threadIdx.x"): B[t] = P[7 - t] + beta
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_nvcc_compiles_two_cuda_kernels_with_their_headers_as_one_file(tmp_path):
    chain = schedules.build(CHAIN).bind(W=np.ones(8, "float32"), alpha=2)
    paths = (
        *chain.export(tmp_path / "maximum.cu"),
        *schedules.build(schedules.matmul(32, 32, 448, depth=224)).export(tmp_path / "product.cu"),
    )
    (tmp_path / "both.cu").write_text("".join(f'#include "{path.name}"\n' for path in reversed(paths)))
    run("nvcc", "-arch=sm_90", "-Werror=all-warnings", "-c", "both.cu", cwd=tmp_path)
    run("cc", *STRICT, "-fsyntax-only", "maximum.h", cwd=tmp_path)
    assert b"product_on_stream" in (tmp_path / "both.o").read_bytes()


RANGED = r"""
#include "twice.h"
int main(void) {
  float a[12] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, b[13] = {0};
  if (twice(a, b, 0, 2) != 4 || twice(a, b, 9, 2) != 4 || twice(a, b, 1, 3) != 4 || b[0] != 0) return 1;
  if (twice(a, b, 1, 2) || b[1] != 4 || b[2] != 0) return 2;
  return twice(a, b, 3, 4) || b[11] != 24 || b[12] != 0;
}
"""


def test_sizes_with_ranges_are_further_parameters_and_are_checked(tmp_path):
    a = te.placeholder((te.var("m"), te.var("n")), name="A")
    func = te.create_prim_func([a, te.compute(a.shape, lambda i, j: a[i, j] * 2, name="B")])
    _, header = sketchtune.build(func.specialize(m=range(1, 9), n=range(2, 9, 2))).export(tmp_path / "twice.o")
    assert "A_: input, float32[m_, n_]" in header.read_text() and "2 to 8 in steps of 2" in header.read_text()
    (tmp_path / "main.c").write_text(RANGED)
    run("cc", *STRICT, "main.c", "twice.o", "-lm", "-pthread", "-o", "main", cwd=tmp_path)
    run("./main", cwd=tmp_path)
