import json
import platform
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np

from sketchtune import Target
from sketchtune.cli import doctor


def findings(cli):
    return {row["topic"]: row for row in json.loads(cli("doctor", "--format=json"))}


def test_doctor_reports_the_processor_the_versions_and_the_noise(cli):
    found = findings(cli)
    assert found["processor"]["found"] == Target().model
    assert (found["Python"]["found"], found["numpy"]["found"]) == (platform.python_version(), np.__version__)
    assert float(found["timing noise"]["found"].partition("%")[0]) >= 0
    assert found["xgboost"]["ok"]
    assert found["GPU"]["ok"] or "no usable GPU" in found["GPU"]["found"]


def test_doctor_says_how_to_get_what_is_missing(cli, monkeypatch):
    monkeypatch.setitem(doctor.EXTRAS, "report", (("numpy", "not-installed"), "numpy not-installed"))
    monkeypatch.setenv("PATH", "")
    found = findings(cli)
    assert not found["extra report"]["ok"] and "pip install numpy not-installed" in found["extra report"]["found"]
    assert not found["linker"]["ok"]


def test_doctor_names_the_packages_that_each_extra_declares():
    def names(requirements):
        return [re.split("[<=>]", requirement)[0] for requirement in requirements]

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = {extra: sorted(names(own)) for extra, own in project["optional-dependencies"].items() if extra != "dev"}
    assert {extra: sorted(names(shlex.split(words))) for extra, (_, words) in doctor.EXTRAS.items()} == declared


def test_doctor_flags_two_distributions_of_xgboost(cli, tmp_path, monkeypatch):
    (info := tmp_path / "site" / "xgboost-3.0.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: xgboost\nVersion: 3.0.0\n")
    monkeypatch.syspath_prepend(info.parent)
    row = findings(cli)["xgboost"]
    assert not row["ok"] and "xgboost 3.0.0 overwrite each other; pip uninstall xgboost xgboost-cpu" in row["found"]


def test_doctor_shows_the_disk_cache_or_that_it_is_off(cli, cache_folder, monkeypatch):
    assert findings(cli)["disk cache"]["found"] == f"{cache_folder}, 0 of 256 MB"
    monkeypatch.setenv("SKETCHTUNE_CACHE_MB", "0")
    assert findings(cli)["disk cache"]["found"] == "off, by SKETCHTUNE_CACHE_MB"
