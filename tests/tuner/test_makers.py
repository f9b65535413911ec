"""Candidates that are made in other processes."""

import os
import signal
from random import Random

import pytest
from numpy.testing import assert_array_equal

from sketchtune import Error, Target, design_space, workloads
from sketchtune.cost_model import extract
from sketchtune.deadlines import NEVER
from sketchtune.runner.pool import warm_root
from sketchtune.space.mutate import mutate
from sketchtune.tuner.candidate import Recipe
from sketchtune.tuner.makers import open_maker
from sketchtune.tuner.search import EvolutionarySearch
from tests.programs import two_stages
from tests.tuner.test_search import TARGET, measure, two_splits


@pytest.fixture(scope="module")
def makers():
    with open_maker(TARGET, 3) as workers:
        yield workers


def test_a_seed_gives_the_same_batch_and_each_candidate_is_what_its_trace_replays_to(makers):
    target = Target("cuda", arch="sm_80")
    spaces = [design_space(workloads.get("SFM", m=32, n=64), target) for _ in range(2)]
    first, second = (EvolutionarySearch(own, Random(0), maker=makers).propose(6, NEVER, 0) for own in spaces)
    assert [candidate.key for candidate in first] == [candidate.key for candidate in second] and len(first) == 6
    for candidate in first:
        assert_array_equal(candidate.features.rows, extract(candidate.schedule.func, target).rows)
        assert candidate.trace == candidate.schedule.trace and any(candidate.traits.values())


def test_a_small_space_is_used_up_with_nothing_lost_or_repeated(makers):
    sketches = design_space(workloads.get("GMM", m=16), TARGET, [two_splits])
    search, proposed = EvolutionarySearch(sketches, Random(0), maker=makers), []
    while batch := search.propose(16, NEVER, 0):
        measure(search, batch, lambda candidate: 1.0)
        proposed += [candidate.key for candidate in batch]
    assert 95 <= len(proposed) == len(set(proposed)) <= 100


def test_a_compute_location_can_be_mutated_away_from_its_schedule(makers):
    def somewhere(sch, block, target):
        if sch.get_loops(block) and sch.get_consumers(block):
            sch.compute_at(block, sch.sample_compute_location(block))
        return [sch]

    (sketch,) = design_space(two_stages(), TARGET, [somewhere])
    (candidate,) = makers.make([Recipe(sketch, {})], Random(0))
    changes = {mutate(candidate.sites, Random(seed)).get("#0") for seed in range(20)}
    assert len(changes - {None, candidate.decisions["#0"]}) > 1


def test_a_maker_that_is_killed_is_an_error_and_no_hang(makers):
    (sketch,) = design_space(workloads.get("GMM", m=16), TARGET, [two_splits])
    makers.make([Recipe(sketch, {})] * 3, Random(0))
    with warm_root() as root:
        os.kill(root.idle_forks[-1].pid, signal.SIGKILL)
    with pytest.raises(Error, match="a process that makes candidates died"):
        makers.make([Recipe(sketch, {})] * 3, Random(0))
