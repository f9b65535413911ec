"""What tuning has gained over no trials, and how much of the machine's limit it has reached."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from sketchtune.analysis.roofline import limit
from sketchtune.report.text import figure
from sketchtune.space.as_written import serial_nests

if TYPE_CHECKING:
    from sketchtune.database import Database, Record

# With no record, `compile` races up to this many of the estimate's favourites. A search begins with as many, chosen in
# the same way, so the fastest of those stands for the guess and costs no further measurement.
FIRST_TRIALS = 8


class Standing(NamedTuple):
    gain: float | None  # how many times as fast as with no trials; None if no search has run
    share: float | None  # of the speed at the limit
    bound: str  # "compute" or "memory"; for workloads of both kinds, "machine's"
    as_written: tuple[str, ...] = ()  # a sentence for each nest that got neither threads nor vectors

    def __str__(self) -> str:
        gain = [f"{figure(self.gain)} times as fast as with no trials"] if self.gain else []
        return ", ".join([*gain, f"{self.share or 0:.0%} of the {self.bound} limit"])


def standing_of(database: Database, weighted: Sequence[tuple[Record, float]]) -> Standing:
    """The standing of the weighted total time of some workloads, given the best record of each."""

    def total(times: Sequence[float | None]) -> float:
        return 0 if None in times else sum((time or 0) * weight for time, (_, weight) in zip(times, weighted))

    notes = tuple(dict.fromkeys(note for best, _ in weighted for note in serial_nests(best.schedule.func).values()))
    limits = [limit(best.schedule.func, best.target) for best, _ in weighted]
    bound, *other_bounds = {each.bound for each in limits}
    if not (tuned := total([best.latency for best, _ in weighted])):
        return Standing(None, None, bound)
    gain = total([_untuned(database, best) for best, _ in weighted]) / tuned
    return Standing(
        gain or None, total([each.seconds for each in limits]) / tuned, "machine's" if other_bounds else bound, notes
    )


def _untuned(database: Database, best: Record) -> float | None:
    """The time of the fastest among the search's first trials that were timed as `best` was."""
    trials = database.measurements(best.workload.func, best.target, timing=best.timing)
    first = list(islice((trial for trial in trials if trial.sketch), FIRST_TRIALS))
    if any(trial.id == best.id for trial in first):
        return best.latency
    return min((trial.latency for trial in first if trial.latency), default=None)
