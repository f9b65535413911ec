"""A kernel for a program that has no record: neighbours' traces and the estimate name a few, and a brief race picks."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile, zip_longest
from random import Random
from typing import Any, NamedTuple

from sketchtune import cache
from sketchtune.builder import Compiled, compile_func
from sketchtune.builder.cached import program_key
from sketchtune.database import Database, Record
from sketchtune.deadlines import NEVER, in_seconds, is_past
from sketchtune.errors import Cause, Error
from sketchtune.ir.stmt import Block, walk
from sketchtune.language.func import PrimFunc
from sketchtune.runner import locks
from sketchtune.runner.interface import Measurement
from sketchtune.runner.options import ColdWeights
from sketchtune.runner.pool import Forks, Pool, warm_root
from sketchtune.runner.processes import Died
from sketchtune.runner.quick import QuickCheck, checkable_as
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import Trace
from sketchtune.space.generate import CUSTOM_RULE, sketches_within
from sketchtune.target import Target
from sketchtune.target.host import usable_cores
from sketchtune.tuner.adapt import adapt
from sketchtune.tuner.budget import ESTIMATING, SKETCHING
from sketchtune.tuner.candidate import Candidate
from sketchtune.tuner.neighbours import nearest
from sketchtune.tuner.race import Race
from sketchtune.tuner.ranking import BuiltInRanker
from sketchtune.tuner.search import EvolutionarySearch, best_by_model
from sketchtune.verify.inputs import checked_inputs

NEIGHBOURS = 3
# Seconds for each stage, after which it begins nothing new. With the imports, a fresh process then needs under two.
ADAPTING, BUILDING, RACING = 0.1, 0.3, 0.2
MAX_ENTRANTS = 8

WORTH_WORKERS = 4  # guesses; starting workers takes about as long as one
MAX_WORKERS = 8  # they race one at a time, which takes a tenth of a guess
LOCK_WAIT = 2.0  # seconds for which a race waits for the other workers to be ready for theirs


Inputs = Mapping[str, Any]  # arrays to check on, by parameter


class Guess(NamedTuple):
    trace: Trace
    compiled: Compiled
    origin: str
    how: str  # it was chosen and checked, to follow "its kernel was"


def guess_all(
    database: Database,
    funcs: Sequence[PrimFunc],
    target: Target,
    inputs: Mapping[PrimFunc, Inputs],
    cold: ColdWeights | None = None,
) -> list[Guess]:
    """Guess those that the cache lacks.

    Several are guessed side by side in workers, which also keeps the memory of their checks out of this process.
    """
    # A copy of a record is without its replayed schedule, which cannot be pickled.
    near = {func: [replace(record) for record in islice(nearest(database, func, target), NEIGHBOURS)] for func in funcs}

    def call_of(func: PrimFunc, in_worker: bool = True) -> Callable[[], Guess]:
        return partial(_guess, func, target, near[func], inputs.get(func), cold, in_worker)

    # A rule that the user has registered is known to this process alone.
    keys = {func: _key(func, target, near[func], inputs.get(func), cold) for func in funcs if not _names_rules(func)}
    found: dict[PrimFunc, Guess | Exception] = {func: kept for func, key in keys.items() if (kept := cache.read(key))}

    def keep(func: PrimFunc, outcome: Guess | Exception) -> Guess | Exception:
        if func in keys and isinstance(outcome, Guess):
            cache.write(keys[func], outcome)
        return outcome

    if len(portable := [func for func in keys if func not in found]) >= WORTH_WORKERS:
        width = min(usable_cores(), MAX_WORKERS)
        with warm_root() as root, closing(Pool(Forks(root, width), call_of, portable)) as pool:
            found |= {func: keep(func, outcome) for func, outcome in pool.outcomes()}
    guesses = []
    for func in funcs:
        try:
            guess = found.get(func) or keep(func, call_of(func, in_worker=False)())
            if isinstance(guess, Exception):
                raise Error(f"a guess crashed: {guess}") if isinstance(guess, Died) else guess
        except Error as error:
            raise Error(f"{_no_record(database, func, target)}, and no kernel could be guessed: {error}") from None
        guesses.append(guess)
    return guesses


def notice(database: Database, guesses: Mapping[PrimFunc, Guess], target: Target) -> str:
    (func, guess), *others = guesses.items()
    if not others:
        missing = _no_record(database, func, target)
        return f"{missing}, so its kernel was {guess.how}; sketchtune.tune finds a faster one"
    return (
        f"{database} has no working record of {len(guesses)} workloads for {target.key}, so their kernels are guesses; "
        "tuning finds faster ones"
    )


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


def _key(
    func: PrimFunc, target: Target, records: Sequence[Record], inputs: Inputs | None, cold: ColdWeights | None
) -> str:
    """Return the cache's key for a guess: all that it is chosen from, and all that it is checked on."""
    check_target, arrays = checkable_as(target), sorted(checked_inputs(func, inputs).items())
    return program_key(
        func,
        target,
        "guess",
        check_target and check_target.as_json(),
        [(record.workload.name, record.workload.key, record.trace.as_json()) for record in records],
        [(position, hashlib.sha256(array.tobytes()).hexdigest()) for position, array in arrays],
        cold and cold.model_bytes.bit_length(),  # so that models of about one size share their guesses
    )


