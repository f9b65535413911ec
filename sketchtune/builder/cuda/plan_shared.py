"""Give each shared buffer an offset in its block's memory. Those that are never needed at the same time overlap."""

from dataclasses import replace

from sketchtune.builder.cuda.edits import flat_map, kernel_pass, map_children
from sketchtune.builder.cuda.kernels import SHARED_ALIGNMENT, allocated, span_bytes, used
from sketchtune.builder.workspace import pack
from sketchtune.errors import Error
from sketchtune.ir.edits import scope
from sketchtune.ir.expr import Buffer
from sketchtune.ir.stmt import Block, Body, For, Stmt, substatements
from sketchtune.target import Target

OFFSETS = "shared_offsets"  # an attribute of a kernel, in place of the scopes of these buffers


@kernel_pass
def plan_shared(kernel: For, target: Target) -> For:
    buffers = [buffer for buffer in allocated(kernel.body) if buffer.scope == "shared"]
    offsets = pack(buffers, flat_map(kernel.body, _steps), kernel.attrs.get(SHARED_ALIGNMENT, target.vector_bytes))
    if (needed := packed_bytes(offsets)) > target.limits.shared_bytes:
        sizes = ", ".join(f"{buffer.name} {span_bytes(buffer):,}" for buffer in offsets)
        raise Error(
            f"a block needs {needed:,} bytes of shared memory ({sizes}), and {target.arch} has "
            f"{target.limits.shared_bytes:,}; use smaller tiles, or compute them at an inner loop"
        )
    return replace(kernel, body=flat_map(kernel.body, _without_shared), attrs={**kernel.attrs, OFFSETS: offsets})


def packed_bytes(offsets: dict[Buffer, int]) -> int:
    """The size of the memory that holds buffers at these offsets."""
    return max((offset + span_bytes(buffer) for buffer, offset in offsets.items()), default=0)


def _steps(stmt: Stmt) -> Body:
    """A statement as parts that run one after the other. A loop is opened if no shared data outlive an iteration."""
    inner = substatements(stmt)
    carries = isinstance(stmt, For) and any(b.scope == "shared" for b in used(inner).difference(allocated(inner)))
    return flat_map(inner, _steps) if isinstance(stmt, For | Block) and not carries else (stmt,)


def _without_shared(stmt: Stmt) -> Body:
    if not isinstance(stmt, Block):
        return map_children(stmt, _without_shared)
    kept = (buffer for buffer in stmt.definition.allocs if buffer.scope != "shared")
    return scope(kept, flat_map(stmt.definition.body, _without_shared))
