"""Tuning, compiling and calling a model."""

import gc
import pickle
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from harness.onnx_cases import unscheduled
from sketchtune import Error
from sketchtune.database.record import Trial
from sketchtune.importers.onnx import read_onnx
from sketchtune.models.lower import lower
from sketchtune.models.memory import place
from sketchtune.models.model import Model
from sketchtune.models.values import Values
from sketchtune.runner.options import ColdWeights
from tests.models.graphs import Built, encoder, on_sampled_schedules
from tests.tensors import Tensor


def layers(folder, count, width=16):
    links = " ".join(f"p{n} = MatMul(v{n}, w{n})  v{n + 1} = Tanh(p{n})" for n in range(count))
    text = f"g (float[4, {width}] v0) => (float[4, {width}] y) {{ {links}  y = Softmax(v{count}) }}"
    return Built(folder, text, **{f"w{n}": (width, width) for n in range(count)})


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def compiled(built):
    return unscheduled(built.model)


def test_workloads_without_a_record_run_on_guesses_with_one_warning(built, tmp_path):
    database, larger = sketchtune.Database(None), encoder(tmp_path, length=16).model
    for func in (larger.workloads[1].func, built.model.workloads[0].func):
        database.add(func, "cpu", [Trial(sketchtune.design_space(func)[0].sample(0).trace, 1.0)])
    with pytest.warns(UserWarning, match="no working record of 6 workloads") as caught:
        guessed = built.model.compile(database=database)
    assert [warning.filename for warning in caught] == [__file__]
    assert {layer.origin for layer in guessed.profile()} == {"record", "neighbour", "estimate"}
    built.check(guessed)


def test_a_model_is_tuned_by_its_counts_and_compiled_from_its_records(tmp_path):
    built, database, seen = layers(tmp_path, 3), tmp_path / "model.db", []
    with pytest.raises(Error, match=r"(?s)no working record of matmul_tanh_4x16.*of softmax_4x16"):
        built.model.compile(database=database, strict=True)
    results = built.model.tune(trials=4, database=database, seed=0, progress=False, callback=seen.append)
    assert seen[-1].weights == (3, 1) and [r.kernel.func for r in results] == [w.func for w in built.model.workloads]
    compiled = built.model.compile(database=database, strict=True)
    built.check(compiled)
    assert [(layer.workload, layer.operators, layer.origin) for layer in compiled.profile()] == [
        *[("matmul_tanh_4x16", ("MatMul", "Tanh"), "record")] * 3,
        ("softmax_4x16", ("Softmax",), "record"),
    ]


def test_outputs_outlast_the_next_call_and_inputs_may_be_strided(built, compiled):
    inputs = built.inputs()
    kept = (first := compiled(**inputs)["y"]).copy()
    assert not np.array_equal(compiled(built.inputs(1))["y"], kept)
    assert_array_equal(first, kept)
    assert_array_equal(compiled({"ids": inputs["ids"].repeat(2, 1)[:, ::2]}, mask=inputs["mask"])["y"], kept)


