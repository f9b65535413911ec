"""Attention on half floats as one kernel on tensor cores. `schedule/primitives/attention_kernel.py` has its shape."""

from sketchtune.analysis import stage
from sketchtune.analysis.boxes import MAX_BOX, boxed
from sketchtune.errors import ScheduleError
from sketchtune.ir import dtypes
from sketchtune.ir.instructions import WARP
from sketchtune.schedule.primitives.attention import FEW_ROWS, Attention, attention_at
from sketchtune.schedule.primitives.attention_kernel import KEYS, METHODS, Method, pieces_of, runs_along
from sketchtune.schedule.primitives.formulas import size
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space.branching import branch, pass_over
from sketchtune.target import Target

STAGES = (2, 3, 4)
WARPS = {"mma": (1, 2, 4, 8), "wgmma": (1, 2), "wgmma_tma": (1, 2)}
SPARE_REGISTERS = 56  # for the rows' state, addresses, and an operand of `mma`; with fewer, NVRTC's code spills
MIN_KEYS_IN_PART = 256  # A part's state, which the merge reads, is then small beside the keys that it has read.
MAX_PARTS = 128
BLOCKS_PER_MULTIPROCESSOR = 4  # that splitting aims at, so that enough fetches are under way to keep the memory busy


def fuse_attention(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Make a sketch for each instruction that can hold the state of a tile of rows in registers."""
    at = sch.cursor(block)
    reducer = (store := stage.sole_store(at.definition)) and stage.reducer(store)
    has_halves = any(buffer.dtype in dtypes.HALVES for buffer in (*sch.func.buffers, *sch.func.root.allocs))
    if not (reducer and reducer[0] == "max" and has_halves and "sm_80" in target.features):
        return pass_over(sch, "it is no maximum in a program on half floats, or the target has no tensor cores")
    try:
        found = attention_at(at)
    except ScheduleError as refusal:
        return pass_over(sch, str(getattr(refusal, "summary", refusal)))
    results: list[Schedule] = []
    for name, tiles in _methods(found, target):
        with branch(sch, results) as fused:
            _tile(fused, block, found, name, tiles, target)
    return results or [sch]


def _methods(found: Attention, target: Target) -> list[tuple[str, int]]:
    """The methods on offer, each with the instructions that a warp has one below the other."""
    rows, methods = size(found.rows), [("mma", 1)]
    if "sm_90a" in target.features and rows > METHODS["wgmma"].rows // 2:
        return [("wgmma_tma" if _are_boxes(found) else "wgmma", 1), *methods]
    return [*methods, ("mma", 2)] if rows > 2 * FEW_ROWS else methods


def _are_boxes(found: Attention) -> bool:
    sides = [(found.k, found.depth), (found.v, found.column)]
    return all(
        own.extent <= MAX_BOX and boxed(side, *((found.key, own) if runs_along(side, own) else (own, found.key)))
        for side, own in sides
    )


def _tile(sch: Schedule, block: BlockRV, found: Attention, name: str, tiles: int, target: Target) -> None:
    method, rows = METHODS[name], size(found.rows)
    warps = [n for n in WARPS[name] if n == 1 or n // 2 * tiles * method.rows < rows]
    warps = [n for n in warps if _fits(found, method, n, tiles, KEYS[n > 1 and method.by_tma], target)]
    keys = [n for n in KEYS if warps and _fits(found, method, warps[-1], tiles, n, target)]
    keys = [n for n in keys if n == KEYS[0] or n // 2 < found.key.extent]
    if not keys:
        raise sch.cursor(block).refusal("has heads so long that a tile of rows does not fit the registers")
    parts = _parts(found, target)
    sch.fuse_attention(
        block,
        name,
        warps=sch.sample_choice("attention.warps", warps, max(n for n in warps if n <= 4)),
        tiles=tiles,
        keys=sch.sample_choice("attention.keys", keys, keys[:2][-1]),
        stages=sch.sample_choice("attention.stages", list(STAGES), STAGES[0]),
        parts=sch.sample_choice("attention.parts", parts, parts[-1]) if len(parts) > 1 else parts[0],
    )


def _fits(found: Attention, method: Method, warps: int, tiles: int, keys: int, target: Target) -> bool:
    """Whether a thread's share of the queries, the scores, the weights and the mixed values fits its registers."""
    words = tiles * (found.depth.extent / 4 + keys * (0.75 if pieces_of(found) == 1 else 1))
    words += tiles * method.padded(found.column.extent) / 2
    # Each of a multiprocessor's four schedulers has a quarter of the registers, for its own warps.
    crowd = -(-(warps * method.lanes // WARP + method.by_tma) // 4)
    limits = target.limits
    return words + SPARE_REGISTERS <= min(limits.registers_per_thread, limits.registers // (4 * crowd * WARP))


def _parts(found: Attention, target: Target) -> list[int]:
    """The numbers of parts on offer. Keys are split only if the rows are few, and so leave the device idle."""
    wanted = BLOCKS_PER_MULTIPROCESSOR * target.cores // size(found.batch) if size(found.rows) <= FEW_ROWS else 1
    most = max(min(wanted, found.key.extent // MIN_KEYS_IN_PART, MAX_PARTS), 1)
    return [1 << power for power in range(most.bit_length())][-3:]
