"""How to lay a product out around an intrinsic on a CPU, and about how long each way takes.

for each block of columns and of rows:        the tasks that threads share
    pack the block's panels of B              which stay in L2
    for each strip of rows:
        copy the strip of A                   which stays in L1
        for each tile of columns:
            sum all the terms in registers, and copy the sums out

Either copy may instead be made whole, ahead of the tasks. That of a constant always is, and costs nothing.
"""

from collections.abc import Collection, Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from sketchtune.analysis import products, stage
from sketchtune.analysis.access import reads
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import Var, ravel
from sketchtune.ir.instructions import INSTRUCTIONS
from sketchtune.ir.stmt import Definition
from sketchtune.space import patterns
from sketchtune.space.cpu import microkernels
from sketchtune.space.intrinsics import Fit
from sketchtune.target import Target
from sketchtune.target.cpu import RATES

# Cycles for each element of a copy: along memory; interleaved from a few rows; a few neighbours at a time; one by one.
IN_ORDER, INTERLEAVED, IN_WORDS, SCATTERED = 0.1, 0.15, 0.6, 1.5
_, FROM_L2, FROM_L3 = RATES.bytes_per_cycle
STEP_CYCLES = 0.25  # of the inner loop's own instructions
TILE_CYCLES = 8  # to work out a tile's addresses, and to enter and leave its loops
RUN_CYCLES = 4  # to find where a stretch of a copy starts
EXPOSED = 0.1  # the share of a stream's time that is lost even where arithmetic takes longer
PLAIN_SHARE = 0.75  # of the multiply-add peak, which integer products reach without an intrinsic; measured on a Zen 3
ARM_BROADCASTS = 4  # registers; there LLVM loads the words of several rows early, and spills if it has fewer
SHORT_ROW = 8  # columns; a last axis with fewer is fused with the others even if that scatters the loads


class IntrinsicLayout(NamedTuple):
    cycles: float
    rows: int  # of the register tile, in intrinsics
    vectors: int
    ahead: tuple[bool, bool]  # whether A and B are copied whole
    strips: int  # of a block, in register tiles
    tiles: int


