"""What the CUDA passes share: a program as a list of kernels, and questions about the statements in one."""

from functools import reduce

from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import by_buffer, conflicting
from sketchtune.builder.cuda import ptx
from sketchtune.builder.flatten_buffers import span_of
from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Block, Body, For, Store, walk
from sketchtune.ir.trips import trips_of
from sketchtune.language.func import PrimFunc

SHARED_ALIGNMENT = "shared_alignment"  # an attribute of a kernel whose shared buffers need more than a vector's


def kernels_of(func: PrimFunc) -> tuple[tuple[Buffer, ...], list[For]]:
    """The buffers in the workspace, and the kernels: loops whose iterations are the blocks of a grid."""
    match func.root.body:
        case (Block(definition),):
            workspace, body = definition.allocs, definition.body
        case body:
            workspace = ()
    kernels = [stmt for stmt in body if isinstance(stmt, For)]
    assert len(kernels) == len(body)
    return workspace, kernels


def count_of(loop: For, key: str, least: int) -> int:
    """The value of a loop's annotation that counts something; `least` if the loop has none."""
    count = loop.attrs.get(key, least)
    if type(count) is not int or count < least:
        raise Error(f"{key} of loop {loop.var} is {count!r}; give a whole number, {least} or more")
    return count


def first_trip(loop: For) -> Index:
    """The iteration at which a loop's guard lets it start. It is within the loop's extent, or at that."""
    return _extreme("min", Index(loop.extent), _extreme("max", ZERO, *trips_of(loop).starts))


def end_of_trips(loop: For) -> Index:
    return _extreme("max", ZERO, _extreme("min", Index(loop.extent), *trips_of(loop).stops))


def _extreme(name: str, *indices: Index) -> Index:
    return reduce(lambda a, b: ops.index(ops.op(name, a, b)), indices)


def span_bytes(buffer: Buffer) -> int:
    return span_of(buffer) * buffer.itemsize


def allocated(body: Body) -> list[Buffer]:
    return [buffer for stmt in walk(body) if isinstance(stmt, Block) for buffer in stmt.definition.allocs]


def written(body: Body) -> set[Buffer]:
    return {stmt.buffer for stmt in walk(body) if isinstance(stmt, Store)}


def loaded(body: Body) -> set[Buffer]:
    return {expr.buffer for expr in all_expressions(body) if isinstance(expr, Load)}


def used(body: Body) -> set[Buffer]:
    return written(body) | loaded(body)


def exchanged(body: Body, thread: Var) -> set[Buffer]:
    """The buffers with an element that two threads may touch in the phases of `body`, one of them to write it."""
    found = [a._replace(loops=(thread, *(var for var in a.loops if var is not thread))) for a in accesses(body)]
    # A matrix instruction names one element, and reads many.
    tiles = ops.loaded(*ptx.calls(body, ptx.LDMATRIX, ptx.WGMMA, ptx.WGMMA_RS))
    return {
        buffer
        for buffer, own in by_buffer(found).items()
        if buffer.scope != "local" and any(a.write for a in own) and (buffer in tiles or conflicting(own, [thread]))
    }
