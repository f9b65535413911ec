"""What a run can learn from records: those of earlier runs, and hints, which are of other workloads or processors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from random import Random
from typing import TYPE_CHECKING

from sketchtune.language.func import PrimFunc
from sketchtune.space import Sketch
from sketchtune.space.sketch import site_names
from sketchtune.target import Target
from sketchtune.tuner.candidate import Candidate, Recipe
from sketchtune.tuner.makers import Maker
from sketchtune.tuner.neighbours import hints
from sketchtune.tuner.strategy import Experience

if TYPE_CHECKING:
    from sketchtune.database import Database, Record

REPLAYED = 48  # this many of the fastest records, and of the latest; each costs as much as making a candidate
FOREIGN_SEEDS = 2  # which leaves a place among the adapted hints for the nearest other workload


def experience(database: Database, func: PrimFunc, target: Target, timing: str) -> Experience:
    latest = database.records(func, target, timing=timing, order="newest", limit=REPLAYED)
    fastest = database.records(func, target, timing=timing, failed=False, order="latency", limit=REPLAYED)
    in_turns = dict.fromkeys(record for pair in zip_longest(fastest, latest) for record in pair if record)
    # A schedule that was imported, or written by hand, is of no sketch. So it is adapted to them, as a hint is.
    foreign = [record for record in fastest if record.decisions is None][:FOREIGN_SEEDS]
    seeds = foreign + hints(database, func, target)
    return Experience(list(database.tried(func, target, timing)), list(in_turns), seeds)


def as_candidate(record: Record, sketches: Sequence[Sketch], maker: Maker) -> Candidate | None:
    """None if the record is from other rules, was written by hand, or does not replay."""
    for sketch in sketches:
        if record.sketch and record.sketch.endswith(sketch.digest):
            decisions = dict(zip(site_names(record.trace), record.trace.decisions))
            (candidate,) = maker.make([Recipe(sketch, decisions)], Random(0))
            if candidate and candidate.decisions == decisions:
                candidate.latency = record.latency
                return candidate
    return None
