"""Sampled tensor-core candidates: each must compile, hold its instruction in the PTX, and equal NumPy when emulated.

    python -m tests.builder.cuda.tensor_sweep COUNT [FIRST [STEP]]

Candidates are numbered. They go round the cases, the two archs, the types, and the sketches of each. Inputs are whole
numbers, on which sums are exact; those of 8 bits span their type.
"""

import re
import sys
from functools import cache
from random import Random

import numpy as np

import sketchtune
from harness.formulas import FORMULAS
from sketchtune import Target, workloads
from sketchtune.builder import compile_func
from tests.builder.cuda.schedules import sketches_with, whole_numbers
from tests.builder.cuda.sweep import run_sweep

TARGETS = [Target("cuda", arch="sm_90", cores=2), Target("cuda", arch="sm_80", cores=2)]  # so that blocks take turns
DTYPES = ["float16", "bfloat16", "int8", "float16", "uint8"]
_IMAGE = {"kernel": 3, "padding": 1}
CASES = [
    ("GMM", {"m": 256, "n": 256, "k": 256}),
    ("GMM", {"batch": 2, "m": 67, "n": 45, "k": 83}),
    ("GMM", {"m": 200, "n": 176, "k": 208}),
    ("C2D", {**_IMAGE, "h": 12, "w": 16, "ci": 32, "co": 64, "stride": 1}),
    ("C2D", {**_IMAGE, "h": 11, "w": 9, "ci": 5, "co": 21, "stride": 2}),
    ("TBG", {"seq": 128, "heads": 2, "dim": 64}),
    ("TBG", {"seq": 37, "heads": 3, "dim": 24}),
    ("C2D_NCHW", {**_IMAGE, "h": 9, "w": 10, "ci": 16, "co": 40}),
    ("GMM", {"m": 5, "n": 300, "k": 136}),
    ("C1D", {"length": 70, "ci": 24, "co": 48}),
    ("T2D", {"ci": 24, "co": 20}),
]
# The last two are TMA's loads and its stores.
FEATURES = "mma.sync", "ldmatrix", "cp.async.cg", "wgmma.mma_async", "complete_tx", "bulk_group"


@cache
def space(case, dtype, target):
    name, sizes = CASES[case]
    return sketches_with(workloads.get(name, dtype=dtype, **sizes), target, "tensorize")


def candidate(number, targets=TARGETS):
    """A schedule, its target, what it is, inputs and the right result."""
    turn, case = divmod(number, len(CASES))
    (name, sizes), target, dtype = CASES[case], targets[turn % len(targets)], DTYPES[number % len(DTYPES)]
    sch = Random(number).choice(space(case, dtype, target)).sample(number)
    inputs = whole_numbers(sch.original, number)
    if "int" in dtype:
        rng, limits = np.random.default_rng(number), np.iinfo(dtype)
        inputs = [rng.integers(limits.min, limits.max, array.shape, dtype, endpoint=True) for array in inputs]
    expected = FORMULAS[name](*(array.astype("float64") for array in inputs), **workloads.sizes(name) | sizes)
    return sch, target, f"{name} {sizes} in {dtype} for {target.arch}", inputs, expected


def check(number):
    """Raises if the candidate is wrong. Returns what it was, and the instructions that it has."""
    sch, target, what, inputs, expected = candidate(number)
    ptx = compile_func(sch.func, target).assembly
    assert re.search(r"\b(mma\.sync|wgmma\.mma_async)\.", ptx), what
    np.testing.assert_array_equal(sketchtune.build(sch, target).emulate(*inputs), expected, what)
    return what, [feature for feature in FEATURES if feature in ptx]


if __name__ == "__main__":
    sys.exit(run_sweep(check, *map(int, sys.argv[1:])))
