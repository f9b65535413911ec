from random import Random

import pytest

from sketchtune.deadlines import NEVER
from sketchtune.tuner.race import Race
from sketchtune.tuner.standings import Standings


def run_rounds(truth, paces, rng, noise):
    """As a run does: eight new entrants in each round, and then some again."""

    def time_each(entrants, deadline):
        return {entrant: truth[entrant] * pace * rng.gauss(1, noise) for entrant in entrants}

    race, waiting = Race(time_each), list(truth)
    for pace in paces:  # noqa: B007
        race.start_round()
        former, batch, waiting = race.leader, waiting[:8], waiting[8:]
        race.time(batch, NEVER)
        race.retime(former, NEVER)
    return race


def test_a_batch_that_met_a_fast_moment_does_not_take_the_lead():
    truth = {number: 1.0 if number == 3 else 1.1 + number / 1000 for number in range(48)}
    standings = run_rounds(truth, [1.2, 1.2, 0.85, 1.0, 0.8, 1.1], Random(0), 0.01)
    assert standings.leader == 3


def test_a_better_entrant_that_met_a_slow_moment_does():
    truth = {number: 0.9 if number == 20 else 1.0 + number / 1000 for number in range(40)}
    assert run_rounds(truth, [1.0, 1.0, 1.25, 1.0, 1.0], Random(0), 0.01).leader == 20


def test_a_lucky_timing_is_outvoted():
    standings = Standings()
    standings.add({"steady": 1.0, "lucky": 0.8})
    for _ in range(3):
        standings.start_round()
        standings.add({"steady": 1.0, "lucky": 1.1})
    assert standings.leader == "steady"


def test_errors_in_the_pace_do_not_add_up_over_many_rounds():
    rng = Random(1)
    standings = run_rounds(dict.fromkeys(range(320), 1.0), [rng.uniform(0.85, 1.15) for _ in range(40)], rng, 0.03)
    assert standings.costs[standings.leader] == pytest.approx(1, rel=0.15)  # no more than one round's drift


def test_one_that_is_disqualified_stays_out():
    standings = Standings()
    standings.add({"right": 2.0, "racy": 1.0})
    standings.disqualify("racy")
    standings.add({"racy": 1.0})
    assert standings.contenders(3) == ["right"]


def test_a_fast_entrant_whose_first_timing_was_disturbed_gets_another():
    truth = {"steady": 1.0, "disturbed": 0.9, "slow": 2.0}
    standings = Race(lambda entrants, deadline: {each: truth.pop(each) for each in entrants})
    standings.add({"steady": 1.0, "disturbed": 1.5, "slow": 2.0})
    standings.retime(None, NEVER)
    assert standings.leader == "disturbed" and list(truth) == ["slow"]


def test_a_machine_at_half_its_speed_changes_neither_the_order_nor_the_costs():
    truth = {number: 0.9 if number == 27 else 1.0 + number / 100 for number in range(40)}
    standings = run_rounds(truth, [1.0, 1.0, 1.0, 1.9, 1.9], Random(0), 0.01)
    assert standings.leader == 27
    assert standings.costs[standings.leader] == pytest.approx(0.9, rel=0.08)


def test_a_final_drops_one_that_fails_and_gives_the_others_to_scale():
    race = Race(lambda entrants, deadline: {each: {"holder": 3.0, "new": 2.0}.get(each) for each in entrants})
    race.add({"new": 2.0, "racy": 1.0})
    assert race.final(["holder"], 0, NEVER) == pytest.approx({"new": 2.0, "holder": 3.0}, rel=0.02)
    assert race.final(["late"], 0, deadline=0) == {}


@pytest.mark.parametrize(
    ("seconds", "rounds", "leader"), [(0.9, 1, "guess"), (0.9, 3, "other"), (0.99, 20, "guess"), (0.7, 1, "other")]
)
def test_the_holder_leads_until_another_is_shown_to_be_faster(seconds, rounds, leader):
    standings = Standings()
    standings.holder = "guess"
    for _ in range(rounds):
        standings.start_round()
        standings.add({"guess": 1.0, "other": seconds})
    assert standings.leader == leader
