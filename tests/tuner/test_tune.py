import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import sketchtune
from sketchtune import Database, Error, Schedule, ScheduleError, parse, te, workloads
from sketchtune.database import DatabaseError
from tests.programs import inputs_of, matmul, two_stages

REPLAY = """
import sys, numpy as np, sketchtune
kernel = sketchtune.compile(sketchtune.parse(sys.argv[1]), database=sys.argv[2])
ones = kernel(np.ones((48, 32), "float32"), np.ones((32, 40), "float32"))
print(kernel.origin, ones.min(), ones.max(), "xgboost" in sys.modules)
"""
KILLED = """
import os, sys, sketchtune
def die(progress):
    print(progress.trials, flush=True)
    os.kill(os.getpid(), 9)
sketchtune.tune(sketchtune.workloads.get("GMM", m=32, n=32, k=32), trials=100, database=sys.argv[1], callback=die)
"""


def tune(func, **options):
    return sketchtune.tune(func, **{"database": None, "progress": False, "seed": 0, **options})


def traces(records):
    return [json.dumps(record.trace.as_json()) for record in records]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path, func = tmp_path_factory.mktemp("tuned") / "tuning.db", matmul(48, 40, 32, relu=True)
    return func, path, tune(func, trials=40, database=path)


def test_tuning_gives_a_right_kernel_and_a_record_of_each_trial(tuned):
    func, path, result = tuned
    a, b = inputs_of(func)
    np.testing.assert_array_equal(result.kernel(a, b), np.maximum(a @ b, 0))
    with Database(path) as db:
        records = db.records(func)[:40]
        assert result.trials == len(set(traces(records))) == 40
        assert all(record.sketch and record.decisions and "mismatch" not in (record.error or "") for record in records)
    assert result.latency == result.record.latency > 0 and result.schedule.func != func


def test_another_process_replays_the_best_record_under_other_names(tuned):
    func, path, _ = tuned
    renamed = func.script().replace('"C"', '"product"').replace("A[", "X[").replace("A:", "X:")
    done = subprocess.run([sys.executable, "-c", REPLAY, renamed, path], capture_output=True, text=True)
    assert done.stdout.split() == ["record", "32.0", "32.0", "False"], done.stderr


def test_a_resumed_run_neither_repeats_nor_forgets(tuned):
    func, path, _ = tuned
    assert tune(func, trials=16, database=path).trials == 16
    with Database(path) as db:
        assert len(set(traces(db.records(func)))) == 56
        assert tune(func, trials=0, database=db).record == db.best(func)


def test_the_same_seed_gives_the_same_first_candidates():
    firsts = []
    for seed in (5, 5, 6):
        with Database(None) as db:
            tune(matmul(480, 200, 320), trials=8, seed=seed, database=db)
            firsts.append(set(traces(db.records())))
    assert firsts[0] == firsts[1] != firsts[2]


def test_a_run_ends_when_the_space_is_used_up():
    assert tune(two_stages(), trials=100, rules=[]).trials == 1
    assert tune(two_stages(), time_limit=600, target="cpu:cores=2").trials == 3  # the numbers of parallel jobs


def test_a_time_limit_ends_a_run_with_trials_to_spare():
    assert 0 < tune(workloads.get("GMM"), trials=10**6, time_limit=4).trials < 10**6


def test_when_every_candidate_is_rejected_the_error_counts_them_and_says_why():
    def picky(sch, block, target):
        if loops := sch.get_loops(block):
            sch.split(loops[0], [None, sch.sample_categorical([2, 0], [1e-9, 1], decision=0)])
        return [sch]

    with pytest.raises(Error, match=r"\d+ were rejected before building, the first by split: .*positive") as stop:
        tune(two_stages(), trials=8, rules=[picky])
    assert stop.value.result is None and not isinstance(stop.value, ScheduleError)


def test_when_every_candidate_times_out_the_error_says_so():
    with pytest.raises(Error, match=r"\d+ failed with timeout"):
        tune(workloads.get("GMM", m=256, n=256, k=256), trials=10**6, timeout=1e-5)


def test_an_interrupt_keeps_what_was_measured_and_carries_the_best():
    def interrupt(progress):
        raise KeyboardInterrupt

    with Database(None) as db, pytest.raises(KeyboardInterrupt) as stop:
        try:
            tune(func := matmul(48, 40, 32), trials=100, database=db, callback=interrupt)
        finally:
            kept = len(db.records())
    a, b = inputs_of(func)
    np.testing.assert_array_equal(stop.value.result.kernel(a, b), a @ b)
    assert kept == stop.value.result.trials > 0


def test_a_callback_can_stop_the_run():
    seen = []
    result = tune(matmul(48, 40, 32), trials=100, callback=lambda now: seen.append(now.trials) or len(seen) < 2)
    assert 0 < seen[0] < seen[1] == result.trials < 100


