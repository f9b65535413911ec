"""A candidate as the cost model sees it: one row of numbers, and one rough time, for each store."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from sketchtune.analysis.constants import prepared
from sketchtune.analysis.kernel_work import KernelWork
from sketchtune.analysis.nest import Nest
from sketchtune.analysis.sliding import steady_state
from sketchtune.cost_model import cpu, cuda
from sketchtune.cost_model.feature import Feature
from sketchtune.cost_model.kernels import kernel_of
from sketchtune.cost_model.nests import nest_of
from sketchtune.cost_model.stores import PlacedStore, stores
from sketchtune.ir.dtypes import Array
from sketchtune.language.func import PrimFunc
from sketchtune.space.patterns import is_claimed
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
        kernels = kernels_of(func)
        return [(store, *own) for stores, work in kernels for store, own in zip(stores, cuda.describe(work, target))]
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
    timed = _timed(func, planned)
    found = [(store, nest) for store in timed if (nest := nest_of(store, func.buffers, target))]
    first = {store.nest: store for store, _ in reversed(found)}
    return [(store, nest._replace(forks=first[store.nest] is store)) for store, nest in found]


def kernels_of(func: PrimFunc, planned: bool = True) -> list[tuple[list[PlacedStore], KernelWork]]:
    """Those of a program for a GPU, likewise."""
    kernels = (list(own) for _, own in groupby(_timed(func, planned), lambda store: store.nest))
    return [(own, kernel_of(own)) for own in kernels]


def _timed(func: PrimFunc, planned: bool) -> list[PlacedStore]:
    left_out = set(prepared(func))
    if not planned:
        left_out |= set(filter(is_claimed, func.root.body))
    return [store for store in stores(func) if store.instances and store.nest not in left_out]


def extract(func: PrimFunc, target: Target, planned: bool = True) -> Features:
    """The features of a scheduled program, with or without the stores that planners describe. Nothing is lowered."""
    found = nests_of(func, target, planned) if target.kind == "cpu" else kernels_of(func, planned)
    return extract_all([[nest for _, nest in found]], target)[0]


def extract_all(candidates: Sequence[Sequence[Any]], target: Target) -> list[Features]:
    """The features of each list of `Nest`s, or for a GPU of `KernelWork`s. Many nests take little longer than one."""
    if target.kind != "cpu":
        return [_of_kernels(kernels, target) for kernels in candidates]
    if not (nests := list(chain.from_iterable(candidates))):
        return [NO_STORES] * len(candidates)
    features, seconds = cpu.describe(nests, target)
    rows = _scaled(np.array([values for _, values, _ in features]).T)
    return [Features(rows[a:b], seconds[a:b]) for a, b in pairwise(accumulate(map(len, candidates), initial=0))]


def _of_kernels(kernels: Sequence[KernelWork], target: Target) -> Features:
    described = [store for kernel in kernels for store in cuda.describe(kernel, target)]
    rows = np.array([[value for _, value, _ in features] for features, _ in described])
    return Features(_scaled(rows), np.array([seconds for _, seconds in described])) if described else NO_STORES


def _scaled(rows: Array) -> Array:
    return np.ascontiguousarray(np.log2(1 + rows), np.float32)
