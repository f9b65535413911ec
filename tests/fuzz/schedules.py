"""Random sequences of primitives, most of them plausible and some not."""

from sketchtune import ScheduleError
from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.products import factors as factors_of
from sketchtune.analysis.scatters import count_in, scattered
from sketchtune.analysis.stage import sole_store, zero_factor
from sketchtune.analysis.windows import live_window
from sketchtune.ir.stmt import Block, walk
from sketchtune.schedule.primitives.plain_loops import has_loops
from sketchtune.schedule.primitives.selections import selection_at

# A seed stands for a schedule only under one table, so the seeds that tests list keep this one.
FIRST_WEIGHTS = {
    "split": 10,
    "fuse": 4,
    "reorder": 6,
    "add_unit_loop": 0.5,
    "parallel": 2,
    "vectorize": 3,
    "unroll": 1,
    "compute_at": 8,
    "reverse_compute_at": 8,
    "compute_inline": 2,
    "reverse_compute_inline": 2,
    "cache_read": 3,
    "cache_write": 3,
    "transform_layout": 1.5,
    "set_scope": 0.3,
    "storage_align": 0.5,
    "decompose_reduction": 3,
    "rfactor": 4,
    "skip_zero_terms": 4,
    "blockize": 2,
    "pack_operands": 3,
    "split_axis": 2,
    "reorder_axes": 1,
    "trim_axis": 8,
    "unroll_axis": 2,
    "merge_reductions": 2,
    "infer_blocks": 2,
    "hoist_independent_loops": 2,
    "carry_in_scalars": 2,
    "split_scan": 2,
    "decompose_argmax": 8,
    "privatize": 8,
    "partition_scatter": 6,
    "count_in_pairs": 4,
    "cache_label": 2,
}
WEIGHTS = FIRST_WEIGHTS | {
    "reindex": 2,
    "reindex_cache_read": 1.5,
    "reindex_cache_write": 1.5,
    "cache_inplace": 3,
    "cache_index": 1,
    "read_at": 1.5,
    "write_at": 1.5,
    "transform_block_layout": 2,
    "reorder_block_iter_var": 1,
    "pad_einsum": 2,
    "decompose_padding": 4,
    "loop_partition": 1,
    "merge": 3,
    "fuse_reduction_epilogue": 4,
}

