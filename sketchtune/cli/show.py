"""The commands that turn one record into code: `show` and `export`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sketchtune import api
from sketchtune.builder import compile_func
from sketchtune.cli import selection
from sketchtune.cli.options import AnyTarget, AnyWorkload, Db, RecordId
from sketchtune.errors import Error
from sketchtune.report.listing import as_python
from sketchtune.report.records import RECORDS, row
from sketchtune.report.tables import Column, Format, print_rows
from sketchtune.report.text import printable, printable_lines

if TYPE_CHECKING:
    from sketchtune.database import Record


class Part(StrEnum):
    TRACE = "trace"
    PROGRAM = "program"
    LLVM = "llvm"
    CUDA = "cuda"
    ASM = "asm"


def show(
    workload: AnyWorkload = None,
    db: Db = api.DEFAULT_DATABASE,
    target: AnyTarget = None,
    record: RecordId = None,
    part: Annotated[
        list[Part] | None, Option(help="What to print; may be repeated. [default: trace and program]")
    ] = None,
    format: Annotated[Format, Option(help="JSON and CSV give one row, with a column for each part.")] = Format.TABLE,
) -> None:
    """Print a record's trace as Python, its program, or its code."""
    with selection.existing(db) as database:
        chosen = selection.delivered(database, workload, target, record)
    texts = {each.value: _text(chosen, each).rstrip() for each in part or (Part.TRACE, Part.PROGRAM)}
    if format != Format.TABLE:
        print_rows([*RECORDS, *(Column(key, key) for key in texts)], [{**row(chosen), **texts}], format)
        return
    # Beside a trace the other parts are comments, so that the whole still runs.
    margins = {key: "# " if key != Part.TRACE and Part.TRACE in texts else "" for key in texts}
    print("\n\n".join(indent(printable_lines(text.expandtabs()), margins[key]) for key, text in texts.items()))


def export(
    output: Annotated[Path, Option("--output", "-o", help="An object file (.o), a library (.so), or CUDA C (.cu).")],
    workload: AnyWorkload = None,
    db: Db = api.DEFAULT_DATABASE,
    target: AnyTarget = None,
    record: RecordId = None,
    name: Annotated[str | None, Option(help="The C function's name. [default: the file's]")] = None,
) -> None:
    """Write a record's kernel and its header, for C programs."""
    with selection.existing(db) as database:
        chosen = selection.delivered(database, workload, target, record)
    if chosen.latency is None:
        raise Error(f"record {chosen.id} failed ({chosen.error}); export one that passed the check")
    if database.path and database.path.resolve() in (output.resolve(), output.resolve().with_suffix(".h")):
        raise Error(f"exporting to {output} would replace the database; name another file")
    code, header = api.build(chosen.schedule, chosen.target).export(output, name=name)
    print(printable(f"wrote {code} and {header}, from record {chosen.id} for {chosen.target}"))


def _text(record: Record, part: Part) -> str:
    if part == Part.TRACE:
        return as_python(record)
    if part == Part.PROGRAM:
        return record.schedule.func.script()
    source = Part.CUDA if record.target.kind == "cuda" else Part.LLVM
    if part not in (source, Part.ASM):
        raise Error(f"record {record.id} is for {record.target}; its code is --part {source} or --part asm")
    compiled = compile_func(record.schedule.func, record.target)
    return compiled.assembly if part == Part.ASM else compiled.source
