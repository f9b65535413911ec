"""How well the search works, on generated programs that the cost model was not trained on. Prints Markdown tables.

    python -m benchmarks.search [ablation | picks | rate]... [--programs N] [--skip N] [--seeds N] [--trials N]

The ablation takes over a minute for each program and needs PyTorch; the picks take a few seconds. Its searches are:

    Guided      the one that ships
    At random   the same, ranking at random; it still measures a usual plan, and its draws favour usual decisions
    Blind       ranking at random, and with no usual plan or decision: every option is as likely as any other
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from functools import partial
from itertools import count, islice
from random import Random
from unittest.mock import patch

import numpy as np

from benchmarks.table import print_head, print_row
from benchmarks.timing import from_python, in_turns
from sketchtune import Database, Kernel, Target, design_space
from sketchtune.analysis.constants import layout_free
from sketchtune.cost_model import CostModel
from sketchtune.deadlines import NEVER
from sketchtune.report.text import duration
from sketchtune.runner.building import key_of
from sketchtune.runner.opening import open_runner
from sketchtune.runner.pool import warm_root
from sketchtune.tuner.budget import Budget
from sketchtune.tuner.candidate import Recipe
from sketchtune.tuner.history import History
from sketchtune.tuner.loop import BATCH, Run
from sketchtune.tuner.makers import Maker
from sketchtune.tuner.search import EvolutionarySearch
from training.gather import random_candidates
from training.programs import LARGE_EVERY, program
from training.train import TOP, picks

FIRST_SEED = 100_000  # training keeps below it
RACE_ROUNDS, PICKS_ROUNDS, PEER_ROUNDS = 9, 5, 5
RETIMED = 1.5  # candidates of a set that are within this factor of the best are raced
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


class BlindMaker(Maker):
    """Where a recipe has the usual decision or none, it draws one."""

    def make(self, recipes, *args):
        recipes = [Recipe(r.sketch, {}) if r.decisions is r.sketch.usual else r for r in recipes]
        with ExitStack() as stack:
            for module in ("space.sketch", "schedule.sampling"):
                stack.enter_context(patch(f"sketchtune.{module}.RANDOM_SHARE", 1))
            return super().make([recipe._replace(at_random=True) for recipe in recipes], *args)

    def completed(self, recipe, rng):
        return recipe


SEARCHES = {
    "Guided": EvolutionarySearch,
    "At random": lambda sketches, rng: EvolutionarySearch(sketches, rng, RandomRanker(rng)),
    "Blind": lambda sketches, rng: EvolutionarySearch(sketches, rng, RandomRanker(rng), maker=BlindMaker()),
}


def programs(options, usually, least_size):
    """The first small ones that have so many candidates, each with its sketches."""
    funcs = (program(seed) for seed in count(FIRST_SEED) if seed % LARGE_EVERY < LARGE_EVERY - 1)
    spaces = ((func, design_space(func)) for func in funcs)
    large = (pair for pair in spaces if sum(sketch.size for sketch in pair[1]) >= least_size)
    return islice(large, options.skip, options.skip + (options.programs or usually))


def raced(runner, traces, count):
    """The median latency of each, from so many rounds that are brought to one pace."""
    distinct = {key_of(trace): trace for trace in traces}
    results = (runner.compare(list(distinct.values())) for _ in range(count))
    rounds = np.array([[own[number].latency for number in range(len(distinct))] for own in results])
    paces = np.median(rounds / np.median(rounds, axis=0), axis=1, keepdims=True)
    latencies = dict(zip(distinct, np.median(rounds / paces, axis=0)))
    return np.array([latencies[key_of(trace)] for trace in traces])


def tuned(func, search, trials):
    """The best trace after one batch, and at the end. Each run has its own runner, which remembers no other's times."""
    with Database(None) as database, open_runner(func, "cpu") as runner:
        history = History(func, func.name, database, runner, lambda _: None)
        run = Run(search, runner, history, Budget(trials, None), NEVER)
        goes_on, early = run.step(), history.leader.trace
        while goes_on:
            goes_on = run.step()
        run.finish()
        return early, history.best().trace


