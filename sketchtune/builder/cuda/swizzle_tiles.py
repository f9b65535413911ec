"""Lay out the shared buffers that matrix instructions read, and give those instructions their addresses.

A tile keeps the direction in which it is filled, so that its copy stays in vectors; only 8-bit ones must run along the
depth. It is cut into panels whose rows are 32, 64 or 128 bytes long, and the 16-byte chunks of each row are permuted
so that eight rows meet in no bank. `wgmma` and TMA know this layout, and `ldmatrix` is told each row.
"""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from sketchtune.analysis.stores import NestedStore, nested_stores
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import kernel_pass
from sketchtune.builder.cuda.fragments import LANES_PER_LINE, LINES, REGISTER_BYTES, FragmentLayout
from sketchtune.builder.cuda.kernels import SHARED_ALIGNMENT
from sketchtune.builder.cuda.threads import THREAD
from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.edits import redirect
from sketchtune.ir.expr import Buffer, Extern, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.instructions import DEPTH_BYTES, WARP
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import For, Stmt, Store
from sketchtune.target import Target

CHUNK_BYTES, WIDEST_PANEL_BYTES = 16, 128
TILE_ALIGNMENT = LINES * WIDEST_PANEL_BYTES  # The hardware permutes by the bits of an address.
WARPGROUP_ROWS = 64
SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # in a matrix descriptor, by the bytes in a panel's row


class _Use(NamedTuple):
    corner: Load
    depth_is_last: bool  # of the buffer's two last dimensions
    breadth: int | None  # for `wgmma`, its extent in the other


def swizzled(tile: Buffer, row: Index, column: Index) -> tuple[Index, Index, Index]:
    """Where an element lies, in a buffer whose last dimensions are the panels, their rows and their columns."""
    width, chunk = tile.shape[-1], CHUNK_BYTES // dtypes.itemsize(tile.dtype)
    key, place = row % LINES // (LINES * chunk // width), column % width // chunk
    place = ops.index(ops.op("bitxor", place, key)) if key != ZERO else place
    return column // width, row, place * chunk + column % chunk


@kernel_pass
def swizzle_tiles(kernel: For, target: Target) -> For:
    uses: dict[Buffer, list[_Use]] = {}
    for expr in ptx.calls(kernel.body, ptx.LDMATRIX, ptx.WGMMA, ptx.WGMMA_RS):
        for use in _uses(expr):
            uses.setdefault(use.corner.buffer, []).append(use)
    thread = kernel.attrs[THREAD]
    stores = {site.store.buffer: site for site in nested_stores(kernel.body)}
    turned = {buffer: _is_turned(own, stores.get(buffer), thread) for buffer, own in uses.items()}
    tiles = {buffer: _in_panels(buffer, own, turned[buffer]) for buffer, own in uses.items()}
    originals = {tile: buffer for buffer, tile in tiles.items()}

    def placed(load: Load) -> Load:
        if load.buffer not in originals:
            return load
        row, column = load.indices[-2:][:: -1 if turned[originals[load.buffer]] else 1]
        return Load(load.buffer, (*load.indices[:-2], *swizzled(load.buffer, row, column)))

    def addressed(store: Store) -> Stmt:
        """Give an instruction its addresses. This runs first, while the indices are still those of the matrix."""
        match store.value:
            case Extern(ptx.LDMATRIX, (Index() as by_columns, Index() as crossed, Load() as corner)):
                is_across = _uses(store.value)[0].depth_is_last == turned[corner.buffer]
                row = _row_of(corner, thread.index % WARP, bool(by_columns.const), bool(crossed.const), is_across)
                return ptx.call(ptx.LDMATRIX, Index(int(is_across)), Load(store.buffer, store.indices), row)
            case Extern(ptx.WGMMA, (Index() as columns, Load() as a, Load() as b)):
                across = [use.depth_is_last == turned[use.corner.buffer] for use in _uses(store.value)]
                layouts = [_descriptor(tiles[load.buffer], is_across) for load, is_across in zip((a, b), across)]
                constants = map(Index, map(int, (*across, *layouts)))
                return ptx.call(ptx.WGMMA, columns, *constants, Load(store.buffer, store.indices), a, b)
            case Extern(ptx.WGMMA_RS, (Index() as columns, Load() as a, Load() as b)):
                is_across = not turned[b.buffer]
                constants = map(Index, (int(is_across), _descriptor(tiles[b.buffer], is_across)))
                return ptx.call(ptx.WGMMA_RS, columns, *constants, Load(store.buffer, store.indices), a, b)
            case Extern(ptx.MMA, (Load() as a, Load() as b)):
                return ptx.call(ptx.MMA, Load(store.buffer, store.indices), a, b)
        return store

    body = Rewrite(on_store=addressed).body(kernel.body)
    if not tiles:
        return replace(kernel, body=body)
    body = redirect(placed, buffers=tiles).body(body)
    return replace(kernel, body=body, attrs={**kernel.attrs, SHARED_ALIGNMENT: TILE_ALIGNMENT})