INDEX_MAPS = [
    lambda *i: i[::-1],
    lambda *i: (i[-1] // 4, *i[:-1], i[-1] % 4),
    lambda *i: (*i[1:], i[0] + 1),
    lambda *i: (i[0] * 3 + i[-1], *i[1:-1]),
]


# Plain loops need these steps, in this order, before some primitives can apply.
OPENINGS = {
    "plain_scan": ["infer_blocks", "hoist_independent_loops", *["carry_in_scalars", "split_scan"] * 2],
    "scatter": ["infer_blocks", *["count_in_pairs"] * 3, "cache_label", "privatize", "partition_scatter"],
    "plain_nest": ["infer_blocks"],
    "ragged": ["infer_blocks", "hoist_independent_loops"],
    "free_form": ["infer_blocks", "hoist_independent_loops", "vectorize"],
}


def schedule_at_random(sch, rng, steps, tally, opening=(), weights=WEIGHTS):
    """Try some primitives; count (name, accepted) in `tally`."""
    opening = iter(opening)
    while steps > 0:
        name = next(opening, None) or rng.choices(list(weights), list(weights.values()))[0]
        if (args := _arguments(name, sch, rng)) is None:
            steps -= rng.random() < 0.1
            continue
        steps -= 1
        before = sch.func, len(sch.trace.instructions)
        try:
            getattr(sch, name)(*args)
        except ScheduleError:
            tally[name, False] += 1
            assert sch.func is before[0] and len(sch.trace.instructions) == before[1], "a refusal changed the schedule"
        else:
            tally[name, True] += 1


def packing(definition, rng):
    """Groups of a block's axes, in any order and some left out, and a multiple for each."""
    groups = {}
    for position in rng.sample(range(len(definition.axes)), len(definition.axes)):
        if rng.random() < 0.85:
            groups.setdefault((definition.axes[position].reduce, rng.randrange(2)), []).append(position)
    return list(groups.values()), [rng.choice([1, 2, 4, 7]) for _ in groups]


def _chooses(store):
    return store and getattr(store.value, "name", None) == "if_then_else"


def _fusing(definition, rng):
    """An index map that fuses an axis with the one before it."""
    at = rng.randrange(len(definition.axes))
    extent = int(definition.axes[at].var.extent)
    return lambda *i: (*i[: at - 1], i[at - 1] * extent + i[at], *i[at + 1 :]) if at else i


def _arguments(name, sch, rng):
    """Arguments of the right types, or None if the block that was drawn offers none."""
    if name == "infer_blocks":
        return ()
    blocks = [stmt for stmt in walk(sch.func.root.body) if isinstance(stmt, Block)]
    if name in ("decompose_reduction", "rfactor", "pack_operands", "trim_axis", "unroll_axis", "merge_reductions"):
        blocks = [block for block in blocks if block.definition.init]
    if not blocks:
        return None
    node = rng.choice(blocks)
    block = sch.find(node)
    loops = sch.get_loops(block)
    match name:
        case "split" if loops:
            factors = [rng.choice([1, 2, 2, 3, 4, 4, 5, 8]) for _ in range(rng.choice([1, 1, 1, 2]))]
            factors.insert(rng.choice([0, 0, 0, len(factors)]), None)
            return rng.choice(loops), factors
        case "fuse" if len(loops) > 1:
            start = rng.randrange(len(loops) - 1)
            return loops[start : start + rng.randint(2, 3)]
        case "reorder" if len(loops) > 1:
            return rng.sample(loops, rng.randint(2, min(len(loops), 4)))
        case "parallel" | "vectorize" | "unroll" if loops:
            loop = rng.choice(loops) if rng.random() < 0.4 else loops[0 if name == "parallel" else -1]
            return (loop,) if name != "unroll" or sch.get(loop).extent < 10 else None
        case "compute_at" | "reverse_compute_at":
            others = sch.get_consumers(block) if name == "compute_at" else sch.get_producers(block)
            targets = sch.get_loops(rng.choice(others)) if others else []
            return (block, rng.choice(targets), rng.random() < 0.5, rng.choice([-1, -1, -2])) if targets else None
        case "compute_inline" | "reverse_compute_inline" | "add_unit_loop" | "hoist_independent_loops":
            return (block,)
        case "cache_read" if reads(node.definition):
            return block, rng.randrange(len(reads(node.definition))), "local", rng.choice([None, [block]])
        case "cache_write" if writes(node.definition):
            return block, rng.randrange(len(writes(node.definition))), rng.choice(["global", "local"])
        case "transform_layout" if writes(node.definition) and writes(node.definition)[0].shape:
            return block, ("write", 0), rng.choice(INDEX_MAPS)
        case "skip_zero_terms" if zero_factor(node.definition):
            return (block,)
        case "carry_in_scalars" if has_loops(node):
            return (block,)
        case "split_scan" if has_loops(node):
            return block, rng.choice([1, 2, 3, 4])
        case "set_scope":
            return block, 0, "local"
        case "storage_align":
            return block, 0, 0, 4, 1
        case "blockize":
            return (rng.choice([*loops, [block]]),)
        case "pack_operands" if factors_of(sole_store(node.definition)):
            return block, *packing(node.definition, rng)
        case "trim_axis":
            flow, axes = dataflow(sch.cursor(block).scope.definition), enumerate(node.definition.axes)
            found = [n for n, axis in axes if axis.reduce and live_window(node.definition, axis.var, flow)]
            return (block, rng.choice(found)) if found else None
        case "split_axis" | "unroll_axis" if node.bindings:
            return block, rng.randrange(len(node.bindings)), *([rng.choice([2, 3])] if name == "split_axis" else [])
        case "reorder_axes" | "reorder_block_iter_var":
            return block, rng.sample(range(len(node.bindings)), len(node.bindings))
        case "merge_reductions" if len(blocks) > 1:
            return block, sch.find(rng.choice([other for other in blocks if other is not node]))
        case "decompose_argmax" if selection_at(sch.cursor(block)):
            return block, rng.choice([None, 1, 2, 3])
        case "privatize" | "partition_scatter" if loops and scattered(sch.get(loops[0])):
            return rng.choice(loops), *([rng.choice([1, 2, 3])] if name == "partition_scatter" else [])
        case "count_in_pairs" if loops and count_in(sch.get(loops[-1])):
            return (loops[-1],)
        case "cache_label" if loops and scattered(sch.get(loops[-1])):
            return (block,)
        case "reindex":
            side = rng.choice(["read", "read", "write"])
            count = len((reads if side == "read" else writes)(node.definition))
            return (block, (side, rng.randrange(count))) if count else None
        case "reindex_cache_read" if node.bindings and reads(node.definition):
            return block, rng.randrange(len(reads(node.definition))), "local", rng.choice(INDEX_MAPS)
        case "reindex_cache_write" if spatial := [n for n, axis in enumerate(node.definition.axes) if not axis.reduce]:
            index_map = rng.choice(INDEX_MAPS)
            return block, 0, "local", lambda *axes: index_map(*(axes[n] for n in spatial))
        case "cache_inplace" if both := [b for b in reads(node.definition) if b in writes(node.definition)]:
            return block, reads(node.definition).index(rng.choice(both)), "local"
        case "cache_index":
            return block, "global", rng.choice([0, 0, 2])
        case "read_at" | "write_at" if loops and (buffers := (reads if name == "read_at" else writes)(node.definition)):
            return rng.choice(loops), block, rng.randrange(len(buffers)), "local"
        case "transform_block_layout" if node.bindings:
            return block, rng.choice([*INDEX_MAPS, _fusing(node.definition, rng)])
        case "pad_einsum":
            return block, [rng.choice([1, 2, 4, 5]) for _ in node.bindings]
        case "decompose_padding" if loops and _chooses(sole_store(node.definition)):
            return block, rng.choice(loops)
        case "loop_partition" if loops:
            return rng.choice(loops), rng.choice([[1], [2], [1, 2], [3, None], [None, 1], [1, None, 2]])
        case "merge" if loops:
            depth = rng.choice([0, 0, rng.randrange(len(loops))])
            nests = [sch.get_loops(sch.find(other))[depth : depth + 1] for other in blocks if other is not node]
            alike = [found[0] for found in nests if found and sch.get(found[0]).extent == sch.get(loops[depth]).extent]
            return [*rng.sample(alike, min(len(alike), rng.choice([1, 1, 2]))), loops[depth]] if alike else None
        case "fuse_reduction_epilogue" if node.definition.init and (consumers := sch.get_consumers(block)):
            return block, rng.choice(consumers)
        case "decompose_reduction" if loops:
            return block, rng.choice(loops)
        case "rfactor" if loops:
            return rng.choice(loops[len(loops) // 2 :]), rng.choice([0, -1])
    return None
