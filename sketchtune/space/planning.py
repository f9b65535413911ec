"""Stages whose schedule follows from named decisions, so that a candidate can be ranked without being made.

A rule only `claim`s such stages. For each candidate, their `Planner` asks for its decisions one by one, each among
the options that the earlier ones leave. The resulting plan is a small value. It can be described to the cost model
in microseconds, and is applied to the program only if it is to be built.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from sketchtune.analysis.kernel_work import KernelWork
from sketchtune.analysis.nest import Nest
from sketchtune.ir.stmt import Block
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space.patterns import PLANNED
from sketchtune.target import Target

SEPARATOR = "/"  # in the name of a planner's site, after that of its group

# Given a site's name, its options, and the usual decision or a size near it: the decision.
Choose: TypeAlias = Callable[[str, Sequence[Any], Any], Any]


class Plan(Hashable, Protocol):
    """Equal plans give the same code."""

    @property
    def family(self) -> Hashable:
        """What matters most about it. The search keeps several families alive."""


class Planner(Protocol):
    """Schedules one group of stages. It is made from the group's `Member`s, the program and the target."""

    is_portable: bool  # whether it needs nothing that the user has registered in this process

    def plan(self, choose: Choose) -> Any:
        """The `Plan` for the decisions that `choose` gives."""

    def nests(self, plan: Any) -> Sequence[Nest] | Sequence[KernelWork]:
        """The loops that the plan would give each store of the group; or on a GPU, the work of each of its kernels."""

    def apply(self, sch: Schedule, plan: Any) -> None: ...


class Member(NamedTuple):
    block: Block
    role: Any  # what the rule said of it


Planners: TypeAlias = Mapping[str, Callable[[list[Member], Schedule, Target], Planner]]


def claim(sch: Schedule, kind: str, roles: Mapping[BlockRV, Any]) -> None:
    """Leave these blocks to one planner of this kind. Later rules pass them over."""
    group = len(_groups(sch))
    for block, role in roles.items():
        sch.annotate(block, PLANNED, [kind, group, role])


def has_claims(sch: Schedule) -> bool:
    """Whether a rule has left any block to a planner, which may since have replaced it."""
    return any(step.name == "annotate" and step.args["ann_key"] == PLANNED for step in sch.trace.instructions)


def planners_of(sch: Schedule, kinds: Planners, target: Target) -> dict[str, Planner]:
    """A planner for each group, by the name that its sites start with: "sum0" for the program's first tiled sum."""
    seen, planners = Counter[str](), {}
    for (kind, _), members in _groups(sch).items():
        planners[f"{kind}{seen[kind]}"] = kinds[kind](members, sch, target)
        seen[kind] += 1
    return planners


def plans_of(planners: Mapping[str, Planner], choose: Choose) -> tuple[Plan, ...]:
    """What has only one option is no site."""

    def ask(group: str, name: str, options: Sequence[Any], usual: Any) -> Any:
        return choose(f"{group}{SEPARATOR}{name}", options, usual) if len(options) > 1 else options[0]

    return tuple(planner.plan(partial(ask, group)) for group, planner in planners.items())


def _groups(sch: Schedule) -> dict[tuple[str, int], list[Member]]:
    groups: dict[tuple[str, int], list[Member]] = {}
    for block in child_blocks(sch.func.root.body):
        if PLANNED in block.definition.attrs:
            kind, group, role = block.definition.attrs[PLANNED]
            groups.setdefault((kind, group), []).append(Member(block, role))
    return groups


def is_planned(site: str) -> bool:
    """Whether this is the name of a planner's site."""
    return SEPARATOR in site
