"""How much the rest of the machine disturbs a timing."""

import statistics
import time
import warnings
from collections import deque
from collections.abc import Sequence
from functools import cache

HEAVY_NOISE = 0.5  # a quiet machine stays under 0.1, and a core that is shared with one busy process gives 1
WITNESSES = 7  # timings, most of which must be noisy: a single burst is what medians and turns are there for
PROBE_SECONDS = 0.2  # many of the scheduler's time slices
PROBE_STEPS = 20_000  # about as long as a kernel's sample


def noise_of(samples: Sequence[float]) -> float:
    """The share by which the same work takes longer on average than at its fastest."""
    return statistics.fmean(samples) / min(samples) - 1


def timing_noise() -> float:
    """The noise of this machine now, on a fixed piece of work."""
    samples = []
    end = time.perf_counter() + PROBE_SECONDS
    while (start := time.perf_counter()) < end:
        sum(range(PROBE_STEPS))
        samples.append(time.perf_counter() - start)
    return noise_of(samples)


class NoiseWatch:
    """Follows the noise of a runner's timings."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=WITNESSES)

    @property
    def level(self) -> float | None:
        return statistics.median(self._latest) if len(self._latest) == WITNESSES else None

    def add(self, noise: float | None) -> None:
        if noise is not None:
            self._latest.append(noise)
            if (self.level or 0) > HEAVY_NOISE:
                _warn_once()


@cache
def _warn_once() -> None:
    warnings.warn(
        f"timings are noisy: the same kernel takes over {HEAVY_NOISE:.0%} longer on average than at its fastest, so "
        "the one that is chosen may not be the best; stop other work on the machine that measures",
        stacklevel=1,
    )
