"""The primitive that turns a stage's overlapping tiles into a sliding window."""

from sketchtune.analysis.sliding import sliding_window
from sketchtune.ir.annotations import ROLLING
from sketchtune.ir.stmt import Block
from sketchtune.schedule.primitives import caches, marks, moving
from sketchtune.schedule.primitives.cursor import Cursor


def rolling_buffer(at: Cursor, position: int) -> Block:
    """for i in range(64):                        for i in range(64):
        for r in range(3):                            for r in range(3):
            B[i + r] = ...                    ->          if i == 0 or r == 2: B[(i + r) % 3] = ...
        C[i] = B[i] + B[i + 2]                        C[i] = B[i % 3] + B[(i + 2) % 3]

    The tree only gets a mark, and the CPU's lowering makes the change. So other primitives still see the plain stage.
    """  # fmt: skip
    buffer, flow = caches.buffer_at(at, "write", position), moving.flow_around(at)
    if len(at.scope.path) > 1:
        raise at.refusal("is inside another block; roll its buffer before blockize or tensorize, or not at all")
    moving.require_intermediate(at, flow)
    if isinstance(reason := sliding_window(flow, buffer), str):
        raise at.refusal(reason)
    return marks.annotate(at, ROLLING, 1)
