"""Kill real tuning runs, crowd them into one file, fill their disk and take their server away.

Each check is an assertion, so a table that is printed in full has passed them all. Needs Linux.
"""

import argparse
import os
import resource
import select
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

import sketchtune
from benchmarks.database import multiply
from benchmarks.table import print_head, print_row
from tests.database.samples import FORMATS
from tests.database.server import Server, programs

FUNC = sketchtune.workloads.get("GMM", m=48, n=48, k=48)
START_SECONDS = 5.0  # enough for a run to start and store its first batches
BATCH_SECONDS = 1.0
COMMIT_SECONDS, UPGRADE_SECONDS = 0.003, 0.03  # each is shorter than the transaction that the kill is to land in
OLD_RECORDS = 50_000  # in the database to upgrade, so that SQLite starts to write before it commits
WORKER_SECONDS = 5.0  # for orphans to notice, on a busy machine
PATIENCE = 120.0  # seconds, for what should take a few

TUNER = """
import sys, warnings
import sketchtune

warnings.filterwarnings("ignore", "timings are noisy")
func = sketchtune.workloads.get("GMM", m=48, n=48, k=48)
report = lambda progress: print(progress.trials, flush=True)
sketchtune.tune(func, database=sys.argv[1], trials=int(sys.argv[2]), progress=False, callback=report)
"""


class Kill(NamedTuple):
    reported: int  # trials
    half_written: bool  # it left a transaction to roll back
    outlived: float  # seconds until the last worker was gone


def kill_at_any_time(path, rng):
    return _kill(path, lambda tuner: time.sleep(rng.uniform(0, START_SECONDS)))


def kill_after_a_batch(path, rng):
    def moment(tuner):
        _wait_for_a_batch(tuner)
        time.sleep(rng.uniform(0, BATCH_SECONDS))

    return _kill(path, moment)


def kill_in_a_commit(path, rng):
    def moment(tuner):
        if path.exists():  # Otherwise the first commit, which makes the tables, is the one to hit.
            _wait_for_a_batch(tuner)
        _wait_for(_journal(path).exists, PATIENCE)
        time.sleep(rng.uniform(0, COMMIT_SECONDS))

    return _kill(path, moment)


