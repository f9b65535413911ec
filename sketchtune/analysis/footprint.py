"""How much memory an access touches. These are quick estimates, not the bounds that `analysis.region` proves."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

from sketchtune.analysis.access import Access
from sketchtune.analysis.nest import motions
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Var


def footprint(access: Access, loops: Sequence[Var], line_bytes: int) -> list[int]:
    """The bytes, in whole lines, that it touches under the first n of `loops`, for each n from 0."""
    shape = access.buffer.shape
    moves: dict[Var, list[tuple[int, int]]] = defaultdict(list)  # by loop: a dimension, and how far it moves there
    for dim, index in enumerate(access.indices):
        for var, _, reach, _ in motions(index):
            moves[var].append((dim, reach))
    box, counts = [1] * len(shape), [1] * len(shape)  # by dimension: the side, and the distinct indices within it

    found = [box_bytes(access.buffer, box, line_bytes)]
    for var in loops:
        for dim, reach in moves[var]:
            box[dim] = min(box[dim] + reach, shape[dim])
            counts[dim] = min(counts[dim] * min(var.extent, reach + 1), box[dim])
        found.append(box_bytes(access.buffer, box, line_bytes, prod(counts)))
    return found


def box_bytes(buffer: Buffer, box: Sequence[int], line_bytes: int, elements: int | None = None) -> int:
    """The bytes of the lines that hold a box, or so many of its elements."""
    run = _run(box, buffer.shape)
    return (
        max((prod(box) if elements is None else elements) // run, 1)
        * -(-run * buffer.itemsize // line_bytes)
        * line_bytes
    )


def _run(box: Sequence[int], shape: Sequence[int]) -> int:
    """How many of a box's elements lie side by side."""
    run = 1
    for size, extent in zip(reversed(box), reversed(shape)):
        run *= size
        if size < extent:
            break
    return max(run, 1)
