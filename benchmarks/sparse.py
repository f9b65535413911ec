"""How a sparse product's time grows with its size, beside SciPy's. Prints a Markdown table."""

import warnings
from functools import partial

import numpy as np
from scipy.sparse import csr_matrix

import sketchtune
from benchmarks.operators.loops import spmm
from benchmarks.table import print_head, print_row
from benchmarks.timing import median_times
from sketchtune.report.text import duration

ROWS, PER_ROW, COLUMNS = (8192, 81920), 16, 64


def calls(rows):
    rng, count = np.random.default_rng(0), rows * PER_ROW
    starts = np.int32([0, *np.sort(rng.integers(0, count, rows - 1)), count])
    columns, values = rng.integers(0, rows, count, np.int32), rng.standard_normal(count, np.float32)
    dense = rng.standard_normal((rows, COLUMNS), np.float32)
    with warnings.catch_warnings(action="ignore"):  # that it is a guess
        kernel = sketchtune.compile(spmm(rows, count, COLUMNS), database=None)
    ours, matrix = partial(kernel, starts, columns, values, dense), csr_matrix((values, columns, starts), (rows, rows))
    np.testing.assert_allclose(ours(), matrix @ dense, atol=1e-4)
    return {(rows, "ours"): ours, (rows, "SciPy"): partial(matrix.dot, dense)}


def main():
    times = median_times({side: call for rows in ROWS for side, call in calls(rows).items()})
    print_head(["Rows", "Untuned kernel", "SciPy"])
    for rows in ROWS:
        print_row([f"{rows:,}", duration(times[rows, "ours"]), duration(times[rows, "SciPy"])])
    print_row(["Growth", *(f"{times[ROWS[1], side] / times[ROWS[0], side]:.1f}" for side in ("ours", "SciPy"))])


if __name__ == "__main__":
    main()
