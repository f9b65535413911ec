"""Where the buffers of one scope lie in the workspace. Those that are never needed at the same time share memory."""

from collections.abc import Sequence

from sketchtune.ir.expr import Buffer
from sketchtune.ir.flatten import elements
from sketchtune.ir.stmt import Body
from sketchtune.target.abi import ALIGNMENT


def byte_size(buffer: Buffer, alignment: int = ALIGNMENT) -> int:
    """The size of a flat buffer, rounded up to the alignment."""
    return -(-buffer.shape[0] * buffer.itemsize // alignment) * alignment


def pack(buffers: Sequence[Buffer], body: Body, alignment: int = ALIGNMENT) -> dict[Buffer, int]:
    """Give each buffer an offset. A buffer is live from the first statement of `body` that uses it to the last."""
    if len(buffers) < 2:
        return dict.fromkeys(buffers, 0)
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for position, stmt in enumerate(body):
        for buffer in {element.buffer for element in elements((stmt,))}:
            lifetimes[buffer] = lifetimes.get(buffer, (position, position))[0], position
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for buffer in sorted(filter(lifetimes.__contains__, buffers), key=lifetimes.__getitem__):
        live = sorted((other for other in live if lifetimes[other][1] >= lifetimes[buffer][0]), key=offsets.__getitem__)
        offset = 0
        for other in live:
            if offset + byte_size(buffer, alignment) <= offsets[other]:
                break
            offset = offsets[other] + byte_size(other, alignment)
        offsets[buffer] = offset
        live.append(buffer)
    return offsets
