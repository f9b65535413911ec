"""The arguments and options that several commands share."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sketchtune.cli.passwords import reveal
from sketchtune.forks import no_fork
from sketchtune.report.tables import Format

if TYPE_CHECKING:
    from sketchtune.database import Database

SPELLINGS = (
    "A built-in (GMM, gmm:m=1024,n=1024,k=1024), a TVMScript file (ops.py, ops.py:softmax), "
    "or the name or key prefix of a workload in the database."
)

OR_MODEL = f"{SPELLINGS} An ONNX file (model.onnx) stands for all its workloads."

# As people, tables and JSON write them.
MOMENTS = ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]

OneWorkload = Annotated[str, Argument(help=SPELLINGS, metavar="WORKLOAD")]
AnyWorkload = Annotated[str | None, Argument(help=SPELLINGS, metavar="WORKLOAD")]
AnyWorkloads = Annotated[list[str] | None, Argument(help=SPELLINGS, metavar="WORKLOAD")]
WorkloadsOrModels = Annotated[list[str] | None, Argument(help=OR_MODEL, metavar="WORKLOAD")]
Db = Annotated[str, Option("--db", callback=reveal, help="The database of records.", metavar="PATH|URL")]
Target = Annotated[str, Option(help="The processor, such as cpu, cpu:cores=4 or cuda.")]
AnyTarget = Annotated[str | None, Option(help="Only the targets that fit this, such as cpu, cpu:cores=4 or cuda.")]
RecordId = Annotated[int | None, Option("--record", help="A record, in place of a workload's best.", metavar="ID")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", help="A model's input=1,3,224,224, or a size=1..512; may be repeated.", metavar="NAME=SIZES"),
]
Winograd = Annotated[bool, Option(help="Let a model's 3x3 convolutions use Winograd's algorithm, which rounds more.")]
Operators = Annotated[
    list[str] | None,
    Option("--operator", help="Your TVMScript for a model's operator; may be repeated.", metavar="TYPE=FILE"),
]
Formatted = Annotated[Format, Option(help="JSON and CSV give times in seconds.")]


@no_fork()
def open_database(db: str) -> "Database":
    """Open what `--db` names. SQLAlchemy is slow to import, so that waits until now."""
    from sketchtune.database import Database

    return Database(db)
