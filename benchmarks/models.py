"""Tune whole models, and compare their outputs, speed and peak memory with ONNX Runtime's, untuned and tuned.

Each side has a process of its own, and they take turns. Prints a Markdown table, and fails if an output is wrong.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.hub import MODELS, fetch
from benchmarks.table import print_head, print_row
from benchmarks.timing import in_turns

TOLERANCE = 1e-3
ROUNDS = 15
RUNS = 7  # in a turn; their median ignores the first, which finds the caches cold
RIVAL = "ONNX Runtime"
HEADINGS = "Model", "Side", "Latency, ms", "Speed", "Largest difference", "Peak memory, MiB", "Memory", "Loading, s"

loaded = {}  # in a side's process


def inputs_of(name):
    return MODELS[name].inputs(np.random.default_rng(0))


def read(name, path):
    import sketchtune  # here, so that it does not count toward the rival's memory

    return sketchtune.from_onnx(path, shapes={key: array.shape for key, array in inputs_of(name).items()})


def load_ours(name, path, database):
    with warnings.catch_warnings(action="ignore" if database is None else "default"):
        loaded.update(run=read(name, path).compile(database=database), inputs=inputs_of(name))


def load_rival(name, path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    loaded.update(run=lambda inputs: dict(zip(names, session.run(names, inputs))), inputs=inputs_of(name))


def outputs():
    return loaded["run"](loaded["inputs"])


def turn():
    clock = [time.perf_counter()]
    for _ in range(RUNS):
        outputs()
        clock.append(time.perf_counter())
    return statistics.median(np.diff(clock))


def peak_mib():
    """Of this process since it started; `getrusage` would count its parent's too."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def layers():
    return [layer._asdict() for layer in loaded["run"].profile(loaded["inputs"])]


def compare(name, path, database, cores, options):
    """Print a row for each side. Returns whether all outputs were right, and the layers of the last side."""
    sides = {RIVAL: (load_rival, cores), "untuned": (load_ours, None), "tuned": (load_ours, database)}
    sides = {side: how for side, how in sides.items() if side in (RIVAL, *options.sides)}
    with ExitStack() as stack:
        processes, loading = {}, {}
        for side, (load, argument) in sides.items():
            start = time.perf_counter()
            processes[side] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            processes[side].submit(load, name, path, argument).result()
            loading[side] = time.perf_counter() - start

        def ask(side, function):
            return processes[side].submit(function).result()

        results = {side: ask(side, outputs) for side in sides}
        times = in_turns({side: lambda side=side: ask(side, turn) for side in sides}, options.rounds)
        peaks = {side: ask(side, peak_mib) for side in sides}
        profile = ask(list(sides)[-1], layers)
    errors = {
        side: np.max([np.abs(found[key] - expected).max() for key, expected in results[RIVAL].items()])
        for side, found in results.items()
    }
    for side in sides:
        speed = f"{times[side] * 1e3:.2f}", f"{times[RIVAL] / times[side]:.2f}"
        memory = peaks[side], f"{peaks[side] / peaks[RIVAL]:.2f}"
        print_row(
            [name, side, *speed, "-" if side == RIVAL else f"{errors[side]:.1e}", *memory, f"{loading[side]:.1f}"]
        )
    return all(error <= TOLERANCE for error in errors.values()), profile


def print_workloads(name, profile):
    by_workload = defaultdict(list)
    for layer in profile:
        by_workload[layer["workload"], layer["origin"]].append(layer["latency"])
    print()
    print_head([f"Workload of {name}", "Origin", "Calls", "Each, us", "All, ms"])
    for (workload, origin), times in by_workload.items():
        print_row([workload, origin, len(times), f"{statistics.mean(times) * 1e6:.0f}", f"{sum(times) * 1e3:.2f}"])


def main():
    import onnxruntime

    import sketchtune

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(MODELS)}; by default all")
    parser.add_argument("--time-limit", type=float, default=600, help="seconds of tuning for each; 0 only times")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep a database of each model here, and add to it")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep the ONNX files here, and reuse them")
    parser.add_argument("--sides", nargs="+", choices=["untuned", "tuned"], default=["untuned", "tuned"])
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="turns that each side gets")
    parser.add_argument("--workloads", action="store_true", help="also print where the time goes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]}; the known ones are {', '.join(MODELS)}")

    target = sketchtune.Target("cpu")
    print(f"{target.model}, {target.arch}, {target.cores} cores; {RIVAL} {onnxruntime.__version__}.")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        paths = {name: fetch(name, options.models or temporary) for name in options.names or MODELS}
        for name, path in paths.items() if options.time_limit and "tuned" in options.sides else ():
            budget = {"time_limit": options.time_limit, "seed": options.seed}
            try:
                results = read(name, path).tune(database=folder / f"{name}.db", progress=False, **budget)
            except sketchtune.Error as error:  # Guesses stand in for the workloads that it names.
                print(f"{name}: {error}")
                continue
            trials = sum(result.trials for result in results)
            print(f"{name}: {trials} trials of {len(results)} workloads in {options.time_limit:g} s.", flush=True)
        print()
        print_head(HEADINGS)
        found = {
            name: compare(name, path, folder / f"{name}.db", target.cores, options) for name, path in paths.items()
        }
    for name, (_, profile) in found.items() if options.workloads else ():
        print_workloads(name, profile)
    if wrong := [name for name, (is_right, _) in found.items() if not is_right]:
        sys.exit(f"failed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
