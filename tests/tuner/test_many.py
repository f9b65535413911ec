import itertools

import numpy as np
import pytest

import sketchtune
from sketchtune import Database, Error, parse
from sketchtune.errors import DatabaseError
from sketchtune.runner.local import LocalRunner
from sketchtune.tuner import session
from sketchtune.tuner.budget import Budget
from sketchtune.tuner.tasks import Task, next_task
from tests.programs import inputs_of, matmul, row_sums, two_stages


def tune_many(funcs, **options):
    return sketchtune.tune_many(funcs, **{"database": None, "progress": False, "seed": 0, **options})


def measured(weight, *latencies):
    history = list(enumerate(latencies, 1))
    return Task(matmul(), weight, seconds=len(history), history=history)


def test_the_next_batch_goes_where_the_weighted_total_should_fall_most():
    light, heavy, improving = measured(1, 8, 8), measured(3, 4, 4), measured(1, 8, 2)
    assert next_task([light, heavy]) is heavy
    assert next_task([light, heavy, improving]) is improving
    assert next_task([light, measured(3, *[4] * 10)]) is light
    assert next_task([improving, new := Task(matmul(), 0)]) is new
    assert next_task([light, Task(matmul(), seconds=100)]) is light  # that one has had its chance
    improving.is_done = True
    assert next_task([improving]) is None


def test_duplicates_are_merged_and_results_come_in_order_with_one_table(capsys):
    product, sums, seen = matmul(24, 20, 16), row_sums(), []
    renamed = parse(product.script().replace("A[", "X[").replace("A:", "X:"))
    options = {"weights": [2, 1, 3], "names": ["[red]mm", "sums", None], "progress": True, "callback": seen.append}
    first, second, third = tune_many([product, sums, renamed], trials=4, **options)
    a, b = inputs_of(product)
    np.testing.assert_array_equal(first.kernel(A=a, B=b), a @ b)
    np.testing.assert_array_equal(third.kernel(X=a, B=b), a @ b)
    np.testing.assert_array_equal(second.kernel(x := inputs_of(sums)[0]), x.sum(1))
    assert first.record == third.record and first.trials + second.trials == 4
    assert seen[-1].latency == pytest.approx(5 * seen[-1].tasks[0].latency + seen[-1].tasks[1].latency)
    rows = [line.split()[:3] for line in capsys.readouterr().err.splitlines()[-2:]]
    assert rows == [["[red]mm", "5", str(first.trials)], ["sums", "1", str(second.trials)]]


def test_few_tasks_are_open_at_a_time_and_one_that_was_put_aside_goes_on(monkeypatch):
    runners, counts, real = [], [], session.open_runner

    def counting(*args, **options):
        opened = real(*args, **options)
        runners.append(runner := opened.thing)
        close, runner.close = runner.close, lambda: (runners.remove(runner), close())
        counts.append(len(runners))
        return opened

    monkeypatch.setattr(session, "open_runner", counting)
    monkeypatch.setattr(session, "MAX_OPEN", 2)
    monkeypatch.setattr("sketchtune.tuner.loop.BATCH", 2)
    with Database(None) as db:
        results = tune_many(
            [matmul(n, 8, 8) for n in (12, 6, 4)], weights=[1e6, 1, 1], trials=7, workers=1, database=db
        )
        assert [result.trials for result in results] == [len(db.records(r.kernel.func)) for r in results] == [3, 2, 2]
    assert counts == [1, 2, 2, 2] and not runners


def test_a_failing_task_loses_no_other_result():
    with pytest.raises(Error, match=r"(?s)1 of 2 workloads failed.*bad: .*nothing") as stop:
        tune_many([matmul(), two_stages()], names=["bad", "good"], inputs=[{"nothing": 1}, None], trials=2)
    bad, good = stop.value.result
    assert bad is None and good.kernel(np.ones(70, "float32")).tolist() == [3] * 70


def test_a_task_that_the_budget_never_reaches_has_its_earlier_record_or_is_named():
    with Database(None) as db:
        record = sketchtune.measure(two_stages(), database=db)
        with pytest.raises(Error, match=r"\nmain\[0\]: the run ended before its turn") as stop:
            tune_many([row_sums(), two_stages(), matmul()], trials=1, database=db)
    assert [result and result.trials for result in stop.value.result] == [None, 0, 1]
    assert stop.value.result[1].record == record


def test_when_the_database_fails_the_run_stops_with_its_best_kernel(monkeypatch):
    def lose_database(progress):
        def fail(*args, **options):
            raise DatabaseError("the disk is full")

        for method in ("add", "add_comparison", "best"):
            monkeypatch.setattr(Database, method, fail)

    with pytest.raises(Error, match="disk is full") as stop:
        sketchtune.tune(func := matmul(), trials=100, database=None, progress=False, callback=lose_database)
    a, b = inputs_of(func)
    np.testing.assert_array_equal(stop.value.result.kernel(a, b), a @ b)


def test_no_functions_give_no_results():
    assert tune_many([]) == []


@pytest.mark.parametrize(
    ("funcs", "options", "cause"),
    [
        (matmul(), {}, "list of PrimFuncs"),
        ([matmul(), "GMM"], {}, "expected a PrimFunc"),
        ([matmul()], {"weights": [1, 2]}, "weights must be a list with one entry"),
        ([matmul()], {"weights": [float("nan")]}, "a weight must be"),
        ([matmul()], {"weights": [-1]}, "a weight must be"),
        ([matmul()], {"names": "a"}, "names must be a list"),
        ([matmul(), row_sums()], {"target": "tpu"}, "^unknown target"),
    ],
)
def test_bad_arguments_are_named(funcs, options, cause):
    with pytest.raises(Error, match=cause):
        tune_many(funcs, **options)


def run_in_numpy(kernel, arrays):
    arrays[2][...] = arrays[0].astype("float64") @ arrays[1]
    return 1e-3


def test_a_kernel_that_goes_wrong_when_it_is_timed_again_is_never_delivered(monkeypatch):
    wrong, compare = [], LocalRunner.compare
    monkeypatch.setattr(LocalRunner, "compare", lambda *args: wrong.append(True) or compare(*args))

    def run(kernel, arrays):
        return 1e-3 if wrong else run_in_numpy(kernel, arrays)

    with Database(None) as db, pytest.warns(UserWarning, match="wrong result"):
        with pytest.raises(Error, match="1 failed with mismatch") as caught:
            sketchtune.tune(matmul(), trials=1, database=db, runner=run, progress=False)
        assert caught.value.result is None and [record.cause for record in db.records()] == ["mismatch"]


def test_a_task_that_is_put_aside_without_a_kernel_may_still_find_one(monkeypatch):
    monkeypatch.setattr(session, "MAX_OPEN", 1)
    monkeypatch.setattr(session, "MIN_STAY", 0)
    monkeypatch.setattr("sketchtune.tuner.loop.BATCH", 1)
    calls = itertools.count()

    def run(kernel, arrays):
        return run_in_numpy(kernel, arrays) if next(calls) else 1 / 0

    options = {"database": None, "runner": run, "progress": False, "workers": 1}
    assert all(sketchtune.tune_many([matmul(16, 16, 16), matmul(8, 8, 8)], trials=2 + 2 * 6, **options))


def test_each_of_many_tasks_has_the_time_of_a_guess_but_no_more_than_the_whole_share():
    assert Budget(None, 60).portion(0.1, 100, least=0.3) == 0.3
    assert Budget(None, 60).portion(0.1, 2, least=0.3) == 3
    assert Budget(None, 1).portion(0.1, 100, least=0.3) == 0.1
