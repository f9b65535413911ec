"""The sites of a product that is tiled around an intrinsic on a CPU, and the nests that its plans have.

    for each block of columns and of rows:        the tasks that threads share
        pack the block's panels of B              which stay in L2
        for each strip of rows:
            copy the strip of A                   which stays in L1
            for each tile of columns:
                sum all the terms in registers, and copy the sums out

Either copy may instead be made whole, ahead of the tasks. That of a constant always is, and costs nothing. Levels that
already lie in panels of words have no copy in memory.
"""

from collections.abc import Collection, Hashable, Sequence
from math import prod
from typing import NamedTuple

from sketchtune.analysis import products, quantised, stage
from sketchtune.analysis.access import Access
from sketchtune.analysis.nest import Loop, Nest
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import Index, Var, ravel
from sketchtune.ir.instructions import INSTRUCTIONS
from sketchtune.ir.stmt import Definition
from sketchtune.space.cpu import microkernels, nests
from sketchtune.space.cpu.nests import Follower, Stage
from sketchtune.space.intrinsics import Fit
from sketchtune.space.planning import Choose
from sketchtune.target import Target
from sketchtune.target.cpu import RATES

ARM_BROADCASTS = 4  # registers; there LLVM loads the words of several rows early, and spills if it has fewer
SHORT_ROW = 8  # columns; a last axis with fewer is fused with the others even if that scatters the loads
BATCH, ROWS, COLUMNS, DEPTH = range(4)  # the axes of a product, as its nests have them


class IntrinsicLayout(NamedTuple):
    rows: int  # of the register tile, in intrinsics
    vectors: int
    ahead: tuple[bool, bool]  # whether A and B are copied whole
    strips: int  # of a block, in register tiles
    tiles: int

    @property
    def family(self) -> Hashable:
        return self.rows, self.vectors


