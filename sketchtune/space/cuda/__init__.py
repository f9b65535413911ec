"""The GPU's rule sets and post-processors."""

from sketchtune.space import argmax, inline, intrinsics, loop_nests, postprocess
from sketchtune.space.cuda import (
    attention,
    binding,
    classic,
    contraction,
    copies,
    cross_thread,
    kernels,
    operands,
    recurrences,
    rows,
    scatters,
    screen,
    streaming,
    tensor_cores,
)
from sketchtune.space.planning import Planners
from sketchtune.space.sketch import Rewrite, Rule

_CLASSIC: list[Rule] = [
    classic.multi_level_tiling,
    inline.inline_either_way,
    cross_thread.reduce_across_threads,
    classic.unroll,
    binding.auto_bind,
]
_HARDWARE: list[Rule] = [
    attention.fuse_attention,
    operands.inline_widening,
    intrinsics.use_intrinsics(tensor_cores.tile_for_intrinsics),
    contraction.tile_for_warps,
    inline.inline_either_way,
    rows.reduce_rows,
    inline.inline_either_way,  # again, into the copies out of registers that have just been made
    rows.keep_rows,
    scatters.bind_scatter,
    streaming.element_wise,
    recurrences.thread_per_row,
    streaming.unroll,
    binding.auto_bind,
]

RULE_SETS = {"classic": [_CLASSIC], "default": [_HARDWARE, _CLASSIC]}
PLANNERS: Planners = {contraction.KIND: contraction.WarpPlanner, tensor_cores.KIND: tensor_cores.TensorPlanner}
REWRITES: list[Rewrite] = [loop_nests.infer_blocks, loop_nests.split_scans, argmax.decompose_argmaxes]

POSTPROCS = (
    binding.bind_unbound,
    copies.fetch_cooperatively,
    copies.move_in_vectors,
    kernels.verify,
    postprocess.decompose,
    postprocess.unroll,
)

SCREEN = screen.promising_decisions
