"""Decide which loops get `#pragma unroll`: those marked so, those small enough for the pragma that they are under, and
those that index a local buffer, which can be in registers only if all its indices are constants.
"""

from dataclasses import replace

from sketchtune.builder.cuda import ptx
from sketchtune.builder.tree import map_loops, with_body
from sketchtune.ir.annotations import UNROLL_PRAGMA
from sketchtune.ir.expr import Load
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Body, For, Store, loops_in, substatements, walk
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

# In statements. The largest pragma that the rules draw is 1024; ptxas takes seconds for a few times that.
MAX_UNROLLED = 2048


def unroll(func: PrimFunc, target: Target) -> PrimFunc:
    def indexes_registers(loop: For) -> bool:
        return any(
            node.buffer.scope == "local"
            and node.buffer.shape[0] <= target.limits.registers_per_thread
            and loop.var in node.indices[0].vars
            for node in (*walk(loop.body), *all_expressions(loop.body))
            if isinstance(node, Load | Store)
        )

    def visit(loop: For) -> Body:
        if loop.thread:
            return (loop,)
        size, pragma = loop.extent * _size(loop.body), loop.attrs.get(UNROLL_PRAGMA)
        automatic = (
            isinstance(pragma, int)
            and size <= pragma
            and all(inner.kind != "serial" for inner in loops_in(loop.body))
            and not ptx.calls(loop.body, ptx.BARRIER, ptx.MBARRIER_WAIT)
        )
        wanted = loop.kind != "serial" or automatic or indexes_registers(loop)
        return (replace(loop, kind="unroll" if wanted and size <= MAX_UNROLLED else "serial"),)

    return with_body(func, map_loops(func.root.body, visit))


def _size(body: Body) -> int:
    """The statements that `body` is written out as."""
    total = 0
    for stmt in body:
        times = stmt.extent if isinstance(stmt, For) and stmt.kind == "unroll" else 1
        total += times * _size(substatements(stmt)) or 1
    return total
