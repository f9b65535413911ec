import io
import json
import sys
from pathlib import Path

from sketchtune import Database
from tests.records import GMM


def contents(path):
    return sorted((r.uid, r.workload.name, r.latency, r.pinned) for r in Database(path).records())


def test_merging_twice_adds_nothing(cli):
    assert "11 records" in cli("db", "merge", "sketchtune.db", "--db=all.db")
    assert " 0 records" in cli("db", "merge", "sketchtune.db", "--db=all.db")
    assert contents("all.db") == contents("sketchtune.db")


def test_a_dump_loads_from_a_file_or_a_pipe(cli, monkeypatch):
    cli("pin", "1")
    assert "11 records" in cli("db", "dump", "records.jsonl")
    assert "11 records" in cli("db", "load", "records.jsonl", "--db=file.db")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(cli("db", "dump").encode())))
    cli("db", "load", "-", "--db=pipe.db")
    assert contents("file.db") == contents("pipe.db") == contents("sketchtune.db")


def test_prune_removes_what_its_dry_run_lists(cli):
    words = "db", "prune", "gmm", "--keep=1", "--format=json"
    planned = json.loads(cli(*words, "--dry-run"))
    assert [(row["key"], row["removed"], row["kept"]) for row in planned] == [(GMM.key, 2, 1)]
    assert len(contents("sketchtune.db")) == 11
    assert json.loads(cli(*words)) == planned
    assert [record.id for record in Database().records()] == [2, *range(4, 12)]


def test_import_measures_a_log_of_tvms_and_lists_each_workloads_best(cli):
    log = str(Path(__file__).parents[1] / "importers/tvm/logs/0.27")
    rows = json.loads(cli("db", "import", log, "--db", "new.db", "--best", "1", "--format", "json"))
    assert [row["workload"] for row in rows] == ["C", "T_softmax_norm"]
    assert "no record of" in cli("db", "import", log, "--target", "nvidia/nvidia-a100")
