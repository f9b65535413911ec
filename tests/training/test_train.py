from random import Random

import numpy as np
import pytest

from sketchtune import Database, Target, design_space
from sketchtune.cost_model import CostModel, extract
from sketchtune.cost_model.model import PRETRAINED
from sketchtune.database import Trial
from tests.programs import two_stages
from training import train

H100 = Target("cuda", arch="sm_90")


def test_a_gpus_records_train_the_trees_that_its_cost_model_then_starts_from(tmp_path, monkeypatch):
    monkeypatch.setitem(PRETRAINED, "cuda", tmp_path / "cuda.ubj.gz")
    monkeypatch.setattr(train, "ROUNDS", 100)
    monkeypatch.setitem(train.PARAMETERS, "min_child_weight", 0.1)  # for so few samples
    with Database(path := tmp_path / "gpu.db") as db:
        for size in range(1 << 20, 1 << 22, 1 << 18):
            sketch = design_space(two_stages(size), H100)[0]
            pair = [sketch.candidate(Random(0), {"stream.lanes": lanes}) for lanes in (1, 4)]
            # Times that contradict the estimate, which prefers vectors.
            db.add(sketch.func, H100, [Trial(sch.trace, time) for sch, time in zip(pair, (1e-5, 1e-4))])
    features = [extract(sch.func, H100) for sch in pair]
    assert np.argmin(CostModel(H100).predict(features)) == 1
    train.main([str(path), "--cuda"])
    assert np.argmin(CostModel(H100).predict(features)) == 0


def test_nothing_is_trained_on_a_database_without_a_gpus_records(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train.main([str(tmp_path / "empty.db"), "--cuda"])
    assert "the times of 0 programs" in capsys.readouterr().err
