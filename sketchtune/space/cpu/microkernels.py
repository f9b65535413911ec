"""Register tiles: those that a target's vector registers can hold for a reduction."""

from collections.abc import Collection, Sequence
from functools import cache
from math import prod

from sketchtune.analysis.access import Access, own_accesses, writes
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.nest import operations_in
from sketchtune.ir import ops
from sketchtune.ir.index import ZERO, Atom, Digit, Index, Var, real_extent
from sketchtune.ir.stmt import Definition
from sketchtune.space import patterns
from sketchtune.space.planning import Choose
from sketchtune.target import Target

SLIDING_REGISTERS = 2  # for an operand that a window slides over: LLVM gathers the uses of each of its loads
TEMPORARIES = 3  # registers for a term that is no multiply-add, such as a maximum with its test for NaN
MAX_WINDOW = 7  # the widest that is written out
MAX_ROW_AXES = 2
USUAL_ROWS = 8  # for each vector of a row: about the shape in which a product loads least for its registers

Tile = dict[Var, int]  # a side for each of its loops, from the outermost; the last is the vector loop


class RegisterTiles:
    """Some vectors along one axis, times rows along up to two of the `rows` axes, which are asked for in that order."""

    def __init__(
        self, definition: Definition, vector: Var, rows: Sequence[Var], target: Target, has_one_width: bool = False
    ) -> None:
        self.vector, self._rows, self._registers = vector, rows, target.vector_registers
        self._width, self.window = patterns.lanes(definition, target), sliding_axis(definition, vector)
        self._names, self._results = axis_names(definition), len(writes(definition))
        self._output = used_vars(output_of(definition))
        self._operands = [used_vars(access) for access in operands_of(definition)]
        is_product = {name for name, _ in operations_in(definition.body)} <= {"mul", "add", "cast", *ops.CHOICES}
        self._spare = 0 if is_product else TEMPORARIES
        self._heights = cache(self._fitting_heights)

        hiding = [atom for access in operands_of(definition) for atom in uneven_atoms(access, vector)]
        groups = {atom.divisor for atom in hiding if isinstance(atom, Digit) and 1 < atom.divisor < self._width}
        most = max(self._registers // 2 // self._results, 1)
        self._widths = sorted({min(n, vector.extent) for n in (*groups, *(self._width * (v + 1) for v in range(most)))})
        is_grouped = any(vector in index.vars and len(index.vars) > 1 for index in output_of(definition).indices)
        if is_grouped and vector.extent.bit_count() == 1:
            # With a tail, the tiles of neighbouring groups seem to overlap, and threads could not share them.
            self._widths = [n for n in self._widths if vector.extent % n == 0]
        usual = most // min(USUAL_ROWS if has_one_width else prod(var.extent for var in rows), USUAL_ROWS // 2)
        self._usual_width = self._width * evenly(-(-vector.extent // self._width), max(usual, 1))
        if has_one_width:
            self._widths = [min(self._usual_width, vector.extent)]

    def choose(self, choose: Choose) -> Tile:
        inner = {self.vector: choose("width", self._widths, self._usual_width)}
        if self.window and self.window.extent <= MAX_WINDOW and choose("window", ("unrolled", "loop"), None) != "loop":
            inner = {self.window: self.window.extent} | inner
        sides = tuple(inner.items())
        for var in self._rows:
            heights = self._heights(sides, var)
            if (height := choose(f"height.{self._names[var]}", heights, evenly(var.extent, heights[-1]))) > 1:
                sides += ((var, height),)
        return self._ordered(dict(sides))

    def _fitting_heights(self, sides: tuple[tuple[Var, int], ...], var: Var) -> list[int]:
        rows = [(axis, side) for axis, side in sides if axis in self._rows]
        heights = range(2, min(var.extent, self._registers) + 1) if len(rows) < MAX_ROW_AXES else range(0)
        if var in self._output:  # Its sums alone rule out most heights, and are quicker to count than all registers.
            sums = self._results * self._vectors(self._ordered(dict(sides)), self._output)
            heights = heights[: max(self._registers // sums - 1, 0)]
        # Each axis that a tile does not divide doubles the code.
        has_tail = any(_has_tail(axis, side) for axis, side in rows)
        return [1, *(n for n in heights if not (has_tail and _has_tail(var, n)) and self._fits(dict(sides) | {var: n}))]

    def _ordered(self, tile: Tile) -> Tile:
        rows = [var for var in self._names if var in self._rows]
        return {var: tile[var] for var in (*rows, self.window, self.vector) if var and var in tile}

    def _fits(self, tile: Tile) -> bool:
        tile = self._ordered(tile)
        sums = self._results * self._vectors(tile, self._output)
        return sums + sum(self._held(used, tile) for used in self._operands) + self._spare <= self._registers

    def _vectors(self, tile: Tile, used: Collection[Var]) -> int:
        """How many registers a value fills that varies with these loops of a tile."""
        *rows, (vector, side) = tile.items()
        return prod(n for var, n in rows if var in used) * (-(-side // self._width) if vector in used else 1)

    def _held(self, used: frozenset[Var], tile: Tile) -> int:
        """The registers that an operand needs: for all that it loads inside the first loop which uses that again."""
        loops = [var for var, side in tile.items() if side > 1]
        again = next((depth for depth, var in enumerate(loops) if var not in used), len(loops))
        if self.window in loops and again == len(loops):
            return SLIDING_REGISTERS
        if self.window in loops:
            again = min(again, loops.index(self.window) - 1)
        return self._vectors(tile, used.intersection(loops[again + 1 :]))


def _has_tail(var: Var, side: int) -> bool:
    return real_extent(var) % side != ZERO


def evenly(extent: int, most: int) -> int:
    """The side of the fewest equal parts, of at most `most`, that cover an extent."""
    return -(-extent // -(-extent // most))


def axis_names(definition: Definition) -> dict[Var, str]:
    """What sites call the axes: "s0" is the last spatial one and "r0" the last of the reduction, at any rank."""
    axes = definition.axes
    return {a.var: f"{'sr'[a.reduce]}{sum(b.reduce == a.reduce for b in axes[n + 1 :])}" for n, a in enumerate(axes)}


def operands_of(definition: Definition) -> list[Access]:
    return list({(access.buffer, access.indices): access for access in patterns.inputs(definition)}.values())


def output_of(definition: Definition) -> Access:
    return next(access for access in own_accesses(definition) if access.write)


def long_axes(definition: Definition, reduce: bool) -> list[Var]:
    return [axis.var for axis in definition.axes if axis.reduce == reduce and axis.var.extent > 1]


def sliding_axis(definition: Definition, vector: Var) -> Var | None:
    """The last reduction axis, if it moves a window along the rows of a tile, so that they can share their loads."""
    rows = set(long_axes(definition, False)) - {vector}
    for last in long_axes(definition, True)[-1:]:
        indices = [index for access in patterns.inputs(definition) for index in access.indices]
        if any(_overlaps(index, row, last) for index in indices for row in rows):
            return last
    return None


def _overlaps(index: Index, row: Var, window: Var) -> bool:
    """Whether neighbouring rows may meet the same elements. Groups of channels, which lie side by side, do not."""
    reach = abs(index.coefficient(window)) * window.extent
    return index.vars >= {row, window} and not 0 < reach <= abs(index.coefficient(row))


def uneven_atoms(access: Access, vector: Var) -> list[Atom]:
    """The parts of an access's indices that move with the vector axis, but not in even steps."""
    return [atom for index in access.indices for atom, _ in index.terms if atom is not vector and vector in atom.vars]
