"""The sites of a product on tensor cores. As in `tiles.py`, this says what is legal and prices nothing."""

from collections.abc import Hashable, Sequence
from itertools import product
from math import gcd, prod, sqrt
from typing import NamedTuple

from sketchtune.analysis import launch, stage
from sketchtune.analysis.access import writes
from sketchtune.analysis.boxes import BOX_ALIGNMENT, MAX_RANK, has_aligned_rows
from sketchtune.ir import dtypes
from sketchtune.ir.instructions import WARP
from sketchtune.ir.stmt import Definition
from sketchtune.space.cuda.operands import OperandLayout
from sketchtune.space.cuda.split_sums import Merge, choose_merge
from sketchtune.space.intrinsics import Fit
from sketchtune.space.planning import Choose
from sketchtune.target import Target

# "unpack" is `mma.sync` on quantised operands, which are fetched as they are stored and unpacked in registers.
METHODS = "unpack", "wgmma_tma", "wgmma", "mma"

MAX_THREADS, MAX_SUMS = 256, 128  # threads in a block, and a thread's accumulators: half of its registers
COUNTS = (1, 2, 4)  # of the warps along a side of a tile, and of each one's instructions
DEPTH_BYTES = (32, 64, 128, 256)  # K blocking: the bytes of a row of A in one fetch
STAGES = (2, 3, 4, 6)
SLOTS = (0, 2, 4)  # staging slots of each warp, from which TMA stores the result
PARTS = (2, 4, 8, 16, 32, 64, 128)  # of a split sum
MIN_FETCHES_IN_PART = 2
UNROLLS = (0, 64, 1024)  # statements, for the loops in which threads fetch or add up the parts
BAND = 16  # rows of tiles that blocks go down before they move right, so that those running at once share operands

USUAL_SPLIT_TILE = 64 * 64  # results of a block; a split sum usually has the parts that fill the device with such tiles
USUAL_WARP_SIDE = 64
MIN_PACKED_USES = 256  # of each element, from which an operand is usually packed rather than gathered


class Packing(NamedTuple):
    """A product once it is one of padded matrices, with the stages around it merged into the copies."""

    copies: tuple[Definition, Definition, Definition]  # of A, of B and of the result
    update: Definition
    sources: tuple[OperandLayout, OperandLayout]


class _Shape(NamedTuple):
    columns: int
    rows: int
    across: int
    down: int


class TensorTiling(NamedTuple):
    """A block's tile and its split among warps. For `wgmma`, a "warp" here is a warpgroup."""

    columns: int
    rows: int
    across: int  # warps
    down: int
    depth: int
    stages: int
    slots: int
    packed: tuple[bool, ...]  # by operand: through a copy in global memory, which is padded and aligned
    unroll: int
    parts: int
    merge: Merge | None

    @property
    def family(self) -> Hashable:
        return self.rows, self.columns


