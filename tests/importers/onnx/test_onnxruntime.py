"""Fused and recurrent operators. `benchmarks/onnxruntime_results.py` writes the results that they are held to."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from harness.onnx_cases import unscheduled
from harness.onnxruntime_cases import CASES, grouped
from sketchtune import Error, from_onnx
from tests.models.graphs import on_sampled_schedules
from tests.models.ranged import evaluated

KEPT = np.load(Path(__file__).with_name("onnxruntime.npz"))
TOKENS, CACHE = ("batch", "length"), ("batch", 2, "past", 16)
NAMED = {"x0": (*TOKENS, 64), "x1": (*TOKENS, 32), "x2": (*TOKENS, 32), "x3": CACHE, "x4": CACHE, "x5": ("batch",)}
RANGES = {"batch": range(1, 3), "length": range(1, 5), "past": range(8)}


@pytest.fixture
def read(tmp_path):
    def read(case, named=None, ranges=None):
        onnx.save(case.model(named), tmp_path / "model.onnx")
        return from_onnx(tmp_path / "model.onnx", ranges)

    return read


def check(name, found):
    assert list(found) == list(filter(None, CASES[name].outputs))
    for output, array in found.items():
        np.testing.assert_allclose(array, KEPT[f"{name}: {output}"], atol=1e-5, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_what_onnx_runtime_does(read, name):
    check(name, evaluated(read(CASES[name]), CASES[name].arrays()))


def test_one_compiled_attention_serves_prompts_and_steps_and_only_full_caches(read):
    run = on_sampled_schedules(read(CASES["grouped step"], NAMED, RANGES))
    for name in ("grouped prompt", "grouped step", "grouped later prompt"):
        check(name, run(CASES[name].arrays()))
    padded = run(CASES["grouped prompt"].arrays() | {"x5": np.int32([2, 0])})
    np.testing.assert_allclose(padded["y"][:, 0], KEPT["grouped prompt: y"][:, 0], atol=1e-5)
    for lasts in ([3, 2], [4, 3]):
        with pytest.raises(Error, match="'x5'"):
            run(CASES["grouped step"].arrays() | {"x5": np.int32(lasts)})


def test_a_cache_that_may_be_cut_to_its_window_is_kept_whole(tmp_path):
    model = (case := CASES[name := "grouped window"]).model()
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    onnx.save(model, tmp_path / "model.onnx")
    check(name, evaluated(from_onnx(tmp_path / "model.onnx"), case.arrays()))


def test_a_recurrent_layer_takes_any_batch_and_steps_but_no_length_past_them(read):
    named = {"x0": ("steps", "batch", 2), "x4": ("batch",), "x5": (2, "batch", 5)}
    run = on_sampled_schedules(read(CASES["gru"], named, {"steps": range(1, 9), "batch": range(1, 6)}))
    check("gru", run(CASES["gru"].arrays()))
    with pytest.raises(Error, match="'x4'"):
        run(CASES["gru"].arrays() | {"x4": np.int32([4, 5, 2])})


def test_a_mask_is_tied_to_the_length_of_the_keys(read):
    named = {"x1": (2, "keys", 8), "x2": (2, "keys", 12), "x4": (2, "flags"), "x5": (1, 2, 3, "keys")}
    model = read(CASES["heads"], named, {"keys": range(1, 9), "flags": range(1, 9)})
    check("heads", evaluated(model, CASES["heads"].arrays()))


def test_a_position_past_its_table_is_an_error(read):
    run = unscheduled(read(CASES["rotary"]))
    with pytest.raises(Error, match="out of bounds"):
        run(CASES["rotary"].arrays() | {"x1": np.full((2, 3), 12)})
    with pytest.raises(Error, match="13 positions pass the end of a table of 12"):
        read(grouped(1, 12, 1, (12, 8), (12, 8), do_rotary=1))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (grouped(1, 1, 1, *[None] * 7, (16,), (16,)), "the input q_norm_weight is not supported"),
        (grouped(1, 1, 1, qk_output=1), "qk_output=1 is not supported"),
        (grouped(1, 1, 1, kv_cache_bit_width=8), "the attribute 'kv_cache_bit_width' is not supported"),
        (grouped(1, 1, 1, outputs="y keys values scores"), "only its first 3 outputs"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(read, case, words):
    with pytest.raises(Error, match=words):
        read(case)
