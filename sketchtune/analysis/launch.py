"""What a GPU kernel asks of the device, worked out from the scheduled tree. Each top-level statement is a kernel."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple, TypeGuard

from sketchtune.analysis.access import Access, accesses, writes
from sketchtune.analysis.dependence import by_buffer, private_loops
from sketchtune.analysis.region import aligned_strides, touched
from sketchtune.ir.annotations import ALIGNMENT, INSTRUCTION
from sketchtune.ir.edits import guarded
from sketchtune.ir.expr import Buffer, Region
from sketchtune.ir.instructions import FRAGMENT_LANES, INSTRUCTIONS, WARP
from sketchtune.ir.stmt import Block, Body, For, Stmt, memoised, substatements, walk
from sketchtune.target import Target

# On the serial loop that directly holds the copies into shared memory: how many iterations' copies are kept at once.
PIPELINE_STAGES = "sketchtune.pipeline_stages"
# On the same loop: Hopper's TMA makes those copies, which are then left as two serial loops each.
TMA_LOADS = "sketchtune.copy_engine"
# On a loop that writes out an accumulator fragment: TMA stores it, from this many slots of shared memory for each warp.
STORE_SLOTS = "sketchtune.store_slots"
# On a block: its kernel may use all the shared memory that the target has, not only the static 48 KiB.
DYNAMIC_SHARED = "sketchtune.dynamic_shared"
# On a kernel's block loop: the blocks that must fit a multiprocessor at once. The compiler then spills for no more.
RESIDENT_BLOCKS = "sketchtune.resident_blocks"
# On the same loop: a row that several of its stages load in the same way is loaded once, into registers.
KEEP_ROWS = "sketchtune.keep_rows"
MAX_ROW_BYTES = 256  # of all the rows that one thread keeps: a quarter of its registers
SLOT_BYTES = 16 * 128  # the most that one such slot takes
SPARE_SHARED_BYTES = 2048  # what a kernel on tensor cores loses to its mbarriers and to aligning its tiles

SCOPES = ("global", "shared", "local")  # Fragments have scopes of their own.

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_RESIDENT_BLOCKS = 16  # on one multiprocessor

SECTOR_BYTES = 32  # the least that moves to or from the L2 cache
LINE_BYTES = 128  # a line of the L1 cache, and one word from each of the 32 banks of shared memory


class LaunchShape(NamedTuple):
    """A kernel's grid and block: along each axis, the longest loop bound to it, or 1 if there is none."""

    grid: tuple[int, ...]  # x, y, z
    block: tuple[int, ...]
    virtual_threads: int

    @property
    def blocks(self) -> int:
        return prod(self.grid)

    @property
    def threads(self) -> int:
        return prod(self.block)


class HeldTile(NamedTuple):
    """The part of a shared or local buffer that a block or a thread holds at one time."""

    box: Region
    strides: tuple[int, ...]  # in elements, padded as `storage_align` asked
    copies: int  # one for each stage of a pipeline, or for each virtual thread that has values of its own

    @property
    def bytes(self) -> int:
        elements = self.box.sizes[0] * self.strides[0] if self.strides else 1
        return elements * self.copies * self.box.buffer.itemsize


def bound_to(stmt: Stmt, *axes: str) -> TypeGuard[For]:
    """Whether a statement is a loop that is bound to one of these, such as "threadIdx", "blockIdx.x", or "" for any."""
    return isinstance(stmt, For) and stmt.thread is not None and stmt.thread.startswith(axes)


def bound_loops(body: Body, *axes: str) -> list[For]:
    return [stmt for stmt in walk(body) if bound_to(stmt, *axes)]


def lanes_of(scope: str) -> int:
    """The threads that hold a buffer of this scope together."""
    return FRAGMENT_LANES.get(scope, 1)


