"""The tuning loop: propose, build and measure, record, learn."""

import time

from sketchtune.deadlines import in_seconds
from sketchtune.errors import BudgetError, Error
from sketchtune.runner.interface import Runner
from sketchtune.tuner.budget import FINAL_SHARE, SEARCH_SHARE, Budget
from sketchtune.tuner.history import History
from sketchtune.tuner.strategy import SearchStrategy

BATCH = 8  # enough to keep the builders busy, and few enough that the model learns early
MAX_FAILURES = 32  # in a row from the start: something is wrong that more trials will not mend


class Run:
    """The tuning of one program. Proposing the first batch may take `search_seconds`."""

    def __init__(
        self, strategy: SearchStrategy, runner: Runner, history: History, budget: Budget, search_seconds: float
    ) -> None:
        self.strategy, self.runner, self.history, self.budget = strategy, runner, history, budget
        self._has_proposed = False
        self._search_seconds = search_seconds

    def step(self, most: int | None = None) -> bool:
        """Go round the loop once, with at most so many candidates, and say whether there is more to try."""
        strategy, history, deadline = self.strategy, self.history, self.budget.deadline(1 - FINAL_SHARE)
        if not (size := self._batch_size(most)):
            return False
        with history.batch(deadline):
            batch = strategy.propose(size, min(in_seconds(self._search_seconds), deadline), self._used)
            proposed, traces = time.monotonic(), [candidate.to_build for candidate in batch]
            results = self.runner.measure(traces, best=history.to_beat, deadline=deadline, meanwhile=strategy.work)
            for position, measurement in results:
                history.record(batch[position], measurement)
        self._has_proposed |= bool(batch)
        strategy.learn(history.latest, history.leader)
        self._search_seconds = SEARCH_SHARE * (time.monotonic() - proposed)
        return bool(batch and self._batch_size(None))

    def finish(self) -> None:
        """Let the finalists race. It is an `Error` if the database then has no working record."""
        if self.history.run_final_race(self.budget):
            return
        lines, rejections = self.history.failures(), self.strategy.rejections
        if rejections and (lines or not self._has_proposed):
            lines.append(f"{rejections.total()} were rejected before building, the first by {next(iter(rejections))}")
        kind = Error if lines else BudgetError
        lines = lines or ["the budget ended before a candidate was measured; raise time_limit or trials"]
        raise kind("\n  ".join([f"no valid kernel was found for {self.history.name}:", *lines]))

    @property
    def _used(self) -> float:
        return self.budget.used(self.history.trials, self.history.last_gain)

    def _batch_size(self, most: int | None) -> int:
        trials = self.history.trials
        if self._used >= 1 or len(self.history.errors) == trials >= MAX_FAILURES:
            return 0
        left = None if self.budget.trials is None else self.budget.trials - trials
        return min(size for size in (max(BATCH, 2 * self.runner.width), most, left) if size is not None)
