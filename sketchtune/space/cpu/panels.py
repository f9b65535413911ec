"""Packing: copying an operand into panels as wide as the register tile, so that the inner loop reads it in order."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from sketchtune.analysis.access import Access, reads
from sketchtune.analysis.dependence import by_buffer, used_vars
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Definition
from sketchtune.language.value import Value
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.cpu.widening import wide_types
from sketchtune.space.postprocess import blocks
from sketchtune.target import Target

PANEL = "sketchtune.panel"  # on a copy: a dimension to cut into panels and their width, and so on for others
ORDER = "sketchtune.panel_order"  # the order of its dimensions

MIN_BROADCAST_REUSE = 64  # for a copy of an operand that is broadcast to pay, since that copy is a transposition


def panel_dim(definition: Definition, access: Access, vector: Var, free: Collection[Buffer] = ()) -> int | None:
    """The dimension that the vector axis indexes alone, if the operand is worth packing."""
    is_worth_it = access.buffer in free or patterns.reuse(definition, access) >= patterns.MIN_REUSE
    return _own_dim(access, vector) if is_worth_it else None


def _own_dim(access: Access, var: Var, in_groups: bool = False) -> int | None:
    """The dimension that an axis indexes alone, or perhaps within groups that other axes count."""
    dims = [dim for dim, index in enumerate(access.indices) if var in index.vars]
    if len(dims) != 1:
        return None
    index = access.indices[dims[0]]
    return dims[0] if (index % var.extent if in_groups else index) == var.index else None


class Packing(NamedTuple):
    """How an operand of a tiled reduction can be packed."""

    dims: dict[Var, int]  # those that a spatial axis indexes alone; the ones that the tile has are cut into panels
    grouped: set[Var]  # the axes that go through their dimension in groups
    order: list[int]  # of all its dimensions, as the loops go through them
    is_read_once: bool  # at one place, so that a copy of a part is enough
    usual: str  # the place of its copy

    def panels(self, tile: Mapping[Var, int]) -> tuple[tuple[int, int], ...]:
        """The dimensions to cut for a tile, and their widths. No panel straddles two groups."""
        return tuple(
            (self.dims[var], var.extent if var in self.grouped and var.extent % side else side)
            for var, side in tile.items()
            if var in self.dims
        )


def packable(definition: Definition, vector: Var, constants: Collection[Buffer]) -> dict[Buffer, Packing]:
    """The operands that are used often enough for a copy to have a chance."""
    spatial = [axis.var for axis in definition.axes if not axis.reduce]
    last, packings = [axis.var for axis in definition.axes if axis.reduce][-1], {}
    for buffer, all_found in by_buffer(patterns.inputs(definition)).items():
        if buffer not in constants and buffer not in reads(replace(definition, init=())):
            continue  # Only the init reads it, which is not worth a copy in each call.
        found = list({access.indices: access for access in all_found}.values())
        is_free = buffer in constants
        in_lanes = [
            access
            for access in found
            if (_own_dim(access, vector, True) if is_free else panel_dim(definition, access, vector)) is not None
        ]
        access = (in_lanes or found)[0]
        is_broadcast = len(found) == 1 and vector not in used_vars(access)
        is_reused = is_free or patterns.reuse(definition, access) >= MIN_BROADCAST_REUSE
        is_in_order = abs(patterns.offset(access).coefficient(last)) <= 1
        # A narrow operand that is broadcast gets a plain copy anyway, to be converted in.
        has_copy = is_in_order and buffer in wide_types(definition) and not is_free
        if in_lanes or (is_broadcast and is_reused and not has_copy):
            dims = {var: dim for var in spatial if (dim := _own_dim(access, var, is_free)) is not None}
            usual = "block" if in_lanes and len(found) == 1 else "none" if is_in_order and not in_lanes else "whole"
            grouped = {var for var, dim in dims.items() if access.indices[dim] != var.index}
            packings[buffer] = Packing(dims, grouped, reading_order(definition, access), len(found) == 1, usual)
    return packings


def pack(sch: Schedule, block: BlockRV, buffer: Buffer, panels: Iterable[tuple[int, int]], order: list[int]) -> BlockRV:
    """Give an operand a copy, which post-processing lays out in panels of these dimensions and widths."""
    copy = sch.cache_read(block, reads(sch.get(block).definition).index(buffer), "global", [block])
    sch.annotate(copy, PANEL, [number for pair in panels for number in pair])
    sch.annotate(copy, ORDER, order)
    return copy


def reading_order(definition: Definition, access: Access) -> list[int]:
    """An operand's dimensions as the loops go through them: those of the reduction are the inner ones."""
    depth = {axis.var: (axis.reduce, position) for position, axis in enumerate(definition.axes)}
    innermost = [
        max((depth[var] for var in index.vars if var in depth), default=(False, 0)) for index in access.indices
    ]
    return sorted(range(len(innermost)), key=innermost.__getitem__)


def lay_out(sch: Schedule, target: Target) -> None:
    """B[k, j]  ->  B[j // width, k, j % width], copied one panel's width at a time."""
    for block in blocks(sch, lambda definition: PANEL in definition.attrs):
        attrs, rank = sch.get(block).definition.attrs, len(sch.get(block).bindings)
        for key in (PANEL, ORDER):
            sch.unannotate(block, key)
        widths = dict(zip(attrs[PANEL][::2], attrs[PANEL][1::2]))
        order = attrs[ORDER]

        def in_panels(*indices: Value, widths: dict[int, int] = widths, order: list[int] = order) -> list[Value]:
            outer = [indices[dim] // widths.get(dim, 1) for dim in order]
            return [*outer, *(indices[dim] % width for dim, width in widths.items())]

        sch.transform_layout(block, ("write", 0), in_panels)
        own, inner = patterns.own_loops(sch, block)[-rank:], []
        shared = rank - len(own)  # outer loops, under which the copy's own producer has been placed
        for dim, width in widths.items():
            if dim >= shared:
                own[dim - shared], within = sch.split(own[dim - shared], [None, width])
                inner.append(within)
        sch.reorder(*own, *inner)
