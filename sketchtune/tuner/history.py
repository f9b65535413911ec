"""The trials of one run: it stores them in the database, and keeps the race that says which is fastest."""

import math
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from sketchtune import builder
from sketchtune.database import Database, Record
from sketchtune.database.record import Trial, Workload
from sketchtune.deadlines import in_seconds, is_past
from sketchtune.errors import Cause, Error
from sketchtune.language.func import PrimFunc
from sketchtune.runner.building import INTERNAL_ERROR
from sketchtune.runner.interface import Measurement, Runner
from sketchtune.tuner.budget import FINAL_GRACE, FINAL_SHARE, MAX_FINAL_SECONDS, Budget
from sketchtune.tuner.candidate import Candidate
from sketchtune.tuner.race import Race
from sketchtune.tuner.standings import MARGIN

STORE_INTERVAL = 1.0  # seconds after which a part of a slow batch is stored and reported


class History:
    """`on_change` is called whenever more trials are safely stored, or the best latency has changed."""

    def __init__(
        self, func: PrimFunc, name: str, database: Database, runner: Runner, on_change: Callable[["History"], None]
    ) -> None:
        self.func, self.name = func, name
        self.trials = self.last_gain = 0  # the count of those stored, now and when the leader last gained much
        self.errors: list[Measurement] = []
        self.latest: list[Candidate] = []  # those of the last batch
        self.latency: float | None = None  # the leader's, at the machine's usual pace
        self.candidate_of: dict[Record, Candidate | None] = {}  # of the records in the race
        self.previous_best = database.best(func, runner.target)  # the best of earlier runs
        self._database, self._runner, self._on_change = database, runner, on_change
        self._race = Race(self._time_again)
        self._race.holder = self.previous_best
        self._entrants: dict[bytes, Record] = {}  # the first record of each machine code, by its digest
        self._twins: dict[Record, list[int]] = {}  # for each of those, the ids of the later ones
        self._pending: list[tuple[Candidate, Measurement, Trial]] = []
        self._digests: dict[Candidate, bytes] = {}
        self._milestone: tuple[Record | None, float] = None, math.inf  # the leader at `last_gain`, and its cost then
        self._database_failed = False
        self._spent = 0.0  # seconds in batches
        self._unpaid, self._since = 0.0, time.monotonic()  # The next trial pays those seconds, and all since then.
        self._next_store = 0.0  # when pending trials are stored next

    @property
    def leader(self) -> Candidate | None:
        return self.candidate_of.get(leader) if (leader := self._race.leader) else None

    @property
    def to_beat(self) -> float | None:
        """The leader's latency at the machine's present pace."""
        return self.latency and self.latency * self._race.pace

    @contextmanager
    def batch(self, deadline: float) -> Iterator[None]:
        """However the block ends, what it has recorded is stored. After a normal end the leaders are timed again."""
        began = time.monotonic()
        if self._spent:  # The first trial also pays for setting up.
            self._since = began
        if self.previous_best and not self._spent:
            self._race.time([self.previous_best], deadline)
            self._update()
        former, self.latest, self._next_store = self._race.leader, [], in_seconds(STORE_INTERVAL)
        self._race.start_round()
        try:
            yield
        except BaseException:
            self._store()
            self._on_change(self)
            raise
        self._store()
        if self.latest:
            self._race.retime(former, deadline)
            self._update()
            self._on_change(self)
        self._spent += time.monotonic() - began
        self._unpaid += time.monotonic() - self._since

    def record(self, candidate: Candidate, measurement: Measurement) -> None:
        spent = self._unpaid + (now := time.monotonic()) - self._since
        self._unpaid, self._since = 0.0, now
        candidate.adopt_trace(measurement)
        origin = candidate.sketch.name, list(candidate.decisions.values()), candidate.predicted or None
        how = self._runner.timing, builder.VERSION, spent
        trial = Trial(candidate.trace, measurement.latency, measurement.error, *origin, *how)
        self._pending.append((candidate, measurement, trial))
        warn_of_bugs(measurement)
        if is_past(self._next_store):
            self._store()
            self._on_change(self)
            self._next_store = in_seconds(STORE_INTERVAL)

    def run_final_race(self, budget: Budget) -> Record | None:
        """Store the outcome of a final race, and give the database's best record."""
        with self._using_database():
            if len(self.errors) < self.trials:
                previous_best = self._database.best(
                    self.func, self._runner.target
                )  # Another process may have found a better.
                seconds = min(FINAL_SHARE * self._spent, MAX_FINAL_SECONDS)
                deadline = budget.deadline(1 + FINAL_SHARE, grace=FINAL_GRACE)
                latencies = self._race.final([previous_best] if previous_best else [], seconds, deadline)
                self._database.add_comparison(self.func, self._runner.target, {r.id: t for r, t in latencies.items()})
                self.latency = min(latencies.values(), default=self.latency)
                self._on_change(self)
            return self._database.best(self.func, self._runner.target)

    def best(self) -> Record | None:
        """The database's best. If the database has failed, the best that this run knows of, stored or not."""
        if not self._database_failed:
            with suppress(Error):
                return self._database.best(self.func, self._runner.target)
        return self._race.leader or self.previous_best

    def failures(self) -> list[str]:
        """A line for each cause of failed trials."""
        by_cause = {cause: [each for each in self.errors if each.cause is cause] for cause in Cause}
        return [f"{len(own)} failed with {own[0].error}" for own in by_cause.values() if own]

    def _time_again(self, records: Sequence[Record], deadline: float) -> dict[Record, float | None]:
        """A kernel that is wrong or crashes only now must never be delivered, so its records become failures."""
        results = {records[at]: each for at, each in self._runner.compare([r.trace for r in records], deadline).items()}
        for record, result in results.items():
            # A record of another run is only left out: it may have been held to another tolerance.
            if result.cause in (Cause.MISMATCH, Cause.CRASH) and record in self._entrants.values():
                warn_of_bugs(result)
                self.errors.append(result)
                with self._using_database():
                    self._database.mark_failed([record.id, *self._twins.pop(record, ())], str(result.error))
        return {record: result.latency for record, result in results.items()}

    def _store(self) -> None:
        """Move the pending trials into the database and the race. If the database fails, `best` still knows them."""
        pending, self._pending = self._pending, []
        records = [self._unstored(trial) for *_, trial in pending]
        try:
            with self._using_database():
                records = (
                    self._database.add(self.func, self._runner.target, [t for *_, t in pending]) if pending else []
                )
        finally:
            self.trials += len(records)
            for record, (candidate, measurement, _) in zip(records, pending):
                self.latest.append(candidate)
                self._digests[candidate], candidate.latency = measurement.digest, measurement.latency
                if measurement.latency is None:
                    self.errors.append(measurement)
                elif (first := self._entrants.setdefault(measurement.digest, record)) is record:
                    self.candidate_of[record] = candidate
                else:
                    self._twins.setdefault(first, []).append(record.id)
                if candidate.is_guess and not self._race.holder:
                    self._race.holder = self._entrants.get(measurement.digest)
            self._race.add({r: r.latency for r in records if r.latency and r in self.candidate_of})
            self.latency = self._race.costs[leader] if (leader := self._race.leader) else None

    def _unstored(self, trial: Trial) -> Record:
        workload, now = Workload(self.name, self.func.key, self.func), datetime.now(UTC)
        target = self._runner.target
        return Record(**vars(trial), id=0, uid=uuid.uuid4().hex, workload=workload, target=target, created=now)

    @contextmanager
    def _using_database(self) -> Iterator[None]:
        try:
            yield
        except (Error, KeyboardInterrupt):  # Ctrl-C may have ended a wait for its lock, which must not begin again.
            self._database_failed = True
            raise

    def _update(self) -> None:
        """Give the candidates their latencies with the drift taken out, and see whether there was progress."""
        costs, leader = self._race.costs, self._race.leader
        for candidate in self.latest:
            if entrant := self._entrants.get(self._digests.pop(candidate)):
                candidate.latency = costs.get(entrant, candidate.latency)
        self._entrants = {digest: record for digest, record in self._entrants.items() if record in costs}
        self.candidate_of = {record: self.candidate_of.get(record) for record in costs}
        for record, own in self.candidate_of.items():
            if own:
                own.latency = costs[record]
        self.latency = costs[leader] if leader else None
        former, cost = self._milestone
        if leader and costs[leader] < (1 - MARGIN) * (costs.get(former, cost) if former else cost):
            self._milestone, self.last_gain = (leader, costs[leader]), self.trials


def warn_of_bugs(measurement: Measurement) -> None:
    if measurement.cause is Cause.MISMATCH:
        message = f"a candidate gave a wrong result and was dropped; please report this. {measurement.error}"
        warnings.warn(message, stacklevel=2)
    elif measurement.details.startswith(INTERNAL_ERROR):
        warnings.warn(measurement.details, stacklevel=2)