def test_threads_can_call_one_model_at_once(tmp_path):
    built = layers(tmp_path, 8, 256)
    compiled, inputs = unscheduled(built.model), [built.inputs(seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        together = [outputs["y"] for outputs in pool.map(compiled, inputs)]
    assert_array_equal(together, [compiled(each)["y"] for each in inputs])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids, mask: ids, r"by name, not a bare ndarray; pass \{'ids': int64 \(1, 8\), 'mask'"),
        (lambda ids, mask: {"id": ids, "mask": mask}, "there is no input 'id', input 'ids' is missing"),
        (lambda ids, mask: {"ids": ids[0], "mask": mask}, r"ids has shape \(8,\)"),
        (lambda ids, mask: {"ids": ids, "mask": mask > 0}, "mask has dtype bool, not int64"),
        (lambda ids, mask: {"ids": ids.tolist(), "mask": mask}, "ids must be a NumPy array"),
        (
            lambda ids, mask: {"ids": ids * 5, "mask": mask},
            "into 'table' is out of bounds: it must be 0 to 4; correct the data in 'ids'",
        ),
    ],
)
def test_wrong_inputs_are_refused_by_name(built, compiled, change, message):
    with pytest.raises(Error, match=message):
        compiled(change(**built.inputs()))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, inputs: model(**inputs), r"not compiled yet; call what its \.compile"),
        (lambda model, inputs: pickle.dumps(model), r"pickle or save what its \.compile"),
        (lambda model, inputs: sketchtune.tune(model), r"not Model; a model has \.tune"),
        (lambda model, inputs: sketchtune.compile(model), r"not Model; a model has .* \.compile"),
        (lambda model, inputs: sketchtune.tune(model.workloads[0]), r"not Workload; pass its \.func"),
        (lambda model, inputs: model.tune(inputs=inputs["ids"]), "by name, not a bare ndarray"),
    ],
)
def test_a_model_in_the_wrong_place_is_shown_the_right_one(built, mistake, message):
    with pytest.raises(Error, match=message):
        mistake(built.model, built.inputs())


def test_activations_share_memory(tmp_path):
    model = layers(tmp_path, 12).model
    assert place(model._program("cpu"), Values(model.inputs), {}).most_bytes == 2 * (4 * 16 * 4)


def test_outputs_that_only_reshape_an_input_or_each_other_are_arrays_of_their_own(tmp_path):
    text = """g (float[2, 3] x, float[4] unused) => (float[1, 6] flat, float[2, 3] y, float[1, 6] z) {
        flat = Flatten<axis=0>(x)  y = Neg(x)  z = Flatten<axis=0>(y)
    }"""
    x = np.arange(6, dtype="float32").reshape(2, 3)
    x.flags.writeable = False
    with pytest.warns(UserWarning, match="no working record"):
        run = Built(tmp_path, text).model.compile(database=None)
    flat, y, z = run(x=x, unused=np.zeros(4, "float32")).values()
    assert np.array_equal(flat, [x.ravel()]) and np.array_equal(y, -x) and np.array_equal(z, -flat)
    assert not np.shares_memory(flat, x) and not np.shares_memory(y, z)


def test_equal_weights_are_kept_once(tmp_path):
    text = """g (float[8, 64] x) => (float[8, 64] y) {
        a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, twin)  d = Tanh(c)  e = MatMul(d, other)  y = Tanh(e)
    }"""
    w = np.random.default_rng(0).standard_normal((64, 64), "float32") / 8
    built = Built(tmp_path, text, w=w, twin=w, other=np.concatenate([w[:-1], -w[-1:]]))
    for run in (unscheduled(built.model), on_sampled_schedules(built.model)):
        assert len(run._sequence.parts().weights) == 2
        built.check(run)


def test_python_runs_while_a_model_does(tmp_path):
    """With a switch interval this long, the main thread gets a turn during the call only if the call gives it one."""
    built, interval, events = layers(tmp_path, 8, 1024), sys.getswitchinterval(), []
    compiled, inputs = unscheduled(built.model), built.inputs()
    compiled(inputs)

    def call():
        while not events and time.monotonic() < deadline:
            compiled(inputs)
        events.append("called")

    sys.setswitchinterval(60)
    try:
        deadline = time.monotonic() + 10
        (thread := Thread(target=call)).start()
        events.append("main")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["main", "called"]


def test_inputs_may_be_tensors_misaligned_or_in_the_other_spelling_of_int64(built, compiled):
    ids, mask = built.inputs().values()
    shifted = np.frombuffer(b"\0" + ids.tobytes(), "int64", offset=1).reshape(ids.shape)
    for other in (Tensor(ids), shifted, ids.astype(np.longlong), np.asfortranarray(ids), np.ma.array(ids)):
        assert_array_equal(compiled(ids=other, mask=mask)["y"], compiled(ids=ids, mask=mask)["y"])
    with pytest.raises(Error, match="ids has dtype >i8"):
        compiled(ids=ids.astype(">i8"), mask=mask)


