"""A record of an older code generator is checked before its kernel is delivered."""

import numpy as np
import pytest

import sketchtune
from sketchtune import Database, Schedule, Target, te
from sketchtune.builder import VERSION
from sketchtune.database.record import Trial
from sketchtune.runner.quick import QuickCheck

CPU = Target("cpu")
X = te.placeholder((64,), name="X")
FUNC = te.create_prim_func([X, te.compute((64,), lambda i: X[i] * 3, name="Y")])


def split(factor):
    sch = Schedule(FUNC)
    sch.split(sch.get_loops("Y")[0], [None, factor])
    return sch.trace


@pytest.fixture
def database(tmp_path, monkeypatch, cache_folder):
    """Its best record is one that today's code generator gets wrong."""
    wrong = te.create_prim_func([X, te.compute((64,), lambda i: X[i] * 4, name="Y")])

    def compile_func(func, target):
        return sketchtune.builder.compile_func(wrong if func.root.body[0].extent == 32 else func, target)

    monkeypatch.setattr("sketchtune.tuner.vetting.compile_func", compile_func)
    with Database(tmp_path / "old.db") as db:
        db.add(FUNC, CPU, [Trial(split(2), 1e-9, codegen=VERSION - 1), Trial(split(4), 2e-9, codegen=VERSION - 1)])
        yield db


def test_one_that_now_fails_is_passed_over_and_stays(database):
    before = database.records()
    with pytest.warns(UserWarning, match="record 1 is of an older release, and is passed over: mismatch"):
        kernel = sketchtune.compile(FUNC, database=database, strict=True)
    assert kernel.origin == "record" and (kernel(np.ones(64, "float32")) == 3).all()
    assert database.records() == before


def test_tuning_does_not_deliver_a_pinned_one_that_fails(database, monkeypatch):
    database.pin(1)
    monkeypatch.setattr("sketchtune.runner.local.LocalRunner.compiled", lambda self, trace: None)
    with pytest.warns(UserWarning, match="record 1 .* passed over"):
        result = sketchtune.tune(FUNC, trials=1, database=database, progress=False)
    assert result.record.id != 1 and (result.kernel(np.ones(64, "float32")) == 3).all()


@pytest.mark.filterwarnings("error")
def test_one_that_passes_is_checked_once_and_a_new_one_never(database, monkeypatch):
    checked, mistake = [], QuickCheck.mistake
    monkeypatch.setattr(QuickCheck, "mistake", lambda *args: checked.append(1) or mistake(*args))
    database.pin(2)
    for _ in range(2):
        sketchtune.compile(FUNC, database=database, strict=True)
    database.pin(*database.add(FUNC, CPU, [Trial(split(8), 1e-9, codegen=VERSION)]))
    sketchtune.compile(FUNC, database=database, strict=True)
    assert checked == [1]