class Product:
    """A block as an intrinsic sees it."""

    def __init__(
        self,
        definition: Definition,
        fit: Fit,
        constants: Collection[Buffer],
        target: Target,
        blocks: Sequence[int],
    ) -> None:
        """`blocks` are the batch axes that the product's consumer sums over, as it applies the scale of each."""
        store = stage.sole_store(definition)
        factors = products.factors(store)
        assert store and factors
        self.target, self.vars = target, [axis.var for axis in definition.axes]
        self.a, self.b = factors[:: -1 if fit.swapped else 1]
        self.c = Load(store.buffer, store.indices)
        # The width of the panels in which B is read in place, or 0.
        self.panel = max(quantised.word_panels(self.b).values(), default=0) * (fit.name in INSTRUCTIONS)
        is_a, is_b = (all(load.buffer in constants for load in loads(x)) for x in (self.a, self.b))
        self.is_constant = is_a, is_b or self.panel > 0
        # A panel is loaded in vectors only if its columns lie in one row of memory, so outer axes may stay apart.
        columns = fit.axes["n"]
        if (run := self.run(self.b, columns)) >= SHORT_ROW:
            columns = next(columns[n:] for n in range(len(columns)) if self._extent(columns[n:]) == run)
        fused = {"m": fit.axes["m"], "n": columns}
        if blocks:  # The consumer follows the tile along its own axes.
            fused = {x: sorted(axes, key=lambda n: self.vars[n].extent)[-1:] for x, axes in fused.items()}
        extents = {letter: self._extent(axes) for letter, axes in fused.items()}
        self.fit = fit._replace(axes={**fit.axes, **fused}, extents={**fit.extents, **extents})
        self.blocks, self.block_count = list(blocks), self._extent(blocks)
        self.outer = prod(fit.extents[x] for x in "bmn") // prod(extents.values()) // self.block_count  # such products

    def fields(self, is_thin: bool) -> int:
        """How many levels of constant weights share an element of the intrinsic's B. A thin product needs few bytes."""
        if self.panel:  # Then it is the steps that one word serves.
            bits = quantised.field_bits(self.b) or 8
            return max(8 * quantised.LANE_BYTES // bits // self.fit.pattern.size("k"), 1)
        is_levels = self.is_constant[1] and self.fit.name in INSTRUCTIONS and len(ops.loaded(self.b)) == 1
        is_levels = is_levels and (ends := ops.value_range(self.b))[0] <= 0 <= ends[1]  # or padding would add bits
        bits = quantised.field_bits(self.b) if is_levels else 0
        count = dtypes.bits(self.fit.pattern.b.dtype) // bits if bits and (is_thin or bits < 8) else 1
        return count if self.fit.extents["k"] % (count * self.fit.pattern.size("k")) == 0 else 1

    def _extent(self, axes: Sequence[int]) -> int:
        return prod(self.vars[n].extent for n in axes)

    def run(self, operand: Expr, axes: list[int]) -> int:
        """How many points in a row of these fused axes lie side by side in memory."""
        length, found = 1, loads(operand)
        for var in (self.vars[n] for n in reversed(axes) if self.vars[n].extent > 1):
            if not found or not all(_step(load, var) == length for load in found if var in ops.variables(load)):
                break
            length *= var.extent
        return length


class Layouts:
    """The plans of a product. In their nests, an instruction is one multiply-add of vectors of words."""

    def __init__(self, product: Product, has_one_width: bool) -> None:
        self._has_one_width = has_one_width
        self._product, fit, target = product, product.fit, product.target
        pattern, self._target = fit.pattern, target
        self._m, self._n, k = (pattern.size(letter) for letter in "mnk")
        self._word = k if fit.name in INSTRUCTIONS else 1  # a user's intrinsic is taken to do one term at a time
        depth = -(-fit.extents["k"] // k) * k * product.block_count
        self._axes = [Var("", n) for n in (product.outer, fit.extents["m"], fit.extents["n"], depth // self._word)]
        b, m, n, words = (var.index for var in self._axes)
        adds_apart = fit.name.startswith("pmaddwd")  # which takes an instruction and a register more
        self._spare = ARM_BROADCASTS if target.arch == "aarch64" else 1 + adds_apart
        self._across = -(-self._n * dtypes.itemsize(pattern.c.dtype) // target.vector_bytes)

        types = [pattern.c.dtype] * 2 if self._word > 1 else [pattern.a.dtype, pattern.b.dtype]
        found = [
            _access((b, m, n), pattern.c.dtype, True),
            _access((b, m, words), types[0]),
            _access((b, words, n), types[1]),
        ]
        self._stage = Stage(
            found,
            self._axes,
            [(name, frozenset(self._axes)) for name in ("mul", "sub" if adds_apart else "add")],
            (),
            target,
        )
        self._copies = [
            self._copy(_access((b, m, n), pattern.c.dtype, True), product.c, "n", pattern.c.dtype),
            self._copy(_access((b, m, words * self._word), pattern.a.dtype), product.a, "k", fit.dtypes[0]),
            self._copy(_access((b, words * self._word, n), pattern.b.dtype), product.b, "n", fit.dtypes[1]),
        ]

    def _copy(self, packed: Access, operand: Expr, letter: str, dtype: str) -> Follower:
        """The stage that moves an operand between its packed form and memory, where it may lie the other way round."""
        axes = [Var("", extent) for extent in packed.buffer.shape]
        batch, row, column = (var.index for var in axes)
        run = self._product.run(operand, self._product.fit.axes[letter])
        stretches = (column // run, row, column % run) if run < axes[-1].extent - self._word else (row, column)
        memory = _access((batch, *stretches) if run > 2 else (batch, column, row), dtype, packed.write)
        own = packed._replace(indices=(batch, row, column), write=not packed.write)
        both = [memory, own] if packed.write else [own, memory]
        return Follower(Stage(both, axes, [], [memory.buffer], self._target), self._stage, packed)

    def choose(self, choose: Choose) -> IntrinsicLayout:
        registers, cores = self._target.vector_registers, self._target.cores
        all_rows, all_vectors = -(-self._axes[ROWS].extent // self._m), -(-self._axes[COLUMNS].extent // self._n)

        def fitting_rows(vectors: int) -> int:
            return (registers - self._spare - vectors * self._across) // (self._m * vectors * self._across)

        widths = [1, *(n for n in range(2, min(all_vectors, registers // 4) + 1) if fitting_rows(n) > 0)]
        usual = microkernels.evenly(all_vectors, max(registers // microkernels.USUAL_ROWS // self._across, 1))
        if self._product.panel:  # No tile straddles two panels.
            widths = [n for n in widths if n == 1 or self._product.panel % (n * self._n) == 0]
            usual = max(n for n in widths if n <= usual)
        vectors = choose("vectors", [usual] if self._has_one_width else widths, usual)
        most = max(min(fitting_rows(vectors), all_rows), 1)
        rows = choose("rows", range(1, most + 1), microkernels.evenly(all_rows, most))
        a, b = (
            is_constant or choose(f"pack.{name}", (place, "whole"), None) == "whole"
            for is_constant, name, place in zip(self._product.is_constant, "ab", ("strip", "block"))
        )
        strips, tiles = -(-all_rows // rows), -(-all_vectors // vectors)
        panel = vectors * self._n * self._axes[DEPTH].extent * self._stage.buffers[2].itemsize
        held = min(RATES.usable[1] * self._target.l2_bytes / panel, tiles / (1 if b else cores))
        block = choose("tiles", _shares(tiles, cores), held)
        strips = choose("strips", _shares(strips, cores), strips / (cores if block == tiles else 1))
        return IntrinsicLayout(rows, vectors, (a, b), strips, block)

    def nests(self, plan: IntrinsicLayout) -> list[Nest]:
        height, width = plan.rows * self._m, plan.vectors * self._n
        batch, rows, columns, depth = (var.extent for var in self._axes)
        outer = [
            Loop(BATCH, 1, batch),
            Loop(COLUMNS, plan.tiles * width, -(-columns // (plan.tiles * width))),
            Loop(ROWS, plan.strips * height, -(-rows // (plan.strips * height))),
            Loop(ROWS, height, plan.strips),
            Loop(COLUMNS, width, plan.tiles),
        ]
        block, strip, done = (sum(loop.extent > 1 for loop in outer[:count]) for count in (3, 4, 5))
        tile = [*[Loop(ROWS, 1, height)] * (height > 1), Loop(COLUMNS, 1, width)]
        loops = [*(loop for loop in (*outer, Loop(DEPTH, 1, depth)) if loop.extent > 1), *tile]
        depths = [done, 0 if plan.ahead[0] else strip, 0 if plan.ahead[1] else block]
        shared = nests.shared_loops(
            loops[: done if all(plan.ahead) else strip if plan.ahead[1] else block], self._target
        )
        # The operands are padded to whole tiles, so a tail saves nothing.
        main = self._stage.nest(
            loops, len(tile), shared, dict(zip(self._stage.buffers, depths)), self._stage.buffers[2:]
        )
        copies = zip(self._copies, depths, (None, None, {2: width}), (False, *self._product.is_constant))
        return [main._replace(active=1), *(own.at(loops, at, shared, cut) for own, at, cut, free in copies if not free)]


def loads(expr: Expr) -> list[Load]:
    return [part for part in ops.subexpressions(expr) if isinstance(part, Load)]


def _access(indices: Sequence[Index], dtype: str, write: bool = False) -> Access:
    """To a buffer of its own, which it just covers."""
    return Access(Buffer("", tuple(index.hi + 1 for index in indices), dtype), tuple(indices), write, (), (), True)


def _step(load: Load, var: Var) -> int:
    return ravel(load.indices, load.buffer.shape).coefficient(var)


def _shares(count: int, cores: int) -> list[int]:
    """The sizes of the parts into which so many tiles are cut by halving, with or without a share for each core."""
    return sorted({-(-count // (first << n)) for first in (1, cores) for n in range(count.bit_length() + 1)})
