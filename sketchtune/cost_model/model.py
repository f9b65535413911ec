"""The learned model. A program's time is the sum of its stores', and trees correct the estimate of each by a factor.

One set of trees comes trained on many programs for a CPU. A second, small one is grown on what a run measures.
"""

import gzip
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sketchtune.cost_model.boosting import Trees
from sketchtune.cost_model.features import Features
from sketchtune.ir.dtypes import Array
from sketchtune.target import Target

# By kind of target. `training/` makes them, and must again when a feature changes. None has been made for a GPU yet.
PRETRAINED = {kind: Path(__file__).with_name(f"{kind}.ubj.gz") for kind in ("cpu", "cuda")}

CALL_SECONDS = 2e-8  # whatever it does; it also keeps the logarithm of an empty program's time finite
MAX_SAMPLES = 256  # the fastest half of these and the latest; it keeps a round's cost flat as records pile up
KEPT_ANSWERS = 8192  # the stores of several generations; they take 4 MB
REGROW = 1 / 8  # the trees are grown again once their samples have grown by this share
FAILURE_FACTOR = 2  # a failed candidate counts as this much slower than the slowest that ran
HINT_WEIGHT = 0.3  # of a sample from another workload
OUTLIER = 0.15  # a larger error, on a log scale, pulls no harder: it may be the machine's doing
# Each tree sees few features, so that with few samples all that could explain a difference get a part of it.
ROUNDS = 24
PARAMETERS = {"max_depth": 4, "eta": 0.2, "lambda": 1, "min_child_weight": 0.1, "colsample_bytree": 0.25, "max_bin": 32}


class Sample(NamedTuple):
    features: Features
    latency: float | None  # None for a failure
    source: Hashable = None  # the workload, if it is not the one being tuned


class _Prior:
    """The trees that ship, with their latest answers. A search asks about the same stores again and again."""

    def __init__(self, file: Path) -> None:
        self._trees, self._answers = _pretrained(file), dict[bytes, float]()

    def predict(self, rows: Array) -> Array:
        if len(self._answers) > KEPT_ANSWERS:
            self._answers.clear()
        keys = [row.tobytes() for row in rows]
        if new := {key: number for number, key in enumerate(keys) if key not in self._answers}:
            self._answers.update(zip(new, self._trees.predict(rows[list(new.values())]).tolist()))
        return np.array([self._answers[key] for key in keys])


class CostModel:
    def __init__(self, target: Target, pretrained: bool = True) -> None:
        file = PRETRAINED[target.kind]
        self._prior = _Prior(file) if pretrained and (target.kind == "cpu" or file.exists()) else None
        self._samples: list[Sample] = []
        self._trees: Trees | None = None
        self._scale = 1.0  # of this workload's times to their predictions
        self._seen = self._seen_by_trees = 0

    def learn(self, features: Features, latency: float | None, source: Hashable = None) -> None:
        """Take a measurement, or None for a failure. One of another workload names that as its `source`."""
        self._samples.append(Sample(self._corrected(features), latency, source))
        self._seen += 1

    def predict(self, candidates: Sequence[Features]) -> Array:
        """Each candidate's time, in seconds."""
        if self._seen > self._seen_by_trees + REGROW * min(self._seen_by_trees, MAX_SAMPLES):
            self._train()
        return self._scale * total_seconds(candidates, [trees for trees in (self._prior, self._trees) if trees])

    def _corrected(self, features: Features) -> Features:
        if self._prior and len(features.seconds):
            return features._replace(seconds=features.seconds * np.exp(self._prior.predict(features.rows)))
        return features

    def _train(self) -> None:
        self._seen_by_trees = self._seen
        if len(self._samples) > MAX_SAMPLES:
            earlier, latest = self._samples[: -MAX_SAMPLES // 2], self._samples[-MAX_SAMPLES // 2 :]
            earlier.sort(key=lambda sample: (sample.source is not None, sample.latency or np.inf))
            self._samples = earlier[: MAX_SAMPLES // 2] + latest
        if any(sample.latency and len(sample.features.seconds) for sample in self._samples):
            sources = {sample.source for sample in self._samples}
            weights = {source: 1 if source is None else HINT_WEIGHT for source in sources}
            self._trees, scales = fit(self._samples, PARAMETERS, ROUNDS, weights)
            self._scale = scales.get(None, 1.0)


def total_seconds(candidates: Sequence[Features], corrections: Sequence[Trees | _Prior]) -> Array:
    if not any(len(features.seconds) for features in candidates):
        return np.full(len(candidates), CALL_SECONDS)
    rows, seconds, owner = _stack(candidates)
    factors = np.exp(sum(trees.predict(rows) for trees in corrections))
    return np.bincount(owner, seconds * factors, len(candidates)) + CALL_SECONDS


def fit(
    samples: Sequence[Sample],
    parameters: Mapping[str, object],
    rounds: int,
    source_weights: Mapping[Hashable, float] | None = None,
    anchoring: float = 0,
) -> tuple[Trees, dict[Hashable, float]]:
    """Trees for Huber's loss on the logarithm of each sample's time, and the scale of each source's times.

    What all of a source's samples are off by does not change their order, so only a share of it counts: `anchoring`.
    """
    ran: dict[Hashable, list[float]] = {}
    for sample in (sample for sample in samples if sample.latency):
        ran.setdefault(sample.source, []).append(sample.latency or 0)
    limits = {source: (number, max(times)) for number, (source, times) in enumerate(ran.items())}
    samples = [sample for sample in samples if sample.source in ran]
    source, slowest = map(np.array, zip(*(limits[sample.source] for sample in samples)))
    latencies = np.array([sample.latency or FAILURE_FACTOR * worst for sample, worst in zip(samples, slowest)])
    weights = np.array([source_weights[sample.source] if source_weights else 1 for sample in samples], np.float64)
    rows, seconds, owner = _stack([sample.features for sample in samples])
    offsets = np.zeros(len(ran))

    def gradients(correction: Array) -> tuple[Array, Array]:
        """Each store takes the blame for its share of the time."""
        times = seconds * np.exp(correction)
        totals = np.bincount(owner, times, len(samples)) + CALL_SECONDS
        errors = np.log(totals / latencies)
        for _ in range(2):
            trust = weights * OUTLIER / np.maximum(np.abs(errors - offsets[source]), OUTLIER)
            offsets[:] = np.bincount(source, trust * errors) / np.bincount(source, trust)
        blame = trust[owner] * times / totals[owner]
        return blame * (errors - (1 - anchoring) * offsets[source])[owner], blame + 1e-6

    return Trees.grow(rows, gradients, parameters, rounds), dict(zip(ran, np.exp(-offsets).tolist()))


def _stack(candidates: Sequence[Features]) -> tuple[Array, Array, Array]:
    """All their stores' rows and estimates, and the candidate that each belongs to."""
    owner = np.repeat(np.arange(len(candidates)), [len(features.seconds) for features in candidates])
    rows, seconds = zip(*(features for features in candidates if len(features.seconds)))
    return np.concatenate(rows), np.concatenate(seconds), owner


@cache
def _pretrained(file: Path) -> Trees:
    return Trees.from_bytes(gzip.decompress(file.read_bytes()))
