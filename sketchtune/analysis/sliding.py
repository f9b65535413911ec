"""Sliding windows: a stage that each iteration of a loop computes anew, on rows that overlap those of the last."""

from dataclasses import replace
from typing import NamedTuple

from sketchtune.analysis import stage
from sketchtune.analysis.access import guard_context, writes
from sketchtune.analysis.dataflow import Dataflow, dataflow
from sketchtune.analysis.dependence import shared_loops
from sketchtune.analysis.region import stays_in_bounds
from sketchtune.ir.annotations import ROLLING
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, Definition, For, Stmt, definitions, memoised, walk, with_bodies


class Window(NamedTuple):
    """Iteration `loop` computes `rows.extent` rows of dimension `dim`, which start `step` after those of the last."""

    loop: Var
    rows: Var
    dim: int
    step: int

    @property
    def overlap(self) -> int:
        return self.rows.extent - self.step


@memoised
def rolled(root: Definition) -> dict[Buffer, Window]:
    """The windows of the buffers that `rolling_buffer` has marked, as far as they can be proved in this tree."""
    marked = [buffer for each in definitions(root.body) if ROLLING in each.attrs for buffer in writes(each)]
    return {b: window for b in marked if isinstance(window := sliding_window(dataflow(root), b), Window)}


def steady_state(root: Definition) -> Definition:
    """The tree with each rolled stage cut down to the rows that are new in a step. It is only for pricing."""
    windows = {window.rows: window for window in rolled(root).values()}

    def cut(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and (window := windows.get(stmt.var)):
            new = Var(stmt.var.name, window.step)
            return replace(stmt, var=new, body=Rewrite({stmt.var: new.index + window.overlap}).body(stmt.body))
        return with_bodies(stmt, all_cut)

    def all_cut(body: Body) -> Body:
        return tuple(map(cut, body))

    return replace(root, body=all_cut(root.body)) if windows else root


def sliding_window(flow: Dataflow, buffer: Buffer) -> Window | str:
    """The window of a buffer in the innermost loop around all its accesses that has one, or why there is none."""
    windows = [window_in(flow, buffer, depth) for depth in range(max(len(_around(flow, buffer)), 1))]
    return next((window for window in windows if isinstance(window, Window)), windows[0])


def _around(flow: Dataflow, buffer: Buffer) -> list[Var]:
    """The loops around all of a buffer's accesses, innermost first."""
    found = flow.accesses(buffer)
    return [var for var in reversed(shared_loops(found)) if var.extent > 1] if any(a.write for a in found) else []


def window_in(flow: Dataflow, buffer: Buffer, depth: int) -> Window | str:
    """A buffer's window in a loop around all its accesses, counted from the innermost, or why it has none there."""
    found, loops = flow.accesses(buffer), {s.var: s for s in walk(flow.scope.body) if isinstance(s, For)}
    stores, shared = [access for access in found if access.write], _around(flow, buffer)
    if not shared or not flow.is_private(buffer, loop := shared[depth]):
        return "is not computed anew in a loop of its consumers; compute_at it first"
    if any(loops[var].kind not in ("serial", "unroll") for var in shared[: depth + 1]):
        return f"would slide along loop {loop.name}, whose iterations run at once; split a serial loop off it"
    inner = {var for var in stores[0].loops[stores[0].loops.index(shared[0]) + 1 :] if var.extent > 1}
    moving = [(dim, index) for dim, index in enumerate(stores[0].indices) if loop in index.vars]
    if len(moving) != 1 or moving[0][1].vars & {*shared[:depth]} or not (window := _window(*moving[0], loop, inner)):
        return f"has regions that do not advance along one axis, by a constant step, as loop {loop.name} runs"
    if window.overlap <= 0:
        return f"has regions that do not overlap from one iteration of loop {loop.name} to the next"
    inside = list(walk(loops[window.rows].body))
    blocks = [stmt for stmt in inside if isinstance(stmt, Block)]
    is_alone = all(window.rows in store.loops and store.indices[window.dim] == moving[0][1] for store in stores)
    if not is_alone or {*blocks} != {*flow.writers(buffer)} or any(writes(b.definition) != [buffer] for b in blocks):
        return "shares its loops or its output with other statements"
    if not all(_repeats(block, window) and flow.has_stable_inputs(block) for block in blocks):
        return f"may give a row other values in the next iteration of loop {loop.name}"
    if not all(access.certain for access in stores) or any(each.regions for each in definitions(loops[loop].body)):
        return "is written under a condition, or is in a loop with views or intrinsics"
    if any(MEMORY in access.indices[window.dim].vars or not stays_in_bounds(access) for access in found):
        return "is read at rows that cannot be shown to lie in it"
    return window


def _window(dim: int, row: Index, loop: Var, inner: set[Var]) -> Window | None:
    """The window, if `row` is `loop * step + rows` plus what outer loops add, where `rows` is in `inner`."""
    step, own = row.coefficient(loop), row.vars & inner
    if step <= 0 or len(own) > 1:
        return None
    rows = next(iter(own), Var("row", 1))
    rest = row - loop.index * step - (rows.index if own else 0)
    return Window(loop, rows, dim, step) if rest.vars.isdisjoint((loop, rows, MEMORY)) else None


def _repeats(block: Block, window: Window) -> bool:
    """Whether a stage runs the same instances for a row one iteration later, when that is `step` nearer the start."""
    context = guard_context(block)
    placement = (*block.bindings, *context.facts)
    later = Rewrite({window.loop: window.loop.index + 1, window.rows: window.rows.index - window.step})
    is_affine = context.certain and not any(MEMORY in index.vars for index in placement)
    return is_affine and stage.element(block.definition) is not None and later.indices(placement) == placement
