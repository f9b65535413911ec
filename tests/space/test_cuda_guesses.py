"""Kernels that earlier CUDA rules guessed stay in the space, and no guess is estimated to be slower than they are.

    python -m tests.space.test_cuda_guesses

checks each row of `make bench-gpu`, two thin products, and three rows for `sm_80`; the test takes two of them.
`reference/cuda-guesses.json.gz` has the four first picks for each, from when one site held a product's whole tiling:
the trace as it was stored then, and the named decisions that give it now.
"""

import gzip
import json
import re
from pathlib import Path
from random import Random

import pytest

from harness.casts import spelt
from sketchtune import ScheduleError, Target, design_space
from sketchtune.builder import compile_func
from sketchtune.cost_model import extract
from sketchtune.schedule.schedule import replayed
from sketchtune.schedule.trace import Trace
from sketchtune.space.sketch import site_names
from tests.space.sketches import best_by_estimate

ROWS = json.loads(gzip.decompress((Path(__file__).parent / "reference" / "cuda-guesses.json.gz").read_bytes()))


def source(sch, target):
    """With the names of its variables replaced by their numbers."""
    numbers, text = {}, compile_func(sch.func, target).source
    return re.sub(r"\b[A-Za-z]\w*_\b", lambda name: f"v{numbers.setdefault(name[0], len(numbers))}_", text)


def sources(sketches, decisions):
    """Those of the sketches that have just these sites, with just these decisions."""
    for sketch in sketches:
        try:
            sch = sketch.candidate(Random(0), decisions)
        except ScheduleError:
            continue
        if dict(zip(site_names(sch.trace), sch.trace.decisions)) == decisions:
            yield source(sch, sketch.target)


def check(row, count=None):
    """Returns today's guess, and its estimated time over that of the earlier one."""
    func, target = spelt(row["workload"]), Target("cuda", arch=row["arch"])
    sketches, stored = design_space(func, target), row["candidates"][:count]
    earlier = [replayed(func, Trace.from_json(candidate["trace"])) for candidate in stored]
    for sch, candidate in zip(earlier, stored):
        assert source(sch, target) in sources(sketches, candidate["decisions"]), candidate["decisions"]
    (guess,) = best_by_estimate(sketches, Random(0), 1)
    assert source(guess.schedule, target) == source(earlier[0], target) or not row["stays_first"]
    now, then = (extract(sch.func, target).seconds.sum() for sch in (guess.schedule, earlier[0]))
    assert now <= then * 1.0001
    return guess, now / then


@pytest.mark.parametrize("number", [0, 9], ids=["float32", "float16"])
def test_a_large_product_keeps_its_kernel(number):
    check(ROWS[number], 1)


if __name__ == "__main__":
    for row in ROWS:
        guess, ratio = check(row)
        print(f"{row['workload']} for {row['arch']}: {ratio:.3f} of the earlier estimate, with {guess.decisions}")
