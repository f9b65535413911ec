import ctypes
import os
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from sketchtune.builder import compile_func
from sketchtune.errors import Error
from sketchtune.language.func import parse
from sketchtune.runtime.kernel import Kernel
from sketchtune.runtime.native import runtime, set_num_threads
from sketchtune.target import Target
from sketchtune.target.abi import PARALLEL
from sketchtune.target.host import usable_cores

# Both kinds of workspace: a buffer that the threads share, and one for each.
STAGES = """
def f(A: T.Buffer((37, 2048), "float32"), B: T.Buffer((37, 2048), "float32")):
    S = T.alloc_buffer((37, 2048), "float32")
    R = T.alloc_buffer((37, 2048), "float32")
    for i in T.parallel(37):
        for j in range(2048):
            S[i, j] = T.exp(A[i, j])
    for i in T.parallel(37):
        for j in range(2048):
            R[i, j] = T.tanh(S[36 - i, j])
        for j in range(2048):
            B[i, j] = R[i, 2047 - j]
"""


@pytest.fixture(scope="module")
def compiled():
    return compile_func(parse(STAGES), Target(cores=8))


@pytest.fixture
def kernel(compiled):
    kernel = Kernel(parse(STAGES), compiled)
    runtime().set_threads(8)  # whatever the machine has
    yield kernel
    set_num_threads(usable_cores())


def noise(seed):
    return np.random.default_rng(seed).normal(size=(37, 2048)).astype("float32")


def test_any_number_of_threads_gives_the_same_bits(kernel):
    set_num_threads(1)
    expected = kernel(a := noise(0))
    np.testing.assert_allclose(expected, np.tanh(np.exp(a))[::-1, ::-1], rtol=1e-5)
    for threads in (2, 3, 8):
        runtime().set_threads(threads)
        for pause in (0, 0, 0.002) * 5:  # workers that spin, and workers that sleep
            time.sleep(pause)
            np.testing.assert_array_equal(kernel(a), expected)


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_a_loop_is_cut_into_even_shares(kernel, threads):
    shares, word = [], ctypes.c_int64
    task = ctypes.CFUNCTYPE(None, word, word, word, word)(lambda args, workspace, *share: shares.append(range(*share)))
    ctypes.CFUNCTYPE(None, type(task), *[word] * 5)(runtime()._library[PARALLEL])(task, 0, 0, 0, 37, threads)
    assert sorted(n for share in shares for n in share) == list(range(37))
    assert len(shares) == threads and max(map(len, shares)) - min(map(len, shares)) <= 1


def test_calls_in_a_row_allocate_no_workspace(kernel, compiled):
    b = kernel(a := noise(0))
    tracemalloc.start()
    kernel(a, b)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < compiled.workspace_bytes / 10


def test_one_kernel_can_be_called_from_several_threads_at_once(kernel):
    inputs = [noise(seed) for seed in range(4)]
    expected = [kernel(a) for a in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda a, b: all((kernel(a) == b).all() for _ in range(50)), inputs, expected))


def test_python_runs_while_a_kernel_does():
    func = parse("def f(N: T.Buffer((), 'int64')):\n    N[()] += 1")
    kernel, count, repeats = Kernel(func, compile_func(func)), np.zeros((), "int64"), 50_000_000
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(kernel.time, count, repeats=repeats)
        while not (seen := int(count)) and not running.done():
            pass
    assert 0 < seen < repeats


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_its_own_threads(kernel):
    expected = kernel(a := noise(0))
    if not (pid := os.fork()):
        status = 1
        try:
            status = int(not ((kernel(a) == expected).all() and len(os.listdir("/proc/self/task")) == 8))
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0


def test_idle_workers_go_to_sleep(kernel):
    def awake():
        return sum(") R " in path.read_text() for path in Path("/proc/self/task").glob("*/stat"))

    kernel(noise(0))
    deadline = time.monotonic() + 10
    while awake() > 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert awake() == 1


def test_code_is_unloaded_with_its_kernel(compiled):
    def is_executable(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if start <= address < end:
                return "x" in line.split()[1]
        return False

    kernel = Kernel(parse(STAGES), compiled)
    kernel(noise(0))
    address = kernel._caller._code.run
    assert is_executable(address)
    del kernel
    assert not is_executable(address)


@pytest.mark.parametrize(
    ("value", "first", "output"),
    [("1", "", "started 0"), ("", "set_num_threads(1)", "started 0"), ("none", "", "SKETCHTUNE_NUM_THREADS must be")],
)
def test_the_environment_or_an_early_call_caps_the_pool(value, first, output):
    script = f"""
import os, numpy
from sketchtune.builder import compile_func
from sketchtune import parse
from sketchtune import Kernel, set_num_threads
{first}
func, before = parse({STAGES!r}), len(os.listdir("/proc/self/task"))
Kernel(func, compile_func(func))(numpy.zeros((37, 2048), "float32"))
print("started", len(os.listdir("/proc/self/task")) - before)
"""
    environment = os.environ | {"SKETCHTUNE_NUM_THREADS": value}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert output in done.stdout + done.stderr


@pytest.mark.parametrize("n", [0, -1, 1.5, "2", True])
def test_a_bad_number_of_threads_is_refused(n):
    with pytest.raises(Error, match="whole number from 1"):
        set_num_threads(n)
