"""From a workload as it is spelt on the command line to its program."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sketchtune import workloads
from sketchtune.analysis.constants import LAYOUT_FREE
from sketchtune.cli.options import open_database
from sketchtune.errors import Error
from sketchtune.ir.sizes import size_variables
from sketchtune.language.func import PrimFunc, parse_file
from sketchtune.report.records import KEY_DIGITS, signature
from sketchtune.report.text import printable
from sketchtune.runtime.model.file import is_saved_model

if TYPE_CHECKING:
    from sketchtune.database import Database, Workload

SHORTEST_PREFIX = 4  # as in git: anything shorter is more likely a slip than a key
LISTED = 20  # lines in one message


def resolve(spelling: str, db: str, layout_free: Sequence[str] = ()) -> PrimFunc:
    """Find the program that a spelling names, and mark its constant inputs. Files and built-ins come before records."""
    func = defined(spelling) or _tuned(spelling, db)
    if names := [size.name for size in size_variables(func) if not size.has_range]:
        start = spelling + ("," if "=" in spelling.rpartition(":")[2] else ":")
        fixed, ranged = (start + ",".join(f"{name}={value}" for name in names) for value in ("128", "1..512"))
        raise Error(f"{func.name} has the symbolic size {', '.join(names)}; fix it: {fixed}, or give a range: {ranged}")
    return func.with_attr(LAYOUT_FREE, sorted({_position(func, name) for name in layout_free})) if layout_free else func


def is_model(spelling: str) -> bool:
    return spelling.lower().endswith(".onnx")


def defined(spelling: str) -> PrimFunc | None:
    """Return the program of the file or the built-in that a spelling names, or None if it names neither."""
    if is_model(spelling):
        raise Error(
            f"{spelling} is a whole model; name one of its workloads, as `sketchtune profile` lists them, "
            "or save or export all of it with `sketchtune compile`"
        )
    if is_saved_model(Path(spelling)):
        raise Error(f"{spelling} is a saved model, which `run`, `profile` and `compile` take; tune its ONNX file")
    head, _, tail = spelling.partition(":")
    if head.upper() in map(str.upper, workloads.names()):
        return workloads.get(head, **_settings(tail.lower()))
    path, _, name = spelling.rpartition(":")
    if "=" in name and not os.path.isfile(spelling) and (func := defined(path)):
        return func.specialize(_settings(name))
    for file, function in ((spelling, None), (path, name or None)):
        if os.path.isfile(file) or file.endswith(".py"):
            return parse_file(file, function)
    return None


def stored(spelling: str, database: Database) -> list[Workload]:
    """Find the stored workloads that a spelling names. A name stands for all that were tuned under it, at any size."""
    known = database.workloads()
    found = _matches(spelling, known)
    # A name in the database need not be a valid spelling of anything else.
    if not found and (func := defined(spelling)):
        found = [workload for workload in known if _unmarked(workload.func) == _unmarked(func)]
    if not found:
        raise Error(f"{database} has no workload {spelling!r}; it has{_listing(known) or ' none'}")
    return found


def only(found: Sequence[Workload]) -> Workload:
    if len(found) != 1:
        raise Error(f"name one workload, by its key if need be; there are{_listing(found) or ' none'}")
    return found[0]


def indented(lines: Sequence[str]) -> str:
    """Format choices as an indented list, for the end of an error message."""
    more = [f"and {len(lines) - LISTED} more"] if len(lines) > LISTED else []
    return "".join(f"\n  {printable(line)}" for line in [*lines[:LISTED], *more])


def _tuned(spelling: str, db: str) -> PrimFunc:
    with open_database(db) as database:
        known = database.workloads()
    if found := _matches(spelling, known):
        workload = only(found)
        return replace(workload.func, name=workload.name)
    others = f"; {database} has{_listing(known)}" if known else ""
    raise Error(
        f"unknown workload {spelling!r}: give a TVMScript file or one of {', '.join(workloads.names())}{others}"
    )


def _settings(text: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for item in filter(None, text.split(",")):
        name, _, value = map(str.strip, item.partition("="))
        try:
            settings[name] = value if name in ("dtype", "accumulate") else size_of_text(value)
        except ValueError:
            raise Error(f"cannot read the size {item!r}; write numbers or ranges by name: gmm:m=1..512,n=64") from None
    return settings


def size_of_text(text: str) -> int | range:
    """Read `64`, or `1..512` with both its ends, or `32..512..32` with a step. Other text is a `ValueError`."""
    match list(map(int, text.split(".."))):
        case [number]:
            return number
        case [first, last, *step] if len(step) < 2:
            return range(first, last + 1, *step)
    raise ValueError(text)


def _position(func: PrimFunc, parameter: str) -> int:
    inputs = {param.name: position for position, param in enumerate(func.params) if param.role == "input"}
    for name, position in inputs.items():
        if parameter in (name, str(position)):
            return position
    known = ", ".join(f"{name} ({position})" for name, position in inputs.items())
    raise Error(f"--layout-free takes an input by name or position, not {parameter!r}; {func.name} has {known}")


def _unmarked(func: PrimFunc) -> PrimFunc:
    return replace(func, attrs={key: value for key, value in func.attrs.items() if key != LAYOUT_FREE})


def _matches(spelling: str, known: list[Workload]) -> list[Workload]:
    folded = _folded(spelling)
    return (
        [workload for workload in known if workload.name == spelling]
        or [workload for workload in known if _folded(workload.name) == folded]
        or [workload for workload in known if len(folded) >= SHORTEST_PREFIX and workload.key.startswith(folded)]
    )


def _folded(name: str) -> str:
    """Normalise a name's letter case, and its accents, which some systems store as separate characters."""
    return unicodedata.normalize("NFC", name).casefold()


def _listing(known: Sequence[Workload]) -> str:
    return indented([f"{w.key[:KEY_DIGITS]}  {w.name}  {signature(w.func)}" for w in known])