class TensorProduct:
    """A product, with one of the `METHODS`. With `split`, blocks share the sum and a second kernel adds their parts."""

    def __init__(self, fits: Sequence[Fit], packing: Packing, target: Target, method: str, split: bool) -> None:
        self.packing, self.target, self.split, self.extents = packing, target, split, fits[0].extents
        self.by_tma, self.unpacks = method == "wgmma_tma", method == "unpack"
        reads_shared = method.startswith("wgmma")
        own = [f for f in fits if (f.pattern.a.scope == "shared") == reads_shared and f.swapped == fits[0].swapped]
        self._fits = {fit.pattern.size("n"): fit for fit in reversed(own)}  # `wgmma` comes in several widths
        pattern, result = (own or fits)[0].pattern, packing.copies[2]
        self.lanes, self.itemsize = launch.lanes_of(pattern.c.scope), dtypes.itemsize(pattern.a.dtype)
        self.sum_bytes, output = dtypes.itemsize(pattern.c.dtype), writes(result)[0]
        in_rows = (stage.element(result) or ())[-1:] == (result.axes[-1].var.index,)
        is_box = in_rows and output.shape[-1] * output.itemsize % BOX_ALIGNMENT == 0 and has_aligned_rows(output)
        self.staged = "sm_90a" in target.features and is_box and not split  # whether TMA can write the result
        self._result_bytes, self._depths = output.itemsize, [size // self.itemsize for size in DEPTH_BYTES]
        self._parts = [parts for parts in (PARTS if split else [1]) if self._has_loop(parts, self._depths[0])]
        self._shapes = sorted(shape for fit in self._fits.values() for shape in self._shapes_of(fit))
        has_rank = not self.by_tma or len(fits[0].axes["b"]) + 2 <= MAX_RANK  # the rank even if packed
        has_use = not self.unpacks or any(source.narrow for source in packing.sources)
        self.is_possible = bool(self._parts and self._shapes and has_rank and has_use)

    def fit(self, columns: int) -> Fit:
        return self._fits[columns if self.lanes > WARP else min(self._fits)]

    def band(self, tiling: TensorTiling) -> int:
        return gcd(-(-self.extents["m"] // tiling.rows), BAND)

    def fetches(self, parts: int, depth: int) -> int:
        return -(-self.extents["k"] // (parts * depth))

    def stored_bytes(self, side: int) -> float:
        """Those of an element of A (0) or B (1) in shared memory."""
        if not (self.unpacks and (narrow := self.packing.sources[side].narrow)):
            return self.itemsize
        return min(narrow.nbytes / (self.extents["mn"[side]] * self.extents["k"]), 1)

    def choose(self, choose: Choose) -> TensorTiling:
        outputs, cores = prod(self.extents[x] for x in "bmn"), self.target.cores
        parts = choose("parts", self._parts, cores * USUAL_SPLIT_TILE / outputs)
        shape = self._choose_shape(choose, min(outputs * parts / cores, MAX_THREADS * MAX_SUMS))

        def fits(depth: int, stages: int, slots: int) -> bool:
            fetched = (shape.rows * self.stored_bytes(0) + shape.columns * self.stored_bytes(1)) * depth
            staging = slots * launch.SLOT_BYTES * shape.across * shape.down * self.lanes // WARP
            ring = fetched * (stages if self.by_tma else min(stages, self.fetches(parts, depth)))
            shared = ring + staging if self.by_tma else max(ring, staging)
            has_idle_slots = slots > SLOTS[1] and staging > shape.rows * shape.columns * self._result_bytes
            return shared + launch.SPARE_SHARED_BYTES <= self.target.l1_bytes and not has_idle_slots

        depths = [n for n in self._depths[1:] if self._has_loop(parts, n) and n < 2 * self.extents["k"]]
        depths = [self._depths[0], *(n for n in depths if fits(n, STAGES[0], 0))]
        depth = choose("depth", depths, launch.LINE_BYTES // self.itemsize)
        most = max(self.fetches(parts, depth), STAGES[0]) + 2 * self.by_tma  # TMA goes on to the next tile's
        options = [STAGES[0], *(n for n in STAGES[1:] if n <= most and fits(depth, n, 0))]
        stages = choose("stages", options, 4 if self.by_tma else 3)
        slots = choose("slots", [0, *(n for n in SLOTS[1:] if self.staged and fits(depth, stages, n))], SLOTS[1])
        packed = tuple(self._choose_packing(choose, side) for side in range(2))
        unroll = choose("unroll", UNROLLS[-1:] if self.by_tma and not self.split else UNROLLS, UNROLLS[-1])
        sums = [axis.var.extent for axis in self.packing.copies[2].axes]
        merge = choose_merge(choose, sums, self.sum_bytes, self.target) if self.split else None
        return TensorTiling(*shape, depth, stages, slots, packed, unroll, parts, merge)

    def _choose_shape(self, choose: Choose, area: float) -> _Shape:
        """The usual tile has about so many results, and is twice as wide as it is high where the rows allow."""
        shapes = self._shapes

        def narrow(name: str, field: int, usual: float) -> int:
            nonlocal shapes
            chosen: int = choose(name, sorted({shape[field] for shape in shapes}), usual)
            shapes = [shape for shape in shapes if shape[field] == chosen]
            return chosen

        columns = narrow("columns", 0, max(sqrt(1.5 * area), area / self.extents["m"]))
        rows = narrow("rows", 1, area / columns)
        # Four warps keep a multiprocessor's tensor cores busy, as one warpgroup does.
        across = narrow("warps.across", 2, max(columns / USUAL_WARP_SIDE, min(sqrt(4 * columns / rows), 4)))
        narrow("warps.down", 3, max(rows / USUAL_WARP_SIDE, 4 * WARP / self.lanes / across))
        return shapes[0]

    def _choose_packing(self, choose: Choose, side: int) -> bool:
        """An operand that cannot be fetched in aligned vectors is packed first, or gathered element by element."""
        source = self.packing.sources[side]
        if self.by_tma:
            return not source.is_box
        if source.in_vectors or (self.unpacks and source.narrow):
            return False
        pays = source.is_constant or self.extents["nm"[side]] >= MIN_PACKED_USES
        return bool(choose(f"pack.{'ab'[side]}", ("none", "whole"), "whole" if pays else "none") == "whole")

    def _has_loop(self, parts: int, depth: int) -> bool:
        return self.fetches(parts, depth) >= (MIN_FETCHES_IN_PART if self.split or self.by_tma else 1)

    def _shapes_of(self, fit: Fit) -> list[_Shape]:
        """Those that fit the registers, and in which no warp and no half of the tile is all padding."""
        (m, n), found = map(fit.pattern.size, "mn"), []
        sideways = COUNTS if self.lanes == WARP else (1,)  # `wgmma` has a wider form instead
        for down, across, tall, wide in product(COUNTS, sideways, COUNTS, sideways):
            rows, columns, threads = down * tall * m, across * wide * n, down * across * self.lanes
            is_tall = rows > m and rows // 2 >= self.extents["m"]
            is_wide = columns > min(self._fits) and columns // 2 >= self.extents["n"]
            if threads <= MAX_THREADS and rows * columns <= threads * MAX_SUMS and not (is_tall or is_wide):
                found.append(_Shape(columns, rows, across, down))
        return found
