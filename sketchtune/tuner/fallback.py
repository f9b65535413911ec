"""A kernel for a program that has no record: neighbours' traces and the estimate name a few, and a brief race picks."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from random import Random
from typing import NamedTuple

from sketchtune.builder import Compiled, compile_func
from sketchtune.database import Database, Record
from sketchtune.errors import Error, ScheduleError
from sketchtune.ir.func import PrimFunc
from sketchtune.ir.schedule import Schedule
from sketchtune.ir.trace import Trace
from sketchtune.runner.quick import QuickCheck
from sketchtune.space.generate import sketches_within
from sketchtune.target import Target, host_archs
from sketchtune.tuner.adapt import adapt
from sketchtune.tuner.neighbours import nearest
from sketchtune.tuner.progress import is_past
from sketchtune.tuner.search import best_by_estimate

NEIGHBOURS = 3
# Seconds for each stage, after which it begins nothing new. With the imports, a fresh process then needs under two.
ADAPTING, ESTIMATING, RACING = 0.1, 0.2, 0.3
SKETCHING = 3.0  # only a program of very many stages meets this, and a sketch that is cut short is slow
MAX_ENTRANTS = 8


class Guess(NamedTuple):
    trace: Trace
    compiled: Compiled
    origin: str
    notice: str


def guess(database: Database, func: PrimFunc, target: Target) -> Guess:
    entrants, neighbours = _entrants(nearest(database, func, target), func, target)
    # Code for another CPU cannot run here, but the same schedule can. A GPU's schedule runs on no CPU.
    judge = target if _runs_here(target) else Target("cpu") if target.kind == "cpu" else None
    try:
        sch, compiled = _race(entrants, func, target, judge)
    except Error as error:
        raise Error(f"{_no_record(database, func, target)}, and needs sketchtune.tune: {error}") from None
    names = ", ".join(dict.fromkeys(record.workload.name for record in neighbours))
    source = f"adapted from {names}" if neighbours else "chosen by estimate"
    check = "" if judge == target else " and checked as built for this machine" if judge else ", and has not been run"
    notice = (
        f"{_no_record(database, func, target)}, so its kernel was {source}{check}; sketchtune.tune finds a faster one"
    )
    return Guess(sch.trace, compiled, "neighbour" if neighbours else "estimate", notice)


def what_is_missing(database: Database, func: PrimFunc, target: Target) -> str:
    lines = [f"{_no_record(database, func, target)}; run sketchtune.tune with the same database first"]
    if others := [other.key for other in database.targets(func) if database.best(func, other)]:
        lines.append(f"it has records of {func.name} for {', '.join(others)}")
    for record in islice((r for r in nearest(database, func, target) if r.workload.func != func), NEIGHBOURS):
        shapes = ", ".join("x".join(map(str, param.shape)) or "scalar" for param in record.workload.func.params)
        lines.append(f"a near workload is {record.workload.name} ({shapes}) for {record.target.key}")
    return "\n  ".join(lines)


def _no_record(database: Database, func: PrimFunc, target: Target) -> str:
    return f"{database} has no working record of {func.name} for {target.key}"


def _entrants(records: Iterable[Record], func: PrimFunc, target: Target) -> tuple[list[Schedule], list[Record]]:
    """Each neighbour's best in turns with the estimate's; and the neighbours whose traces could be adapted."""
    rng = Random(0)
    sketches = sketches_within(func, target, "default", time.monotonic() + SKETCHING)
    faithful, seeds, neighbours, deadline = [], [], [], None
    for record in islice(records, NEIGHBOURS):
        deadline = deadline or time.monotonic() + ADAPTING
        adapted = adapt(record, sketches, rng)
        seeds += adapted
        for sketch, decisions in adapted:
            with suppress(ScheduleError):
                faithful.append(sketch.candidate(rng, decisions))
                neighbours.append(record)
                break
        if is_past(deadline):
            break
    likely = [candidate.schedule for candidate in best_by_estimate(sketches, rng, time.monotonic() + ESTIMATING, seeds)]
    in_turns = (sch for pair in zip_longest(faithful, likely[:MAX_ENTRANTS]) for sch in pair if sch)
    return list({sch.func: sch for sch in in_turns}.values()), neighbours


def _race(
    entrants: Sequence[Schedule], func: PrimFunc, target: Target, judge: Target | None
) -> tuple[Schedule, Compiled]:
    """The fastest entrant that there is time to try. Where times would mean nothing, the first that passes."""
    check = QuickCheck(func, judge) if judge else None
    deadline, passed, errors = time.monotonic() + RACING, [], []
    for sch in entrants:
        try:
            compiled = compile_func(sch.func, target)
            if not (check and judge):
                return sch, compiled
            result = check.trial(compiled if judge == target else compile_func(sch.func, judge))
        except Error as error:
            errors.append(f"build: {error}")
            continue
        if result.latency is None:
            errors.append(str(result.error))
        else:
            passed.append((result.latency, sch, compiled))
        if passed and (judge != target or is_past(deadline)):
            break
    if not passed:
        raise Error(f"{len(errors)} guesses failed, the first with {errors[0]}" if errors else "no guess was valid")
    return min(passed, key=lambda entry: entry[0])[1:]


def _runs_here(target: Target) -> bool:
    if target.kind == "cpu":
        return target.arch in host_archs()
    with suppress(Error):
        return Target("cuda").arch == target.arch
    return False
