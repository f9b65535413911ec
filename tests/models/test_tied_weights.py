"""A table that a gather and a product share."""

import numpy as np
import pytest

from harness.onnx_cases import unscheduled
from sketchtune import Error
from sketchtune.models import tied_weights
from tests.models.graphs import Built, on_sampled_schedules

pytestmark = pytest.mark.filterwarnings("ignore:.*no working record")

ROWS, WIDTH = 4133, 64  # The last panel is not full.
SHORT = 500  # rows of a quantised table
TABLE = np.random.default_rng(1).standard_normal((ROWS, WIDTH), np.float32) / 8


def language_model(folder, head=None):
    text = f"""g (int64[3] ids) => (y) {{
        x = Gather(table, ids)  {"head = Transpose(table)" * (head is None)}  y = MatMul(x, head)
    }}"""
    return Built(folder, text, table=TABLE, **({} if head is None else {"head": head}))


def tables_in(run):
    return sum(weight.size for weight in run._sequence.parts().weights) // TABLE.nbytes


@pytest.mark.parametrize("head", [None, TABLE.T.copy()], ids=["transposed in the graph", "stored twice"])
def test_a_tied_table_is_held_once(tmp_path, head):
    run = language_model(tmp_path, head).model.compile(database=None)
    ids = np.array([ROWS - 1, 64, -70])
    np.testing.assert_allclose(run(ids=ids)["y"], TABLE[ids] @ TABLE.T, atol=1e-5)
    assert tables_in(run) == 1
    with pytest.raises(Error, match="out of"):
        run(ids=np.array([0, ROWS, 0]))


def test_weights_that_differ_in_one_element_are_not_tied(tmp_path):
    (head := TABLE.T.copy())[-1, -1] += 100
    built = language_model(tmp_path, head)
    built.check(run := unscheduled(built.model))
    assert tables_in(run) == 2


def quantised_model(folder, bits, accuracy, has_zero_points):
    """Return a model whose table is quantised in blocks of 32, and that table in floats."""
    rng, count = np.random.default_rng(0), 8 // bits
    levels = rng.integers(1 << bits, size=(SHORT, 4, 32), dtype="uint8")
    zeros = rng.integers(1 << bits, size=(SHORT, 4), dtype="uint8")
    scales = np.float32(rng.uniform(0.01, 0.02, (SHORT, 4)))

    def packed(fields):
        return sum(fields[..., field::count] << field * bits for field in range(count))

    own, settings = "s, z" if has_zero_points else "s", f"bits = {bits}, block_size = 32"
    text = f"""g (int64[2] ids) => (y) {{
        table = Reshape(w, rows)  e = com.microsoft.GatherBlockQuantized <{settings}> (table, ids, {own})  x = Neg(e)
        y = com.microsoft.MatMulNBits <{settings}, K = 128, N = {SHORT}, accuracy_level = {accuracy}> (x, w, {own})
    }}"""
    built = Built(folder, text, w=packed(levels), s=scales, z=packed(zeros), rows=[SHORT, -1])
    centred = np.int32(levels) - (zeros[..., None] if has_zero_points else 1 << bits - 1)
    return built.model, (centred * scales[..., None]).reshape(SHORT, 128)


@pytest.mark.parametrize(
    ("bits", "accuracy", "has_zero_points"), [(4, 4, False), (4, 4, True), (8, 4, False), (2, 4, False), (4, 0, True)]
)
def test_a_tied_quantised_table_is_held_once(tmp_path, monkeypatch, bits, accuracy, has_zero_points):
    monkeypatch.setattr(tied_weights, "LEAST_BYTES", 4096)
    model, table = quantised_model(tmp_path, bits, accuracy, has_zero_points)
    run, ids = on_sampled_schedules(model), np.array([SHORT - 1, 70])
    x = -table[ids].reshape(2, 4, 32)
    if accuracy == 4:
        steps = abs(x).max(-1, keepdims=True) / 127
        x = np.round(x / steps) * steps
    expected = x.reshape(2, 128) @ table.T
    np.testing.assert_allclose(run(ids=ids)["y"], expected, atol=2e-3 * abs(expected).max())  # for ties of the rounding
    assert sum(weight.size for weight in run._sequence.parts().weights) < 1.3 * SHORT * (16 * bits + 16)
