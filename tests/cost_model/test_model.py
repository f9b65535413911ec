import gzip
import subprocess
import sys
from random import Random

import numpy as np
import pytest
import xgboost

from sketchtune import Schedule, Target, design_space, parse, workloads
from sketchtune.cost_model import CostModel, extract
from sketchtune.cost_model.boosting import Trees
from sketchtune.cost_model.features import extract_all, nests_of
from sketchtune.cost_model.model import PRETRAINED
from sketchtune.tuner.candidate import Recipe
from sketchtune.tuner.makers import Maker
from tests.programs import matmul, two_stages

TARGET = Target("cpu", arch="x86-64-v3", cores=4, l1_bytes=1 << 15, l2_bytes=1 << 19, l3_bytes=1 << 24)


def test_the_estimate_ranks_vectors_register_tiles_and_threads():
    sch, stages = Schedule(matmul(384, 384, 384)), []
    i, j, k = sch.get_loops("C")
    stages.append(sch.func)
    (i0, i1), (j0, j1) = sch.split(i, [None, 6]), sch.split(j, [None, 16])
    sch.reorder(j0, i0, k, i1, j1)
    for mark, loop in ((sch.vectorize, j1), (sch.unroll, i1), (sch.parallel, j0)):
        mark(loop)
        stages.append(sch.func)
    times = CostModel(TARGET).predict([extract(func, TARGET) for func in stages])
    assert (times[1:] < 0.8 * times[:-1]).all()


def test_the_model_learns_what_the_estimate_misses():
    (sketch,) = design_space(workloads.get("GMM"), TARGET)
    candidates = list(filter(None, Maker().make([Recipe(sketch, {}, at_random=True)] * 200, Random(0))))[:160]
    features, model = [candidate.features for candidate in candidates], CostModel(TARGET)
    # A machine on which a sum is far dearer than the model thinks if over two of its steps are unrolled.
    truth = model.predict(features) * [1 if c.decisions["sum0/unroll"] <= 2 else 3 for c in candidates]

    def error():
        return np.median(np.abs(np.log(model.predict(features[120:]) / truth[120:])))

    before = error()
    for sample, latency in zip(features[:120], truth):
        model.learn(sample, latency)
    assert error() < 0.3 < before


def test_the_shipped_trees_are_small_fit_the_features_and_need_no_import_of_xgboost():
    assert PRETRAINED["cpu"].stat().st_size < 2_000_000
    program = """
import sys, sketchtune
from sketchtune.cost_model import CostModel, extract
target = sketchtune.Target()
features = [extract(sketchtune.workloads.get("GMM"), target)]
assert CostModel(target).predict(features) != CostModel(target, pretrained=False).predict(features)
assert "xgboost" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    saved = xgboost.Booster(model_file=bytearray(gzip.decompress(PRETRAINED["cpu"].read_bytes())))
    rows = extract(workloads.get("GMM"), TARGET).rows
    assert saved.num_features() == rows.shape[1]
    np.testing.assert_allclose(Trees.from_bytes(bytes(saved.save_raw())).predict(rows), saved.inplace_predict(rows))


@pytest.mark.parametrize("name", ["GMM", "CBR", "DEP", "SFM"])
def test_a_plan_is_estimated_as_the_schedule_that_it_gives(name):
    sketches, rng = design_space(workloads.get(name), TARGET), Random(0)
    candidates = Maker().make([Recipe(sketch, {}, at_random=True) for sketch in sketches if sketch.planners] * 8, rng)
    ratios = [c.features.seconds.sum() / extract(c.schedule.func, TARGET).seconds.sum() for c in candidates if c]
    assert np.median(np.abs(np.log(ratios))) < 0.15


def test_a_multiplication_and_its_addition_are_one_instruction_whatever_axes_of_one_point_there_are():
    (sketch,) = design_space(workloads.get("TBG"), TARGET)
    (planner,), (plan,) = sketch.planners.values(), sketch.plan({})[0]
    assert [sorted(names) for names in planner.nests(plan)[0].work.varying.values()] == [["add", "mul"]]


def test_a_nest_has_the_same_features_in_any_batch():
    nests = [nest for name in ("GMM", "C3D", "STENCIL") for _, nest in nests_of(workloads.get(name), TARGET)]
    for nest, together in zip(nests, extract_all([[nest] for nest in nests], TARGET)):
        (alone,) = extract_all([[nest]], TARGET)
        np.testing.assert_array_equal(alone.rows, together.rows)


def test_a_guard_that_loads_has_finite_features():
    text = two_stages(8).script().replace("C[v_i] =", "T.where(A[i] < 3)\n            C[v_i] =")
    assert np.isfinite(extract(parse(text), TARGET).rows).all()


@pytest.mark.parametrize("func", [parse("def f():\n    T.evaluate(0)"), matmul(0, 1, 1)], ids=["no store", "no rows"])
def test_a_program_that_stores_nothing_has_a_time_too(func):
    (seconds,) = CostModel(TARGET).predict([extract(func, TARGET)])
    assert 0 < seconds < 1e-6


def test_a_loop_whose_extent_is_only_a_huge_bound_has_finite_features():
    func = parse(f"""
def f(length: T.Buffer((64,), "int32"), A: T.Buffer((64,))):
    for i, p, q in T.grid(64, {2**31 - 1}, {2**31 - 1}):
        if p < length[i] and q < length[i]:
            A[i] = A[i] * 0.5
""")
    features = extract(func, TARGET)
    assert np.isfinite(features.rows).all() and np.isfinite(CostModel(TARGET).predict([features])).all()


def test_a_prediction_does_not_depend_on_what_was_asked_before(monkeypatch):
    monkeypatch.setattr("sketchtune.cost_model.model.KEPT_ANSWERS", 4)
    features, model = [extract(workloads.get(name), TARGET) for name in ("GMM", "SFM", "CBR", "SFM")], CostModel(TARGET)
    fresh = [CostModel(TARGET).predict([own])[0] for own in features]
    for start in (3, 1, 0, 2):
        np.testing.assert_allclose(model.predict(features[start:]), fresh[start:])
