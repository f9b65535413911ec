"""Measure candidates of generated programs, to train the cost model on.

    python -m training.gather FOLDER [--seeds FIRST END] [--trials N] [--minutes M] [--at-random]

Each program is searched for one of the instruction sets that this machine runs, with the present model made to err at
random, so that what is measured is both what it likes and what it wrongly dislikes. With `--at-random` that model only
picks among random candidates, which lie where no search goes. A file for each program holds the nests of its candidates
and their times. Features are worked out later, so they can change without measuring again.
"""

import argparse
import copy
import pickle
import time
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from sketchtune import Error, Target, design_space
from sketchtune.analysis.nest import Nest
from sketchtune.cost_model.features import nests_of
from sketchtune.deadlines import in_seconds, is_past
from sketchtune.errors import Cause
from sketchtune.runner.opening import open_runner
from sketchtune.runner.pool import warm_root
from sketchtune.space.planning import is_planned
from sketchtune.target.cpu import included_archs
from sketchtune.tuner.candidate import Recipe
from sketchtune.tuner.loop import BATCH
from sketchtune.tuner.makers import Maker
from sketchtune.tuner.ranking import BuiltInRanker
from sketchtune.tuner.search import EvolutionarySearch
from training.programs import program

ARCH_WEIGHTS = (1, 3, 4)  # of the last three that the machine runs; the newest are the most used
ONE_CORE_SHARE = 0.1  # of the programs, so that the model sees other numbers of cores than this machine's
NOISE = (0.05, 0.12, 0.3)  # the spread of the model's errors, on a log scale; a program has one of these
RETIMED, ROUNDS = 2.5, 2  # candidates within this factor of the best are timed so often again, in turns
MOST_SECONDS, SEARCH_SECONDS = 4, 0.15  # for one program, and for choosing one batch
DRAWS = 2  # random candidates for each that is measured


class Measured(NamedTuple):
    seed: int
    name: str
    target: Target
    nests: list[list[Nest]]  # of each candidate
    latencies: list[float]


class Erring(BuiltInRanker):
    def __init__(self, target, rng):
        super().__init__(target)
        self._rng, self._noise, self._errors = rng, rng.choice(NOISE), {}

    def predict(self, candidates):
        errors = [self._errors.setdefault(c.identity, self._rng.gauss(0, self._noise)) for c in candidates]
        return super().predict(candidates) * np.exp(errors)


def target_of(rng):
    host = Target("cpu")
    archs = included_archs(host.arch)[-len(ARCH_WEIGHTS) :]
    (arch,) = rng.choices(archs, ARCH_WEIGHTS[-len(archs) :])
    cores = 1 if rng.random() < ONE_CORE_SHARE else host.cores
    caches = {name: getattr(host, name) for name in ("l1_bytes", "l2_bytes", "l3_bytes")}
    return Target("cpu", cores=cores, **caches, **({} if arch == host.arch else {"arch": arch}))


def random_candidates(sketches, count, rng):
    """So many distinct ones, unless the space has hardly more."""
    maker, known, found = Maker(), set(), []
    for _ in range(2):
        recipes = [Recipe(rng.choice(sketches), {}, at_random=True) for _ in range(count - len(found))]
        found += filter(None, maker.make(recipes, rng, known=known))
    return found


def drawn(sketches, ranker, count, rng):
    """The random candidates that look best. Nobody needs to know which of two slow ones is slower."""
    pool = random_candidates(sketches, DRAWS * count, rng)
    return [pool[n] for n in np.argsort(ranker.predict(pool))[:count]] if pool else []


def searched(sketches, ranker, count, rng):
    """The batches of a search. It learns the latencies that the caller gives each batch."""
    search, deadline, ran = EvolutionarySearch(sketches, rng, ranker), in_seconds(MOST_SECONDS), []
    for _ in range(count // BATCH):
        if is_past(deadline) or not (batch := search.propose(BATCH, in_seconds(SEARCH_SECONDS), 0)):
            return
        yield batch
        ran += [candidate for candidate in batch if candidate.latency]
        search.learn(batch, min(ran, key=lambda candidate: candidate.latency, default=None))


def measure(seed, trials, at_random):
    func, rng, measured = program(seed), Random(seed), []
    target = target_of(rng)
    with open_runner(func, target) as runner:
        setting = design_space(func, target), Erring(target, rng), trials, rng
        for batch in [drawn(*setting)] if at_random else searched(*setting):
            best = min((candidate.latency for candidate in measured), default=None)
            for position, result in runner.measure([candidate.to_build for candidate in batch], best=best):
                batch[position].adopt_trace(result)
                batch[position].latency = result.latency
                if result.cause not in (None, Cause.TIMEOUT):
                    print(f"{seed}: {result.error}")
            measured += [candidate for candidate in batch if candidate.latency]
        latencies = steadied(runner, measured, rng)
    return Measured(seed, func.name, target, list(map(all_nests, measured)), latencies)


def steadied(runner, candidates, rng):
    """Their latencies. A machine's pace changes, so each is the median of several rounds at one pace."""
    latencies = np.array([candidate.latency for candidate in candidates])
    near = list(np.flatnonzero(latencies <= RETIMED * latencies.min(initial=np.inf)))
    rounds = [latencies[near]]
    for _ in range(ROUNDS if near else 0):
        order = rng.sample(near, len(near))
        results = {order[at]: each for at, each in runner.compare([candidates[n].trace for n in order]).items()}
        rounds.append(np.array([results[n].latency or np.nan for n in near]))
    latencies[near] = np.median([each / np.nanmedian(each / rounds[0]) for each in rounds], axis=0)
    return latencies.tolist()


def all_nests(candidate):
    """As the search saw them, but without the IR that they came from."""
    sketch, nests = candidate.sketch, []
    if not sketch.is_all_planned:
        script = [site.decision for site in candidate.sites if not is_planned(site.name)]
        nests += [nest for _, nest in nests_of(sketch.outline(Random(0), script).func, sketch.target, planned=False)]
    nests += [nest for own, plan in zip(sketch.planners.values(), candidate.plans) for nest in own.nests(plan)]
    return [nest._replace(work=bare(nest.work)) for nest in nests]


@cache
def bare(work):
    work = copy.copy(work)
    work.operands = []
    return work


def load(folder):
    return [Measured(*pickle.loads(path.read_bytes())) for path in sorted(Path(folder).glob("*.pickle"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 1000), metavar=("FIRST", "END"))
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--at-random", action="store_true")
    args, start = parser.parse_args(), time.monotonic()
    args.folder.mkdir(parents=True, exist_ok=True)
    with warm_root():
        for seed in range(*args.seeds):
            if (path := args.folder / f"{seed}.pickle").exists() or time.monotonic() - start > 60 * args.minutes:
                continue
            try:
                found = measure(seed, args.trials, args.at_random)
            except Error as error:
                print(f"{seed}: {error}")
                continue
            path.write_bytes(pickle.dumps(tuple(found)))
            bare.cache_clear()
            print(f"{seed}: {found.name} for {found.target.arch}, {len(found.latencies)} candidates", flush=True)


if __name__ == "__main__":
    main()
