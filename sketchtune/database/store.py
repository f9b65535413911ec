"""The database of tuning records."""

import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import IO, Any, Self, TypeAlias, Unpack

import sqlalchemy as sa

from sketchtune.database import dumps, exchange, queries, schema, writing
from sketchtune.database.location import Location, open_storage
from sketchtune.database.queries import Filters
from sketchtune.database.ranking import Ranking
from sketchtune.database.reading import Reader, brief_record_of, checked, unpacked
from sketchtune.database.record import BriefRecord, Counts, Pruned, Record, Trial, Workload
from sketchtune.database.storage import Row
from sketchtune.errors import DatabaseError, Error, needs_memory
from sketchtune.language.func import PrimFunc
from sketchtune.paths import path_of
from sketchtune.target import Target

DEFAULT_PATH = "sketchtune.db"
KEEP = 50  # records of a workload and target that `prune` leaves: about as many as a resumed run learns from
MOST = (1 << 62) - 1  # an id or a count that SQL's integers still hold

Funcs: TypeAlias = PrimFunc | Sequence[PrimFunc] | None
AnyTarget: TypeAlias = Target | str | None


class Database:
    """Tuning records in a SQLite file, on a PostgreSQL server, or for None in memory. The first write makes a file.

    Where `func` or `target` is optional, None stands for all programs or all targets, and `func` may also be a list.
    """

    def __init__(self, path_or_url: Location = DEFAULT_PATH) -> None:
        self._storage = open_storage(path_or_url)
        try:
            self._storage.holds_tables()
        except DatabaseError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        return self._storage.name

    def __repr__(self) -> str:
        return f"<Database {self}>"

    @property
    def path(self) -> Path | None:
        """The file, if this database is one."""
        return self._storage.path

    def close(self) -> None:
        self._storage.close()

    def exists(self) -> bool:
        """Whether anything has been written here."""
        return self._storage.holds_tables()

    # Listing

    @needs_memory("list the records")
    def records(
        self,
        func: Funcs = None,
        target: AnyTarget = None,
        *,
        order: queries.Order = "id",
        limit: int | None = None,
        **filters: Unpack[Filters],
    ) -> list[Record]:
        """List the records, failed ones too. They come oldest first, unless `order` is "newest" or "latency"."""
        return list(self.scan(func, target, order=order, limit=limit, **filters))

    def scan(
        self,
        func: Funcs = None,
        target: AnyTarget = None,
        *,
        order: queries.Order = "id",
        limit: int | None = None,
        **filters: Unpack[Filters],
    ) -> Iterator[Record]:
        """Yield the same records as `records`, one at a time and in bounded memory."""
        if order not in queries.ORDERS:
            raise Error(f"records cannot be ordered by {order!r}; the orders are {', '.join(queries.ORDERS)}")
        limit = None if limit is None else _whole(limit, "limit")
        ids = queries.IDS.where(*queries.matching(*_keys(func, target), **filters)).order_by(*queries.ORDERS[order])
        rows = self._storage.stream(queries.RECORDS, ids, limit)
        return islice(Reader(self._storage, _listed(func)).records(rows), limit)

    def measurements(
        self, func: Funcs = None, target: AnyTarget = None, **filters: Unpack[Filters]
    ) -> Iterator[BriefRecord]:
        """Yield the cheap fields of each record, oldest first. No trace is read, so this is far faster than `scan`."""
        ids = queries.IDS.where(*queries.matching(*_keys(func, target), **filters)).order_by(schema.records.c.id)
        return Reader(self._storage).intact(self._storage.stream(queries.BRIEF_RECORDS, ids), brief_record_of, "record")

    def tried(self, func: PrimFunc, target: Target | str, timing: str) -> Iterator[tuple[str, list[Any]]]:
        """Yield the sketch and the decisions of each record that has both. No trace is read."""
        columns = schema.records.c

        def decode(row: Row) -> tuple[str, list[Any]] | None:
            sketch, decisions = checked(unpacked(row), "sketch", "decisions").values()
            return None if sketch is None or decisions is None else (sketch, decisions)

        ids = queries.IDS.where(*queries.matching(*_keys(func, target), timing=timing))
        rows = self._storage.stream(sa.select(*columns["id", "sketch", "decisions"]), ids)
        return Reader(self._storage).intact(rows, decode, "record")

    def count(self, func: Funcs = None, target: AnyTarget = None, **filters: Unpack[Filters]) -> int:
        return self._count(queries.matching(*_keys(func, target), **filters))

    def record(self, id: int) -> Record:
        """The record with this id."""
        rows = self._storage.rows(queries.RECORDS.where(schema.records.c.id == id)) if 0 < id <= MOST else []
        for record in Reader(self._storage).records(rows):
            return record
        raise Error(f"{self} has no {'intact ' * bool(rows)}record {id}; `sketchtune records` lists them")

    def workloads(self) -> list[Workload]:
        return self._workloads(sa.true())

    def workload(self, key: str) -> Workload:
        for workload in self._workloads(schema.workloads.c.key == key):
            return workload
        raise Error(f"{self} has no intact workload with the key {key}; `sketchtune best` lists them")

    def targets(self, func: PrimFunc) -> list[Target]:
        """The targets on which this function has records."""
        return [target for _, target in self._pairs(Reader(self._storage, [_checked(func)]), func, None)]

    def alike(self, kind: str) -> list[tuple[str, list[float], Target]]:
        """List the key and point of each workload of this `likeness.kind`, once for each target with a latency."""
        reader, workloads = Reader(self._storage), schema.workloads
        query = queries.pairs(None, None, successful=True).where(workloads.c.kind == kind)

        def decode(row: Row) -> tuple[str, list[float], Target] | None:
            fields, target = checked(unpacked(row), "key", "point"), reader.target(row["target_id"])
            return (fields["key"], fields["point"], target) if target else None

        rows = self._storage.rows(query.add_columns(*workloads.c["id", "key", "point"]))
        return list(reader.intact(rows, decode, "workload"))

    # The best

    def best(self, func: PrimFunc, target: Target | str = "cpu") -> Record | None:
        """The pinned record; else the latest comparison's winner, unless a later record beat it; else the fastest."""
        return self._ranking(func, target).best()

    def nearest(self, func: PrimFunc, target: Target | str = "cpu") -> Record | None:
        """The best record on this processor, at the core count nearest to the target's that has one."""
        return next(self.in_order_of_merit(func, target), None)

    def in_order_of_merit(self, func: PrimFunc, target: Target | str) -> Iterator[Record]:
        """The record that `nearest` gives, and then those that would take its place one after another."""
        wanted = Target.of(target)
        found = [other for other in self.targets(func) if other.processor == wanted.processor]
        # Of two core counts that are equally near, the schedule for the greater has enough parallel work.
        for other in sorted(found, key=lambda other: (abs(other.cores - wanted.cores), -other.cores)):
            ranking, passed_over = self._ranking(func, other), set[int]()
            while record := ranking.best(passed_over):
                yield record
                passed_over.add(record.id)

    def summary(self, func: Funcs = None, target: AnyTarget = None) -> list[Record]:
        """The best record of each workload and target that has one."""
        reader = Reader(self._storage, _listed(func))
        found = (Ranking(reader, workload.key, on.key).best() for workload, on in self._pairs(reader, func, target))
        return [record for record in found if record]

    def leaders(self, func: PrimFunc, target: Target | str, count: int) -> list[Record]:
        """List the best records, from the best down. Unlike `best`, this does not check that their traces replay."""
        return self._ranking(func, target).leaders(_whole(count, "count"))

    def pin(self, record: Record | int) -> None:
        """Make a record, given as such or by id, the best of its workload and target until `unpin`."""
        if isinstance(record, int):
            record = self.record(record)
        if record.latency is None:
            raise Error(f"record {record.id} failed ({record.error!r}); pin one that has a latency")
        _ = record.schedule  # A record that does not replay could never be the best.
        row = sa.select(*schema.records.c["workload_id", "target_id", "id"]).filter_by(uid=record.uid)
        if not self._storage.rows(row):
            raise Error(f"that record is not in {self}; pin it in the database that it came from")
        with self._storage.writing() as connection:
            connection.execute(_unpin(record.workload.key, record.target))
            connection.execute(schema.pins.insert().from_select(["workload_id", "target_id", "record_id"], row))

    def unpin(self, func: PrimFunc, target: Target | str = "cpu") -> None:
        if self.exists():
            with self._storage.writing() as connection:
                connection.execute(_unpin(_checked(func).key, Target.of(target)))

    # Storing

    def add(
        self, func: PrimFunc, target: Target | str, trials: Iterable[Trial], name: str | None = None
    ) -> list[Record]:
        """Store trials, all or none. A `name` renames the workload. Adding no trials tests that writing works."""
        target, created, added = Target.of(target), time.time(), []
        if not isinstance(name, str | None):
            raise Error(f"a workload's name must be a string, not {name!r}")
        with self._storage.writing() as connection:
            owner = _owner(connection, func, target)
            this = schema.workloads.c.id == owner["workload_id"]
            name = name or connection.execute(sa.select(schema.workloads.c.name).where(this)).scalar_one()
            connection.execute(schema.workloads.update().where(this).values(writing.packed({"name": name})))
            workload, moment = Workload(name, func.key, func), datetime.fromtimestamp(created, UTC)
            for trial in trials:
                fields = {field: getattr(trial, field) for field in Trial.__dataclass_fields__}
                fields |= {"latency": _finite(trial.latency), "predicted": _finite(trial.predicted)}
                uid, row = uuid.uuid4().hex, fields | owner | {"trace": trial.trace.as_json(), "created": created}
                id = writing.insert(connection, schema.records, **row, uid=uid)
                added.append(Record(**fields, id=id, uid=uid, workload=workload, target=target, created=moment))
        return added

    def add_comparison(self, func: PrimFunc, target: Target | str, latencies: Mapping[int, float]) -> None:
        """Store the latencies, by record id, of records that were timed side by side."""
        records, comparisons = schema.records, schema.comparisons
        if not latencies:
            return
        with self._storage.writing() as connection:
            # Another process may have pruned some meanwhile.
            if not (ids := connection.scalars(queries.IDS.where(records.c.id.in_(list(latencies)))).all()):
                return
            owner = _owner(connection, func, Target.of(target))
            connection.execute(records.update().filter_by(**owner).where(~records.c.settled).values(settled=True))
            standing = comparisons.update().filter_by(**owner).where(~comparisons.c.superseded)
            connection.execute(standing.values(superseded=True))
            comparison = writing.insert(connection, comparisons, **owner, uid=uuid.uuid4().hex, created=time.time())
            rows = [{"comparison_id": comparison, "record_id": id, "latency": float(latencies[id])} for id in ids]
            connection.execute(schema.finalists.insert(), rows)

    def mark_failed(self, ids: Sequence[int], error: str) -> None:
        """Turn records into failures, because their kernel passed the check once and has failed it since."""
        with self._storage.writing() as connection:
            for table in (schema.finalists, schema.pins):
                connection.execute(table.delete().where(table.c.record_id.in_(ids)))
            connection.execute(
                schema.records.update().where(schema.records.c.id.in_(ids)).values(latency=None, error=error)
            )

    # Sharing and tidying

    @needs_memory("merge the database")
    def merge(self, source: "Database | str | os.PathLike[str]") -> Counts:
        """Add what another database has and this one lacks, all or none."""
        if isinstance(source, Database):
            return exchange.merge(source._storage, self._storage)
        with closing(open_storage(source, read_only=True)) as storage:
            if not storage.holds_tables():
                raise Error(f"there is no database at {storage.name} to merge; check its name")
            return exchange.merge(storage, self._storage)

    @needs_memory("write the dump")
    def dump(self, destination: str | os.PathLike[str] | IO[str]) -> Counts:
        """Write everything as JSON Lines, to a path or an open text file."""
        if isinstance(destination, str | os.PathLike) or not hasattr(destination, "write"):
            with dumps.replacing(path_of(destination, "dump")) as file:
                return self.dump(file)
        return dumps.write(exchange.Export(self._storage), destination)

    @needs_memory("load the dump")
    def load(self, source: str | os.PathLike[str] | IO[Any]) -> Counts:
        """Merge a dump, from a path or an open file. If a line is bad, it is named and nothing is added."""
        if not isinstance(source, str | os.PathLike) and hasattr(source, "read"):
            with dumps.as_text(source) as text:
                return exchange.add_entries(self._storage, dumps.read(text, str(getattr(source, "name", "the dump"))))
        try:
            with open(path_of(source, "load"), "rb") as file:
                return self.load(file)
        except OSError as error:
            raise Error(f"cannot read {source}: {error.strerror}") from None

    def prune(
        self,
        func: Funcs = None,
        target: AnyTarget = None,
        *,
        keep: int = KEEP,
        failed_only: bool = False,
        before: datetime | None = None,
        dry_run: bool = False,
    ) -> list[Pruned]:
        """Remove failures, and all but the `keep` fastest of each workload and target. The best and the pinned stay."""
        keep, records, pruned = _whole(keep, "keep"), schema.records, []
        only = queries.matching(None, None, failed=failed_only or None)
        only += [] if before is None else [records.c.created < before.timestamp()]
        reader = Reader(self._storage, _listed(func))
        if not (pairs := self._pairs(reader, func, target)):
            return []
        with self._storage.reading() if dry_run else self._storage.writing() as connection:
            for workload, on in pairs:
                keys = workload.key, on.key
                doomed = queries.surplus(*keys, Ranking(reader, *keys).protected(), keep) + only
                total = self._count(queries.belongs_to(records, *keys))
                removed = (
                    self._count(doomed) if dry_run else connection.execute(records.delete().where(*doomed)).rowcount
                )
                if removed:
                    pruned.append(Pruned(workload, on, removed, total - removed))
            if not dry_run:
                empty = ~sa.exists().where(schema.finalists.c.comparison_id == schema.comparisons.c.id)
                connection.execute(schema.comparisons.delete().where(empty))
        if pruned and not dry_run:
            self._storage.compact()
        return pruned

    def _ranking(self, func: PrimFunc, target: Target | str) -> Ranking:
        return Ranking(Reader(self._storage, [_checked(func)]), func.key, Target.of(target).key)

    def _pairs(self, reader: Reader, func: Funcs, target: AnyTarget) -> list[tuple[Workload, Target]]:
        rows = self._storage.rows(queries.pairs(*_keys(func, target)))
        found = ((reader.workload(row["workload_id"]), reader.target(row["target_id"])) for row in rows)
        return [(workload, on) for workload, on in found if workload and on]

    def _workloads(self, condition: queries.Condition) -> list[Workload]:
        reader, id = Reader(self._storage), schema.workloads.c.id
        found = (reader.workload(row["id"]) for row in self._storage.rows(sa.select(id).where(condition).order_by(id)))
        return [workload for workload in found if workload]

    def _count(self, conditions: list[queries.Condition]) -> int:
        query = sa.select(sa.func.count().label("count")).select_from(schema.records).where(*conditions)
        return sum(row["count"] for row in self._storage.rows(query))


def _listed(func: Funcs) -> Sequence[PrimFunc]:
    funcs = [] if func is None else func if isinstance(func, list | tuple) else [func]
    return list(map(_checked, funcs))


def _checked(func: object) -> PrimFunc:
    if not isinstance(func, PrimFunc):
        raise Error(f"records are found by a PrimFunc, not by {func!r}; `workloads()` gives each one as its .func")
    return func


def _keys(func: Funcs, target: AnyTarget) -> tuple[list[str] | None, str | None]:
    return None if func is None else [f.key for f in _listed(func)], None if target is None else Target.of(target).key


def _whole(number: int, what: str) -> int:
    if not isinstance(number, int) or number < 0:
        raise Error(f"{what} must be a whole number, 0 or more, not {number!r}")
    return min(number, MOST)


def _finite(number: float | None) -> float | None:
    return float(number) if number is not None and math.isfinite(number) else None


def _owner(connection: sa.Connection, func: PrimFunc, target: Target) -> dict[str, int]:
    return {"workload_id": writing.workload_id(connection, func), "target_id": writing.target_id(connection, target)}


def _unpin(workload_key: str, target: Target) -> sa.Delete:
    return schema.pins.delete().where(*queries.belongs_to(schema.pins, workload_key, target.key))
