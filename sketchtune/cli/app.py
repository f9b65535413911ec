"""The list of commands, and how their errors are printed."""

import os
import sys
from typing import Annotated, Any

import typer

from sketchtune.cli import db, doctor, explain, models, passwords, records, report, serving, show, tune
from sketchtune.errors import Error, needs_memory
from sketchtune.report.text import printable_lines

_PLAIN: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    **_PLAIN,
)
app.command()(tune.tune)
app.command()(models.profile)
app.command()(serving.compile)
app.command()(serving.run)
app.command()(records.best)
app.command()(records.records)
app.command()(show.show)
app.command()(explain.explain)
app.command()(records.pin)
app.command()(records.unpin)
app.command()(show.export)
app.command()(tune.sketches)
app.command()(report.report)
app.command()(doctor.doctor)

upkeep = typer.Typer(help="Merge, prune, dump and load databases, and import TVM's.", **_PLAIN)
upkeep.command()(db.merge)
upkeep.command()(db.prune)
upkeep.command()(db.dump)
upkeep.command()(db.load)
upkeep.command("import")(db.import_)
app.add_typer(upkeep, name="db")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sketchtune {doctor.installed('sketchtune')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find fast, checked kernels for tensor programs."""


def run() -> None:
    arguments, hidden = passwords.hide(sys.argv[1:])
    try:
        try:
            with needs_memory("finish the command"):
                app(arguments, prog_name="sketchtune", obj=hidden)
        finally:
            _flush()
    except BrokenPipeError:
        sys.exit(1)  # as Typer does when the reader leaves sooner
    except (Error, OSError) as error:
        sys.exit(f"error: {printable_lines(str(error))}")


def _flush() -> None:
    """Write the rest of the output now, or drop it: a failure in Python's own last flush prints a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
