"""The public functions. They wire the parts together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from sketchtune.builder import Compiled, compile_func
from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.errors import Error
from sketchtune.ir.func import PrimFunc
from sketchtune.ir.schedule import Schedule
from sketchtune.ir.tracing import checked_seed
from sketchtune.runner.cuda.kernel import CudaKernel
from sketchtune.runner.kernel import Kernel
from sketchtune.target import Target

if TYPE_CHECKING:
    from sketchtune.database import Database, Record
    from sketchtune.space import Rules
    from sketchtune.tuner.loop import Run
    from sketchtune.tuner.progress import Progress

DatabaseLike: TypeAlias = "Database | str | os.PathLike[str] | None"

DEFAULT_DATABASE = "sketchtune.db"


@dataclass(frozen=True)
class TuneResult:
    """The best that the database holds after a run."""

    kernel: Kernel = field(repr=False)
    schedule: Schedule = field(repr=False)
    latency: float  # in seconds
    trials: int  # measured in this run, failed ones too
    record: Record = field(repr=False)


def build(func_or_schedule: PrimFunc | Schedule, target: Target | str = "cpu") -> Kernel:
    """Compile a program just as it is scheduled."""
    sch = _as_schedule(func_or_schedule)
    return _kernel(sch.original, compile_func(sch.func, Target.of(target)))


def tune(
    func: PrimFunc,
    *,
    target: Target | str = "cpu",
    trials: int | None = None,
    time_limit: float | None = None,
    database: DatabaseLike = DEFAULT_DATABASE,
    rules: Rules = "default",
    seed: int | None = None,
    name: str | None = None,
    inputs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    cold_cache: bool = False,
    progress: bool = True,
    callback: Callable[[Progress], object] | None = None,
    cost_model: object = None,
) -> TuneResult:
    """Search for a fast kernel, going on from the records in the database.

    It stops after `trials` new measurements or `time_limit` seconds, whichever comes first; given neither, when
    progress does. `callback` is called after each batch, and stops the run by returning False. An `Error` or
    `KeyboardInterrupt` that ends the run carries the best so far as `.result`.
    """
    from sketchtune.report.progress import show_progress
    from sketchtune.tuner.progress import Budget

    budget = Budget(trials, time_limit)
    func, target = _buildable(func, target)
    seed = checked_seed(seed)
    if callback is not None and not callable(callback):
        raise Error(f"callback must be a function that takes the progress, not {callback!r}")
    options: dict[str, Any] = {"inputs": inputs, "rtol": rtol, "atol": atol, "timeout": timeout, "workers": workers}

    from sketchtune.runner.local import LocalRunner

    with LocalRunner(func, target, cold_cache=cold_cache, seed=seed, **options) as runner, _opened(database) as db:
        from sketchtune.tuner.loop import Run

        db.add(func, target, [], name)
        with show_progress(progress) as report:
            run = Run(
                func,
                target,
                name or func.name,
                db,
                runner,
                budget,
                report,
                rules=rules,
                seed=seed,
                cost_model=cost_model,
            )
            try:
                while run.step() and (callback is None or callback(run.progress) is not False):
                    pass
                run.finish()
                return _result(run)
            except (Error, KeyboardInterrupt) as stop:
                stop.result = None  # type: ignore[union-attr]
                with suppress(Error):
                    stop.result = _result(run)  # type: ignore[union-attr]
                raise


def measure(
    func_or_schedule: PrimFunc | Schedule,
    *,
    target: Target | str = "cpu",
    database: DatabaseLike = DEFAULT_DATABASE,
    inputs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float | None = None,
) -> Record:
    """Check and time one schedule, and store it as a record of the program that it started from."""
    from sketchtune.database.record import Trial
    from sketchtune.runner.local import LocalRunner
    from sketchtune.tuner.loop import stamp

    sch = _as_schedule(func_or_schedule)
    func, target = _buildable(sch.original, target)
    with (
        LocalRunner(func, target, inputs=inputs, rtol=rtol, atol=atol, timeout=timeout) as runner,
        _opened(database) as db,
    ):
        ((_, result),) = runner.measure([sch.trace])
        trial = Trial(sch.trace, result.latency, result.error, None, None, None, *stamp(runner))
        return db.add(func, target, [trial])[0]


def compile(
    func: PrimFunc, *, target: Target | str = "cpu", database: DatabaseLike = DEFAULT_DATABASE, strict: bool = False
) -> Kernel:
    """The kernel of the best record for this program, on this processor at the nearest core count."""
    func, target = _buildable(func, target)
    with _opened(database) as db:
        record = db.nearest(func, target)
        if record is None:
            others = ", ".join(other.key for other in db.targets(func))
            raise Error(
                f"{db} has no working record of {func.name} for {target.key}"
                + (f", only records for {others}" if others else "")
                + "; run sketchtune.tune with the same database first"
            )
        return _kernel(func, compile_func(record.schedule.func, target), "record")


def _result(run: Run) -> TuneResult:
    record = run.best()
    if record is None or record.latency is None:
        raise Error(f"no valid kernel was found for {run.name}")
    compiled = run.runner.compiled(record.trace) or compile_func(record.schedule.func, run.target)
    return TuneResult(_kernel(run.func, compiled, "record"), record.schedule, record.latency, run.trials, record)


def _kernel(func: PrimFunc, compiled: Compiled, origin: str | None = None) -> Kernel:
    return CudaKernel(func, compiled, origin) if isinstance(compiled, CudaCompiled) else Kernel(func, compiled, origin)


def _as_schedule(program: PrimFunc | Schedule) -> Schedule:
    return program if isinstance(program, Schedule) else Schedule(program)


def _buildable(func: PrimFunc, target: Target | str) -> tuple[PrimFunc, Target]:
    """The arguments in their plain form. What no schedule could make buildable is refused before any work starts."""
    from sketchtune.builder.refuse import refuse_unbuildable

    func, target = Schedule(func).original, Target.of(target)
    refuse_unbuildable(func, target)
    return func, target


@contextmanager
def _opened(database: DatabaseLike) -> Iterator[Database]:
    """The database, which is closed afterwards unless the caller opened it."""
    from sketchtune.database import Database

    if isinstance(database, Database):
        yield database
    else:
        with Database(database) as opened:
            yield opened
