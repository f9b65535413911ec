"""Checking a record of an older code generator before its kernel is delivered. What passed then was other code.

`compile` never writes to a database, so it is the cache that remembers which code has passed.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sketchtune import builder, cache
from sketchtune.builder import Compiled, compile_func
from sketchtune.builder.cached import code_key, program_key
from sketchtune.errors import Error
from sketchtune.forks import no_fork
from sketchtune.target import Target

if TYPE_CHECKING:
    from sketchtune.database import Record


def vetted(record: Record, target: Target, inputs: Mapping[str, Any] | None = None) -> Compiled | None:
    """The record's code. None, with a warning, if it is of an older code generator and now fails the check."""
    func = record.workload.func
    if record.codegen >= builder.VERSION:
        return cache.cached(code_key(func, record.trace, target), lambda: compile_func(record.schedule.func, target))
    passed: Compiled | None = cache.read(key := program_key(func, target, "vetted", record.trace.as_json()))
    if passed:
        return passed
    with no_fork():
        from sketchtune.runner.quick import QuickCheck, checkable_as
        from sketchtune.verify.cases import retypes

    sch, check_target = record.schedule, checkable_as(target)
    try:
        # A schedule that changes types was held to the user's tolerance, which is not stored.
        check = check_target and QuickCheck(sch.func if retypes([sch.trace]) else sch.original, check_target, inputs)
    except Error as error:
        warnings.warn(f"record {record.id} is of an older release, and was not checked again: {error}", stacklevel=2)
        check = None
    try:
        compiled = compile_func(sch.func, target)
        failure = (
            check
            and check_target
            and check.mistake(compiled if check_target == target else compile_func(sch.func, check_target), sch.trace)
        )
    except Error as error:
        failure = f"build: {error}"
    if failure:
        warnings.warn(f"record {record.id} is of an older release, and is passed over: {failure}", stacklevel=2)
        return None
    if check:
        cache.write(key, compiled)
    return compiled
