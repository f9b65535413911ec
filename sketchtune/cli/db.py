"""The `db` commands: `merge`, `prune`, `dump`, `load` and `import`."""

import sys
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from sketchtune import target as targets
from sketchtune.api import DEFAULT_DATABASE
from sketchtune.cli import selection
from sketchtune.cli.options import MOMENTS, AnyTarget, AnyWorkloads, Db, Formatted, Target, open_database
from sketchtune.cli.passwords import reveal
from sketchtune.errors import Error
from sketchtune.forks import no_fork
from sketchtune.report.records import BEST, PRUNED, row, subject
from sketchtune.report.tables import Format, print_rows
from sketchtune.report.text import printable

STANDARD_STREAM = "-"


def merge(
    context: Context,
    sources: Annotated[list[str], Argument(help="Paths or URLs. They are only read.", metavar="DATABASE")],
    db: Db = DEFAULT_DATABASE,
) -> None:
    """Add the records that other databases have and this one lacks."""
    with open_database(db) as database:
        for source in sources:
            print(printable(f"added {database.merge(reveal(context, source))} from {source}"))


def prune(
    workloads: AnyWorkloads = None,
    db: Db = DEFAULT_DATABASE,
    target: AnyTarget = None,
    keep: Annotated[int, Option(min=0, help="So many of the fastest stay, for each workload and target.")] = 50,
    failed: Annotated[bool, Option("--failed", help="Remove only trials that failed.")] = False,
    before: Annotated[
        datetime | None, Option(formats=MOMENTS, help="Remove only trials before this day or time.", metavar="DATE")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be removed.")] = False,
    format: Formatted = Format.TABLE,
) -> None:
    """Remove slow and failed records. The best and the pinned always stay."""
    with selection.existing(db) as database:
        funcs = selection.funcs(database, workloads)
        rows = [
            {**subject(each.workload, each.target), "removed": each.removed, "kept": each.kept}
            for on in selection.targets(database, target)
            for each in database.prune(funcs, on, keep=keep, failed_only=failed, before=before, dry_run=dry_run)
        ]
    print_rows(PRUNED, rows, format)
    if dry_run:
        print("this was a dry run: nothing was removed", file=sys.stderr)


def dump(
    file: Annotated[str, Argument(help="The file to write; standard output if left out.")] = STANDARD_STREAM,
    db: Db = DEFAULT_DATABASE,
) -> None:
    """Write the whole database as JSON Lines."""
    with selection.existing(db) as database:
        counts = database.dump(sys.stdout if file == STANDARD_STREAM else file)
    if file != STANDARD_STREAM:
        print(printable(f"wrote {counts} to {file}"))


def load(
    file: Annotated[str, Argument(help="What `db dump` wrote, or - for standard input.")], db: Db = DEFAULT_DATABASE
) -> None:
    """Add the records of a dump: all of them, or none if a line is bad."""
    with open_database(db) as database:
        print(printable(f"added {database.load(sys.stdin.buffer if file == STANDARD_STREAM else file)} to {database}"))


def import_(
    work_dir: Annotated[Path, Argument(help="The work_dir of TVM's MetaSchedule. It is only read.", metavar="FOLDER")],
    db: Db = DEFAULT_DATABASE,
    target: Target = "cpu",
    best: Annotated[int | None, Option(min=1, help="Only so many of each workload's fastest in TVM.")] = None,
    timeout: Annotated[float | None, Option(help="Seconds allowed for one trace.")] = None,
    format: Formatted = Format.TABLE,
) -> None:
    """Replay the traces of TVM's tuning log, and check and time each one here. Lists each workload's best."""
    with no_fork():
        from rich.console import Console
        from rich.progress import track

        from sketchtune.importers.tvm.log import Reason, Unused, read_log
        from sketchtune.importers.tvm.measuring import import_log

    on = targets.Target.of(target)
    log, unused, console = read_log(work_dir, on.kind), defaultdict[Reason, list[Unused]](list), Console(stderr=True)
    lines = len(log.unused) + sum(map(len, log.entries.values()))
    with open_database(db) as database:
        outcomes = import_log(log, database, on, best, timeout=timeout)
        shown = {"console": console, "disable": not console.is_terminal, "transient": True, "auto_refresh": False}
        for outcome in track(outcomes, "importing", lines, **shown):  # type: ignore[arg-type]
            if isinstance(outcome, Unused):
                unused[outcome.reason].append(outcome)
        added = lines - sum(map(len, unused.values()))
        print(printable(f"added {added:,} of {lines:,} records to {database}"), file=sys.stderr)
        for reason, own in unused.items():
            first = min(own)
            example = f"; line {first.line}: {first.details}" if first.details else ""
            print(printable(f"  {len(own):,} {reason}{example}"), file=sys.stderr)
        if not (added or Reason.KNOWN in unused):
            raise Error(f"no record of {work_dir} could be used")
        print_rows(BEST, map(row, database.summary(list(log.entries), on)), format)
