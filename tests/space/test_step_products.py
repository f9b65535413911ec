"""A recurrent layer's product with its weights is tiled within each step."""

import pytest

from sketchtune import Target
from tests.models.graphs import Built, on_sampled_schedules
from tests.space.test_quantised import usual


@pytest.mark.parametrize(
    ("node", "gates", "directions", "batch", "sizes"),
    [
        ('LSTM <hidden_size = 70, direction = "bidirectional">', 4, 2, 7, [7]),
        ("GRU <hidden_size = 90>", 3, 1, range(1, 41), [1, 40]),
    ],
)
def test_the_rows_of_a_batch_share_packed_weights(tmp_path, node, gates, directions, batch, sizes):
    units = int(node.split()[3].rstrip(",>"))
    weights = {"w": (directions, gates * units, 8), "r": (directions, gates * units, units)}
    text = f"g (float[3, n, 8] x) => (y) {{ y = {node} (x, w, r) }}"
    built = Built(tmp_path, text, shapes={"n": batch}, **weights)
    (workload,) = built.model.workloads
    script = usual(workload.func, Target(cores=2)).func.script()
    updates = [line for line in script.splitlines() if line.lstrip().startswith("recurrent") and " + " in line]
    assert updates and all("_global" in line for line in updates)
    run = on_sampled_schedules(built.model)
    for rows in sizes:
        built.check(run, n=rows)
