"""Memory planning: activations lie in one block, and those whose lifetimes do not overlap may share an offset.

The buffers are stacked once, at their largest sizes. A call keeps that order and lets each buffer sink onto those below
it, so it uses the start of the block, and only as much as its own sizes need.

A kernel's workspace is the very start of the block, so the buffers that live during its call lie above that.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sketchtune.ir.expr import Buffer
from sketchtune.models.formulas import Append, Program, Step, View
from sketchtune.models.values import Values
from sketchtune.runtime.model.plan import Value

ALIGNMENT = 256  # bytes: what a GPU's allocator gives, and a multiple of every cache line


class Block(NamedTuple):
    offsets: dict[Buffer, Value]
    nbytes: Value
    most_bytes: int


def owners_of(program: Program) -> dict[Buffer, Buffer]:
    """Return the buffer whose memory each view, and each cache that has been appended to, shares."""
    owners: dict[Buffer, Buffer] = {}
    for step in program.steps:
        if isinstance(step, View | Append):
            owners[step.output] = owners.get(step.source, step.source)
    return owners


def place(program: Program, values: Values, workspaces: Mapping[Step, int]) -> Block:
    """Place all buffers but views, constants, inputs and outputs. The largest go first, each as low as it fits."""
    lives, below = _lifetimes(program), [_aligned(workspaces.get(step, 0)) for step in program.steps]
    floors = {buffer: max(below[first : last + 1]) for buffer, (first, last) in lives.items()}

    def live_with(buffer: Buffer, others: Iterable[Buffer]) -> list[Buffer]:
        first, last = lives[buffer]
        return [other for other in others if lives[other][0] <= last and first <= lives[other][1]]

    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        size, start = _aligned(max(buffer.nbytes, 1)), floors[buffer]
        for begin, end in sorted(spans[other] for other in live_with(buffer, spans)):
            if start + size <= begin:
                break
            start = max(start, end)
        spans[buffer] = start, start + size

    offsets: dict[Buffer, Value] = {}
    ends: dict[Buffer, Value] = {}
    for buffer in sorted(spans, key=spans.__getitem__):
        offsets[buffer] = values.folded("max", {ends[other] for other in live_with(buffer, ends)}, floors[buffer])
        size = values.rounded_up(values.nbytes(buffer.shape, buffer.dtype), ALIGNMENT)
        ends[buffer] = values.apply("add", offsets[buffer], size)
    most_bytes = max((end for _, end in spans.values()), default=0)
    return Block(offsets, values.folded("max", set(ends.values()), 0), most_bytes)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _lifetimes(program: Program) -> dict[Buffer, tuple[int, int]]:
    """Return the first and the last step that use each activation, or a view of it."""
    owners = owners_of(program)
    ports = [owners.get(buffer, buffer) for buffer in (*program.inputs.values(), *program.outputs.values())]
    elsewhere, lives = {*ports, *program.constants}, dict[Buffer, tuple[int, int]]()
    for time, step in enumerate(program.steps):
        for buffer in step.inputs + step.outputs:
            if (owner := owners.get(buffer, buffer)) not in elsewhere:
                lives[owner] = lives.get(owner, (time, time))[0], time
    return lives
