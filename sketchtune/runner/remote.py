"""The side of a cluster that runs on each Dask worker.

A `RemoteRunner` is the result of a Dask task, and so lives in the worker's memory for as long as the coordinator holds
that task's future. If the coordinator is killed, Dask drops the runner, and its processes end with it.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sketchtune import builder
from sketchtune.builder import Compiled
from sketchtune.deadlines import in_seconds
from sketchtune.errors import Error
from sketchtune.runner.interface import Measurement
from sketchtune.runner.local import LocalRunner
from sketchtune.runner.options import Options
from sketchtune.target import Target

# A result for each position that got one, with the code if it is worth keeping.
Results = list[tuple[int, Measurement, Compiled | None]]


class Hardware(NamedTuple):
    """What must be the same on all workers, for their times to be compared."""

    machine: str  # the key of its own target
    target: Target  # that the user's names there
    code_generator: int

    def __str__(self) -> str:
        return f"{self.machine} with code generator {self.code_generator}"


def describe(wanted: Target | str, workers: int | None) -> tuple[Hardware, int]:
    """This worker's hardware, and how many candidates it builds at once."""
    target = Target.of(wanted)
    own = Target(target.kind)
    if isinstance(wanted, Target) and wanted.model != own.model:  # read from another machine, and so are its caches
        target = Target.of(str(wanted))
    return Hardware(own.key, target, builder.VERSION), Options(workers=workers).builders


class RemoteRunner:
    """A worker's `LocalRunner`. Arguments come pickled, which spares Dask looking through them for futures."""

    def __init__(self, setting: bytes) -> None:
        func, wanted, hardware, options = pickle.loads(setting)
        if (own := describe(wanted, None)[0]) != hardware:
            raise Error(f"it is {own}, and the others are {hardware}")
        self._runner = LocalRunner(func, hardware.target, **vars(options))
        self._lock = threading.Lock()  # a task that was given up may still be running

    def measure(self, traces: bytes, seconds_left: float, best: float | None) -> Results:
        """The deadline comes as `seconds_left`, since machines share no clock."""
        deadline, results = in_seconds(seconds_left), []
        unpickled = pickle.loads(traces)
        with self._in_use():
            for position, result in self._runner.measure(unpickled, best=best, deadline=deadline):
                leads = result.latency is not None and (best is None or result.latency < best)
                best = result.latency if leads else best
                code = self._runner.compiled(result.trace or unpickled[position]) if leads else None
                results.append((position, result, code))
        return results

    def compare(self, traces: bytes, seconds_left: float, best: float | None) -> Results:
        deadline, unpickled = in_seconds(seconds_left), pickle.loads(traces)
        with self._in_use():
            return [
                (position, result._replace(noise=self._runner.noise.level), self._runner.compiled(unpickled[position]))
                for position, result in self._runner.compare(unpickled, deadline).items()
            ]

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:
                # It gets no more work, and the traceback would keep it and its processes alive until a collection.
                self._runner.close()
                raise
