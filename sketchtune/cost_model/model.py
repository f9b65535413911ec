"""The learned model: a program's time is the sum of its stores', and measurements correct the estimate of each."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sketchtune.cost_model.features import Features
from sketchtune.cost_model.regression import Correction, Samples, boosted_trees, gaussian_process

MAX_SAMPLES = 256  # the fastest half of these and the latest; it keeps a round's cost flat as records pile up
MIN_FOR_TREES = 32  # below this, they would only learn the noise
REGROW = 24  # new samples after which the trees are grown again
FAILURE_FACTOR = 2  # a failed candidate counts as this much slower than the slowest that ran
HINT_WEIGHT = 0.3  # of a sample from another workload


class _Sample(NamedTuple):
    features: Features
    latency: float | None
    source: Hashable


class CostModel:
    """The estimate alone at first, then with a Gaussian process, and with XGBoost too once it `grows_trees`."""

    def __init__(self, grows_trees: bool = False) -> None:
        self.grows_trees = grows_trees
        self._samples: list[_Sample] = []
        self._process: Correction | None = None
        self._trees: Correction | None = None
        self._bias = 0.0  # the mean error of the estimate, in log time
        self._seen = self._seen_by_process = self._seen_by_trees = 0

    def learn(self, features: Features, latency: float | None, source: Hashable = None) -> None:
        """Take a measurement, or None for a failure. One of another workload names that as its `source`."""
        self._samples.append(_Sample(features, latency, source))
        self._seen += 1

    def predict(self, candidates: Sequence[Features]) -> NDArray[np.float64]:
        """Each candidate's time, in seconds."""
        if not candidates:
            return np.zeros(0)
        if self._seen > self._seen_by_process:
            self._train()
        rows, seconds, owner = _stack(candidates)
        corrections = [correct(rows) for correct in (self._process, self._trees) if correct] or [np.zeros(len(rows))]
        return np.bincount(owner, seconds * np.exp(np.mean(corrections, axis=0) + self._bias)).astype(np.float64)

    def _train(self) -> None:
        self._seen_by_process = self._seen
        if not any(sample.latency for sample in self._samples):
            return
        if len(self._samples) > MAX_SAMPLES:
            earlier, latest = self._samples[: -MAX_SAMPLES // 2], self._samples[-MAX_SAMPLES // 2 :]
            earlier.sort(key=lambda sample: (sample.source is not None, sample.latency or np.inf))
            self._samples = earlier[: MAX_SAMPLES // 2] + latest
        samples = self._weighed()
        self._process = gaussian_process(samples)
        if self.grows_trees and self._seen >= max(MIN_FOR_TREES, self._seen_by_trees + REGROW):
            self._trees, self._seen_by_trees = boosted_trees(samples), self._seen

    def _weighed(self) -> Samples:
        """Each source's times are brought to the scale of its estimates, so only how they differ is carried over."""
        features: list[Features] = []
        times, weights = [], []
        for source in dict.fromkeys(sample.source for sample in self._samples if sample.latency):
            own = [sample for sample in self._samples if sample.source == source]
            slowest = max(sample.latency or 0 for sample in own)
            latencies = np.array([sample.latency or FAILURE_FACTOR * slowest for sample in own])
            # Telling good from very good matters; telling bad from very bad does not.
            weight = np.maximum(latencies.min() / latencies, 0.1)
            bias = np.average(np.log(latencies / [sample.features.seconds.sum() for sample in own]), weights=weight)
            if source is None:
                self._bias = float(bias)
            features += [sample.features for sample in own]
            times.append(np.log(latencies) - bias)
            weights.append(weight * (1 if source is None else HINT_WEIGHT))
        return Samples(*_stack(features), np.concatenate(times), np.concatenate(weights))


def _stack(candidates: Sequence[Features]) -> tuple[NDArray[np.float32], NDArray[np.float64], NDArray[np.intp]]:
    """All their stores' rows and estimates, and the candidate that each belongs to."""
    owner = np.repeat(np.arange(len(candidates)), [len(features.seconds) for features in candidates])
    return np.concatenate([f.rows for f in candidates]), np.concatenate([f.seconds for f in candidates]), owner
