"""Timing rivals on a noisy machine: in turns, so that all meet the same noise."""

import statistics
import time
from collections.abc import Callable, Mapping

ROUNDS = 7
TURN = 0.06  # seconds of calls in one turn
PAUSE = 0.12  # idle threads of OpenBLAS and OpenMP spin for up to about 0.1 s, and would slow the next side


def in_turns(timers: Mapping[str, Callable[[], float]], rounds: int = ROUNDS, pause: float = PAUSE) -> dict[str, float]:
    """For each side, the median of what its timer returns."""
    turns: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(pause)
            turns[name].append(timer())
    return {name: statistics.median(times) for name, times in turns.items()}


def median_times(calls: Mapping[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """Seconds per call from Python."""
    return in_turns({name: from_python(call) for name, call in calls.items()}, rounds)


def from_python(call: Callable[[], object]) -> Callable[[], float]:
    """A timer that gives the median call of one turn."""

    def turn() -> float:
        call()
        times, end = [], time.perf_counter() + TURN
        while (start := time.perf_counter()) < end or len(times) < 2:
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return turn


def natively(mean_of: Callable[[int], float]) -> Callable[[], float]:
    """A timer from a function that runs so many calls in a native loop and gives their mean: a turn's median loop."""
    mean_of(1)
    calls = max(1, round(TURN / 5 / mean_of(3)))
    return lambda: statistics.median(mean_of(calls) for _ in range(5))
