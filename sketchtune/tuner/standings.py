"""Who is fastest, on a machine whose own speed drifts by a fifth within seconds.

Timings that are close together form a heat. Each is taken to be its entrant's cost times the heat's pace, and the
entrants that run in several heats tell the two apart.
"""

from collections.abc import Hashable
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

Entrant = TypeVar("Entrant", bound=Hashable)

KEPT = 24  # entrants; one that is further behind than that never comes back
DOUBT = 0.06  # how far one timing may well be off, beyond the drift; n timings are off by 1 / n of that
OUTLIER = 0.05  # a timing that is further off than this, in log time, counts for the less the further it is
STEADINESS = 0.25  # the timings' worth of belief that a heat has the usual pace, which keeps errors from adding up
SWEEPS = 30  # of the fit; it has settled to well under a percent by then


class Standings(Generic[Entrant]):
    def __init__(self) -> None:
        self.costs: dict[Entrant, float] = {}  # seconds at the usual pace, the lowest first
        self.pace = 1.0  # of the latest heat: above 1, the machine was slower than usual
        self._timings: dict[Entrant, list[tuple[int, float]]] = {}  # heat and seconds
        self._out: set[Entrant] = set()
        self._heat = 0

    @property
    def leader(self) -> Entrant | None:
        """The fastest, where few timings count against an entrant, since the best of many is mostly the luckiest."""
        return min(self.costs, key=lambda entrant: self.costs[entrant] * (1 + self._doubt(entrant)), default=None)

    def contenders(self, count: int) -> list[Entrant]:
        """The leader, and those that have the best chance to be as fast; at most `count` in all."""
        if (leader := self.leader) is None:
            return []
        hopes = {entrant: cost * (1 - self._doubt(entrant)) for entrant, cost in self.costs.items()}
        bar = self.costs[leader] * (1 + self._doubt(leader) + DOUBT / 2)
        rivals = sorted((e for e in hopes if e != leader and hopes[e] <= bar), key=hopes.__getitem__)
        return [leader, *rivals][:count]

    def start_heat(self) -> None:
        self._heat += 1
        self.costs = dict(islice(self.costs.items(), KEPT))
        self._timings = {entrant: self._timings[entrant] for entrant in self.costs}

    def add(self, latencies: dict[Entrant, float]) -> None:
        """Take timings of the current heat."""
        for entrant, seconds in latencies.items():
            if entrant not in self._out:
                self._timings.setdefault(entrant, []).append((self._heat, seconds))
        self._fit()

    def disqualify(self, entrant: Entrant) -> None:
        self._out.add(entrant)
        self._timings.pop(entrant, None)
        self._fit()

    def _doubt(self, entrant: Entrant) -> float:
        return DOUBT / len(self._timings[entrant])

    def _fit(self) -> None:
        """Robust least squares on the logarithms, for the costs and the paces in turns."""
        rows = [(number, *timing) for number, own in enumerate(self._timings.values()) for timing in own]
        if not rows:
            self.costs = {}
            return
        who, heat, seconds = map(np.array, zip(*rows))
        links = np.array([own[0][0] != own[-1][0] for own in self._timings.values()])[who]
        times, paces, weights = np.log(seconds), np.zeros(self._heat + 1), np.ones(len(rows))
        for _ in range(SWEEPS):
            costs = np.bincount(who, weights * (times - paces[heat])) / np.bincount(who, weights)
            lags, evidence = times - costs[who], weights * links
            paces = np.bincount(heat, evidence * lags, len(paces)) / (
                np.bincount(heat, evidence, len(paces)) + STEADINESS
            )
            weights = OUTLIER / np.maximum(np.abs(lags - paces[heat]), OUTLIER)
        self.pace = float(np.exp(paces[-1]))
        self.costs = dict(sorted(zip(self._timings, np.exp(costs).tolist()), key=lambda pair: pair[1]))
