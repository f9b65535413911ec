"""Ranking candidates by a cost model: the built-in one, or the user's."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from math import hypot
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from sketchtune.cost_model import CostModel, extract
from sketchtune.cost_model.model import MAX_SAMPLES
from sketchtune.errors import Error, ScheduleError
from sketchtune.runner.options import ColdWeights
from sketchtune.space import Sketch
from sketchtune.target import Target
from sketchtune.target.cpu import RATES
from sketchtune.tuner.candidate import Candidate
from sketchtune.tuner.effects import Effects

if TYPE_CHECKING:
    from sketchtune.database import Record

# The more a tree's sites decide, the better evolution finds the estimate's blind spots: the best-looking classic
# convolutions run at half their estimated speed. So until a sketch has been measured, each bit adds this share.
PRIOR_PENALTY = 0.008
# The say of the decisions' `Effects` in a planned candidate's time. It is half of this after so many measurements.
SECOND_OPINION, HALF_WAY = 0.6, 16


class Ranker(Protocol):
    needs_schedules: bool  # and not only features, so that each candidate costs a tree

    def learn(self, candidates: Sequence[Candidate]) -> None:
        """Take in their latencies."""

    def predict(self, candidates: Sequence[Candidate]) -> NDArray[np.float64]:
        """A positive cost for each."""

    def transfer(self, hint: Record) -> None:
        """Take in a record of another workload on the same processor."""


class BuiltInRanker:
    needs_schedules = False

    def __init__(self, target: Target, pretrained: bool = True, cold_cache: object = False) -> None:
        self.model = CostModel(target, pretrained)
        self._measured: set[Sketch] = set()
        self._planned: deque[Candidate] = deque(maxlen=MAX_SAMPLES)  # the latest that ran
        self._effects: Effects | None = None  # of those; None when they have changed
        # The model knows warm caches. Until a sketch is measured, its weights' way from memory is priced apart.
        is_cold = isinstance(cold_cache, ColdWeights) and cold_cache.model_bytes > RATES.usable[2] * target.l3_bytes
        self._seconds_per_byte = is_cold / (RATES.memory_bytes_per_cycle * RATES.hertz * target.cores)

    def learn(self, candidates: Sequence[Candidate]) -> None:
        for candidate in candidates:
            self.model.learn(candidate.features, candidate.latency)
            self._measured.add(candidate.sketch)
        self._planned.extend(candidate for candidate in candidates if candidate.plans and candidate.latency)
        self._effects = None

    def predict(self, candidates: Sequence[Candidate]) -> NDArray[np.float64]:
        seconds = self.model.predict([candidate.features for candidate in candidates])
        say = SECOND_OPINION * len(self._planned) / (len(self._planned) + HALF_WAY)
        self._effects = self._effects or (Effects(self._planned) if say else None)
        for number, candidate in enumerate(candidates):
            if candidate.sketch not in self._measured:
                doubt = 0 if candidate.plans else PRIOR_PENALTY * candidate.bits
                waiting = self._seconds_per_byte and self._seconds_per_byte * candidate.sketch.weight_bytes
                seconds[number] = hypot(seconds[number], waiting) * (1 + doubt)
            if self._effects and candidate.plans:
                seconds[number] *= (self._effects.predict(candidate) / seconds[number]) ** say
        return seconds

    def transfer(self, hint: Record) -> None:
        with suppress(ScheduleError):
            self.model.learn(
                extract(hint.schedule.func, hint.target), hint.latency, (hint.workload.key, hint.target.key)
            )


class UsersRanker:
    """What `cost_model=` was given. It sees copies of the schedules, so that nothing it does can change a candidate."""

    needs_schedules = True

    def __init__(self, model: Any) -> None:
        if isinstance(model, type) or not all(callable(getattr(model, name, None)) for name in ("predict", "update")):
            raise Error(
                f"cost_model must be an object with predict(schedules) and update(schedules, latencies), not {model!r}"
            )
        self.model = model

    def learn(self, candidates: Sequence[Candidate]) -> None:
        self.model.update([c.schedule.copy() for c in candidates], [c.latency for c in candidates])

    def predict(self, candidates: Sequence[Candidate]) -> NDArray[np.float64]:
        answer = self.model.predict([candidate.schedule.copy() for candidate in candidates])
        try:
            costs: NDArray[np.float64] = np.asarray_chkfinite(answer, np.float64).reshape(len(candidates))
        except (TypeError, ValueError) as error:
            raise Error(
                f"cost_model.predict must return one finite number for each of {len(candidates)} schedules ({error})"
            ) from None
        # The search compares costs by their ratios, so scores on another scale are moved to between 1 and 2.
        return costs if costs.min() > 0 else 1 + (costs - costs.min()) / (np.ptp(costs) or 1)

    def transfer(self, hint: Record) -> None:
        """The user's model is shown only the program that is being tuned."""
