"""Calling a model that is compiled for ranges of sizes."""

import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from harness.onnx_cases import unscheduled
from sketchtune import Error
from sketchtune.ir import ops
from sketchtune.ir.index import Size, Symbolic
from sketchtune.ir.polynomials import evaluated
from sketchtune.ir.sizes import size_of
from sketchtune.ir.tensor_type import TensorType
from sketchtune.models import memory
from sketchtune.models.values import Values
from sketchtune.runtime.model.host import HostSequence
from sketchtune.runtime.model.plan import Parts, Plan, Port
from tests.models.graphs import Built, attention, on_sampled_schedules


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return attention(tmp_path_factory.mktemp("attention"))


@pytest.fixture(scope="module")
def compiled(built):
    return on_sampled_schedules(built.model)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_one_model_serves_every_size_in_any_order(built, compiled):
    for batch, length in ((4, 40), (1, 1), (3, 7), (1, 40), (4, 1), (2, 33), (3, 7)):
        built.check(compiled, batch=batch, length=length)


def test_threads_can_call_it_at_different_sizes_at_once(built, compiled):
    inputs = [built.inputs(n, batch=1 + n % 4, length=40 - n) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for given, outputs in zip(inputs, list(pool.map(compiled, inputs))):
            assert_array_equal(outputs["y"], compiled(given)["y"], strict=True)


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ((2, 41), (2, 41), r"input ids has shape \(2, 41\), .* length in range\(1, 41\)"),
        ((0, 5), (0, 5), r"input ids has shape \(0, 5\), .* batch in range\(1, 5\)"),
        ((2, 5), (2, 6), r"input mask has shape \(2, 6\), .* length is 5 since input ids has shape \(2, 5\)"),
        ((2, 5), (10,), r"input mask has shape \(10,\), .* \(batch, length\)"),
    ],
)
def test_a_size_out_of_range_or_in_dispute_is_refused_by_name(compiled, ids, mask, message):
    for run in (compiled, pickle.loads(pickle.dumps(compiled))):
        with pytest.raises(Error, match=message):
            run(ids=np.zeros(ids, "int64"), mask=np.zeros(mask, "float32"))


def test_a_range_may_have_a_step_and_start_at_zero(tmp_path):
    built = Built(tmp_path, "g (float[n] x) => (float[] y) { y = Concat<axis=0>(x, x) }", shapes={"n": range(0, 13, 4)})
    compiled = unscheduled(built.model)
    for x in (np.arange(n, dtype="float32") for n in range(17)):
        if len(x) in (0, 4, 8, 12):
            assert_array_equal(compiled(x=x)["y"], np.tile(x, 2), strict=True)
        else:
            with pytest.raises(Error, match=rf"input x has shape \({len(x)},\)"):
                compiled(x=x)


def test_a_profile_completes_the_inputs_that_it_is_given_and_counts_the_work_at_their_sizes(compiled, tmp_path):
    assert all(layer.latency > 0 for layer in compiled.profile({"mask": np.zeros((2, 5), "float32")}))
    text = "g (float[n, 8] x) => (float[] y) { y = MatMul(x, w) }"
    run = unscheduled(Built(tmp_path, text, shapes={"n": range(1, 101)}, w=(8, 4)).model)
    given = None, {"x": np.ones((3, 8), "float32")}
    assert [layer.flops for inputs in given for layer in run.profile(inputs)] == [2 * 100 * 8 * 4, 2 * 3 * 8 * 4]


def test_a_saved_model_keeps_its_ranges_also_when_it_is_built_again(built, compiled, tmp_path, monkeypatch):
    compiled.save(tmp_path / "attention.st")
    loaded = sketchtune.load(tmp_path / "attention.st")
    assert repr((loaded.inputs, loaded.outputs)) == repr((built.model.inputs, built.model.outputs))
    monkeypatch.setattr("sketchtune.runtime.model.compiled.has_instructions", lambda check: False)
    for run, length in product((loaded, sketchtune.load(tmp_path / "attention.st")), (1, 13, 40)):
        built.check(run, batch=3, length=length)


