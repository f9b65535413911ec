"""Rows as a table for people, or as JSON or CSV for programs."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

from sketchtune.report.text import printable

Row: TypeAlias = Mapping[str, Any]

# A spreadsheet takes a cell that starts with one of these for a formula.
FORMULA_MARKS = ("=", "+", "-", "@", "\t", "\r")
ALIGNED_ROWS = 1000  # held at a time to size the columns, which never narrow again


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


class Column(NamedTuple):
    key: str  # its name in a row, in JSON and in CSV
    title: str | None  # its heading in a table; None leaves it out of tables
    show: Callable[[Any], str] = str
    numeric: bool = False


def print_rows(columns: Sequence[Column], rows: Iterable[Row], format: Format) -> None:
    """Write to standard output as the rows arrive. JSON and CSV hold the values as they are."""
    match format:
        case Format.TABLE:
            _print_table([column for column in columns if column.title is not None], rows)
        case Format.JSON:
            print("[", end="")
            for position, row in enumerate(rows):
                print("," * bool(position) + "\n ", json.dumps({c.key: row[c.key] for c in columns}), end="")
            print("\n]")
        case Format.CSV:
            writer = csv.writer(sys.stdout, lineterminator="\n")
            writer.writerow(column.key for column in columns)
            writer.writerows([_csv_cell(row[column.key]) for column in columns] for row in rows)


def _csv_cell(value: object) -> object:
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, str):
        return "'" * value.startswith(FORMULA_MARKS) + printable(value)
    return value


def cell(column: Column, row: Row) -> str:
    return "-" if row[column.key] is None else printable(column.show(row[column.key]))


def _print_table(columns: list[Column], rows: Iterable[Row]) -> None:
    from rich.cells import cell_len

    body = ([cell(column, row) for column in columns] for row in rows)
    lines = chain([[str(column.title) for column in columns]], body)
    widths = [0] * len(columns)
    while page := list(islice(lines, ALIGNED_ROWS)):
        widths = [max(width, *map(cell_len, texts)) for width, texts in zip(widths, zip(*page))]
        for line in page:
            gaps = [" " * (width - cell_len(text)) for text, width in zip(line, widths)]
            padded = (gap + text if c.numeric else text + gap for c, text, gap in zip(columns, line, gaps))
            print("  ".join(padded).rstrip())
