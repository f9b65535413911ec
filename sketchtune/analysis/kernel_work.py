"""A GPU kernel as plain numbers: all that an estimate of its time needs, as a `Nest` is for a CPU.

These are counts, and no times. They are read from a scheduled tree, or worked out from a plan that was never applied.
"""

from typing import NamedTuple

from sketchtune.analysis.access import Access
from sketchtune.analysis.warp import Request
from sketchtune.ir.index import Var

COMPILER_UNROLL = 16  # iterations that the compiler unrolls unasked
FRAGMENT_UNROLL = 1024  # those of a lane in a fragment's loops, which lowering unrolls since they index registers
FRAGMENT_RUN = 2  # neighbours in a row of a fragment that a lane holds


class Transfer(NamedTuple):
    """What one access of a store moves."""

    scope: str  # "global", "shared" or "local"
    write: bool
    itemsize: int
    elements: float  # of one thread. One that stays in a register over a loop counts once.
    request: Request | None = None  # of a warp; None if it is local
    block_bytes: int = 0  # the sectors of global memory that a block touches
    all_bytes: int = 0  # and that the whole grid does
    is_repeat: bool = False  # whether an earlier store of the block has read those sectors
    is_indexed: bool = False  # whether a rolled loop moves through a local array, which then cannot be in registers


class StoreWork(NamedTuple):
    """A store under its loops within a block."""

    transfers: tuple[Transfer, ...]  # the write first
    operations: tuple[str, ...]
    unrolled: int  # the iterations of the loops that become straight-line code
    rolled: int  # of those that stay loops
    threads: int  # of those over threads, or over warps if it uses a fragment
    lanes: int = 1  # the threads that share a fragment's loops among them, though none of these is bound
    sharing: int = 1  # the threads that write one element together
    guards: int = 0
    irregularities: int = 0
    auto_unroll: int = 0
    fetches: int = 0  # the tiles that it puts into shared memory, or that its instruction waits for
    stages: int = 1  # of the pipeline around it
    by_tma: bool = False  # whether TMA feeds that pipeline
    slots: int = 0  # from which TMA stores its results
    instruction: str = ""  # of the tensor cores


class KernelWork(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int  # of a block
    local_bytes: int  # of a thread
    stores: tuple[StoreWork, ...]
    virtual_threads: int = 1


def unroll_limit(steps: int, lanes: int) -> int:
    """The iterations that become straight-line code, under a pragma of so many steps."""
    return max(steps, COMPILER_UNROLL if lanes == 1 else FRAGMENT_UNROLL) * lanes


def irregularities(access: Access) -> int:
    """The conditions around an access, and the terms of its indices that are not affine."""
    return len(access.facts) + sum(not isinstance(atom, Var) for index in access.indices for atom, _ in index.terms)
