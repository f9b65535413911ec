"""Making candidates from their recipes.

What planners decide is described without a schedule. For the rest an *outline* is made, a tree, which takes forty times
as long and is shared by all candidates that agree on that rest. For a GPU, a pool of workers makes the trees: it times
a kernel ten times as fast as one core makes a candidate, and its clock does not mind what the cores do.
"""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

from sketchtune.cost_model.features import NO_STORES, Features, extract, extract_all
from sketchtune.deadlines import NEVER, is_past
from sketchtune.errors import Error, ScheduleError
from sketchtune.runner.pool import Forks, Pool, warm_root
from sketchtune.runner.processes import Died
from sketchtune.schedule.sampling import Locations, Options, Values
from sketchtune.schedule.trace import Trace
from sketchtune.space import Sketch
from sketchtune.space.planning import Plan, Planner, is_planned
from sketchtune.space.portable import unpickled
from sketchtune.space.sketch import Site, sites_of
from sketchtune.target import Target
from sketchtune.target.host import usable_cores
from sketchtune.tuner.candidate import Candidate, Recipe

_log = logging.getLogger(__name__)

MOST_MAKERS = 8  # they then outrun the builders, each of which takes ten times as long over a candidate
KEPT_OUTLINES = 512  # a few times the population
KEPT_PLANS = 2048  # those of several generations


class Outline(NamedTuple):
    sites: list[Site]  # of the sketch's trace and of post-processing
    features: Features  # of the stages that are no planner's
    trace: Trace | None = None  # if there are no planners, and so it is the whole candidate


class _Order(NamedTuple):
    sketch: Sketch
    script: list[Any]  # for the sites of an outline, in turn; None for a random decision
    seed: int


class Maker:
    """Makes the trees in this process."""

    width = 1  # how many at once

    def __init__(self) -> None:
        self.rejections: Counter[str] = Counter()  # by the first line of the message
        self._outlines: OrderedDict[Hashable, Outline | None] = OrderedDict()  # None for one that was rejected
        self._listed: dict[Sketch, list[Site]] = {}  # the sites of outlines that always offer the same lists
        self._described: dict[tuple[Planner, Plan], Features] = {}

    def completed(self, recipe: Recipe, rng: Random) -> Recipe:
        """With the random decisions drawn that need no tree, so that a known outline is found again."""
        missing = [site for site in self._listed.get(recipe.sketch, ()) if site.name not in recipe.decisions]
        drawn = {site.name: site.choices.sample(rng) for site in missing}
        return recipe._replace(decisions=recipe.decisions | drawn) if drawn else recipe

    def needs_tree(self, recipe: Recipe) -> bool:
        return not recipe.sketch.is_all_planned and _key(recipe) not in self._outlines

    def make(
        self, recipes: Sequence[Recipe], rng: Random, deadline: float = NEVER, known: set[Hashable] | None = None
    ) -> list[Candidate | None]:
        """None for each that is rejected, has no turn by the deadline, or is `known`. That set gains the new ones."""
        made, known = list[Candidate | None](), set() if known is None else known
        for recipe, outline in zip(recipes, self._outlines_of(recipes, rng, deadline)):
            made.append(None)
            if outline:
                plans, sites = recipe.sketch.plan(recipe.decisions, rng if recipe.at_random else None)
                identity = recipe.sketch, plans, repr([site.decision for site in outline.sites])
                if identity not in known:
                    made[-1] = _candidate(recipe, outline, plans, sites, identity)
                    known.add(identity)
        self._describe_plans([candidate for candidate in made if candidate and candidate.plans])
        return made

    def may_build(self, candidate: Candidate) -> bool:
        """One that other processes could not make is made here."""
        return candidate.sketch.is_portable or self.is_valid(candidate)

    def is_valid(self, candidate: Candidate) -> bool:
        """Whether its schedule can be made."""
        try:
            return bool(candidate.trace)
        except ScheduleError as refusal:
            self._reject(candidate.sketch, refusal)
            return False

    def _describe_plans(self, candidates: Sequence[Candidate]) -> None:
        """Add their plans' features. A mutation changes one plan, so those of a candidate's others are known."""
        if len(self._described) > KEPT_PLANS:
            self._described.clear()
        parts = [list(zip(candidate.sketch.planners.values(), candidate.plans)) for candidate in candidates]
        if new := list(dict.fromkeys(part for own in parts for part in own if part not in self._described)):
            nests = [planner.nests(plan) for planner, plan in new]
            self._described.update(zip(new, extract_all(nests, candidates[0].sketch.target)))
        for candidate, own in zip(candidates, parts):
            candidate.features = sum(map(self._described.__getitem__, own), candidate.features)

    def _reject(self, sketch: Sketch, refusal: ScheduleError) -> None:
        self.rejections[reason := getattr(refusal, "summary", None) or str(refusal)] += 1
        _log.debug("a candidate of %s was rejected: %s", sketch.name, reason)

    def _outlines_of(self, recipes: Sequence[Recipe], rng: Random, deadline: float) -> list[Outline | None]:
        """None for each that is rejected, or has no turn by the deadline."""
        # Recipes that agree share a tree, but each that leaves decisions to chance has its own.
        labels = [_key(recipe) if _is_fixed(_script(recipe)) else number for number, recipe in enumerate(recipes)]
        missing = {label: recipe for label, recipe in zip(labels, recipes) if self.needs_tree(recipe)}
        outlines = {label: self._kept(recipe) for label, recipe in zip(labels, recipes)}
        orders = [_Order(recipe.sketch, _script(recipe), rng.getrandbits(64)) for recipe in missing.values()]
        outlines.update(zip(missing, map(self._keep, orders, self._trees(orders, deadline))))
        return [outlines[label] for label in labels]

    def _kept(self, recipe: Recipe) -> Outline | None:
        return Outline([], NO_STORES) if recipe.sketch.is_all_planned else self._outlines.get(_key(recipe))

    def _keep(self, order: _Order, outcome: Outline | ScheduleError) -> Outline | None:
        """Remember a tree by the decisions that it was ordered with, and by those that it came out with."""
        sketch, outline = order.sketch, None
        if isinstance(outcome, ScheduleError):
            self._reject(sketch, outcome)
        else:
            outline = self._outlines[sketch, repr([site.decision for site in outcome.sites])] = outcome
            if not sketch.finish.screen and all(isinstance(site.choices, Options | Values) for site in outcome.sites):
                self._listed[sketch] = outcome.sites
        if _is_fixed(order.script):
            self._outlines[sketch, repr(order.script)] = outline
        while len(self._outlines) > KEPT_OUTLINES:
            self._outlines.popitem(last=False)
        return outline

    def _trees(self, orders: Sequence[_Order], deadline: float) -> Iterator[Outline | ScheduleError]:
        """In turn, up to the deadline; but at least one."""
        for order in orders:
            yield _outline(*order)
            if is_past(deadline):
                return


