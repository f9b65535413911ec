import shutil
import sys

import pytest

from sketchtune.cli.app import run
from tests.records import OPS, fill


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "ops.py").write_text(OPS)
    fill(folder / "sketchtune.db")
    return folder


@pytest.fixture
def folder(filled, tmp_path, monkeypatch):
    """The working directory, with ops.py and the database of `fill`."""
    shutil.copytree(filled, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(folder, monkeypatch, capsys):
    """Run a command in this process. Returns what it printed, or its error."""

    def invoke(*words):
        monkeypatch.setattr(sys, "argv", ["sketchtune", *words])
        with pytest.raises(SystemExit) as exit:
            run()
        out, err = capsys.readouterr()
        return err if exit.value.code == 2 else exit.value.code or out

    return invoke
