"""A database in one file, or in memory."""

import os
import sqlite3
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from pathlib import Path
from typing import cast

import sqlalchemy as sa

from sketchtune.database.storage import LOCK_TIMEOUT, Storage
from sketchtune.errors import DatabaseError

# SQLite's smallest page. It takes some shorter files for empty databases, and would write over them.
SMALLEST_FILE = 512

_NO_ROOM = "the disk may be full, or the file at a limit of size. Earlier records are safe; make room and run again"
_DAMAGED = "the file is damaged; restore a copy, or save what is left with the sqlite3 shell's .recover"
_ADVICE = {
    sqlite3.SQLITE_FULL: _NO_ROOM,
    sqlite3.SQLITE_IOERR: _NO_ROOM,
    sqlite3.SQLITE_BUSY: f"another process has held it for {LOCK_TIMEOUT} seconds; try again when that has finished",
    sqlite3.SQLITE_READONLY: "get write access to the file and its folder, or use a copy",
    sqlite3.SQLITE_CANTOPEN: "check that its folder exists, the permissions, and the space on the disk",
}


class SQLite(Storage):
    """The rollback journal is kept: a write-ahead log would be a second file, and needs write access to be read."""

    def __init__(self, path: Path | None, read_only: bool = False) -> None:
        self.path = path
        self._read_only = f"{path} was opened only to be read" if read_only else None  # why it cannot be written
        pool = sa.QueuePool if path else sa.StaticPool
        engine = sa.create_engine("sqlite://", creator=partial(_connect, path or ":memory:"), poolclass=pool)
        super().__init__(str(path or "the database in memory"), engine)

    def holds_tables(self) -> bool:
        if self.path and not self._current:
            if not os.path.exists(self.path):
                return False
            if not self.path.is_file() or 0 < self.path.stat().st_size < SMALLEST_FILE:
                raise self._not_ours()
        return super().holds_tables()

    def writing(self) -> AbstractContextManager[sa.Connection]:
        if self._read_only:
            raise DatabaseError(self._read_only)
        return super().writing()

    def compact(self) -> None:
        # This takes room for a second copy. Without that, the file stays as large, and later records fill its gaps.
        with self._thread, suppress(sa.exc.OperationalError), self._engine.connect() as connection:
            connection.exec_driver_sql("VACUUM")

    def _begin(self, connection: sa.Connection, write: bool) -> None:
        # SQLite waits for a write lock that is asked for at the start, but fails at once on one asked for after a read.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def _failure(self, verb: str, cause: BaseException | None) -> DatabaseError:
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF  # without the extended part
        if code == sqlite3.SQLITE_NOTADB:
            return self._not_ours()
        return DatabaseError(f"cannot {verb} {self.name}: {cause}; {_ADVICE.get(code, _DAMAGED)}")

    def _version(self, connection: sa.Connection) -> str | None:
        version = super()._version(connection)
        kinds = connection.scalars(sa.text("SELECT DISTINCT lower(type) FROM sqlite_master")).all()
        if version is None and kinds:
            raise self._not_ours()
        if "trigger" in kinds:
            raise DatabaseError(f"{self.name} holds a trigger, and code in a database is never run; drop the trigger")
        return version

    def _upgrade(self) -> None:
        """Upgrade the file; or, if it cannot be written, a temporary copy that is read in its place."""
        if not self._read_only:
            try:
                return self._make_current()
            except DatabaseError as error:
                self._read_only = str(error)
        self._engine.dispose()
        self._engine = sa.create_engine("sqlite://", creator=self._copy, poolclass=sa.StaticPool)
        return self._make_current()

    def _copy(self) -> sqlite3.Connection:
        copy = _connect("")
        with closing(_connect(cast(Path, self.path))) as original:
            original.backup(copy)
        return copy


def _connect(path: Path | str) -> sqlite3.Connection:
    # Python's own handling of transactions is off: it would leave schema changes outside them.
    connection = sqlite3.connect(path, timeout=LOCK_TIMEOUT, isolation_level=None, check_same_thread=False)
    connection.text_factory = partial(str, encoding="utf-8", errors="replace")  # One bad byte must not fail a query.
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection
