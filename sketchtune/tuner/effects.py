"""A second opinion on candidates: the logarithm of a time as a sum of one effect for each named decision.

The trees keep the prejudices of their training wherever a run has not measured. Left to them, a search spends its
trials on small changes to the leader, and never combines two decisions that each did well. This model has no prior.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import exp

import numpy as np

from sketchtune.schedule.sampling import Values
from sketchtune.tuner.candidate import Candidate

SHRINKAGE = 1.0  # the timings' worth of belief that a decision has no effect
SLOWEST = 2.0  # times the best; a slower candidate has one bad decision, and its others should not take the blame
SWEEPS = 8  # of the fit, through all the sites


class Effects:
    """A ridge regression on some candidates that ran, fitted one site at a time."""

    def __init__(self, measured: Sequence[Candidate]) -> None:
        seconds = np.array([candidate.latency for candidate in measured])
        errors = np.log(np.minimum(seconds, SLOWEST * seconds.min()))
        self._mean = float(errors.mean())
        errors -= self._mean
        sites: dict[str, dict[int, Hashable]] = defaultdict(dict)  # the decisions, by the candidates' numbers
        for number, candidate in enumerate(measured):
            for name, decision in _named_decisions(candidate):
                sites[name][number] = decision
        fits = []
        for name, decisions in sites.items():
            options = list(dict.fromkeys(decisions.values()))
            chosen = np.array([options.index(decision) for decision in decisions.values()])
            fits.append((name, options, np.array(list(decisions)), chosen, np.zeros(len(options))))
        for _, _, who, chosen, effects in fits * SWEEPS:
            errors[who] += effects[chosen]
            effects[:] = np.bincount(chosen, errors[who]) / (np.bincount(chosen) + SHRINKAGE)
            errors[who] -= effects[chosen]
        self._effects = {
            (name, option): effect for name, options, *_, own in fits for option, effect in zip(options, own.tolist())
        }

    def predict(self, candidate: Candidate) -> float:
        """Its time in seconds."""
        return exp(self._mean + sum([self._effects.get(each, 0) for each in _named_decisions(candidate)]))


def _named_decisions(candidate: Candidate) -> list[tuple[str, Hashable]]:
    named = [(site.name, site.decision) for site in candidate.sites if isinstance(site.choices, Values)]
    return [("", candidate.sketch), *named]
