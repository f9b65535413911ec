"""Sharing long reductions between threads where their outputs are too few for that."""

from sketchtune.ir.stmt import Block
from sketchtune.schedule.primitives.formulas import formulas, size
from sketchtune.schedule.primitives.weighted_sums import weighted_sums
from sketchtune.schedule.schedule import Schedule
from sketchtune.space.branching import attempt
from sketchtune.target import Target

CHUNK = 2048
MIN_ROW = 4096
MIN_ROWS_PER_CORE = 400


def run_softmax_online(sch: Schedule, target: Target) -> list[Schedule]:
    online = sch.copy()
    for top in formulas(sch.func.root).values():
        if (
            top.operator == "max"
            and size(top.reduced) >= MIN_ROW
            and size(top.spatial) < MIN_ROWS_PER_CORE * target.cores
        ):
            if top.origin and weighted_sums(sch.func.root, top):
                with attempt(online):
                    online.online_reduce(online.find(Block(top.origin)), CHUNK)
    return [sch] if online.func is sch.func else [online, sch]
