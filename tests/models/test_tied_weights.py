"""A table that a gather and a product share."""

import numpy as np
import pytest

from harness.onnx_cases import unscheduled
from sketchtune import Error
from tests.models.graphs import Built

pytestmark = pytest.mark.filterwarnings("ignore:.*no working record")

ROWS, WIDTH = 4133, 64  # The last panel is not full.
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
