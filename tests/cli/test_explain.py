import json

import pytest

from sketchtune import Database
from tests.records import SMALL


def test_explain_takes_the_best_record_or_the_one_that_is_named(cli):
    for words, id in ((SMALL, 2), ("--record=3", 3)):
        shown = cli("explain", words)
        assert "Stage 1: " in shown and "% of the compute limit" in shown
        assert all(line in shown for line in str(Database().record(id).trace).splitlines())


def test_with_no_record_the_guess_is_explained(cli):
    with pytest.warns(UserWarning, match="no working record"):
        (stage,) = json.loads(cli("explain", "ops.py:double", "--db=new.db", "--format=json"))
    assert (stage["blocks"], stage["threads"], stage["bound"]) == (["B"], 1, "memory") and stage["seconds"] > 0


def test_a_record_of_another_processor_is_explained_and_a_failed_one_is_not(cli):
    assert "Stage 1: B" in cli("explain", "--record=8")
    assert "record 6 failed" in cli("explain", "--record=6")
    assert "name a workload" in cli("explain")
