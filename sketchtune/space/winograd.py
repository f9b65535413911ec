"""The custom rules of Winograd's two transforms, which reduce over small constant matrices."""

from itertools import compress

from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.dependence import used_vars
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Digit
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import patterns
from sketchtune.space.branching import branch
from sketchtune.space.cuda.binding import bind_spatial
from sketchtune.space.tiling import MAX_INNERMOST
from sketchtune.target import Target


def data_pack(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    large = _tile_transform(sch, block)
    (input_tile,) = sch.get_producers(block)
    (data_pad,) = sch.get_producers(input_tile)
    if target.kind == "cuda":
        sch.reverse_compute_at(sch.cache_write(block, 0, "local"), large[-1], preserve_unit_loops=True)
        sch.compute_at(input_tile, large[-1], preserve_unit_loops=True)
        sch.set_scope(input_tile, 0, "local")
        sch.compute_inline(data_pad)
        bind_spatial(sch, sch.fuse(*large))
        return [sch]
    for producer in (input_tile, data_pad):
        sch.compute_at(producer, sch.sample_compute_location(producer), preserve_unit_loops=True)
    return [sch]


def inverse(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    large = _tile_transform(sch, block)
    if target.kind == "cuda":
        bind_spatial(sch, sch.fuse(*large))
    return [sch]


def inverse_in_registers(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """On a GPU, each thread transforms one tile in local memory and writes it straight to its place in the output."""
    results: list[Schedule] = []
    if target.kind == "cuda":
        with branch(sch, results) as fused:
            small = _inline_matrices(fused, block)
            tile = _split_into_tiles(fused, fused.get_consumers(block)[0], writes(fused.get(block).definition)[0])
            fused.compute_at(block, tile[-1], preserve_unit_loops=True)
            fused.set_scope(block, 0, "local")
            for loop, is_small in zip(patterns.own_loops(fused, block), small):
                if is_small:
                    fused.unroll(loop)
            bind_spatial(fused, fused.fuse(*tile))
    return results or inverse(sch, block, target)


def _split_into_tiles(sch: Schedule, consumer: BlockRV, tiles: Buffer) -> list[LoopRV]:
    """Split each loop that reads `tiles` at a remainder, and put the remainders innermost; return the other loops."""
    definition = sch.get(consumer).definition
    atoms = [index.atom for access in patterns.inputs(definition) if access.buffer is tiles for index in access.indices]
    sides = {atom.source.atom: atom.modulus for atom in atoms if isinstance(atom, Digit) and atom.divisor == 1}
    parts = [
        sch.split(loop, [None, sides[axis.var]]) if axis.var in sides else [loop]
        for axis, loop in zip(definition.axes, sch.get_loops(consumer))
    ]
    outer = [part[0] for part in parts]
    sch.reorder(*outer, *(loop for part in parts for loop in part[1:]))
    return outer


def _inline_matrices(sch: Schedule, block: BlockRV) -> list[bool]:
    """Inline the constant matrices, and say of each of the block's axes whether it runs over them."""
    matrices = [producer for producer in sch.get_producers(block) if not reads(sch.get(producer).definition)]
    buffers = [buffer for matrix in matrices for buffer in writes(sch.get(matrix).definition)]
    definition = sch.get(block).definition
    over_matrices = {v for a in patterns.inputs(definition) if a.buffer in buffers for v in used_vars(a)}
    for matrix in matrices:
        sch.compute_inline(matrix)
    return [axis.var in over_matrices for axis in definition.axes]


def _tile_transform(sch: Schedule, block: BlockRV) -> list[LoopRV]:
    """Unroll the loops over the matrices, which folds them to constants, inside tiles of the others; return those."""
    loops = sch.get_loops(block)
    small = list(compress(loops, _inline_matrices(sch, block)))
    tiles = [sch.split(loop, sch.sample_perfect_tile(loop, 2, MAX_INNERMOST)) for loop in loops if loop not in small]
    large = [tile[level] for level in (0, 1) for tile in tiles]
    sch.reorder(*large, *small)
    for loop in small:
        sch.unroll(loop)
    return large