def speed_over_libraries(func, code):
    """Over the fastest, with all sides called from Python. None if no library has such a call."""
    from benchmarks.bare_peers import library_calls  # only this needs PyTorch

    rng, kernel = np.random.default_rng(0), Kernel(func, code)
    arrays = {buffer: rng.standard_normal(buffer.shape).astype(buffer.dtype) for buffer in func.buffers[:-1]}
    if not (calls := library_calls(func, list(arrays.values()))):
        return None
    constant = layout_free(func)
    kernel = kernel.bind(**{buffer.name: arrays[buffer] for buffer in constant}) if constant else kernel
    calls.append(partial(kernel, *(array for buffer, array in arrays.items() if buffer not in constant)))
    *theirs, ours = in_turns(dict(enumerate(map(from_python, calls))), PEER_ROUNDS).values()
    return min(theirs) / ours


def ablation_row(func, sketches, options):
    """The best latency of all, and the row's ratios."""
    runs = [search(sketches, Random(seed)) for search in SEARCHES.values() for seed in range(options.seeds)]
    found = [trace for search in runs for trace in tuned(func, search, options.trials)]
    usual = Maker().make([Recipe(sketch, sketch.usual) for sketch in sketches], Random(0))
    with open_runner(func, "cpu") as runner:
        latencies = raced(runner, [*found, *(candidate.trace for candidate in usual if candidate)], RACE_ROUNDS)
        speeds = latencies.min() / latencies
        by_seed = speeds[: len(found)].reshape(len(SEARCHES), options.seeds, 2)
        middling = runner.compiled(found[2 * np.argsort(by_seed[0, :, 1])[options.seeds // 2] + 1])
    means = np.exp(np.log(by_seed).mean(axis=1))
    gains, peers = means[0, 1] / means[1:, 1], speed_over_libraries(func, middling)
    return latencies.min(), [speeds[len(found) :].max(), *means.T.flat, *gains, peers]


def ablation(options):
    print(f"Speeds over the best kernel of any run, all timed in turns: the geometric mean of {options.seeds} seeds.\n")
    after = [f"{name}, {trials}" for trials in (BATCH, options.trials) for name in SEARCHES]
    gains = [f"Guided / {name.lower()}" for name in list(SEARCHES)[1:]]
    print_head(["Program", "Candidates", "Best", "Usual plan", *after, *gains, "Guided / libraries"])
    rows = []
    for func, sketches in programs(options, 8, least_size=2 * options.trials):
        best, ratios = ablation_row(func, sketches, options)
        rows.append(ratios)
        size = sum(sketch.size for sketch in sketches)
        print_row([func.name, f"{size:,}", duration(best), *(f"{ratio:.3f}" if ratio else "-" for ratio in ratios)])
    columns = [list(filter(None, column)) for column in zip(*rows)]
    print_row(["Geometric mean", "", "", *(f"{statistics.geometric_mean(own):.3f}" if own else "-" for own in columns)])


def first_picks(options):
    """The sets are drawn at random, so that no model has had a say in what is in them."""
    print(f"Speed over the best of {SET_SIZE} random candidates: of the first pick, and of the best of {TOP}.\n")
    print_head(["Program", "At random", "Estimate", "Model"])
    rows = []
    for func, sketches in programs(options, 24, least_size=SET_SIZE):
        rng, target = Random(0), sketches[0].target
        candidates = random_candidates(sketches, SET_SIZE, rng)
        with open_runner(func, target) as runner:
            first = dict(runner.measure([candidate.trace for candidate in candidates]))
            candidates, times = zip(*((c, first[n].latency) for n, c in enumerate(candidates) if first[n].latency))
            latencies = np.array(times)
            near = np.flatnonzero(latencies < RETIMED * latencies.min())
            latencies[near] = raced(runner, [candidates[n].trace for n in near], PICKS_ROUNDS)
        features = [candidate.features for candidate in candidates]
        by_chance = np.mean([picks(latencies, rng.sample(times, len(times))) for _ in range(100)], axis=0)
        rows.append([by_chance, *(picks(latencies, CostModel(target, own).predict(features)) for own in (False, True))])
        print_row([func.name, *(f"{one:.2f}, {few:.2f}" for one, few in rows[-1])])
    print_row(["Mean", *(f"{one:.3f}, {few:.3f}" for one, few in np.mean(rows, axis=0))])


def rate(options):
    """Of new candidates that are planned, described, predicted and sorted, in processor time."""
    print_head(["Program", "Candidates ranked a second"])
    for func, sketches in programs(options, 8, least_size=10 * RATE_CANDIDATES):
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
    parser.add_argument("--skip", type=int, default=0, help="leave out the first programs")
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
