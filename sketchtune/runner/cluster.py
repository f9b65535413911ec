"""Measuring on the workers of a Dask cluster, each of which does for a few candidates what one machine does for all."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from sketchtune.builder import Compiled
from sketchtune.deadlines import NEVER, seconds_until
from sketchtune.errors import Cause
from sketchtune.language.func import PrimFunc
from sketchtune.runner.building import key_of
from sketchtune.runner.dask_workers import DaskWorkers
from sketchtune.runner.fastest import Fastest
from sketchtune.runner.interface import Deferred, Measurement
from sketchtune.runner.locks import between_timings
from sketchtune.runner.noise import NoiseWatch
from sketchtune.runner.options import Options
from sketchtune.runner.pool import Pool
from sketchtune.runner.remote import RemoteRunner, Results
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target
from sketchtune.verify.inputs import checked_inputs

MAX_LOSSES = 3  # of workers with the same candidates, which are then taken to be the cause
RETURN_SECONDS = 0.5  # past a deadline, for what was measured before it to arrive
# So many outweigh Dask's cost for a task, and the best that it was given stays fresh.
CANDIDATES_PER_BUILDER = 2


class ClusterRunner:
    """A `Runner` on the workers that have the commonest hardware. It takes the `Options`, which apply to each."""

    def __init__(self, func: PrimFunc, target: Target | str, cluster: object, **options: Any) -> None:
        given = Options(**options)
        checked_inputs(func, given.inputs)
        self._workers = DaskWorkers(cluster, func, target, given)
        self.target, self.timing, self.close = self._workers.hardware.target, given.timing, self._workers.close
        self._fastest = Fastest()
        self._noise = NoiseWatch()

    @property
    def width(self) -> int:
        return max(len(self._workers.present), 1) * self._workers.builders

    def measure(
        self,
        traces: Sequence[Trace | Deferred],
        *,
        best: float | None = None,
        deadline: float = NEVER,
        meanwhile: Callable[[], bool] | None = None,
    ) -> Iterator[tuple[int, Measurement]]:
        chunk_size = min(
            -(-len(traces) // max(len(self._workers.present), 1)), CANDIDATES_PER_BUILDER * self._workers.builders
        )
        return self._spread(RemoteRunner.measure, traces, chunk_size, deadline, best, between_timings(meanwhile))

    def compare(self, traces: Sequence[Trace], deadline: float = NEVER) -> dict[int, Measurement]:
        """All are timed on one worker, since like machines still differ a little."""
        results = dict(self._spread(RemoteRunner.compare, traces, len(traces), deadline))
        for result in results.values():
            self._noise.add(result.noise)
        return results

    def compiled(self, trace: Trace) -> Compiled | None:
        return self._fastest.get(key_of(trace))

    def _spread(
        self,
        method: Callable[..., Results],
        traces: Sequence[Trace | Deferred],
        chunk_size: int,
        deadline: float,
        best: float | None = None,
        idle_work: Iterable[object] = (),
    ) -> Iterator[tuple[int, Measurement]]:
        """Give the workers `chunk_size` traces at a time. Those of a worker that is lost or fails go to another."""

        def call_of(start: int) -> tuple[object, ...]:
            return method, pickle.dumps(traces[start : start + chunk_size]), seconds_until(deadline), best

        pool, losses = Pool(self._workers, call_of, range(0, len(traces), max(chunk_size, 1))), Counter[int]()
        for start, results in pool.outcomes(deadline + RETURN_SECONDS, idle_work):
            losses[start] += results is None
            if results is None and losses[start] < max(MAX_LOSSES, len(self._workers.left_out) + 1):
                pool.waiting.append(start)
            elif results is None:
                lost = Measurement.failure(
                    Cause.CRASH, f"{losses[start]} workers were lost while they had this candidate"
                )
                results = [(index, lost, None) for index in range(len(traces[start : start + chunk_size]))]
            for index, result, code in results or ():
                if code and result.latency:
                    given = traces[start + index]
                    self._fastest.add(
                        key_of(given) if isinstance(given, Trace) else str(result.trace), code, result.latency
                    )
                    best = min(best or result.latency, result.latency)
                yield start + index, result
