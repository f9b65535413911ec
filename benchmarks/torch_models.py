"""Time `torch.compile(backend="sketchtune")` beside eager PyTorch and frozen Inductor, and compare the results.

Each phase of each model is a process of its own, whose outcome goes to `--keep`; one that is there is not run again.
The phases `first-ours` and `first-inductor` time a first call with empty caches, `tune` makes records, and `time` takes
the sides in turns from the caches that those have left. Prints a Markdown table, and fails if a result is wrong.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import torch._inductor.config

from benchmarks.table import print_head, print_row
from benchmarks.timing import median_times
from benchmarks.torch_zoo import MODELS, TRAINED, build
from harness.torch_cases import recorded_plans

TOLERANCE = 1e-3  # as a share of the largest magnitude among the results
PHASES = "first-ours", "first-inductor", "tune", "time"
HEADINGS = "Model", "Eager, ms", "Inductor, ms", "Untuned", "Tuned", "Left to PyTorch", "First call, s", "Inductor's, s"


def ours(module, **options):
    return torch.compile(module, backend="sketchtune", options={"database": None, "progress": False} | options)


def inductor(module):
    """Dynamo reads the setting too, so it is in force around each call."""
    return torch._inductor.config.patch(freezing=not module.training)(torch.compile(module))


def run_phase(phase, name, folder, options):
    caches = {"SKETCHTUNE_CACHE_DIR": folder / "ours", "TORCHINDUCTOR_CACHE_DIR": folder / "inductor"}
    os.environ.update({variable: str(path) for variable, path in caches.items()}, SKETCHTUNE_CACHE_MB="1024")
    (module, one_pass), database = build(name), folder / "tuning.db"
    if phase == "time":
        return timed(module, one_pass, database, options.rounds)
    shutil.rmtree(folder / phase.removeprefix("first-"), ignore_errors=True)
    budget = {"database": database, "time_limit": options.time_limit, "seed": 0} if phase == "tune" else {}
    start = time.perf_counter()
    one_pass(inductor(module) if phase == "first-inductor" else ours(module, **budget))
    return time.perf_counter() - start


def timed(module, one_pass, database, rounds):
    sides = {"eager": module, "inductor": inductor(module), "untuned": ours(module)}
    sides |= {"tuned": ours(module, database=database)} if database.exists() else {}
    one_pass(sides["inductor"])
    expected, errors = one_pass(module), []
    for side in list(sides)[2:]:
        with recorded_plans() as plans:
            differences = [(x - y).abs().max() for x, y in zip(one_pass(sides[side]), expected, strict=True)]
        errors.append(torch.stack(differences).max() / max(x.abs().max() for x in expected))
    workloads = defaultdict(list)
    for layer in (layer for plan in plans for part in plan.parts for layer in part.model.profile()):
        workloads[layer.workload].append((layer.latency, layer.flops))
    return {
        "seconds": median_times({side: partial(one_pass, run) for side, run in sides.items()}, rounds),
        "error": torch.stack(errors).max().item(),
        "left": [sum(plan.left.total() for plan in plans), sum(plan.operators for plan in plans)],
        "workloads": workloads,
    }


def speeds(seconds):
    """Return the speed of each of our sides, as a multiple of the faster rival's."""
    best = min(seconds["eager"], seconds["inductor"])
    return {side: best / seconds[side] for side in ("untuned", "tuned") if side in seconds}


def print_tables(found, with_workloads):
    def cell(number, digits=2):
        return "-" if number is None else f"{number:.{digits}f}"

    print_head(HEADINGS)
    for name, phases in found.items():
        seconds, left = phases["time"]["seconds"], phases["time"]["left"]
        rivals = (cell(seconds[side] * 1e3, 1) for side in ("eager", "inductor"))
        firsts = (cell(phases.get(phase), 1) for phase in PHASES[:2])
        ratios = (cell(speeds(seconds).get(side)) for side in ("untuned", "tuned"))
        print_row([name, *rivals, *ratios, f"{left[0]} of {left[1]}", *firsts])
    inferring = [speeds(phases["time"]["seconds"]) for name, phases in found.items() if name in MODELS]
    columns = ([each.get(side) for each in inferring] for side in ("untuned", "tuned"))
    means = (cell(statistics.geometric_mean(column) if column and all(column) else None) for column in columns)
    print_row(["Geometric mean, without training", "", "", *means, "", "", ""])
    for name, phases in found.items() if with_workloads else ():
        print()
        print_head([f"Workload of {name}", "Calls", "All, ms", "GFLOP/s"])
        for workload, calls in phases["time"]["workloads"].items():
            latency, flops = map(sum, zip(*calls))
            print_row([workload, len(calls), cell(latency * 1e3), cell(flops / latency / 1e9, 0)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(MODELS | TRAINED)}; by default all")
    parser.add_argument("--phases", nargs="*", choices=PHASES, default=PHASES, help="with none, it only prints")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep outcomes, records and caches here")
    parser.add_argument("--again", action="store_true", help="run these phases even if their outcomes are kept")
    parser.add_argument("--time-limit", type=float, default=120, help="seconds of tuning for each graph")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side gets")
    parser.add_argument("--workloads", action="store_true", help="also print where our time goes")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)  # one phase, in this process
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MODELS | TRAINED]:
        parser.error(f"unknown model {unknown[0]}")
    if options.here:
        (name,), (phase,) = options.names, options.phases
        outcome = run_phase(phase, name, folder := options.keep.resolve() / name, options)
        (folder / f"{phase}.json").write_text(json.dumps(outcome))
        return

    with tempfile.TemporaryDirectory() as temporary:
        keep, found = options.keep or Path(temporary), {}
        settings = [f"--keep={keep}", f"--time-limit={options.time_limit}", f"--rounds={options.rounds}", "--here"]
        for name in options.names or MODELS | TRAINED:
            (folder := keep / name).mkdir(parents=True, exist_ok=True)
            for phase in options.phases:
                if options.again or not (folder / f"{phase}.json").exists():
                    subprocess.run(
                        [sys.executable, "-m", __spec__.name, name, *settings, "--phases", phase], check=True
                    )
            found[name] = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    print_tables(found := {name: phases for name, phases in found.items() if "time" in phases}, options.workloads)
    if wrong := [name for name, phases in found.items() if not phases["time"]["error"] <= TOLERANCE]:
        sys.exit(f"failed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
