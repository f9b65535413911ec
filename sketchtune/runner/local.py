"""Measuring candidates on this machine: they are built side by side, then checked and timed one at a time."""

from __future__ import annotations

import hashlib
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from sketchtune.builder import Compiled
from sketchtune.deadlines import NEVER, seconds_until
from sketchtune.errors import Cause, Error
from sketchtune.language.func import PrimFunc
from sketchtune.runner.bench import Bench, allow, install, on_bench, require_runnable
from sketchtune.runner.building import Build, Builder, Order, key_of
from sketchtune.runner.fastest import Fastest
from sketchtune.runner.gpu import GpuId
from sketchtune.runner.interface import Deferred, Measurement
from sketchtune.runner.locks import between_timings
from sketchtune.runner.memory import lean_workspace, require_memory
from sketchtune.runner.noise import NoiseWatch
from sketchtune.runner.options import DEFAULT_TIMEOUT, Options
from sketchtune.runner.pool import Forks, Pool, wait, warm_root
from sketchtune.runner.processes import Died, ready
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target
from sketchtune.target.host import usable_cores
from sketchtune.verify.cases import retypes
from sketchtune.verify.inputs import checked_inputs
from sketchtune.verify.reference import Tolerance
from sketchtune.verify.slack import slack_of

# A call is cut off at this many times the best latency, plus a pause that a busy machine may impose on any process,
# plus the time that it may take to pack its weights.
CUT_OFF_FACTOR = 4
CUT_OFF_GRACE = 0.03
GPU_CUT_OFF_GRACE = 0.5  # a new worker has to start CUDA, which takes longer than that
GPU_BUILDERS = 16  # by default: a build takes half a second, and a trial on an H100 a fiftieth
PACKED_BYTES_PER_SECOND = 5e8  # by the slowest of copies: a scalar transpose that misses every cache
# With no best yet, a call that lasts this long steps back for the others. It doubles each time, which bounds the waste.
FIRST_TIME_SLICE = 0.25
# A timing waits so many seconds, and such a share of the time that is left, for another tuner's builds or reference.
LONGEST_WAIT, WAIT_SHARE = 2.0, 0.25


