"""Lowering for the CPU, as one list of passes from tree to tree. Each has a file that says why it exists."""

from sketchtune.builder.block_sums import block_sums
from sketchtune.builder.check_indices import check_indices
from sketchtune.builder.clear_buffers import clear_buffers
from sketchtune.builder.clip_parameters import guard_stores, mask_loads
from sketchtune.builder.cpu.bracket_lengths import bracket_lengths
from sketchtune.builder.cpu.check_loop_kinds import check_loop_kinds
from sketchtune.builder.cpu.dot_products import select_dot_products
from sketchtune.builder.cpu.fold_pairwise import fold_pairwise
from sketchtune.builder.cpu.fuse_squares import fuse_squares
from sketchtune.builder.cpu.group_transposes import group_transposes
from sketchtune.builder.cpu.hoist_checks import hoist_checks
from sketchtune.builder.cpu.hoist_invariants import hoist_invariants
from sketchtune.builder.cpu.keep_in_registers import keep_in_registers
from sketchtune.builder.cpu.merge_loops import merge_loops
from sketchtune.builder.cpu.pin_counts import pin_counts
from sketchtune.builder.cpu.roll_buffers import roll_buffers
from sketchtune.builder.cpu.round_tails import round_tails
from sketchtune.builder.cpu.screen_steps import screen_steps
from sketchtune.builder.cpu.split_diagonals import split_diagonals
from sketchtune.builder.cpu.split_edges import split_edges
from sketchtune.builder.cpu.split_tails import split_tails
from sketchtune.builder.cpu.spread_lanes import spread_lanes
from sketchtune.builder.cpu.unroll import unroll
from sketchtune.builder.cpu.unswitch_flags import unswitch_flags
from sketchtune.builder.cpu.vectorize import vectorize
from sketchtune.builder.cpu.vectorize_reductions import vectorize_reductions
from sketchtune.builder.drop_implied_tests import drop_implied_tests
from sketchtune.builder.flatten_buffers import flatten_buffers
from sketchtune.builder.hoist_guards import hoist_guards
from sketchtune.builder.open_blocks import open_blocks
from sketchtune.builder.shrink_buffers import note_alignments, shrink_buffers
from sketchtune.builder.sink_allocations import sink_allocations
from sketchtune.builder.skip_unread import skip_unread

PASSES = (
    note_alignments,
    clear_buffers,
    roll_buffers,
    sink_allocations,
    open_blocks,
    select_dot_products,
    guard_stores,
    skip_unread,
    drop_implied_tests,
    bracket_lengths,
    check_indices,
    shrink_buffers,
    spread_lanes,
    check_loop_kinds,
    block_sums,
    fuse_squares,
    mask_loads,
    flatten_buffers,
    pin_counts,
    hoist_checks,
    merge_loops,
    vectorize_reductions,
    vectorize,
    screen_steps,
    group_transposes,
    round_tails,
    hoist_guards,
    drop_implied_tests,  # again, now that a guard around several statements stands once
    fold_pairwise,
    unswitch_flags,
    hoist_invariants,
    unroll,
    keep_in_registers,
    split_diagonals,
    split_tails,
    split_edges,
)

# All that a program without blocks needs in order to run as it is written, with no vectors and no threads.
PLAIN_PASSES = (check_indices, flatten_buffers)
