"""Records as rows of a table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from sketchtune.analysis.constants import layout_free
from sketchtune.ir.index import Symbolic, Var
from sketchtune.ir.sizes import size_variables
from sketchtune.language.func import PrimFunc
from sketchtune.report.tables import Column, Row
from sketchtune.report.text import duration, figure
from sketchtune.target import Target

if TYPE_CHECKING:
    from sketchtune.database import Record, Workload

KEY_DIGITS = 8  # tell a few thousand workloads apart
ERROR_WIDTH = 80  # a table shows the start of an error; JSON and CSV have all of it

_ID = Column("id", "record", numeric=True)
_WORKLOAD = Column("workload", "workload"), Column("key", "key", lambda key: key[:KEY_DIGITS])
_SHAPES = Column("shapes", "shapes")
_TARGET = Column("target", "target"), Column("processor", None)
_SPEED = Column("latency", "time", duration, numeric=True), Column("gflops", "GFLOP/s", figure, numeric=True)
_PINNED = Column("pinned", "", lambda pinned: "pinned" if pinned else "")

BEST = (*_WORKLOAD, _SHAPES, *_TARGET, *_SPEED, _ID, Column("created", None), _PINNED)
PRUNED = (*_WORKLOAD, _SHAPES, *_TARGET, *(Column(key, key, "{:,}".format, True) for key in ("removed", "kept")))
RECORDS = (
    _ID,
    *_WORKLOAD,
    *_TARGET,
    *_SPEED,
    Column("sketch", "sketch"),
    Column("decisions", None),
    Column("predicted", None),
    Column("timing", None),
    Column("spent", None),
    Column("pinned", None),
    Column("created", "created", lambda text: f"{datetime.fromisoformat(text).astimezone():%Y-%m-%d %H:%M}"),
    Column("error", "error", lambda text: text if len(text) <= ERROR_WIDTH else f"{text[: ERROR_WIDTH - 4]} ..."),
)


def row(record: Record) -> Row:
    fields = "id", "latency", "gflops", "sketch", "decisions", "predicted", "timing", "spent", "pinned", "error"
    return {
        **subject(record.workload, record.target),
        **{field: getattr(record, field) for field in fields},
        "created": record.created.isoformat(timespec="seconds"),
    }


def subject(workload: Workload, target: Target) -> Row:
    return {
        "workload": workload.name,
        "key": workload.key,
        "shapes": signature(workload.func),
        "target": str(target),
        "processor": target.model,
    }


def with_processors(columns: Sequence[Column], records: Iterable[Record]) -> Sequence[Column]:
    """Return the columns, with that of the processor shown in tables if the records are from several."""
    if len({record.target.model for record in records}) < 2:
        return columns
    return [column._replace(title=column.key) if column.key == "processor" else column for column in columns]


@lru_cache
def signature(func: PrimFunc) -> str:
    """The shapes of the parameters, such as "64x32 32x16* 64x16"; a star marks one whose layout is free."""
    marked = layout_free(func)
    shapes = [("x".join(map(_extent, b.shape)) or "scalar") + "*" * (b in marked) for b in func.buffers]
    ranges = [f"{n.name}={n.lo}..{n.hi}" + f"..{n.step}" * (n.step > 1) for n in size_variables(func) if n.has_range]
    return " ".join([*shapes, *ranges])


def _extent(extent: int) -> str:
    return (
        f"({extent!r})".replace(" ", "")
        if isinstance(extent, Symbolic) and not isinstance(extent.size.atom, Var)
        else repr(extent)
    )
