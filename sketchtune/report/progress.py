"""The progress of a tuning run, on standard error.

It is drawn by the caller's thread when there is news, so nothing wakes up while a kernel is timed.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sketchtune.forks import no_fork
from sketchtune.report.standing import Standing
from sketchtune.report.text import duration, figure, printable
from sketchtune.tuner.progress import Overview

if TYPE_CHECKING:
    from rich.console import Group

    from sketchtune.tuner.progress import Progress

BAR_INTERVAL = 0.1  # seconds between redraws: smooth to the eye, and within a notebook's limit on messages
LINE_INTERVAL = 5.0  # seconds between lines in a log: a handful for a run of half a minute
BAR_WIDTH = 16  # at most: the figures come first, and leave about this much of 80 columns


@contextmanager
def show_progress(enabled: bool = True) -> Iterator[Callable[[Progress | Standing], None]]:
    """Yield a function to call with each new state, and with the final standing. However the block ends, the last
    state is then shown.
    """
    if not enabled:
        yield lambda progress: None
        return
    display = _Display()
    try:
        yield display.update
    finally:
        display.finish()


class _Display:
    """A progress bar in a terminal or a notebook, and elsewhere a line now and then. Several workloads get a table."""

    @no_fork()
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True)
        self.live = console.is_jupyter or (sys.stderr.isatty() and not console.is_dumb_terminal)
        self.marks = "#." if console.options.ascii_only else "█░"
        self.width = console.width - 1
        self.table = Live(console=console, auto_refresh=False, redirect_stdout=False)
        self.latest: Progress | None = None
        self.standing: Standing | None = None
        self.due = time.monotonic() + (0 if self.live else LINE_INTERVAL)

    def update(self, progress: Progress | Standing) -> None:
        if isinstance(progress, Standing):
            self.standing = progress
            return
        self.latest = progress
        if (now := time.monotonic()) < self.due:
            return
        self.due = now + (BAR_INTERVAL if self.live else LINE_INTERVAL)
        done = _share_done(progress)
        left = f", {progress.elapsed * (1 - done) / done:.0f} s left" if done else ""
        if self.live and (table := _table(progress, f"{_figures(progress)}{left}")):
            self.table.update(table)
            self.table.start()
            self.table.refresh()
        elif self.live:
            name, figures = printable(progress.name), _figures(progress) + left
            width = max(0, min(BAR_WIDTH, self.width - len(name) - len(figures) - 2))
            filled = round(done * width)
            self._draw(f"{name} {self.marks[0] * filled}{self.marks[1] * (width - filled)} {figures}")
        else:
            print(f"{printable(progress.name)}: {_figures(progress)}{left}", file=sys.stderr, flush=True)

    def finish(self) -> None:
        if not (last := self.latest):
            return
        summary = f"{_figures(last)}, in {last.elapsed:.1f} s" + (f"; {self.standing}" if self.standing else "")
        if table := _table(last, summary):
            if self.table.is_started:
                self.table.update(table)
                self.table.stop()
            else:
                self.table.console.print(table)
        else:
            if self.live:
                self._draw("")
            print(f"{printable(last.name)}: {summary}", file=sys.stderr, flush=True)
        for note in self.standing.as_written if self.standing else ():
            print(printable(note), file=sys.stderr, flush=True)

    def _draw(self, line: str) -> None:
        from rich.cells import set_cell_size

        # The cursor is left at the start, so that a warning replaces the bar instead of trailing it.
        print("\r" + set_cell_size(line, self.width), end="\r", file=sys.stderr, flush=True)


def _share_done(progress: Progress) -> float:
    """Return the share that is spent of the budget that will end first."""
    budgets = (progress.trials, progress.max_trials), (progress.elapsed, progress.time_limit)
    return min(1.0, max((spent / budget for spent, budget in budgets if budget), default=0.0))


def _figures(progress: Progress) -> str:
    limit = f"/{progress.max_trials}" if progress.max_trials else ""
    failed = f" ({progress.failures} failed)" if progress.failures else ""
    parts = [f"{progress.trials}{limit} trials{failed}"]
    if isinstance(progress, Overview) and len(progress.tasks) > 1:
        ready = sum(task.latency is not None for task in progress.tasks)
        parts.append(f"weighted total {duration(progress.latency)}" if progress.latency else f"{ready} with a kernel")
    else:
        parts.append(f"best {duration(progress.latency)}" if progress.latency else "no kernel yet")
    if progress.latency and progress.flops:
        parts.append(f"{figure(progress.flops / progress.latency / 1e9)} GFLOP/s")
    return ", ".join(parts)


def _table(progress: Progress, summary: str) -> Group | None:
    """Make a table if there are several workloads. The summary is on top, where a short terminal still shows it."""
    if not isinstance(progress, Overview) or len(progress.tasks) < 2:
        return None
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    figures = (Column(title, justify="right") for title in ("weight", "trials", "spent", "best", "GFLOP/s", "share"))
    table = Table("workload", *figures, box=None, pad_edge=False)
    for task, weight in zip(progress.tasks, progress.weights):
        latency, total = task.latency, progress.latency
        table.add_row(
            Text(printable(task.name)),  # which is never read as markup
            f"{weight:g}",
            f"{task.trials}",
            f"{task.elapsed:.1f} s",
            duration(latency) if latency else "-",
            figure(task.flops / latency / 1e9) if latency and task.flops else "-",
            f"{weight * latency / total:.0%}" if latency and total else "-",
        )
    return Group(Text(f"{progress.name}: {summary}"), table)  # A title would be cut to the table's width.
