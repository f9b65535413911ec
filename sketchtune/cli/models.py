"""Models on the command line: reading one, the `profile` command, and its table."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sketchtune.api import DEFAULT_DATABASE
from sketchtune.cli.options import Db, Formatted, Operators, Shapes, Target, Winograd
from sketchtune.cli.spelling import defined, is_model, size_of_text
from sketchtune.errors import Error
from sketchtune.language.func import PrimFunc
from sketchtune.report.tables import Column, Format, print_rows
from sketchtune.report.text import duration, figure

if TYPE_CHECKING:
    from sketchtune.models.model import Model
    from sketchtune.runtime.model.compiled import CompiledModel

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


OnnxOrSaved = Annotated[str, Argument(help="An ONNX file (model.onnx), or a saved model.", metavar="MODEL")]
Strict = Annotated[bool, Option("--strict", help="Refuse if a workload has no record.")]


def profile(
    model: OnnxOrSaved,
    shape: Shapes = None,
    operator: Operators = None,
    winograd: Winograd = True,
    db: Db = DEFAULT_DATABASE,
    target: Target = "cpu",
    strict: Strict = False,
    format: Formatted = Format.TABLE,
) -> None:
    """Run a model on the best records, and list the time of each layer."""
    print_layers(compiled_model(model, shape, operator, winograd, db, target, strict), format)


def compiled_model(
    path: str,
    shapes: Sequence[str] | None,
    operators: Sequence[str] | None,
    winograd: bool,
    db: str,
    target: str,
    strict: bool,
    examples: Mapping[str, tuple[int, ...]] | None = None,
) -> CompiledModel:
    """Load a saved model, or compile an ONNX file. Without `shapes`, that is for the shapes of the `examples`."""
    from sketchtune.runtime.model.compiled import load
    from sketchtune.runtime.model.file import is_saved_model

    if not is_saved_model(Path(path)) and (is_model(path) or Path(path).exists()):
        model = read_model(path, shapes, operators, winograd, examples)
        return model.compile(target=target, database=db, strict=strict)
    options = {"--shape": shapes, "--operator": operators, "--no-winograd": not winograd, "--strict": strict}
    options |= {"--db": db != DEFAULT_DATABASE, "--target": target != "cpu"}
    if flag := next((flag for flag, is_given in options.items() if is_given), None):
        raise Error(f"{flag} is for an ONNX file, and a saved model is compiled already; leave it out")
    return load(path)


def require_model(spellings: Sequence[str], shapes: Sequence[str] | None, operators: Sequence[str] | None) -> None:
    if (shapes or operators) and not any(map(is_model, spellings)):
        raise Error(f"{'--shape' if shapes else '--operator'} is for a model, whose file's name ends in .onnx")


def read_model(
    path: str,
    shapes: Sequence[str] | None,
    operators: Sequence[str] | None,
    winograd: bool,
    examples: Mapping[str, tuple[int, ...]] | None = None,
) -> Model:
    from sketchtune.importers.onnx import from_onnx

    sizes = {name: _sizes(name, text) for name, text in pairs(shapes, "--shape", "input=1,3,224,224")} or examples
    own = {name: _program(text) for name, text in pairs(operators, "--operator", "com.example.Blur=ops.py:blur")}
    return from_onnx(path, shapes=sizes, operators=own, winograd=winograd)


def print_layers(compiled: CompiledModel, format: Format) -> None:
    layers = compiled.profile()
    total = sum(layer.latency for layer in layers)
    timed = [(x.name, list(x.operators), x.workload, x.origin, x.latency, x.flops) for x in layers]
    if format is Format.TABLE:
        timed.append(("total", [], "", "", total, sum(layer.flops for layer in layers)))
    cells = [
        (*row, time, time and time / total, flops / time / 1e9 if flops and time else None)
        for *row, time, flops in timed
    ]
    print_rows(LAYERS, (dict(zip((column.key for column in LAYERS), row)) for row in cells), format)


def pairs(given: Sequence[str] | None, flag: str, example: str) -> Iterator[tuple[str, str]]:
    seen = set()
    for item in given or ():
        name, _, value = item.rpartition("=")
        if not name:
            raise Error(f"cannot read {flag} {item!r}; give a name first, as in {flag} {example}")
        if name in seen:
            raise Error(f"{flag} is given twice for {name!r}")
        seen.add(name)
        yield name, value


def _sizes(name: str, text: str) -> int | range | tuple[int | range, ...]:
    """Parse one size, or a shape as people and other tools write it: 1,3,224,224 or 1x3x224x224, in brackets or not."""
    words = re.split("[,x]", text.strip("()[] ").removesuffix(",")) if text.strip("()[] ") else []
    try:
        sizes = tuple(map(size_of_text, words))
    except ValueError:
        fix = "write whole numbers or ranges, as in 1,3,224,224 or 1..512"
        raise Error(f"cannot read the shape {text!r} of {name!r}; {fix}") from None
    return sizes[0] if words == [text.strip()] else sizes


def _program(spelling: str) -> PrimFunc:
    if func := defined(spelling):
        return func
    raise Error(f"--operator takes a TVMScript file, such as ops.py or ops.py:blur, not {spelling!r}")
