"""The post-processor that rejects what the device cannot launch."""

from collections.abc import Iterator
from itertools import filterfalse

from sketchtune.analysis import launch
from sketchtune.errors import ScheduleError
from sketchtune.ir.stmt import Stmt
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.schedule import Schedule
from sketchtune.space.cuda.classic import MAX_THREADS, MIN_THREADS
from sketchtune.space.patterns import is_claimed
from sketchtune.target import Target

# Each virtual thread is another copy of the code, and what is past a thread's 255 registers spills to memory.
# Both limits are well past what is ever fast, and keep the compiler from taking minutes.
MAX_VIRTUAL_THREADS = 64
MAX_LOCAL_BYTES = 4096

# Left free for lowering: the partial results of a cross-thread reduction, and the alignment of each buffer.
SCRATCH_BYTES = 512


def verify(sch: Schedule, target: Target) -> None:
    for kernel in filterfalse(is_claimed, sch.func.root.body):
        for fault in _faults(kernel, target):
            raise ScheduleError(f"a kernel has {fault}")


def _faults(kernel: Stmt, target: Target) -> Iterator[str]:
    """Each way in which a kernel is past a limit."""
    shape, limits = launch.launch(kernel), target.limits
    attrs = {key: value for block in child_blocks((kernel,)) for key, value in block.definition.attrs.items()}
    least, most = attrs.get(MIN_THREADS, 1), min(attrs.get(MAX_THREADS, limits.max_threads), limits.max_threads)
    if not least <= shape.threads <= most:
        yield f"{shape.threads} threads in a block, and should have {least} to {most}"
    room = target.l1_bytes - SCRATCH_BYTES if launch.DYNAMIC_SHARED in attrs else limits.static_shared_bytes
    for amount, limit, what in (
        *zip(shape.grid, launch.MAX_GRID, (f"blocks along {axis}" for axis in "xyz")),
        *zip(shape.block, launch.MAX_BLOCK, (f"threads along {axis}" for axis in "xyz")),
        (shape.virtual_threads, MAX_VIRTUAL_THREADS, "virtual threads"),
        (launch.shared_bytes(kernel), room, "bytes of shared memory"),
        (launch.local_bytes(kernel), MAX_LOCAL_BYTES, "bytes of local memory in a thread"),
    ):
        if amount > limit:
            yield f"{amount} {what}, and the limit is {limit}"
