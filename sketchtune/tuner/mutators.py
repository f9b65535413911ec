"""Mutators: functions that are given a good candidate, and say which of its decisions to change."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from random import Random
from typing import Any, TypeAlias

from sketchtune.errors import Error
from sketchtune.space.mutate import mutate
from sketchtune.tuner.candidate import Candidate

# Returns new decisions by the names of their sites, or None if it has nothing to change.
Mutator: TypeAlias = Callable[[Candidate, Random], Mapping[str, Any] | None]


def to_neighbour(candidate: Candidate, rng: Random) -> Mapping[str, Any]:
    return mutate(candidate.sites, rng)


def mutators_of(given: object) -> list[Mutator]:
    """What `mutators=` was given, in which "default" stands for the built-in one."""
    entries = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if not entries or not all(entry == "default" or callable(entry) for entry in entries):
        raise Error(f'mutators must be a list of functions (candidate, rng) -> decisions, and "default"; not {given!r}')
    return [partial(_checked, entry) if callable(entry) else to_neighbour for entry in entries]


def _checked(mutator: Mutator, candidate: Candidate, rng: Random) -> Mapping[str, Any] | None:
    changes = mutator(candidate, rng)
    if not isinstance(changes, Mapping | None) or not all(isinstance(name, str) for name in changes or ()):
        raise Error(f"a mutator must return None or a dict of decisions by the names of their sites, not {changes!r}")
    return changes
