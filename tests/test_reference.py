"""The manual's lists of names, held against the code."""

import inspect
import re
from pathlib import Path

import pytest
import typer

import sketchtune
from sketchtune.cli.app import app
from sketchtune.models.model import Model
from sketchtune.runtime.kernel import Kernel
from sketchtune.runtime.model.compiled import CompiledModel
from sketchtune.space import Sketch

DOCS = Path(__file__).parent.parent / "docs"
REFERENCE = (DOCS / "reference.md").read_text("utf-8")
CALLS = re.findall(r"`([\w.]+)\(([^`]*)\)`", REFERENCE)
INSTANCES = {"func": sketchtune.PrimFunc, "kernel": Kernel, "sch": sketchtune.Schedule, "sketch": Sketch}
INSTANCES |= {"trace": sketchtune.Trace, "db": sketchtune.Database, "model": Model, "compiled": CompiledModel}
OPTIONS = ", ".join(re.findall(r"`(\w+=[^`]+)`", REFERENCE))


def defaults(function):
    return {name: p.default for name, p in inspect.signature(function).parameters.items() if name != "self"}


def test_the_reference_names_all_that_is_exported():
    exported = [*sketchtune.__all__, *(f"workloads.{name}" for name in sketchtune.workloads.__all__)]
    exported += [f"testing.{name}" for name in sketchtune.testing.__all__]
    assert [name for name in exported if not re.search(rf"`{name}[`(.]", REFERENCE)] == []


@pytest.mark.parametrize(("name", "arguments"), CALLS, ids=[name for name, _ in CALLS])
def test_the_reference_gives_the_arguments_and_their_defaults(name, arguments):
    owner, _, member = name.rpartition(".")
    actual = getattr(INSTANCES.get(owner) or getattr(sketchtune, owner, sketchtune), member)
    assert defaults(eval(f"lambda {arguments.replace('**options', OPTIONS)}: None")) == defaults(actual)


def test_the_page_on_commands_names_every_command_and_option():
    def words(command):
        yield from (param.opts[0] for param in command.params if param.opts[0].startswith("--"))
        for name, inner in getattr(command, "commands", {}).items():
            yield from (name, *words(inner))

    page = (DOCS / "commands.md").read_text("utf-8")
    assert [word for word in words(typer.main.get_command(app)) if not re.search(rf"[` ]{word}\b", page)] == []
