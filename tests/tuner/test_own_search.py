"""The user's own mutators, post-processors and strategy, in real runs."""

import pytest

import sketchtune
from sketchtune import Database, Error, ScheduleError
from tests.programs import assert_computes, matmul


def tuned(trials=6, **options):
    func = matmul(48, 64, 40)
    with Database(None) as db:
        result = sketchtune.tune(func, trials=trials, database=db, progress=False, seed=0, **options)
        return result, db.records(func)


def decisions_of(record):
    return {site.args["name"]: site.decision for site in record.trace.sites}


def test_a_mutator_is_given_candidates_and_its_changes_are_made():
    parents = []

    def no_unrolling(candidate, rng):
        parents.append(candidate)
        return {"sum0/unroll": 1}

    tuned(mutators=[no_unrolling])
    assert {parent.decisions["sum0/unroll"] for parent in parents if parent.parent} == {1}


def test_a_post_processor_sees_whole_candidates_and_can_change_or_reject_them():
    def only_columns_first(sch, target):
        if decisions_of(sch)["sum0/order"] != "columns":
            raise ScheduleError("rows come first")
        assert "T.vectorized" in sch.func.script()
        sch.annotate("C_update", "seen", 1)

    result, records = tuned(postprocs=[only_columns_first])
    assert {decisions_of(record)["sum0/order"] for record in records} == {"columns"}
    assert "seen" in result.schedule.func.script()
    assert_computes(result.schedule, lambda a, b: a @ b)


def test_a_post_processor_that_rejects_all_is_quoted():
    def never(sch, target):
        raise ScheduleError("not today")

    with pytest.raises(Error, match="rejected before building, the first by not today"):
        tuned(postprocs=[never])


def test_a_strategy_chooses_every_trial_and_hears_its_latency():
    heard = {}

    class Heights:
        def __init__(self, sketches, rng):
            self.left = [(sketches[0], {"sum0/vector": "s0", "sum0/width": 16, "sum0/height.s1": n}) for n in (1, 2, 3)]

        def propose(self, count):
            return [self.left.pop() for _ in range(min(count, len(self.left)))]

        def update(self, candidates):
            heard.update({candidate.decisions["sum0/height.s1"]: candidate.latency for candidate in candidates})

    result, records = tuned(trials=20, strategy=Heights)
    assert result.trials == 3 and {decisions_of(record)["sum0/height.s1"] for record in records} == heard.keys()
    assert heard.keys() == {1, 2, 3} and all(heard.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mutators": []}, "mutators must be a list of functions"),
        ({"mutators": [lambda candidate, rng: 3]}, "a mutator must return None or a dict"),
        ({"postprocs": print}, "postprocs must be a list of functions"),
        ({"strategy": "random"}, "strategy must be a class"),
        ({"strategy": dict, "mutators": [print]}, "parts of the built-in search"),
    ],
)
def test_a_part_of_the_wrong_kind_is_refused_with_the_right_one(options, message):
    with pytest.raises(Error, match=message):
        tuned(**options)
