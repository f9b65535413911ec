"""Lowering for CUDA, as one list of passes from tree to tree. Each has a file that says why it exists.

The result holds one loop over `blockIdx.x` for each kernel. In it, all threads of a block walk the loops and conditions
together, down to the *phases*: loops over `threadIdx.x`, within which no thread needs anything from another. Barriers
stand only between phases, so every thread reaches them.
"""

from sketchtune.builder.block_sums import block_sums
from sketchtune.builder.check_indices import check_indices
from sketchtune.builder.clear_buffers import clear_buffers
from sketchtune.builder.clip_parameters import guard_stores, mask_loads
from sketchtune.builder.cuda.bindings import check_threads, find_kernels, form_grids, settle_rebinding
from sketchtune.builder.cuda.idle_trips import skip_idle_trips
from sketchtune.builder.cuda.keep_rows import keep_rows
from sketchtune.builder.cuda.live_blocks import find_live_blocks
from sketchtune.builder.cuda.pipeline import pipeline
from sketchtune.builder.cuda.place_barriers import place_barriers
from sketchtune.builder.cuda.place_buffers import place_buffers
from sketchtune.builder.cuda.plan_shared import plan_shared
from sketchtune.builder.cuda.reductions import exchange_partials, split_reductions
from sketchtune.builder.cuda.spell_steps import spell_steps
from sketchtune.builder.cuda.spread_fragments import check_instructions, spread_fragments
from sketchtune.builder.cuda.swizzle_tiles import swizzle_tiles
from sketchtune.builder.cuda.threads import form_phases, inject_virtual_threads, widen_phases
from sketchtune.builder.cuda.tma_loads import load_by_tma
from sketchtune.builder.cuda.tma_stores import store_by_tma
from sketchtune.builder.cuda.unroll import unroll
from sketchtune.builder.cuda.vectorize import vectorize
from sketchtune.builder.cuda.wgmma_fences import fence_async_proxy, fence_wgmma
from sketchtune.builder.cuda.whole_tiles import whole_tiles
from sketchtune.builder.cuda.workspace_guards import skip_unread_workspace
from sketchtune.builder.flatten_buffers import flatten_buffers, resolve_strides
from sketchtune.builder.hoist_guards import hoist_guards
from sketchtune.builder.open_blocks import open_blocks
from sketchtune.builder.shrink_buffers import note_alignments, shrink_buffers
from sketchtune.builder.sink_allocations import sink_allocations

PASSES = (
    spell_steps,
    note_alignments,
    clear_buffers,
    sink_allocations,
    open_blocks,
    check_instructions,
    guard_stores,
    skip_unread_workspace,
    check_indices,
    shrink_buffers,
    find_kernels,
    place_buffers,
    settle_rebinding,
    split_reductions,
    check_threads,
    form_grids,
    block_sums,
    spread_fragments,
    inject_virtual_threads,
    form_phases,
    widen_phases,
    exchange_partials,
    keep_rows,
    mask_loads,
    skip_idle_trips,
    find_live_blocks,
    pipeline,
    swizzle_tiles,
    fence_wgmma,
    load_by_tma,
    store_by_tma,
    flatten_buffers,
    plan_shared,
    place_barriers,
    fence_async_proxy,
    resolve_strides,
    whole_tiles,
    hoist_guards,
    vectorize,
    unroll,
)
