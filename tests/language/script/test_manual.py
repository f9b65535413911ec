import re
import runpy
from pathlib import Path

import pytest

from sketchtune import workloads

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "language.md").read_text(encoding="utf-8")


def test_the_examples_run(tmp_path):
    (tmp_path / "examples.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)))
    names = runpy.run_path(str(tmp_path / "examples.py"))
    assert [param.role for param in names["row_sums"].params] == ["input", "input", "output"]


def test_the_example_for_users_of_numba_runs(tmp_path):
    page = (DOCS / "loops.md").read_text(encoding="utf-8")
    (tmp_path / "example.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    assert runpy.run_path(str(tmp_path / "example.py"))["norms"] == pytest.approx(20**0.5)


def test_the_example_of_ranges_runs():
    exec(
        re.findall(r"```python\n(.*?)```", (DOCS / "ranges.md").read_text(encoding="utf-8"), re.DOTALL)[0], names := {}
    )
    assert [repr(extent) for extent in names["bmm"].params[0].shape] == ["b", "64", "32"]


def test_the_table_of_workloads_has_their_real_sizes():
    rows = dict(re.findall(r"^\| `(\w+)` \|.*\| `(\w+=.*)` \|$", PAGE, re.MULTILINE))
    assert rows == {name: " ".join(f"{k}={v}" for k, v in workloads.sizes(name).items()) for name in workloads.names()}
