"""Limits of size and nesting. Past one, a program is refused at once, before anything can recurse or run away."""

from sketchtune.errors import Error

SOURCE_BYTES = 4 << 20  # some 8,000 printed stages
# Passes recurse up to three frames a level, so these two together stay inside Python's 1,000 frames. Python's own
# parser stops at 200 open brackets.
EXPRESSION_DEPTH = 160
NESTING = 96  # loops, blocks and conditions around a statement; a ten-axis reduction tiled for a GPU has 45
EXPRESSION_SIZE = 20_000  # operations in one expression, a shared part counted at each use
TABLE_ENTRIES = 1024  # of a constant table, each of which is a choice in one expression
RANK = 32  # NumPy broadcasts no more dimensions
ELEMENTS = 1 << 56  # of a buffer or a loop: a byte offset still fits 64 bits
SIZE = (1 << 31) - 1  # the upper end of a range of sizes, which a script's `T.int32` holds
CONSTANT_BITS = 1024  # of an integer computed while parsing: enough for the largest float64
CONSTANT_ITEMS = 1 << 20  # in all the tuples, lists and strings that one parse computes with


def require(amount: int, limit: int, what: str, fix: str) -> None:
    if amount > limit:
        raise Error(f"{what} is past the limit of {limit:,}; {fix}")
