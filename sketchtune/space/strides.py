"""Padding a buffer's rows, so that a column of it does not crowd into a few of a cache's sets."""

from sketchtune.analysis.access import writes
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.target.cpu import RATES

CROWDED_LINES = 16  # rows that are a multiple of so many lines apart use at most 4 of the 64 sets of L1


def pad_rows(sch: Schedule, block: BlockRV, dim: int = -2) -> None:
    """Put the steps along a dimension of a block's output an odd number of cache lines apart."""
    line = RATES.line_bytes // writes(sch.get(block).definition)[0].itemsize
    sch.storage_align(block, 0, dim, 2 * line, line)


def pad_crowded_rows(sch: Schedule, block: BlockRV) -> None:
    """Spread the rows of a block's output if their length would crowd them."""
    buffer = writes(sch.get(block).definition)[0]
    if len(buffer.shape) > 1 and buffer.shape[-1] * buffer.itemsize % (CROWDED_LINES * RATES.line_bytes) == 0:
        pad_rows(sch, block)
