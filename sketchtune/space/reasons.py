"""Why the default rules left the blocks of a program alone, on the way to one of its schedules."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from sketchtune.ir.stmt import Block
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns, registry
from sketchtune.space.branching import noted_reasons
from sketchtune.space.generate import visiting_order
from sketchtune.target import Target


class Reason(NamedTuple):
    block: str
    rule: str
    text: str


def reasons_for(goal: Schedule, target: Target) -> list[Reason]:
    """Run the rules again, and wherever they offer alternatives follow the one that is nearest to `goal`.

    Rules that come to a block after another has scheduled or marked it are left out, as that is their reason.
    """
    wanted, found = _steps(goal), list[Reason]()

    def nearest(alternatives: Sequence[Schedule]) -> Schedule:
        def distance(sch: Schedule) -> tuple[bool, int]:
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(steps := _steps(sch), wanted))))
            return shared < len(steps), -shared

        return min(alternatives, key=distance)

    sch = Schedule(goal.original, seed=0)
    for rewrite in registry.rewrites("default", target):
        sch = nearest(rewrite(sch.copy(), target))
    blocks = visiting_order(Block(sch.func.root))
    for rule in registry.pipelines("default", target)[0]:
        for block in blocks:
            if not sch.has(handle := BlockRV(block.definition.identity)):
                continue
            at = sch.cursor(handle)
            is_open = patterns.is_untouched(at) and at.definition.attrs == block.definition.attrs
            with noted_reasons() as reasons:
                made = rule(branch := sch.copy(), branch.find(block), target)
            if is_open and all(_steps(one) == _steps(sch) for one in made):
                found += [Reason(block.name, rule.__name__, text) for text in reasons[-1:]]
            sch = nearest(made)
    return found


def _steps(sch: Schedule) -> list[str]:
    return [step.name for step in sch.trace.instructions if not step.name.startswith("get_")]
