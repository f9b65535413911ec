"""What the tuning loop needs of a runner."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, Self

from sketchtune.builder import Compiled
from sketchtune.deadlines import NEVER
from sketchtune.errors import Cause
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target


class Deferred(NamedTuple):
    """A candidate whose schedule is made by the worker that builds it."""

    make: Callable[[], Schedule]  # which can be pickled
    head: Trace  # its first steps, which hold all that bears on how it is checked


class Measurement(NamedTuple):
    """A latency in seconds, or why there is none."""

    latency: float | None
    cause: Cause | None = None
    details: str = ""
    noise: float | None = None  # among its samples, if it had enough of them
    digest: bytes = b""  # of the machine code: candidates that share it share one measurement
    trace: str | None = None  # of a deferred candidate, as JSON, if its schedule was made

    @classmethod
    def failure(cls, cause: Cause, details: object) -> Self:
        return cls(None, cause, str(details))

    @property
    def error(self) -> str | None:
        """The failure as a record stores it."""
        return self.cause and f"{self.cause}: {self.details}"


class Runner(Protocol):
    """Builds, checks and times schedules of one function."""

    target: Target
    timing: str  # the mode that records are filed under

    @property
    def width(self) -> int:
        """How many candidates it works on at once."""

    def measure(
        self,
        traces: Sequence[Trace | Deferred],
        *,
        best: float | None = None,
        deadline: float = NEVER,
        meanwhile: Callable[[], bool] | None = None,
    ) -> Iterator[tuple[int, Measurement]]:
        """Yield each trace's position and measurement as it is done, up to the deadline.

        A candidate that is slower than `best`, or than an earlier one of these, is timed roughly or cut off.
        `meanwhile` is called in place of waiting, wherever that disturbs no timing, until it returns False.
        """

    def compare(self, traces: Sequence[Trace], deadline: float = NEVER) -> dict[int, Measurement]:
        """Time each trace once more, one straight after the other. One that has no turn by the deadline is missing."""

    def compiled(self, trace: Trace) -> Compiled | None:
        """The very code that passed the check, if this trace is among the fastest that this runner has timed."""

    def close(self) -> None: ...
