"""The checks that a program must pass before it is evaluated or built."""

from sketchtune.analysis.bounds import check_bounds
from sketchtune.analysis.unwritten import Reads, reads_of_allocations
from sketchtune.errors import Error
from sketchtune.ir.function import Function
from sketchtune.ir.sizes import require_bounded


def require_runnable(func: Function) -> None:
    """Refuse a program with a symbolic size, an access out of bounds, or a read of an unwritten element."""
    original = func.original  # Primitives preserve these properties, so one check serves all its schedules.
    if require_runnable in original.root.memo:
        return
    require_bounded(original)
    check_bounds(original)
    for buffer, reads in reads_of_allocations(original.root).items():
        if reads is Reads.UNWRITTEN:
            raise Error(
                f"{func.name} reads elements of {buffer.name} that nothing has written yet; write them first, or "
                "start its reduction with T.init"
            )
    original.root.memo[require_runnable] = True
