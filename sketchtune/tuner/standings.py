"""Each entrant's cost, from timings on a machine whose speed drifts by a fifth within seconds, and at times halves.

Timings that are close together form a round. Each is taken to be its entrant's cost times the round's pace, and the
entrants that run in several rounds tell the two apart.
"""

from collections.abc import Hashable
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Entrant = TypeVar("Entrant", bound=Hashable)

KEPT = 32  # entrants, and the latest timings of each; one that is further behind never comes back
# Noise is lopsided. A timing is seldom short by more than the drift, but one in four is long by a half or more.
GOOD_LUCK = 0.2  # the share of its cost that one round may hide; n rounds, 1 / n^2 of that
BAD_LUCK = 0.42  # the share of one timing that may be a disturbance; of n timings, 1 / n of that
MARGIN = 0.02  # about what contenders can be told apart by, however often they are timed
OUTLIER = 0.05  # a timing that is further off than this, in log time, counts for the less the further it is
SLOW_WEIGHT = 0.4  # of a timing above its entrant's cost, so that of two that disagree the shorter is believed
STEADINESS = 0.25  # the timings' worth of belief that a round has the usual pace, which keeps errors from adding up
SWEEPS = 12  # of the fit; an outlier's say about halves with each


class Standings(Generic[Entrant]):
    def __init__(self) -> None:
        self.costs: dict[Entrant, float] = {}  # seconds at the usual pace, the lowest first
        self.pace = 1.0  # of the latest round: above 1, the machine was slower than usual
        self.holder: Entrant | None = None  # it leads until another is shown to be faster
        self._timings: dict[Entrant, list[tuple[int, float]]] = {}  # round and seconds
        self._out: set[Entrant] = set()
        self._round = 0

    @property
    def leader(self) -> Entrant | None:
        """The fastest, where few timings count against an entrant, since the best of many is mostly the luckiest.

        The holder was not chosen for its timings, so it has no such handicap, and must be beaten by a margin.
        """

        def handicapped(entrant: Entrant) -> float:
            luck = MARGIN + GOOD_LUCK / len(dict(self._timings[entrant])) ** 2
            return self.costs[entrant] * (1 if entrant == self.holder else 1 + luck)

        return min(self.costs, key=handicapped, default=None)

    def contenders(self, count: int) -> list[Entrant]:
        """The leader, and those that have the best chance to be faster; at most `count` in all."""
        if (leader := self.leader) is None:
            return []
        hopes = {entrant: cost * (1 - BAD_LUCK / len(self._timings[entrant])) for entrant, cost in self.costs.items()}
        rivals = sorted((e for e in hopes if e != leader and hopes[e] < self.costs[leader]), key=hopes.__getitem__)
        return [leader, *rivals][:count]

    def start_round(self) -> None:
        self._round += 1
        self.costs = dict(islice(self.costs.items(), KEPT))
        self._timings = {entrant: self._timings[entrant][-KEPT:] for entrant in self.costs}

    def add(self, latencies: dict[Entrant, float]) -> None:
        """Take timings of the current round."""
        for entrant, seconds in latencies.items():
            if entrant not in self._out:
                self._timings.setdefault(entrant, []).append((self._round, seconds))
        self._fit()

    def disqualify(self, entrant: Entrant) -> None:
        self._out.add(entrant)
        self._timings.pop(entrant, None)
        self._fit()

    def _fit(self) -> None:
        """Least squares on the logarithms, again and again with less weight on the timings that fit badly."""
        rows = [(number, *timing) for number, own in enumerate(self._timings.values()) for timing in own]
        if not rows:
            self.costs = {}
            return
        who, rounds, seconds = map(np.array, zip(*rows))
        when, times = np.unique(rounds, return_inverse=True)[1], np.log(seconds)
        weights, paces = np.ones(len(rows)), np.zeros(when.max() + 1)
        for _ in range(SWEEPS):
            met = np.zeros((len(self._timings), len(paces)))
            np.add.at(met, (who, when), weights)
            belief, totals = met.sum(axis=0) + STEADINESS * _trust(paces), np.bincount(when, weights * times)
            # The paces are eliminated, which leaves one equation for each entrant. einsum starts no threads.
            matrix = np.diag(met.sum(axis=1)) - np.einsum("ah,bh->ab", met / belief, met)
            costs = np.linalg.solve(matrix, np.bincount(who, weights * (times - (totals / belief)[when])))
            paces = (totals - np.einsum("ah,a->h", met, costs)) / belief
            errors = times - costs[who] - paces[when]
            weights = _trust(errors) * np.where(errors > 0, SLOW_WEIGHT, 1)
        self.pace = float(np.exp(paces[-1]))
        self.costs = dict(sorted(zip(self._timings, np.exp(costs).tolist()), key=lambda pair: pair[1]))


def _trust(errors: NDArray[Any]) -> NDArray[Any]:
    """Huber's weights."""
    weights: NDArray[Any] = OUTLIER / np.maximum(np.abs(errors), OUTLIER)
    return weights
