"""Sampled CUDA candidates of programs with ranges: each must compile, and match NumPy when emulated at several sizes.

    python -m tests.builder.cuda.range_sweep COUNT [FIRST [STEP]]

Candidates are numbered. They go round the cases, the two archs, and the sketches of each.
"""

import sys
from functools import cache
from random import Random

import numpy as np

import sketchtune
from harness.formulas import FORMULAS
from sketchtune import workloads
from sketchtune.builder import compile_func
from tests.builder.cuda.schedules import whole_numbers
from tests.builder.cuda.sweep import TOLERANCE, run_sweep
from tests.builder.cuda.tensor_sweep import TARGETS

_IMAGE = {"kernel": 3, "padding": 1, "stride": 1}
CASES = [
    ("GMM", {"m": range(1, 301), "n": 128, "k": 128, "dtype": "float16"}),
    ("GMM", {"m": range(1, 101), "n": 64, "k": 48}),
    ("SFM", {"m": range(1, 21), "n": range(1, 601)}),
    ("GMM", {"m": range(1, 301), "n": range(8, 265, 8), "k": range(8, 401, 8), "dtype": "float16"}),
    ("GMM", {"m": 40, "n": range(1, 71), "k": range(1, 201)}),
    ("LNORM", {"m": range(1, 41), "n": 256}),
    ("GMM", {"batch": range(1, 4), "m": 70, "n": range(1, 101), "k": range(1, 150), "dtype": "int8"}),
    ("C2D", {**_IMAGE, "batch": range(1, 4), "h": range(3, 13), "w": range(3, 13), "ci": 16, "co": 32}),
    ("NRM", {"m": range(1, 41), "n": range(4, 401, 4)}),
    ("C2D", {**_IMAGE, "batch": range(1, 4), "h": 6, "w": range(3, 13), "ci": 16, "co": 32, "dtype": "float16"}),
    ("GEMV", {"m": range(1, 71), "n": range(1, 1001)}),
]


@cache
def space(case, target):
    name, sizes = CASES[case]
    return sketchtune.design_space(workloads.get(name, **sizes), target)


def check(number):
    """Raises if the candidate is wrong. Returns what it was, and what its source has."""
    (turn, case), rng = divmod(number, len(CASES)), Random(number)
    (name, ranges), target = CASES[case], TARGETS[turn % 2]
    sch = (sketches := space(case, target))[turn // 2 % len(sketches)].sample(number)
    assert compile_func(sch.func, target).cubin.registers > 0
    kernel = sketchtune.build(sch, target)
    for pick in (min, max, rng.choice, rng.choice):
        sizes = {key: pick(value) if isinstance(value, range) else value for key, value in ranges.items()}
        values = {key: sizes[key] for key, value in ranges.items() if isinstance(value, range)}
        inputs = whole_numbers(sch.original.specialize(values), number)
        sizes.pop("dtype", None)
        expected = FORMULAS[name](*(array.astype("float64") for array in inputs), **workloads.sizes(name) | sizes)
        atol = TOLERANCE * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(kernel.emulate(*inputs), expected, rtol=0, atol=atol, err_msg=f"{name} {sizes}")
    words = "load_vector", "copy_async", "mma_sync", "wgmma_async", "tma_load", "tma_store", "launched_"
    return f"{name} {ranges} for {target.arch}", [word for word in words if word in kernel.source]


if __name__ == "__main__":
    sys.exit(run_sweep(check, *map(int, sys.argv[1:])))
