"""Making new decisions out of good ones. Those that no longer fit then become the nearest that do."""

from collections.abc import Sequence
from math import log2
from random import Random
from typing import Any, TypeAlias

from sketchtune.schedule.sampling import Choices, Locations
from sketchtune.space.planning import SEPARATOR, is_planned
from sketchtune.space.sketch import Site

Decisions: TypeAlias = dict[str, Any]  # by the names of their sites

# How often a planner's later decisions go back to the usual ones. A narrower tile, say, is only good if it is taller.
RESET_SHARE = 0.25


def mutate(sites: Sequence[Site], rng: Random) -> Decisions:
    """Another decision for one of a candidate's sites: a neighbouring tile size, or another location or option."""
    if not any(weights := [bits(site.choices) for site in sites]):
        return {}
    (number,) = rng.choices(range(len(sites)), weights)
    _, name, choices, decision = sites[number]
    changes = {name: choices.mutate(decision, rng)}
    if is_planned(name) and rng.random() < RESET_SHARE:
        group = name.partition(SEPARATOR)[0] + SEPARATOR
        later = [site.name for site in sites[number + 1 :] if site.name.startswith(group)]
        changes |= dict.fromkeys(later[: rng.choice([2, len(later)])])
    return changes


def cross(first: Sequence[Site], second: Sequence[Site], rng: Random) -> Decisions:
    """Each decision from one of two candidates of the same sketch."""
    decisions = {site.name: site.decision for site in first}
    return decisions | {site.name: site.decision for site in second if site.name not in decisions or rng.random() < 0.5}


def bits(choices: Choices) -> float:
    """How much a site decides: more for a register tile than for an unroll depth."""
    return log2(len(choices.offered) if isinstance(choices, Locations) else choices.size)  # a location's size is dear
