"""Serving a saved model beside ONNX Runtime: from a new process to the first result, and memory over many shapes.

The sides take turns, each in a new process. Prints Markdown tables, and fails if an output is wrong.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import sketchtune
from benchmarks.hub import MODELS, fetch
from benchmarks.table import print_head, print_row
from benchmarks.timing import median_times

TOLERANCE = 1e-3
BATCHES, LENGTHS = range(1, 9), range(1, 513)
# Each case is a model of the hub and the sizes to compile it for. Its first call has the hub's inputs.
CASES = {
    "resnet18": ("resnet18", {}),
    "minilm": ("minilm", {"batch_size": 1, "sequence_length": 128}),
    "minilm_ranges": ("minilm", {"batch_size": BATCHES, "sequence_length": LENGTHS}),
}
SIDES = "sketchtune", "ONNX Runtime"


def saved(case, source, folder):
    """Compile a case on guesses and save it, unless the folder has it."""
    if not (path := folder / f"{case}.st").exists():
        with warnings.catch_warnings(action="ignore"):
            sketchtune.from_onnx(source, shapes=CASES[case][1]).compile(database=None).save(path)
    return path


def side(path, inputs, *calls):
    """Return the seconds from starting a process to its first result, its peak MiB then, and its last line."""
    script, cores = Path(__file__).with_name("serving_side.py"), sketchtune.Target("cpu").cores
    start = time.perf_counter()
    command = [sys.executable, "-P", *map(str, (script, path, cores, inputs, *calls))]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak, _, _ = json.loads(process.stdout.readline())
        return time.perf_counter() - start, peak, json.loads(process.stdout.readline())


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def print_start(case, paths, inputs, rounds):
    """Print a row for a file that the system has cached, and one for an evicted file. Returns the sides' results."""
    results = [side(path, inputs)[2] for path in paths]  # which also leaves Python's bytecode cached
    for state, prepare in ("cached", lambda path: None), ("evicted", evict):
        turns = [[prepare(path) or side(path, inputs)[:2] for path in paths] for _ in range(rounds)]
        (ours, our_peak), (theirs, their_peak) = np.median(turns, axis=0)
        times = f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}"
        peaks = f"{our_peak:.0f}", f"{their_peak:.0f}", f"{our_peak / their_peak:.2f}"
        print_row([case, state, f"{paths[0].stat().st_size / 2**20:.0f}", *times, *peaks])
    return results


def print_growth(paths, inputs, calls):
    """Call each side at the largest shape, and then at random ones. Returns their results."""
    shape, rng = (BATCHES[-1], LENGTHS[-1]), np.random.default_rng(0)
    ones = np.ones(shape, np.int64)
    np.savez(inputs, input_ids=rng.integers(1000, 30000, shape), attention_mask=ones, token_type_ids=0 * ones)
    print_head(
        ["Resident (and private) MiB", "After the largest shape", f"{calls // 10} calls", f"{calls} calls", "Peak"]
    )
    results = [side(path, inputs, calls)[2] for path in paths]
    for name, result in zip(SIDES, results):
        now = (f"{resident:.1f} ({private:.1f})" for _, resident, private in result["trail"])
        print_row([name, *now, f"{result['trail'][-1][0]:.0f}"])
    return results


def print_call_costs(folder):
    """Time a model that does next to nothing, so that what remains is the call itself."""
    import onnx
    import onnxruntime

    text = '<ir_version: 10, opset_import: ["": 18]> g (float[n] x, float[n] z) => (float[n] y) { y = Add(x, z) }'
    onnx.save(onnx.parser.parse_model(text), path := Path(folder, "add.onnx"))
    with warnings.catch_warnings(action="ignore"):
        run = sketchtune.from_onnx(path, shapes={"n": range(1, 9)}).compile(database=None)
    session, inputs = onnxruntime.InferenceSession(path), dict.fromkeys("xz", np.ones(8, np.float32))
    ours, theirs = median_times(dict(zip(SIDES, (lambda: run(inputs), lambda: session.run(None, inputs))))).values()
    print(f"\nA call that adds 8 numbers takes {ours * 1e6:.1f} us, and {theirs * 1e6:.1f} in {SIDES[1]}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; by default all")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the saved models here, and reuse them")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep the ONNX files here, and reuse them")
    parser.add_argument("--rounds", type=int, default=7, help="processes that each side starts; 0 skips that table")
    parser.add_argument("--calls", type=int, default=1000, help="calls at random shapes; 0 skips that table")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"unknown case {unknown[0]}; the known ones are {', '.join(CASES)}")
    if not options.rounds and not (options.calls and "minilm_ranges" in (options.cases or CASES)):
        parser.error("with --rounds 0 there is only the table of minilm_ranges, which needs --calls")

    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        sources = {case: fetch(CASES[case][0], options.models or temporary) for case in options.cases or CASES}
        paths = {case: (saved(case, source, folder), source) for case, source in sources.items()}
        inputs, results = Path(temporary, "inputs.npz"), []
        if options.rounds:
            print_head(["Model", "File", "MiB", "First result, s", SIDES[1], "Ratio", "Peak, MiB", SIDES[1], "Ratio"])
        for case in paths if options.rounds else ():
            np.savez(inputs, **MODELS[CASES[case][0]].inputs(np.random.default_rng(0)))
            results.append(print_start(case, paths[case], inputs, options.rounds))
        if options.rounds:
            print_call_costs(temporary)
        if options.calls and "minilm_ranges" in paths:
            print()
            results.append(print_growth(paths["minilm_ranges"], inputs, options.calls))
    difference = np.max([np.abs(np.subtract(ours["sample"], theirs["sample"])).max() for ours, theirs in results])
    print(f"\nThe largest difference in a sample of the outputs is {difference:.1e}.")
    if not difference <= TOLERANCE:
        sys.exit("failed: the outputs differ")


if __name__ == "__main__":
    main()
