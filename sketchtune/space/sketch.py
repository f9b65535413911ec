"""A sketch: a trace with open sampling sites."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from random import Random
from typing import Any

from sketchtune.errors import ScheduleError
from sketchtune.forks import cached_property
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.sampling import Decider
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import RV, BlockRV, Instruction, Trace, replay
from sketchtune.target import Target

Rule = Callable[[Schedule, BlockRV, Target], list[Schedule]]
# Given a whole program, the ways to write it that are worth scheduling, likeliest first. It has no sampling sites.
Rewrite = Callable[[Schedule, Target], list[Schedule]]
Postproc = Callable[[Schedule, Target], None]
# Given the program and an example's trace, random decisions that are likelier to be valid than those of the sites.
Screen = Callable[[PrimFunc, Trace, Target, Random], Sequence[Any]]

# On a GPU a few percent of random candidates can be launched; this many draws find one all but surely.
MAX_DRAWS = 1000
NAME_LENGTH = 51  # without the digest; tables have room for 60 characters
KEPT_STATES = 96  # one before each site, for the dozen or so candidates of a sketch that have offspring at a time


@dataclass(frozen=True, slots=True)
class Site:
    kind: str
    size: int  # how many decisions it has to choose from, given those of the example before it


class Sketch:
    def __init__(self, example: Schedule, target: Target, postprocs: Sequence[Postproc], screen: Screen | None) -> None:
        self.func = example.original
        self.target = target
        self.trace = example.trace.undecided()
        self.rules: Sequence[str] = ()  # the names of those that changed a block
        self.weight = 1.0  # its share of random draws; each sequence of rules has the same in all
        self._example = example
        self._postprocs = postprocs
        self._screen = screen
        # By the decisions so far: the schedule just before the next site, and what the trace's results are in it.
        self._states: OrderedDict[str, tuple[Schedule, dict[RV, RV]]] = OrderedDict()

    @cached_property
    def digest(self) -> str:
        """A hash of the primitives: the same in every process, and for the same program with other names."""
        steps = [args["position"] if name == "get_block" else [name, args] for name, args, *_ in self.trace.as_json()]
        return hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:8]

    @cached_property
    def name(self) -> str:
        """The rules that shaped it, and its digest, such as "register_tiles+place_producer-3fa2c1d0"."""
        return f"{'+'.join(self.rules)[:NAME_LENGTH] or 'as_written'}-{self.digest}"

    @property
    def example(self) -> Trace:
        """The trace with the decisions that the rules met."""
        return self._example.trace

    @cached_property
    def sites(self) -> list[Site]:
        return [Site(site.kind, site.choices.size) for site in self._example.trace.sites if site.choices]

    @property
    def size(self) -> int:
        """About how many candidates there are; one site's choices may depend on another's decision."""
        return prod(site.size for site in self.sites)

    def apply(self, decisions: Sequence[Any]) -> Schedule:
        """The schedule for one decision per site, before post-processing."""
        kinds = [site.kind for site in self._example.trace.sites]
        if not isinstance(decisions, Sequence) or len(decisions) != len(kinds) or any(d is None for d in decisions):
            raise ScheduleError(f"the sketch has the {len(kinds)} sites {kinds}; give one decision for each")
        return self._replay(decisions, Random(0), repair=False)

    def sample(self, seed: int | None = None) -> Schedule:
        """A random valid candidate, ready to build."""
        rng, refusals = Random(seed), list[ScheduleError]()
        for _ in range(MAX_DRAWS):
            try:
                return self.candidate(rng)
            except ScheduleError as refusal:
                refusals = refusals or [refusal]
        raise ScheduleError(f"all {MAX_DRAWS} draws from the sketch were rejected, the first because {refusals[0]}")

    def candidate(self, rng: Random, decisions: Sequence[Any] = ()) -> Schedule:
        """The post-processed schedule nearest to these decisions, with random ones where they run out.

        Post-processing may have sites of its own, which follow the sketch's.
        """
        if self._screen and not decisions:
            decisions = self._screen(self.func, self._example.trace, self.target, rng)
        sch = self._replay(decisions, rng, repair=True)
        sch.enter_postproc()
        for postproc in self._postprocs:
            postproc(sch, self.target)
        sch.decider = Decider(Random(rng.getrandbits(64)))
        return sch

    def _replay(self, decisions: Sequence[Any], rng: Random, repair: bool) -> Schedule:
        """Start at the first decision that no recent replay shared, so that a mutation costs only what follows it."""
        (state, results), made = self._start, list[Any]()
        for decision in decisions[: len(self._parts) - 1]:
            if (key := repr([*made, decision])) not in self._states:
                break
            self._states.move_to_end(key)
            state, results = self._states[key]
            made.append(decision)
        decider = Decider(rng, decisions[len(made) :], repair)
        for part in self._parts[1 + len(made) :]:
            state, results = state.copy(), dict(results)
            idle, state.decider = state.decider, decider
            replay(part, state, results)
            state.decider = idle  # copying draws from it, which must not depend on what was kept
            self._states[repr(state.trace.decisions)] = state, results
            if len(self._states) > KEPT_STATES:
                self._states.popitem(last=False)
        sch = state.copy()
        sch.decider = decider
        return sch

    @cached_property
    def _parts(self) -> list[tuple[Instruction, ...]]:
        """The trace, cut before each site."""
        cuts = [n for n, instruction in enumerate(self._example.trace.instructions) if instruction.decision is not None]
        return [self.trace.instructions[start:end] for start, end in pairwise([0, *cuts, None])]

    @cached_property
    def _start(self) -> tuple[Schedule, dict[RV, RV]]:
        sch, results = Schedule(self.func, seed=0), dict[RV, RV]()
        replay(self._parts[0], sch, results)
        return sch, results

    def __str__(self) -> str:
        return str(self.trace)

    def __repr__(self) -> str:
        return f"<Sketch {self.name} with {len(self._example.trace.sites)} sites>"
