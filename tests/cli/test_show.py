import ctypes
import json
import runpy
import shutil

import numpy as np
import pytest

import sketchtune
from sketchtune import Database
from tests.records import SMALL


@pytest.mark.parametrize("id", [1, 2, 3, 5, 7, 9])
def test_what_show_prints_runs_and_gives_the_records_program(cli, folder, id):
    (folder / "shown.py").write_text(cli("show", f"--record={id}"), "utf-8")
    program = sketchtune.parse(cli("show", f"--record={id}", "--part=program"))
    assert runpy.run_path("shown.py")["sch"].func == program == Database().record(id).schedule.func


def test_show_takes_this_machines_best_or_the_only_one_that_fits(cli):
    assert cli("show", SMALL) == cli("show", "--record=2")
    assert cli("show", "double") == cli("show", "--record=5")
    assert cli("show", "double", "--target=cuda") == cli("show", "--record=7")


def test_show_gives_the_code_for_any_processor(cli):
    (row,) = json.loads(cli("show", "--record=8", "--part=llvm", "--part=asm", "--format=json"))
    assert (row["id"], row["latency"]) == (8, 5e-7)
    assert "define " in row["llvm"] and "fadd" in row["asm"]
    assert "__global__" in cli("show", "--record=7", "--part=cuda")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler, as the linker")
def test_an_exported_library_computes_the_workload(cli, folder):
    assert cli("export", SMALL, "-o", "kernel.so", "--name=product").startswith("wrote ")
    assert "int product(" in (folder / "kernel.h").read_text()
    a, b, c = np.random.default_rng(0).integers(-3, 4, (3, 16, 16)).astype("float32")
    assert ctypes.CDLL(folder / "kernel.so").product(a.ctypes, b.ctypes, c.ctypes) == 0
    assert (c == a @ b).all()


def test_an_export_never_replaces_the_database(cli, folder):
    (folder / "sketchtune.db").rename("kernel.h")
    assert "would replace the database" in cli("export", SMALL, "-o", "kernel.o", "--db=kernel.h")
    assert len(Database("kernel.h").records()) == 11
