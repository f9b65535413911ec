"""A compiled model on PyTorch's tensors."""

import pickle
import subprocess
import sys

import pytest
import torch

import sketchtune
from harness.onnx_cases import unscheduled
from sketchtune import Error
from tests.models.graphs import Built


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    text = """g (float[n, 4] x, float[4] w) => (float[n, 4] y, bfloat16[n, 4] half, bool[n, 4] more, float total) {
        y = Mul(x, w)  half = Cast<to = 16>(y)  more = Greater(x, w)  total = ReduceSum<keepdims = 0>(y) }"""
    return unscheduled(Built(tmp_path_factory.mktemp("tensors"), text, shapes={"n": range(9)}).model)


@pytest.mark.parametrize("rows", [0, 3])
def test_tensors_give_tensors_of_each_type_and_rank(compiled, rows):
    x, w = torch.arange(rows * 4.0).reshape(4, rows).T, torch.arange(4.0)
    expected = {"y": x * w, "half": (x * w).bfloat16(), "more": x > w, "total": (x * w).sum()}
    for run in compiled, pickle.loads(pickle.dumps(compiled)):
        torch.testing.assert_close(run(x=x, w=w), expected)
        torch.testing.assert_close(run({"w": w.numpy(), "x": x}), expected)
        assert not any(map(torch.is_tensor, run(w=w, x=x.numpy()).values()))


def test_a_tensor_that_does_not_fit_is_told_how_in_pytorchs_terms(compiled):
    x, w = torch.ones(3, 4), torch.ones(4)
    with pytest.raises(Error, match=r"x has dtype float64, not float32.*a tensor with \.to"):
        compiled(x=x.double(), w=w)
    with pytest.raises(Error, match=r"w requires a gradient.*\.detach\(\)"):
        compiled(x=x, w=torch.nn.Parameter(w))
    with pytest.raises(Error, match=r"by name, not as 2 arguments; pass \{'x'"):
        compiled(x, w)


def test_a_state_goes_on_between_tensors_and_arrays(tmp_path):
    text = "g (float[2] x, float[2] old) => (float[2] y, float[2] new) { new = Add(old, x)  y = Neg(new) }"
    run, x = unscheduled(Built(tmp_path, text, state={"old": "new"}).model), torch.ones(2)
    first, second, third = run(x=x)["y"], run(x=x.numpy())["y"], run(x=x)["y"]
    torch.testing.assert_close([first, torch.from_numpy(second), third], [-x, -2 * x, -3 * x])


def test_a_loaded_model_runs_on_pytorchs_threads(tmp_path):
    model = Built(tmp_path, "g (float[1024, 1024] x) => (float[1024, 1024] y) { y = Exp(x) }").model
    (sch := sketchtune.Schedule(model.workloads[0].func)).parallel(sch.get_loops(sch.get_output_blocks("root")[0])[0])
    with sketchtune.Database(None) as database:
        sketchtune.measure(sch, database=database)
        model.compile(database=database, strict=True).save(tmp_path / "exp.st")
    script = """
import os, sys, torch, sketchtune
run, x = sketchtune.load(sys.argv[1]), torch.rand(1024, 1024)
expected, before = x.exp(), set(os.listdir("/proc/self/task"))
torch.testing.assert_close(run(x=x)["y"], expected)
assert set(os.listdir("/proc/self/task")) == before, "a second pool was started"
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "exp.st"], check=True, timeout=100)
