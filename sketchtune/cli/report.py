"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sketchtune.api import DEFAULT_DATABASE
from sketchtune.cli import selection
from sketchtune.cli.options import AnyTarget, Db, Operators, Shapes, Winograd, WorkloadsOrModels
from sketchtune.report.text import printable


def report(
    workloads: WorkloadsOrModels = None,
    shape: Shapes = None,
    operator: Operators = None,
    winograd: Winograd = True,
    db: Db = DEFAULT_DATABASE,
    target: AnyTarget = None,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("report.html"),
) -> None:
    """Write one HTML file, with charts, of what tuning found."""
    from sketchtune.database.dumps import replacing
    from sketchtune.report.page import render

    with selection.existing(db) as database, replacing(output) as file:
        chosen = selection.with_models(database, workloads, shape, operator, winograd)
        for piece in render(database, selection.pairs(database, chosen, target)):
            file.write(piece.encode("ascii", "xmlcharrefreplace").decode())
    print(f"wrote {printable(str(output))}")
