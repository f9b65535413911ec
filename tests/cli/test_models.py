import csv
import json

import onnx
import pytest

from sketchtune import Database
from tests.records import DOUBLE, HOSTILE

OWN = "Model.ONNX", "--shape=x=64", "--operator=my.Double=ops.py:double"


@pytest.fixture(autouse=True)
def model(folder):
    """Two layers whose workload has a record already, with an awkward name for a node and a value."""
    graph = "g (float[n] x) => (float[n] y) { a = my.Double (x) [second] y = my.Double (a) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "my": 1]> {graph}')
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = HOSTILE
    onnx.save(model, "Model.ONNX")


def test_tuning_a_model_ends_with_the_time_of_each_layer(cli):
    rows = json.loads(cli("tune", *OWN, "--trials=2", "--db=own.db", "-q", "--format=json"))
    assert [(row["layer"], row["operators"], row["origin"]) for row in rows] == [
        (name, ["my.Double"], "record") for name in (HOSTILE, "second")
    ]
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    (workload,) = Database("own.db").workloads()
    assert (workload.name, workload.func) == (rows[0]["workload"], DOUBLE)


def test_a_profile_keeps_names_as_text_and_ends_with_the_total(cli):
    table = cli("profile", *OWN, "--strict")
    assert [line.isprintable() for line in table.splitlines()] == [True] * 4
    assert table.splitlines()[-1].startswith("total") and "100.0%" in table
    assert next(csv.DictReader(cli("profile", *OWN, "--format=csv").splitlines()))["layer"].startswith("'=1+1")


@pytest.mark.parametrize("shape", ["64", "(64,)", "[ 64 ]"])
def test_a_model_stands_for_its_workloads(cli, shape):
    rows = json.loads(cli("best", OWN[0], OWN[2], "--shape", f"x={shape}", "--format=json"))
    assert {row["key"] for row in rows} == {DOUBLE.key}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("tune", OWN[0]), "--shape x=N"),
        (("tune", *OWN[:2]), "my.Double: the operator is not supported"),
        (("tune", OWN[0], "--shape=1,3"), "give a name first"),
        (("tune", OWN[0], "--shape=x=one"), "write whole numbers"),
        (("tune", OWN[0], "--shape=x=2x32"), "but is given (2, 32)"),
        (("tune", *OWN, OWN[1]), "--shape is given twice for 'x'"),
        (("tune", *OWN, "GMM"), "tune it alone"),
        (("tune", "GMM", OWN[1]), "--shape is for a model"),
        (("tune", *OWN[:2], "--operator=my.Double=double"), "takes a TVMScript file"),
        (("profile", "ops.py"), "is not an ONNX model"),
        (("show", OWN[0]), "is a whole model"),
    ],
)
def test_mistakes_with_a_model_name_the_fix(cli, words, expected):
    assert expected in cli(*words)
