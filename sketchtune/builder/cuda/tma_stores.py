"""Write a fragment out through TMA, which sends whole lines and lets the warp go on meanwhile.

    for tile, piece, within:                    for box:
        C[row, column] = f(sums[...])     ->        wait until the slot has been read
                                                    for tile, piece, within: slot[row, column] = f(sums[...])
                                                    one lane starts C[box] = slot

Each warp has slots of its own, so no barrier is needed. A nest that writes no box of its buffer stays as it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd, prod

from sketchtune.analysis.boxes import BOX_ALIGNMENT, at_edges, boxed
from sketchtune.analysis.launch import STORE_SLOTS, TMA_LOADS, bound_loops
from sketchtune.analysis.stores import NestedStore, nested_stores
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import in_loops, kernel_pass, phase
from sketchtune.builder.cuda.fragments import FragmentLayout
from sketchtune.builder.cuda.kernels import SHARED_ALIGNMENT, count_of, used
from sketchtune.builder.cuda.swizzle_tiles import TILE_ALIGNMENT, WIDEST_PANEL_BYTES, swizzled
from sketchtune.builder.cuda.threads import THREAD
from sketchtune.builder.flatten_buffers import strides_of
from sketchtune.builder.tree import map_loops
from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, scope
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import ZERO, Index, Var, ravel
from sketchtune.ir.instructions import DEPTH_BYTES, WARP
from sketchtune.ir.rewrite import Rewrite, substitute
from sketchtune.ir.stmt import Body, For, If, Stmt, Store, walk
from sketchtune.target import Target

_SUMS = FragmentLayout(WARP, 2, False)  # one warp's accumulator, which is the same in a warpgroup


def slots_of(loops: Sequence[For]) -> int:
    """The most staging slots for each warp that any of these loops asks for."""
    return max((count_of(loop, STORE_SLOTS, 0) for loop in loops), default=0)


@kernel_pass
def store_by_tma(kernel: For, target: Target) -> For:
    stores, thread = list(nested_stores(kernel.body)), kernel.attrs[THREAD]
    if not stores or not (asked := slots_of(stores[-1].loops)):
        return kernel
    if "sm_90" not in target.features:
        raise Error(f"{STORE_SLOTS} needs the feature sm_90, which {target} lacks; remove it")
    last = next(loop for loop in stores[-1].loops if loop.thread)
    others = tuple(other for other in bound_loops(kernel.body, "threadIdx") if other is not last)
    site, *more = nested_stores((last,))
    # The stores land at some time before the kernel ends, so nothing else in it may touch what they write.
    repeats = stores[-1].loops[0] is not last and TMA_LOADS not in kernel.attrs
    tested = ops.loaded(*(stmt.condition for stmt in walk(kernel.body) if isinstance(stmt, If)))
    if more or repeats or site.store.buffer in used(others).union(tested):
        return kernel
    if not (staged := _in_boxes(site, thread, kernel.attrs.get(TMA_LOADS, thread.extent) // WARP, asked)):
        return kernel
    staging, boxes = staged
    body = map_loops(kernel.body, lambda loop: boxes if loop.thread and site.store in walk(loop.body) else (loop,))
    drain = phase(thread, _by_one_lane(thread, ptx.call(ptx.TMA_WAIT, ZERO)))
    attrs = {**kernel.attrs, SHARED_ALIGNMENT: TILE_ALIGNMENT}
    return replace(kernel, body=scope([staging], body + drain), attrs=attrs)


def _in_boxes(site: NestedStore, thread: Var, warps: int, asked: int) -> tuple[Buffer, Body] | None:
    """The buffer of staging slots, and the phase that writes through them; None if the nest writes no box."""
    _, *loops = (loop.var for loop in site.loops)
    if len(loops) not in (3, 4) or not slots_of([site.loops[-2]]) or loops[-1].extent != _SUMS.run:
        return None
    (*above, across, piece, within), (rows, columns) = loops, _SUMS.tile
    result, size = site.store.buffer, site.store.buffer.itemsize
    row, column = _SUMS.element(thread.index % WARP, piece.index, within.index)
    down, right = Var("row", rows), Var("column", across.extent * columns)
    offsets = {down: row, right: across.index * columns + column}
    element = next(_as_box(site, thread, offsets), None)
    width = gcd(right.extent, WIDEST_PANEL_BYTES // size)
    if not element or width * size < DEPTH_BYTES:
        return None
    if result.shape[-1] * size % BOX_ALIGNMENT:  # TMA would round a row up, into the gap before the next.
        return None

    box, tile = Var("box", right.extent // width), Var("tile", width // columns)
    counts = [var.extent for var in (*above, box)]
    slots = gcd(asked, prod(counts))  # so that a persistent block's next tile starts at the first slot again
    staging = Buffer("staging", (warps, slots, 1, rows, width), result.dtype, "shared")
    slot = thread.index // WARP % warps, ravel([var.index for var in (*above, box)], counts) % slots
    write = Store(staging, (*slot, *swizzled(staging, row, tile.index * columns + column)), site.store.value)
    writes = Rewrite({across: box.index * tile.extent + tile.index}).body(branch(site.conditions, (write,)))
    corner = Rewrite({down: ZERO, right: box.index * width})
    place = ptx.tma_operands(result, element, {down: rows, right: width}, corner)
    send = ptx.call(ptx.TMA_STORE, Load(staging, (*slot, ZERO, ZERO, ZERO)), *place)
    body: Body = (
        *_by_one_lane(thread, ptx.call(ptx.TMA_WAIT, Index(slots - 1))),
        ptx.call(ptx.SYNC_WARP),
        For(tile, (For(piece, (For(within, writes, "vectorized"),), "unroll"),), "unroll"),
        ptx.call(ptx.PROXY_FENCE),
        ptx.call(ptx.SYNC_WARP),
        *_by_one_lane(thread, send, ptx.call(ptx.TMA_COMMIT)),
    )
    return staging, phase(thread, in_loops([For(var, (), "unroll") for var in (*reversed(above), box)], body))


def _as_box(site: NestedStore, thread: Var, offsets: dict[Var, Index]) -> Iterator[Load]:
    """The stored element in terms of a row and a column of the warp's box, which stand for these offsets."""
    (down, row), (right, column) = offsets.items()
    warp, lane = Var("warp", thread.extent // WARP), Var("lane", WARP)
    moving = {lane, *(row.vars | column.vars) - {thread}}
    for element in _views(Load(site.store.buffer, site.store.indices)):
        for dim in range(len(element.indices) - 1) if at_edges(element, site.conditions) else ():
            corner = list(element.indices)
            corner[dim], corner[-1] = corner[dim] - row, corner[-1] - column
            if all(moving.isdisjoint(substitute(i, {thread: warp.index * WARP + lane.index}).vars) for i in corner):
                corner[dim], corner[-1] = corner[dim] + down.index, corner[-1] + right.index
                if found := boxed(Load(element.buffer, tuple(corner)), down, right):
                    yield found


def _views(element: Load) -> Iterator[Load]:
    """An element as it is, and with its leading dimensions merged into rows, as a convolution's pixels can be."""
    yield element
    buffer = element.buffer
    if len(buffer.shape) > 2 and not buffer.sizes and strides_of(buffer) == strides_of(replace(buffer, strides=None)):
        matrix = replace(buffer, shape=(prod(buffer.shape[:-1]), buffer.shape[-1]), strides=None)
        yield Load(matrix, (ravel(element.indices[:-1], buffer.shape[:-1]), element.indices[-1]))


def _by_one_lane(thread: Var, *body: Stmt) -> Body:
    return branch([ops.op("eq", thread.index % WARP, 0)], body)
