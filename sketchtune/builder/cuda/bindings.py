"""Check that the bound loops keep the tree's serial meaning, since a hand-written script may bind any loop.

A loop whose iterations cannot run at once is refused. Running it serially would silently waste the device.
"""

from dataclasses import replace
from itertools import groupby
from math import prod

from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import by_buffer, carried, conflicting
from sketchtune.analysis.launch import KEEP_ROWS, MAX_GRID, RESIDENT_BLOCKS, bound_loops, bound_to
from sketchtune.analysis.ragged import has_own_rows
from sketchtune.builder.cuda.edits import flat_map, kernel_pass, map_children, serial
from sketchtune.builder.cuda.kernels import allocated, count_of, written
from sketchtune.builder.cuda.uniform import uniform_buffers
from sketchtune.builder.tree import map_loops, with_body
from sketchtune.errors import Error
from sketchtune.ir.edits import scope
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import ZERO, Var, unravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, For, If, Stmt, loops_in, substatements
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.primitives.marks import THREADS
from sketchtune.target import Target

KERNEL_HINTS = KEEP_ROWS, RESIDENT_BLOCKS  # annotations that move from a loop to its kernel


def find_kernels(func: PrimFunc, target: Target) -> PrimFunc:
    """Each top-level nest that binds a loop is a kernel, and so is each run of nests that bind none."""
    workspace: list[Buffer] = []

    def opened(stmt: Stmt) -> Body:
        if not isinstance(stmt, Block):
            return (stmt,)
        workspace.extend(stmt.definition.allocs)
        return flat_map(stmt.definition.body, opened)

    bodies: list[Body] = []
    for binds, nests in groupby(flat_map(func.root.body, opened), key=lambda stmt: bool(bound_loops((stmt,), ""))):
        run = tuple(nests)
        bodies += [(nest,) for nest in run] if binds else [run]
    kernels = [For(Var("block", 1), body) for body in (map_loops(body, _plain) for body in bodies) if body]
    return with_body(func, scope(workspace, tuple(kernels)))


def _plain(loop: For) -> Body:
    if loop.kind == "thread_binding" and loop.thread not in THREADS:
        raise Error(f"loop {loop.var} is bound to {loop.thread!r}; the thread axes are {', '.join(THREADS)}")
    if loop.extent == 1 and loop.attrs.keys().isdisjoint(KERNEL_HINTS):
        return Rewrite({loop.var: ZERO}).body(loop.body)
    return (serial(loop) if loop.kind == "parallel" else loop,)


@kernel_pass
def settle_rebinding(kernel: For, target: Target) -> For:
    """Decide what an inner loop means when it is bound to the same thread axis as a loop around it.

    If all threads of the outer loop would do the same work there, as in a cooperative fetch, they share the inner loop
    out. If each has work of its own, the inner loop becomes serial.
    """

    def visit(stmt: Stmt, outer: dict[str | None, For]) -> Body:
        if bound_to(stmt, "threadIdx"):
            if stmt.thread not in outer or written(stmt.body) <= uniform_buffers(outer[stmt.thread]):
                outer = {**outer, stmt.thread: stmt}
            else:
                stmt = serial(stmt)
        return map_children(stmt, lambda child: visit(child, outer))

    return replace(kernel, body=flat_map(kernel.body, lambda stmt: visit(stmt, {})))


def check_threads(func: PrimFunc, target: Target) -> PrimFunc:
    for loop in bound_loops(func.root.body, "threadIdx", "vthread"):
        if buffers := carried(loop):
            raise Error(
                f"loop {loop.var} is bound to {loop.thread}, but its iterations may meet at an element of "
                f"{buffers[0].name}; bind a spatial loop, or give the writer and the reader a loop each"
            )
    return func


@kernel_pass
def form_grids(kernel: For, target: Target) -> For:
    """Turn a kernel's block loops into digits of its one loop. A grid in x alone may be 2^31 - 1 blocks long."""
    loops = sorted(bound_loops(kernel.body, "blockIdx"), key=lambda loop: loop.thread or "", reverse=True)
    hints = [(loop, key) for loop in loops_in(kernel.body) for key in KERNEL_HINTS if key in loop.attrs]
    attrs = {key: count_of(loop, key, 1) for loop, key in hints}
    if not loops:
        return replace(kernel, kind="thread_binding", thread="blockIdx.x", attrs=attrs)
    body = kernel.body
    while inner := bound_loops(body, "blockIdx"):
        if len(body) > 1 or (isinstance(body[0], If) and body[0].orelse):
            raise Error(
                f"loop {inner[0].var} is bound to {inner[0].thread}, but is not around all of its nest, and blocks "
                "cannot wait for each other; bind an outer loop, or make each part a nest of its own"
            )
        body = substatements(body[0])
    variables = [loop.var for loop in loops]
    for buffer, found in by_buffer(accesses(kernel.body)).items():
        crossing = conflicting(found, variables) if any(access.write for access in found) else []
        if crossing and not (len(loops) == 1 and has_own_rows(loops[0], buffer)):
            raise Error(
                f"loop {crossing[0]} is bound to {loops[variables.index(crossing[0])].thread}, but its blocks may meet "
                f"at an element of {buffer.name}; bind a spatial loop, rfactor a reduction, or use two nests"
            )
    assert not set(allocated(kernel.body)) - set(allocated(body)), "what spans blocks belongs in the workspace"
    extents = tuple(var.extent for var in variables)
    if prod(extents) > MAX_GRID[0]:
        raise Error(f"a kernel has {prod(extents):,} blocks, and the limit is {MAX_GRID[0]:,}; give each more work")
    block = Var("block", prod(extents))
    body = map_loops(kernel.body, lambda loop: loop.body if loop.var in variables else (loop,))
    body = Rewrite(dict(zip(variables, unravel(block.index, extents)))).body(body)
    return For(block, body, "thread_binding", "blockIdx.x", attrs)
