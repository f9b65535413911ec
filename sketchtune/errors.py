"""The error classes. Every refusal names its cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any


class Error(Exception):
    """Something sketchtune refuses to do. One that ends a tuning run carries the best so far as `result`."""

    result: Any = None


class ParseError(Error):
    """A mistake in a TVMScript program."""


class ScheduleError(Error):
    """A schedule primitive, or a decision, that would not keep the program's meaning."""


class BoundsError(Error):
    """An access outside its buffer. A program with ranges may have one at some sizes only."""


class DatabaseError(Error):
    """A database that cannot be opened, read or written."""


class BudgetError(Error):
    """Nothing failed, but the budget ended before some program had a candidate measured."""


@contextmanager
def needs_memory(purpose: str) -> Iterator[None]:
    """Turn a `MemoryError` into an `Error`. It wraps what a user calls, as a block or as a decorator."""
    try:
        yield
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        raise Error(f"there is not enough memory to {purpose}{detail}; use smaller sizes, or free some") from None


class Cause(StrEnum):
    """Why a trial failed. A record's `error` is this word, a colon and the details."""

    BUILD = "build"
    CRASH = "crash"
    TIMEOUT = "timeout"
    MISMATCH = "mismatch"