def _candidate(
    recipe: Recipe, outline: Outline, plans: tuple[Any, ...], sites: list[Site], identity: Hashable
) -> Candidate:
    count = len(recipe.sketch.own_sites)
    sites = [*outline.sites[:count], *sites, *outline.sites[count:]]
    parent = recipe.parent.key if recipe.parent else None
    candidate = Candidate(recipe.sketch, sites, plans, outline.features, identity, parent, recipe.seeded)
    if outline.trace:
        candidate.trace = outline.trace
    return candidate


def _script(recipe: Recipe) -> list[Any]:
    own = recipe.sketch.own_sites
    later = [value for name, value in recipe.decisions.items() if name not in own and not is_planned(name)]
    script = [*map(recipe.decisions.get, own), *later]
    return script if any(decision is not None for decision in script) else []


def _is_fixed(script: Sequence[Any]) -> bool:
    return bool(script) and None not in script


def _key(recipe: Recipe) -> tuple[Any, ...]:
    return recipe.sketch, repr(_script(recipe))


def _outline(sketch: Sketch, script: Sequence[Any], seed: int) -> Outline | ScheduleError:
    try:
        sch = sketch.outline(Random(seed), script)
    except ScheduleError as refusal:
        return ScheduleError(getattr(refusal, "summary", refusal))  # which would travel with the whole program printed
    features = extract(sch.func, sketch.target, planned=False)
    return Outline(list(map(_portable, sites_of(sch.trace))), features, None if sketch.planners else sch.trace)


def _portable(site: Site) -> Site:
    """Whether a location is legal is a question for the schedule, which is not kept. The next replay will ask it."""
    if isinstance(site.choices, Locations):
        return site._replace(choices=replace(site.choices, is_legal=site.choices.offered.__contains__))
    return site


@contextmanager
def open_maker(target: Target, count: int | None = None) -> Iterator[Maker]:
    """For a GPU, half of the cores make candidates, and leave the others to the builders."""
    count = count or (min(usable_cores() // 2, MOST_MAKERS) if target.kind == "cuda" else 1)
    if count <= 1:
        yield Maker()
        return
    with warm_root() as root, closing(Pool[Callable[[], object]](Forks(root, count), lambda call: call)) as pool:
        yield _PooledMaker(pool, count)


class _PooledMaker(Maker):
    def __init__(self, pool: Pool[Callable[[], object]], width: int) -> None:
        super().__init__()
        self._pool, self.width = pool, width

    def _trees(self, orders: Sequence[_Order], deadline: float) -> Iterator[Outline | ScheduleError]:
        calls = [partial(_outline_in_worker, sketch.pickled, script, seed) for sketch, script, seed in orders]
        self._pool.waiting.extend(calls)
        outcomes = dict(self._pool.outcomes())
        for outcome in map(outcomes.__getitem__, calls):
            if isinstance(outcome, Died):
                raise Error(f"a process that makes candidates died ({outcome}); memory may be short")
            if isinstance(outcome, Error) and not isinstance(outcome, ScheduleError):
                raise outcome
            yield outcome


def _outline_in_worker(sketch: bytes, script: Sequence[Any], seed: int) -> Outline | ScheduleError:
    return _outline(unpickled(sketch), script, seed)
