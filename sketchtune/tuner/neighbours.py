"""Finding the workloads in a database that are most like a program. Their records are hints, and never results."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, NamedTuple

from sketchtune.analysis import likeness
from sketchtune.errors import Error
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

if TYPE_CHECKING:
    from sketchtune.database import Database, Record

HINTING, HINTS_EACH = 4, 12  # workloads, and records of each: replaying them all costs about as much as one batch
# In doublings of a size. Other registers call for other tiles; another model or core count changes less.
OTHER_ARCH, OTHER_MODEL = 4.0, 1.0


class _Alike(NamedTuple):
    key: str
    target: Target
    offset: list[float]  # of its point from that of the program in question


def nearest(database: Database, func: PrimFunc, target: Target) -> Iterator[Record]:
    """The best record of each similar workload, the nearest first. The same program on another target is one too."""
    for other in sorted(_alike(database, func, target), key=lambda other: math.hypot(*other.offset)):
        with suppress(Error):  # A neighbour that cannot be read is no reason to stop.
            if record := database.best(database.workload(other.key).func, other.target):
                yield record


def hints(database: Database, func: PrimFunc, target: Target) -> list[Record]:
    """Fast records of the nearest workloads: the best of each, then the runners-up in turns."""
    rankings = [
        dict.fromkeys([best, *database.leaders(best.workload.func, best.target, HINTS_EACH)])
        for best in islice(nearest(database, func, target), HINTING)
    ]
    return [record for rank in zip_longest(*rankings) for record in rank if record]


def _alike(database: Database, func: PrimFunc, target: Target) -> list[_Alike]:
    here = likeness.point(func)
    return [
        _Alike(key, other, [*(theirs - ours for theirs, ours in zip(point, here)), *_target_offset(other, target)])
        for key, point, other in database.alike(likeness.kind(func))
        if other.kind == target.kind and (key, other.key) != (func.key, target.key) and len(point) == len(here)
    ]


def _target_offset(other: Target, target: Target) -> list[float]:
    """So that of two equally near workloads, the one tuned here comes first."""
    model, cores = other.model != target.model, math.log2(other.cores / target.cores)
    return [OTHER_ARCH * (other.arch != target.arch), OTHER_MODEL * model, OTHER_MODEL * cores]
