"""Trying alternatives inside a rule, and noting why one came to nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sketchtune.errors import ScheduleError
from sketchtune.schedule.schedule import Schedule

_log = logging.getLogger(__name__)
_reasons: ContextVar[list[str]] = ContextVar("reasons")


@contextmanager
def attempt(sch: Schedule) -> Iterator[None]:
    """Apply the primitives in a `with` block, or none of them if one is refused."""
    try:
        with sch.atomically():
            yield
    except ScheduleError as refusal:
        _note("refused", getattr(refusal, "summary", refusal))


@contextmanager
def branch(sch: Schedule, results: list[Schedule]) -> Iterator[Schedule]:
    """A copy of `sch` to work on, which joins the `results` unless a primitive is refused."""
    with attempt(copy := sch.copy()):
        yield copy
        results.append(copy)


def pass_over(sch: Schedule, reason: str) -> list[Schedule]:
    """What a rule returns to leave a block alone."""
    _note("passed over", reason)
    return [sch]


@contextmanager
def noted_reasons() -> Iterator[list[str]]:
    """A list that gathers each refusal, and each reason for passing a block over, within the `with` block."""
    token = _reasons.set(reasons := list[str]())
    try:
        yield reasons
    finally:
        _reasons.reset(token)


def _note(event: str, reason: object) -> None:
    _log.debug("  %s: %s", event, reason)
    if (reasons := _reasons.get(None)) is not None:
        reasons.append(str(reason))
