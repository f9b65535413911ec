"""Sampled CUDA candidates of every default sketch of every workload: each must compile, and match NumPy when emulated.

    python -m tests.builder.cuda.sweep COUNT [FIRST [STEP]]

Candidates are numbered. They go round the workloads, two sizes of each, and the sketches of each size.
A step of 15 stays with one workload.
"""

import sys
from collections import Counter
from functools import cache

import numpy as np

import sketchtune
from harness.formulas import SMALL, example
from sketchtune import Target, workloads
from sketchtune.builder import compile_func

TARGETS = [Target("cuda", arch="sm_90"), Target("cuda", arch="sm_80")]
TOLERANCE = 1e-4  # of the largest value: far above float32's rounding here, and far below one term

_IMAGE = {"h": 12, "w": 16, "kernel": 3, "padding": 1}
# Beside the awkward sizes of SMALL, ones at which tiles divide, vectors are aligned and loops have several iterations.
ROUND = {
    "GMM": {"m": 64, "n": 96, "k": 128},
    "C1D": {"length": 64, "ci": 16, "co": 32},
    "C2D": {**_IMAGE, "ci": 8, "co": 32},
    "C3D": {**_IMAGE, "d": 4, "ci": 4, "co": 16},
    "CAP": {"h": 4, "w": 8, "ci": 8, "co": 8},
    "DEP": {"h": 16, "w": 12, "c": 32},
    "DIL": {**_IMAGE, "ci": 4, "co": 32},
    "GRP": {**_IMAGE, "ci": 16, "co": 32},
    "T2D": {"ci": 32, "co": 16},
    "NRM": {"m": 96, "n": 128},
    "SFM": {"m": 24, "n": 512},
    "CBR": {**_IMAGE, "ci": 4, "co": 32},
    "TBG": {"seq": 32, "heads": 2, "dim": 32},
    "C2D_WIN_NHWC": {"h": 10, "w": 14, "ci": 32, "co": 16},
    "C2D_WIN_NCHW": {"h": 8, "w": 16, "ci": 16, "co": 32},
    "C2D_NCHW": {**_IMAGE, "ci": 8, "co": 32},
    "DENSE": {"m": 32, "n": 96, "k": 64},
    "LNORM": {"m": 24, "n": 512},
    "ATT": {"heads": 2, "seq": 32, "dim": 16},
    "GEMV": {"m": 64, "n": 512},
    "POOL": {**_IMAGE, "c": 32},
    "STENCIL": {"h": 32, "w": 64},
}
FEATURES = "__syncthreads", "shuffle_down", "load_vector", "copy_async"
NAMES = list(SMALL)


@cache
def space(name, is_round, target):
    sizes = ROUND[name] if is_round else SMALL[name][0]
    return sizes, sketchtune.design_space(workloads.get(name, **sizes), target)


def candidate(number, target=TARGETS[1]):
    turn, position = divmod(number, len(NAMES))
    sizes, sketches = space(NAMES[position], turn % 2 == 0, target)
    which = turn // 2 % len(sketches)
    what = f"{NAMES[position]} {sizes}, sketch {which + 1} of {len(sketches)}"
    return NAMES[position], sizes, what, sketches[which].sample(number)


def check(number):
    """Raises if the candidate is wrong. Returns what it was, and which of `FEATURES` its source has."""
    name, sizes, what, sch = candidate(number)
    inputs, expected = example(name, number, **sizes)
    for target in TARGETS:
        assert compile_func(sch.func, target).cubin.registers > 0
    kernel = sketchtune.build(sch, TARGETS[0])
    np.testing.assert_allclose(kernel.emulate(*inputs), expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())
    return what, [word for word in FEATURES if word in kernel.source]


def run_sweep(check, count, first=0, step=1):
    """Check numbered candidates, and count those that have each feature. Returns whether any failed."""
    counts = Counter()
    for number in range(first, first + count * step, step):
        try:
            what, features = check(number)
        except (AssertionError, sketchtune.Error) as error:
            print(f"{number} FAILED: {error}", flush=True)
            counts["failed"] += 1
            continue
        print(f"{number} ok: {what}, with {', '.join(features) or 'nothing special'}", flush=True)
        counts.update(["right", *features])
    print(", ".join(f"{name} {times}" for name, times in counts.items()))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(run_sweep(check, *map(int, sys.argv[1:])))
