"""Spending one budget on some tasks, a batch at a time. Tuning a single program is the case of one task."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from random import Random
from typing import Any

from sketchtune.builder.refuse import refuse_unbuildable
from sketchtune.database import Database
from sketchtune.deadlines import is_past
from sketchtune.errors import BudgetError, DatabaseError, Error
from sketchtune.runner.opening import open_runner
from sketchtune.space import Sketch
from sketchtune.space.generate import sketches_within
from sketchtune.target import Target
from sketchtune.tuner.budget import (
    ESTIMATING,
    FINAL_SHARE,
    FIRST_SEARCH_SHARE,
    HINTS_SHARE,
    SKETCHING,
    SPACE_SHARE,
    Budget,
)
from sketchtune.tuner.history import History
from sketchtune.tuner.loop import Run
from sketchtune.tuner.makers import Maker, open_maker
from sketchtune.tuner.mutators import mutators_of
from sketchtune.tuner.progress import Overview
from sketchtune.tuner.ranking import BuiltInRanker, Ranker, UsersRanker
from sketchtune.tuner.resume import as_candidate, experience
from sketchtune.tuner.search import EvolutionarySearch
from sketchtune.tuner.strategy import SearchOptions, SearchStrategy, UsersStrategy
from sketchtune.tuner.tasks import Task, next_task, overview

# Each open task holds a search, a reference and a few processes. One that is put aside resumes from its records.
MAX_OPEN = 6
MIN_STAY = 4.0  # seconds that a task keeps once it is opened again, which takes most of one
LAST_OPENING = 0.95  # of the time; the rest is for the final races
FIRST_ROUND = 0.8  # of the time, by when each task should have had a batch; it leaves room for slow ones
LEAST_BATCH = 3  # a guess races about so many, and a record of fewer would take the place of a better kernel


@dataclass
class Session:
    """The task scheduler: it opens a `Run` for each task, and gives the next batch to the one that may gain most."""

    tasks: Sequence[Task]
    target: Target | str  # as the user gave it: a cluster's workers say what it means
    budget: Budget
    database: Callable[[], Database]  # opens it, which can wait until the first workers are starting
    runner_options: Mapping[str, Any]
    options: SearchOptions
    report: Callable[[Overview], None]

    def __post_init__(self) -> None:
        self._open: dict[Task, tuple[Run, ExitStack]] = {}  # the least recently used first
        self._measured_on: Target | None = None

    def tune(self, go_on: Callable[[Overview], bool]) -> None:
        """Leave each task with its best record, or its error. An exception leaves those that have begun with theirs."""
        # With no budget each goes on until its progress stops, which it would never notice if it were put aside.
        stay = math.inf if self.budget.trials is None and self.budget.seconds is None else MIN_STAY
        try:
            task, stay_until = next_task(self.tasks), 0.0
            while task:
                if task not in self._open:
                    if len(self._open) == MAX_OPEN:
                        oldest = next(iter(self._open))  # One that has no kernel yet may find one when it comes back.
                        (self._finish if oldest.latency else self._close)(oldest)
                    stay_until = time.monotonic() + (stay if task.seconds else 0)
                trials = task.trials
                with self._charging(task):
                    self._step(task)
                if (task.trials > trials and not go_on(self._overview)) or self._is_spent:
                    break
                if task.is_done:
                    self._finish(task)
                if task.is_done or is_past(stay_until):
                    task, stay_until = self._next(), 0.0
            for task in list(self._open):
                self._finish(task)
            self._fall_back_to_stored()
        finally:
            with ExitStack() as closing_all:
                for task in self._open:
                    closing_all.callback(self._close, task)

    def _next(self) -> Task | None:
        late = is_past(self.budget.deadline(LAST_OPENING))
        return next_task([task for task in self.tasks if task in self._open or not late])

    def _step(self, task: Task) -> None:
        self._open[task] = self._open.pop(task) if task in self._open else self._start(task)
        task.is_done = not self._open[task][0].step(self._most_trials(task))

    def _most_trials(self, task: Task) -> int | None:
        """A limit to a task's next batch. A first one leaves enough for the tasks that still wait for theirs."""
        budget, trials, limits = self.budget, self._overview.trials, []
        waiting = 1 if task.seconds else sum(not other.seconds for other in self.tasks)
        if budget.trials is not None:
            limits.append(math.ceil((budget.trials - trials) / waiting))
        if budget.seconds is not None and trials and waiting > 1:
            affordable = (FIRST_ROUND * budget.seconds - budget.elapsed) * trials / budget.elapsed
            limits.append(max(LEAST_BATCH, int(affordable / waiting)))
        return min(limits, default=None)

    def _start(self, task: Task) -> tuple[Run, ExitStack]:
        """Put together the parts of a task's run. They are closed with the stack."""
        trials, failures, func, budget, count = task.trials, task.failures, task.func, self.budget, len(self.tasks)

        def on_change(history: History) -> None:
            task.trials, task.failures = trials + history.trials, failures + len(history.errors)
            task.latency = history.latency or task.latency
            self.report(self._overview)

        with ExitStack() as stack:
            runner = stack.enter_context(open_runner(func, self.target, inputs=task.inputs, **self.runner_options))
            refuse_unbuildable(func, target := runner.target)
            self._measured_on, database = target, self.database()
            history = History(func, task.name, database, runner, on_change)
            # However many tasks there are, none is searched more hastily than its guess would be.
            options, deadline = self.options, budget.after(budget.portion(SPACE_SHARE, count, SKETCHING))
            sketches = sketches_within(func, target, options.rules, deadline, options.postprocs)
            # The user's post-processors are known to this process alone.
            maker = stack.enter_context(open_maker(target, 1 if options.postprocs else None))
            search = self._strategy(sketches, maker)
            known = experience(database, func, target, runner.timing)
            search.resume(known, budget.after(budget.portion(HINTS_SHARE, count)))
            if history.previous_best:
                history.candidate_of[history.previous_best] = as_candidate(history.previous_best, sketches, maker)
            database.add(func, target, [], task.given_name)
            run = Run(search, runner, history, budget, budget.portion(FIRST_SEARCH_SHARE, count, ESTIMATING))
            return run, stack.pop_all()

    def _strategy(self, sketches: Sequence[Sketch], maker: Maker) -> SearchStrategy:
        options, rng = self.options, Random(self.options.seed)
        if options.strategy is not None:
            if options.cost_model is not None or options.mutators != "default":
                raise Error("cost_model and mutators are parts of the built-in search; give them to your strategy")
            return UsersStrategy(options.strategy, sketches, rng, maker)
        ranker: Ranker
        if options.cost_model is None:
            ranker = BuiltInRanker(sketches[0].target, cold_cache=self.runner_options["cold_cache"])
        else:
            ranker = UsersRanker(options.cost_model)
        deadline = self.budget.deadline(1 - FINAL_SHARE)
        return EvolutionarySearch(sketches, rng, ranker, deadline, maker, mutators_of(options.mutators))

    def _finish(self, task: Task) -> None:
        if task in self._open:
            if not task.error:
                with self._charging(task):
                    self._open[task][0].finish()
            self._close(task)

    def _close(self, task: Task) -> None:
        run, stack = self._open.pop(task)
        with stack:
            if (best := run.history.best()) and best != task.best:
                task.compiled = run.runner.compiled(best.trace)
            task.best = best or task.best
            task.latency = task.best.latency if task.best else None

    def _fall_back_to_stored(self) -> None:
        """A task for which the budget left nothing may have a record from an earlier run."""
        for task in self.tasks:
            if not task.best and not task.error:
                task.best = self.database().best(task.func, self._measured_on) if self._measured_on else None
                task.latency = task.best.latency if task.best else None
                if not task.best:
                    failed = Error(
                        f"no valid kernel was found: all {task.trials} trials failed; see sketchtune records"
                    )
                    task.error = (
                        failed
                        if task.trials
                        else BudgetError("the run ended before its turn; raise time_limit or trials")
                    )
        if self._measured_on:  # A run that was refused before it began has no progress to show.
            self.report(self._overview)

    @contextmanager
    def _charging(self, task: Task) -> Iterator[None]:
        """Charge the time to a task. An error ends that task alone, unless it is the database's."""
        started = time.monotonic()
        try:
            yield
        except DatabaseError:
            raise
        except Error as error:
            task.error, task.is_done = error, True
        finally:
            task.seconds += time.monotonic() - started
            if task.latency:
                task.history.append((task.seconds, task.latency))

    @property
    def _overview(self) -> Overview:
        return overview(self.tasks, self.budget)

    @property
    def _is_spent(self) -> bool:
        is_counted_out = self.budget.trials is not None and self._overview.trials >= self.budget.trials
        return is_counted_out or is_past(self.budget.deadline(1))
