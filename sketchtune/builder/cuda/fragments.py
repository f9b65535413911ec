"""Which thread holds which element of a fragment, and in which register.

All fragments are made of pieces that have 8 lines, shared out four lanes to a line. The lines of A and of C are
rows, and those of B are columns. A warp's tile is two pieces by two; in a warpgroup, the warps' tiles are stacked.
An accumulator of one dimension has an element for each row, of which each of that row's four lanes holds a copy.
"""

from dataclasses import replace
from typing import NamedTuple

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Index, ravel, unravel
from sketchtune.ir.instructions import FRAGMENT_LANES, MATRIX_A, MATRIX_B, WARP, WARPGROUP_A

LINES, LANES_PER_LINE, PIECES = 8, 4, 4
REGISTER_BYTES = 4


class FragmentLayout(NamedTuple):
    lanes: int
    run: int  # the elements that a lane has of one piece, which are neighbours in their line
    by_columns: bool

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns that give each lane `PIECES` runs."""
        lines, length = self.lanes // WARP * 2 * LINES, 2 * LANES_PER_LINE * self.run
        return (length, lines) if self.by_columns else (lines, length)

    def element(self, lane: Index, piece: Index, within: Index) -> tuple[Index, Index]:
        """The row and the column in the tile of one of a lane's elements."""
        warp, line, quarter = unravel(lane, (self.lanes // WARP, LINES, LANES_PER_LINE))
        right, down = unravel(piece, (2, 2))
        across, along = (right, down) if self.by_columns else (down, right)
        line, place = (warp * 2 + across) * LINES + line, (along * LANES_PER_LINE + quarter) * self.run + within
        return (place, line) if self.by_columns else (line, place)

    def holder(self, indices: tuple[Index, ...]) -> tuple[Index, tuple[Index, ...]]:
        """The lane that has an element of the fragment, and its indices among that lane's registers."""
        *leading, row, column = indices
        rows, columns = self.tile
        line, place = (column % columns, row % rows) if self.by_columns else (row % rows, column % columns)
        warp, across, line = unravel(line, (self.lanes // WARP, 2, LINES))
        along, quarter, within = unravel(place, (2, LANES_PER_LINE, self.run))
        piece = across * 2 + along if self.by_columns else along * 2 + across
        lane = ravel((warp, line, quarter), (self.lanes // WARP, LINES, LANES_PER_LINE))
        return lane, (*leading, row // rows, column // columns, piece * self.run + within)

    def row_holder(self, row: Index, quarter: Index) -> tuple[Index, tuple[Index, ...]]:
        """The same for an accumulator of one dimension, and the copy in one of a row's lanes."""
        lane, (tile, _, register) = self.holder((row, Index(0)))
        return lane + quarter, (tile, register // self.run)


def layout_of(fragment: Buffer) -> FragmentLayout:
    size = dtypes.itemsize(fragment.dtype)
    is_operand = fragment.scope in (MATRIX_A, MATRIX_B, WARPGROUP_A)
    if len(fragment.shape) < 1 + is_operand or (is_operand and size > 2):
        raise Error(
            f"buffer {fragment.name} has the scope {fragment.scope}, which is for matrices"
            f'{" of 8 or 16 bits" * is_operand}; give it the scope "local"'
        )
    return FragmentLayout(
        FRAGMENT_LANES[fragment.scope], REGISTER_BYTES // size if is_operand else 2, fragment.scope == MATRIX_B
    )


def registers_of(fragment: Buffer) -> Buffer:
    """The local buffer that holds one lane's share of a fragment."""
    layout = layout_of(fragment)
    if len(fragment.shape) == 1:
        return replace(fragment, shape=(-(-fragment.shape[0] // layout.tile[0]), 2), strides=None, scope="local")
    tiles = (-(-extent // size) for extent, size in zip(fragment.shape[-2:], layout.tile))
    return replace(fragment, shape=(*fragment.shape[:-2], *tiles, PIECES * layout.run), strides=None, scope="local")
