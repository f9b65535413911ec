"""What holds for every database. Each test runs on SQLite and on PostgreSQL."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from harness.tables import connected, sql
from sketchtune.analysis import likeness
from sketchtune.database import Database, DatabaseError, Trial, migrations, schema
from sketchtune.errors import Cause, Error
from sketchtune.target import Target
from tests.database.samples import CPU, FUNC, add, double, read, split

OTHER = Target("cpu", cores=1)
TEXT = "='); DROP TABLE records; -- <b>\"\0\\0 \udc80\uffff0000 %s :x \U0001f600\r\n"


def test_every_field_survives_reopening(db, location):
    fields = {
        "sketch": TEXT,
        "decisions": [[4, 16], 2],
        "predicted": 0.5,
        "timing": "cold",
        "codegen": 3,
        "spent": 0.25,
    }
    trials = [Trial(split(4).trace, 1e-3, **fields), Trial(split(8).trace, None, f"crash: {TEXT}")]
    added = db.add(FUNC, CPU, trials, name=TEXT)
    good, bad = read(location)
    assert [good, bad] == added
    assert {field: getattr(good, field) for field in fields} == fields
    assert (good.latency, good.error, good.target, good.workload.name) == (1e-3, None, CPU, TEXT)
    assert abs(good.created - added[0].created).total_seconds() < 1e-3
    assert (bad.latency, bad.gflops, bad.error) == (None, None, f"crash: {TEXT}")
    assert good.schedule.func == split(4).func != bad.schedule.func
    assert next(db.measurements()) == (good.id, good.created, 1e-3, None, TEXT, 0.5, "cold", 0.25)
    assert (list(db.tried(FUNC, CPU, "cold")), list(db.tried(FUNC, CPU, "warm"))) == ([(TEXT, [[4, 16], 2])], [])


def test_a_failure_has_a_cause_if_its_error_names_one(db):
    errors = ["timeout: slow", "mismatch: C[0]: 1", "Timeout on the board", "board: crash: hot", None]
    failed = [record for error in errors for record in add(db, None, error=error)]
    causes = [Cause.TIMEOUT, Cause.MISMATCH, None, None, None]
    assert [record.cause for record in db.records()] == [record.cause for record in db.measurements()] == causes
    assert db.records(cause=Cause.MISMATCH) == [failed[1]] and db.records(cause="board") == [failed[3]]
    assert db.records(cause=Cause.TIMEOUT) == db.records(cause="TIME") == [failed[0], failed[2]]


def test_records_are_filtered(db, monkeypatch):
    monkeypatch.setattr("sketchtune.database.storage.PAGE", 2)
    first, second = add(db, 1.0, 2.0, 3.0, sketch=TEXT), add(db, 4.0, 5.0, target=OTHER, timing="cold")
    third = add(db, None, func=double(32), error="timeout: 100% over")
    assert db.records() == db.records([FUNC, double(32)]) == first + second + third
    assert db.records(FUNC) == db.records(failed=False) == first + second
    assert db.records(FUNC, OTHER) == db.records(timing="cold") == second
    assert db.records(target=CPU) == first + third
    assert db.records(sketch=TEXT) == first
    assert db.records(failed=True) == db.records(cause="timeout") == third
    assert db.records(since=second[0].created - timedelta(microseconds=10)) == second + third
    assert db.records([]) == db.records(cause="%") == db.records(limit=0) == []
    assert (db.count(), db.count(FUNC, CPU), db.count(failed=True)) == (6, 3, 1)


def test_records_are_sorted_by_their_latest_time(db, monkeypatch):
    monkeypatch.setattr("sketchtune.database.storage.PAGE", 2)
    failed, slow, lucky, fast, tied = add(db, None, 3.0, 1.0, 2.0, 2.0)
    db.add_comparison(FUNC, CPU, {lucky.id: 2.5})
    assert db.records(order="latency") == [fast, tied, lucky, slow, failed]
    assert db.records(order="latency", limit=3) == [fast, tied, lucky]
    assert db.records(order="newest", limit=2) == [tied, fast]
    assert db.leaders(FUNC, CPU, 3) == [lucky, fast, tied]


@pytest.mark.parametrize("bad", [{"order": "speed"}, {"limit": -1}, {"func": "GMM"}, {"faild": True}])
def test_a_bad_filter_is_refused(bad):
    with pytest.raises(Error, match=r"speed|-1|GMM|faild"):
        Database(None).scan(**bad)


def test_a_scan_that_is_left_open_keeps_no_writer_waiting(db, location):
    before = add(db, 1.0, 2.0)
    scan = db.scan()
    assert next(scan) == before[0]
    with Database(location) as other:
        add(other, 3.0)
    assert list(scan) == before[1:]


def test_the_summary_has_the_best_of_each_workload_and_target(db):
    (_, fast), (_, pinned) = add(db, 2e-9, 1e-9), add(db, 1e-9, 4e-9, target=OTHER)
    (small,) = add(db, 1e-9, func=double(32))
    add(db, None, func=double(16))
    db.pin(pinned)
    assert db.summary() == [fast, pinned, small]
    assert [(round(r.gflops), r.pinned) for r in db.summary()] == [(64, False), (16, True), (32, False)]
    assert (db.summary(FUNC), db.summary(target=CPU)) == ([fast, pinned], [fast, small])
    alike = [(r.workload.key, likeness.point(r.workload.func), r.target) for r in (fast, pinned, small)]
    assert (db.alike(likeness.kind(FUNC)), db.alike("other")) == (alike, [])
    assert db.workload(FUNC.key).func == FUNC


def test_a_record_replays_with_the_callers_names(db):
    add(db, 1.0)
    best = db.best(double(names="XY"), CPU)
    assert [param.name for param in best.schedule.func.params] == ["X", "Y"]
    assert best.schedule.func == split(2).func
    assert db.best(double(32), CPU) is None


def test_without_a_comparison_the_fastest_is_best(db):
    add(db, None, error="timeout: cut off")
    assert db.best(FUNC, CPU) is None
    assert add(db, 3.0, 1.0, 2.0)[1] == db.best(FUNC, CPU)


def test_the_latest_comparison_outranks_a_lucky_time(db):
    _, lucky, steady = add(db, 1.5, 1.0, 2.0)
    db.add_comparison(FUNC, CPU, {lucky.id: 3.0, steady.id: 2.5})
    assert (db.best(FUNC, CPU), db.best(FUNC, CPU).latency) == (steady, 2.5)
    db.add_comparison(FUNC, CPU, {lucky.id: 8.0, steady.id: 9.0})
    assert (db.best(FUNC, CPU), db.best(FUNC, CPU).latency) == (lucky, 8.0)


@pytest.mark.parametrize(("first", "retimed"), [(2.0, 3.0), (3.0, 2.0)])
def test_a_later_record_must_beat_both_times_of_the_winner(db, first, retimed):
    (winner,) = add(db, first)
    db.add_comparison(FUNC, CPU, {winner.id: retimed})
    add(db, 2.5)
    add(db, 0.1, timing="cold")
    assert db.best(FUNC, CPU) == winner
    assert add(db, 1.9) == [db.best(FUNC, CPU)]


def test_a_pin_holds_until_it_is_taken_out(db):
    fast, slow, slower, failed = add(db, 1.0, 2.0, 3.0, None)
    db.pin(slower)
    db.pin(slow.id)
    db.add_comparison(FUNC, CPU, {fast.id: 1.0})
    assert db.best(FUNC, CPU) == slow
    with pytest.raises(Error, match="failed"):
        db.pin(failed)
    with pytest.raises(Error, match="is not in"):
        db.pin(add(Database(None), 1.0)[0])
    db.unpin(FUNC, CPU)
    assert db.best(FUNC, CPU) == fast


def test_nearest_takes_the_same_processor_at_the_closest_core_count(db):
    add(db, 0.1, target=Target("cpu", cores=5, model="another"))
    add(db, None, target=Target("cpu", cores=6))
    (two,), (sixteen,) = add(db, 2.0, target=Target("cpu", cores=2)), add(db, 1.0, target=Target("cpu", cores=16))
    assert db.best(FUNC, "cpu:cores=5") is None
    assert [db.nearest(FUNC, f"cpu:cores={cores}") for cores in (2, 5, 9, 64)] == [two, two, sixteen, sixteen]


def test_a_batch_is_stored_whole_or_not_at_all(db):
    def interrupted():
        yield Trial(split(2).trace, 1.0)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        db.add(FUNC, CPU, interrupted())
    assert db.records() == []
    assert add(db, 1.0) == db.records()


def test_pruning_keeps_the_best_the_pinned_and_the_fastest(db):
    failed, lucky, fast, slow, winner, pinned = add(db, None, 1.0, 2.0, 3.0, 4.0, 5.0)
    elsewhere = add(db, 1.0, target=OTHER)
    db.add_comparison(FUNC, CPU, {slow.id: 3.0})
    db.add_comparison(FUNC, CPU, {lucky.id: 9.0, winner.id: 8.0})
    db.pin(pinned)

    def prune(**options):
        return [(p.workload.func, p.target, p.removed, p.kept) for p in db.prune(**options)]

    assert prune(keep=0, before=datetime(2000, 1, 1, tzinfo=UTC)) == prune(keep=0, target=OTHER) == []
    assert prune(keep=3, dry_run=True) == [(FUNC, CPU, 3, 3)]
    assert failed in db.records()
    assert prune(keep=0, failed_only=True) == [(FUNC, CPU, 1, 5)]
    assert prune(keep=3) == [(FUNC, CPU, 2, 3)]
    assert db.records() == [fast, winner, pinned, *elsewhere]
    assert prune(keep=0) == [(FUNC, CPU, 1, 2)]
    assert db.best(FUNC, CPU) == pinned
    db.unpin(FUNC, CPU)
    db.add_comparison(FUNC, CPU, {fast.id: 1.0})  # as a run would that began before the pruning
    assert db.best(FUNC, CPU) == winner


def test_reading_makes_no_tables(db, location, tmp_path):
    assert (db.records(), db.best(FUNC, CPU), db.nearest(FUNC, CPU), db.workloads()) == ([], None, None, [])
    assert (db.summary(), db.count(), db.prune(), db.unpin(FUNC), db.exists()) == ([], 0, [], None, False)
    assert list(tmp_path.iterdir()) == []


def test_foreign_tables_and_a_newer_version_are_refused_by_name(db, location):
    sql(location, "CREATE TABLE songs (title TEXT)")
    with pytest.raises(DatabaseError, match="not a sketchtune database") as foreign:
        add(db, 1.0)
    sql(location, "DROP TABLE songs")
    add(db, 1.0)
    sql(location, f"UPDATE {schema.version.name} SET version_num = '9999'")
    with pytest.raises(DatabaseError, match="newer sketchtune") as newer:
        Database(location)
    assert all(str(refusal.value).startswith(str(db)) for refusal in (foreign, newer))


def test_a_damaged_record_is_skipped_with_a_warning(db, location):
    damages = [("trace", "{"), ("trace", "[1]"), ("decisions", "7"), ("latency", 1e-99), ("created", -1e99)]
    *damaged, intact, _ = add(db, *[1.0] * len(damages), 2.0, 3.0)
    for record, (column, value) in zip(damaged, damages):
        sql(location, f"UPDATE records SET {column} = :value WHERE id = {record.id}", value=value)
    for first in (lambda: db.best(FUNC, CPU), lambda: db.records(limit=1)[0]):
        with pytest.warns(UserWarning, match="skipped damaged record") as warned:
            assert first() == intact
        assert sorted(int(str(warning.message).split()[3]) for warning in warned) == [r.id for r in damaged]


def test_a_best_record_that_does_not_replay_gives_way_to_the_next(db, location):
    damaged, intact, _ = add(db, 1.0, 2.0, 3.0)
    db.pin(damaged)
    trace = json.dumps(split(2).trace.as_json()).replace("null, 2", "null, 0")
    sql(location, f"UPDATE records SET trace = :trace WHERE id = {damaged.id}", trace=trace)
    with pytest.warns(UserWarning, match=f"damaged record {damaged.id}"):
        assert (db.best(FUNC, CPU), db.prune(keep=0)[0].removed, db.best(FUNC, CPU)) == (intact, 1, intact)


def test_the_migrations_make_the_schema(location):
    with connected(location) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", migrations.__path__[0])
        command.upgrade(config, "0001")
    with Database(location) as db:
        assert add(db, 1.0) == db.records()
    assert sql(location, f"SELECT * FROM {schema.version.name}") == [(schema.VERSION,)]
    with connected(location) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.version.name})
        assert compare_metadata(context, schema.metadata) == []


WRITERS = """
import multiprocessing, sys
from sketchtune import Database, Schedule, workloads
from sketchtune.database import Trial

def write(_):
    with Database(sys.argv[1]) as db:
        start.wait()
        for batch in range(3):
            (record, _) = db.add(func, "cpu", [Trial(Schedule(func).trace, 1.0)] * 2)
            db.add_comparison(func, "cpu", {record.id: db.best(func, "cpu").latency})
    assert "alembic" not in sys.modules

func, forking = workloads.get("NRM"), multiprocessing.get_context("fork")
start = forking.Barrier(4)
Database(sys.argv[1]).close()  # so that the driver is imported once
with forking.Pool(4) as pool:
    pool.map(write, range(4), chunksize=1)
"""


def test_four_processes_share_one_new_database_and_none_imports_alembic(location):
    subprocess.run([sys.executable, "-c", WRITERS, location], check=True, timeout=120)
    assert len(read(location)) == 4 * 3 * 2


@pytest.mark.parametrize("method", ["best", "nearest", "targets", "unpin", "records", "summary"])
def test_a_name_in_place_of_a_program_is_refused(method):
    with Database(None) as db:
        db.add(FUNC, CPU, [])
        with pytest.raises(Error, match="records are found by a PrimFunc, not by 'main'"):
            getattr(db, method)("main")
