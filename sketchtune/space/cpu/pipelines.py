"""Chains of stencils and element-wise stages, such as an image pipeline or the time steps of a simulation.

    for strip, tile in parallel(...):          # of the sliding axis, and of the axis after it
        A[...] = ...                           # TILE: once for the strip, with a halo
        for step in range(...):
            B[...] = ...                       # SLIDE: the new rows of a rolling buffer
            C[...] = ...                       # the last stage, a few rows at a time

A stage may also be inlined, or stored whole; a stored one ends a pipeline of its own, with the same tile sizes. The
rule only draws these decisions. A post-processor applies them, as a stage's place depends on those of its consumers.
"""

from enum import StrEnum, auto
from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import own_accesses, writes
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.sliding import Window, window_in
from sketchtune.ir import dtypes
from sketchtune.ir.index import Opaque
from sketchtune.ir.stmt import Block, Definition
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import Cursor, child_blocks, refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, ExprRV, LoopRV
from sketchtune.space import inline, patterns
from sketchtune.space.branching import attempt, branch, pass_over
from sketchtune.space.postprocess import blocks
from sketchtune.target import Target
from sketchtune.target.cpu import RATES

PIPELINE = "sketchtune.pipeline"  # on each stage until post-processing: its placement, and the fields of the tiling

MAX_HALO = 12  # rows; beyond about this, the windows of a chain crowd the cache and a stored stage is cheaper
MIN_TILE_HALOS = 4  # a strip or a tile of fewer halos than this repeats over a quarter of the work
MIN_ROW_VECTORS = 16  # a shorter row spends too much on starting its loop and on its edges
MIN_ALIGNED_LINES = 4  # in a row; padding a shorter one wastes more than it saves
MAX_INLINED_LOADS = 16  # in a consumer; inlining stencils into stencils multiplies them
SHARED_ROWS = 2  # in a step over an image; measured, four gain a tenth on a 3x3 window and lose as much on a light one
MAX_ROWS = 8  # in a step; more than this spill registers when they are unrolled


class Placement(StrEnum):
    """From the innermost."""

    INLINE = auto()
    SLIDE = auto()
    TILE = auto()
    STORED = auto()


Halos = dict[Block, list[int]]  # for each stage, from the last: how far its tile exceeds the last's in each dimension


