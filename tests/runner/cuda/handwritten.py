"""Kernels written by hand, run in the emulator or on a GPU."""

import ml_dtypes
import numpy as np
import pytest

from sketchtune import Target
from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.builder.cuda.emit import Launch, _prelude
from sketchtune.builder.cuda.expressions import TYPES
from sketchtune.runner.cuda.emulator import emulate

DEVICES = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def whole_numbers(shape, dtype, seed=0):
    """Small enough for exact sums, or over the whole range of an integer type."""
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-30, 30)
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)


def run(body, arrays, *, threads, shared_bytes, device="emulator", edit=("", "")):
    """Run a body on arrays named a, b and c, of the types A, B and C, with one piece of its text replaced. Returns c."""
    assert edit[0] in body
    kinds = {name: TYPES[array.dtype.name] for name, array in arrays.items()}
    parameters = [f"{'Output' if n == 'c' else 'Input'}<{kinds[n]}, {x.size}> {n}" for n, x in arrays.items()]
    text = f"""
extern "C" __global__ void kernel({", ".join(parameters)}) {{
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  __shared__ __align__(1024) unsigned char shared[{shared_bytes}];
{body}
}}""".replace(*edit)
    for name, kind in kinds.items():
        text = text.replace(f"${name.upper()}", kind)
    launch = Launch("kernel", 1, threads, shared_bytes, 0, tuple((n, 0) for n in range(len(arrays))))
    code = CudaCompiled(Target("cuda", arch="sm_90"), _prelude(text) + text, (launch,), 0, (16,) * len(arrays))
    emulate(code, list(arrays.values()), [name == "c" for name in arrays], [False] * len(arrays))
    return arrays["c"]
