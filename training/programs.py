"""Generated programs, to train the cost model on and, with other seeds, to judge it by."""

import math
import random
from functools import cache

from benchmarks.cases import CASES
from benchmarks.operators.formulas import FORMULAS
from sketchtune import PrimFunc
from sketchtune.analysis.flops import flops
from training.draw import Draw
from training.families import maps, products, reductions, windows

# How many of every 50 consecutive seeds each family gets. Those with the most to decide get the most.
FAMILIES = {
    products.matmul: 6,
    products.thin_matmul: 3,
    products.batched_matmul: 2,
    products.integer_matmul: 2,
    products.semiring: 2,
    products.matvec: 2,
    products.contraction: 3,
    products.perceptron: 1,
    products.attention: 2,
    windows.convolution: 9,
    windows.grouped_convolution: 1,
    windows.depthwise_convolution: 2,
    windows.transposed_convolution: 1,
    windows.pool: 1,
    reductions.reduction: 3,
    reductions.softmax: 2,
    reductions.norm: 2,
    maps.stencil: 2,
    maps.pipeline: 2,
    maps.transpose: 1,
    maps.elementwise: 1,
}
# The families by seed, in an order that makes a short run of seeds varied too.
_TURNS = random.Random(0).sample(list(FAMILIES), sum(FAMILIES.values()), counts=FAMILIES.values())

# What good kernels reach on two cores with AVX2. They are fixed, so that a seed means one program on every machine.
FLOPS_PER_SECOND, BYTES_PER_SECOND = 120e9, 80e9
# The least and most seconds of a call, and the most bytes of a tensor. Most are quick to measure, though well above
# the cost of a call. Some are large, so that the model also knows the outer caches and the memory.
SMALL, LARGE = (20e-6, 800e-6, 4 << 20), (800e-6, 20e-3, 48 << 20)
LARGE_EVERY, LARGE_SCALE = 7, 3


def program(seed: int) -> PrimFunc:
    """The program of a seed, named after its family. It has the sizes of no row of the benchmarks."""
    family = _TURNS[seed % len(_TURNS)]
    rng = random.Random(seed)
    limits, scale = (SMALL, 1) if seed % LARGE_EVERY < LARGE_EVERY - 1 else (LARGE, LARGE_SCALE)
    while True:
        func = family(Draw(rng, scale))
        if _is_within(func, *limits) and _sizes(func) not in _benchmarked():
            return func


def _is_within(func: PrimFunc, shortest: float, longest: float, most_bytes: int) -> bool:
    seconds = flops(func) / FLOPS_PER_SECOND + func.nbytes / BYTES_PER_SECOND
    largest = max(buffer.nbytes for buffer in (*func.buffers, *func.root.allocs))
    return shortest <= seconds <= longest and largest <= most_bytes


def _sizes(func: PrimFunc) -> tuple[int, ...]:
    """The numbers of elements of the three largest parameters, which another layout or a bias does not change."""
    return tuple(sorted(math.prod(buffer.shape) for buffer in func.buffers)[-3:])


@cache
def _benchmarked() -> set[tuple[int, ...]]:
    return {_sizes(case.func) for case in CASES.values()} | {_sizes(formula()) for formula in FORMULAS.values()}