def test_with_no_budget_a_run_ends_when_progress_does(monkeypatch):
    monkeypatch.setattr("sketchtune.tuner.budget.STALL_TRIALS", 8)
    monkeypatch.setattr("sketchtune.tuner.history.MARGIN", 0.99)
    with Database(None) as db:
        assert tune(matmul(48, 40, 32), database=db, workers=1).trials == db.count() == 16


def test_when_every_candidate_fails_to_build_the_error_says_so():
    def on_gpu_threads(sch, block, target):
        if loops := sch.get_loops(block):
            sch.bind(sch.split(loops[0], sch.sample_tile(loops[0], 2))[0], "threadIdx.x")
        return [sch]

    with pytest.raises(Error, match=r"\d+ failed with build: .*thread"):
        tune(two_stages(), trials=10**6, rules=[on_gpu_threads])


def test_a_run_that_is_killed_has_stored_all_that_it_reported(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "t.db"], capture_output=True, text=True)
    with Database(tmp_path / "t.db") as db:
        assert done.returncode == -9 and db.count() == int(done.stdout) > 0, done.stderr


@pytest.mark.parametrize("stored", [0, 1])
def test_when_the_database_fails_the_run_stops_and_carries_the_best_so_far(stored):
    class Small(Database):
        def add(self, func, target, trials, name=None):
            if trials and self.count() >= stored:
                raise DatabaseError("no room left")
            return super().add(func, target, trials, name)

    with Small(None) as db, pytest.raises(Error, match="no room left") as stop:
        tune(func := matmul(16, 16, 8), trials=100, database=db, workers=1)
    a, b = inputs_of(func)
    np.testing.assert_array_equal(stop.value.result.kernel(a, b), a @ b)
    assert stop.value.result.latency > 0


def test_a_users_cost_model_decides_what_is_measured_and_hears_the_times():
    class Partial:
        def predict(self, schedules):
            return [-1000.0 * (schedule.trace.decisions == [liked]) for schedule in schedules]

        def update(self, schedules, latencies):
            heard.extend((schedule.trace.decisions, latency > 0) for schedule, latency in zip(schedules, latencies))

    def split(sch, block, target):
        if loops := sch.get_loops(block):
            sch.split(loops[0], [None, sch.sample_categorical([1, 2, 3, 4, 5], [0.2] * 5)])
        return [sch]

    for liked in (1, 3):
        heard = []
        tune(matmul(), trials=1, rules=[split], target="cpu:cores=1", cost_model=Partial())
        assert heard == [([liked], True)]


@pytest.mark.parametrize("answer", [None, [], "fast", float("nan")])
def test_a_cost_model_that_answers_wrongly_is_told_so(answer):
    model = SimpleNamespace(predict=lambda schedules: answer, update=lambda schedules, latencies: None)
    with pytest.raises(Error, match="one finite number for each"):
        tune(two_stages(), trials=1, cost_model=model)


def test_a_hand_written_schedule_becomes_a_record_that_compile_replays(tmp_path):
    sch = Schedule(func := matmul())
    sch.vectorize(sch.get_loops("C")[1])
    record = sketchtune.measure(sch, database=tmp_path / "t.db")
    assert record.latency > 0 and record.error is None and record.schedule.func == sch.func
    assert sketchtune.compile(func, database=tmp_path / "t.db").source == sketchtune.build(sch).source


def test_compile_without_a_record_says_what_to_do_and_creates_no_file(tmp_path):
    with pytest.raises(Error, match="tune it with the same database"):
        sketchtune.compile(matmul(), database=tmp_path / "none.db", strict=True)
    assert not list(tmp_path.iterdir())


def test_an_extern_stage_is_tuned_with_the_rest():
    add = parse("""
def add(X: T.Buffer((32, 32)), Y: T.Buffer((32, 32))):
    for i, j in T.grid(32, 32):
        with T.block("add"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[vi, vj] * 3
""")
    a, k = te.placeholder((32, 32), name="A"), te.reduce_axis((0, 32), name="k")
    b = te.extern_primfunc([a], add)
    func = te.create_prim_func([a, te.compute((32, 32), lambda i, j: te.sum(b[i, k] * a[k, j], axis=k), name="C")])
    (x,) = inputs_of(func)
    np.testing.assert_array_equal(tune(func, trials=8).kernel(x), 3 * x @ x)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"trials": -1}, "trials"),
        ({"time_limit": 0}, "time_limit"),
        ({"target": "tpu"}, "cpu"),
        ({"rules": "x"}, "classic"),
        ({"cost_model": len}, "predict"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(Error, match=cause):
        tune(matmul(), **options)
