"""The two files of a MetaSchedule work directory, which have a JSON value on each line."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from sketchtune.database.record import DAMAGE
from sketchtune.errors import Error
from sketchtune.importers.tvm.workloads import function_from_base64
from sketchtune.language.func import PrimFunc

RECORDS, WORKLOADS = "database_tuning_record.json", "database_workload.json"
_KINDS = {"llvm": "cpu", "c": "cpu", "nvptx": "cuda"}


class Reason(StrEnum):
    """Why a line of the records is not used."""

    DAMAGED = "damaged or cut off"
    OTHER_TARGET = "for another kind of target"
    WORKLOAD = "of a workload that cannot be used"
    REPLAY = "with a trace that does not replay"
    FAILED = "failed to build, or failed the check"
    KNOWN = "in the database already"
    SLOW = "not among the fastest in TVM"


class Unused(NamedTuple):
    line: int
    reason: Reason
    details: str = ""


class Entry(NamedTuple):
    line: int
    trace: Any
    seconds: float  # TVM's, on its machine and from its code. It only says what to try first.


@dataclass
class Log:
    entries: dict[PrimFunc, list[Entry]]  # the fastest first
    unused: list[Unused]


def read_log(folder: Path, kind: str) -> Log:
    """Read the records that are for a kind of target."""
    if not all((folder / name).is_file() for name in (RECORDS, WORKLOADS)):
        raise Error(f"{folder} is no work directory of MetaSchedule; give the folder with {RECORDS} and {WORKLOADS}")
    workloads = dict(enumerate(text for _, text in _lines(folder / WORKLOADS)))

    @cache
    def workload(position: int) -> PrimFunc | str:
        """A function, or why there is none."""
        try:
            return function_from_base64(json.loads(workloads[position])[1])
        except DAMAGE as error:
            why = explained(error) if position in workloads else f"{WORKLOADS} has only {len(workloads)}"
            return f"workload {position}: {why}"

    log = Log(defaultdict(list), [])
    for line, text in _lines(folder / RECORDS):
        try:
            position, (trace, times, target, *_) = json.loads(text)
            entry, made_for = Entry(line, trace, fmean(times or [math.inf])), target["kind"] if target else kind
            if _KINDS.get(made_for, made_for) != kind:
                log.unused.append(Unused(line, Reason.OTHER_TARGET, f"it is for {made_for}, not for {kind}"))
            elif isinstance(func := workload(position), str):
                log.unused.append(Unused(line, Reason.WORKLOAD, func))
            else:
                log.entries[func].append(entry)
        except DAMAGE as error:
            log.unused.append(Unused(line, Reason.DAMAGED, explained(error)))
    for entries in log.entries.values():
        entries.sort(key=lambda entry: entry.seconds)
    return log


def explained(error: BaseException) -> str:
    """An error in one line."""
    first = str(error).partition("\n")[0]
    return first if isinstance(error, Error) else f"{type(error).__name__}: {first}"


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())
