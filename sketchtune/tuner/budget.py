"""How much a run may spend, and how it shares its time out."""

import math
import time
from dataclasses import dataclass, field
from numbers import Integral, Real

from sketchtune.deadlines import NEVER, in_seconds
from sketchtune.errors import Error

# Shares of the time for making sketches, adapting hints and the first search. Then even a short run must measure.
SPACE_SHARE, HINTS_SHARE, FIRST_SEARCH_SHARE = 0.25, 0.075, 0.15
# Seconds that a guess has for its sketches and for its search. Only a program of very many stages meets the first.
SKETCHING, ESTIMATING = 3.0, 0.3
SEARCH_SHARE = 0.5  # proposing may take this share of what the last batch took to measure
FINAL_SHARE = 0.04  # goes to the final race
MAX_FINAL_SECONDS = 3.0
FINAL_GRACE = 0.5  # seconds by which a short run may overstay for that race

# With no budget, a run ends when so many trials (if more: half as many as came before) have gained too little.
STALL_TRIALS = 96


@dataclass(frozen=True)
class Budget:
    trials: int | None
    seconds: float | None
    start: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.trials is not None and not (isinstance(self.trials, Integral) and self.trials >= 0):
            raise Error(f"trials must be a whole number, 0 or more, not {self.trials!r}")
        if self.seconds is not None and not (isinstance(self.seconds, Real) and 0 < self.seconds < math.inf):
            raise Error(f"time_limit must be a number of seconds above 0, not {self.seconds!r}")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def deadline(self, share: float, grace: float = 0.0) -> float:
        """The moment at which this share of the time is spent."""
        return NEVER if self.seconds is None else self.start + share * self.seconds + grace

    def portion(self, share: float, tasks: int, least: float = 0) -> float:
        """The seconds for a step of one of so many tasks, which split this share unless that leaves under `least`."""
        whole = share * (self.seconds or NEVER)
        return min(max(whole / tasks, least), whole)

    def after(self, seconds: float) -> float:
        """The deadline for a step that starts now."""
        return min(in_seconds(seconds), self.deadline(1 - FINAL_SHARE))

    def used(self, trials: int, last_gain: int) -> float:
        """The spent share of whichever limit will end first; with no limit, of the trials allowed without a gain."""
        if self.trials is None and self.seconds is None:
            return (trials - last_gain) / max(STALL_TRIALS, last_gain / 2)
        by_trials = 0 if self.trials is None else trials / self.trials if self.trials else 1
        return max(by_trials, self.elapsed / (self.seconds or NEVER) / (1 - FINAL_SHARE))
