"""The normal form of programs that are written as loops: blocks for plain loops, and rows for recurrences."""

from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.dependence import carried
from sketchtune.ir.stmt import For, Stmt, definitions, loops_in, walk
from sketchtune.schedule.primitives import plain_loops
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.primitives.inference import is_open_to_inference
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space.branching import attempt
from sketchtune.target import Target

# Steps in a chunk of a scan: an odd number of cache lines, so that the chunks in a vector's lanes use all sets.
CHUNK = 65 * 16
MIN_CHUNKS = 16  # of all rows together; with fewer, a second pass over the data costs more than the lanes gain


def infer_blocks(sch: Schedule, target: Target) -> list[Schedule]:
    """Give plain loops their blocks. If some are marked, as with `T.parallel`, it is also offered as it was."""
    body, before = sch.func.root.body, sch.copy()
    plain = list(filter(is_open_to_inference, body))
    if plain or not all(stage.is_complete(each) for each in definitions(body)):
        with attempt(sch):
            sch.infer_blocks()
    if sch.func.key == before.func.key:
        return [before]
    return [sch, before] if any(_is_marked(nest) for nest in plain) else [sch]


def split_scans(sch: Schedule, target: Target) -> list[Schedule]:
    """Cut into chunks each associative scan that has too few rows to fill the threads and their vectors."""
    results: list[Schedule] = []
    lanes = target.cores * target.vector_bytes // 4
    split = sch.copy()
    for nest in filter(is_recurrence, sch.func.root.body):
        with attempt(split):
            for row in as_rows(split, split.find(child_blocks((nest,))[-1])):
                rows = prod(loop.extent for loop in split.cursor(row).loops)
                steps = max((stmt.extent for stmt in walk((split.get(row),)) if isinstance(stmt, For)), default=0)
                if rows >= lanes or rows * (steps // CHUNK) < MIN_CHUNKS:
                    raise split.cursor(row).refusal("has enough rows, or is too short to gain from chunks")
                split.split_scan(row, CHUNK)
            results = [split]
    return [*results, sch]


def is_recurrence(nest: Stmt) -> bool:
    """Whether a nest that nothing has scheduled is neither all stages, nor one innermost block with no dependence."""
    blocks = child_blocks((nest,))
    if not blocks or _is_marked(nest) or plain_loops.obstacle(nest):
        return False
    loops = loops_in((nest,))
    if plain_loops.perfect_nest(nest)[1] == (blocks[0],) and not plain_loops.has_loops(blocks[0]):
        return not stage.is_complete(blocks[0].definition) and any(map(carried, loops))
    return bool(loops)


def as_rows(sch: Schedule, block: BlockRV) -> list[BlockRV]:
    """Hoist the independent loops of a block's nest, and keep in scalars what its scans carry."""
    rows = sch.hoist_independent_loops(block)
    for row in rows:
        with attempt(sch):
            sch.carry_in_scalars(row)
    return rows


def _is_marked(nest: Stmt) -> bool:
    return any(isinstance(stmt, For) and stmt.kind != "serial" for stmt in walk((nest,)))