@memoised
def launch(kernel: Stmt) -> LaunchShape:
    longest: dict[str, int] = {}
    for loop in walk((kernel,)):
        if isinstance(loop, For) and loop.thread:
            longest[loop.thread] = max(longest.get(loop.thread, 1), loop.extent)
        elif isinstance(loop, For) and (instruction := INSTRUCTIONS.get(loop.attrs.get(INSTRUCTION, ""))):
            longest["threadIdx.x"] = max(longest.get("threadIdx.x", 1), lanes_of(instruction.pattern.c.scope))
    grid, block = (tuple(longest.get(f"{name}.{axis}", 1) for axis in "xyz") for name in ("blockIdx", "threadIdx"))
    return LaunchShape(grid, block, prod(extent for thread, extent in longest.items() if thread.startswith("vthread")))


@memoised
def storage(kernel: Stmt) -> dict[Buffer, HeldTile]:
    """The shared and local buffers that a kernel uses."""
    inside = list(walk((kernel,)))
    loops = {loop.var: loop for loop in inside if isinstance(loop, For)}
    blocks = [block.definition for block in inside if isinstance(block, Block)]
    aligned = {
        (writes(definition)[position], axis): (factor, offset)
        for definition in blocks
        for position, axis, factor, offset in definition.attrs.get(ALIGNMENT, ())
    }
    held = {}
    for body, buffers in _scopes(kernel):
        stages = [loop.attrs.get(PIPELINE_STAGES, 1) for loop in loops.values() if _is_all_of(loop, body)]
        for buffer, found in by_buffer(accesses(body)).items():
            if buffer.scope != "global" and (buffers is None or buffer in buffers):
                home = [loops[var] for var in private_loops(found) if var in loops]
                box, copies = (_in_shared if buffer.scope.startswith("shared") else _in_local)(found, home)
                held[buffer] = HeldTile(box, aligned_strides(box.buffer, box.sizes, aligned), copies * prod(stages))
    return held


def _is_all_of(loop: For, body: Body) -> bool:
    """Whether this is the body of a block that is all that a loop holds, under any guard."""
    return [substatements(stmt) for stmt in guarded(loop.body)[1] if isinstance(stmt, Block)] == [body]


def shared_bytes(kernel: Stmt) -> int:
    """A block's shared memory. Lowering may overlap buffers, and adds a word a warp for a cross-thread reduction."""
    return sum(held.bytes for buffer, held in storage(kernel).items() if buffer.scope.startswith("shared"))


def local_bytes(kernel: Stmt) -> int:
    """The bytes that a thread holds of local buffers and of fragments."""
    own = [(buffer, held) for buffer, held in storage(kernel).items() if not buffer.scope.startswith("shared")]
    return sum(held.bytes // lanes_of(buffer.scope) for buffer, held in own)


def resident_blocks(threads: int, registers: int, shared: int, target: Target) -> int:
    """How many blocks a multiprocessor holds at once, given each thread's registers and each block's shared bytes."""
    limits = target.limits
    if threads > limits.max_threads or registers > limits.registers_per_thread:
        return 0
    slots = -(-threads // WARP) * WARP
    by_threads = min(limits.threads_per_multiprocessor, limits.registers // registers) // slots
    return min(by_threads, target.l1_bytes // max(shared, 1), MAX_RESIDENT_BLOCKS)


def _in_shared(found: list[Access], home: list[For]) -> tuple[Region, int]:
    box = touched(found, {loop.var for loop in home if not bound_to(loop, "vthread", "threadIdx")})
    return box, home[-1].attrs.get(PIPELINE_STAGES, 1) if home else 1


def _in_local(found: list[Access], home: list[For]) -> tuple[Region, int]:
    box = touched(found, {loop.var for loop in home})
    virtual = [loop.var for loop in home if bound_to(loop, "vthread")]
    return box, prod(var.extent for var in virtual if any(var in start.vars for start in box.starts))


def _scopes(kernel: Stmt) -> Iterator[tuple[Body, tuple[Buffer, ...] | None]]:
    """Each body with the buffers that it allocates. The kernel comes first, with None for those from outside it."""
    yield (kernel,), None
    for block in walk((kernel,)):
        if isinstance(block, Block) and block.definition.allocs:
            yield substatements(block), block.definition.allocs
