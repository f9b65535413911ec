"""What goes into a database, and what comes out."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from sketchtune.analysis.flops import flops
from sketchtune.errors import Cause, Error, ScheduleError
from sketchtune.forks import cached_property
from sketchtune.ir.stmt import Block, walk
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target

# What decoding and replaying raise for text that is not what we wrote.
DAMAGE = (Error, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, RecursionError)
# The limit on a trace's length, for each block of its program. The rules use about 25; replay time is quadratic.
INSTRUCTIONS_PER_BLOCK = 500


def require_short(instructions: int, func: PrimFunc, what: str) -> None:
    limit = INSTRUCTIONS_PER_BLOCK * (1 + sum(isinstance(stmt, Block) for stmt in walk(func.root.body)))
    if instructions > limit:
        raise ScheduleError(f"{what} is past this program's limit of {limit:,} instructions")


@dataclass(frozen=True)
class Workload:
    """A program under the name that it was tuned by."""

    name: str
    key: str
    func: PrimFunc = field(repr=False)

    @cached_property
    def flops(self) -> int:
        return flops(self.func)


@dataclass(frozen=True)
class Trial:
    """A candidate and what it measured: a latency in seconds, or an error."""

    trace: Trace = field(repr=False)
    latency: float | None
    error: str | None = None
    sketch: str | None = None
    decisions: list[Any] | None = field(default=None, repr=False)
    predicted: float | None = None
    timing: str = "warm"  # how it was timed; only latencies of one mode compete
    codegen: int = 0  # the version of the code generator
    spent: float | None = None  # seconds of its run since the trial before: searching, building and timing

    @property
    def cause(self) -> Cause | None:
        """Why the trial failed; None if it passed, or if its error is not of the form "cause: details"."""
        return _cause_of(self.error)


@dataclass(frozen=True, kw_only=True, eq=False)
class Record(Trial):
    """A stored trial. If it has been re-timed in a comparison, `latency` is the latest such time."""

    id: int
    uid: str = field(repr=False)
    workload: Workload
    target: Target
    created: datetime
    pinned: bool = False

    @property
    def gflops(self) -> float | None:
        return self.latency and self.workload.flops / self.latency / 1e9

    @cached_property
    def schedule(self) -> Schedule:
        """The trace, replayed on the function that the database was asked about."""
        func = self.workload.func
        require_short(len(self.trace.instructions), func, f"the trace of record {self.id}")
        schedule = Schedule(func)
        try:
            self.trace.apply_to_schedule(schedule)
        except DAMAGE as error:
            raise ScheduleError(f"the trace of record {self.id} does not replay: {error}") from error
        return schedule

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self.uid == other.uid

    def __hash__(self) -> int:
        return hash(self.uid)


class BriefRecord(NamedTuple):
    """The fields of a record that are cheap to read, since they need no trace and no program."""

    id: int
    created: datetime
    latency: float | None
    error: str | None
    sketch: str | None
    predicted: float | None
    timing: str
    spent: float | None

    @property
    def cause(self) -> Cause | None:
        return _cause_of(self.error)


def _cause_of(error: str | None) -> Cause | None:
    return next((cause for cause in Cause if error and error.startswith(f"{cause}:")), None)


class Counts(NamedTuple):
    """What a merge or a load added, or a dump wrote."""

    workloads: int
    records: int
    comparisons: int
    pins: int

    def __str__(self) -> str:
        return ", ".join(f"{n:,} {name[:-1] if n == 1 else name}" for name, n in zip(self._fields, self))


class Pruned(NamedTuple):
    """How many records of one workload and target were removed, and how many are left."""

    workload: Workload
    target: Target
    removed: int
    kept: int
