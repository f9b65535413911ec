"""Measure on hardware of your own. Here it is this machine, which runs each kernel as an exported C library.

For a board, name its processor in the target, export an object file, and send that and the arrays over.
"""

import ctypes
import tempfile
import time
from pathlib import Path

import numpy as np

import sketchtune

CALLS = 20


def on_my_hardware(kernel, arrays):
    """Leave in `arrays` what one call does to them, and return the seconds that a call takes."""
    with tempfile.TemporaryDirectory() as folder:
        library, _header = kernel.export(Path(folder, "candidate.so"))
        candidate = ctypes.CDLL(library).candidate
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    times = []
    for _ in range(CALLS):  # which is right only because this program updates nothing in place
        start = time.perf_counter()
        if status := candidate(*pointers):
            raise RuntimeError(f"the kernel returned {status}")  # this candidate fails, and tuning goes on
        times.append(time.perf_counter() - start)
    return min(times)


func = sketchtune.workloads.get("GMM", m=128, n=128, k=128)
result = sketchtune.tune(func, runner=on_my_hardware, trials=8, database=None)

a, b = np.random.default_rng(0).standard_normal((2, 1, 128, 128), dtype="float32")
np.testing.assert_allclose(result.kernel(a, b), a @ b, atol=1e-3)
print(f"best of {result.trials}: {result.latency * 1e6:.0f} us")
