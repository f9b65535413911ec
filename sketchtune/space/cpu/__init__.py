"""The CPU's rule sets and post-processors."""

from sketchtune.space import argmax, inline, intrinsics, loop_nests, masked, normal_form, postprocess, siblings
from sketchtune.space.algorithms import contraction_order, long_rows
from sketchtune.space.cpu import (
    caches,
    chain_plans,
    chains,
    classic,
    gathers,
    intrinsic_tiles,
    lanes,
    location,
    loops,
    panels,
    pipelines,
    quantised,
    recurrences,
    registers,
    resampling,
    scatters,
    step_products,
    winograd,
)
from sketchtune.space.planning import Planners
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
    scatters.share_scatter,
    intrinsics.use_intrinsics(intrinsic_tiles.tile_around, shifts=True),
    masked.skip_masked_terms,
    chains.fuse_rows,
    registers.register_tiles,
    pipelines.fuse_pipeline,
    resampling.resample_in_vectors,
    recurrences.spread_rows,
    caches.cache_tiles,
    loops.annotate_root,
    location.place_producer,
]

RULE_SETS = {"classic": [_CLASSIC], "default": [_HARDWARE]}
PLANNERS: Planners = {
    registers.KIND: registers.TilePlanner,
    chain_plans.KIND: chain_plans.ChainPlanner,
    intrinsic_tiles.KIND: intrinsic_tiles.IntrinsicPlanner,
}
REWRITES: list[Rewrite] = [
    step_products.tile_step_products,
    loop_nests.infer_blocks,
    loop_nests.split_scans,
    quantised.keep_levels,
    contraction_order.order_contractions,
    winograd.use_winograd,
    normal_form.trim_windows,
    siblings.unroll_tiny_axes,
    normal_form.split_divided_axes,
    siblings.merge_siblings,
    normal_form.transpose_operands,
    argmax.decompose_argmaxes,
    long_rows.run_softmax_online,
    long_rows.split_long_sums,
]

POSTPROCS = [
    pipelines.place_stages,
    panels.lay_out,
    lanes.split_accumulators,
    loops.vectorize,
    postprocess.decompose,
    loops.parallelize,
    postprocess.unroll,
    gathers.prefetch_gathers,
]
