"""How well the search works, on generated programs that the cost model was not trained on. Prints Markdown tables.

    python -m benchmarks.search [ablation | picks | rate]... [--programs N] [--seeds N] [--trials N]

The ablation takes about a minute for each program, and the picks a few seconds.
"""

import argparse
import statistics
import time
from itertools import count, islice
from random import Random

import numpy as np

from benchmarks.table import print_head, print_row
from sketchtune import Database, Target, design_space
from sketchtune.cost_model import CostModel
from sketchtune.deadlines import NEVER
from sketchtune.report.text import duration
from sketchtune.runner.opening import open_runner
from sketchtune.runner.pool import warm_root
from sketchtune.tuner.budget import Budget
from sketchtune.tuner.candidate import Recipe
from sketchtune.tuner.history import History
from sketchtune.tuner.loop import Run
from sketchtune.tuner.makers import Maker
from sketchtune.tuner.ranking import BuiltInRanker
from sketchtune.tuner.search import EvolutionarySearch
from training.programs import LARGE_EVERY, program
from training.train import TOP, picks

FIRST_SEED = 100_000  # training keeps below it
RACE_ROUNDS = 9
SET_SIZE = 32
RATE_CANDIDATES = 2000


class RandomRanker:
    """Each candidate keeps the cost that it first drew."""

    needs_schedules = False

    def __init__(self, rng):
        self._rng, self._costs = rng, {}

    def learn(self, candidates):
        pass

    def predict(self, candidates):
        return np.array([self._costs.setdefault(c.identity, 1 + self._rng.random()) for c in candidates])

    def transfer(self, hint):
        pass


RANKERS = {"Guided": lambda target, rng: BuiltInRanker(target), "At random": lambda target, rng: RandomRanker(rng)}


def programs(number, least_size=0):
    """The first small ones that have so many candidates, each with its sketches."""
    funcs = (program(seed) for seed in count(FIRST_SEED) if seed % LARGE_EVERY < LARGE_EVERY - 1)
    spaces = ((func, design_space(func)) for func in funcs)
    return islice((pair for pair in spaces if sum(sketch.size for sketch in pair[1]) >= least_size), number)


def raced(runner, traces):
    """The median latency of each, from rounds that are brought to one pace."""
    rounds = np.array([[each.latency for each in runner.compare(traces).values()] for _ in range(RACE_ROUNDS)])
    paces = np.median(rounds / np.median(rounds, axis=0), axis=1, keepdims=True)
    return np.median(rounds / paces, axis=0)


def tuned(func, sketches, ranker, trials, seed):
    """The best trace. Each run has a runner of its own, which remembers no other's times."""
    with Database(None) as database, open_runner(func, "cpu") as runner:
        search = EvolutionarySearch(sketches, Random(seed), ranker(runner.target, Random(seed)))
        history = History(func, func.name, database, runner, lambda _: None)
        run = Run(search, runner, history, Budget(trials, None), NEVER)
        while run.step():
            pass
        run.finish()
        return history.best().trace


def ablation(options):
    print(f"After {options.trials} trials: the geometric mean of {options.seeds} seeds, all timed in turns.\n")
    print_head(["Program", "Candidates", *RANKERS, "Gain"])
    gains = []
    for func, sketches in programs(options.programs or 8, least_size=2 * options.trials):
        runs = [(ranker, seed) for ranker in RANKERS.values() for seed in range(options.seeds)]
        traces = [tuned(func, sketches, ranker, options.trials, seed) for ranker, seed in runs]
        with open_runner(func, "cpu") as runner:
            guided, at_random = map(statistics.geometric_mean, raced(runner, traces).reshape(len(RANKERS), -1))
        gains.append(at_random / guided)
        size = sum(sketch.size for sketch in sketches)
        print_row([func.name, f"{size:,}", duration(guided), duration(at_random), f"{gains[-1]:.2f}"])
    print_row(["Geometric mean", "", "", "", f"{statistics.geometric_mean(gains):.2f}"])


def first_picks(options):
    """The sets are drawn at random, so that no model has had a say in what is in them."""
    print(f"Speed over the best of {SET_SIZE} random candidates: of the first pick, and of the best of {TOP}.\n")
    print_head(["Program", "At random", "Estimate", "Model"])
    rows = []
    for func, sketches in programs(options.programs or 24, least_size=SET_SIZE):
        rng, target = Random(0), sketches[0].target
        recipes = [Recipe(rng.choice(sketches), {}, at_random=True) for _ in range(2 * SET_SIZE)]
        candidates = list(filter(None, Maker().make(recipes, rng)))[:SET_SIZE]
        with open_runner(func, target) as runner:
            first = dict(runner.measure([candidate.trace for candidate in candidates]))
            candidates, times = zip(*((c, first[n].latency) for n, c in enumerate(candidates) if first[n].latency))
            latencies = np.array(times)
            near = np.flatnonzero(latencies < 2 * latencies.min())
            latencies[near] = raced(runner, [candidates[n].trace for n in near])
        features = [candidate.features for candidate in candidates]
        by_chance = np.mean([picks(latencies, rng.sample(times, len(times))) for _ in range(100)], axis=0)
        rows.append([by_chance, *(picks(latencies, CostModel(target, own).predict(features)) for own in (False, True))])
        print_row([func.name, *(f"{one:.2f}, {few:.2f}" for one, few in rows[-1])])
    print_row(["Mean", *(f"{one:.3f}, {few:.3f}" for one, few in np.mean(rows, axis=0))])


def rate(options):
    """Of new candidates that are planned, described, predicted and sorted, in processor time."""
    print_head(["Program", "Candidates ranked a second"])
    for func, sketches in programs(options.programs or 8, least_size=10 * RATE_CANDIDATES):
        search, made = EvolutionarySearch(sketches, Random(0)), 0
        search.evolve(1, 1, NEVER)
        start = time.process_time()
        for _ in range(RATE_CANDIDATES // 128):
            recipes = [Recipe(search.rng.choice(sketches), {}, at_random=True) for _ in range(128)]
            made += sum(map(bool, search.add([search.maker.completed(recipe, search.rng) for recipe in recipes])))
        print_row([func.name, f"{made / (time.process_time() - start):,.0f}"])


PARTS = {"ablation": ablation, "picks": first_picks, "rate": rate}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--programs", type=int)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=5)
    options, target = parser.parse_args(), Target("cpu")
    print(f"{target.model}, {target.arch}, {target.cores} cores.")
    with warm_root():
        for part in options.parts:
            print()
            PARTS[part](options)


if __name__ == "__main__":
    main()
