"""Tune each program, check its kernel, and time it and the untuned guess beside its peers.

Prints a Markdown table, and fails if a program gets no kernel or a wrong one.
"""

import argparse
import sys
import time
import warnings
from functools import partial
from statistics import geometric_mean

import numba
import numpy as np
import onnxruntime
import torch

import sketchtune
from benchmarks.operators.formulas import FORMULAS
from benchmarks.operators.loops import LOOPS
from benchmarks.operators.peers import CONTESTS
from benchmarks.table import print_head, print_row
from benchmarks.timing import ROUNDS, median_times
from sketchtune.analysis.constants import LAYOUT_FREE
from sketchtune.report.text import duration

LIBRARIES = {"NumPy": np, "PyTorch": torch, "Numba": numba, "ONNX Runtime": onnxruntime}
PROGRAMS = FORMULAS | LOOPS
SETS = {"formulas": list(FORMULAS), "loops": list(LOOPS)}
HEADINGS = "Program", "Untuned", "Tuned", "Best peer", "Its time", "Untuned speed", "Speed", "Right", "Trials"
HEADINGS += ("Compile, s",)


def random_inputs(func):
    rng = np.random.default_rng(0)

    def array(shape, dtype):
        if dtype.kind == "f":
            return rng.standard_normal(shape, dtype)
        return rng.integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)

    return [array(param.shape, np.dtype(param.dtype)) for param in func.params if param.role != "output"]


def call_of(kernel, func, inputs):
    """The kernel's call, with its constant weights packed ahead."""
    constant = func.attrs.get(LAYOUT_FREE, [])
    bound = kernel.bind(**{func.params[at].name: inputs[at] for at in constant}) if constant else kernel
    return partial(bound, *(array for at, array in enumerate(inputs) if at not in constant))


def wrong_sides(calls, contest):
    """The sides whose results are not those of the first peer."""

    def results(call):
        found = call()
        each = found if isinstance(found, tuple | list) else [found]
        return [contest.judged_by(np.asarray(result)).astype(np.float64) for result in each]

    def is_close(actual, expected):
        return np.abs(actual - expected).max() <= contest.tolerance * np.abs(expected).max()

    expected = results(next(iter(contest.peers.values())))
    return [
        side
        for side, call in calls.items()
        if not all(is_close(*pair) for pair in zip(results(call), expected, strict=True))
    ]


def run(name, options):
    """Print one program's row. Returns its untuned and tuned speed over the best peer's, or None if it failed."""
    func, start = PROGRAMS[name](), time.monotonic()
    try:
        with warnings.catch_warnings(action="ignore"):  # that it is a guess
            guess = sketchtune.compile(func, database=None)
        compiling = time.monotonic() - start
        tuned = sketchtune.tune(func, time_limit=options.seconds, seed=options.seed, database=None, progress=False)
    except sketchtune.Error as error:
        print_row([name, " ".join(str(error).split())])
        return None

    contest = CONTESTS[name](*random_inputs(func))
    if wrong := wrong_sides(contest.peers, contest):
        raise AssertionError(f"{wrong[0]} computes something else for {name}")
    ours = {"untuned": call_of(guess, func, contest.inputs), "tuned": call_of(tuned.kernel, func, contest.inputs)}
    is_right = not wrong_sides(ours, contest)
    times = median_times({**ours, **contest.peers}, options.rounds)
    best = min(contest.peers, key=times.get)
    speeds = [times[best] / times[side] for side in ours]
    print_row(
        [
            *(name, *(duration(times[side]) for side in ours), best, duration(times[best])),
            *(*(f"{speed:.2f}" for speed in speeds), "yes" if is_right else "NO", tuned.trials, f"{compiling:.1f}"),
        ]
    )
    return speeds if is_right else None


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("names", nargs="*", default=["formulas"], help=f"some of {', '.join([*SETS, *PROGRAMS])}")
    parser.add_argument("--seconds", type=float, default=20, help="of tuning for each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="turns that each side gets")
    options = parser.parse_args()
    names = [name for given in options.names for name in SETS.get(given, [given])]
    if unknown := [name for name in names if name not in PROGRAMS]:
        parser.error(f"unknown program {unknown[0]}; the known ones are {', '.join(PROGRAMS)}")

    target = sketchtune.Target("cpu")
    torch.set_num_threads(target.cores)
    versions = (f"{name} {module.__version__}" for name, module in LIBRARIES.items())
    print(f"{target.model}, {target.arch}, {target.cores} cores; {', '.join(versions)}.")
    print(f"{options.seconds:g} s of tuning each, from an empty database, seed {options.seed}.\n")
    print_head(HEADINGS)
    with torch.no_grad():
        speeds = {name: run(name, options) for name in names}
    if columns := list(zip(*filter(None, speeds.values()))):
        for heading, summary in ("Geometric mean", geometric_mean), ("Lowest", min):
            print_row([heading, *[""] * 4, *(f"{summary(column):.2f}" for column in columns), "", "", ""])
    if failed := [name for name, found in speeds.items() if found is None]:
        sys.exit(f"failed, and left out of the summary: {', '.join(failed)}")


if __name__ == "__main__":
    main()
