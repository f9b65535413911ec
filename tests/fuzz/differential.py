"""Random programs under random schedules, built and compared with the evaluator, and that with plain Python.

usage: python -m tests.fuzz.differential FIRST_SEED COUNT
"""

import faulthandler
import gc
import json
import os
import sys
from collections import Counter
from random import Random
from threading import Timer

import numpy as np

import sketchtune
from sketchtune import Schedule, Trace
from tests.builder.building import fenced
from tests.fuzz.loops import LoopProgram
from tests.fuzz.oracle import run_as_python
from tests.fuzz.programs import Program, arguments
from tests.fuzz.schedules import OPENINGS, WEIGHTS, schedule_at_random

PATIENCE = 60  # seconds for one case


def check_case(seed, tally, weights=WEIGHTS):
    """Odd seeds make programs of plain loops, and every other one of those gets a candidate of the default rules."""
    rng = Random(seed)
    script = (program := (LoopProgram if seed % 2 else Program)(rng)).script()
    sch = None
    try:
        sch = Schedule(func := sketchtune.parse(script))
        expected = check_evaluator(script, func, seed)
        if seed % 4 == 3:
            sch = rng.choice(sketchtune.design_space(func)).sample(seed)
        else:
            kind = program.chosen[-1].__name__ if seed % 2 and rng.random() < 0.7 else None
            schedule_at_random(sch, rng, rng.randint(3, 14), tally, OPENINGS.get(kind, ()), weights)
        check_result(sch, seed, expected)
        if seed % 3 == 0:  # They take a third of a case's time.
            check_round_trips(sch)
    except Exception as error:
        error.add_note(f"seed {seed}\n{script}\n" + (f"{sch.trace}\n\n{sch.func.script()}" if sch else ""))
        raise


def check_evaluator(script, func, seed):
    """Return the arrays that the program leaves."""
    expected, actual = arguments(func, seed), arguments(func, seed)
    run_as_python(script, *expected)
    sketchtune.evaluate(func, *actual)
    assert_same(func, actual, expected)
    return expected


def check_schedule(sch, seed):
    sketchtune.evaluate(sch.original, *(expected := arguments(sch.original, seed)))
    check_result(sch, seed, expected)
    check_round_trips(sch)


def check_result(sch, seed, expected):
    """Each array touches a guard page, which also shows a store that writes back what it found."""
    actual = [fenced(array, ("start", "end")[seed % 7 > 0]) for array in arguments(sch.original, seed)]
    sketchtune.build(sch)(*actual)
    assert_same(sch.original, actual, expected)


def assert_same(func, actual, expected):
    for param, left, right in zip(func.params, actual, expected):
        if not np.array_equal(left, right):  # which is much quicker than the assertion
            np.testing.assert_array_equal(left, right, err_msg=param.name)


def check_round_trips(sch):
    """The program survives printing and parsing, and its trace survives JSON."""
    text = sch.func.script()
    parsed = sketchtune.parse(text)
    assert parsed.script() == text and parsed == sch.func
    replayed = Schedule(sch.original)
    Trace.from_json(json.loads(json.dumps(sch.trace.as_json()))).apply_to_schedule(replayed)
    assert replayed.func == sch.func


def accepted_share(tally):
    return sum(count for (_, accepted), count in tally.items() if accepted) / max(tally.total(), 1)


def give_up(seed):
    print(f"seed {seed} has not ended after {PATIENCE} s", flush=True)
    faulthandler.dump_traceback()
    os._exit(1)  # Nothing else stops a kernel.


def main(check_case, first, count):
    faulthandler.enable()
    gc.set_threshold(100_000)
    tally, failed = Counter(), []
    for seed in range(first, first + count):
        (watch := Timer(PATIENCE, give_up, [seed])).start()
        try:
            check_case(seed, tally)
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {error!r}"[:200] if count > 1 else f"{error!r}\n{error.__notes__[0]}", flush=True)
        finally:
            watch.cancel()
    for name in sorted({name for name, _ in tally}):
        print(f"{name:24} {tally[name, True]:7} of {tally[name, True] + tally[name, False]:7}")
    print(f"{count} cases, {len(failed)} failed; {accepted_share(tally):.1%} of {tally.total()} primitives accepted")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(check_case, *map(int, sys.argv[1:])))
