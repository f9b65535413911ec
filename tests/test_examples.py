import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("schedule_by_hand", "split by 9: "),
        ("own_rule", "best of 16: "),
        ("own_cost_model", "saw 16 of 16 trials"),
        ("own_intrinsic", "with outer products: "),
        ("own_operator", "Conv on its record: "),
        ("stop_early", "stopped at "),
    ],
)
def test_an_example_runs_and_passes_its_own_check(name, expected, tmp_path):
    done = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout and not list(tmp_path.iterdir())
