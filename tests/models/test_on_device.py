"""Models on a GPU. Without one, the last test runs the small ones on a stand-in."""

import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import sketchtune
from sketchtune import Error
from sketchtune.target.cuda import cupy
from tests.models.decoders import Fed, decoder, tokens
from tests.models.graphs import Built, encoder, residual
from tests.tensors import Negated, Tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*no working record")


@pytest.mark.gpu
def test_outputs_come_back_to_where_the_inputs_were(tmp_path):
    text = "g (float[4, 8] x) => (float[32] y) { a = Add(x, w)  b = Reshape(a, flat)  y = Softmax(b) }"
    built = Built(tmp_path, text, w=(8,), flat=[32])
    compiled = built.model.compile(target="cuda", database=None)
    built.check(compiled)
    first = compiled(x=cupy().asarray(built.inputs(1)["x"]))["y"]
    built.check(compiled, 2)
    built.check(lambda inputs: {"y": first.get()}, 1)
    assert [layer.latency > 0 for layer in compiled.profile()] == [True, True]
    with pytest.raises(Error, match="x has shape"):
        compiled(x=first)


@pytest.mark.gpu
def test_an_index_out_of_range_is_an_error_and_the_next_run_is_right(tmp_path):
    text = "g (float[5] x, int64[2] i) => (float[2] y) { a = Neg(x)  y = Gather(a, i) }"
    compiled, x = Built(tmp_path, text).model.compile(target="cuda", database=None), np.arange(5, dtype="float32")
    with pytest.raises(Error, match="out of bounds"):
        compiled(x=x, i=np.array([0, 5]))
    assert compiled(x=x, i=np.array([-1, 2]))["y"].tolist() == [-4, -2]


@pytest.mark.gpu
def test_what_a_tensor_exported_lives_until_the_run_is_done(tmp_path):
    built = Built(tmp_path, "g (float[8] x, float[8] z) => (float[8] y) { y = Add(x, z) }")
    compiled, done_when_freed = built.model.compile(target="cuda", database=None), []

    class Copying(Tensor):
        """The capsule alone keeps its export alive."""

        def __dlpack__(self, **options):
            copy, exported = self._array.copy(), cupy().cuda.Event()
            exported.record()
            weakref.finalize(copy, lambda: done_when_freed.append(exported.done))
            return copy.__dlpack__(**options)

    built.check(lambda inputs: {"y": compiled({n: Copying(cupy().asarray(a)) for n, a in inputs.items()})["y"].get()})
    assert done_when_freed == [True, True]
    with pytest.raises(Error, match="z has its negative bit set"):
        compiled(x=(x := cupy().asarray(built.inputs()["x"])), z=Negated(x))


@pytest.mark.gpu
def test_a_saved_or_pickled_model_is_built_again_for_the_device(tmp_path):
    built = Built(tmp_path, "g (float[4, 8] x) => (float[4, 8] y) { y = Add(x, w) }", w=(8,))
    (compiled := built.model.compile(target="cuda", database=None)).save(tmp_path / "model.st")
    for run in (sketchtune.load(tmp_path / "model.st"), pickle.loads(pickle.dumps(compiled))):
        assert run.target == compiled.target
        built.check(run)
    with pytest.raises(Error, match="only a model for a CPU can be exported"):
        compiled.export(tmp_path / "model.so")


@pytest.mark.gpu
def test_a_model_with_a_range_grows_its_block_and_keeps_only_its_latest_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr("sketchtune.runtime.cuda.sequence.KEPT_GRAPHS", 2)
    text = """g (float[n, 8] x, float[n, 8] z) => (float[] y, float[] flat) {
        a = Add(x, w)  b = Flatten<axis=0>(a)  c = Flatten<axis=0>(z)  y = Mul(b, c)  flat = Flatten<axis=0>(x)
    }"""
    built = Built(tmp_path, text, shapes={"n": range(1, 65)}, w=(8,))
    compiled, blocks = built.model.compile(target="cuda", database=None), []
    for n in (3, 64, 3, 1, 17, 64):
        built.check(compiled, n, n=n)
        blocks.append(compiled._sequence._block_bytes)
    assert blocks[0] * 4 < min(blocks[1:]) == max(blocks) and len(compiled._sequence._recordings) == 2
    with pytest.raises(Error, match=r"input z has shape \(4, 8\), .* n is 3 since input x"):
        compiled(x=built.inputs(n=3)["x"], z=built.inputs(n=4)["z"])


@pytest.mark.gpu
def test_a_dense_layer_takes_its_batch_as_rows_and_is_checked_on_examples(tmp_path):
    text = "g (float[2, 3, 8] x) => (float[2, 3, 4] y) { a = MatMul(x, w)  y = Softmax(a) }"
    built = Built(tmp_path, text, w=(8, 4))
    built.check(built.model.compile(target="cuda", database=None, inputs=built.inputs()))


@pytest.mark.gpu
def test_state_stays_on_the_device(tmp_path):
    built = decoder(tmp_path, batch=1, most=4, longest=3)
    (fed := Fed(built)).check(run := built.model.compile(target="cuda", database=None), 2, 1)
    with pytest.raises(Error, match="the state is full"):
        run(tokens(2, 3))
    Fed(built).check(run.session(), 2)
    fed.check(run, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("make", "sizes"), [(residual, (64, 14)), (encoder, (128, 12, 32))])
def test_whole_models_give_the_evaluators_outputs(tmp_path, make, sizes):
    built = make(tmp_path, *sizes)
    built.check(built.model.compile(target="cuda", database=None))


def test_a_model_runs_on_a_stand_in_for_cupy(tmp_path):
    stand_in = Path(__file__).parents[1] / "runtime" / "cuda" / "stand_in"
    environment = {**os.environ, "PYTHONPATH": str(stand_in), "TMPDIR": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        "not whole and not stand_in",
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
