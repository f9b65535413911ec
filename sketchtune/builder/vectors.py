"""How many iterations of a loop make a vector, and tails that are rounded up to whole ones."""

from sketchtune.builder.tree import stores_in
from sketchtune.ir import dtypes
from sketchtune.ir.index import Index, Var
from sketchtune.ir.stmt import For
from sketchtune.target import Target


def in_register(loop: For, target: Target) -> int:
    """How many iterations of a loop fill a vector register. Half floats are computed as single ones."""
    widest = max((dtypes.itemsize(dtypes.widened(store.buffer.dtype)) for store in stores_in(loop.body)), default=1)
    return target.vector_bytes // widest


def in_vectors(fact: Index, lane: Var, width: int) -> Index:
    """Widen a fact that ends a loop, until it holds for all of the last vector that it reaches."""
    room = fact + lane.index
    return fact if lane in room.vars else room // width * width + (width - 1) - lane.index
