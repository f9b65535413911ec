"""Kernels for programs that have no record: from the cache, or else guessed, side by side if there are several."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from sketchtune.analysis.flops import flops
from sketchtune.builder.cached import program_key
from sketchtune.errors import BoundsError, Error
from sketchtune.ir.stmt import Block, walk
from sketchtune.language.func import PrimFunc
from sketchtune.runner.jobs import Job, results
from sketchtune.runner.options import ColdWeights
from sketchtune.runner.quick import checkable_as
from sketchtune.space.generate import CUSTOM_RULE
from sketchtune.target import Target
from sketchtune.tuner.guesser import Guess, Guesser
from sketchtune.tuner.neighbours import nearest
from sketchtune.verify.inputs import checked_inputs

if TYPE_CHECKING:
    from sketchtune.database import Database

NEIGHBOURS = 3


def guess_all(
    database: Database,
    funcs: Sequence[PrimFunc],
    target: Target,
    inputs: Mapping[PrimFunc, Mapping[str, Any]],
    cold: ColdWeights | None = None,
    variants: Collection[PrimFunc] = (),
) -> dict[PrimFunc, Guess]:
    """Several are guessed in workers, which also keeps the memory of their checks out of this process.

    One of the `variants` is left out if it goes out of bounds at its sizes, as the whole range need not.
    """

    def job(func: PrimFunc) -> Job[Guess | str]:
        # A copy of a record is without its replayed schedule, which a pickle would replay again.
        records = [replace(record) for record in islice(nearest(database, func, target), NEIGHBOURS)]
        guesser = Guesser(func, target, records, inputs.get(func), cold)
        return Job(partial(_guess_or_overrun, guesser), None if _names_rules(func) else _key(guesser))

    in_order = sorted(funcs, key=flops, reverse=True)  # so that no worker is left with a long one at the end
    guesses, made = {}, results(list(map(job, in_order)))
    for func in in_order:
        try:
            if isinstance(outcome := next(made), Guess):
                guesses[func] = outcome
            elif func not in variants:
                raise Error(outcome)
        except Error as error:
            raise Error(f"{_no_record(database, func, target)}, and no kernel could be guessed: {error}") from None
    return {func: guesses[func] for func in funcs if func in guesses}


def _guess_or_overrun(guesser: Guesser) -> Guess | str:
    try:
        return guesser()
    except BoundsError as error:
        return str(error)


def notice(database: Database, guesses: Mapping[PrimFunc, Guess], partly: Sequence[PrimFunc], target: Target) -> str:
    """Say which workloads have no record, and which are `partly` tuned: only some of their variants have none."""
    sentences = []
    if len(guesses) == 1:
        ((func, guess),) = guesses.items()
        missing = _no_record(database, func, target)
        sentences.append(f"{missing}, so its kernel was {guess.how}; tuning finds a faster one")
    elif guesses:
        missing = f"{database} has no working record of {len(guesses)} workloads for {target.key}"
        sentences.append(f"{missing}, so their kernels are guesses; tuning finds faster ones")
    if partly:
        which = partly[0].name if len(partly) == 1 else f"{len(partly)} {'more ' * bool(guesses)}workloads"
        missing = f"{database} has no working record for some of the smaller sizes of {which}"
        sentences.append(f"{missing}, so guesses serve those; tuning for longer reaches them")
    return ". ".join(sentences)


def what_is_missing(database: Database, func: PrimFunc, target: Target) -> str:
    lines = [f"{_no_record(database, func, target)}; tune it with the same database first"]
    if others := [other.key for other in database.targets(func) if database.best(func, other)]:
        lines.append(f"it has records of {func.name} for {', '.join(others)}")
    for record in islice((r for r in nearest(database, func, target) if r.workload.func != func), NEIGHBOURS):
        shapes = ", ".join("x".join(map(str, param.shape)) or "scalar" for param in record.workload.func.params)
        lines.append(f"a near workload is {record.workload.name} ({shapes}) for {record.target.key}")
    return "\n  ".join(lines)


def _no_record(database: Database, func: PrimFunc, target: Target) -> str:
    return f"{database} has no working record of {func.name} for {target.key}"


def _key(guesser: Guesser) -> str:
    """Return the cache's key for a guess: all that it is chosen from, and all that it is checked on."""
    check_target, arrays = checkable_as(guesser.target), sorted(checked_inputs(guesser.func, guesser.inputs).items())
    return program_key(
        guesser.func,
        guesser.target,
        "guess",
        check_target and check_target.as_json(),
        [(record.workload.name, record.workload.key, record.trace.as_json()) for record in guesser.records],
        [(position, array.shape, hashlib.sha256(array.tobytes()).hexdigest()) for position, array in arrays],
        guesser.cold and guesser.cold.model_bytes.bit_length(),  # so that models of about one size share their guesses
    )


def _names_rules(func: PrimFunc) -> bool:
    return any(isinstance(stmt, Block) and CUSTOM_RULE in stmt.definition.attrs for stmt in walk(func.root.body))
