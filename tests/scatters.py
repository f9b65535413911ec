"""Scatters of several kinds, with inputs on which any order of a sum gives the same result."""

import numpy as np

from sketchtune import evaluate, parse

UPDATES = {
    "count": "N[B[i]] += 1",
    "count of checked labels": "N[L[i]] -= 3",
    "weights": "H[L[i], 0] += X[i, 0]",
    "with a total": "H[L[i], 0] += X[i, 0]; N[0] += 1",
    "two bins": "H[L[i] // 2, 0] += X[i, 0]; H[L[i] // 2 + 1, 0] -= X[i, 1]",
    "from floats": 'if X[i, 0] >= 0: N[T.Cast("int32", X[i, 0] * 0.75)] += 1',
    "rows": "H[L[i], j] += X[i, j]",
    "largest": "H[L[i], j] = T.max(H[L[i], j], X[i, j])",
    "least, by a test": "if H[L[i], j] > X[i, j]: H[L[i], j] = X[i, j]",
    "skipped labels": "if L[i] > 0: H[L[i] - 1, j] += X[i, j]",
    "each column": "H[(L[i] + j) % {bins}, j] += X[i, j]",
    "last writer": "H[L[i], j] = X[i, j]",
    "in order": "H[L[i], j] = X[i, j] - H[L[i], j]",
}


def scatter(update, n, bins, width, kinds="RS"):
    return parse(f"""
def f(B: T.Buffer(({n},), "uint8"), L: T.Buffer(({n},), "int32"), X: T.Buffer(({n}, {width})),
      N: T.Buffer(({bins},), "int32"), H: T.Buffer(({bins}, {width}))):
    for row, column in T.grid({n}, {width if "j" in update else 1}):
        with T.block("scatter"):
            i, j = T.axis.remap("{kinds}", [row, column])
            {update.format(bins=bins)}
""")


def arguments(func):
    """The outputs start from something too. Half of the labels are the same."""
    rng, (n, width), bins = np.random.default_rng(0), func.params[2].shape, func.params[3].shape[0]
    labels = rng.integers(0, bins, n) * rng.integers(0, 2, n)
    values = [
        labels % 256,
        labels,
        rng.integers(-4, 5, (n, width)),
        np.arange(bins),
        rng.integers(-9, 2, (bins, width)),
    ]
    return [value.astype(param.dtype) for value, param in zip(values, func.params)]


def expected_of(func):
    evaluate(func, *(expected := arguments(func)))
    return expected


def assert_gives(kernel, func, expected):
    kernel(*(actual := arguments(func)))
    for left, right in zip(actual, expected):
        np.testing.assert_array_equal(left, right)
