"""Whether a program with ranges is runnable at every size. If that cannot be proved, each size is checked as it comes.

Its kernel would not crash on an access out of bounds, since accesses are clipped. It would return a result, where the
same program at that fixed size is refused.
"""

from collections.abc import Sequence
from dataclasses import replace

from sketchtune.analysis.access import Access
from sketchtune.analysis.bounds import every_access
from sketchtune.analysis.runnable import require_runnable
from sketchtune.analysis.symbolic import implied
from sketchtune.analysis.unwritten import Reads, reads_of_allocations
from sketchtune.errors import Error, ScheduleError
from sketchtune.ir.index import MEMORY
from sketchtune.ir.sizes import has_ranges, real_shape, size_variables
from sketchtune.ir.stmt import Block, Definition, definitions, memoised
from sketchtune.language.func import PrimFunc, at_sizes
from sketchtune.schedule.symbolic import with_guards


def require_runnable_at(func: PrimFunc, sizes: Sequence[int]) -> None:
    """Refuse sizes at which the program goes out of bounds, or reads what it has not written."""
    if _is_proved(func):
        return
    try:
        require_runnable(at_sizes(func, sizes))
    except Error as error:
        values = ", ".join(f"{size.name}={value}" for size, value in zip(size_variables(func), sizes))
        raise Error(f"at {values}: {error}") from None


def writes_before_reading(func: PrimFunc) -> bool:
    """Whether a program is proved to read only such elements of its intermediates as it has written."""
    root = _guarded(func.root) if has_ranges(func) else func.root
    return root is not None and all(reads is Reads.WRITTEN for reads in reads_of_allocations(root).values())


def _is_proved(func: PrimFunc) -> bool:
    if _is_proved not in func.root.memo:
        root = _guarded(func.root)
        is_inside = root is not None and all(map(_stays_inside, every_access(replace(func, root=root))))
        buffers = (*func.buffers, *(buffer for own in definitions((Block(func.root),)) for buffer in own.allocs))
        has_shapes = all(size.lo >= 0 for buffer in buffers for size in real_shape(buffer))
        func.root.memo[_is_proved] = is_inside and has_shapes and writes_before_reading(func)
    return bool(func.root.memo[_is_proved])


def _stays_inside(access: Access) -> bool:
    """An index from data is checked by the kernel."""
    sides = [
        (index, size) for index, size in zip(access.indices, real_shape(access.buffer)) if MEMORY not in index.vars
    ]
    return all(
        implied(room, access.facts, least_divisor=1) for index, size in sides for room in (index, size - 1 - index)
    )


@memoised
def _guarded(root: Definition) -> Definition | None:
    try:
        return with_guards(Block(root)).definition
    except ScheduleError:
        return None
