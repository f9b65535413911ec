"""Turning a log's traces into records: each is replayed, built, checked and timed here."""

from collections.abc import Iterator, Sequence
from typing import Any

from sketchtune import builder
from sketchtune.builder.refuse import refuse_unbuildable
from sketchtune.database import Database, Record, Trial
from sketchtune.database.record import DAMAGE
from sketchtune.deadlines import NEVER
from sketchtune.errors import DatabaseError, Error
from sketchtune.importers.tvm.log import Entry, Log, Reason, Unused, explained
from sketchtune.importers.tvm.traces import replay
from sketchtune.language.func import PrimFunc
from sketchtune.runner.building import key_of
from sketchtune.runner.interface import Runner
from sketchtune.runner.opening import open_runner
from sketchtune.target import Target
from sketchtune.tuner.history import warn_of_bugs
from sketchtune.tuner.race import Race

SKETCH = "MetaSchedule"  # what an imported record has in the place of its sketch's name


def import_log(
    log: Log, database: Database, target: Target, best: int | None = None, **options: Any
) -> Iterator[Record | Unused]:
    """Yield what becomes of each line. A record is stored at once, so a second import goes on where the first ended.

    `best` limits each workload to so many of the traces that TVM found fastest. `options` are the runner's.
    """
    yield from log.unused
    for func, entries in log.entries.items():
        waiting = entries[:best]
        yield from (Unused(entry.line, Reason.SLOW) for entry in entries[len(waiting) :])
        done = 0
        try:
            refuse_unbuildable(func, target)
            with open_runner(func, target, **options) as runner:
                for outcome in _measure(func, waiting, database, runner):
                    done += 1
                    yield outcome
        except DatabaseError:
            raise
        except Error as error:  # such as that generated inputs do not suit it
            yield from (Unused(entry.line, Reason.WORKLOAD, explained(error)) for entry in waiting[done:])


def _measure(func: PrimFunc, entries: Sequence[Entry], database: Database, runner: Runner) -> Iterator[Record | Unused]:
    def time_again(records: Sequence[Record], deadline: float) -> dict[Record, float | None]:
        return {records[at]: each.latency for at, each in runner.compare([r.trace for r in records], deadline).items()}

    target, race = runner.target, Race(time_again)
    race.holder = database.best(func, target)
    known = {key_of(record.trace) for record in database.scan(func, target, failed=False) if record.sketch == SKETCH}
    for entry in entries:
        try:
            trace = replay(func, entry.trace).trace
        except DAMAGE as error:
            yield Unused(entry.line, Reason.REPLAY, explained(error))
            continue
        if key_of(trace) in known:
            yield Unused(entry.line, Reason.KNOWN)
            continue
        ((_, result),) = runner.measure([trace])  # alone, since in a batch a slow one is cut off before it is checked
        warn_of_bugs(result)
        trial = Trial(trace, result.latency, result.error, SKETCH, timing=runner.timing, codegen=builder.VERSION)
        (record,) = database.add(func, target, [trial])
        if record.latency is None:
            yield Unused(entry.line, Reason.FAILED, str(record.error).partition("\n")[0])
            continue
        known.add(key_of(trace))
        race.add({record: record.latency})
        yield record
    if race.leader:  # One lucky timing must not displace the best so far.
        latencies = race.final([race.holder] if race.holder else [], 0, NEVER)
        database.add_comparison(func, target, {record.id: seconds for record, seconds in latencies.items()})
