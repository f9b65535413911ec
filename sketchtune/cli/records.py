"""The commands that list records and choose among them: `best`, `records`, `pin` and `unpin`."""

import heapq
import sys
from collections.abc import Callable
from datetime import datetime
from enum import StrEnum
from itertools import islice
from math import inf
from typing import Annotated, Any

from typer import Argument, Option

from sketchtune.api import DEFAULT_DATABASE
from sketchtune.cli import selection
from sketchtune.cli.options import (
    MOMENTS,
    AnyTarget,
    AnyWorkload,
    Db,
    Formatted,
    Operators,
    RecordId,
    Shapes,
    Winograd,
    WorkloadsOrModels,
)
from sketchtune.errors import Cause, Error
from sketchtune.report.records import BEST, RECORDS, row, with_processors
from sketchtune.report.tables import Format, print_rows


class Order(StrEnum):
    ID = "id"
    NEWEST = "newest"
    LATENCY = "latency"


class Timing(StrEnum):
    WARM = "warm"
    COLD = "cold"
    MODEL = "model"
    CUSTOM = "custom"


def best(
    workloads: WorkloadsOrModels = None,
    shape: Shapes = None,
    operator: Operators = None,
    winograd: Winograd = True,
    db: Db = DEFAULT_DATABASE,
    target: AnyTarget = None,
    format: Formatted = Format.TABLE,
) -> None:
    """List the best record of each workload and target."""
    with selection.existing(db) as database:
        funcs = selection.funcs(database, selection.with_models(database, workloads, shape, operator, winograd))
        found = [record for on in selection.targets(database, target) for record in database.summary(funcs, on)]
        print_rows(with_processors(BEST, found), map(row, found), format)


def records(
    workloads: WorkloadsOrModels = None,
    shape: Shapes = None,
    operator: Operators = None,
    winograd: Winograd = True,
    db: Db = DEFAULT_DATABASE,
    target: AnyTarget = None,
    failed: Annotated[bool | None, Option("--failed/--passed", help="Only trials that failed, or only others.")] = None,
    cause: Annotated[Cause | None, Option(help="Only such failures.")] = None,
    sketch: Annotated[str | None, Option(help="Only the candidates of this sketch.")] = None,
    timing: Annotated[Timing | None, Option(help="Only trials that were timed in this way.")] = None,
    since: Annotated[
        datetime | None, Option(formats=MOMENTS, help="Only trials from this day or local time on.", metavar="DATE")
    ] = None,
    sort: Annotated[Order, Option(help="Oldest, newest or fastest first.")] = Order.ID,
    limit: Annotated[int | None, Option(min=0, help="List at most this many.", metavar="N")] = None,
    format: Formatted = Format.TABLE,
) -> None:
    """List the trials, with their times or the cause of their failure."""
    place: Callable[[Any], float] = {
        Order.ID: lambda record: record.id,
        Order.NEWEST: lambda record: -record.id,
        Order.LATENCY: lambda record: record.latency or inf,
    }[sort]
    filters: dict[str, Any] = {"failed": failed, "cause": cause, "sketch": sketch, "timing": timing, "since": since}
    with selection.existing(db) as database:
        funcs = selection.funcs(database, selection.with_models(database, workloads, shape, operator, winograd))
        scans = [
            database.scan(funcs, on, order=sort.value, limit=limit, **filters)
            for on in selection.targets(database, target)
        ]
        print_rows(RECORDS, map(row, islice(heapq.merge(*scans, key=place), limit and min(limit, sys.maxsize))), format)


def pin(
    record: Annotated[int, Argument(help="The id that `sketchtune records` lists.", metavar="ID")],
    db: Db = DEFAULT_DATABASE,
    format: Formatted = Format.TABLE,
) -> None:
    """Make a record the best of its workload and target."""
    with selection.existing(db) as database:
        database.pin(record)
        print_rows(BEST, [row(database.record(record))], format)


def unpin(
    workload: AnyWorkload = None,
    db: Db = DEFAULT_DATABASE,
    target: AnyTarget = None,
    record: RecordId = None,
    format: Formatted = Format.TABLE,
) -> None:
    """Undo `pin`, and print the record that is best again."""
    with selection.existing(db) as database:
        chosen = selection.one_record(database, workload, target, record)
        if not chosen.pinned:
            raise Error(f"record {chosen.id} is not pinned; `sketchtune best` shows those that are")
        database.unpin(chosen.workload.func, chosen.target)
        print_rows(BEST, map(row, database.summary(chosen.workload.func, chosen.target)), format)
