"""Carrying a record's decisions over to a program of other sizes.

Its trace would not replay there: an axis of extent 1 has no sites, and a site's options depend on the sizes. A named
site's decision is looked up by its name. Any other is read for what it means, such as "the last axis in tiles
of 16", and the new sketch's sites are asked that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from math import log, prod
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

from sketchtune.analysis import stage
from sketchtune.errors import ScheduleError
from sketchtune.ir.stmt import Block, walk
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.sampling import ROOT, Decider
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, ExprRV, Instruction, LoopRV, Trace
from sketchtune.space import Sketch
from sketchtune.space.planning import is_planned
from sketchtune.space.sketch import AFTERWARDS, site_names
from sketchtune.tuner.candidate import Recipe

if TYPE_CHECKING:
    from sketchtune.database import Record

# The rules' opinion of an option counts too, since they know the new sizes. One that they draw half as often is as far
# off as this many doublings of a number: hardly at all in a faithful copy, and much in a loose one.
FAITHFUL_PRIOR, LOOSE_PRIOR = 0.1, 1.0
RUNNER_UP = 0.7  # of the closest sketch's overlap with the record; with less, a second would have too little to go by

Roles = dict[object, str]  # by a block's identity or a loop's variable
Place = tuple[str, int]  # a loop: its axis, and how many loops of that axis are around it


def adapt(record: Record, sketches: Sequence[Sketch], rng: Random) -> list[Recipe]:
    """A few seeds for the search, the most faithful to the record first."""
    try:
        sample = _TransferSample(record.workload.func, record.schedule.trace)
    except ScheduleError:
        return []
    overlap = {sketch: _overlap(sample.outline, _outline(sketch.func, sketch.trace)) for sketch in sketches}
    closest = sorted(sketches, key=lambda sketch: -overlap[sketch])
    closest = [sketch for sketch in closest if overlap[sketch] >= RUNNER_UP * overlap[closest[0]]]
    ways = [(sketch, loose) for sketch in closest[:2] for loose in (False, True)][:3]
    adapted: list[Recipe] = []
    for sketch, loose in ways:
        with suppress(ScheduleError):
            own = dict(zip(sketch.own_sites, sample.decide(sketch, loose, rng) if sketch.own_sites else ()))
            recipe = Recipe(sketch, own | sample.by_name(loose), seeded=True)
            adapted += [] if recipe in adapted else [recipe]
    return adapted


class _Use(NamedTuple):
    """What is done with a number that was drawn."""

    what: str
    is_side: bool = False  # of a register tile: the length of a loop that is unrolled or vectorised


class _Visit(NamedTuple):
    """A site that a replay has reached."""

    sch: Schedule
    args: Mapping[str, Any]
    instruction: Instruction  # as the trace has it
    topic: str  # the axis that is tiled, or the block that is placed
    uses: list[_Use]

    def places(self) -> list[Place]:
        """The loops that a compute location counts."""
        roles = _roles(self.sch.original, self.sch.trace)
        axes = [roles.get(loop.var, "") for loop in finding.locations(self.sch.cursor(self.args["block"]), None)[1]]
        return [(axis, axes[:depth].count(axis)) for depth, axis in enumerate(axes)]


class _TransferSample:
    """What a trace decided, in terms that hold for other sizes."""

    def __init__(self, func: PrimFunc, trace: Trace) -> None:
        self.outline = _outline(func, trace)
        self.tiles: dict[str, list[int]] = {}
        self.locations: dict[str, int | list[Place]] = {}  # `INLINE`, `ROOT`, or the loops around the block
        self.numbers: list[dict[_Use, int]] = []  # those that were drawn together, by their use
        _replay(func, trace, self._note, Random(0))
        self._sites = dict(zip(site_names(trace), trace.sites))

    def by_name(self, loose: bool) -> dict[str, Any]:
        """The decisions of named sites, and those of the post-processors, which every sketch shares.

        A size that was the largest on offer may have been so only because the program was no larger. A loose copy
        leaves it to the planner.
        """
        named = {name: site for name, site in self._sites.items() if "name" in site.args}
        largest = {name for name, site in named.items() if is_planned(name) and _is_largest(site)}
        kept = {name: site.decision for name, site in named.items() if not (loose and name in largest)}
        afterwards = {name: site.decision for name, site in self._sites.items() if name.startswith(f"{AFTERWARDS}#")}
        return kept if loose else kept | afterwards

    def _note(self, site: _Visit) -> Any:
        decision = site.instruction.decision
        if "loop" in site.args:
            self.tiles.setdefault(site.topic, decision)
        elif "block" in site.args:
            self.locations[site.topic] = decision if decision < 0 else site.places()[: decision + 1]
        elif "name" not in site.args:
            self.numbers.append(dict(zip(site.uses, (number.value for number in site.instruction.outputs))))
        return decision

    def decide(self, sketch: Sketch, loose: bool, rng: Random) -> list[Any]:
        def answer(site: _Visit) -> Any:
            if "name" in site.args:
                return None  # `by_name` has it
            if "loop" in site.args:
                return self._tile(site, loose)
            return self._location(site) if "block" in site.args else self._option(site, loose)

        return _replay(sketch.func, sketch.trace, answer, rng)

    def _tile(self, site: _Visit, loose: bool) -> list[int]:
        levels, extent = len(site.instruction.outputs), site.sch.get(site.args["loop"]).extent
        factors = ([1] * levels + self.tiles.get(site.topic, []))[-levels:]
        # Inner tiles suit the caches, and the outermost the threads. When the size changes, only one can stay.
        if loose and levels > 1:
            factors[1] = -(-extent // (factors[0] * prod(factors[2:])))
        return [0, *factors[1:]]  # No site allows a 0, so the repair fits the inner factors and finds the outermost.

    def _location(self, site: _Visit) -> int | None:
        around = self.locations.get(site.topic)
        if not isinstance(around, list):
            return around
        return max((depth for depth, place in enumerate(site.places()) if place in around), default=ROOT)

    def _option(self, site: _Visit, loose: bool) -> int:
        known = max([{}, *self.numbers], key=lambda numbers: len(numbers.keys() & site.uses))
        options, weights = site.args["candidates"], site.args["probs"]

        def distance(position: int) -> float:
            option = dict(zip(site.uses, _as_list(options[position])))
            # An axis that a tile leaves out has a side of 1. The sum keeps the area where the shape cannot stay.
            sides = [_size(option.get(use, 1)) - _size(known.get(use, 1)) for use in option | known if use.is_side]
            rest = [_size(option[use]) - _size(known[use]) for use in option if use in known and not use.is_side]
            gap = sum(map(abs, [*sides, sum(sides)])) + sum(map(abs, rest)) / 2 if known else 0
            return gap - (LOOSE_PRIOR if loose else FAITHFUL_PRIOR) * log(weights[position] + 1e-9)

        return min(range(len(options)), key=distance)


class _Steered(Schedule):
    steer: Callable[[Mapping[str, Any]], Any]

    def run(self, name: str, args: Mapping[str, Any], decision: Any) -> Instruction:
        return super().run(name, args, self.steer(args) if name.startswith("sample_") else decision)


def _replay(func: PrimFunc, trace: Trace, decide: Callable[[_Visit], Any], rng: Random) -> list[Any]:
    """Replay a trace up to its post-processing, asking for each decision. Return them as they were repaired."""
    steps, roles, sch = _steps(trace), _roles(func, trace), _Steered(func)
    sites = (step for step in steps if step.name.startswith("sample_"))
    uses = _uses(steps, roles)

    def steer(args: Mapping[str, Any]) -> Any:
        site = next(sites)
        return decide(_Visit(sch, args, site, _subject(site, roles), [uses.get(rv, _Use("")) for rv in site.outputs]))

    sch.steer, sch.decider = steer, Decider(rng, repair=True)
    Trace(tuple(steps)).apply_to_schedule(sch)
    return sch.trace.decisions


def _uses(steps: list[Instruction], roles: Roles) -> dict[object, _Use]:
    """The first use of each number."""
    straight = {step.args["loop"].value for step in steps if step.name in ("unroll", "vectorize")}
    uses: dict[object, _Use] = {}
    seen: Counter[_Use] = Counter()
    for step in steps:
        made = dict(zip(step.args.get("factors", ()), step.outputs))
        for position, number in enumerate(reversed(_leaves(step))):
            if isinstance(number, ExprRV) and number not in uses:
                use = _Use(f"{_describe(step, roles)} {position}", number in made and made[number].value in straight)
                seen[use] += 1
                uses[number] = use._replace(what=f"{use.what} {seen[use]}")
    return uses


def _roles(func: PrimFunc, trace: Trace) -> Roles:
    """Names that depend on neither the program's names nor its sizes. A loop has that of the axis that it came from."""
    roles: Roles = {func.root.identity: "root", **dict(_original_roles(func))}
    for step in _steps(trace):
        subject = _subject(step, roles)
        for position, result in enumerate(reversed(step.outputs)):
            if isinstance(result, BlockRV):
                roles.setdefault(result.value, f"{step.name} {step.args.get('read_buffer_index', '')} of {subject}")
            elif isinstance(result, LoopRV):
                roles.setdefault(result.value, f"loop {position} of {subject}" if "block" in step.args else subject)
    return roles


