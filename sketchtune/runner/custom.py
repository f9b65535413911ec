"""Measuring on the user's own hardware: we build each kernel and judge its results, and their function runs it."""

import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from sketchtune.builder import Compiled
from sketchtune.deadlines import NEVER
from sketchtune.errors import Cause, Error
from sketchtune.ir.dtypes import Array
from sketchtune.language.func import PrimFunc
from sketchtune.runner.bench import Bench
from sketchtune.runner.interface import Measurement
from sketchtune.runner.local import LocalRunner
from sketchtune.runner.processes import Died
from sketchtune.runtime.kernel import Kernel
from sketchtune.runtime.signature import Signature
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target
from sketchtune.verify.slack import slack_of

# Given a kernel and an array for each parameter, it leaves there what one call does, and returns that call's seconds.
RunKernel: TypeAlias = Callable[[Kernel, list[Array]], float]


class CustomRunner(LocalRunner):
    """The user's function is called in this process, so it may hold connections and devices."""

    def __init__(self, func: PrimFunc, target: Target | str, run: RunKernel, **options: Any) -> None:
        if not callable(run):
            raise Error(f"runner must be a function of a kernel and its arrays that returns seconds, not {run!r}")
        if options.get("cold_cache"):
            raise Error("cold_cache has no effect on a runner of your own; empty the caches in that function")
        super().__init__(func, target, **options)
        self.timing = "custom"
        self._run_kernel = run
        self._time_slice = math.inf  # we cannot stop the user's calls, so none gives way

    def _require_hardware(self) -> None:
        """Require nothing, since the kernels run on the user's hardware."""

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
        kernel = Kernel(self._func, code, trace=trace)
        slack, times = slack_of(trace), []
        try:
            cases = self._ask_timer(slack, Bench.arguments, deadline=deadline)
            for case, (arrays, sizes) in enumerate(cases):
                arrays += Signature(self._func).numbers(sizes)
                if (result := self._call(kernel, arrays)).latency is None:
                    return result
                # The call has been paid for, so it is judged even past the deadline.
                if mistake := self._ask_timer(slack, Bench.judge, case, arrays, deadline=NEVER):
                    self._timers.close()
                    return Measurement.failure(Cause.MISMATCH, f"in the arrays that the runner left, {mistake}")
                times += [result.latency] * (sizes == cases[0][1])
        except Died as death:
            raise Error(f"the process that checks results died ({death}); memory may be short") from None
        return Measurement(min(times))

    def _call(self, kernel: Kernel, arrays: list[Array]) -> Measurement:
        given = _forms(arrays)
        try:
            seconds: object = self._run_kernel(kernel, arrays)
        except Error:
            raise
        except Exception as fault:
            cause = Cause.TIMEOUT if isinstance(fault, TimeoutError) else Cause.CRASH
            return Measurement.failure(cause, f"the runner raised {type(fault).__name__}: {fault}")
        if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
            raise Error(f"the runner must return the seconds of one call, a number above 0, not {seconds!r}")
        if _forms(arrays) != given:
            wanted = ", ".join(f"{param.name}: {param.dtype}{list(param.shape)}" for param in kernel.params)
            raise Error(f"the runner must leave a NumPy array for each parameter in the list that it gets ({wanted})")
        return Measurement(float(seconds))


def _forms(arrays: list[Array]) -> list[object]:
    return [(array.shape, array.dtype) if isinstance(array, np.ndarray) else None for array in arrays]
