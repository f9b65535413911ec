"""Making sketches: each rule in turn walks the program's blocks, over every sketch so far."""

import logging
import time
from collections.abc import Iterable, Sequence
from itertools import islice, product
from random import Random

from sketchtune.analysis import stage
from sketchtune.deadlines import NEVER, is_past
from sketchtune.errors import Error, needs_memory
from sketchtune.ir.sizes import require_bounded
from sketchtune.ir.stmt import Block, substatements
from sketchtune.language.func import PrimFunc
from sketchtune.language.module import function_of
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import registry
from sketchtune.space.registry import Rules
from sketchtune.space.sketch import Postproc, Rewrite, Rule, Sketch
from sketchtune.target import Target

# Sketches multiply with each reduction. Past a limit, a seeded selection of them goes on. It holds all of four
# reductions' (3^4), and then shrinks, so that the work grows no faster than the program.
MAX_SKETCHES = 128
MIN_SKETCHES = 2
MAX_REWRITTEN = 8  # ways to write one program, each with sketches of its own; rewrites give the likeliest first

CUSTOM_RULE = "schedule_rule"

Drafts = dict[Schedule, tuple[str, ...]]  # sketches in the making, each with the rules that have changed it
_log = logging.getLogger(__name__)


@needs_memory("make the design space")
def design_space(
    func: PrimFunc, target: Target | str = "cpu", rules: Rules = "default", postprocs: Sequence[Postproc] = ()
) -> list[Sketch]:
    """The sketches for a program. `rules` is "default", "classic", or a list of rules and names of rules.

    The `postprocs` are run on each candidate after the built-in ones.
    """
    return sketches_within(function_of(func), Target.of(target), rules, NEVER, postprocs)


def sketches_within(
    func: PrimFunc, target: Target, rules: Rules, deadline: float, postprocs: Sequence[Postproc] = ()
) -> list[Sketch]:
    """As many as can be made by the `time.monotonic()` deadline, and at least one.

    Half way there, only the first sketch goes on. At the deadline it stays as it is: valid, though less well scheduled.
    """
    if not isinstance(postprocs, Sequence) or not all(map(callable, postprocs)):
        raise Error(f"postprocs must be a list of functions (schedule, target), not {postprocs!r}")
    start, began = Schedule(func, seed=0), time.monotonic()
    require_bounded(func)
    blocks = visiting_order(Block(start.func.root))
    reductions = sum(stage.is_reduction(block.definition) for block in blocks)
    limit = MAX_SKETCHES if reductions <= 4 else max(MAX_SKETCHES // reductions, MIN_SKETCHES)

    def has_spent(share: float) -> bool:
        return is_past(began + share * (deadline - began))

    def through(steps: Iterable[tuple[Rule, Block]], drafts: Drafts) -> Drafts:
        for rule, block in steps:
            if has_spent(1):
                break
            drafts = _apply(rule, dict(islice(drafts.items(), 1 if has_spent(0.5) else None)), block, target, limit)
        return drafts

    for block in blocks:
        if registry.is_left_to_default_rules(block.definition.attrs.get(CUSTOM_RULE)):
            start.unannotate(start.find(block), CUSTOM_RULE)
    blocks = visiting_order(Block(start.func.root))
    names = [(block.definition.attrs.get(CUSTOM_RULE, "None"), block) for block in blocks]
    custom = [(registry.named(name, f'block "{block.name}"'), block) for name, block in names if name != "None"]
    prepared = through(custom, {start: ()})
    for rewrite in () if custom else registry.rewrites(rules, target):
        prepared = prepared if has_spent(0.5) else _rewrite(rewrite, prepared, target)
    sketches: dict[str, Sketch] = {}
    for pipeline, (program, own) in product(registry.pipelines(rules, target), prepared.items()):
        own_blocks = blocks if custom else visiting_order(Block(program.func.root))
        ordinary = [block for block in own_blocks if CUSTOM_RULE not in block.definition.attrs]
        drafts = through(product(pipeline, ordinary), {program.copy(): own})
        for sch, applied in drafts.items():
            sketch = Sketch(sch, target, registry.finish(target, postprocs))
            sketch.rules, sketch.weight = applied, 1 / len(drafts)
            sketches.setdefault(sketch.digest, sketch)
        if has_spent(0.5):
            break
    return list(sketches.values())


def visiting_order(block: Block) -> list[Block]:
    """A block, then those inside it from last to first, so that consumers are placed before their producers."""
    return [block, *(b for child in reversed(child_blocks(substatements(block))) for b in visiting_order(child))]


def _rewrite(rewrite: Rewrite, drafts: Drafts, target: Target) -> Drafts:
    """Each way to write each program. Where the rewrite only looked, its looking stays out of the trace."""
    results: Drafts = {}
    for sch, applied in drafts.items():
        for new in rewrite(sch.copy(), target):
            results.update([(sch, applied) if new.func.root is sch.func.root else (new, (*applied, rewrite.__name__))])
    return dict(islice(results.items(), MAX_REWRITTEN))


def _apply(rule: Rule, drafts: Drafts, block: Block, target: Target, limit: int) -> Drafts:
    results: Drafts = {}
    name = getattr(rule, "__name__", type(rule).__name__)
    for sch, applied in drafts.items():
        if not sch.has(BlockRV(block.definition.identity)):
            results[sch] = applied
            continue
        _log.debug('%s visits block "%s"', name, block.name)
        branch = sch.copy()
        made = rule(branch, branch.find(block), target)
        if not isinstance(made, list | tuple) or not made or not all(isinstance(one, Schedule) for one in made):
            raise Error(f"the rule {name} returned {type(made).__name__}; return [sch], or a list of several schedules")
        # What a rule does to the root holds for every sketch, so it tells none apart.
        named = applied if name in applied or block.definition.identity is sch.func.root.identity else (*applied, name)
        # Where the rule only looked, its looking stays out of the trace.
        results.update((sch, applied) if _only_looked(one, sch) else (one, named) for one in made)
    if len(results) > limit:
        _log.debug("%d of %d sketches are dropped, at random", len(results) - limit, len(results))
        kept = {0, *Random(len(results)).sample(range(1, len(results)), limit - 1)}  # The first is the likeliest.
        results = dict(pair for number, pair in enumerate(results.items()) if number in kept)
    return results


def _only_looked(after: Schedule, before: Schedule) -> bool:
    added = after.trace.instructions[len(before.trace.instructions) :]
    return all(instruction.name.startswith("get_") for instruction in added)
