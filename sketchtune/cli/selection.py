"""Which of a database's records a command line asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sketchtune.cli.models import read_model, require_model
from sketchtune.cli.options import open_database
from sketchtune.cli.spelling import defined, indented, is_model, only, stored
from sketchtune.errors import Error
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.variants import Ends, joined, up_to, variant_ends
from sketchtune.target import Target, spelt_out
from sketchtune.target.cuda import CUDA_ARCHS

if TYPE_CHECKING:
    from sketchtune.database import Database, Record, Workload


def existing(db: str) -> Database:
    database = open_database(db)
    if not database.exists():
        raise Error(f"there are no records in {database}; run `sketchtune tune` first, or name a database with --db")
    return database


def with_models(
    database: Database,
    spellings: Sequence[str] | None,
    shapes: Sequence[str] | None,
    operators: Sequence[str] | None,
    winograd: bool,
) -> list[str]:
    """Replace each ONNX file among the spellings by the keys of its workloads that the database has."""
    require_model(spellings or (), shapes, operators)
    result = []
    for spelling in spellings or ():
        if not is_model(spelling):
            result.append(spelling)
            continue
        known = {workload.key for workload in database.workloads()}
        model = read_model(spelling, shapes, operators, winograd)
        keys = dict.fromkeys(workload.func.key for kind in ("cpu", "cuda") for workload in model.workloads_for(kind))
        if known.isdisjoint(keys):
            raise Error(f"{database} has no workload of {spelling} at these sizes; run `sketchtune tune` on it first")
        result += [key for key in keys if key in known]
    return result


def funcs(database: Database, spellings: Sequence[str] | None) -> list[PrimFunc] | None:
    """Return the programs that the spellings name, or None, which to a `Database` means all."""
    return [workload.func for workload in _with_variants(database, spellings)] if spellings else None


def targets(database: Database, target: str | None) -> Sequence[Target | None]:
    """Return the stored targets that fit `--target`; without that option just None, which means all."""
    return list(dict.fromkeys(on for _, on in pairs(database, None, target))) if target else [None]


def pairs(database: Database, spellings: Sequence[str] | None, target: str | None) -> list[tuple[Workload, Target]]:
    """List each chosen workload with each fitting target on which it has records."""
    fits = _fitting(target)
    return [(w, on) for w in _with_variants(database, spellings) for on in database.targets(w.func) if fits(on)]


def one_record(database: Database, spelling: str | None, target: str | None, id: int | None) -> Record:
    """Return the record with this id, or a workload's best. Among several targets, this machine's is chosen."""
    if id is not None:
        if spelling or target:
            raise Error("--record says it all; leave out the workload and the target")
        return database.record(id)
    found, fits = _workloads(database, [spelling] if spelling else None), _fitting(target)
    if not spelling:
        smaller = {func for workload in found for func in _variants(workload.func).values()}
        found = [workload for workload in found if workload.func not in smaller]
    if spelling and len(found) > 1 and (func := defined(spelling)):
        found = [workload for workload in found if workload.key == func.key] or found
    working = database.summary((workload := only(found)).func)
    if len(fitting := [record for record in working if fits(record.target)]) == 1:
        return fitting[0]
    if (record := database.nearest(workload.func, "cpu")) and record in fitting:
        return record
    choices = indented([f"--record {r.id}  {r.target}  {r.target.model}" for r in working])
    raise Error(
        f"{workload.name} has {'several targets' if fitting else 'no working record'}"
        + (f" for {target}" if target else "")
        + (f"; choose one of{choices}" if choices else "; `sketchtune records --failed` shows what went wrong")
    )


def delivered(database: Database, spelling: str | None, target: str | None, id: int | None) -> Record:
    """Like `one_record`, but a workload's best also has the variants for its smaller sizes, as `compile` gives it."""
    record = one_record(database, spelling, target, id)
    if id is not None or not (variants := _variants(func := record.workload.func)):
        return record
    best = {ends: database.nearest(own, record.target) for ends, own in variants.items()}
    return replace(record, trace=joined(func, record.trace, [(ends, own.trace) for ends, own in best.items() if own]))


def _variants(func: PrimFunc) -> dict[Ends, PrimFunc]:
    return {ends: up_to(func, ends) for ends in variant_ends(func)}


def _with_variants(database: Database, spellings: Sequence[str] | None) -> list[Workload]:
    """The workloads that the spellings name, and those that are tuned for the smaller sizes of their ranges."""
    named = _workloads(database, spellings)
    smaller = {func.key for workload in named for func in _variants(workload.func).values()} if spellings else set()
    found = [*named, *(workload for workload in database.workloads() if workload.key in smaller)] if smaller else named
    return list({workload.key: workload for workload in found}.values())


def _workloads(database: Database, spellings: Sequence[str] | None) -> list[Workload]:
    if not spellings:
        return database.workloads()
    return list({found.key: found for spelling in spellings for found in stored(spelling, database)}.values())


def _fitting(spelling: str | None) -> Callable[[Target], bool]:
    """Make a test of a target against just the options that are spelt out. The records may be another machine's."""
    if not spelling:
        return lambda target: True
    kind, options = spelt_out(spelling)
    # Making a target refuses a mistyped option. The stand-in arch is not compared, and saves asking for a GPU.
    wanted = Target(kind, **({"arch": next(iter(CUDA_ARCHS)), **options} if kind == "cuda" else options))
    return lambda target: all(getattr(target, name) == getattr(wanted, name) for name in ("kind", *options))