def test_activations_that_live_together_never_overlap_and_shrink_with_the_sizes(built):
    program, values = built.model._program("cpu"), Values(built.model.inputs)
    workspaces = {step: 200 * (n % 3) for n, step in enumerate(program.steps)}
    block, lives = memory.place(program, values, workspaces), memory._lifetimes(program)
    plan, totals = Plan(values.sizes, values.definitions, *[()] * 6), {}
    for batch, length in product(range(1, 5), range(1, 41)):
        found, sizes, spans = plan.evaluate([batch, length]), {"batch": batch, "length": length}, {}
        for buffer, offset in block.offsets.items():
            shape = [evaluated(n, {v: sizes[v.name] for v in n.vars}) for n in map(size_of, buffer.shape)]
            spans[buffer] = found[offset], found[offset] + np.prod(shape) * buffer.itemsize
            first, last = lives[buffer]
            assert found[offset] >= max(workspaces[step] for step in program.steps[first : last + 1])
        for a, b in combinations(spans, 2):
            if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
                assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]
        totals[batch, length] = found[block.nbytes]
        assert max(end for _, end in spans.values()) <= totals[batch, length] <= block.most_bytes
    assert totals[1, 1] * 20 < totals[4, 40]


def test_the_workspace_shares_the_block_unless_a_kernel_needs_more_than_was_left_free(compiled):
    plan, needs = compiled._sequence.plan, [code.scratch_bytes for code in compiled._sequence.codes]
    assert max(needs) > 0
    assert plan.workspace(needs) == (0, max(plan.most_activation_bytes, *needs))
    start, nbytes = plan.workspace([need + 1 for need in needs])
    assert (start, nbytes) == (plan.most_activation_bytes, plan.most_activation_bytes + max(needs) + 1)


def test_a_small_call_does_not_pay_for_the_upper_end(tmp_path):
    text = "g (float[n, 256] x) => (float[] y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, w) }"
    built = Built(tmp_path, text, shapes={"n": range(1, 1 << 21)}, w=(256, 256))
    compiled, inputs = unscheduled(built.model), built.inputs(n=3)
    before = resident_bytes()
    compiled(inputs)
    assert resident_bytes() - before < 16 << 20  # of 4 GiB
    built.check(compiled, n=3)


def test_a_thousand_calls_at_random_shapes_leave_nothing_behind(built, compiled):
    rng = random.Random(0)
    inputs = [built.inputs(batch=rng.randint(1, 4), length=rng.randint(1, 40)) for _ in range(1000)]
    for given in inputs[::10]:
        given["ids"][0, 0] = 5  # A call that fails must not leak either.
    compiled(built.inputs(batch=4, length=40))
    failures = 0
    tracemalloc.start()
    try:
        for given in inputs:
            try:
                compiled(given)
            except Error:
                failures += 1
        assert tracemalloc.get_traced_memory()[0] < 5000 and failures == 100
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(20))
def test_the_native_loop_computes_expressions_of_sizes_as_the_index_algebra_does(seed):
    rng, a, b = random.Random(seed), Size("a", 0, 6), Size("b", 1, 9, 2)

    def expression(depth):
        if not depth:
            return rng.choice([a, b]).index * rng.choice([-3, -1, 1, 2]) + rng.randint(-4, 4)
        name, left = rng.choice(["add", "mul", "floordiv", "floormod", "min", "max"]), expression(depth - 1)
        return ops.index(ops.op(name, left, expression(depth - 1) if rng.random() < 0.7 else rng.randint(2, 5)))

    extent = ops.index(ops.op("floormod", expression(3), 101))
    shape = Symbolic(a.index * 2 + 1), Symbolic(b.index)
    values = Values({"x": TensorType(shape, "int8")})
    x = Port("x", "int8", [values.of(n.size) for n in shape], values.nbytes(shape, "int8"))
    y = Port("y", "int8", [values.of(extent)], values.of(extent))
    plan = Plan(values.sizes, values.definitions, [x], [y], [], [], 0, 0)
    sequence = HostSequence(Parts({}, plan, [], []), [])
    for m, n in product(a.values, b.values):
        (found,) = sequence.run((np.zeros((2 * m + 1, n), "int8"),), None)
        assert found.size == plan.evaluate([m, n])[y.nbytes] == evaluated(extent, {a: m, b: n})
