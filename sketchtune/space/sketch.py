"""A sketch: a trace with open sampling sites."""

import hashlib
import json
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from math import prod
from random import Random
from types import MappingProxyType
from typing import Any, NamedTuple

from sketchtune.analysis import constants
from sketchtune.analysis.access import accesses
from sketchtune.errors import ScheduleError
from sketchtune.forks import cached_property
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.sampling import RANDOM_SHARE, Choices, Decider, Values, nearest
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import RV, BlockRV, Instruction, Trace, replay
from sketchtune.space.patterns import PLANNED
from sketchtune.space.planning import Plan, Planner, Planners, planners_of, plans_of
from sketchtune.target import Target

Rule = Callable[[Schedule, BlockRV, Target], list[Schedule]]
# Given a whole program, the ways to write it that are worth scheduling, likeliest first. It has no sampling sites.
Rewrite = Callable[[Schedule, Target], list[Schedule]]
Postproc = Callable[[Schedule, Target], None]
# Given the program and an example's trace, random decisions that are likelier to be valid than those of the sites.
Screen = Callable[[PrimFunc, Trace, Target, Random], Sequence[Any]]

# On a GPU a few percent of random candidates can be launched; this many draws find one all but surely.
MAX_DRAWS = 1000
AFTERWARDS = "post"
NAME_LENGTH = 51  # without the digest; tables have room for 60 characters
KEPT_STATES = 96  # one before each site, for the dozen or so candidates of a sketch that have offspring at a time


class Finish(NamedTuple):
    """What a target does to a sketch's trace to make a candidate of it."""

    postprocs: Sequence[Postproc]
    planners: Planners = MappingProxyType({})
    screen: Screen | None = None
    own_postprocs: Sequence[Postproc] = ()  # the user's, which see whole candidates only


class Site(NamedTuple):
    """A sampling site, as one candidate met it. What it offers may depend on the decisions before it."""

    kind: str
    name: str
    choices: Choices
    decision: Any

    @property
    def size(self) -> int:
        return self.choices.size


def sites_of(trace: Trace) -> list[Site]:
    """Those of a trace that has been replayed, and so knows its choices."""
    sites = zip(trace.sites, site_names(trace))
    return [Site(site.kind, name, site.choices, site.decision) for site, name in sites if site.choices]


def site_names(trace: Trace) -> list[str]:
    """Sites without a name are "#0", "#1" and so on, or in post-processing "post#0". A repeated name is numbered."""
    seen, names, unnamed = Counter[str](), [], ""
    for step in trace.instructions:
        unnamed = AFTERWARDS if step.name == "enter_postproc" else unnamed
        if step.decision is not None:
            name = step.args.get("name", unnamed)
            names.append(f"{name}#{seen[name]}" if seen[name] or name == unnamed else name)
            seen[name] += 1
    return names