def _entrants(
    records: Iterable[Record], func: PrimFunc, target: Target, cold: ColdWeights | None
) -> tuple[Iterator[Schedule], list[Record]]:
    """Each neighbour's best in turns with the model's; and the neighbours whose traces could be adapted."""
    rng = Random(0)
    search = EvolutionarySearch(
        sketches_within(func, target, "default", in_seconds(SKETCHING)), rng, BuiltInRanker(target, cold_cache=cold)
    )
    faithful, neighbours, deadline = list[Candidate](), [], NEVER
    for record in islice(records, NEIGHBOURS):
        deadline = min(deadline, in_seconds(ADAPTING))
        if made := list(filter(None, search.add(adapt(record, search.sketches, rng), deadline))):
            faithful.append(made[0])
            neighbours.append(record)
        if is_past(deadline):
            break
    likely = best_by_model(search, MAX_ENTRANTS, in_seconds(ESTIMATING))
    in_turns = dict.fromkeys(c for pair in zip_longest(faithful, likely) for c in pair if c)
    return (candidate.schedule for candidate in in_turns if search.maker.is_valid(candidate)), neighbours


def _guess(
    func: PrimFunc,
    target: Target,
    records: Iterable[Record],
    inputs: Inputs | None,
    cold: ColdWeights | None,
    in_worker: bool,
) -> Guess:
    """The fastest entrant that there is time to try. Where times would mean nothing, the first that passes."""
    check_target, errors = checkable_as(target), list[str]()
    with locks.working() if in_worker else nullcontext():
        entrants, neighbours = _entrants(records, func, target, cold)
        check = QuickCheck(func, check_target, inputs, cold) if check_target else None
        builds, deadline = _builds(entrants, target, check_target or target, errors), in_seconds(BUILDING)
        field = list(islice(builds, 1))
        while check_target == target and not is_past(deadline) and (build := next(builds, None)):
            field.append(build)

    def time_each(field: Sequence[_Build], deadline: float) -> dict[_Build, float | None]:
        results: dict[_Build, float | None] = {}
        for build in takewhile(lambda _: not (any(results.values()) and is_past(deadline)), field):
            result = check.trial(build.checked_code, build.trace) if check else Measurement(1.0)
            errors.extend([result.error] if result.error else [])
            results[build] = result.latency
        return results

    race = Race[_Build](time_each)
    with locks.timing(None, LOCK_WAIT) if in_worker else nullcontext():
        deadline = in_seconds(RACING)
        race.time(field, deadline)
        while not race.leader and (build := next(builds, None)):
            race.time([build], NEVER)
        race.retime(None, deadline - RACING / 2)  # Only kernels that were quick to try get a second round.
    if not (winner := race.leader):
        raise Error(f"{len(errors)} guesses failed, the first with {errors[0]}" if errors else "no guess was valid")
    names = ", ".join(dict.fromkeys(record.workload.name for record in neighbours))
    how = f"chosen by estimate and from the records of {names}" if names else "chosen by estimate"
    if check_target != target:
        how += " and checked as built for this machine" if check_target else ", and has not been run"
    return Guess(winner.trace, winner.compiled, "neighbour" if names else "estimate", how)


@dataclass(eq=False)
class _Build:
    trace: Trace
    compiled: Compiled
    checked_code: (
        Compiled  # the code that is checked: the same, or for another CPU the same schedule built for this one
    )


def _builds(entrants: Iterable[Schedule], target: Target, check_target: Target, errors: list[str]) -> Iterator[_Build]:
    for sch in entrants:
        try:
            compiled = compile_func(sch.func, target)
            yield _Build(
                sch.trace, compiled, compiled if check_target == target else compile_func(sch.func, check_target)
            )
        except Error as error:
            errors.append(f"{Cause.BUILD}: {error}")


def _names_rules(func: PrimFunc) -> bool:
    return any(isinstance(stmt, Block) and CUSTOM_RULE in stmt.definition.attrs for stmt in walk(func.root.body))
