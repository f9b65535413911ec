import csv
import json

import pytest

from sketchtune.report.tables import Column, Format, print_rows
from sketchtune.report.text import duration

COLUMNS = [Column("name", "name"), Column("latency", "time", duration, numeric=True), Column("extra", None)]
ROWS = [
    {"name": "[bold]矩阵[/]", "latency": 0.00125, "extra": [1, 2]},
    {"name": '=SUM("a",1)', "latency": None, "extra": -1},
    {"name": "\x1b[2J\n", "latency": 4.2e-5, "extra": None},
]


def test_a_table_is_aligned_and_its_names_stay_text(capsys):
    print_rows(COLUMNS, ROWS, Format.TABLE)
    assert capsys.readouterr().out.splitlines() == [
        "name              time",
        "[bold]矩阵[/]  1.25 ms",
        '=SUM("a",1)          -',
        r"\x1b[2J\n      42.0 us",
    ]


@pytest.mark.parametrize("rows", [ROWS, []])
def test_json_holds_the_values_as_they_are(capsys, rows):
    print_rows(COLUMNS, iter(rows), Format.JSON)
    assert json.loads(capsys.readouterr().out) == rows


def test_csv_holds_no_formula(capsys):
    print_rows(COLUMNS, ROWS, Format.CSV)
    assert list(csv.reader(capsys.readouterr().out.splitlines())) == [
        ["name", "latency", "extra"],
        ["[bold]矩阵[/]", "0.00125", "[1, 2]"],
        ['\'=SUM("a",1)', "", "-1"],
        [r"\x1b[2J\n", "4.2e-05", ""],
    ]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(4e-11, "0.0400 ns"), (8e-8, "80.0 ns"), (9.994e-4, "999 us"), (9.996e-4, "1.00 ms"), (1234.5, "1234 s")],
)
def test_durations_have_three_digits(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize("format", Format)
def test_rows_are_printed_before_all_have_arrived(capsys, format):
    def rows():
        yield from ROWS[:1] * 2000
        assert capsys.readouterr().out.count("\n") >= 1000

    print_rows(COLUMNS, rows(), format)
