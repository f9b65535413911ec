"""The CPU's rule sets and post-processors."""

from sketchtune.space import inline, intrinsics, postprocess
from sketchtune.space.cpu import caches, chains, classic, intrinsic_tiles, lanes, location, loops, panels, registers
from sketchtune.space.sketch import Rule

_CLASSIC: list[Rule] = [
    inline.inline_if_cheap,
    classic.add_rfactor,
    classic.multi_level_tiling,
    classic.parallel_vectorize_unroll,
    location.anywhere,
]
_HARDWARE: list[Rule] = [
    inline.inline_if_free,
    intrinsics.use_intrinsics(intrinsic_tiles.tile_around, shifts=True),
    chains.fuse_rows,
    registers.tile_for_registers,
    lanes.reduce_in_lanes,
    caches.tile_for_caches,
    loops.leave_word,
    location.without_much_recomputation,
]

RULE_SETS = {"classic": [_CLASSIC], "default": [_HARDWARE, _CLASSIC]}

POSTPROCS = [
    panels.lay_out,
    lanes.split_into_lanes,
    loops.vectorize,
    postprocess.decompose,
    loops.parallelize,
    postprocess.unroll,
]