class Sketch:
    def __init__(self, example: Schedule, target: Target, finish: Finish) -> None:
        self.func = example.original
        self.target = target
        self.trace = example.trace.undecided()
        self.rules: Sequence[str] = ()  # the names of those that changed a block
        self.weight = 1.0  # its share of random draws; each sequence of rules has the same in all
        self.finish = finish
        self._example = example
        # By the decisions so far: the schedule just before the next site, and what the trace's results are in it.
        self._states: OrderedDict[str, tuple[Schedule, dict[RV, RV]]] = OrderedDict()

    @cached_property
    def digest(self) -> str:
        """A hash of the primitives: the same in every process, and for the same program with other names."""
        steps = [args["position"] if name == "get_block" else [name, args] for name, args, *_ in self.trace.as_json()]
        return hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:8]

    @cached_property
    def name(self) -> str:
        """The rules that shaped it, and its digest, such as "register_tiles+place_producer-3fa2c1d0"."""
        return f"{'+'.join(self.rules)[:NAME_LENGTH] or 'as_written'}-{self.digest}"

    @property
    def example(self) -> Trace:
        """The trace with the decisions that the rules met."""
        return self._example.trace

    @cached_property
    def sites(self) -> list[Site]:
        """Those of its trace, and then those that its planners have if they decide as usual."""
        return [*sites_of(self.example), *self.plan({})[1]]

    @property
    def is_portable(self) -> bool:
        """Whether another process can finish it. None knows the user's post-processors and intrinsics."""
        return not self.finish.own_postprocs and all(planner.is_portable for planner in self.planners.values())

    @cached_property
    def pickled(self) -> bytes:
        """For `portable`."""
        return pickle.dumps((self.func, self.example, self.target))

    @cached_property
    def weight_bytes(self) -> int:
        """The size of the constants that each call reads, which an algorithm may have made larger."""
        func = self._example.func
        ahead = constants.prepared(func)
        read = {access.buffer for access in accesses(tuple(nest for nest in func.root.body if nest not in ahead))}
        return sum(buffer.nbytes for buffer in read & constants.constant_buffers(func))

    @cached_property
    def own_sites(self) -> list[str]:
        """The names of the sites of its trace, which every candidate has."""
        return site_names(self.example)

    @cached_property
    def usual(self) -> dict[str, Any]:
        """The usual decisions of those sites of its trace that have one."""
        named = [(site.name, site.choices) for site in sites_of(self.example) if isinstance(site.choices, Values)]
        return {name: choices.usual for name, choices in named if choices.usual is not None}

    @cached_property
    def planners(self) -> dict[str, Planner]:
        return planners_of(self._example, self.finish.planners, self.target)

    @cached_property
    def is_all_planned(self) -> bool:
        """Whether the planners' nests describe the whole program."""
        blocks = child_blocks(self._example.func.root.body)
        return bool(self.planners) and not self.example.sites and all(PLANNED in b.definition.attrs for b in blocks)

    def plan(self, wanted: Mapping[str, Any], rng: Random | None = None) -> tuple[tuple[Plan, ...], list[Site]]:
        """The plans nearest to the wanted decisions, and their sites. No schedule is made.

        Any other decision is the usual one; or with `rng`, more often a random one.
        """
        sites = []

        def choose(name: str, options: Sequence[Any], usual: Any) -> Any:
            if (decision := wanted.get(name)) is None:
                decision = rng.choice(options) if rng and rng.random() < RANDOM_SHARE else usual
            decision = nearest(options, decision)
            sites.append(Site("SampleChoice", name, Values(tuple(options)), decision))
            return decision

        return plans_of(self.planners, choose), sites

    @property
    def size(self) -> int:
        """About how many candidates there are; one site's choices may depend on another's decision."""
        return prod(site.size for site in self.sites)

    def apply(self, decisions: Sequence[Any] | Mapping[str, Any]) -> Schedule:
        """The schedule for one decision per site, before post-processing. Given by name, the others are as usual."""
        if isinstance(decisions, Mapping):
            sch = self.apply(self._in_order(decisions))
            sites = {site.name: site for site in sites_of(sch.trace)}
            for name, decision in decisions.items():
                if name not in sites or sites[name].decision != decision:
                    offer = f"it takes {sites[name].choices}" if name in sites else f"the sites are {', '.join(sites)}"
                    raise ScheduleError(f"the decision {decision!r} does not fit the site {name!r}; {offer}")
            return sch
        is_list = isinstance(decisions, Sequence) and all(decision is not None for decision in decisions)
        sch = self._realise(self._replay(decisions if is_list else (), Random(0), repair=False))
        if not is_list or len(sch.trace.sites) != len(decisions):
            kinds = [site.kind for site in sch.trace.sites]
            raise ScheduleError(f"the sketch has the {len(kinds)} sites {kinds}; give one decision for each")
        return sch

    def sample(self, seed: int | None = None) -> Schedule:
        """A random valid candidate, ready to build."""
        rng, refusals = Random(seed), list[ScheduleError]()
        for _ in range(MAX_DRAWS):
            try:
                return self.candidate(rng)
            except ScheduleError as refusal:
                refusals = refusals or [refusal]
        raise ScheduleError(f"all {MAX_DRAWS} draws from the sketch were rejected, the first because {refusals[0]}")

    def candidate(self, rng: Random, decisions: Sequence[Any] | Mapping[str, Any] = ()) -> Schedule:
        """The post-processed schedule nearest to these decisions, with random ones where they run out.

        The sites of the trace come first, then the planners', and then any that post-processing has.
        """
        decisions = self._in_order(decisions) if isinstance(decisions, Mapping) else decisions
        if self.finish.screen and not decisions:
            decisions = self.finish.screen(self.func, self._example.trace, self.target, rng)
        sch = self._realise(self._replay(decisions, rng, repair=True))
        return self._post_process(sch, [*self.finish.postprocs, *self.finish.own_postprocs], rng)

    def outline(self, rng: Random, decisions: Sequence[Any] = ()) -> Schedule:
        """A candidate in which the planners have not acted, and so have no sites. It shows what the rest is like."""
        if not self.planners:
            return self.candidate(rng, decisions)
        return self._post_process(self._replay(decisions, rng, repair=True), self.finish.postprocs, rng)

    def _in_order(self, decisions: Mapping[str, Any]) -> list[Any]:
        own = [
            decisions.get(site.name, self.usual.get(site.name, site.decision))
            for site in self.sites[: len(self.own_sites)]
        ]
        return own + [site.decision for site in self.plan(decisions)[1]]

    def _realise(self, sch: Schedule) -> Schedule:
        planners = planners_of(sch, self.finish.planners, self.target)
        plans = plans_of(planners, lambda name, options, _: sch.get(sch.sample_choice(name, options)))
        for planner, plan in reversed(list(zip(planners.values(), plans))):
            planner.apply(sch, plan)
        return sch

    def _post_process(self, sch: Schedule, postprocs: Sequence[Postproc], rng: Random) -> Schedule:
        sch.enter_postproc()
        for postproc in postprocs:
            postproc(sch, self.target)
        sch.decider = Decider(Random(rng.getrandbits(64)))
        return sch

    def _replay(self, decisions: Sequence[Any], rng: Random, repair: bool) -> Schedule:
        """Start at the first decision that no recent replay shared, so that a mutation costs only what follows it."""
        (state, results), made = self._start, list[Any]()
        for decision in decisions[: len(self._parts) - 1]:
            if (key := repr([*made, decision])) not in self._states:
                break
            self._states.move_to_end(key)
            state, results = self._states[key]
            made.append(decision)
        decider = Decider(rng, decisions[len(made) :], repair)
        for part in self._parts[1 + len(made) :]:
            state, results = state.copy(), dict(results)
            idle, state.decider = state.decider, decider
            replay(part, state, results)
            state.decider = idle  # copying draws from it, which must not depend on what was kept
            self._states[repr(state.trace.decisions)] = state, results
            if len(self._states) > KEPT_STATES:
                self._states.popitem(last=False)
        sch = state.copy()
        sch.decider = decider
        return sch

    @cached_property
    def _parts(self) -> list[tuple[Instruction, ...]]:
        """The trace, cut before each site."""
        cuts = [n for n, instruction in enumerate(self._example.trace.instructions) if instruction.decision is not None]
        return [self.trace.instructions[start:end] for start, end in pairwise([0, *cuts, None])]

    @cached_property
    def _start(self) -> tuple[Schedule, dict[RV, RV]]:
        if not self.example.sites:
            return self._example, {}
        sch, results = Schedule(self.func, seed=0), dict[RV, RV]()
        replay(self._parts[0], sch, results)
        return sch, results

    def __str__(self) -> str:
        return str(self.trace)

    def __repr__(self) -> str:
        return f"<Sketch {self.name} with {len(self.sites)} sites>"
