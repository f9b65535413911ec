import json
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

import sketchtune
from sketchtune import Database
from tests.records import DOUBLE, GMM, SMALL


def test_several_workloads_share_a_budget_and_are_listed_in_order(cli):
    options = (
        "--weights=1,2.5",
        "--name==x",
        "--name=y",
        "--trials=20",
        "--layout-free=0",
        "--cold-cache",
        "--db=own.db",
    )
    started = time.monotonic()
    rows = json.loads(cli("tune", "ops.py:double", SMALL, *options, "-q", "--format=json"))
    assert 0 < sum(record.spent for record in Database("own.db").records()) < time.monotonic() - started
    marked = [func.with_attr("layout_free_buffers", [0]) for func in (DOUBLE, GMM)]
    assert [(row["workload"], row["key"]) for row in rows] == [("=x", marked[0].key), ("y", marked[1].key)]
    assert [record.timing for record in Database("own.db").records()] == ["cold"] * 20
    assert "1x16x16* 1x16x16 " in cli("best", SMALL, "--db=own.db")


def test_sketches_prints_each_with_its_sites_and_size(cli):
    space = sketchtune.design_space(GMM, "cpu", "classic")
    rows = json.loads(cli("sketches", SMALL, "--rules=classic", "--format=json"))
    assert [(row["size"], len(row["sites"])) for row in rows] == [(s.size, len(s.sites)) for s in space]
    assert "site 1: SamplePerfectTile, choices: 35\n" in cli("sketches", SMALL, "--rules=classic")


def test_an_interrupt_inside_generated_code_exits_130_too(tmp_path):
    (tmp_path / "interrupted.py").write_text(
        "from sketchtune.cli import app, main\napp.run = lambda: exec('raise KeyboardInterrupt')\nmain()"
    )
    assert subprocess.run([sys.executable, "-m", "interrupted"], cwd=tmp_path).returncode == 130


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_records_shows_the_best_and_exits_130(tmp_path, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "sketchtune", "tune", SMALL, "--time-limit=60", "--format=json"]
    db = Database(tmp_path / "sketchtune.db")
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits it as ignored.
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=heed, **pipes) as process:
        try:
            # A batch is stored before it is reported, so a record alone does not mean that progress has been shown.
            assert any("GMM" in line for line in process.stderr)
            deadline = time.monotonic() + 60
            while process.poll() is None and not db.best(GMM) and time.monotonic() < deadline:
                time.sleep(0.2)
            process.send_signal(number)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert json.loads(out)[0]["id"] == db.best(GMM).id
    assert process.returncode == 130
    assert "Traceback" not in err