def kill_in_an_upgrade(path, rng):
    def moment(tuner):
        _wait_for(_journal(path).exists, PATIENCE)
        time.sleep(rng.uniform(0, UPGRADE_SECONDS))

    shutil.copy(FORMATS / "0001.db", path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(multiply(OLD_RECORDS))
        connection.execute("UPDATE comparisons SET last_record_id = (SELECT max(id) FROM records)")
    kill = _kill(path, moment)
    with sketchtune.Database(path) as db:
        assert (db.count() - db.count(FUNC), db.summary()[0].id) == (6 + OLD_RECORDS, 2)
    return kill


def _kill(path, moment):
    """Start a run, `kill -9` it when `moment` returns, and check what is left."""
    before = 0
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as old:
        ours = "SELECT count(*) FROM records JOIN workloads w ON w.id = workload_id WHERE key = ?"
        (before,) = old.execute(ours, [FUNC.key]).fetchone()
    mark = uuid.uuid4().hex
    with _tuner(path, 10**6, mark) as tuner:
        try:
            moment(tuner)
            assert tuner.poll() is None, "the run ended by itself"
        finally:
            tuner.kill()
        tuner.wait()
        outlived = _wait_for(lambda: not _processes(mark), WORKER_SECONDS)
        kill = Kill(max(map(int, tuner.stdout), default=0), _journal(path).exists(), outlived)
    with sketchtune.Database(path) as db:
        stored = len(db.records(FUNC))
        assert stored == db.count(FUNC) >= before + kill.reported
        result = sketchtune.tune(FUNC, database=db, trials=2, progress=False)
        assert db.count(FUNC) == stored + result.trials > stored
    _check(result.kernel)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return kill


def crowd(path, processes, trials):
    """Tune into one new file from several processes at once."""
    tuners = [_tuner(path, trials, stderr=subprocess.PIPE) for _ in range(processes)]
    for tuner in tuners:
        reports, errors = tuner.communicate(timeout=5 * PATIENCE)
        assert (tuner.returncode, errors, int(reports.split()[-1])) == (0, b"", trials), errors
    with sketchtune.Database(path) as db:
        assert len(db.records()) == processes * trials
    _check(sketchtune.compile(FUNC, database=path, strict=True))
    return f"{processes * trials} records of {processes * trials}, no message"


def fill_the_disk(path):
    """After the first batch, no file may grow past the database's size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    return _stop(
        path,
        lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size, limits[1])),
        lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits),
    )


def lose_the_server(server):
    return _stop(server.url, server.stop, server.start)


def _stop(location, fail, mend):
    """The message that ends a run whose database fails after the first batch."""
    reported, stop = [], None

    def report(progress):
        if not reported:
            fail()
        reported.append(progress.trials)

    try:
        sketchtune.tune(FUNC, database=location, trials=200, seed=0, progress=False, callback=report)
    except sketchtune.Error as error:
        stop = error
    finally:
        if reported:
            mend()
    assert stop, "the run went on"
    assert stop.result, f"no result came with: {stop}"
    _check(stop.result.kernel)
    with sketchtune.Database(location) as db:
        assert len(db.records()) >= reported[-1] > 0
    return str(stop)


def _tuner(path, trials, mark="", **options):
    command = [sys.executable, "-c", TUNER, path, str(trials)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"FAULTS_MARK": mark}, **options)


def _processes(mark):
    """The run and its workers, which inherit its environment."""
    found = []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [environment.parent.name] * (mark.encode() in environment.read_bytes())
    return found


def _journal(path):
    return path.with_name(f"{path.name}-journal")


def _wait_for_a_batch(tuner):
    assert select.select([tuner.stdout], [], [], PATIENCE)[0], "the run reported nothing"


def _wait_for(condition, seconds):
    start = time.monotonic()
    while not condition():
        assert time.monotonic() < start + seconds, f"waited {seconds} seconds in vain"
        time.sleep(0.0005)
    return time.monotonic() - start


def _check(kernel):
    a, b = np.random.default_rng(0).standard_normal((2, 1, 48, 48), np.float32)
    np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)


def kills(folder, count, rng):
    """Ten at a time go into one file, the first of them while that is made."""
    ways = [kill_in_a_commit, kill_at_any_time, kill_after_a_batch, kill_in_an_upgrade, kill_at_any_time]
    found = {way: [] for way in ways}
    for number in range(count):
        way = ways[number % len(ways)]
        found[way].append(way(folder / ("old.db" if way is kill_in_an_upgrade else f"{number // 10}.db"), rng))
    print_head(["Moment", "Kills", "Left half written", "Trials reported, all kept", "Last worker gone after"])
    for way, done in found.items():
        if done:
            reported, half_written, outlived = zip(*done)
            moment = way.__name__.removeprefix("kill_").replace("_", " ")
            print_row([moment, len(done), sum(half_written), sum(reported), f"{max(outlived):.2f} s"])


def main():
    parts = ["kills", "crowd", "disk", "server"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if "server" in options.only and programs() is None:
        parser.error("no PostgreSQL server is installed; install one, or choose the other parts with --only")
    with tempfile.TemporaryDirectory() as folder:
        if "kills" in options.only:
            kills(Path(folder), options.kills, Random(options.seed))
        print()
        print_head(["Fault", "Outcome"])
        if "crowd" in options.only:
            print_row(["four processes, one new file", crowd(Path(folder, "crowd.db"), 4, 48)])
        if "disk" in options.only:
            print_row(["full disk", fill_the_disk(Path(folder, "full.db"))])
        if "server" in options.only:
            with Server() as server:
                print_row(["lost server", lose_the_server(server)])


if __name__ == "__main__":
    main()
