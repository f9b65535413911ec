"""How long a model takes to compile in a new process: with an empty cache, with a full one, and in an earlier commit.

    python -m benchmarks.starting [--against COMMIT] [MODEL ...]

A time runs from before the first import to the end of `compile`, with an empty database. The compiled models then run
in turns, to show that a quicker compile has not made a slower model. It fails if their outputs differ.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.hub import MODELS, fetch
from benchmarks.table import print_head, print_row
from benchmarks.timing import in_turns

ROOT = Path(__file__).parent.parent
RELEASE = "babaf6c"
TOLERANCE = 1e-3
HEADINGS = "Model", "Before, s", "First, s", "First / before", "Second, s", "Latency before, ms", "Now", "Speed"


class Side:
    """A process that has compiled a model with the sketchtune of a checkout."""

    def __init__(self, checkout, model, folder, stack):
        cache = {"SKETCHTUNE_CACHE_DIR": str(folder / "cache"), "SKETCHTUNE_CACHE_MB": "256"}
        script, outputs = Path(__file__).with_name("starting_side.py"), folder / "outputs.npz"
        self._process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-P", script, model, folder / "inputs.npz", outputs],
                env={**os.environ, **cache, "PYTHONPATH": str(checkout)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        self.seconds = float(self._process.stdout.readline())
        self.outputs = list(np.load(outputs).values())

    def turn(self):
        print(file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


def row(name, model, earlier, rounds):
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary)
        np.savez(folder / "inputs.npz", **MODELS[name].inputs(np.random.default_rng(0)))
        before, first, second = (Side(checkout, model, folder, stack) for checkout in (earlier, ROOT, ROOT))
        times = in_turns({before: before.turn, first: first.turn}, rounds)
    for side in (first, second):
        for found, expected in zip(side.outputs, before.outputs, strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE, err_msg=name)
    seconds = before.seconds, first.seconds, first.seconds / before.seconds, second.seconds
    latencies = times[before] * 1e3, times[first] * 1e3, times[before] / times[first]
    return [name, *(f"{figure:.2f}" for figure in (*seconds, *latencies))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[name for name in MODELS if not name.startswith("transposed")])
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT", help="by default the last release")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep the ONNX files here, and reuse them")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side gets")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        earlier = Path(temporary)
        archive = subprocess.check_output(["git", "archive", options.against, "sketchtune"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        # Both sides have their bytecode, as an installed package has.
        packages = earlier / "sketchtune", ROOT / "sketchtune"
        subprocess.run([sys.executable, "-m", "compileall", "-q", *packages], check=True)
        print_head(HEADINGS)
        for name in options.names:
            print_row(row(name, fetch(name, options.models or temporary), earlier, options.rounds))


if __name__ == "__main__":
    main()
