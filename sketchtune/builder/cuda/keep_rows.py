"""Load a row once, into the registers of its threads, where several phases would each load it.

    for t in threads:                               for t in threads:
        for k in range(4): S += A[k * 256 + t]          for k in range(4): row[k] = A[k * 256 + t]
    for t in threads:                         ->    for t in threads:
        for j in range(4): B[...] = A[j * 256 + t]      for k in range(4): S += row[k]
                                                    ...

All loads are then under way at once, and a later pass does not wait for the L1 cache, from which the row may be gone.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sketchtune.analysis.access import Access, accesses, condition_of
from sketchtune.analysis.launch import KEEP_ROWS, MAX_ROW_BYTES, bound_loops
from sketchtune.builder.cuda.edits import kernel_pass, phase, unrolled
from sketchtune.builder.cuda.kernels import written
from sketchtune.builder.cuda.threads import THREAD
from sketchtune.builder.tree import map_loops, moved_by
from sketchtune.ir import ops
from sketchtune.ir.edits import scope
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, Index, Var, value_of
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For, Store, loops_in
from sketchtune.target import Target


class _Share(NamedTuple):
    """A thread's elements of a row: runs of neighbours, a fixed step apart."""

    first: Load
    step: int
    runs: int
    run: int

    @property
    def nbytes(self) -> int:
        return self.runs * self.run * self.first.buffer.itemsize


@kernel_pass
def keep_rows(kernel: For, target: Target) -> For:
    if KEEP_ROWS not in kernel.attrs:
        return kernel
    thread, phases = kernel.attrs[THREAD], bound_loops(kernel.body, "threadIdx")
    inner = {loop.var for loop in loops_in(kernel.body)} - {thread}
    changed = written(kernel.body)

    def shares(accessed: list[Access]) -> Iterator[_Share]:
        loads = (Load(a.buffer, a.indices) for a in accessed if a.buffer.scope == "global" and a.buffer not in changed)
        return (share for load in loads if (share := _share(load, inner)))

    each = [dict.fromkeys(shares(accesses(loop.body))) for loop in phases]
    rows, room = dict[_Share, Buffer](), MAX_ROW_BYTES
    for share in (share for own in each for share in own):
        if share not in rows and sum(share in own for own in each) > 1 and share.nbytes <= room:
            buffer, room = share.first.buffer, room - share.nbytes
            rows[share] = Buffer(f"{buffer.name}_row", (share.runs, share.run), buffer.dtype, "local")

    def from_registers(load: Load) -> Expr:
        if (share := _share(load, inner)) is None or share not in rows:
            return load
        offset = load.indices[-1] - share.first.indices[-1]
        return Load(rows[share], (offset // share.step, offset % share.step))

    def redirected(loop: For) -> Body:
        return (Rewrite(on_load=from_registers).stmt(loop) if loop.thread else loop,)

    fills = tuple(stmt for share, row in rows.items() for stmt in _filled(row, share))
    return replace(kernel, body=scope(rows.values(), phase(thread, fills) + map_loops(kernel.body, redirected)))


def _share(load: Load, inner: set[Var]) -> _Share | None:
    """The elements that a load reads over the `inner` loops, if those only step along its last dimension."""
    if not load.indices or any(not index.vars.isdisjoint({*inner, MEMORY}) for index in load.indices[:-1]):
        return None
    offset = moved_by({*inner, MEMORY}, load.indices[-1])
    first = Load(load.buffer, (*load.indices[:-1], load.indices[-1] - offset))
    match sorted(offset.terms, key=lambda term: term[1]):
        case [(Var() as lane, 1), (Var() as turn, step)] if step >= lane.extent:
            return _Share(first, step, turn.extent, lane.extent)
        case [(Var() as lane, 1)]:
            return _Share(first, lane.extent, 1, lane.extent)
        case [(Var() as turn, step)] if step > 0:
            return _Share(first, step, turn.extent, 1)
        case []:
            return _Share(first, 1, 1, 1)
    return None


def _filled(row: Buffer, share: _Share) -> Body:
    turn, lane = Var("turn", share.runs), Var("lane", share.run)
    *leading, start = share.first.indices
    indices: tuple[Index, ...] = (*leading, start + value_of(turn) * share.step + value_of(lane))
    edges = [edge for index, extent in zip(indices, share.first.buffer.shape) for edge in (index, extent - 1 - index)]
    value = ops.op("if_then_else", ops.all_of(map(condition_of, edges)), Load(share.first.buffer, indices), 0)
    return unrolled([turn, lane], (Store(row, (value_of(turn), value_of(lane)), value),))
