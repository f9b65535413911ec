"""Random programs with random schedules, bindings and scopes: each is refused, or gives the evaluator's result.

    python -m tests.builder.cuda.fuzz FIRST_SEED COUNT

The bindings are written into the tree, past the checks of `bind`, as a script may have them.
"""

import sys
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np

import sketchtune
from sketchtune import Schedule, Target
from sketchtune.analysis.launch import PIPELINE_STAGES
from sketchtune.builder.tree import map_loops
from sketchtune.ir.rewrite import Rewrite
from tests.fuzz.loops import LoopProgram
from tests.fuzz.programs import Program, arguments
from tests.fuzz.schedules import WEIGHTS, schedule_at_random

TARGET = Target("cuda", arch="sm_90")
AXES = ["threadIdx.x"] * 4 + ["threadIdx.y", "threadIdx.y", "vthread.x", "vthread.x", "blockIdx.x", "blockIdx.y"]
ATTEMPTS = 8


def bound_at_random(func, rng):
    share = rng.choice([0.2, 0.4, 0.7])

    def bind(loop):
        if rng.random() < share:
            return (replace(loop, kind="thread_binding", thread=rng.choice(AXES)),)
        return (replace(loop, attrs={**loop.attrs, PIPELINE_STAGES: rng.randint(1, 3)}),)

    scopes = {buffer: replace(buffer, scope=rng.choice(["global", "shared", "local"])) for buffer in func.root.allocs}
    return replace(
        func, root=Rewrite(buffers=scopes).definition(replace(func.root, body=map_loops(func.root.body, bind)))
    )


def check_case(seed, weights=WEIGHTS):
    """Every third program gets a candidate of the default rules, which must not be refused. Returns what happened."""
    rng = Random(seed)
    func = sketchtune.parse((LoopProgram if seed % 6 == 3 else Program)(rng).script())
    if seed % 3 == 0:
        kernel = sketchtune.build(rng.choice(sketchtune.design_space(func, TARGET)).sample(seed), TARGET)
    else:
        sch = Schedule(func)
        schedule_at_random(sch, rng, rng.randint(3, 14), Counter(), weights=weights)
        for _ in range(ATTEMPTS):
            try:
                kernel = sketchtune.build(bound_at_random(sch.func, rng), TARGET)
                break
            except sketchtune.Error:
                continue
        else:
            return "refused"
    expected, actual = arguments(func, seed), arguments(func, seed)
    sketchtune.evaluate(func, *expected)
    try:
        kernel.emulate(*actual)
        for param, left, right in zip(func.params, actual, expected):
            np.testing.assert_array_equal(left, right, err_msg=param.name)
    except Exception as error:
        error.add_note(f"{kernel.func.script()}\n{kernel.source}")
        raise
    return "right, with barriers" if "__syncthreads" in kernel.source else "right"


def main(first, count):
    outcomes = Counter()
    for seed in range(first, first + count):
        try:
            outcomes[check_case(seed)] += 1
        except Exception as error:
            if count == 1:
                raise
            outcomes["failed"] += 1
            print(f"seed {seed}: {error!r}"[:300], flush=True)
    print(dict(outcomes))
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
