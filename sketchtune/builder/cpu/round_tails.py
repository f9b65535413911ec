"""Where a size ends a vector loop, also say how many whole vectors it reaches, so that the others get no code.

    for j in vectorized(64):             for j in vectorized(64):
        if o * 64 + j < n: ...     ->        if o * 64 + j < (n + 15) // 16 * 16 and o * 64 + j < n: ...

The new test cuts the loop in only a few ways, and `split_tails` makes a copy for each.
"""

from dataclasses import replace

from sketchtune.analysis.access import condition_of
from sketchtune.builder.tree import loop_pass, slack
from sketchtune.builder.vectors import in_register, in_vectors
from sketchtune.ir.edits import branch, guarded
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import Body, For
from sketchtune.target import Target


@loop_pass
def round_tails(loop: For, target: Target) -> Body:
    conditions, body = guarded(loop.body)
    if loop.kind != "vectorized" or loop.extent <= (width := in_register(loop, target)):
        return (loop,)
    tails = [room for room in map(slack, conditions) if room and any(map(is_size, room.vars))]
    rounded = [condition_of(new) for tail in tails if (new := in_vectors(tail, loop.var, width)) != tail]
    return (replace(loop, body=branch(dict.fromkeys([*rounded, *conditions]), body)),) if rounded else (loop,)
