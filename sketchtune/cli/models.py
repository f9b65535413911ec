"""Models on the command line: reading one, the `profile` command, and its table."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sketchtune.api import DEFAULT_DATABASE
from sketchtune.cli.options import Db, Formatted, Operators, Shapes, Target, Winograd
from sketchtune.cli.spelling import defined, is_model
from sketchtune.errors import Error
from sketchtune.language.func import PrimFunc
from sketchtune.report.tables import Column, Format, print_rows
from sketchtune.report.text import duration, figure

if TYPE_CHECKING:
    from sketchtune.models.model import Model

NAME_WIDTH = 48  # exporters name a node by its whole path, whose end says most; JSON and CSV have all of it

LAYERS = (
    Column("layer", "layer", lambda name: name if len(name) <= NAME_WIDTH else f"...{name[3 - NAME_WIDTH :]}"),
    Column("operators", None),
    Column("workload", "workload"),
    Column("origin", "schedule"),
    Column("latency", "time", duration, numeric=True),
    Column("share", "share", "{:.1%}".format, numeric=True),
    Column("gflops", "GFLOP/s", figure, numeric=True),
)


def profile(
    model: Annotated[str, Argument(help="An ONNX file.", metavar="MODEL")],
    shape: Shapes = None,
    operator: Operators = None,
    winograd: Winograd = True,
    db: Db = DEFAULT_DATABASE,
    target: Target = "cpu",
    strict: Annotated[bool, Option("--strict", help="Refuse if a workload has no record.")] = False,
    format: Formatted = Format.TABLE,
) -> None:
    """Run a model on the best records, and list the time of each layer."""
    print_layers(read_model(model, shape, operator, winograd), target, db, format, strict)


def require_model(spellings: Sequence[str], shapes: Sequence[str] | None, operators: Sequence[str] | None) -> None:
    if (shapes or operators) and not any(map(is_model, spellings)):
        raise Error(f"{'--shape' if shapes else '--operator'} is for a model, whose file's name ends in .onnx")


def read_model(path: str, shapes: Sequence[str] | None, operators: Sequence[str] | None, winograd: bool) -> Model:
    from sketchtune.importers.onnx import from_onnx

    sizes = {name: _sizes(name, text) for name, text in _pairs(shapes, "--shape", "input=1,3,224,224")}
    own = {name: _program(text) for name, text in _pairs(operators, "--operator", "com.example.Blur=ops.py:blur")}
    return from_onnx(path, shapes=sizes, operators=own, winograd=winograd)


def print_layers(model: Model, target: str, db: str, format: Format, strict: bool = False) -> None:
    layers = model.compile(target=target, database=db, strict=strict).profile()
    total = sum(layer.latency for layer in layers)
    timed = [(x.name, list(x.operators), x.workload, x.origin, x.latency, x.flops) for x in layers]
    if format is Format.TABLE:
        timed.append(("total", [], "", "", total, sum(layer.flops for layer in layers)))
    cells = [
        (*row, time, time and time / total, flops / time / 1e9 if flops and time else None)
        for *row, time, flops in timed
    ]
    print_rows(LAYERS, (dict(zip((column.key for column in LAYERS), row)) for row in cells), format)


def _pairs(given: Sequence[str] | None, flag: str, example: str) -> Iterator[tuple[str, str]]:
    seen = set()
    for item in given or ():
        name, _, value = item.rpartition("=")
        if not name:
            raise Error(f"cannot read {flag} {item!r}; give a name first, as in {flag} {example}")
        if name in seen:
            raise Error(f"{flag} is given twice for {name!r}")
        seen.add(name)
        yield name, value


def _sizes(name: str, text: str) -> tuple[int, ...]:
    """Parse a shape as people and other tools write it: 1,3,224,224 or 1x3x224x224, in brackets or not."""
    words = re.split("[,x]", text.strip("()[] ").removesuffix(",")) if text.strip("()[] ") else []
    try:
        return tuple(map(int, words))
    except ValueError:
        raise Error(f"cannot read the shape {text!r} of {name!r}; write whole numbers, as in 1,3,224,224") from None


def _program(spelling: str) -> PrimFunc:
    if func := defined(spelling):
        return func
    raise Error(f"--operator takes a TVMScript file, such as ops.py or ops.py:blur, not {spelling!r}")
