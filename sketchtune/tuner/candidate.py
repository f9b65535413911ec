"""A candidate as the search holds it: its decisions and its features. Its schedule is made only when it is needed."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, NamedTuple

from sketchtune.cost_model import Features
from sketchtune.forks import cached_property
from sketchtune.runner.interface import Deferred, Measurement
from sketchtune.schedule.schedule import Schedule, replayed
from sketchtune.schedule.trace import Trace
from sketchtune.space import Sketch, portable
from sketchtune.space.mutate import Decisions, bits
from sketchtune.space.planning import Plan
from sketchtune.space.sketch import Site


class Recipe(NamedTuple):
    """What a candidate is made from. A decision that does not fit its site becomes the nearest one that does."""

    sketch: Sketch
    decisions: Decisions  # where there is none, a planner decides as usual, and any other site at random
    at_random: bool = False  # then planners do too
    parent: "Candidate | None" = None  # that it is a mutation of
    seeded: bool = False  # its decisions were given, not found


@dataclass(eq=False)
class Candidate:
    sketch: Sketch
    sites: Sequence[Site] = field(repr=False)
    plans: tuple[Plan, ...] = field(repr=False)
    features: Features = field(repr=False)
    identity: Hashable = field(repr=False)  # equal for those whose decisions differ only where that changes nothing
    parent: str | None = None  # the key of the candidate that it is a mutation of
    seeded: bool = False
    is_guess: bool = False  # the model liked it best before anything was measured
    predicted: float = 0.0
    latency: float | None = None

    @property
    def decisions(self) -> Decisions:
        return {site.name: site.decision for site in self.sites}

    @cached_property
    def schedule(self) -> Schedule:
        """Raises a `ScheduleError` if a plan is refused after all, or a post-processor of the user's rejects it."""
        if "trace" in vars(self):
            return replayed(self.sketch.func, self.trace)
        return self.sketch.candidate(Random(0), [site.decision for site in self.sites])

    @cached_property
    def trace(self) -> Trace:
        return self.schedule.trace

    @property
    def to_build(self) -> Trace | Deferred:
        """Its trace if that is at hand. Otherwise the builder makes the schedule, which it needs anyway."""
        if "trace" in vars(self):
            return self.trace
        make = partial(portable.candidate, self.sketch.pickled, [site.decision for site in self.sites])
        return Deferred(make, self.sketch.example)

    def adopt_trace(self, measurement: Measurement) -> None:
        """Take the trace that the builder made. If it failed before it had one, the sketch's stands for it."""
        if measurement.trace:
            self.trace = Trace.from_text(measurement.trace)
        elif "trace" not in vars(self):
            self.trace = self.sketch.example

    @cached_property
    def key(self) -> str:
        return key_of(self.sketch.name, [site.decision for site in self.sites])

    @cached_property
    def fingerprint(self) -> Hashable:
        """Equal for candidates that the estimate cannot tell apart, which mostly have the same machine code."""
        return self.sketch, self.plans, self.features.seconds.tobytes()

    @cached_property
    def family(self) -> Hashable:
        return self.sketch, *(plan.family for plan in self.plans)

    @cached_property
    def traits(self) -> dict[Hashable, float]:
        """Its decisions, each with the bits that it settles."""
        return {(self.sketch, site.name, repr(site.decision)): bits(site.choices) for site in self.sites}

    @cached_property
    def bits(self) -> float:
        return sum(self.traits.values())


def key_of(sketch: str, decisions: Sequence[Any]) -> str:
    """A sketch is known by the digest at the end of its name, which is all that the records of old releases have."""
    return sketch.rpartition("-")[2] + repr(decisions)
