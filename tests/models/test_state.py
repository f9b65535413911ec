"""State: inputs that the call before feeds, compared with onnx's evaluator, which is handed it at each call."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sketchtune
from harness.onnx_cases import unscheduled
from sketchtune import Error, te
from sketchtune.analysis.masks import guard_facts
from sketchtune.ir.sizes import size_variables
from sketchtune.models.dims import ranged
from sketchtune.models.examples import workload_inputs
from sketchtune.models.operators.attention import attention
from sketchtune.models.operators.operands import placeholder
from sketchtune.schedule.variants import variant_ends
from tests.models.decoders import CACHE, Fed, decoder, recurrent, tokens
from tests.models.graphs import save_model
from tests.models.test_exporting import run_c

pytestmark = pytest.mark.filterwarnings("ignore:.*no working record")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def compiled(built):
    return unscheduled(built.model)


def attention_of(built):
    (call,) = [call for call in built.model._program("cpu").calls if any(b.name in CACHE.values() for b in call.inputs)]
    return call


def test_state_leaves_the_signature(built, compiled):
    for model in (built.model, compiled, pickle.loads(pickle.dumps(compiled))):
        assert (list(model.inputs), list(model.outputs)) == (["ids", "mask"], ["y"])


@pytest.mark.parametrize("batch", [1, 3])
def test_one_model_serves_a_prompt_and_the_steps_and_starts_again(built, compiled, batch):
    run = compiled.session()
    for lengths in ([5, 1, 1, 3, 1], [1, 8, 2]):
        Fed(built).check(run, *lengths, batch=batch)
        run.reset()


def test_a_scheduled_model_is_right_up_to_a_full_cache(tmp_path):
    built = decoder(tmp_path, batch=1, most=70, longest=3)
    Fed(built).check(built.model.compile(database=None), 3, 1, 2, *[3, 1] * 16)


def test_attention_is_the_only_kernel_that_touches_the_cache(built):
    layer = attention_of(built)
    assert {"Expand", "Softmax"} <= {node.operator for node in layer.nodes}
    assert [len(b.shape) for b in layer.func.root.allocs if b.shape[-2:] in ((4, 20), (20, 4))] == []
    assert not any(20 in call.outputs[0].shape for w in built.model.workloads for call in w.layers)


def test_a_single_token_has_a_variant_for_every_length_of_the_cache(tmp_path):
    func = attention_of(decoder(tmp_path, 1, 500, 64)).func
    names = [size.name for size in size_variables(func)]
    assert dict(zip(names, variant_ends(func)[0])) == {"length": 1, "past": 500}


def test_sessions_do_not_meet_even_in_threads(built, compiled):
    def converse(seed):
        Fed(built, seed).check(compiled.session(), 1 + seed, 1, 2, 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(4)))


def test_a_refused_call_leaves_the_state_whole(built, compiled):
    (fed := Fed(built)).check(run := compiled.session(), 8, 2)
    refused = [
        (tokens(3, 10), "the state is full: past is 10, and this call would make it 13, but its range ends at 12"),
        (tokens(1, 10, batch=2), "batch is 2 in this call, but 1 in the state"),
        (tokens(1, 9), r"its dimension of 10 must be 11 \(in the state, past is 10\)"),
        (tokens(1, 10) | {"ids": np.array([[99]])}, "out of"),
    ]
    for inputs, message in refused:
        with pytest.raises(Error, match=message):
            run(inputs)
    assert len(run.profile(tokens(1, 10))) > 1
    fed.check(run, 1, 1)
    with pytest.raises(Error, match="full"):
        run(tokens(1, 12))


def test_a_saved_or_pickled_model_starts_empty(built, compiled, tmp_path):
    Fed(built).check(run := compiled.session(), 4)
    run.save(tmp_path / "decoder.st")
    for again in (sketchtune.load(tmp_path / "decoder.st"), pickle.loads(pickle.dumps(run))):
        Fed(built).check(again, 8, 1)
        with pytest.raises(Error, match="the state is full: past is 9"):
            again(tokens(4, 9))


def test_a_c_program_holds_the_state(compiled, tmp_path):
    code, header = compiled.export(tmp_path / "decode.so")
    body = """
        void *calloc(size_t, size_t), *state = calloc(1, decode_state_bytes);
        int64_t ids[8] = {1, 2, 3, 4, 0, 1, 2, 3}, bad[1] = {99}, shape[3]; float mask[20] = {0}, y[8 * 16];
        if (decode(state, ids, mask, y, 1, 8) || decode(state, ids, mask, y, 1, 5) != 5) return 1;
        if (decode(state, ids, mask, y, 2, 1) != 5 || decode(state, bad, mask, y, 1, 1) != 3) return 2;
        if (decode_shapes(state, shape, 1, 2) || shape[1] != 2 || decode(state, ids, mask, y, 1, 2)) return 3;
        fwrite(y, sizeof *y, 2 * 16, stdout);
    """
    run, ids = compiled.session(), np.array([[1, 2, 3, 4, 0, 1, 2, 3]])
    run(ids=ids, mask=np.zeros((1, 8), "float32"))
    expected = run(ids=ids[:, :2], mask=np.zeros((1, 10), "float32"))["y"]
    assert_array_equal(np.frombuffer(run_c(tmp_path, header.name, body, [code]), "float32"), expected.ravel())


def test_example_inputs_are_those_of_a_first_call(built):
    found = workload_inputs(built.model._program("cpu"), built.model._graph, tokens(3, 0))
    caches = [array for array in found[attention_of(built).func].values() if array.shape[-2:] == (20, 4)]
    assert [(cache[:, :, :3].all(), cache[:, :, 3:].any()) for cache in caches] == [(True, False)] * 2


def test_state_of_a_fixed_shape_starts_at_zero_and_survives_a_failure(tmp_path):
    built = recurrent(tmp_path)
    run = unscheduled(built.model)
    for _ in range(2):
        fed = Fed(built)
        for step in range(5):
            fed.compare(run, {"id": np.array([step, 1])})
            with pytest.raises(Error, match="out of"):
                run(id=np.array([0, 99]))
        run.reset()


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("all = Concat <axis = 0> (old, x)  new = Slice(all, last, end)", [1, 3, 6, 9, 12]),
        ("new = Concat <axis = 0> (x, old)", [1, 3, 6, 10, 15]),
        ("new = Concat <axis = 0> (old, x, x)", [2, 6, 12, 20, 30]),
        ("new = Concat <axis = 0> (old, x)  all = Reshape(old, flat)", [1, 3, 6, 10, 15]),
    ],
)
def test_state_may_change_in_any_way(tmp_path, nodes, expected):
    text = f"g (float[1] x, float[n] old) => (y, new) {{ {nodes}  y = ReduceSum(new) }}"
    path = save_model(tmp_path, text, last=[-3], end=[99], flat=[-1])
    run = unscheduled(sketchtune.from_onnx(path, {"n": range(11)}, state={"old": "new"}))
    assert_allclose([run(x=np.float32([step]))["y"][0] for step in range(1, 6)], expected)


@pytest.mark.parametrize(
    ("state", "past", "message"),
    [
        (["keys"], range(9), "state must be a dict"),
        ({"key": "all_keys"}, range(9), "state names 'key', but the model has no such input; it has ids, mask, keys"),
        ({"keys": "values"}, range(9), "no such output"),
        ({"keys": "all_keys", "values": "all_keys"}, range(9), "feeds two inputs"),
        ({"keys": "y"}, range(9), "cannot feed 'keys'"),
        (CACHE, range(1, 9), "a range of its own that starts at 0"),
        (CACHE, 7, "a range of its own that starts at 0"),
    ],
)
def test_state_that_cannot_work_is_refused_when_the_model_is_read(built, state, past, message):
    with pytest.raises(Error, match=message):
        sketchtune.from_onnx(built.path, {"batch": 1, "length": 1, "past": past}, state=state)


def test_causal_attention_on_a_cache_skips_the_keys_after_each_query():
    length, past = ranged("length", range(1, 65)), ranged("past", range(65))
    q, k, v = (placeholder((1, 2, n, 8), "float32", "data") for n in (length, past + length, past + length))
    func = te.create_prim_func([q, k, v, attention(q, k, v, None, scale=1.0, causal=True, past=past)[0]])
    sch = sketchtune.Schedule(func)
    sch.skip_zero_terms(block := sch.get_block("attention"))
    assert len(guard_facts(sch.get(block).definition)) == 2  # the end of the range, and the diagonal
