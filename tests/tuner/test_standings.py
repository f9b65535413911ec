from collections import namedtuple
from random import Random
from types import SimpleNamespace

import pytest

from sketchtune.tuner.race import retime
from sketchtune.tuner.standings import Standings

Entrant = namedtuple("Entrant", "trace")


def run_heats(truth, paces, rng, noise):
    """As a run does: eight new entrants in each heat, and then some again."""
    standings, waiting = Standings(), list(truth)
    for pace in paces:

        def compare(traces, pace=pace, **limits):
            return [truth[trace] * pace * rng.gauss(1, noise) for trace in traces]

        standings.start_heat()
        former, batch, waiting = standings.leader, waiting[:8], waiting[8:]
        standings.add(dict(zip(map(Entrant, batch), compare(batch))))
        retime(SimpleNamespace(compare=compare), standings, former, None)
    return standings


def test_a_batch_that_met_a_fast_moment_does_not_take_the_lead():
    truth = {number: 1.0 if number == 3 else 1.1 + number / 1000 for number in range(48)}
    standings = run_heats(truth, [1.2, 1.2, 0.85, 1.0, 0.8, 1.1], Random(0), 0.01)
    assert standings.leader.trace == 3


def test_a_better_entrant_that_met_a_slow_moment_does():
    truth = {number: 0.9 if number == 20 else 1.0 + number / 1000 for number in range(40)}
    assert run_heats(truth, [1.0, 1.0, 1.25, 1.0, 1.0], Random(0), 0.01).leader.trace == 20


def test_a_lucky_timing_is_outvoted():
    standings = Standings()
    standings.add({"steady": 1.0, "lucky": 0.8})
    for _ in range(3):
        standings.start_heat()
        standings.add({"steady": 1.0, "lucky": 1.1})
    assert standings.leader == "steady"


def test_errors_in_the_pace_do_not_add_up_over_many_heats():
    rng = Random(1)
    standings = run_heats(dict.fromkeys(range(320), 1.0), [rng.uniform(0.85, 1.15) for _ in range(40)], rng, 0.03)
    assert standings.costs[standings.leader] == pytest.approx(1, rel=0.15)  # no more than one heat's drift


def test_one_that_is_disqualified_stays_out():
    standings = Standings()
    standings.add({"right": 2.0, "racy": 1.0})
    standings.disqualify("racy")
    standings.add({"racy": 1.0})
    assert standings.contenders(3) == ["right"]


def test_a_fast_entrant_whose_first_timing_was_disturbed_gets_another():
    truth, standings = {"steady": 1.0, "disturbed": 0.9, "slow": 2.0}, Standings()
    standings.add({Entrant("steady"): 1.0, Entrant("disturbed"): 1.5, Entrant("slow"): 2.0})
    runner = SimpleNamespace(compare=lambda traces, **limits: [truth.pop(trace) for trace in traces])
    retime(runner, standings, None, None)
    assert standings.leader.trace == "disturbed" and list(truth) == ["slow"]


def test_a_machine_at_half_its_speed_changes_neither_the_order_nor_the_costs():
    truth = {number: 0.9 if number == 27 else 1.0 + number / 100 for number in range(40)}
    standings = run_heats(truth, [1.0, 1.0, 1.0, 1.9, 1.9], Random(0), 0.01)
    assert standings.leader.trace == 27
    assert standings.costs[standings.leader] == pytest.approx(0.9, rel=0.08)
