"""Sampled candidates of thin, split and quantised products on tensor cores: each must equal NumPy when emulated.

    python -m tests.builder.cuda.thin_sweep COUNT [FIRST [STEP]]

Candidates are numbered. They go round the cases and the two archs, and draw a sketch that is split or unpacks.
Inputs are whole numbers and scales are powers of two, so sums are exact.
"""

import re
import sys
from functools import cache
from random import Random

import numpy as np

import sketchtune
from harness import quantised
from sketchtune import Target, workloads
from sketchtune.builder import compile_func
from tests.builder.cuda.schedules import sketches_with, whole_numbers
from tests.builder.cuda.sweep import run_sweep
from tests.builder.cuda.tensor_sweep import FEATURES

TARGETS = [Target("cuda", arch="sm_90", cores=16), Target("cuda", arch="sm_80", cores=16)]
CASES = [  # rows, columns, depth, and the type of both factors or the storage of the weights
    (1, 96, 1024, "float16"),
    (1, 80, 1024, "int4"),
    (64, 64, 2048, "bfloat16"),
    (7, 48, 512, "int8_by_columns"),
    (19, 21, 1237, "float16"),
    (2, 64, 1024, "int4_in_words"),
    (24, 40, 1536, "uint8"),
    (40, 72, 256, "int8"),
    (130, 64, 1024, "float16"),
]


@cache
def space(case, target):
    m, n, k, kind = CASES[case]
    is_quantised = kind in quantised.STORAGE
    func = quantised.program(m, n, k, kind) if is_quantised else workloads.get("GMM", m=m, n=n, k=k, dtype=kind)
    return sketches_with(func, target, "tensorize", "storage_align" if is_quantised else "rfactor")


def candidate(number, targets=TARGETS):
    """A schedule, its target, what it is, inputs and the right result."""
    case, target, rng = number % len(CASES), targets[number % len(targets)], Random(number)
    sch = rng.choice(space(case, target)).sample(number)
    (*_, k, kind), (x, w, *scales) = CASES[case], (inputs := whole_numbers(sch.original, number))
    if scales:
        draw = np.random.default_rng(number)
        w[...] = draw.integers(np.iinfo(w.dtype).min, np.iinfo(w.dtype).max, w.shape, endpoint=True)
        scales[0][...] = draw.choice([0.25, 0.5, 1], scales[0].shape)
        w = quantised.weights(w, scales[0], k, kind).T
    expected = (x.astype("float64") @ w.astype("float64")).astype(sch.original.params[-1].dtype)
    return sch, target, f"{CASES[case]} for {target.arch}", inputs, expected


def check(number):
    """Raises if the candidate is wrong. Returns what it was, and the instructions that it has."""
    sch, target, what, inputs, expected = candidate(number)
    ptx = compile_func(sch.func, target).assembly
    assert re.search(r"\b(mma\.sync|wgmma\.mma_async)\.", ptx), what
    np.testing.assert_array_equal(sketchtune.build(sch, target).emulate(*inputs), expected, what)
    return what, [feature for feature in FEATURES if feature in ptx] + ["split"] * ("rfactor" in str(sch.trace))


if __name__ == "__main__":
    sys.exit(run_sweep(check, *map(int, sys.argv[1:])))
