"""Models on a GPU. Without one, the last test runs the first on a stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sketchtune import Error
from sketchtune.target import cupy
from tests.models.graphs import Built, encoder, residual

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
@pytest.mark.parametrize(("make", "sizes"), [(residual, (64, 14)), (encoder, (128, 12, 32))])
def test_whole_models_give_the_evaluators_outputs(tmp_path, make, sizes):
    built = make(tmp_path, *sizes)
    built.check(built.model.compile(target="cuda", database=None))


def test_a_model_runs_on_a_stand_in_for_cupy(tmp_path):
    stand_in = Path(__file__).parents[1] / "runner" / "cuda" / "stand_in"
    environment = {**os.environ, "PYTHONPATH": str(stand_in), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "come_back"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
