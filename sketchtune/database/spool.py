"""A sequence that may be too long for memory."""

import json
from collections.abc import Iterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, Self

from sketchtune.errors import DatabaseError

PAGE = 500  # items: a few megabytes of records, and fewer than the 999 parameters that any SQLite takes
IN_MEMORY = 1 << 20  # bytes; most spools are far smaller, and never touch the disk


class Spool:
    """JSON data that is written once, and then read back in pages."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # It flushes again what a full disk refused.
            self._file.close()

    def append(self, item: object) -> None:
        try:
            self._file.write(f"{json.dumps(item)}\n".encode())
        except OSError as error:
            raise _no_room(error) from None

    def pages(self) -> Iterator[list[Any]]:
        try:
            self._file.seek(0)
        except OSError as error:
            raise _no_room(error) from None
        # The hint ends a batch of lines by size, so that long items make short pages.
        while lines := self._file.readlines(IN_MEMORY):
            for start in range(0, len(lines), PAGE):
                yield json.loads(b"[%s]" % b",".join(lines[start : start + PAGE]))

    def __iter__(self) -> Iterator[Any]:
        return (item for page in self.pages() for item in page)


def _no_room(error: OSError) -> DatabaseError:
    return DatabaseError(f"cannot write a temporary file in {gettempdir()}: {error.strerror}; make room, or set TMPDIR")
