"""The test bench, on which a built candidate is checked against the reference, and timed for as long as it deserves."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sketchtune.analysis.flops import flops
from sketchtune.analysis.sums import LONGEST_CHAIN
from sketchtune.builder import Compiled
from sketchtune.errors import BoundsError, Cause, Error
from sketchtune.ir.dtypes import Array
from sketchtune.ir.sizes import size_variables
from sketchtune.language.func import PrimFunc, at_sizes
from sketchtune.runner import locks
from sketchtune.runner.cold_weights import WeightRing
from sketchtune.runner.cpu import CpuDevice, CpuKernel, require_arch
from sketchtune.runner.gpu import GpuDevice, GpuId, GpuKernel, require_gpu
from sketchtune.runner.interface import Measurement
from sketchtune.runner.noise import noise_of
from sketchtune.runner.options import ColdWeights
from sketchtune.runner.processes import time_limit
from sketchtune.runtime.cuda.device import wake_device
from sketchtune.schedule.variants import edge_sizes
from sketchtune.target import Target
from sketchtune.verify.cases import EDGE_EFFORT, Case, Chooser
from sketchtune.verify.check import Check
from sketchtune.verify.native_reference import TIMEOUT
from sketchtune.verify.reference import Reference, Tolerance
from sketchtune.verify.sizes import Sizes, fitted, sizes_around, timed_sizes

SAMPLE_SECONDS = 0.0005  # calls are timed in runs of this length: far above the clock's cost, below most disturbances
TRIAL_SECONDS = 0.006  # for a contender: its median is then within a few percent, and the leaders are timed again
TURN_SECONDS = 0.01  # for a leader, each time
FEWEST_SAMPLES = 3  # the fewest whose median ignores an outlier
AMPLE_SECONDS = 0.01  # of running, which average the noise even in fewer samples

# Cold caches and sleeping threads add little to a call of this length, so the one that was checked counts as a sample.
WARM_CALL = 0.005
# A shorter first call rules a candidate out only if it is this many times the best, and no fluke of the start.
HOPELESS_AT_FIRST, FLUKE_SECONDS = 3.0, 0.02
CONTENDER = 0.1  # within this share of the best, a candidate is timed in full: machines drift by about as much

KEPT_FINALISTS = 8  # stay loaded, each with its workspace


def require_runnable(func: PrimFunc, target: Target) -> GpuId | None:
    """Refuse a target that this machine cannot run. For a CUDA one, this gives the GPU."""
    if target.kind == "cuda":
        return require_gpu(func, target)
    require_arch(target)
    return None


@dataclass
class Bench:
    """The cases of one program on one device. `prepare` must run first, in this process or before it was forked."""

    func: PrimFunc
    target: Target
    inputs: dict[int, Array] = field(default_factory=dict)
    tolerance: Tolerance = field(default_factory=Tolerance)
    cold_cache: bool | ColdWeights = False
    seed: int = 0
    gpu: GpuId | None = None
    timeout: float = TIMEOUT  # for a loop of the reference that may never end
    device: CpuDevice | GpuDevice = field(init=False)
    ring: WeightRing | None = None
    checks: list[Check] = field(init=False)  # for the kernels at hand; see `allow`
    # The kernels that `turn` has checked in this process, the latest last.
    finalists: dict[bytes, tuple[CpuKernel | GpuKernel, float]] = field(default_factory=dict)
    # It keeps CuPy's objects alive until the worker is ended: each would print that it can no longer be freed.
    fault: Exception | None = None

    def prepare(self, retyped: bool = False, effort: float = 1) -> None:
        """Make the cases and their references. For `retyped` and `effort`, see `Chooser`."""
        if isinstance(self.cold_cache, ColdWeights):
            self.ring = WeightRing(self.cold_cache.model_bytes, self.target)
        setting = self.target, self._sweeps
        self.checks = []
        self._cases: dict[Reference, tuple[Case, Check]] = {}
        self._by_slack: dict[float, list[Check]] = {}
        self.device = CpuDevice(*setting) if self.gpu is None else GpuDevice(*setting, self.gpu.number)
        self._timed = timed_sizes(self.func, self.inputs)
        cases = self._cases_to_time(retyped, effort)
        self._timed[0] = self._chooser.sizes
        _, *others = dict.fromkeys([*self._timed, *edge_sizes(self.func)])
        for sizes in others:
            cases += self._chooser_at(sizes, EDGE_EFFORT * effort).lone_case()
        self.checks = self._by_slack[1] = list(map(self._check_of, cases))

    def _cases_to_time(self, retyped: bool, effort: float) -> list[Case]:
        """Make the cases at the first of the timed sizes, or at the nearest at which the program stays in bounds."""
        errors = []
        for sizes in sizes_around(self.func, self._timed[0]):
            try:
                self._chooser = self._chooser_at(sizes, effort)
                return self._chooser.cases(retyped)
            except BoundsError as error:
                errors.append(str(error))
        raise BoundsError(errors[0])

    def _chooser_at(self, sizes: Sizes, effort: float) -> Chooser:
        func, chain, seed = at_sizes(self.func, sizes), LONGEST_CHAIN[self.target.kind], self.seed % 2**64
        given = fitted(func, self.inputs)
        return Chooser(func, chain, given, self.tolerance, seed, self.device.allocate, effort, self.timeout, sizes)

    def allow(self, slack: float) -> None:
        """Check the next kernels with this slack. The first call with a slack over 1 may have to make a case."""
        if slack not in self._by_slack:
            cases = self._chooser.cases_for_algorithms([case for case, _ in self._cases.values()])
            self._by_slack[slack] = [self._check_of(case).with_slack(slack) for case in cases]
        self.checks = self._by_slack[slack]

    def _check_of(self, case: Case) -> Check:
        """Make each case's check once, before a kernel has touched its arrays."""
        if case.reference not in self._cases:
            self._cases[case.reference] = case, Check(case.reference, case.arrays, case.sizes)
        return self._cases[case.reference][1]

    def wake(self) -> None:
        """Start the GPU, which takes a second. If that fails, so will the first trial, which can say why."""
        with suppress(RuntimeError, Error):
            if self.gpu:
                wake_device(self.gpu.number)

    def exclusively(self, lock_wait: float, method: Callable[..., Measurement], *args: object) -> Measurement:
        """Call a method with the device to ourselves, having waited up to `lock_wait` seconds for other work to end."""
        try:
            with locks.timing(self.gpu.address if self.gpu else None, lock_wait):
                return method(self, *args)
        # Where a CPU kernel's fault kills its worker, a GPU's is an exception, after which CUDA is of no use there.
        except (RuntimeError, Error) as fault:  # CuPy's errors are RuntimeErrors; ours say that memory ran out
            if self.gpu is None:
                raise
            self.fault = fault
            return Measurement.failure(Cause.CRASH, fault)

    def trial(self, code: Compiled, limit: float | None, best: float | None) -> Measurement:
        """Check a kernel and time it, the more briefly the further it is behind `best`."""
        kernel = self.device.load(self.func, code)
        first = self.check(kernel, limit)
        if first.latency is None or (best and first.latency > max(HOPELESS_AT_FIRST * best, FLUKE_SECONDS)):
            return first
        is_a_sample = first.latency >= WARM_CALL and not self.cold_cache and len(self._timed) == 1
        samples = [first.latency] if is_a_sample else []
        return self._time(kernel, limit, first.latency, samples, TRIAL_SECONDS, best)

    def turn(self, code: Compiled, limit: float) -> Measurement:
        """One of several timings of a finalist, which is checked before its first."""
        if known := self.finalists.pop(code.object_code, None):
            kernel, estimate = known
        else:
            kernel = self.device.load(self.func, code)
            if (first := self.check(kernel, limit)).latency is None:
                return first
            estimate = first.latency
        result = self._time(kernel, limit, estimate, [], TURN_SECONDS, None)
        self.finalists[code.object_code] = kernel, result.latency or estimate
        if len(self.finalists) > KEPT_FINALISTS:
            del self.finalists[next(iter(self.finalists))]
        return result

    def arguments(self) -> list[tuple[list[Array], tuple[int, ...]]]:
        """For each case, the arrays and the sizes for a call that is made elsewhere."""
        for check in self.checks:
            check.poison()
        # The cases share their outputs, and each call must get its own.
        return [([array.copy() for array in check.arrays], check.sizes) for check in self.checks]

    def judge(self, case: int, arrays: list[Array]) -> str | None:
        """What is wrong with the arrays that such a call has left."""
        check = self.checks[case]
        for ours, theirs in zip(check.arrays, arrays):
            ours[...] = theirs
        return check.mistake()

    def check(self, kernel: CpuKernel | GpuKernel, limit: float | None) -> Measurement:
        """One call on each case. The first case is the one for timing, so it goes last and leaves the caches warm."""
        seconds = []
        for check in reversed(self.checks):
            kernel.poison()
            self.device.poison(check)
            with time_limit(self.limit_for(check, limit)):
                seconds.append(kernel.seconds(check, 1))
            if mistake := self._mistake(check, kernel):
                return Measurement.failure(Cause.MISMATCH, mistake + _where(self.func, check))
        return Measurement(
            min(time for check, time in zip(self.checks, seconds[::-1]) if check.sizes == self.checks[0].sizes)
        )

    def limit_for(self, check: Check, limit: float | None) -> float | None:
        """A limit is for the first case. One at larger sizes gets more in proportion to its work."""
        if limit is None or check.sizes == self.checks[0].sizes:
            return limit
        own, first = (flops(func) + func.nbytes for func in (check.reference.func, self.checks[0].reference.func))
        return limit * max(own / max(first, 1), 1)

    @property
    def _sweeps(self) -> bool:
        return bool(self.cold_cache) and not self.ring

    def _mistake(self, check: Check, kernel: CpuKernel | GpuKernel) -> str | None:
        return self.device.mistake(check) or kernel.mistake()

    def _time(
        self,
        kernel: CpuKernel | GpuKernel,
        limit: float | None,
        estimate: float,
        samples: list[float],
        seconds: float,
        best: float | None,
    ) -> Measurement:
        """Add to the samples, at least once and for so many seconds, unless they show that it cannot beat `best`.

        A sample is the geometric mean over the sizes that are timed.
        """
        check = self.checks[0]
        timed = {each.sizes: each for each in reversed(self.checks) if each.sizes in self._timed}.values()
        timers = {each: self._timer(kernel, each) for each in timed}
        spent = sum(samples)
        end = time.perf_counter() + seconds
        while True:
            if best and _is_beaten(samples, spent, best):
                return Measurement(min(samples))
            calls = 1 if self._sweeps or check.restores else max(1, int(SAMPLE_SECONDS / estimate / len(timed)))
            times = []
            for each, mean_of in timers.items():
                self.device.settle(each)
                with time_limit(self.limit_for(each, limit and limit + calls * estimate)):
                    times.append(mean_of(calls))
            samples.append(math.prod(times) ** (1 / len(times)))
            estimate, spent = min(estimate, samples[-1]), spent + calls * samples[-1]
            if time.perf_counter() >= end and (len(samples) >= FEWEST_SAMPLES or spent >= AMPLE_SECONDS):
                break
        # A race between threads, or a reliance on what the last call left behind, may show only now.
        if mistake := self._mistake(check, kernel):
            return Measurement.failure(Cause.MISMATCH, f"after several calls, {mistake}")
        noise = noise_of(samples[1:]) if len(samples) > FEWEST_SAMPLES else None
        return Measurement(statistics.median_low(samples), noise=noise)

    def _timer(self, kernel: CpuKernel | GpuKernel, check: Check) -> Callable[[int], float]:
        if self.ring and isinstance(kernel, CpuKernel):
            return self.ring.timer(kernel, check.arrays, check.sizes)
        return partial(kernel.seconds, check)


_installed: list[Bench] = []  # in a worker, and in its forks: one at most


def install(bench: Bench, retyped: bool) -> None:
    """In a worker: prepare the bench that `on_bench` uses from now on."""
    _installed[:] = [bench]
    with locks.working():
        bench.prepare(retyped)


def allow(slack: float) -> None:
    """In a worker: make the cases for this slack, so that its forks have them."""
    with locks.working():
        _installed[0].allow(slack)


def on_bench(slack: float, method: Callable[..., Any], *args: object) -> Any:
    _installed[0].allow(slack)
    return method(_installed[0], *args)


def _where(func: PrimFunc, check: Check) -> str:
    values = ", ".join(f"{size.name}={value}" for size, value in zip(size_variables(func.original), check.sizes))
    return values and f", at {values}"


def _is_beaten(samples: list[float], spent: float, best: float) -> bool:
    """Whether even the fastest sample is too slow. The benefit of the doubt shrinks with their number and length."""
    if len(samples) < 2 and spent < WARM_CALL:
        return False
    return min(samples) > best * (1 + max(CONTENDER, min(1 / len(samples), WARM_CALL / spent)))
