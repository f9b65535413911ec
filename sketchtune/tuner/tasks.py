"""The programs that share a budget, and which of them should have the next batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

from sketchtune.analysis.flops import flops
from sketchtune.errors import BudgetError, Error
from sketchtune.forks import cached_property
from sketchtune.ir.sizes import require_bounded, size_variables
from sketchtune.language.func import PrimFunc
from sketchtune.language.module import function_of
from sketchtune.schedule.variants import Ends, up_to, variant_ends
from sketchtune.tuner.budget import Budget
from sketchtune.tuner.progress import Overview, Progress

if TYPE_CHECKING:
    from sketchtune.builder import Compiled
    from sketchtune.database import Record

# The share of its latency that any task is hoped to lose in as much time again: about what follows a first batch.
OPTIMISM = 0.25


@dataclass(eq=False)
class Task:
    func: PrimFunc
    weight: float = 1.0
    given_name: str | None = None
    inputs: Mapping[str, Any] | None = None
    suffix: str = ""  # tells it from others of the same name
    variants: dict[Ends, Task] = field(default_factory=dict)  # for the smaller sizes of its ranges
    # What it gets time for as another's variant. It is not called on top of that one, so this is no part of `weight`.
    variant_weight: float = 0.0

    trials: int = 0
    failures: int = 0
    seconds: float = 0.0  # spent on it
    latency: float | None = None
    history: list[tuple[float, float]] = field(default_factory=list)  # seconds and latency after each batch
    is_done: bool = False  # it has nothing more to try, or has failed

    best: Record | None = None
    compiled: Compiled | None = None  # the code of `best` that passed the check, if that is at hand
    error: Error | None = None

    @property
    def name(self) -> str:
        return (self.given_name or self.func.name) + self.suffix

    @cached_property
    def flops(self) -> int:
        return flops(self.func)

    @property
    def gradient(self) -> float:
        """By how much a second should cut the weighted total, if doubling its time gains what the last doubling did."""
        if not self.history:
            return math.inf
        now = self.history[-1][1]
        halfway = [latency for seconds, latency in self.history if seconds <= self.seconds / 2] or [self.history[0][1]]
        return (self.weight + self.variant_weight) * (max(halfway[-1] - now, 0) + OPTIMISM * now) / self.seconds


def next_task(tasks: Sequence[Task]) -> Task | None:
    """First a batch for each, the likely heaviest first. Then the one with the steepest gradient."""
    left = [task for task in tasks if not task.is_done]
    if new := [task for task in left if not task.seconds]:
        return max(new, key=lambda task: (task.weight * task.flops, task.variant_weight * task.flops))
    # One that has no kernel yet goes first, but only up to the mean time: it may never find any.
    mean = sum(task.seconds for task in tasks) / max(len(tasks), 1)
    return max(left, key=lambda task: task.gradient if task.history or task.seconds <= mean else 0, default=None)


def as_tasks(funcs: Any, weights: Any, names: Any, inputs: Any) -> list[tuple[PrimFunc, Task]]:
    """Each function with its task. Those that differ in names alone get the same one, with their weights added."""
    if not _is_list(funcs):
        raise Error(f"funcs must be a list of PrimFuncs, not a {type(funcs).__name__}; tune takes a single one")
    funcs = list(map(function_of, funcs))
    for func in funcs:
        require_bounded(func)
    columns = (_one_each(*named, len(funcs)) for named in (("weights", weights), ("names", names), ("inputs", inputs)))
    tasks: dict[PrimFunc, Task] = {}
    for func, weight, name, arrays in zip(funcs, *columns):
        if weight is not None and not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise Error(f"a weight must be a number, 0 or more, not {weight!r}")
        if not isinstance(name, str | None):
            raise Error(f"a name must be a string, not {name!r}")
        task = tasks.setdefault(func, Task(func, 0.0))
        task.weight += 1.0 if weight is None else float(weight)
        task.given_name = task.given_name or name
        if task.inputs is None and arrays is not None:  # They go by the names of this function's parameters.
            task.func, task.inputs = func, arrays
    namesakes = Counter(task.name for task in tasks.values())
    for position, func in enumerate(funcs):
        if not tasks[func].suffix and namesakes[tasks[func].name] > 1:
            tasks[func].suffix = f"[{position}]"
    return [(func, tasks[func]) for func in funcs]


def with_variants(tasks: Sequence[Task]) -> list[Task]:
    """Give each task with ranges its variants, and return them all. A percent counts the same at every size."""
    known = {task.func: task for task in tasks}
    for task in tasks:
        for ends in variant_ends(task.func):
            func = up_to(task.func, ends)
            sizes = zip(size_variables(task.func), ends)
            name = f"{task.name}[{','.join(f'{size.name}<={end}' for size, end in sizes if end < size.hi)}]"
            variant = task.variants[ends] = known.setdefault(func, Task(func, 0.0, name, task.inputs))
            variant.variant_weight += task.weight * max(task.flops, 1) / max(variant.flops, 1)
    return list(known.values())


def failure(tasks: Sequence[Task]) -> Error | None:
    """One error for all the tasks that failed. Where it is the same for every task, as for a bad option, that one."""
    failed: dict[str, list[Task]] = {}
    for task in tasks:
        if task.error:
            failed.setdefault(str(task.error), []).append(task)
    count = sum(map(len, failed.values()))
    if not failed or (len(failed) == 1 and count == len(tasks)):
        return next((task.error for task in tasks), None)
    causes = [f"{', '.join(task.name for task in group)}: {message}" for message, group in failed.items()]
    kind = BudgetError if all(isinstance(task.error, BudgetError | None) for task in tasks) else Error
    return kind("\n".join([f"{count} of {len(tasks)} workloads failed; the others' results are kept", *causes]))


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _one_each(what: str, given: Any, count: int) -> list[Any]:
    if given is None:
        return [None] * count
    if not _is_list(given) or len(given := list(given)) != count:
        raise Error(f"{what} must be a list with one entry for each of the {count} functions")
    return list(given)


def overview(tasks: Sequence[Task], budget: Budget) -> Overview:
    known = [task.weight * task.latency for task in tasks if task.latency]
    return Overview(
        tasks[0].name if len(tasks) == 1 else f"{len(tasks)} workloads",
        sum(task.trials for task in tasks),
        sum(task.failures for task in tasks),
        budget.trials,
        budget.elapsed,
        budget.seconds,
        sum(known) if len(known) == len(tasks) else None,
        round(sum(task.weight * task.flops for task in tasks)),
        tasks=tuple(Progress(t.name, t.trials, t.failures, None, t.seconds, None, t.latency, t.flops) for t in tasks),
        weights=tuple(task.weight for task in tasks),
    )
