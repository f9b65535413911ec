"""What `Kernel.explain` returns, and how it prints."""

from dataclasses import dataclass
from itertools import groupby
from textwrap import indent

from sketchtune.analysis.roofline import Limit
from sketchtune.runtime.figures import duration
from sketchtune.schedule.schedule import Schedule
from sketchtune.space.reasons import Reason
from sketchtune.target import Target


@dataclass(frozen=True)
class Stage:
    """One loop nest at the top of a scheduled program. On CUDA it is one launch."""

    blocks: tuple[str, ...]
    seconds: float | None  # when it runs alone; None if it was not timed
    threads: int  # at most; on CUDA, in the whole grid
    lanes: int  # the elements in a vector of its busiest loop; 1 for scalar code
    limit: Limit
    passed_over: tuple[Reason, ...]
    as_written: str | None = None  # why it has neither threads nor vectors, if it is long enough to want them

    @property
    def share(self) -> float | None:
        """Its speed as a share of the machine's limit."""
        return self.limit.seconds / self.seconds if self.seconds else None


@dataclass(frozen=True, repr=False)
class Explanation:
    """A kernel's schedule and its stages. It prints as a report."""

    schedule: Schedule
    target: Target
    seconds: float | None  # of a whole call
    limit: Limit
    stages: tuple[Stage, ...]
    prepared: tuple[str, ...] = ()  # the blocks that work on constant weights alone, and run when those are bound
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [f"{self.schedule.func.name} for {self.target}: {_speed(self.seconds, self.limit)}", *self.notes]
        if self.prepared:
            lines.append(f"Run once, when the weights are bound: {', '.join(self.prepared)}")
        for number, stage in enumerate(self.stages, 1):
            threads = f"{stage.threads:,} thread{'s' * (stage.threads > 1)}"
            vectors = f"vectors of {stage.lanes}" if stage.lanes > 1 else "no vectors"
            lines += ["", f"Stage {number}: {', '.join(stage.blocks) or 'plain loops'}"]
            lines += [f"  {_speed(stage.seconds, stage.limit)}", f"  {threads}, {vectors}"]
            lines += [f"  {stage.as_written}"] if stage.as_written else []
            for (rule, text), alike in groupby(stage.passed_over, key=lambda reason: (reason.rule, reason.text)):
                lines.append(f"  {rule} passed over {', '.join(reason.block for reason in alike)}: {text}")
        if not self.schedule.trace.instructions:
            return "\n".join([*lines, "", "It has no schedule, and runs as written; sketchtune.tune finds one."])
        return "\n".join([*lines, "", "Schedule:", indent(str(self.schedule.trace).rstrip(), "  ")])


def _speed(seconds: float | None, limit: Limit) -> str:
    bound = f"{limit.bound} limit of {duration(limit.seconds)}"
    return f"{duration(seconds)}, {limit.seconds / seconds:.0%} of the {bound}" if seconds else f"a {bound}"
