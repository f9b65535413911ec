"""Put a barrier before each phase whose accesses may race with another thread's since the last barrier.

A condition outside the phases is read by all threads, and barriers keep it apart from its changes, so that all take the
same side. None stands between a loop and its guard, which would then no longer end the loop.
"""

from dataclasses import replace

from sketchtune.analysis.launch import TMA_LOADS, bound_to
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import kernel_pass
from sketchtune.builder.cuda.kernels import exchanged, loaded, span_bytes, written
from sketchtune.builder.cuda.pipeline import AHEAD
from sketchtune.builder.cuda.plan_shared import OFFSETS
from sketchtune.builder.cuda.threads import THREAD
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.stmt import Block, Body, For, If, Stmt
from sketchtune.ir.trips import entry_conditions
from sketchtune.target import Target

Touches = frozenset[tuple[Buffer, bool]]  # each buffer, and whether it is written


@kernel_pass
def place_barriers(kernel: For, target: Target) -> For:
    if TMA_LOADS in kernel.attrs:  # Its warps synchronise by mbarriers alone.
        return kernel
    return replace(kernel, body=_Barriers(kernel).body(kernel.body, frozenset())[0])


class _Barriers:
    def __init__(self, kernel: For) -> None:
        thread = kernel.attrs[THREAD]
        self.ranges = {buffer: range(at, at + span_bytes(buffer)) for buffer, at in kernel.attrs[OFFSETS].items()}
        self.alone = thread.extent == 1
        self.placed: dict[tuple[For, Touches], tuple[For, Touches, int]] = {}
        self.exchanged = exchanged(kernel.body, thread)

    def meet(self, a: Buffer, b: Buffer) -> bool:
        if a is b:
            return a in self.exchanged
        first, second = self.ranges.get(a), self.ranges.get(b)
        return bool(first and second and first.start < second.stop and second.start < first.stop and not self.alone)

    def body(self, body: Body, pending: Touches) -> tuple[Body, Touches]:
        """Add barriers to a body. `pending` is what was touched since the last barrier; it is returned updated."""
        result: list[Stmt] = []
        for stmt in body:
            if self.clash(pending, first := _first_touches(stmt)):
                result, pending = [*result, ptx.call(ptx.BARRIER)], frozenset()
            if ptx.is_call(stmt, ptx.BARRIER):
                pending = frozenset()
            elif bound_to(stmt, "threadIdx"):
                pending |= first
            elif isinstance(stmt, For):
                # One barrier in front of a loop is cheaper than one in it.
                fresh = self.loop(stmt, frozenset())
                if (placed := self.loop(stmt, pending))[2] > fresh[2]:
                    result, placed = [*result, ptx.call(ptx.BARRIER)], fresh
                stmt, pending, _ = placed
            elif isinstance(stmt, If):
                pending |= first
                (then, after), (orelse, after_else) = self.body(stmt.body, pending), self.body(stmt.orelse, pending)
                if self.clash(after, first):  # A loop around it may test the condition again.
                    then, after = (*then, ptx.call(ptx.BARRIER)), frozenset()
                stmt, pending = If(stmt.condition, then, orelse), after | after_else
            elif isinstance(stmt, Block):
                inner, pending = self.body(stmt.definition.body, pending)
                stmt = Block(replace(stmt.definition, body=inner))
            result.append(stmt)
        return tuple(result), pending

    def loop(self, loop: For, pending: Touches) -> tuple[For, Touches, int]:
        """Add barriers to a loop, and count them. An iteration starts with what the one before has left pending."""
        if (key := (loop, pending)) not in self.placed:
            while not (placed := self.body(loop.body, pending))[1] <= pending:
                pending |= placed[1]
            count = len(ptx.calls(placed[0], ptx.BARRIER))
            self.placed[key] = replace(loop, body=placed[0]), placed[1], count
        return self.placed[key]

    def clash(self, earlier: Touches, later: Touches) -> bool:
        return any((wrote or writes) and self.meet(a, b) for a, wrote in earlier for b, writes in later)


def _first_touches(stmt: Stmt) -> Touches:
    """What a statement touches before any barrier that it may hold."""
    if bound_to(stmt, "threadIdx"):
        return _touches(stmt)
    if isinstance(stmt, For):
        return _reads(*entry_conditions(stmt.body))
    return _reads(stmt.condition) if isinstance(stmt, If) else frozenset()


def _reads(*conditions: Expr) -> Touches:
    return frozenset((buffer, False) for buffer in ops.loaded(*conditions))


def _touches(phase: For) -> Touches:
    writes = () if phase.attrs.get(AHEAD) else written(phase.body)
    return frozenset([*((buffer, True) for buffer in writes), *((buffer, False) for buffer in loaded(phase.body))])
