import os
import subprocess
import sys

import pytest

from sketchtune.database import store
from tests.records import GMM, SMALL


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["tune", "GEMM"], ["unknown workload 'GEMM'", "C2D", "double"]),
        (["tune", "gmm:m=big"], ["'m=big'"]),
        (["tune", "gmm:q=1"], ["'q'", "m=128"]),
        (["tune", "missing.py:f"], ["cannot read missing.py"]),
        (["tune", "ops.py"], ["double", "nothing"]),
        (["tune", "GMM", "--target=tpu"], ["'tpu'", "cpu"]),
        (["tune", "GMM", "--db=ops.py"], ["ops.py is not a sketchtune database"]),
        (["tune", "GMM", "SFM", "--weights=1;2"], ["'1;2'", "3,1,1"]),
        (["tune", "GMM", "SFM", "--weights=1"], ["weights"]),
        (["tune", "GMM", "SFM", "--name=one"], ["names"]),
        (["tune", "ops.py:double", "--layout-free=B"], ["'B'", "A (0)"]),
        (["sketches", "GMM", "--rules=modern"], ["modern", "classic"]),
        (["sketches", "unknown", "--db=missing.db"], ["unknown workload"]),
        *(
            ([*words.split(), "--db=missing.db"], ["no records in", "missing.db"])
            for words in ("best", "records", "show", "report", "pin 1", "unpin", "export -ok.o", "db dump", "db prune")
        ),
        (["best", "--target=tpu"], ["'tpu'"]),
        (["records", "SFM"], ["no workload 'SFM'", "double"]),
        (["show", "GMM"], ["name one workload", GMM.key[:8]]),
        (["show", SMALL, "--target=cuda"], ["no working record for cuda", "--record 2"]),
        (["show", "--record=99"], ["no record 99"]),
        (["show", "--record=7", "--part=llvm"], ["--part cuda"]),
        (["pin", "6"], ["record 6 failed"]),
        (["unpin", SMALL], ["not pinned"]),
        (["export", "--record=6", "-o", "kernel.o"], ["record 6 failed"]),
        (["export", SMALL, "-o", "kernel.exe"], [".so"]),
        (["report", "-o", "sketchtune.db"], ["sketchtune.db", "database"]),
        (["report", "-o", "missing/report.html"], ["missing/report.html"]),
        (["db", "dump", "./sketchtune.db"], ["sketchtune.db", "database"]),
        (["db", "merge", "missing.db", "--db=new.db"], ["missing.db"]),
        (["db", "load", "ops.py"], ["line 2"]),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(cli, folder, words, expected):
    before = files(folder)
    message = cli(*words)
    assert message.startswith("error: ")
    assert [part for part in expected if part not in message] == []
    assert files(folder) == before


@pytest.mark.parametrize("url", ["tape://me:s3cret@host/db", "tape://me:s3c/r@et@host", "tape://host?password=s3cret"])
@pytest.mark.parametrize(
    "line", ["{}", "best {}", "best --db={}", "pin 1 {}", "best --format {}", "tune {}", "db merge {}", "db load {}"]
)
def test_a_password_is_never_printed(cli, url, line):
    message = cli(*line.format(url).split())
    assert "tape:" in message and "s3c" not in message


@pytest.mark.parametrize("line", ["best --db={}", "db load - --db {}", "db merge {}"])
def test_the_database_still_gets_the_url_as_it_was_typed(cli, monkeypatch, line):
    url, opened, open_storage = "tape://me:s3cret@host/db", [], store.open_storage
    monkeypatch.setattr(store, "open_storage", lambda at, **how: opened.append(at) or open_storage(at, **how))
    cli(*line.format(url).split())
    assert opened[-1] == url


@pytest.mark.parametrize("words", [["best"], ["db", "dump"]])
def test_a_closed_pipe_ends_a_command_quietly(folder, words):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "sketchtune", *words], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
