"""A candidate as the cost model sees it: one row of numbers, and one rough time, for each store."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple

import numpy as np

from sketchtune.analysis.constants import prepared
from sketchtune.analysis.nest import Nest
from sketchtune.analysis.sliding import steady_state
from sketchtune.cost_model import cpu, cuda
from sketchtune.cost_model.feature import Feature
from sketchtune.cost_model.nests import nest_of
from sketchtune.cost_model.stores import PlacedStore, stores
from sketchtune.ir.dtypes import Array
from sketchtune.ir.stmt import definitions
from sketchtune.language.func import PrimFunc
from sketchtune.space.patterns import PLANNED
from sketchtune.target import Target


class Features(NamedTuple):
    rows: Array  # on a log scale
    seconds: Array  # what the estimate expects of each store

    def __add__(self, other: "Features") -> "Features":  # type: ignore[override]
        parts = [part for part in (self, other) if len(part.seconds)] or [self]
        return parts[0] if len(parts) == 1 else Features(*map(np.concatenate, zip(*parts)))


NO_STORES = Features(np.zeros((0, 0), np.float32), np.zeros(0))


def describe(func: PrimFunc, target: Target) -> list[tuple[PlacedStore, list[Feature], float]]:
    """Each store with its features and its estimated seconds."""
    if target.kind != "cpu":
        timed = [store for store in stores(func) if store.instances]
        kernels = groupby(timed, lambda store: store.nest)
        described = [each for _, kernel in kernels for each in cuda.describe(list(kernel), target)]
        return [(store, *own) for store, own in zip(timed, described)]
    if not (nests := nests_of(func, target)):
        return []
    features, seconds = cpu.describe([nest for _, nest in nests], target)
    return [
        (store, [(name, values[n], meaning) for name, values, meaning in features], seconds[n])
        for n, (store, _) in enumerate(nests)
    ]


def nests_of(func: PrimFunc, target: Target, planned: bool = True) -> list[tuple[PlacedStore, Nest]]:
    """Those of a program for a CPU, but for the work on constants that is done ahead."""
    func = replace(func, root=steady_state(func.root))
    left_out = set(prepared(func))
    if not planned:
        left_out |= {nest for nest in func.root.body if any(PLANNED in own.attrs for own in definitions((nest,)))}
    timed = [store for store in stores(func) if store.instances and store.nest not in left_out]
    found = [(store, nest) for store in timed if (nest := nest_of(store, func.buffers, target))]
    first = {store.nest: store for store, _ in reversed(found)}
    return [(store, nest._replace(forks=first[store.nest] is store)) for store, nest in found]


def extract(func: PrimFunc, target: Target, planned: bool = True) -> Features:
    """The features of a scheduled program, with or without the stores that planners describe. Nothing is lowered."""
    if target.kind == "cpu":
        return extract_all([[nest for _, nest in nests_of(func, target, planned)]], target)[0]
    described = describe(func, target)
    rows = np.array([[value for _, value, _ in features] for _, features, _ in described])
    return Features(_scaled(rows), np.array([seconds for *_, seconds in described])) if described else NO_STORES


def extract_all(candidates: Sequence[Sequence[Nest]], target: Target) -> list[Features]:
    """The features of each list of nests. Many take little longer than one."""
    if not (nests := list(chain.from_iterable(candidates))):
        return [NO_STORES] * len(candidates)
    features, seconds = cpu.describe(nests, target)
    rows = _scaled(np.array([values for _, values, _ in features]).T)
    return [Features(rows[a:b], seconds[a:b]) for a, b in pairwise(accumulate(map(len, candidates), initial=0))]


def _scaled(rows: Array) -> Array:
    return np.ascontiguousarray(np.log2(1 + rows), np.float32)
