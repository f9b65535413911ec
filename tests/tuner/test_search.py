"""The search on its own, on a make-believe machine: nothing is built."""

import operator
import time
from random import Random
from types import SimpleNamespace

import pytest

from sketchtune import Target, design_space, te
from sketchtune.deadlines import NEVER
from sketchtune.space.generate import sketches_within
from sketchtune.space.mutate import mutate
from sketchtune.space.sketch import Sketch, sites_of
from sketchtune.tuner.candidate import Recipe
from sketchtune.tuner.ranking import UsersRanker
from sketchtune.tuner.search import EvolutionarySearch, best_by_model
from tests.programs import matmul, two_stages
from tests.space.sketches import best_by_estimate

TARGET = Target("cpu", arch="x86-64-v3", cores=1, l1_bytes=1 << 15, l2_bytes=1 << 19, l3_bytes=1 << 24)


def two_splits(sch, block, target):
    """A space of 10 by 10 candidates."""
    if loops := sch.get_loops(block):
        for loop in loops[:2]:
            sch.split(loop, [None, sch.sample_categorical(list(range(1, 11)), [0.1] * 10)])
    return [sch]


def varied(trace, rng):
    sites = sites_of(trace)
    return list(({site.name: site.decision for site in sites} | mutate(sites, rng)).values())


def measure(search, batch, latency):
    for candidate in batch:
        candidate.latency = latency(candidate)
    search.learn(batch, batch[0])


def test_every_candidate_of_a_space_larger_than_the_population_is_proposed_once():
    search, proposed = EvolutionarySearch(design_space(matmul(), TARGET, [two_splits]), Random(0)), []
    while batch := search.propose(8, NEVER, 0):
        measure(search, batch, lambda candidate: 1.0)
        while search.work():
            pass
        proposed += [candidate.key for candidate in batch]
    assert 95 <= len(proposed) == len(set(proposed)) <= 100


def test_polishing_keeps_to_the_leaders_neighbours():
    flat = UsersRanker(SimpleNamespace(predict=lambda schedules: [1] * len(schedules), update=lambda *_: None))
    search = EvolutionarySearch(design_space(matmul(), TARGET, [two_splits]), Random(0), flat)
    measure(search, batch := search.propose(8, NEVER, 0), lambda candidate: 1.0)
    near = [sum(map(operator.ne, c.trace.decisions, batch[0].trace.decisions)) for c in search.propose(4, NEVER, 0.9)]
    assert near == [1] * 4


def test_the_model_gives_its_best_first_and_one_candidate_however_late():
    sketches = design_space(matmul(96, 96, 96), TARGET)
    search = EvolutionarySearch(sketches, Random(0))
    search.add([Recipe(sketches[0], {"sum0/width": 8, "sum0/height.s1": 1}, seeded=True)])
    (late,) = best_by_model(search, 8, time.monotonic())
    ranked = best_by_estimate(sketches, Random(0))
    assert ranked[0].predicted == min(candidate.predicted for candidate in ranked) < late.predicted
    assert len({candidate.family for candidate in ranked}) > 2


def test_plans_are_ranked_without_making_a_schedule(monkeypatch):
    search = EvolutionarySearch(design_space(matmul(256, 256, 256, relu=True), TARGET), Random(0))
    monkeypatch.setattr(Sketch, "_replay", None)
    batch = search.propose(8, NEVER, 0)
    assert len(batch) == 8 and len(search.population) > 100
    monkeypatch.undo()
    assert all(c.to_build.make().trace.decisions == list(c.decisions.values()) for c in batch)


@pytest.mark.parametrize("seed", range(3))
def test_a_search_finds_the_fastest_tile_of_a_machine_that_the_model_has_never_seen(seed):
    search, fastest = EvolutionarySearch(design_space(matmul(240, 240, 240), TARGET), Random(seed)), None
    for _ in range(8):
        for candidate in (batch := search.propose(8, NEVER, 0)):
            decided = candidate.decisions
            candidate.latency = (1 + abs(decided["sum0/width"] - 32) / 16) * (1.5 if decided["sum0/unroll"] > 2 else 1)
        fastest = min([*batch, *filter(None, [fastest])], key=lambda candidate: candidate.latency)
        search.learn(batch, fastest)
    assert fastest.latency == 1


def test_a_replay_from_kept_states_equals_one_from_the_start():
    func, rng = matmul(48, 40, 32, relu=True), Random(0)
    for number, sketch in enumerate(design_space(func, TARGET, "classic")[:2]):
        parent = sketch.candidate(rng)
        for seed in range(3):
            decisions, fresh = varied(parent.trace, rng), design_space(func, TARGET, "classic")[number]
            parent, expected = sketch.candidate(Random(seed), decisions), fresh.candidate(Random(seed), decisions)
            assert parent.trace == expected.trace and parent.func == expected.func


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_a_deadline_cuts_the_design_space_short_and_leaves_a_valid_sketch(seconds):
    visits = []

    def slow(sch, block, target):
        visits.append(block)
        time.sleep(0.05)
        return [sch]

    (sketch,) = sketches_within(two_stages(), TARGET, [slow] * 50, time.monotonic() + seconds)
    assert len(visits) <= 1 and sketch.sample(0).original == two_stages()


def test_a_small_space_with_a_sketch_that_has_nothing_to_decide_is_searched_to_its_end():
    data = te.placeholder((2, 2, 2, 3, 2))
    moved = te.compute((2, 2, 2, 2, 3), lambda n, a, b, h, w: data[n, h, a, w, b])
    sketches = design_space(te.create_prim_func([data, moved]), TARGET)
    assert all(best_by_estimate(sketches, Random(seed)) for seed in range(3))


def test_the_first_batch_begins_with_the_models_guess_and_then_has_the_seeds():
    (sketch,) = design_space(matmul(96, 96, 96), TARGET)
    search = EvolutionarySearch([sketch], Random(0))
    (seed,) = search.add([Recipe(sketch, {"sum0/width": 8, "sum0/height.s1": 1}, seeded=True)])
    first = search.propose(3, NEVER, 0)
    assert [candidate.is_guess for candidate in first] == [True, False, False]
    assert first[1] is seed and first[0].predicted < seed.predicted
    measure(search, first, lambda candidate: 1.0)
    assert not any(candidate.is_guess for candidate in search.propose(3, NEVER, 0))
