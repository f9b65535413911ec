"""The sites of a reduction that is tiled around a tile of accumulators in vector registers.

    for each block of columns and of rows:        `split` says which is outer, and so how threads share them
        for each block of terms:
            make what is needed for the "block"
            for each strip of rows:               or of columns, by the `order`
                make what is needed for the "strip"
                for each tile of the strip:
                    sum the block's terms in registers, then apply the epilogue

Columns are the axes along which the operand that is loaded in vectors moves, and rows the others. An axis that moves
both is a batch, outside all of these, unless it lies within the rows: then it counts as a column. This file says
which options are legal and sensible, and which is usual. It prices none: that is for the cost model.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from sketchtune.analysis import quantised
from sketchtune.analysis.access import Access
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.nest import Loop
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import MEMORY, Digit, Padded, Var
from sketchtune.ir.stmt import Definition
from sketchtune.space import masked, patterns
from sketchtune.space.cpu import microkernels, nests, panels
from sketchtune.space.cpu.loops import MAX_SERIAL_INSTANCES, MIN_PARALLEL_INSTANCES
from sketchtune.space.cpu.microkernels import RegisterTiles, Tile
from sketchtune.space.planning import Choose
from sketchtune.target import Target
from sketchtune.target.cpu import RATES

MAX_UNROLL, USUAL_UNROLL = 8, 4  # steps of the inner loop; past four, its own instructions hardly show
MAX_STATEMENTS = 64  # in a loop that is unrolled further than usual; more would only take longer to build
MAX_FIELDS = 16  # of a word that are written out
MIN_TERMS = 16  # in a block; with fewer, the sums are moved more than the operands
GATHER_PREFETCH = 32  # iterations ahead; measured on rows of an embedding table in memory
UNEVEN_TASKS = 4  # for each core, where their number is not known ahead: an odd one out then costs a tenth
WELL_FILLED = 0.85  # of the lanes: an axis that fills so many is as good as any


class Copy(NamedTuple):
    """A stage that makes an operand."""

    buffer: Buffer
    depth: int  # of the loops around it; 0 if it is made whole, ahead of them
    panels: tuple[tuple[int, int], ...] | None  # the dimensions that packing cuts, and how; None for a producer


class Tiling(NamedTuple):
    loops: tuple[Loop, ...]  # from the outermost, without those of one iteration
    tile: int  # how many of the innermost are straight-line code; the last is the vector loop
    shared: int  # how many of the outermost the threads share
    done: int  # the depth at which sums are complete
    copies: tuple[Copy, ...]
    prefetch: int
    family: Hashable  # the sides of its tile of sums


class Reduction(NamedTuple):
    """What a tiling is for."""

    definition: Definition
    produced: Collection[Buffer]  # the operands whose producers may be moved
    constants: Collection[Buffer]
    target: Target
    has_one_width: bool = False  # whether the tile's width may depend on the vector axis alone


def vector_axes(definition: Definition, constants: Collection[Buffer], target: Target) -> list[Var]:
    """The axes along which no operand has to be gathered, and the one along which the output lies; the usual first."""
    output, width = patterns.offset(microkernels.output_of(definition)), patterns.lanes(definition, target)
    spatial = sorted(microkernels.long_axes(definition, False), key=lambda var: abs(output.coefficient(var)))

    def merit(var: Var) -> tuple[bool, float]:
        filled = var.extent / (width * -(-var.extent // width))
        return not is_gathered(definition, var, constants), min(filled, WELL_FILLED)

    others = [var for var in spatial[1:] if merit(var)[0] and 2 * var.extent >= min(width, spatial[0].extent)]
    return sorted([*spatial[:1], *others], key=merit, reverse=True)


def is_gathered(definition: Definition, vector: Var, constants: Collection[Buffer]) -> bool:
    """Whether the lanes of some operand lie apart, and packing it cannot pay."""
    for access in microkernels.operands_of(definition):
        atoms = microkernels.uneven_atoms(access, vector)
        is_even = all(isinstance(atom, Digit) and atom.source == vector.index for atom in atoms)
        in_order = is_even and patterns.offset(access).coefficient(vector) in (0, 1)
        if not in_order and panels.panel_dim(definition, access, vector, constants) is None:
            return True
    return False


def _lies_within(definition: Definition, var: Var, rows: Collection[Var]) -> bool:
    """Whether an axis only moves within a row, as the groups of a pixel's channels do."""
    output = patterns.offset(microkernels.output_of(definition))
    indices = [index for access in patterns.inputs(definition) for index in access.indices if var in index.vars]
    pitch = min((abs(output.coefficient(row)) for row in rows), default=0)
    return abs(output.coefficient(var)) < pitch and all(index.vars.isdisjoint(rows) for index in indices)


