import pytest

from sketchtune import Database, Trace, tune
from sketchtune.analysis.roofline import limit
from sketchtune.database import Trial
from sketchtune.report import page
from sketchtune.report.standing import standing_of
from tests.records import DOUBLE, GMM


def stored(database, func, latencies, sketch="a"):
    database.add(func, "cpu", [Trial(Trace(), latency, None, sketch, [n]) for n, latency in enumerate(latencies)])
    return database.best(func, "cpu")


def test_the_gain_is_over_the_fastest_of_the_first_batch_and_weighs_each_workload():
    database = Database(None)
    product, double = stored(database, GMM, [9e-6, 6e-6, *[8e-6] * 6, 2e-6]), stored(database, DOUBLE, [3e-6, 1e-6])
    least = limit(GMM, product.target).seconds
    assert standing_of(database, [(product, 1)])[:3] == (pytest.approx(3), pytest.approx(least / 2e-6), "compute")
    assert standing_of(database, [(product, 1), (double, 2)]).gain == pytest.approx(2)
    html = "".join(page.render(database, [(product.workload, product.target)]))
    assert (
        "<b>3.00\N{MULTIPLICATION SIGN}</b><span>as fast as with no trials" in html and "of the compute limit" in html
    )


def test_schedules_that_were_made_by_hand_claim_no_gain():
    database = Database(None)
    assert standing_of(database, [(stored(database, DOUBLE, [2e-6, 1e-6], sketch=None), 1)]).gain is None


def test_the_progress_ends_with_the_standing(capsys):
    tune(DOUBLE, trials=1, database=None)
    assert "; 1.00 times as fast as with no trials, " in capsys.readouterr().err.splitlines()[-1]
