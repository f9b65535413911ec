"""Rules that draw where a producer is computed."""

from sketchtune.schedule.primitives import finding
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import inline, patterns
from sketchtune.space.cpu.classic import PLACE_PRODUCER
from sketchtune.space.cpu.pipelines import PIPELINE
from sketchtune.target import Target

# A halo, or inlining into a few consumers, may repeat a stage this many times over.
MAX_REPEATS = 3
# So may a stage that feeds much more work, while it runs once for this many of the loads that it serves.
MIN_USES = 32


def random_compute_location(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """TVM's random compute location. The block that rfactor made is drawn right after its final block."""
    if _is_free(sch, block):
        producers = []
        if PLACE_PRODUCER in sch.get(block).definition.attrs:
            sch.unannotate(block, PLACE_PRODUCER)
            producers = sch.get_producers(block)[-1:]
        for stage in (block, *producers):
            sch.compute_at(stage, sch.sample_compute_location(stage), preserve_unit_loops=True)
    return [sch]


def place_producer(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    if _is_free(sch, block) and PIPELINE not in sch.get(block).definition.attrs:
        place_thriftily(sch, block)
    return [sch]


def place_thriftily(sch: Schedule, block: BlockRV) -> None:
    at = sch.cursor(block)
    limit = max(MAX_REPEATS * patterns.size(at.definition), inline.uses(at) // MIN_USES)
    sch.compute_at(block, sch.sample_compute_location(block, max_instances=limit), preserve_unit_loops=True)


def _is_free(sch: Schedule, block: BlockRV) -> bool:
    """Untiled, alone in its nest at the top of the program, and with a consumer; and none of them is a planner's."""
    at = sch.cursor(block)
    if len(at.path) < 3 or len(at.nest.path) != 2 or patterns.TILED in at.definition.attrs:
        return False
    consumers = finding.consumers(at)
    return bool(consumers) and not any(patterns.PLANNED in each.definition.attrs for each in (at.block, *consumers))
