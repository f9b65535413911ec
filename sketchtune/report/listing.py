"""A record as source code."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sketchtune.report.text import duration, printable

if TYPE_CHECKING:
    from sketchtune.database import Record


def as_python(record: Record) -> str:
    """A whole script that leaves the record's schedule in `sch`."""
    outcome = duration(record.latency) if record.latency else f"failed with {record.error}"
    heading = f"Record {record.id}, {record.workload.name} on {record.target}, {outcome}"
    program = record.workload.func.script().replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    # The heading is not on the first two lines, where Python would take "coding:" in a name for the file's encoding.
    return (
        f"import sketchtune\n\n# {printable(heading)}\n"
        f'func = sketchtune.parse("""\n{program}""")\n\n'
        f"sch = sketchtune.Schedule(func)\n{record.trace}"
    )
