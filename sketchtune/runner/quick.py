"""Checking and timing a few kernels in this process, where a worker would take longer to start than they do to run."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sketchtune.builder import Compiled
from sketchtune.errors import Cause, Error
from sketchtune.language.func import PrimFunc
from sketchtune.runner.bench import Bench, require_runnable
from sketchtune.runner.interface import Measurement
from sketchtune.runner.memory import require_memory
from sketchtune.runner.options import ColdWeights
from sketchtune.runtime.native import on_one_thread
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target, host_runs
from sketchtune.verify.inputs import checked_inputs
from sketchtune.verify.slack import slack_of

EFFORT = 0.2  # of what tuning spends on the reference: about a fifth of a second


class QuickCheck:
    """The check of tuning, with a smaller sample of a large output.

    It is an `Error` if this machine cannot run the target, or if the program needs inputs from the user.
    """

    def __init__(
        self, func: PrimFunc, target: Target, inputs: Mapping[str, Any] | None = None, cold: ColdWeights | None = None
    ) -> None:
        require_memory(func)
        self._bench = Bench(
            func, target, checked_inputs(func, inputs), cold_cache=cold or False, gpu=require_runnable(func, target)
        )
        self._best: float | None = None
        self._is_spoilt = False
        self._bench.prepare(effort=EFFORT)

    def mistake(self, code: Compiled, trace: Trace | None = None) -> str | None:
        """Check a kernel without timing it. Its `trace` tells whether it holds an algorithm."""
        self._bench.allow(slack_of(trace or Trace()))
        return self._bench.check(self._bench.device.load(self._bench.func, code), None).error

    def rough_trial(self, code: Compiled, trace: Trace, one_thread: bool) -> Measurement:
        """Check a kernel, and time a single call with warm caches.

        With `one_thread` that is in processor time, to which other processes add nothing. It is for workers alone,
        since it sets the threads of the whole process.
        """
        bench = self._bench
        bench.allow(slack_of(trace))
        result = bench.check(kernel := bench.device.load(bench.func, code), None)
        if one_thread and result.latency:
            (check := bench.checks[0]).restore()
            with on_one_thread():
                start = time.thread_time()
                kernel.seconds(check, 1)
                result = Measurement(time.thread_time() - start)
            if mistake := check.mistake() or kernel.mistake():
                result = Measurement.failure(Cause.MISMATCH, f"on one thread, {mistake}")
        self._is_spoilt = result.latency is None
        return result

    def trial(self, code: Compiled, trace: Trace | None = None) -> Measurement:
        """A kernel that is slower than an earlier one is timed roughly. There is no time limit."""
        if self._is_spoilt:  # the last kernel was wrong, and may have written to an input or a guard
            self._bench.prepare(effort=EFFORT)
        self._bench.allow(slack_of(trace or Trace()))
        result = self._bench.trial(code, None, self._best)
        self._is_spoilt = result.latency is None
        if result.latency is not None:
            self._best = min(self._best or math.inf, result.latency)
        return result


def checkable_as(target: Target) -> Target | None:
    """What a schedule can be checked as: code for another CPU cannot run here, but the same schedule can."""
    if target.kind == "cpu":
        return target if host_runs(target) else Target("cpu")
    with suppress(Error):
        return target if Target("cuda").arch == target.arch else None
    return None
