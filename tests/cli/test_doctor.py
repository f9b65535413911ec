import json
import platform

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
    monkeypatch.setitem(doctor.EXTRAS, "report", ("numpy", "not-installed"))
    monkeypatch.setenv("PATH", "")
    found = findings(cli)
    assert not found["extra report"]["ok"] and "pip install 'sketchtune[report]'" in found["extra report"]["found"]
    assert not found["linker"]["ok"]
