"""The root block's annotations, and the post-processors that turn them into vector and parallel loops."""

from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.ir.stmt import Block, For, Stmt, definitions, walk
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.primitives.finding import loop_role
from sketchtune.schedule.sampling import divisors
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns
from sketchtune.space.branching import attempt
from sketchtune.space.cpu import classic
from sketchtune.space.cpu.classic import PARALLEL, VECTORIZE
from sketchtune.space.planning import has_claims
from sketchtune.space.postprocess import UNROLL, blocks, outer_loops, take
from sketchtune.target import Target

SERIAL = "sketchtune.serial"  # on a block whose nest one thread is to run

# A nest of fewer statement instances is over before a second thread would have started.
MIN_PARALLEL_INSTANCES = 8192
# One of this many takes long enough, even at a vector each cycle, that one thread is never the faster way.
MAX_SERIAL_INSTANCES = 1 << 20

TILE_ROWS = 16  # unrolling this many steps lets a cheap consumer take a tile's sums straight from the registers


def annotate_root(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """The classic annotations on the root, but with no site for unrolling if every reduction has its register tile."""
    found = [stmt.definition for stmt in walk(sch.func.root.body) if isinstance(stmt, Block)]
    reductions = [definition for definition in found if stage.is_reduction(definition)]
    if not reductions or not all({patterns.TILED, patterns.PLANNED} & each.attrs.keys() for each in reductions):
        return classic.parallel_vectorize_unroll(sch, block, target)
    if patterns.is_root(sch.cursor(block)):
        sch.annotate(block, PARALLEL, classic.TASKS_PER_CORE * target.cores)
        sch.annotate(block, VECTORIZE, classic.MAX_VECTOR)
        sch.annotate(block, UNROLL, TILE_ROWS)
    return [sch]


def keep_serial(sch: Schedule, block: BlockRV) -> None:
    """Keep `parallelize` from the block's nest."""
    sch.annotate(block, SERIAL, 1)


def vectorize(sch: Schedule, target: Target) -> None:
    """Vectorise each block's innermost spatial loop, joined with those around it while it is short and contiguous."""
    limit = take(sch, VECTORIZE)
    for block in blocks(sch, lambda definition: limit and definition.axes and not child_blocks(definition.body)):
        own = [stmt for stmt in sch.cursor(block).path[len(sch.cursor(block).nest.path) - 1 :] if isinstance(stmt, For)]
        long = [loop for loop in own if loop.extent > 1]
        if not long or long[-1].kind != "serial" or loop_role(long[-1]) != "spatial":
            continue
        run, found = [long.pop()], accesses((sch.get(block),))
        while long and prod(loop.extent for loop in run) * 4 % target.vector_bytes and long[-1].kind == "serial":
            if loop_role(long[-1]) != "spatial" or not patterns.are_contiguous(found, long[-1].var, run[0].var):
                break
            run.insert(0, long.pop())
        with attempt(sch):
            handles = patterns.own_loops(sch, block)[own.index(run[0]) : own.index(run[-1]) + 1]
            loop = sch.fuse(*handles) if len(handles) > 1 else handles[0]
            if (extent := sch.get(loop).extent) > limit:
                even = [d for d in divisors(extent) if d <= limit and d * 4 % target.vector_bytes == 0]
                loop = sch.split(loop, [None, max(even, default=limit)])[1]
            sch.vectorize(loop)


def parallelize(sch: Schedule, target: Target) -> None:
    """Fuse each nest's outer spatial loops until there are enough tasks, and run them in parallel.

    How many are enough is a site, so that the search can try fewer, or one thread. Planners have their own.
    """
    most = take(sch, PARALLEL)
    if not most or target.cores == 1:
        return
    is_short = all(_instances(nest) <= MAX_SERIAL_INSTANCES for nest in sch.func.root.body)
    tasks = most
    if not has_claims(sch):
        tasks = sch.get(sch.sample_categorical([most, target.cores, 1], [0.85, 0.05, 0.1 * is_short]))
    for nest in sch.func.root.body:
        if any(SERIAL in definition.attrs for definition in definitions((nest,))):
            continue
        count, extent, loop = 0, 1, nest
        while isinstance(loop, For) and extent < tasks and loop.kind == "serial" and not loop.attrs:
            if loop.extent > 1 and loop_role(loop) == "reduce":
                break
            count, extent = count + 1, extent * loop.extent
            if len(loop.body) != 1:
                break
            loop = loop.body[0]
        loops = outer_loops(sch, nest)[:count] if extent > 1 and _instances(nest) >= MIN_PARALLEL_INSTANCES else []
        while loops and sch.has(loops[0]) and sch.get(loops[0]).kind == "serial":
            with attempt(sch):
                sch.parallel(sch.fuse(*loops) if len(loops) > 1 else loops[0])
            loops.pop()


def _instances(stmt: Stmt) -> int:
    return stmt.extent * sum(map(_instances, stmt.body)) if isinstance(stmt, For) else 1
