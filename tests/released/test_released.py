"""What release babaf6c stored: a database, a dump, and pickles. The files are never written again.

Each of the eleven programs was tuned for three trials, for x86-64-v3 with two cores.
"""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import sketchtune
from sketchtune import Database
from sketchtune.target.host import host_archs
from sketchtune.tuner.candidate import key_of
from sketchtune.tuner.makers import Maker
from sketchtune.tuner.resume import as_candidate

HERE = Path(__file__).parent
KERNELS = pickle.loads((HERE / "kernels-1.pickle").read_bytes())
POINTERS = np.array([0, 2, 5, 5, 9, 12, 13, 17, 20], "int32")


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def convolution(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.einsum("nhwcij,ijco->nhwo", windows, w)


def sparse(pointers, columns, values, x):
    return np.bincount(np.repeat(np.arange(8), np.diff(pointers)), values * x[columns], 8)


EXPECTED = {
    "product": np.matmul,
    "convolution": convolution,
    "softmax": softmax,
    "attention": lambda q, k, v: softmax(np.where(np.tri(48), q @ k.mT / 4, -np.inf)) @ v,
    "int8": lambda a, b: a.astype("int32") @ b,
    "half_einsum": np.matmul,
    "mixed_signs": lambda a, b: a @ b.astype("uint8"),  # the stored script has this cast
    "long_sum": lambda x: x.sum(0),
    "ramp": lambda x: np.log2(x * x) + 0.1 * np.arange(64),
    "bag": lambda table, rows: table[rows].sum(1),
    "sparse": sparse,
    "bound_convolution": lambda x: convolution(x, (np.arange(1152) % 7 - 3).reshape(3, 3, 8, 16)),
    "cuda_product": np.matmul,
}


def assert_right(name, kernel, run):
    rng, inputs = np.random.default_rng(0), [param for param in kernel.params if param.role == "input"]
    arrays = [POINTERS if p.name == "PTR" else rng.integers(1, 4, p.shape).astype(p.dtype) for p in inputs]
    np.testing.assert_allclose(run(*arrays), EXPECTED[name](*arrays), rtol=1e-5, atol=1e-6)


@pytest.fixture(params=["database-2.db", "dump-1.jsonl"])
def database(request, tmp_path):
    if request.param.endswith(".db"):
        shutil.copy(HERE / request.param, tmp_path / "tuning.db")
    with Database(tmp_path / "tuning.db") as db:
        if request.param.endswith(".jsonl"):
            db.load(HERE / request.param)
        yield db


@pytest.mark.filterwarnings("error")
def test_every_stored_record_replays_and_is_right(database):
    records = database.records()
    assert (len(database.workloads()), len(records), sum(record.pinned for record in records)) == (11, 33, 1)
    for record in records:
        assert record.workload.func.key == record.workload.key
        kernel = sketchtune.build(record.schedule)
        assert_right(record.workload.name, kernel, kernel)


@pytest.mark.parametrize("name", KERNELS)
def test_a_pickled_kernel_loads_and_is_right(name):
    kernel = pickle.loads(KERNELS[name])
    if kernel.target.kind == "cpu" and kernel.target.arch not in host_archs():
        pytest.skip("this machine cannot run x86-64-v3")
    assert_right(name, kernel, kernel.emulate if kernel.target.kind == "cuda" else kernel)


def test_a_pickled_function_keeps_its_key():
    functions = pickle.loads((HERE / "functions-1.pickle").read_bytes())
    assert len(functions) == 12
    assert [func.key for func in functions.values()] == list(functions)


def test_a_run_knows_the_old_records_by_their_sketches_digests(database):
    func = next(workload.func for workload in database.workloads() if workload.name == "product")
    record = database.records(func, failed=False)[-1]  # of a classic sketch
    candidate = as_candidate(record, sketchtune.design_space(func, record.target, "classic"), Maker())
    assert candidate.key == key_of(record.sketch, record.decisions) and candidate.sketch.name != record.sketch
