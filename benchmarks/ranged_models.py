"""Models that are compiled once for ranges of sizes, beside ONNX Runtime over a spread of shapes.

Each side has a process of its own, and they take turns. Prints Markdown tables, and fails if an output is wrong.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.hub import fetch
from benchmarks.models import RIVAL, TOLERANCE, load_rival, loaded
from benchmarks.table import print_head, print_row
from benchmarks.timing import from_python, in_turns

SENTENCES = {"batch_size": range(1, 9), "sequence_length": range(1, 513)}
IMAGES = {"batch": range(1, 9), "height": range(96, 385), "width": range(96, 385)}
SENTENCE_SHAPES = [(1, 1), (1, 7), (1, 19), (1, 47), (1, 128), (1, 251), (1, 512), (2, 13), (3, 67), (4, 33), (5, 173)]
SENTENCE_SHAPES += [(7, 5), (8, 16), (8, 97), (8, 512)]
IMAGE_SHAPES = [(1, 96, 96), (1, 131, 173), (1, 224, 224), (1, 384, 384), (2, 160, 160), (3, 97, 251), (4, 224, 224)]
IMAGE_SHAPES += [(5, 128, 128), (7, 199, 149), (8, 96, 96), (8, 320, 320)]
CASES = {
    "minilm": (SENTENCES, SENTENCE_SHAPES),
    "resnet18_dynamic": (IMAGES, IMAGE_SHAPES),
    "resnet50_dynamic": (IMAGES, IMAGE_SHAPES),
}


def inputs_at(shape):
    rng = np.random.default_rng(0)
    if len(shape) == 3:
        return {"input": rng.standard_normal((shape[0], 3, *shape[1:]), np.float32)}
    mask = (np.arange(shape[1]) < rng.integers(shape[1] // 2, shape[1], (shape[0], 1)) + 1).astype(np.int64)
    return {"input_ids": rng.integers(1000, 30000, shape) * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def saved(name, source, folder, time_limit):
    """Tune a model if there is a budget, then compile and save it; unless the folder has it."""
    import sketchtune

    if not (path := folder / f"{name}.st").exists():
        start, database = time.perf_counter(), folder / f"{name}.db"
        model = sketchtune.from_onnx(source, shapes=CASES[name][0])
        with warnings.catch_warnings(action="ignore"):
            if time_limit:
                model.tune(time_limit=time_limit, database=database, progress=False, seed=0)
            model.compile(database=database).save(path)
        print(f"{name}: {time.perf_counter() - start:.0f} s in all, with {time_limit:g} s of tuning.", flush=True)
    return path


def load_ours(path):
    import sketchtune

    loaded.update(run=sketchtune.load(path))


def outputs(shape):
    loaded.update(inputs=inputs_at(shape))
    return loaded["run"](loaded["inputs"])


def turn():
    return from_python(partial(loaded["run"], loaded["inputs"]))()


def workloads():
    times = Counter()
    for layer in loaded["run"].profile(loaded["inputs"]):
        times[layer.workload] += layer.latency
    return ", ".join(f"{name} {seconds * 1e3:.2f}" for name, seconds in times.most_common(8))


def compare(name, source, path, cores, options):
    """Print a row for each shape, and return the largest difference in an output."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as rival:
        ours.submit(load_ours, path).result()
        rival.submit(load_rival, name.removesuffix("_dynamic"), source, cores).result()
        print_head([f"{name}: {', '.join(CASES[name][0])}", "Ours, ms", f"{RIVAL}, ms", "Speed"])
        speeds, errors = [], []
        for shape in CASES[name][1]:
            found, expected = (side.submit(outputs, shape).result() for side in (ours, rival))
            errors += [np.abs(found[key] - expected[key]).max() for key in expected]
            timers = {side: lambda side=side: side.submit(turn).result() for side in (ours, rival)}
            times = in_turns(timers, options.rounds)
            speeds.append(times[rival] / times[ours])
            where = [ours.submit(workloads).result()] if options.workloads else []
            cells = f"{times[ours] * 1e3:.2f}", f"{times[rival] * 1e3:.2f}", f"{speeds[-1]:.2f}"
            print_row([", ".join(map(str, shape)), *cells, *where])
    summary = f"Geometric mean {statistics.geometric_mean(speeds):.2f}, lowest {min(speeds):.2f}"
    print(f"\n{summary}; the largest difference is {np.max(errors):.1e}.\n")
    return np.max(errors)


def main():
    import sketchtune

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CASES)}; by default all")
    parser.add_argument("--time-limit", type=float, default=0, help="seconds of tuning for each; by default none")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the saved models here, and reuse them")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep the ONNX files here, and reuse them")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side gets at a shape; 0 only compiles")
    parser.add_argument("--workloads", action="store_true", help="also print where the milliseconds go")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"unknown model {unknown[0]}; the known ones are {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for name in options.names or CASES:
            path = saved(name, source := fetch(name, options.models or temporary), folder, options.time_limit)
            if options.rounds and not compare(name, source, path, sketchtune.Target("cpu").cores, options) <= TOLERANCE:
                sys.exit(f"failed: {name}")


if __name__ == "__main__":
    main()
