"""Building candidates side by side, in phases between which they are timed."""

import json
import math
import pickle
import statistics
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import lru_cache, partial

from sketchtune.builder import Compiled, compile_func
from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.deadlines import in_seconds, is_past, seconds_until
from sketchtune.errors import Cause, Error, needs_memory
from sketchtune.language.func import PrimFunc
from sketchtune.runner import locks
from sketchtune.runner.interface import Measurement
from sketchtune.runner.memory import workspace_limit
from sketchtune.runner.pool import CALLS_PER_PROCESS, Forks, Pool
from sketchtune.runner.processes import Died, time_limit
from sketchtune.schedule.schedule import Schedule, replayed
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target

BUILD_PHASE = 1.0  # seconds of building before what is built gets timed, so that results arrive steadily
# A build is cut off at this many times the usual build, plus the grace. Such code overflows the instruction cache.
SLOW_BUILD_FACTOR = 10
SLOW_BUILD_GRACE = 1.0
KEPT_PROGRAMS = 8  # unpickled in each worker; a tuner of many workloads has fewer under way
INTERNAL_ERROR = "a bug in sketchtune stopped the build of a candidate"

Build = Compiled | Measurement  # the code, or the failure
Order = str | Callable[[], Schedule]  # a trace's key, or what makes a deferred schedule
Built = tuple[int, Build, str | None]  # with its position among the orders, and its trace's key if it has one


def key_of(trace: Trace) -> str:
    return json.dumps(trace.as_json())


def build(program: bytes, target: Target, order: Order, limit: float | None) -> tuple[Build, str | None, float]:
    """In a worker: build a candidate of a pickled program. Also gives its key, and the processor time that it took."""
    func, most_workspace = _unpickled(program)
    start, key = time.process_time(), order if isinstance(order, str) else None
    code: Build
    try:
        with needs_memory("build it"), locks.working(), time_limit(limit, processor_time=True):
            sch = replayed(func, Trace.from_text(order)) if isinstance(order, str) else order()
            key = key or key_of(sch.trace)
            code = compile_func(sch.func, target)
            if isinstance(code, CudaCompiled):
                code = code.for_measuring()
        if code.workspace_bytes > most_workspace:
            raise Error(f"it needs a workspace of {code.workspace_bytes / 2**30:,.1f} GiB, which is too much")
    except Error as error:
        code = Measurement.failure(Cause.BUILD, error)
    except Exception:
        code = Measurement.failure(Cause.BUILD, f"{INTERNAL_ERROR}\n{traceback.format_exc()}")
    return code, key, time.process_time() - start


@lru_cache(KEPT_PROGRAMS)
def _unpickled(program: bytes) -> tuple[PrimFunc, int]:
    func: PrimFunc = pickle.loads(program)
    return func, workspace_limit(func)


class Builder:
    """Builds the candidates of one program. Only if builds may `overlap` with timing do any run between phases."""

    def __init__(self, workers: Forks, func: PrimFunc, target: Target, timeout: float, overlap: bool) -> None:
        self._workers, self._timeout, self._overlap = workers, timeout, overlap
        self._build = partial(build, pickle.dumps(func), target)
        self._times: deque[float] = deque(maxlen=CALLS_PER_PROCESS)

    def phases(
        self,
        orders: Sequence[Order],
        deadline: float,
        *,
        cut_slow_builds: bool = False,
        idle_work: Iterable[object] = (),
    ) -> Generator[tuple[list[Built], bool]]:
        """Yield the builds by position, a phase at a time, and whether that phase is the last."""

        def call_of(position: int) -> Callable[[], object]:
            return partial(self._build, orders[position], self._slow if cut_slow_builds else self._timeout)

        with closing(Pool(self._workers, call_of, range(len(orders)))) as pool:
            while pool:
                # What is built must still be timed, so a phase takes only a share of the time that is left.
                third, done = seconds_until(deadline) / 3, list[Built]()
                end, last_end = in_seconds(0 if self._overlap else min(BUILD_PHASE, third)), in_seconds(2 * third)
                while pool and not (done and is_past(end)):
                    if is_past(deadline):
                        return
                    pool.fill()
                    done += self._collect(pool, end if done else deadline, idle_work)
                if self._overlap:
                    pool.fill()
                else:
                    end = min(in_seconds(self._slow), last_end)
                    while pool.running and not is_past(end):
                        done += self._collect(pool, end, idle_work)
                    pool.recall()
                yield done, not pool

    @property
    def _slow(self) -> float:
        """The seconds past which a build is hardly worth waiting for."""
        usual = statistics.median(self._times) if self._times else math.inf
        return min(self._timeout, SLOW_BUILD_FACTOR * usual + SLOW_BUILD_GRACE)

    def _collect(self, pool: Pool[int], deadline: float, idle_work: Iterable[object]) -> list[Built]:
        return [(position, *self._as_build(outcome)) for position, outcome in pool.collect(deadline, idle_work)]

    def _as_build(self, outcome: tuple[Build, str | None, float] | Died | Error) -> tuple[Build, str | None]:
        if isinstance(outcome, Died) and outcome.timed_out:
            return Measurement.failure(Cause.TIMEOUT, "the build took too long"), None
        if isinstance(outcome, Exception):
            return Measurement.failure(Cause.BUILD, f"the compiler died ({outcome})"), None
        code, key, seconds = outcome
        if not isinstance(code, Measurement):
            self._times.append(seconds)
        return code, key
