"""Post-processors that shape the loops of copies, whose sizes are known only once all decisions are made."""

from math import gcd

from sketchtune.analysis import stage
from sketchtune.analysis.access import writes
from sketchtune.analysis.launch import SECTOR_BYTES, launch
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import patterns, tiling
from sketchtune.space.cuda.classic import FETCH
from sketchtune.space.postprocess import blocks
from sketchtune.target import Target

LANES = "sketchtune.vector_lanes"  # on a copy to or from registers: the most elements to move at once


def fetch_cooperatively(sch: Schedule, target: Target) -> None:
    """Share each fetch among a block's threads: range(1024) becomes range(2), threadIdx.x(128), vectorized(4)."""
    for block in blocks(sch, lambda definition: FETCH in definition.attrs):
        threads, own = launch(sch.cursor(block).path[1]).block[0], patterns.own_loops(sch, block)
        lanes = _take_lanes(sch, block, FETCH, own[-1])
        own = _in_sectors(sch, block, own)
        _, bound, *vector = sch.split(tiling.fuse(sch, own), [None, threads, lanes] if lanes > 1 else [None, threads])
        sch.bind(bound, "threadIdx.x")
        for loop in vector:
            sch.vectorize(loop)


def _in_sectors(sch: Schedule, block: BlockRV, loops: list[LoopRV]) -> list[LoopRV]:
    """A copy that transposes takes one sector from each row in turn, so that a warp's stores spread over the banks."""
    definition = sch.get(block).definition
    written, sector = stage.element(definition), SECTOR_BYTES // writes(definition)[0].itemsize
    extent = sch.get(loops[-1]).extent
    if not written or written[-1] == definition.axes[-1].var.index or extent == sector or extent % sector:
        return loops
    outer, inner = sch.split(loops[-1], [None, sector])
    sch.reorder(outer, *loops[:-1])
    return [outer, *loops[:-1], inner]


def move_in_vectors(sch: Schedule, target: Target) -> None:
    """Vectorise the last loop of each copy to or from registers, and unroll the rest: registers have no addresses."""
    for block in blocks(sch, lambda definition: LANES in definition.attrs):
        own = [loop for loop in patterns.own_loops(sch, block) if sch.get(loop).extent > 1]
        lanes = _take_lanes(sch, block, LANES, own[-1] if own else None)
        if lanes > 1:
            vector = own.pop()
            if sch.get(vector).extent > lanes:
                outer, vector = sch.split(vector, [None, lanes])
                own.append(outer)
            sch.vectorize(vector)
        for loop in own:
            sch.unroll(loop)


def _take_lanes(sch: Schedule, block: BlockRV, key: str, loop: LoopRV | None) -> int:
    """Remove an annotation, and return as many of the lanes that it asked for as divide the loop."""
    asked: int = sch.get(block).definition.attrs[key]
    sch.unannotate(block, key)
    return gcd(asked, sch.get(loop).extent if loop else 1)
