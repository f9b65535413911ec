"""Machine code from the cache on disk. It is for kernels that are delivered: a search's candidates would flood it."""

from sketchtune import cache
from sketchtune.builder import Compiled, compile_func
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.intrinsics import users_definitions
from sketchtune.schedule.schedule import replayed
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target


def program_key(func: PrimFunc, target: Target, *more: object) -> str:
    """Return the cache's key for what is made of a program, for a target, and depends on `more` besides.

    A program's own key leaves out its names, but traces find blocks by name, and code names buffers in its errors.
    """
    names = [func.name, *(buffer.name for buffer in func.buffers)]
    return cache.key(func.key, func.original.key, func.script(), names, users_definitions(), target.as_json(), *more)


def code_key(func: PrimFunc, trace: Trace, target: Target) -> str:
    return program_key(func, target, "code", trace.as_json())


def code_of(func: PrimFunc, trace: Trace, target: Target) -> Compiled:
    """Return the code of a program under a trace that has all its decisions. If it is cached, nothing is replayed."""
    return cache.cached(code_key(func, trace, target), lambda: compile_func(replayed(func, trace).func, target))
