"""New shapes with no trials, beside tuned neighbours and with an empty database, against the same shapes fully tuned.

    python -m benchmarks.transfer --db neighbours.db

Without --db the neighbours are tuned first. Each kernel comes from `compile` in a fresh process, whose wall time is
given too. A guess depends on brief timings, so each is made several times, and the figures are medians.
"""

import argparse
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sketchtune
from benchmarks.cases import CASES, OTHER, Case
from benchmarks.table import print_head, print_row
from benchmarks.timing import in_turns, natively
from sketchtune.report.text import duration

# Each new shape, and the reference workload that it is a variation of.
SHAPES = {
    "matmul": (Case(OTHER, "GMM", {"m": 384, "n": 768, "k": 640}), "GMM1024"),
    "convolution": (Case(OTHER, "C2D", {"h": 160, "w": 160, "co": 96, "kernel": 5, "padding": 2}, True), "C2D"),
    "softmax": (Case(OTHER, "SFM", {"m": 384, "n": 1000}), "SFM"),
    "depthwise": (Case(OTHER, "DEP", {"h": 56, "w": 56, "c": 144}, True), "DEP"),
}
COMPILE = """
import pickle, sys, time, sketchtune
kernel = sketchtune.compile(pickle.load(sys.stdin.buffer), database=sys.argv[1])
pickle.dump((time.time(), kernel.origin, kernel), sys.stdout.buffer)
"""


def compile_afresh(func, database, origin):
    """The kernel, and the seconds from before its process started until it had it."""
    start, command = time.time(), [sys.executable, "-W", "ignore", "-c", COMPILE, database]
    end, found, kernel = pickle.loads(subprocess.check_output(command, input=pickle.dumps(func)))
    if found != origin:
        sys.exit(f"{database} gave a kernel by {found}, not by {origin}; it must hold the neighbours and no new shape")
    return kernel, end - start


def timer(kernel, arrays):
    return natively(lambda calls: kernel.time(*arrays, repeats=calls) / calls)


def row(func, neighbours, folder, options):
    # The full tuning has the neighbours too, so it is the best that we can do.
    tuned = shutil.copy(neighbours, folder / "tuned.db")
    sketchtune.tune(func, time_limit=options.time_limit, database=tuned, seed=0, progress=False)
    databases = {"record": tuned, "neighbour": neighbours, "estimate": folder / "missing.db"}
    runs = range(options.runs)
    made = {(way, run): compile_afresh(func, path, way) for way, path in databases.items() for run in runs}
    arrays = [np.random.default_rng(0).standard_normal(param.shape).astype(param.dtype) for param in func.params]
    rivals = {
        (way, run): timer(kernel, arrays) for (way, run), (kernel, _) in made.items() if way != "record" or not run
    }
    times = in_turns(rivals, rounds=5, pause=0)
    shares = [sorted(times["record", 0] / times[way, run] for run in runs) for way in ("neighbour", "estimate")]
    seconds = [statistics.median(made[way, run][1] for run in runs) for way in ("neighbour", "estimate", "record")]
    speeds = [f"{statistics.median(share):.2f} ({share[0]:.2f} to {share[-1]:.2f})" for share in shares]
    return [duration(times["record", 0]), *speeds, *(f"{each:.2f}" for each in seconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"some of {', '.join(SHAPES)}")
    parser.add_argument("--db", type=Path, help="a database of tuned neighbours, which is left as it is")
    parser.add_argument("--time-limit", type=float, default=22, help="seconds for each full tuning")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        neighbours = options.db or Path(folder, "neighbours.db")
        for name in [] if options.db else options.shapes:
            func = CASES[SHAPES[name][1]].func
            sketchtune.tune(func, time_limit=options.time_limit, database=neighbours, seed=0, progress=False)
        speeds = "Speed beside neighbours", "Speed with no database"
        print_head(["Shape", "Tuned", *speeds, "Beside neighbours, s", "With no database, s", "Replay, s"])
        for name in options.shapes:
            print_row([name, *row(SHAPES[name][0].func, neighbours, Path(folder), options)])


if __name__ == "__main__":
    main()
