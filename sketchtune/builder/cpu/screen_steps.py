"""Test a vector of steps at once in a serial loop that mostly looks and seldom acts, as a search or a top-k does.

    for j in range(4096):                   for j0 in range(256):
        if X[j] > best: ...           ->        if any(X[j0 * 16 + j1] > best for j1 in range(16)):
                                                    for j1 in range(16):
                                                        if X[j0 * 16 + j1] > best: ...

A step whose condition fails writes nothing. So if it fails for all with the state as it is, that state never changes.
"""

from dataclasses import replace

from sketchtune.builder.tree import map_loops, strip_mine, under_vector_loops, with_body
from sketchtune.ir import ops
from sketchtune.ir.annotations import UNROLL_PRAGMA
from sketchtune.ir.expr import Expr, Load, Op
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.stmt import Body, For
from sketchtune.ir.trips import entry_conditions, is_unbounded
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

SCREENED = "screened"  # marks the loop over the steps of one vector
MIN_VECTORS = 4  # of steps; a shorter loop is over before the test has paid


def screen_steps(func: PrimFunc, target: Target) -> PrimFunc:
    in_lanes, width = under_vector_loops(func.root.body), target.vector_bytes // 4

    def visit(loop: For) -> Body:
        is_free = loop.kind == "serial" and loop.attrs.keys() <= {UNROLL_PRAGMA} and loop.var not in in_lanes
        if not is_free or loop.extent < MIN_VECTORS * width or is_unbounded(loop) or screen_of(loop) is None:
            return (loop,)
        step = Var("step", width)
        outer, body = strip_mine(loop.var, step, loop.body)
        return (replace(loop, var=outer, body=(For(step, body, attrs={SCREENED: True}),)),)

    return with_body(func, map_loops(func.root.body, visit))


def screen_of(loop: For) -> Expr | None:
    """The condition under which a step acts, if it reads consecutive elements and is safe to test ahead."""
    condition = ops.all_of(entry_conditions(loop.body))
    parts = list(ops.subexpressions(condition))
    indices = [part.indices[0] for part in parts if isinstance(part, Load) and loop.var in ops.variables(part)]
    is_dense = all({loop.var, MEMORY}.isdisjoint((index - loop.var.index).vars) for index in indices)
    is_checked = any(isinstance(part, Op) and part.name == ops.CHECK for part in parts)
    return condition if indices and is_dense and not is_checked else None
