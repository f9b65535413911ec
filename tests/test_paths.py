"""Every function that takes the path of a file reads it in the same way."""

import pytest

import sketchtune
from harness.onnx_cases import unscheduled
from sketchtune import Database, Error
from tests.models.graphs import Built
from tests.programs import matmul


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("home"), "g (float[2] x) => (float[2] y) { y = Neg(x) }")


@pytest.fixture(scope="module")
def takers(built):
    """In an order in which each finds its file."""
    compiled, kernel, database = unscheduled(built.model), sketchtune.build(matmul()), Database(None)
    return [
        (sketchtune.from_onnx, "model.onnx"),
        (compiled.save, "my model.st"),
        (sketchtune.load, "my model.st"),
        (compiled.export, "model.o"),
        (kernel.export, "kernel.o"),
        (database.dump, "dump.jsonl"),
        (database.load, "dump.jsonl"),
    ]


def test_a_tilde_is_the_home_folder(built, takers, monkeypatch):
    monkeypatch.setenv("HOME", str(built.path.parent))
    for take, name in takers:
        take(f"~/{name}")
        assert built.path.with_name(name).is_file()


def test_what_is_no_path_is_refused(takers):
    for take, name in takers:
        with pytest.raises(Error, match="holds a NUL"):
            take(f"\0{name}")
        with pytest.raises(Error, match=r"path of .* file, not .*NoneType"):
            take(None)
