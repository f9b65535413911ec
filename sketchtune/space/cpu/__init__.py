"""The CPU's rule sets and post-processors."""

from sketchtune.space import inline, intrinsics, postprocess
from sketchtune.space.cpu import (
    caches,
    chains,
    classic,
    intrinsic_tiles,
    lanes,
    location,
    loops,
    panels,
    pipelines,
    registers,
    resampling,
)
from sketchtune.space.sketch import Rewrite, Rule

_CLASSIC: list[Rule] = [
    inline.inline_if_cheap,
    classic.add_rfactor,
    classic.multi_level_tiling,
    classic.parallel_vectorize_unroll,
    location.random_compute_location,
]
_HARDWARE: list[Rule] = [
    inline.inline_if_free,
    intrinsics.use_intrinsics(intrinsic_tiles.tile_around, shifts=True),
    chains.fuse_rows,
    registers.register_tiles,
    lanes.vector_accumulators,
    pipelines.fuse_pipeline,
    resampling.resample_in_vectors,
    caches.cache_tiles,
    loops.annotate_root,
    location.place_producer,
]

REWRITES: list[Rewrite] = []
RULE_SETS = {"classic": [_CLASSIC], "default": [_HARDWARE, _CLASSIC]}

POSTPROCS = [
    pipelines.place_stages,
    panels.lay_out,
    lanes.split_accumulators,
    loops.vectorize,
    postprocess.decompose,
    loops.parallelize,
    postprocess.unroll,
]