def _uses(instruction: Extern) -> list[_Use]:
    match instruction:
        case Extern(ptx.LDMATRIX, (Index() as by_columns, Index() as crossed, Load() as corner)):
            return [_Use(corner, by_columns == crossed, None)]
        case Extern(ptx.WGMMA, (Index() as columns, Load() as a, Load() as b)):
            return [_Use(a, True, WARPGROUP_ROWS), _Use(b, False, columns.const)]
        case Extern(ptx.WGMMA_RS, (Index() as columns, _, Load() as b)):
            return [_Use(b, False, columns.const)]
    return []


def _is_turned(uses: list[_Use], fill: NestedStore | None, thread: Var) -> bool:
    """Whether the buffer's last two dimensions change places."""
    buffer = uses[0].corner.buffer
    if buffer.itemsize == 1:
        if len({use.depth_is_last for use in uses}) > 1:
            raise Error(f"tensor cores cannot read the 8-bit {buffer.name} in both directions; give each use a copy")
        return not uses[0].depth_is_last
    if not fill:
        return False
    vectors = [loop.var for loop in fill.loops if loop.kind == "vectorized"]
    first = {loop.var: ZERO for loop in fill.loops}
    for var in (*vectors, thread, *reversed(first)):
        start, after = (Rewrite(first | {var: Index(step)}).indices(fill.store.indices[-2:]) for step in (0, 1))
        if (steps := [b - a for a, b in zip(start, after)]) in ([ZERO, Index(1)], [Index(1), ZERO]):
            return steps[1] == ZERO
    return False


def _in_panels(buffer: Buffer, uses: list[_Use], turned: bool) -> Buffer:
    size, step = buffer.itemsize, -1 if turned else 1
    rows, columns = buffer.shape[-2:][::step]
    columns += -columns % (DEPTH_BYTES // size)
    # An operand that runs across the panels takes whole ones.
    across = [use.breadth for use in uses if use.breadth and use.depth_is_last == turned]
    width = gcd(WIDEST_PANEL_BYTES // size, columns, *across)
    for use in (use for use in uses if use.breadth):
        row, column = use.corner.indices[-2:][::step]
        grain = width if use.depth_is_last == turned else DEPTH_BYTES // size
        if row % LINES != ZERO or column % grain != ZERO or MEMORY in row.vars | column.vars:
            raise Error(
                f"wgmma cannot start at {buffer.name}{list(use.corner.indices)}; start at multiples of the "
                "instruction's own sizes"
            )
    return replace(buffer, shape=(*buffer.shape[:-2], columns // width, rows + -rows % LINES, width), strides=None)


def _row_of(corner: Load, lane: Index, by_columns: bool, crossed: bool, is_across: bool) -> Load:
    """The address that a lane gives `ldmatrix`: each eight lanes give the rows of one piece, as they lie in memory."""
    layout = FragmentLayout(WARP, REGISTER_BYTES // dtypes.itemsize(corner.dtype), by_columns)
    line, along = (ZERO, lane % LINES) if is_across else (lane % LINES, ZERO)
    offsets = layout.element(line * LANES_PER_LINE, lane // LINES, along)[:: -1 if crossed else 1]
    return Load(corner.buffer, (*corner.indices[:-2], *(a + b for a, b in zip(corner.indices[-2:], offsets))))


def _descriptor(tile: Buffer, is_across: bool) -> int:
    """A matrix descriptor without its address: the steps from panel to panel and from eight rows to the next."""
    rows, row_bytes = tile.shape[-2], tile.shape[-1] * dtypes.itemsize(tile.dtype)
    leading, stride = rows * row_bytes if is_across else CHUNK_BYTES, LINES * row_bytes
    return leading // CHUNK_BYTES << 16 | stride // CHUNK_BYTES << 32 | SWIZZLE_MODES[row_bytes] << 62
