import json
import re

import pytest

from sketchtune import Database, Schedule, Target, workloads
from sketchtune.builder import VERSION
from sketchtune.database import Trial
from sketchtune.schedule.variants import VARIANTS, up_to, variant_ends

SPELT = "gmm:m=1..64,n=16,k=16"
GMM = workloads.get("GMM", m=range(1, 65), n=16, k=16)
SCALE = """
@T.prim_func
def scale(x: T.handle, y: T.handle, n: T.int32):
    X, Y = T.match_buffer(x, (n,)), T.match_buffer(y, (n,))
    for i in range(n):
        Y[i] = X[i] * 2
"""


@pytest.fixture
def ranged(folder):
    """A database with a record for the whole range, the first, and one for each variant."""
    with Database("ranged.db") as db:
        for func in (GMM, *(up_to(GMM, ends) for ends in variant_ends(GMM))):
            (sch := Schedule(func)).vectorize(sch.get_loops("Z")[1])
            db.add(func, Target("cpu"), [Trial(sch.trace, 1e-6, None, None, None, None, "warm", VERSION)])
    return "--db", "ranged.db"


def test_a_ranged_workload_is_listed_with_its_variants(cli, ranged):
    rows = json.loads(cli("best", SPELT, *ranged, "--format", "json"))
    ends = [64, *(end for (end,) in variant_ends(GMM))]
    assert sorted(int(re.search(r"m=1\.\.(\d+)", row["shapes"])[1]) for row in rows) == sorted(ends)
    assert cli("report", SPELT, *ranged, "-o", "page.html") != 2
    with open("page.html", encoding="utf-8") as page:
        assert all(f"m=1..{end}" in text for text in [page.read()] for end in ends)


def test_show_and_export_have_the_variants_unless_a_record_is_named(cli, ranged, folder):
    assert VARIANTS in cli("show", *ranged) and VARIANTS not in cli("show", "--record", "1", *ranged)
    exec(cli("show", SPELT, *ranged), names := {})
    assert VARIANTS in names["sch"].func.root.attrs
    cli("export", SPELT, *ranged, "-o", "all.o", "--name", "f")
    cli("export", "--record", "1", *ranged, "-o", "one.o", "--name", "f")
    assert (folder / "all.o").stat().st_size > (folder / "one.o").stat().st_size


def test_explain_makes_up_arguments_within_the_range(cli, ranged):
    assert json.loads(cli("explain", SPELT, *ranged, "--format", "json"))[0]["seconds"] > 0


def test_a_size_of_a_script_gets_its_range_after_the_function(cli, folder):
    (folder / "scale.py").write_text(SCALE)
    assert "n=2..4" in cli("tune", "scale.py:scale:n=2..4", "--trials", "2", "-q", "--format", "json")
    assert "size n; fix it: scale.py:scale:n=128, or give a range: scale.py:scale:n=1..512" in cli(
        "tune", "scale.py:scale", "--trials", "1", "-q"
    )
    assert "cannot read the size" in cli("tune", "scale.py:scale:n=1...4")
