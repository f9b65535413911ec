"""Sampled candidates of fused attention: each must hold its instruction, and match NumPy when emulated.

    python -m tests.builder.cuda.attention_sweep COUNT [FIRST [STEP]]

Candidates are numbered. They go round the variants, the cases and the two archs, and draw a sketch and its decisions.
"""

import re
import sys
from functools import cache
from random import Random

import ml_dtypes
import numpy as np

import sketchtune
from harness import attention
from sketchtune.builder import compile_func
from sketchtune.ir.sizes import size_variables
from sketchtune.space.cuda.attention import fuse_attention
from tests.builder.cuda.sweep import run_sweep
from tests.builder.cuda.tensor_sweep import FEATURES, TARGETS

CASES = [
    {"queries": 131},
    {"queries": 67, "keys": 197, "heads": 4, "group": 2, "dim": 32, "style": "softmax"},
    {"queries": range(1, 301), "heads": 1},
    {"queries": 1, "keys": 1031, "heads": 4, "group": 4, "dtype": "bfloat16"},
    {"queries": 97, "heads": 1, "dim": 128, "dtype": "bfloat16", "style": "softmax"},
    {"queries": range(1, 9), "keys": range(1, 1201), "heads": 2, "group": 2, "dim": 48},
    {"queries": 150, "heads": 1, "batch": 2, "dim": 20, "style": "wide"},
    {"queries": range(1, 101), "keys": range(1, 201), "heads": 1, "dim": 80},
    {"queries": 128, "keys": 256, "heads": 1, "dim": 16, "dtype": "bfloat16", "style": "wide"},
]
NAMES = list(attention.VARIANTS)


@cache
def space(name, case, target):
    return sketchtune.design_space(attention.program(attention.VARIANTS[name], **CASES[case]), target, [fuse_attention])


def inputs_for(func, rng):
    """Normal queries, keys and values, at random sizes if the program has ranges."""
    sizes = {size.name: rng.choice(size.values) for size in size_variables(func)}
    normal = np.random.default_rng(rng.getrandbits(32)).standard_normal
    return [normal(param.shape).astype(param.dtype) for param in (func.specialize(sizes) if sizes else func).params[:3]]


def assert_close(actual, expected):
    """Within two roundings of the result's type, of the largest value. One key too many or too few is far outside."""
    step = max(float(ml_dtypes.finfo(actual.dtype).eps), 2e-6)
    atol = step * np.abs(np.nan_to_num(expected)).max()
    np.testing.assert_allclose(actual.astype("float64"), expected, rtol=0, atol=atol)


def candidate(number, targets=TARGETS):
    """A schedule, its target, what it is, inputs and the right result."""
    name, case, rng = NAMES[number % len(NAMES)], number % len(CASES), Random(number)
    sketch = rng.choice(space(name, case, target := targets[number % len(targets)]))
    inputs = inputs_for(sketch.func, rng)
    what = f"{name} {CASES[case]} for {target.arch}"
    return sketch.sample(number), target, what, inputs, attention.expected(attention.VARIANTS[name], *inputs)


def check(number):
    """Raises if the candidate is wrong. Returns what it was, and the instructions that it has."""
    sch, target, what, inputs, expected = candidate(number)
    cubin = compile_func(sch.func, target).cubin
    assert re.search(r"\b(mma\.sync|wgmma\.mma_async)\.", cubin.ptx), what
    assert_close(sketchtune.build(sch, target).emulate(*inputs), expected)
    return what, [feature for feature in FEATURES if feature in cubin.ptx] + ["spills"] * bool(cubin.spilled_bytes)


if __name__ == "__main__":
    sys.exit(run_sweep(check, *map(int, sys.argv[1:])))
