"""Timing a kernel on a ring of copies of its weights."""

from unittest.mock import Mock

import numpy as np
import pytest

from sketchtune import Schedule, Target, workloads
from sketchtune.builder import compile_func
from sketchtune.runner.bench import Bench
from sketchtune.runner.options import ColdWeights

SIDE = 32
WEIGHT_BYTES = SIDE * SIDE * 4
PLAIN = workloads.get("GMM", m=4, n=SIDE, k=SIDE)
FUNC = PLAIN.with_attr("layout_free_buffers", [1])


def checked(func, model_bytes, packs=False):
    """A bench, and a kernel that has passed its check."""
    sch, bench = Schedule(func), Bench(func, Target("cpu"), cold_cache=ColdWeights(model_bytes))
    if packs:
        sch.cache_read(sch.get_block("Z"), 1, "global")
    bench.prepare()
    kernel = bench.device.load(func, compile_func(sch.func, bench.target))
    assert bench.check(kernel, None).error is None and (kernel.packed.size > 0) == packs
    return bench, kernel


@pytest.mark.parametrize("packs", [False, True])
def test_each_call_reads_a_copy_of_the_weights_and_not_the_original(packs):
    bench, kernel = checked(FUNC, 3 * WEIGHT_BYTES, packs)
    data, weights, result = arrays = bench.checks[0].arrays
    expected, seconds = data @ weights, bench.ring.timer(kernel, arrays)
    weights.fill(0)
    kernel.packed.fill(0)
    for calls in (1, 1, 1, 5):
        result.fill(np.nan)
        seconds(calls)
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("model_bytes", "copies"), [(0, 1), (WEIGHT_BYTES, 1), (4 * WEIGHT_BYTES + 1, 5)])
def test_a_copy_is_read_again_only_after_as_many_bytes_as_the_model_has(model_bytes, copies):
    bench, kernel = checked(FUNC, model_bytes, packs=True)
    run = Mock(wraps=kernel.entry())
    kernel.entry = lambda: run
    seconds = bench.ring.timer(kernel, bench.checks[0].arrays)
    for calls in (1, 7, 2):
        seconds(calls)
    read = [call.args[1] for call in run.call_args_list]
    assert len(set(read)) == copies and read == read[:copies] * (10 // copies)


def test_a_layer_without_weights_is_timed_too():
    bench, kernel = checked(PLAIN, 1 << 20)
    assert bench.trial(kernel.compiled, None, None).latency > 0
