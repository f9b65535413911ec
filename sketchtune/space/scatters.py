"""What the rules for scatters ask about a nest, on any target."""

from math import prod
from typing import NamedTuple

from sketchtune.analysis.access import Access
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.dependence import carried, conflicting, written_in
from sketchtune.analysis.region import touched
from sketchtune.analysis.scatters import label_of, scattered, update_operator
from sketchtune.ir import dtypes
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import For, definitions, step_count, walk
from sketchtune.schedule.primitives.cursor import Cursor, child_blocks
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import patterns


class Scatter(NamedTuple):
    """A nest that stores at loaded indices. Its band is the outer loops that each hold only the next."""

    top: For
    independent: list[Var]  # the loops of the band that carry no dependence
    carriers: list[Var]  # and the others
    updates: list[Access]  # its stores to the buffers that it scatters into
    bins: int  # the elements of those that one point of the independent loops may reach
    commutes: bool  # whether private bins would give the same result, but for the rounding of a sum
    labels: int  # the values of the one index by which owners could share the output; 0 if it has none

    @property
    def steps(self) -> int:
        return step_count((self.top,))


def scatter_of(at: Cursor) -> Scatter | None:
    """Describe the outermost unscheduled scatter that ends in this block, and that threads could share.

    So a loop over time steps is no part of the scatter in it.
    """
    if patterns.is_root(at) or not patterns.is_root(at.scope):
        return None
    for top in at.loops:
        if any(
            loop.kind != "serial" or loop.attrs or not loop.extent for loop in walk((top,)) if isinstance(loop, For)
        ):
            return None
        is_open = not any("schedule_rule" in definition.attrs for definition in definitions((top,)))
        if is_open and child_blocks((top,))[-1] is at.block and scattered(top):
            scatter = _described(at.at(top))
            if top.var in scatter.carriers and not carried(top):
                return None  # Each iteration has a ragged row of its own.
            if scatter.commutes or scatter.labels:
                return scatter
    return None


def _described(at: Cursor) -> Scatter:
    top, flow, label = at.loop, dataflow(at.scope.definition), label_of(at.loop)
    band = [stmt.var for stmt in at.innermost.path[len(at.path) - 1 :] if isinstance(stmt, For)]
    carrying = {
        buffer: loops
        for buffer, found in written_in(top).items()
        if (loops := [var for var in conflicting(found, band) if not flow.is_private(buffer, var)])
    }
    carriers = [var for var in band if any(var in loops for loops in carrying.values())]
    independent, buffers = [var for var in band if var not in carriers], scattered(top)
    # Partial sums of half floats would be rounded, where lowering adds up the whole in float32.
    excluded = {buffer: (None, "add") if buffer.dtype in dtypes.HALVES else (None,) for buffer in (*buffers, *carrying)}
    return Scatter(
        top,
        independent,
        carriers,
        [access for found in buffers.values() for access in found if access.write],
        sum(prod(touched(found, set(independent)).sizes) for found in buffers.values()),
        all(update_operator(top, buffer) not in operators for buffer, operators in excluded.items()),
        label.extent if label else 0,
    )


def in_order(sch: Schedule, block: BlockRV, *groups: list[Var]) -> list[list[LoopRV]]:
    """Put these groups of a block's loops in the order given, and return their handles."""
    loops = {loop.value: loop for loop in sch.get_loops(block)}
    sch.reorder(*(loops[var] for group in groups for var in group))
    return [[loops[var] for var in group] for group in groups]
