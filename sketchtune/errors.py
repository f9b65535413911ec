"""The error classes. Every refusal names its cause and the fix."""

from typing import Any


class Error(Exception):
    """Something sketchtune refuses to do. One that ends a tuning run carries the best so far as `result`."""

    result: Any = None


class ParseError(Error):
    """A mistake in a TVMScript program."""


class ScheduleError(Error):
    """A schedule primitive, or a decision, that would not keep the program's meaning."""


class DatabaseError(Error):
    """A database that cannot be opened, read or written."""


class BudgetError(Error):
    """Nothing failed, but the budget ended before some program had a candidate measured."""
