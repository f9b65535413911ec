"""Give each intermediate a memory that all who use it can reach: "local", "shared" or "global", the workspace.

A declared scope is widened if the data cross threads or blocks. A small global buffer that does not is narrowed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sketchtune.analysis.launch import SCOPES, bound_loops, bound_to
from sketchtune.builder.cuda.edits import flat_map, map_children
from sketchtune.builder.cuda.kernels import kernels_of, span_bytes, used
from sketchtune.builder.flatten_buffers import span_of, strides_of
from sketchtune.builder.tree import with_body
from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.edits import redirect, scope
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import Var
from sketchtune.ir.instructions import FRAGMENT_LANES
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, If, Stmt, walk
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

# The most that a global buffer takes of a narrower memory: a quarter of the registers, and of the least shared memory.
SMALL_BYTES = {"local": 256, "shared": 12288}

# A buffer's replacement, and the variables that index the dimensions which that has in front.
Moves = Mapping[Buffer, tuple[Buffer, Sequence[Var]]]


def with_copies(buffer: Buffer, variables: Sequence[Var]) -> Buffer:
    """A buffer with one copy of this one for each value of the variables. Whole vectors stay aligned in each."""
    shape, strides, span = buffer.shape, strides_of(buffer), span_of(buffer)
    if buffer.scope != "local" and span * buffer.itemsize > 16:
        span += -span % (16 // buffer.itemsize)
    for var in reversed(variables):
        shape, strides, span = (var.extent, *shape), (span, *strides), span * var.extent
    return replace(buffer, shape=shape, strides=strides)


def moving(moves: Moves) -> Rewrite:
    """The rewrite that redirects the accesses and allocations of buffers to their replacements."""
    leading = {new: tuple(var.index for var in variables) for new, variables in moves.values()}
    buffers = {old: new for old, (new, _) in moves.items()}
    return redirect(lambda load: Load(load.buffer, leading.get(load.buffer, ()) + load.indices), buffers=buffers)


def place_buffers(func: PrimFunc, target: Target) -> PrimFunc:
    outermost, kernels = kernels_of(func)
    if fragment := next((buffer for buffer in outermost if buffer.scope in FRAGMENT_LANES), None):
        raise _strays(fragment)
    moves: dict[Buffer, tuple[Buffer, Sequence[Var]]] = {b: (replace(b, scope="global"), ()) for b in outermost}

    def visit(stmt: Stmt, around: tuple[Var, ...]) -> Body:
        if not isinstance(stmt, Block):
            inside = (*around, stmt.var) if bound_to(stmt, "") else around
            return map_children(stmt, lambda child: visit(child, inside))
        body, buffers = stmt.definition.body, stmt.definition.allocs
        for buffer in buffers:
            placed = replace(buffer, scope=_memory(buffer, body))
            copies = around if placed.scope == "global" else ()
            moves[buffer] = with_copies(placed, copies), copies
        kept = [buffer for buffer in buffers if moves[buffer][0].scope != "global"]
        return scope(kept, flat_map(body, lambda child: visit(child, around)))

    body = flat_map(tuple(kernels), lambda kernel: visit(kernel, ()))
    workspace = [new for new, _ in moves.values() if new.scope == "global"]
    return with_body(func, scope(workspace, moving(moves).body(body)))


def _strays(fragment: Buffer) -> Error:
    return Error(
        f"the fragment {fragment.name} would pass between warps or kernels, but lies in the registers of one; write "
        "and read it under the same loop over warps, and leave the loops over it serial"
    )


def _memory(buffer: Buffer, body: Body) -> str:
    if buffer.scope in FRAGMENT_LANES:
        if buffer in used(tuple(bound_loops(body, "blockIdx", "threadIdx"))):
            raise _strays(buffer)
        return buffer.scope
    wanted = buffer.scope.partition(".")[0]
    if wanted not in SCOPES:
        known = ", ".join(f'"{name}"' for name in (*SCOPES, *FRAGMENT_LANES))
        raise Error(f"buffer {buffer.name} has the scope {buffer.scope!r}; CUDA has {known}")
    if bound_loops(body, "blockIdx"):
        return "global"
    # A condition around a thread loop ends up inside it.
    around = [stmt.condition for stmt in walk(body) if isinstance(stmt, If) and bound_loops((stmt,), "threadIdx")]
    crosses = buffer in used(tuple(bound_loops(body, "threadIdx"))).union(ops.loaded(*around))
    narrowest = "shared" if crosses or wanted == "shared" else "local"
    is_small = span_bytes(buffer) <= SMALL_BYTES[narrowest]
    return narrowest if is_small or wanted in (narrowest, "local") else "global"