def fuse_pipeline(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Draw the tiles of the chain that ends in this block, and a placement for each of its other stages."""
    at, results = sch.cursor(block), list[Schedule]()
    halos = _chain(at)
    if len(halos) < 2:
        return pass_over(sch, "it ends no chain of stencils or element-wise stages")
    with branch(sch, results) as fused:
        tiling = _draw_tiling(fused, halos, target)
        for number, (link, usual) in enumerate(_usual_placements(halos).items()):
            drawn: str | ExprRV = Placement.STORED.value
            if link is not at.block:
                options = [each.value for each in _placements(refind(at.root, link))]
                drawn = fused.sample_choice(f"pipeline.place.{number}", options, usual.value)
            fused.annotate(fused.find(link), PIPELINE, [drawn, *tiling])
    # With no halo, a chain may gain more from tiles that suit its inputs, as for a transpose.
    return results if results and any(map(any, halos.values())) else [*results, sch]


def _chain(last: Cursor) -> Halos:
    """The stages that only the chain reads, each near the element that its consumer writes."""
    if not _is_plain(last) or finding.consumers(last):
        return {}
    flow, halos = dataflow(last.scope.definition), {last.block: [0] * len(last.definition.axes)}
    for block in reversed(child_blocks(flow.scope.body)):
        if block in halos or not _is_plain(refind(last.root, block)):
            continue
        (buffer,) = writes(block.definition)
        consumers = [read.block for read in flow.reads(buffer)]
        if consumers and buffer in flow.scope.allocs and all(consumer in halos for consumer in consumers):
            needed = [_halo(block.definition, each.definition, halos[each]) for each in halos if each in consumers]
            if all(needed):
                halos[block] = [max(sides) for sides in zip(*needed)]
    return halos


def _is_plain(at: Cursor) -> bool:
    """Whether a block is an unscheduled stage that reduces nothing, and writes one buffer at its own axes."""
    if not (patterns.is_kernel(at) and patterns.is_untouched(at)) or len(writes(at.definition)) != 1:
        return False
    axes = tuple(axis.var.index for axis in at.definition.axes)
    is_taken = PIPELINE in at.definition.attrs
    return stage.element(at.definition) == axes and patterns.size(at.definition) > 1 and not is_taken


def _halo(producer: Definition, consumer: Definition, outer: list[int]) -> list[int]:
    """The halo that a consumer's own halo and reads ask for. It is empty unless each index follows its own axis."""
    found = [access.indices for access in own_accesses(consumer) if access.buffer in writes(producer)]
    if len(producer.axes) != len(consumer.axes):
        return []
    halo = []
    for axis, indices, beyond in zip(consumer.axes, zip(*found), outer):
        follows = all(index.vars == {axis.var} or index.lo == index.hi for index in indices)
        if not follows or any(isinstance(atom, Opaque) for index in indices for atom, _ in index.terms):
            return []
        halo.append(beyond + max(index.const for index in indices) - min(index.const for index in indices))
    return halo


def _usual_placements(halos: Halos) -> dict[Block, Placement]:
    """Every stage slides, but for one that is stored whenever the halo has grown too large."""
    placements, stored_at = {}, 0
    for block, halo in halos.items():
        is_cut = max(halo) - stored_at > MAX_HALO
        placements[block], stored_at = (Placement.STORED, max(halo)) if is_cut else (Placement.SLIDE, stored_at)
    return placements


def _placements(at: Cursor) -> list[Placement]:
    loads = inline.uses(at) / patterns.size(at.definition) * len(patterns.inputs(at.definition))
    return [each for each in Placement if each != Placement.INLINE or loads <= MAX_INLINED_LOADS]


def _draw_tiling(sch: Schedule, halos: Halos, target: Target) -> list[int | ExprRV]:
    """The sliding axis (-1 for none) and the one after it; then sites for strips, rows of a step, and tiles."""
    extents = [axis.var.extent for axis in next(iter(halos)).definition.axes]
    halo = [min(max(sides), MAX_HALO) for sides in zip(*halos.values())]
    *outer, innermost = [dim for dim, extent in enumerate(extents) if extent > 1]
    sliding = next((dim for dim in outer if halo[dim]), outer[-1] if outer else -1)
    across = next((dim for dim in outer if dim > sliding), innermost)
    rows, inside = SHARED_ROWS if across == innermost else 1, prod(extents[across + 1 :])
    # The bytes of all the windows, for each element of the axis across. A tile's should stay in L2.
    sizes = ((min(own[sliding], MAX_HALO) + rows) * writes(b.definition)[0].itemsize for b, own in halos.items())
    fitting = int(RATES.usable[1] * target.l2_bytes) // (sum(sizes) * inside) - halo[across]
    narrowest = max(MIN_TILE_HALOS * halo[across], MIN_ROW_VECTORS * _floats(target) // inside, 1)
    most_tiles = max(extents[across] // narrowest, 1)
    tiles = min(-(-extents[across] // max(fitting, 1)), most_tiles)
    most_strips = max(extents[sliding] // max(MIN_TILE_HALOS * halo[sliding], 1), 1) if outer else 1
    # Threads take even shares of the tasks, so each core gets the same number of strips, or of tiles.
    wanted = -(-target.cores // prod(extents[: max(sliding, 0)]))
    strips = min(wanted, most_strips)
    tiles = min(max(tiles, -(-wanted // strips)), most_tiles)
    sites = ("strips", strips, most_strips), ("rows", rows, MAX_ROWS), ("tiles", tiles, most_tiles)
    return [sliding, across, *(_draw_near(sch, *site) for site in sites)]


def _floats(target: Target) -> int:
    return target.vector_bytes // dtypes.itemsize("float32")


def _draw_near(sch: Schedule, name: str, usual: int, most: int) -> ExprRV:
    """A site for a count from 1 to `most`: the usual one, or that doubled or halved a few times."""
    options = sorted({min(max(round(usual * 2.0**power), 1), most) for power in range(-3, 4)})
    return sch.sample_choice(f"pipeline.{name}", options, usual)


def place_stages(sch: Schedule, target: Target) -> None:
    """Apply what `fuse_pipeline` drew. A stage that cannot go where it should goes to the next place outwards."""
    homes: list[tuple[LoopRV, LoopRV]] = []  # of each stored stage so far: its loop over tiles, and over steps
    lasts = []
    for block in reversed(blocks(sch, lambda definition: PIPELINE in definition.attrs)):
        placement, *tiling = sch.get(block).definition.attrs[PIPELINE]
        sch.unannotate(block, PIPELINE)
        places = list(Placement)
        if any(_place(sch, block, each, homes) for each in places[places.index(placement) : -1]):
            continue
        if any(PIPELINE in each.definition.attrs for each in finding.producers(sch.cursor(block))):
            homes.append(_tile(sch, block, target, *tiling))
            lasts.append(block)
    for block in lasts:
        _share_rows(sch, block, target)


def _place(sch: Schedule, block: BlockRV, placement: Placement, homes: list[tuple[LoopRV, LoopRV]]) -> bool:
    if placement == Placement.INLINE:
        inline.try_inline(sch, block)
        return not sch.has(block)
    for tiles, steps in homes:
        with attempt(sch):
            sch.compute_at(block, steps if placement == Placement.SLIDE else tiles, preserve_unit_loops=True)
            if placement == Placement.SLIDE and _overlaps(sch.cursor(block)):
                with attempt(sch):
                    sch.rolling_buffer(block, 0)
            _align_rows(sch, block)
            return True
    return False


def _overlaps(at: Cursor) -> bool:
    """Whether a stage has rows to keep from one step of its innermost home to the next."""
    return isinstance(window_in(dataflow(at.scope.definition), writes(at.definition)[0], 0), Window)


def _align_rows(sch: Schedule, block: BlockRV) -> None:
    """Start each row of a window on a cache line, so that only the loads that are shifted along it straddle two."""
    (buffer,) = writes(sch.get(block).definition)
    line = RATES.line_bytes // buffer.itemsize
    if len(buffer.shape) > 1 and buffer.shape[-1] >= MIN_ALIGNED_LINES * line:
        sch.storage_align(block, 0, -2, line, 0)


def _share_rows(sch: Schedule, block: BlockRV, target: Target) -> None:
    """Unroll the rows of a step inside the loop along them, so that they share their loads in registers."""
    *_, row, width = sch.get_loops(block)
    lanes = target.vector_bytes // max(writes(sch.get(block).definition)[0].itemsize, dtypes.itemsize("float32"))
    if 1 < sch.get(row).extent <= MAX_ROWS and sch.get(width).extent >= lanes:
        vectors, lane = sch.split(width, [None, lanes])
        sch.reorder(vectors, row, lane)
        sch.unroll(row)
        sch.vectorize(lane)


def _tile(
    sch: Schedule, block: BlockRV, target: Target, sliding: int, across: int, strips: int, rows: int, tiles: int
) -> tuple[LoopRV, LoopRV]:
    """Cut a stage into parallel tasks that each go through a strip in steps. Return the loops over both."""
    loops = sch.get_loops(block)
    extents = [sch.get(loop).extent for loop in loops]
    unit = max(_floats(target) // prod(extents[across + 1 :]), 1)  # A tile's rows are whole vectors.
    tile, width = sch.split(loops[across], [None, min(-(-extents[across] // (tiles * unit)) * unit, extents[across])])
    if sliding < 0:
        outer, (step, row) = loops[:across], sch.split(sch.add_unit_loop(width), [1, 1])
    else:
        rows = min(rows, extents[sliding])
        strip, step, row = sch.split(loops[sliding], [None, -(-extents[sliding] // (strips * rows)), rows])
        outer = [*loops[:sliding], strip, *loops[sliding + 1 : across]]
    sch.reorder(*outer, tile, step, row, width)
    tasks = sch.fuse(*outer, tile) if outer else tile
    sch.parallel(tasks)
    return tasks, step
