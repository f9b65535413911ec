"""Kernels that are tuned once for 1 to 512 rows, beside kernels that are tuned for each size.

The range gets as long as the ten sizes together. Prints a Markdown table, and fails if two results differ.
"""

import argparse
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import sketchtune
from benchmarks.table import print_head, print_row
from benchmarks.timing import in_turns, natively
from sketchtune import workloads

ROWS = range(1, 513)
SIZES = 2, 5, 13, 32, 47, 100, 128, 251, 389, 512
TOLERANCE = 1e-3
PROGRAMS = {
    "product": lambda rows: workloads.get("GMM", m=rows, n=768, k=768).with_attr("layout_free_buffers", [1]),
    "softmax": lambda rows: workloads.get("SFM", m=rows, n=1000),
    "attention": lambda rows: workloads.get("ATT", heads=8, seq=rows, dim=64),
}


def kernel_of(func, seconds, database):
    """Tune unless the database has a record. With no time it is the guess."""
    with sketchtune.Database(database) as opened, warnings.catch_warnings(action="ignore"):
        if seconds and not opened.best(func, sketchtune.Target("cpu")):
            sketchtune.tune(func, time_limit=seconds, database=opened, progress=False, seed=0)
        return sketchtune.compile(func, database=opened)


def speed(ranged, fixed, rounds):
    """The time of the kernel for one size over that of the kernel for the range, on the same arrays."""
    rng, constant = np.random.default_rng(0), fixed.func.attrs.get("layout_free_buffers", [])
    arrays = {p.name: rng.standard_normal(p.shape, np.float32) for p in fixed.params if p.role == "input"}
    weights = {fixed.params[at].name: arrays.pop(fixed.params[at].name) for at in constant}
    kernels = [kernel.bind(**weights) for kernel in (ranged, fixed)]
    found, expected = (kernel(**arrays) for kernel in kernels)
    if not np.abs(found - expected).max() <= TOLERANCE:
        sys.exit(f"failed: the kernels of {fixed.func.name} differ")
    timers = {k: natively(lambda n, k=k: k.time(*arrays.values(), found, repeats=n) / n) for k in kernels}
    times = in_turns(timers, rounds, pause=0)
    return times[kernels[1]] / times[kernels[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(PROGRAMS)}; by default all")
    parser.add_argument("--time-limit", type=float, default=3, help="seconds of tuning for each fixed size; 0 guesses")
    parser.add_argument("--range-limit", type=float, default=30, help="and for the whole range")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the databases here, and reuse their records")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print_head(["Rows", *SIZES, "Geometric mean", "Lowest"])
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for name in options.names or PROGRAMS:
            # The databases are apart, so that neither side learns from the other.
            ranged = kernel_of(PROGRAMS[name](ROWS), options.range_limit, folder / "ranges.db")
            fixed = (kernel_of(PROGRAMS[name](rows), options.time_limit, folder / "fixed.db") for rows in SIZES)
            speeds = [speed(ranged, kernel, options.rounds) for kernel in fixed]
            print_row([name, *(f"{each:.2f}" for each in (*speeds, statistics.geometric_mean(speeds), min(speeds)))])


if __name__ == "__main__":
    main()
