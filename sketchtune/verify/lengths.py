"""Values for the lengths that mask a program's work, such as `n` in `t < n`: usual ones, and those at the edges."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod

import numpy as np

from sketchtune.analysis.access import facts_of
from sketchtune.analysis.lengths import length_in
from sketchtune.ir import dtypes, ops
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer, Op
from sketchtune.language.func import PrimFunc

USUAL_SHARE = 0.6  # of the capacity; a cache that fills up takes most of its time past the half


def capacities(func: PrimFunc, operations: Iterable[Op]) -> dict[Buffer, int]:
    """Find the inputs that these operations compare with positions, each with the number of those positions."""
    given = [b for b, param in zip(func.buffers, func.params) if param.role == "input" and b.dtype in dtypes.INTEGERS]
    found = dict.fromkeys(given, 0)
    for operation in operations if given else ():
        for fact in facts_of(operation, is_given=found.__contains__)[0]:
            position = fact - length_in(fact)
            for buffer in ops.loaded(fact):
                found[buffer] = max(found[buffer], min(position.hi - position.lo + 1, dtypes.limits(buffer.dtype)[1]))
    return {buffer: capacity for buffer, capacity in found.items() if capacity}


def usual_lengths(lengths: Mapping[Buffer, int]) -> dict[Buffer, Array]:
    """Make the lengths to time on. A scalar is odd, and so inside a tile. Those of rows are spread over the capacity.

    Each input gets a higher part of its capacity than the one before, so that a start and a stop leave some terms.
    """
    rng, found = np.random.default_rng(0), {}
    for part, (buffer, capacity) in enumerate(lengths.items()):
        shares = rng.random(buffer.shape) if prod(buffer.shape) > 1 else np.full(buffer.shape, USUAL_SHARE)
        values = ((part + shares) / len(lengths) * capacity).astype(int) | 1
        found[buffer] = np.asarray(np.minimum(values, capacity), buffer.dtype)
    return found


def edge_lengths(lengths: Mapping[Buffer, int]) -> Iterator[dict[Buffer, Array]]:
    """Yield further lengths to check on: each row in turn gets 0, 1 and all of its capacity."""
    for turn in range(3 if lengths else 0):
        yield {
            buffer: np.resize(np.roll([0, 1, capacity], turn - part), buffer.shape).astype(buffer.dtype)
            for part, (buffer, capacity) in enumerate(lengths.items())
        }