class LocalRunner:
    """A `Runner` with worker processes, which start up while the caller goes on. It takes the `Options`."""

    def __init__(self, func: PrimFunc, target: Target | str, **options: Any) -> None:
        given = Options(**options)
        self.target = Target.of(target)
        self.timing = given.timing
        self.noise = NoiseWatch()
        self._func = func
        self._gpu = self._require_hardware()
        self.width = (given.workers or min(usable_cores(), GPU_BUILDERS)) if self._gpu else given.builders
        require_memory(func)
        tolerance, inputs = Tolerance(given.rtol, given.atol), checked_inputs(func, given.inputs)
        self._bench = Bench(func, self.target, inputs, tolerance, given.cold_cache, given.seed or 0, self._gpu)
        self._bench.timeout = given.timeout or self._bench.timeout
        self._timeout = given.timeout or DEFAULT_TIMEOUT
        self._time_slice = FIRST_TIME_SLICE
        self._grace = GPU_CUT_OFF_GRACE if self._gpu else CUT_OFF_GRACE + func.nbytes / PACKED_BYTES_PER_SECOND
        self._small_workspace = lean_workspace(func)
        self._has_lean_kernel = False
        self._measured: dict[bytes, Measurement] = {}  # by the digest of the machine code
        self._fastest = Fastest()

        self.close = weakref.finalize(self, _close_in_owner, stack := ExitStack(), os.getpid())
        root = stack.enter_context(warm_root())
        # A GPU's clock does not mind what the CPU does.
        self._builder = Builder(
            Forks(root, self.width), func, self.target, self._timeout, overlap=self._gpu is not None
        )
        # This worker makes the reference and never runs a kernel, so a fork of it replaces a lost timer at no cost.
        self._reference = root.fork()
        stack.callback(self._reference.kill)
        self._timers = stack.enter_context(closing(Forks(self._reference, 1)))
        self._timer_pool: Pool[Callable[[], object]] = stack.enter_context(
            closing(Pool(self._timers, lambda call: call))
        )
        self._prepare(retyped=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def measure(
        self,
        traces: Sequence[Trace | Deferred],
        *,
        best: float | None = None,
        deadline: float = NEVER,
        meanwhile: Callable[[], bool] | None = None,
    ) -> Iterator[tuple[int, Measurement]]:
        orders: list[Order] = [each.make if isinstance(each, Deferred) else key_of(each) for each in traces]
        heads = [each.head if isinstance(each, Deferred) else each for each in traces]
        idle_work = between_timings(meanwhile)
        built: deque[tuple[int, Compiled, str]] = deque()
        phases = self._builder.phases(orders, deadline, cut_slow_builds=True, idle_work=idle_work)

        def reported(position: int, result: Measurement, key: str | None) -> tuple[int, Measurement]:
            return position, result._replace(trace=key) if isinstance(traces[position], Deferred) else result

        with closing(phases), suppress(_OutOfTime):
            for phase, is_last in phases:
                yield from (reported(at, code, key) for at, code, key in phase if isinstance(code, Measurement))
                codes = [(at, code, key) for at, code, key in phase if key and not isinstance(code, Measurement)]
                built.extend(sorted(codes, key=lambda entry: entry[1].workspace_bytes > self._small_workspace))
                if built:
                    self._await_reference(heads, deadline, idle_work)
                while built:
                    position, code, key = built.popleft()
                    gives_way = best is None and bool(built or not is_last) and self._time_slice < self._timeout
                    if (result := self._trial(heads[position], code, best, gives_way, deadline, idle_work)) is None:
                        built.append((position, code, key))
                        continue
                    if result.latency is not None:
                        best = min(best or math.inf, result.latency)
                        self._fastest.add(key, code, result.latency)
                    yield reported(position, result, key)

    def compare(self, traces: Sequence[Trace], deadline: float = NEVER) -> dict[int, Measurement]:
        keys = [key_of(trace) for trace in traces]
        codes: dict[int, Build] = {
            position: kept for position, key in enumerate(keys) if (kept := self._fastest.get(key))
        }
        missing = [position for position in range(len(keys)) if position not in codes]
        for phase, _ in self._builder.phases([keys[position] for position in missing], deadline):
            codes |= {missing[index]: code for index, code, _ in phase}
        results = {position: code for position, code in codes.items() if isinstance(code, Measurement)}
        with suppress(_OutOfTime):
            self._await_reference(traces, deadline)
            for position, code in sorted(codes.items()):
                if not isinstance(code, Measurement):
                    results[position] = result = self._run(
                        Bench.turn, traces[position], code, self._timeout, deadline=deadline
                    )
                    self.noise.add(result.noise)
                    if result.latency is not None:
                        self._fastest.add(keys[position], code, result.latency)
        return results

    def compiled(self, trace: Trace | str) -> Compiled | None:
        return self._fastest.get(trace if isinstance(trace, str) else key_of(trace))

    def _require_hardware(self) -> GpuId | None:
        return require_runnable(self._func, self.target)

    def _trial(
        self,
        trace: Trace,
        code: Compiled,
        best: float | None,
        gives_way: bool,
        deadline: float,
        idle_work: Iterable[object],
    ) -> Measurement | None:
        """Check and time a candidate. None if it was stopped to give the others a turn."""
        digest = hashlib.blake2b(code.object_code).digest()
        if known := self._measured.get(digest):
            return known
        if self._has_lean_kernel and code.workspace_bytes > self._small_workspace:
            needs = f"it needs a workspace of {code.workspace_bytes / 2**20:,.0f} MiB"
            return Measurement.failure(Cause.BUILD, f"{needs}, and other candidates do without")
        limit = self._timeout if best is None else min(self._timeout, CUT_OFF_FACTOR * best + self._grace)
        limit = self._time_slice if gives_way else limit
        result = self._run(
            Bench.trial, trace, code, limit, best, deadline=deadline, idle_work=idle_work if self._gpu else ()
        )
        if gives_way and result.cause is Cause.TIMEOUT:
            self._time_slice *= 2
            return None
        self._has_lean_kernel |= result.latency is not None and code.workspace_bytes <= self._small_workspace
        self._measured[digest] = result = result._replace(digest=digest)
        return result

    def _prepare(self, retyped: bool) -> None:
        """Start making the reference, which goes on while the first candidates are made and built."""
        self._retyped, self._slacks = retyped, {1.0}
        self._start_reference(partial(install, self._bench, retyped))

    def _start_reference(self, job: Callable[[], None]) -> None:
        self._timer_pool.close()
        self._timers.close()
        self._reference.start(job)
        self._prepared, self._refusal = False, None
        if self._gpu:
            self._timer_pool.waiting.append(partial(on_bench, 1, Bench.wake))
            self._timer_pool.fill()

    def _await_reference(self, traces: Sequence[Trace], deadline: float, idle_work: Iterable[object] = ()) -> None:
        """Wait for the cases that these traces need."""
        if not self._prepared:
            if not wait(ready, [self._reference], deadline, idle_work):
                raise _OutOfTime
            self._prepared, self._refusal = True, self._reference.outcome()
        if isinstance(self._refusal, Died):
            raise Error(f"the process that computes the reference died ({self._refusal}); memory may be short")
        if self._refusal:
            raise self._refusal
        if not self._retyped and retypes(traces):
            self._prepare(retyped=True)
        elif slack := max(set(map(slack_of, traces)) - self._slacks, default=None):
            self._slacks.add(slack)
            self._start_reference(partial(allow, slack))
        else:
            return
        self._await_reference(traces, deadline, idle_work)

    def _run(
        self,
        method: Callable[..., Measurement],
        trace: Trace,
        code: Compiled,
        limit: float,
        *args: object,
        deadline: float,
        idle_work: Iterable[object] = (),
    ) -> Measurement:
        """Have the timer run a kernel by a method of its bench, for at most `limit` seconds a call."""
        lock_wait = min(LONGEST_WAIT, WAIT_SHARE * seconds_until(deadline))
        request = slack_of(trace), Bench.exclusively, lock_wait, method, replace(code, source=""), limit, *args
        try:
            result: Measurement = self._ask_timer(*request, deadline=deadline, idle_work=idle_work)
        except Died as death:
            if death.timed_out:
                return Measurement.failure(Cause.TIMEOUT, f"a call was cut off after {limit:.3g} s")
            return Measurement.failure(Cause.CRASH, death)
        if result.latency is None:  # a wrong kernel may have written anywhere
            self._timers.close()
        return result

    def _ask_timer(self, *request: Any, deadline: float, idle_work: Iterable[object] = ()) -> Any:
        self._timer_pool.waiting.append(call := partial(on_bench, *request))
        with closing(self._timer_pool):
            outcomes = dict(self._timer_pool.outcomes(deadline, idle_work))
        if isinstance(outcome := outcomes.get(call, _OutOfTime()), Exception):
            self._timers.close()
            raise outcome
        return outcome


class _OutOfTime(Exception):
    """The deadline has come."""


def _close_in_owner(stack: ExitStack, owner: int) -> None:
    """A forked copy of the user's process must leave the workers alone."""
    if os.getpid() == owner:
        stack.close()
