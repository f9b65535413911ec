"""The time, peak memory and output of the commands that read a database, as it grows.

python -m benchmarks.listing [RECORDS ...]
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from sketchtune import Database, Trace, workloads
from sketchtune.database import Trial

COMMANDS = (
    "best",
    "records",
    "records --format=json",
    "records --format=csv --sort=latency",
    "report --output=report.html",
)


def fill(path: Path, count: int) -> None:
    """Copies of one record with an empty trace, in batches of 16, at random speeds."""
    with Database(path) as database:
        database.add(workloads.get("GMM"), "cpu", [Trial(Trace(), 1e-3, None, "sketch", [], 1e-3, spent=0.06)])
    with closing(sqlite3.connect(path)) as connection, connection:
        columns = {name: name for _, name, *_ in connection.execute("PRAGMA table_info(records)")}
        columns |= {"id": "NULL", "uid": "'copy' || n", "created": "created + n / 16", "sketch": "'s' || (n % 20)"}
        columns |= {"latency": "1e-4 + abs(random() % 1000000) * 1e-9"}
        connection.execute(
            "WITH RECURSIVE copies(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM copies WHERE n < ?) "
            f"INSERT INTO records SELECT {', '.join(columns.values())} FROM copies, records WHERE id = 1",
            [count],
        )


def main() -> None:
    print("| Records | Command | Seconds | Peak memory, MiB | Output, kB |\n|---|---|---|---|---|")
    for count in map(int, sys.argv[1:] or ["1000", "1000000"]):
        with tempfile.TemporaryDirectory() as name:
            fill(Path(name, "sketchtune.db"), count)
            for command in COMMANDS:
                with open(Path(name, "output"), "w") as output:
                    start = time.monotonic()
                    words = [sys.executable, "-m", "sketchtune", *command.split()]
                    _, status, usage = os.wait4(subprocess.Popen(words, cwd=name, stdout=output).pid, 0)
                assert status == 0, command
                size = Path(name, command.partition("--output=")[2] or "output").stat().st_size
                figures = f"{time.monotonic() - start:.1f} | {usage.ru_maxrss / 1024:.0f} | {size / 1e3:,.0f}"
                print(f"| {count:,} | `{command}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
