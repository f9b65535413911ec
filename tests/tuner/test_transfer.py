import subprocess
import sys

import numpy as np
import pytest

import sketchtune
from sketchtune import Database, Error, Schedule, Target, workloads
from sketchtune.database import Trial
from sketchtune.target.cpu import CPU_ARCHS
from sketchtune.target.host import host_archs
from sketchtune.tuner import guesser
from sketchtune.tuner.neighbours import hints, nearest
from tests.programs import inputs_of, matmul, row_sums

pytestmark = pytest.mark.usefixtures("brief")

HERE = Target("cpu")
ELSEWHERE = Target("cpu", model="another")
IMPORTS = """
import sys, sketchtune
kernel = sketchtune.compile(sketchtune.parse(sys.argv[1]), database=sys.argv[2])
print(kernel.origin, *{"alembic", "xgboost"} & sys.modules.keys())
"""


@pytest.fixture
def brief(monkeypatch):
    for stage in ("ESTIMATING", "BUILDING", "RACING"):
        monkeypatch.setattr(guesser, stage, 0.05)


def store(db, func, target=HERE, name=None, latencies=(1e-3,)):
    sketch = sketchtune.design_space(func, target)[0]
    return db.add(func, target, [Trial(sketch.sample(n).trace, t) for n, t in enumerate(latencies)], name)


def test_the_nearest_are_of_the_same_kind_and_those_tuned_here_come_first():
    with Database(None) as db:
        for n in (16, 60, 200):
            store(db, matmul(n, n, n), name=f"here {n}", latencies=(2e-3, 1e-3))
        store(db, matmul(60, 60, 60), ELSEWHERE)
        store(db, matmul(64, 64, 64))
        store(db, matmul(65, 64, 64), latencies=[None])
        store(db, row_sums(64, 64))
        found = [(r.workload.name, r.target == HERE, r.latency) for r in hints(db, matmul(64, 64, 64), HERE)]
    best = [("here 60", True, 1e-3), ("here 60", False, 1e-3), ("here 200", True, 1e-3), ("here 16", True, 1e-3)]
    assert found == best + [(f"here {n}", True, 2e-3) for n in (60, 200, 16)]


def test_the_nearest_of_many_are_found():
    with Database(None) as db:
        for n in range(10, 26):
            db.add(func := matmul(n, 8, 8), HERE, [Trial(Schedule(func).trace, 1.0)], str(n))
        for find in (hints, nearest):
            assert [record.workload.name for record in find(db, matmul(20, 8, 9), HERE)][:3] == ["20", "21", "19"]


def compiled(func, **options):
    with pytest.warns(UserWarning) as caught:
        kernel = sketchtune.compile(func, **options)
    (warning,) = caught
    assert warning.filename == __file__
    return kernel, str(warning.message)


def test_with_no_database_the_estimate_gives_a_right_kernel_and_no_file(tmp_path):
    kernel, warning = compiled(func := matmul(37, 50, 29, relu=True), database=tmp_path / "none.db")
    a, b = inputs_of(func)
    np.testing.assert_array_equal(kernel(a, b), np.maximum(a @ b, 0))
    assert kernel.origin == "estimate" and "tuning finds a faster one" in warning and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("tuned", "target"), [(workloads.get("GMM"), HERE), (matmul(37, 50, 29), ELSEWHERE)])
def test_another_size_or_processor_is_a_neighbour_and_nothing_is_stored(tuned, target):
    with Database(None) as db:
        records = store(db, tuned, target, "known")
        kernel, warning = compiled(func := matmul(37, 50, 29), database=db)
        assert db.records() == records
    a, b = inputs_of(func)
    np.testing.assert_array_equal(kernel(a, b), a @ b)
    assert kernel.origin == "neighbour" and "known" in warning


def test_a_guess_that_computes_something_else_is_never_delivered(monkeypatch):
    build = guesser.compile_func
    monkeypatch.setattr(guesser, "compile_func", lambda func, target: build(matmul(relu=True), target))
    with pytest.raises(Error, match="mismatch"):
        sketchtune.compile(matmul(), database=None)


def test_targets_that_cannot_run_here_get_a_kernel_and_are_told_what_was_checked():
    foreign = next(arch for arch in CPU_ARCHS if arch not in host_archs())
    kernel, warning = compiled(matmul(), target=Target("cpu", arch=foreign), database=None)
    assert kernel.target.arch == foreign and "checked as built for this machine" in warning
    kernel, warning = compiled(matmul(64, 64, 64), target="cuda:arch=sm_70", database=None)
    assert "__global__" in kernel.source and "has not been run" in warning


def test_strict_names_the_targets_with_records_and_the_nearest_workloads():
    with Database(None) as db:
        store(db, matmul(), ELSEWHERE)
        store(db, matmul(16, 16, 16), name="square")
        with pytest.raises(Error, match=r"(?s)tune it.*cpu/another/.*square \(16x16, 16x16, 16x16\)"):
            sketchtune.compile(matmul(), database=db, strict=True)


@pytest.mark.parametrize(("func", "origin"), [(matmul(), "record"), (row_sums(), "estimate")])
def test_compile_imports_nothing_that_only_tuning_needs(tmp_path, func, origin):
    with Database(tmp_path / "t.db") as db:
        store(db, matmul())
    done = subprocess.run([sys.executable, "-c", IMPORTS, func.script(), tmp_path / "t.db"], capture_output=True)
    assert done.stdout.decode().split() == [origin], done.stderr


@pytest.mark.parametrize("location", [None, "new.db", "no folder/new.db"])
def test_a_database_that_does_not_exist_is_named_as_ever(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Database(location) as db:
        assert compiled(matmul(0, 1, 1), database=location)[1] == compiled(matmul(0, 1, 1), database=db)[1]
    assert not list(tmp_path.iterdir())


def test_a_guess_without_a_database_does_not_import_sqlalchemy(tmp_path):
    script = IMPORTS + 'print("sqlalchemy" in sys.modules)'
    done = subprocess.run([sys.executable, "-c", script, row_sums().script(), tmp_path / "t.db"], capture_output=True)
    assert done.stdout.decode().split() == ["estimate", "False"], done.stderr


def test_a_program_with_nothing_to_compute_gets_a_kernel():
    kernel, _ = compiled(func := matmul(0, 1, 1), database=None)
    assert kernel(*inputs_of(func)).shape == (0, 1)
