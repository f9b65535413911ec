"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from sketchtune.cli.passwords import reveal
from sketchtune.report.tables import Format

SPELLINGS = (
    "A built-in (GMM, gmm:m=1024,n=1024,k=1024), a TVMScript file (ops.py, ops.py:softmax), "
    "or the name or key prefix of a workload in the database."
)

# As people, tables and JSON write them.
MOMENTS = ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]

Workload = Annotated[str, Argument(help=SPELLINGS, metavar="WORKLOAD")]
AnyWorkload = Annotated[str | None, Argument(help=SPELLINGS, metavar="WORKLOAD")]
AnyWorkloads = Annotated[list[str] | None, Argument(help=SPELLINGS, metavar="WORKLOAD")]
Db = Annotated[str, Option("--db", callback=reveal, help="The database of records.", metavar="PATH|URL")]
Target = Annotated[str, Option(help="The processor, such as cpu, cpu:cores=4 or cuda.")]
AnyTarget = Annotated[str | None, Option(help="Only the targets that fit this, such as cpu, cpu:cores=4 or cuda.")]
RecordId = Annotated[int | None, Option("--record", help="A record, in place of a workload's best.", metavar="ID")]
Formatted = Annotated[Format, Option(help="JSON and CSV give times in seconds.")]
