"""Checking and timing a few kernels in this process, where a worker would take longer to start than they do to run."""

import math
from collections.abc import Sequence

from sketchtune.builder import Compiled
from sketchtune.ir.func import PrimFunc
from sketchtune.ir.trace import Trace
from sketchtune.runner.cases import retypes
from sketchtune.runner.jobs import Jobs, Measurement, require_runnable
from sketchtune.runner.memory import require_memory
from sketchtune.target import Target

EFFORT = 0.2  # of what tuning spends on the reference: about a fifth of a second


class QuickCheck:
    """The check of tuning, for the code of these traces, with a smaller sample of a large output.

    It is an `Error` if this machine cannot run the target, or if the program needs inputs from the user.
    """

    def __init__(self, func: PrimFunc, target: Target, traces: Sequence[Trace] = ()) -> None:
        require_memory(func)
        self._jobs = Jobs(func, target, gpu=require_runnable(func, target))
        self._retyped = retypes(traces)
        self._best: float | None = None
        self._is_spoilt = False
        self._jobs.prepare(self._retyped, EFFORT)

    def trial(self, code: Compiled) -> Measurement:
        """A kernel that is slower than an earlier one is timed roughly. None is cut off."""
        if self._is_spoilt:  # the last kernel was wrong, and may have written to an input or a guard
            self._jobs.prepare(self._retyped, EFFORT)
        result = self._jobs.trial(code, None, self._best)
        self._is_spoilt = result.latency is None
        if result.latency is not None:
            self._best = min(self._best or math.inf, result.latency)
        return result