def _original_roles(func: PrimFunc) -> Iterator[tuple[object, str]]:
    """Blocks count from the latest reduction and axes from the innermost, so a batch axis or a bias shifts none."""
    reductions = since = 0
    for block in (stmt for stmt in walk(func.root.body) if isinstance(stmt, Block)):
        reductions, since = (reductions + 1, 0) if stage.is_reduction(block.definition) else (reductions, since + 1)
        yield block.definition.identity, (role := f"block {reductions}.{since}")
        for reduce in (False, True):
            bindings = [
                binding for axis, binding in zip(block.definition.axes, block.bindings) if axis.reduce == reduce
            ]
            for position, binding in enumerate(reversed(bindings)):
                yield from ((var, f"{'SR'[reduce]}{position} of {role}") for var in binding.vars)


def _outline(func: PrimFunc, trace: Trace) -> Counter[str]:
    """What a trace does to which block or axis, without its numbers."""
    roles = _roles(func, trace)
    return Counter(_describe(step, roles) for step in _steps(trace) if not step.name.startswith("get_"))


def _overlap(first: Counter[str], second: Counter[str]) -> float:
    return (first & second).total() / max((first | second).total(), 1)


def _describe(step: Instruction, roles: Roles) -> str:
    return " ".join([step.name, _subject(step, roles), *_words(list(step.args.values()))])


def _words(value: Any) -> list[str]:
    """Those in a primitive's arguments, at any depth: a claim has its planner's variant among them."""
    if isinstance(value, list):
        return [word for item in value for word in _words(item)]
    return [value] if isinstance(value, str) else []


def _subject(step: Instruction, roles: Roles) -> str:
    """The role of the first block or loop that a primitive is given."""
    return next((roles.get(leaf.value, "") for leaf in _leaves(step) if isinstance(leaf, BlockRV | LoopRV)), "")


def _steps(trace: Trace) -> list[Instruction]:
    """Those that rules made, up to the first of a planner or a post-processor."""

    def is_a_rules(step: Instruction) -> bool:
        return step.name != "enter_postproc" and not (step.name == "sample_choice" and is_planned(step.args["name"]))

    return list(takewhile(is_a_rules, trace.instructions))


def _is_largest(site: Instruction) -> bool:
    return isinstance(site.decision, int) and site.decision == site.args["options"][-1]


def _leaves(step: Instruction) -> list[Any]:
    return [leaf for value in step.args.values() for leaf in _as_list(value)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _size(number: float) -> float:
    return log(max(number, 0.5))
