import csv
import json

import numpy as np
import onnx
import pytest

import sketchtune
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
        (("export", OWN[0], "-o", "model.so"), "export all of it with `sketchtune compile`"),
    ],
)
def test_mistakes_with_a_model_name_the_fix(cli, words, expected):
    assert expected in cli(*words)


@pytest.fixture
def rows(folder):
    """A model for any number of rows, with an output whose name `numpy.savez` could not take."""
    graph = "g (float[n, 3] x, float[n, 3] z) => (float[n, 3] file) { file = Add(x, z) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}'), "rows.onnx")
    np.save("x.npy", x := np.arange(15, dtype="float32").reshape(5, 3))
    np.savez("z.npz", z=10 * x)
    return x


@pytest.mark.filterwarnings("ignore:.*no working record")
@pytest.mark.parametrize("shape", ["n=1..8", "x=1..8,3"])
def test_a_model_with_a_range_is_compiled_saved_and_run(cli, rows, shape):
    assert cli("compile", "rows.onnx", "--shape", shape, "-o", "rows.st").startswith("wrote rows.st, for cpu")
    assert sketchtune.load("rows.st").inputs["z"].ranges == (range(1, 9), 3)
    assert cli("run", "rows.st", "-i", "x=x.npy", "-i", "z.npz", "-o", "out.npz") == "file: float32[5, 3]\n"
    assert np.array_equal(np.load("out.npz")["file"], 11 * rows)
    assert "total" in cli("profile", "rows.st")
    assert cli("compile", "rows.st", "-o", "rows.o").startswith("wrote rows.o and rows.h")
    assert all("rows.st is a saved model" in cli(command, "rows.st") for command in ("tune", "best", "explain"))
    assert "--shape is for an ONNX file" in cli("run", "rows.st", "--shape=n=5")
    assert "input 'z' is missing" in cli("run", "rows.st", "-i", "x=x.npy")


@pytest.mark.filterwarnings("ignore:.*no working record")
def test_an_onnx_file_runs_at_the_shapes_of_its_inputs(cli, rows):
    assert cli("run", "rows.onnx", "-i", "x=x.npy", "-i", "z=x.npy") == f"file: float32[5, 3]\n{2 * rows}\n"


def test_a_model_is_compiled_for_c(cli, folder):
    assert cli("compile", *OWN, "--strict", "-o", "twice.o", "--name=quadruple").startswith("wrote twice.o and twice.h")
    assert "int quadruple(const float *x_, float *y_);" in (folder / "twice.h").read_text()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("compile", *OWN, "-o", OWN[0]), "is not a saved model, and may be needed"),
        (("compile", *OWN, "-o", "sketchtune.db"), "is not a saved model, and may be needed"),
        (("compile", *OWN, "-o", "no/m.st"), "there is no folder no"),
        (("compile", *OWN, "-o", "m.st", "--name=f"), "--name is for a file that ends in .so or .o"),
        (("compile", "rows.onnx", "-o", "m.st", "--shape=n=1...8"), "whole numbers or ranges"),
        (("run", "none.st"), "cannot load none.st: No such file"),
        (("run", "rows.onnx", "-i", "x.npy"), "give a name first"),
        (("run", "rows.onnx", "-i", "x=ops.py"), "cannot read ops.py: it holds no plain arrays"),
        (("run", "rows.onnx", "-i", "z=x.npy", "-i", "z.npz"), "input 'z' is given twice"),
        (("run", "rows.onnx", "-i", "z.npz", "-o", "z.npz"), "would replace an input"),
        (("run", "rows.onnx", "-o", "out.txt"), "must end in .npz"),
    ],
)
def test_mistakes_in_compiling_and_running_lose_nothing(cli, rows, folder, words, expected):
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    assert expected in cli(*words)
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before