class Product:
    """A block as an intrinsic sees it."""

    def __init__(self, definition: Definition, fit: Fit, constants: Collection[Buffer], target: Target) -> None:
        store = stage.sole_store(definition)
        factors = products.factors(store)
        assert store and factors
        self.target, self.vars = target, [axis.var for axis in definition.axes]
        self.a, self.b = factors[:: -1 if fit.swapped else 1]
        self.c = Load(store.buffer, store.indices)
        self.is_constant = tuple(all(load.buffer in constants for load in loads(x)) for x in (self.a, self.b))
        # A panel is loaded in vectors only if its columns lie in one row of memory, so outer axes may stay apart.
        columns = fit.axes["n"]
        if (run := self.run(self.b, columns)) >= SHORT_ROW:
            columns = next(columns[n:] for n in range(len(columns)) if self._extent(columns[n:]) == run)
        self.fit = fit._replace(axes={**fit.axes, "n": columns}, extents={**fit.extents, "n": self._extent(columns)})
        self.outer = fit.extents["b"] * fit.extents["n"] // self._extent(columns)  # how many such products there are

    def _extent(self, axes: list[int]) -> int:
        return prod(self.vars[n].extent for n in axes)

    def run(self, operand: Expr, axes: list[int]) -> int:
        """How many points in a row of these fused axes lie side by side in memory."""
        length, found = 1, loads(operand)
        for var in (self.vars[n] for n in reversed(axes) if self.vars[n].extent > 1):
            if not found or not all(_step(load, var) == length for load in found if var in ops.variables(load)):
                break
            length *= var.extent
        return length

    def plans(self) -> Iterator[IntrinsicLayout]:
        fit, target = self.fit, self.target
        m, n, k = (fit.pattern.size(letter) for letter in "mnk")
        depth = -(-fit.extents["k"] // k) * k
        a_bytes, b_bytes = (depth * dtypes.itemsize(operand.dtype) for operand in fit.pattern.operands[:2])
        a_run, b_run, c_run = (self.run(x, fit.axes[letter]) for x, letter in zip((self.a, self.b, self.c), "knn"))
        a_copy = depth * (IN_ORDER + RUN_CYCLES / a_run if a_run > 2 else SCATTERED)  # of a row
        across = IN_WORDS if self.run(self.b, fit.axes["k"]) % k == 0 and k > 1 else SCATTERED
        b_copy = depth * (INTERLEAVED if b_run == fit.extents["n"] else across)  # of a column
        c_copy = IN_ORDER if c_run == fit.extents["n"] else SCATTERED
        choices = list(product(*([True] if known else [False, True] for known in self.is_constant)))
        for rows, vectors, step in self._tiles():
            height, width = rows * m, vectors * n
            all_strips, all_tiles = -(-fit.extents["m"] // height), -(-fit.extents["n"] // width)
            # The panel that padding cuts is loaded under masks.
            panel = width * (b_copy + bool(fit.extents["n"] % width) * depth * SCATTERED / all_tiles)
            whole_a, whole_b = fit.extents["b"] * all_strips * height * a_copy, self.outer * all_tiles * panel
            for strips, tiles in product(_shares(all_strips, target.cores), _shares(all_tiles, target.cores)):
                in_l2 = (tiles * width * b_bytes + height * a_bytes) <= RATES.usable[1] * target.l2_bytes
                stream = width * b_bytes / (FROM_L2 if in_l2 and strips > 1 else FROM_L3)
                tile = max(step * depth / k, stream) + EXPOSED * stream
                tile += TILE_CYCLES + height * width * c_copy
                tasks = self.outer * -(-all_strips // strips) * -(-all_tiles // tiles)
                for ahead in choices:
                    strip = height * (a_bytes / FROM_L3 / 2 + (0 if ahead[0] else a_copy))
                    block = tiles * (width * b_bytes / FROM_L3 / 2 + (0 if ahead[1] else panel))
                    cycles = -(-tasks // target.cores) * (RATES.task_cycles + block + strips * (strip + tiles * tile))
                    for is_ahead, known, whole in zip(ahead, self.is_constant, (whole_a, whole_b)):
                        cycles += (1.5 * whole / target.cores + RATES.fork_cycles) * (is_ahead and not known)
                    yield IntrinsicLayout(cycles, rows, vectors, (ahead[0], ahead[1]), strips, tiles)

    def _tiles(self) -> list[tuple[int, int, float]]:
        """The best register tiles: their rows and vectors, in intrinsics, and the cycles for one intrinsic's depth."""
        pattern, registers, extents = self.fit.pattern, self.target.vector_registers, self.fit.extents
        m, n, k = (pattern.size(letter) for letter in "mnk")
        across = -(-n * dtypes.itemsize(pattern.c.dtype) // self.target.vector_bytes)
        steps = 1 if self.fit.name in INSTRUCTIONS else k  # a user's is taken to do one term at a time
        adds_apart = self.fit.name.startswith("pmaddwd")  # which needs a register more, and has no latency to hide
        spare, rated = ARM_BROADCASTS if self.target.arch == "aarch64" else 1 + adds_apart, []
        for rows, vectors in product(range(1, registers), range(1, registers // 4 + 1)):
            sums, loaded = rows * m * vectors * across, rows * m + vectors * across
            is_needed = (rows - 1) * m < extents["m"] and (vectors - 1) * n < extents["n"]
            if is_needed and (sums + vectors * across + spare <= registers or rows == vectors == 1):
                step = max(max(sums, loaded) / RATES.ports, 1 if adds_apart else RATES.latency)
                step = max(step, RATES.column_load_cycles * rows * m)
                step = steps * (step + RATES.hidden_load_cycles * loaded + STEP_CYCLES)
                count = -(-extents["m"] // (rows * m)) * -(-extents["n"] // (vectors * n))
                rated.append((count * step, rows, vectors, step))
        return [entry[1:] for entry in sorted(rated)[:4]]


def plain_cycles(definition: Definition, target: Target) -> float:
    """About what a product takes with no intrinsic: its arithmetic, or else reading its operands once."""
    peak = microkernels.lanes(definition, target) * RATES.ports
    read = sum(buffer.nbytes for buffer in reads(definition))
    return max(patterns.size(definition) / peak / PLAIN_SHARE, read / FROM_L3) / target.cores


def loads(expr: Expr) -> list[Load]:
    return [part for part in ops.subexpressions(expr) if isinstance(part, Load)]


def _step(load: Load, var: Var) -> int:
    return ravel(load.indices, load.buffer.shape).coefficient(var)


def _shares(count: int, cores: int) -> set[int]:
    """The sizes of the parts into which so many tiles are cut by halving, with or without a share for each core."""
    return {-(-count // (first << n)) for first in (1, cores) for n in range(count.bit_length() + 1)}
