"""Memory planning: activations lie in one block, and those whose lifetimes do not overlap may share an offset."""

from sketchtune.ir.expr import Buffer
from sketchtune.models.formulas import Program, View

ALIGNMENT = 256  # bytes: what a GPU's allocator gives, and a multiple of every cache line


def place(program: Program) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset, and the block's size. The largest go first, each into the lowest gap that fits.

    The model's inputs and outputs go at the end and share with nothing, so that other arrays can stand in for them.
    """
    owners: dict[Buffer, Buffer] = {}  # the buffer whose memory each view shares
    first: dict[Buffer, int] = {}  # the step at which each buffer's lifetime starts
    last: dict[Buffer, int] = {}  # and the step at which it ends

    for time, step in enumerate(program.steps):
        if isinstance(step, View):
            owners[step.output] = owners.get(step.source, step.source)
        for buffer in step.inputs + step.outputs:
            if buffer not in program.constants:
                owner = owners.get(buffer, buffer)
                first.setdefault(owner, time)
                last[owner] = time
    ends = *program.inputs.values(), *program.outputs.values()
    ports = dict.fromkeys(owners.get(buffer, buffer) for buffer in ends)
    first, last = first | dict.fromkeys(ports, 0), last | dict.fromkeys(ports, len(program.steps))

    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(first, key=lambda buffer: (buffer in ports, -buffer.nbytes)):
        size, start = -(-max(buffer.nbytes, 1) // ALIGNMENT) * ALIGNMENT, 0
        taken = [span for other, span in spans.items() if first[other] <= last[buffer] and first[buffer] <= last[other]]
        for begin, end in sorted(taken):
            if start + size <= begin:
                break
            start = max(start, end)
        spans[buffer] = start, start + size
    offsets = {buffer: spans[owners.get(buffer, buffer)][0] for buffer in (*spans, *owners)}
    return offsets, max(end for _, end in spans.values())