class Tilings:
    """The tilings that have their vectors along one axis."""

    def __init__(self, reduction: Reduction, vector: Var) -> None:
        definition, target = reduction.definition, reduction.target
        self._reduction, self._vector, self._target = reduction, vector, target
        self._position = {axis.var: number for number, axis in enumerate(definition.axes)}
        self._operands = microkernels.operands_of(definition)
        self._used = {access.buffer: used_vars(access) for access in self._operands}
        self._points, self._itemsize = patterns.size(definition), microkernels.output_of(definition).buffer.itemsize

        spatial, used = microkernels.long_axes(definition, False), list(map(used_vars, self._operands))
        broadcast = [own for own in used if vector not in own]
        columns = [var for var in spatial if var is vector or (broadcast and not any(var in own for own in broadcast))]
        rows = [var for var in spatial if var not in columns and not all(var in own for own in used)]
        columns = [var for var in spatial if var in columns or _lies_within(definition, var, rows)]
        self._batch = [var for var in spatial if var not in (*columns, *rows)]
        self._groups = {"columns": columns, "rows": rows}
        self._terms = microkernels.long_axes(definition, True)
        others = [var for var in (*self._batch, *columns, *self._groups["rows"]) if var is not vector]
        # Gathered rows are prefetched in the order of their indices, so a tile then takes one row at a time.
        gathers = any(self._leaps(access) and MEMORY in patterns.offset(access).vars for access in self._operands)
        self._usual_prefetch = GATHER_PREFETCH * gathers
        self._tiles = RegisterTiles(
            definition, vector, [] if gathers else others[::-1], target, reduction.has_one_width
        )

        last = self._terms[-1].extent if self._terms and not self._tiles.window else 1
        self._unrolls = [steps for steps in range(1, MAX_UNROLL + 1) if last % steps == 0]
        self._usual_unroll = max(steps for steps in self._unrolls if steps <= USUAL_UNROLL)
        unpacks = bool(self._terms) and self._terms[-1] in quantised.field_axes(definition)
        if unpacks and last <= MAX_FIELDS:
            self._unrolls, self._usual_unroll = [last], last  # so that each field's place is a constant
        # Sums that are resumed stay in registers only across a loop that skips none of their terms.
        self._may_cut_terms = bool(self._terms) and not patterns.is_tested(definition, self._terms[-1])
        self._may_cut_terms &= not (masked.is_masked(definition) and masked.is_uneven(definition, others))
        self._may_cut_terms &= bool(rows) or not unpacks  # A single row streams its panels from end to end.
        self._packable = panels.packable(definition, vector, reduction.constants)
        self._names = {buffer: number for number, buffer in enumerate(self._used)}
        self._width = patterns.lanes(definition, target)
        self._cuts = cache(self._find_cuts)
        # The operands that L2 cannot hold, and through which the inner loop leaps, where hardware may not follow.
        self._streams = {access.buffer for access in self._operands if self._leaps(access)}
        self._weights = any(
            b.nbytes > target.l2_bytes and vector in self._used[b] for b in {*self._used} & {*reduction.constants}
        )

    def choose(self, choose: Choose) -> Tiling:
        tile = self._tiles.choose(choose)
        family = tuple([(self._position[var], side) for var, side in tile.items()])
        vectors = prod(tile.values()) // tile[self._vector] * -(-tile[self._vector] // self._width)
        most = max(USUAL_UNROLL, self._usual_unroll, MAX_STATEMENTS // vectors)
        unrolls = [steps for steps in self._unrolls if steps <= most]
        if (steps := choose("unroll", unrolls, self._usual_unroll)) > 1:
            tile = {self._terms[-1]: steps} | tile
        has_rows = bool(self._groups["rows"])
        order = choose("order", ("rows", "columns")[: 1 + has_rows], None)
        split = choose("split", ("columns", "rows")[: 1 + has_rows], None)
        other = {"rows": "columns", "columns": "rows"}
        packs, places = self._choose_places(choose, tile, self._groups[other[order]])
        counts, has_term_blocks = self._choose_blocks(choose, tile, split, order, "block" in places.values())

        def loops_of(axes: Sequence[Var], blocks: bool) -> list[Loop]:
            found = []
            for var in axes:
                side, count = tile.get(var, 1), counts[var]
                step, extent = (side * count, -(-var.extent // (side * count))) if blocks else (side, count)
                found += [Loop(self._position[var], step, extent)] * (extent > 1)
            return found

        loops = loops_of([*self._batch, *self._groups[split], *self._groups[other[split]]], True)
        tasks = len(loops)
        loops += loops_of(self._terms, True)
        depths = {"whole": 0, "block": len(loops)}
        loops += loops_of([*self._batch, *self._groups[order]], False)
        depths["strip"] = len(loops)
        loops += loops_of(self._groups[other[order]], False)
        done = tasks if has_term_blocks else len(loops)
        loops += loops_of(self._terms, False)
        loops += [Loop(self._position[var], 1, side) for var, side in tile.items()]

        copies = tuple(Copy(buffer, depths[place], packs.get(buffer)) for buffer, place in places.items())
        shared = nests.shared_loops(loops[: min([done, *(copy.depth for copy in copies if copy.depth)])], self._target)
        is_short = MIN_PARALLEL_INSTANCES <= self._points <= MAX_SERIAL_INSTANCES
        if self._points < MIN_PARALLEL_INSTANCES or (
            shared and is_short and choose("threads", ("all", "one"), None) == "one"
        ):
            shared = 0
        prefetch = (
            choose("prefetch", nests.PREFETCH_DISTANCES, self._usual_prefetch)
            if self._streams.difference(places) or self._weights
            else 0
        )
        return Tiling(tuple(loops), len(tile), shared, done, copies, prefetch, family)

    def _choose_places(
        self, choose: Choose, tile: Tile, in_strip: Collection[Var]
    ) -> tuple[dict[Buffer, tuple[tuple[int, int], ...]], dict[Buffer, str]]:
        """The panels of the operands that are packed, and the place of each stage that makes an operand."""
        packs, places = {}, {}
        for buffer, used in self._used.items():
            # What moves along a strip would be made again for each.
            options = ("block", "whole", "strip") if used.isdisjoint(in_strip) else ("block", "whole")
            if packing := self._packable.get(buffer):
                sides = packing.panels(tile)
                if buffer in self._reduction.constants:
                    place = "whole" if sides else "none"
                else:
                    options_here = ("none", *(options if packing.is_read_once else ("whole",)))
                    place = choose(f"pack.{self._names[buffer]}", options_here, packing.usual) if sides else "none"
                if place != "none":
                    packs[buffer], places[buffer] = sides, place
                    continue
            if buffer in self._reduction.produced:
                places[buffer] = choose(f"make.{self._names[buffer]}", options, None)
        return packs, places

    def _choose_blocks(
        self, choose: Choose, tile: Tile, split: str, order: str, has_copies: bool
    ) -> tuple[dict[Var, int], bool]:
        """The side of a cache block along each axis, in tiles, and whether the terms are cut."""

        def cuts(axes: Sequence[Var]) -> Mapping[int, Mapping[Var, int]]:
            return self._cuts(tuple([(var, tile.get(var, 1)) for var in axes]))

        room, cores = RATES.usable[1] * self._target.l2_bytes / self._itemsize, self._target.cores
        terms, columns, rows = (
            cuts(self._terms),
            cuts(self._groups["columns"]),
            cuts(self._batch + self._groups["rows"]),
        )
        *_, all_terms = terms
        options = [size for size in terms if (size >= MIN_TERMS and self._may_cut_terms) or size == all_terms]
        depth = choose("terms", options, room / 2 / tile[self._vector])
        # Where nothing is done for a block, the loops between and within blocks of the same axes would be neighbours.
        idle = order if order != split and depth == all_terms and not has_copies and not self._batch else None
        *_, width = columns
        if idle != "columns":
            options = self._balanced(columns, tile) if split == "columns" else list(columns)
            width = choose("columns", options, min(room / depth, width / (cores if split == "columns" else 1)))
        *_, height = rows
        if idle != "rows":
            static = prod(-(-v.extent // (n * tile.get(v, 1))) for v, n in columns[width].items() if type(v) is Var)
            options = self._balanced(rows, tile) if static % cores else list(rows)
            height = choose("rows", options, height / (cores if width == max(columns) or split == "rows" else 1))
        return {**terms[depth], **columns[width], **rows[height]}, depth < all_terms

    def _balanced(self, cuts: Mapping[int, Mapping[Var, int]], tile: Tile) -> list[int]:
        """Those blocks that keep all cores busy at any size of a call."""

        def is_balanced(block: Mapping[Var, int]) -> bool:
            tasks = {var: -(-patterns.shortest(var) // (count * tile.get(var, 1))) for var, count in block.items()}
            is_even = prod(n for var, n in tasks.items() if not isinstance(var, Padded)) % self._target.cores == 0
            has_sizes = any(isinstance(var, Padded) and var.extent > 1 for var in block)
            return is_even or not has_sizes or prod(tasks.values()) >= UNEVEN_TASKS * self._target.cores

        return [size for size, block in cuts.items() if is_balanced(block)] or [min(cuts)]

    def _find_cuts(self, sides: tuple[tuple[Var, int], ...]) -> dict[int, dict[Var, int]]:
        """Blocks in tiles, by their points in ascending order. An axis is cut once those before it are one tile."""
        block, found = {var: -(-var.extent // side) for var, side in sides}, []
        found.append(block)
        for var, count in block.copy().items():
            parts = {first << n for first in (1, 3, self._target.cores) for n in range(count.bit_length() + 1)}
            for side in sorted({-(-count // part) for part in parts} - {count}, reverse=True):
                found.append(block := block | {var: side})
        return {prod(min(own[var] * side, var.extent) for var, side in sides): own for own in reversed(found)}

    def _leaps(self, access: Access) -> bool:
        if not self._terms or access.buffer.nbytes <= self._target.l2_bytes:
            return False
        offset, last = patterns.offset(access), self._terms[-1]
        is_gather = any(atom.vars >= {MEMORY, last} for atom, _ in offset.terms)
        return is_gather or abs(offset.coefficient(last)) * access.buffer.itemsize >= RATES.line_bytes
