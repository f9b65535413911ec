"""A design space, sketch by sketch."""

from collections.abc import Sequence
from textwrap import indent

from sketchtune.report.tables import Column, Format, print_rows
from sketchtune.report.text import printable
from sketchtune.space import Sketch

COLUMNS = [Column(key, key) for key in ("sketch", "size", "sites", "trace")]


def print_design_space(sketches: Sequence[Sketch], format: Format) -> None:
    if format != Format.TABLE:
        rows = [
            {
                "sketch": sketch.name,
                "size": sketch.size,
                "sites": [{"name": site.name, "kind": site.kind, "size": site.size} for site in sketch.sites],
                "trace": str(sketch.trace),
            }
            for sketch in sketches
        ]
        print_rows(COLUMNS, rows, format)
        return
    for number, sketch in enumerate(sketches):
        print(f"sketch {number}: {printable(sketch.name)}, candidates: {sketch.size:,}")
        for position, site in enumerate(sketch.sites):
            named = f", {printable(site.name)} is {site.choices}" if site.kind == "SampleChoice" else ""
            print(f"  site {position}: {site.kind}, choices: {site.size:,}{named}")
        print(indent(str(sketch.trace).rstrip(), "    "), end="\n\n")
    print(f"sketches: {len(sketches)}, candidates: {sum(sketch.size for sketch in sketches):,}")