def test_a_compiled_model_lets_go_of_the_weights_that_it_has_packed(tmp_path):
    text = "g (float[8, 512] x) => (float[8, 512] y) { y = MatMul(x, w) }"
    tracemalloc.start()
    try:
        model, database = Built(tmp_path, text, w=(512, 512)).model, sketchtune.Database(None)
        schedule = sketchtune.design_space(model.workloads[0].func)[0].sample(0)
        database.pin(sketchtune.measure(schedule, database=database))
        compiled = model.compile(database=database, strict=True)
        gc.collect()
        before, _ = tracemalloc.get_traced_memory()
        del model
        gc.collect()
        assert before - tracemalloc.get_traced_memory()[0] >= 512 * 512 * 4
    finally:
        tracemalloc.stop()
    assert compiled(x=np.ones((8, 512), np.float32))["y"].any()


def test_folding_a_batch_norm_does_not_hold_the_weights_twice(tmp_path):
    text = "g (float[8, 1024] x) => (float[] y) { a = Gemm(x, w)  y = BatchNormalization(a, s, s, s, s) }"
    graph = read_onnx(Built(tmp_path, text, w=(1024, 1024), s=np.ones(1024, "float32")).path)
    tracemalloc.start()
    model, (_, peak) = Model(graph), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [w.name for w in model.workloads] == ["gemm_8x1024"] and peak < graph.constants["w"]().nbytes / 4


def test_a_model_is_lowered_once_for_each_kind_of_target_even_one_that_only_a_cluster_has(tmp_path, monkeypatch):
    model, spy = layers(tmp_path, 1).model, Mock(wraps=lower)
    monkeypatch.setattr("sketchtune.models.model.lower", spy)
    monkeypatch.setattr("sketchtune.api.tune_many", lambda funcs, *_, **options: funcs)
    for target in ("cuda", "cuda:arch=sm_90", "llvm", sketchtune.Target("cpu", cores=1)):
        assert model.tune(target=target, cluster="unused") == [workload.func for workload in model.workloads]
    assert [call.args[1].kind for call in spy.call_args_list] == ["cuda"]


def test_layers_are_timed_with_cold_weights_and_meet_a_record_that_was_timed_warm(tmp_path):
    model, database = layers(tmp_path, 2, 64).model, sketchtune.Database(None)
    func = model.workloads[0].func
    lucky = database.add(func, "cpu", [Trial(sketchtune.design_space(func)[0].sample(0).trace, 1e-12)])[0]
    product, _ = model.tune(trials=4, database=database, seed=0, progress=False)
    assert {record.timing for record in database.records(func) if record.id != lucky.id} == {"model"}
    assert product.latency > 1e-9 and product.record.id == database.best(func, "cpu").id


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ColdWeights(3 * 16 * 16 * 4)),
        ({"cluster": "unused", "cold_cache": False}, ColdWeights(3 * 16 * 16 * 4)),
        ({"cold_cache": True}, True),
        ({"runner": print}, None),
        ({"target": "cuda"}, None),
    ],
)
def test_the_weights_of_all_layers_count_unless_the_timing_is_of_another_kind(tmp_path, monkeypatch, options, expected):
    monkeypatch.setattr("sketchtune.api.tune_many", lambda *_, **given: given.get("cold_cache"))
    assert layers(tmp_path, 3).model.tune(**options) == expected


def test_a_budget_that_does_not_reach_every_workload_is_only_a_warning(tmp_path):
    model = layers(tmp_path, 1).model
    with pytest.warns(UserWarning, match="before 1 of 2 workloads had a turn"):
        product, softmax = model.tune(trials=1, database=None, seed=0, progress=False)
    assert product.trials == 1 and softmax is None
    with pytest.raises(Error, match="leave out weights="):
        model.tune(weights=[1, 2])
