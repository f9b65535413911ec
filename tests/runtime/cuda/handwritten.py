"""Kernels written by hand, run in the emulator or on a GPU."""

import re

import ml_dtypes
import numpy as np
import pytest

from sketchtune import Target
from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.builder.cuda.expressions import TYPES
from sketchtune.builder.cuda.launches import Launch
from sketchtune.builder.cuda.prelude import MmaSignature, with_prelude
from sketchtune.runtime.cuda.device import Program
from sketchtune.runtime.cuda.emulator import emulate
from sketchtune.target.cuda import cupy

DEVICES = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def whole_numbers(shape, dtype, seed=0):
    """Small enough for exact sums, or over the whole range of an integer type."""
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-30, 30)
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)


def run(body, arrays, *, threads, shared_bytes, blocks=1, maps=(), device="emulator", edit=("", "")):
    """Run a body, with a piece of its text replaced, and return c. The arrays a, b, c have the types $A, $B, $C."""
    kinds = {name: TYPES[array.dtype.name] for name, array in arrays.items()}
    parameters = [f"{'Output' if n == 'c' else 'Input'}<{kinds[n]}, {x.size}> {n}" for n, x in arrays.items()]
    parameters += [f"const __grid_constant__ TensorMap map{n}" for n in range(len(maps))]
    text = f"""
extern "C" __global__ void kernel({", ".join(parameters)}) {{
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  __shared__ __align__(1024) unsigned char shared[{shared_bytes}];
{body}
}}"""
    assert edit[0] in text
    text = text.replace(*edit)
    for name, kind in kinds.items():
        text = text.replace(f"${name.upper()}", kind)
    launch = Launch("kernel", blocks, threads, shared_bytes, 0, tuple((n, 0) for n in range(len(arrays))), tuple(maps))
    types = [arrays[name].dtype.name for name in "cab" if name in arrays]
    calls = re.findall(r"multiply_(?:matrices|shared<(\d+))", text)
    source = with_prelude(text, [MmaSignature(*types, int(columns) if columns else None) for columns in calls])
    code = CudaCompiled(Target("cuda", arch="sm_90"), source, (launch,), 0, (16,) * len(arrays))
    if device == "gpu":
        if Target("cuda").arch != code.target.arch:
            pytest.skip("needs an sm_90 device")
        mirrors = [cupy().asarray(array.view("uint8")) for array in arrays.values()]
        Program(code).launch([mirror.data for mirror in mirrors])
        return mirrors[-1].get().view(arrays["c"].dtype)
    emulate(code, list(arrays.values()), [name == "c" for name in arrays], [False] * len(arrays))
    return arrays["c"]
