"""The public functions. They wire the parts together."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from sketchtune.builder import VERSION, Compiled, compile_func
from sketchtune.builder.cached import code_of, program_key
from sketchtune.builder.refuse import refuse_unbuildable, require_features
from sketchtune.errors import Error, needs_memory
from sketchtune.forks import no_fork
from sketchtune.ir.sizes import require_bounded
from sketchtune.language.func import PrimFunc
from sketchtune.language.module import function_of
from sketchtune.runner import jobs
from sketchtune.runtime.kernel import Kernel
from sketchtune.schedule.every_size import require_runnable_at
from sketchtune.schedule.schedule import Schedule, replayed
from sketchtune.schedule.trace import Trace
from sketchtune.schedule.tracing import checked_seed
from sketchtune.schedule.variants import Ends, edge_sizes, joined, up_to, variant_ends
from sketchtune.target import Target
from sketchtune.tuner.absent import if_absent
from sketchtune.tuner.budget import Budget
from sketchtune.tuner.progress import Overview
from sketchtune.tuner.tasks import Task, as_tasks, failure, with_variants
from sketchtune.tuner.vetting import vetted

if TYPE_CHECKING:
    from sketchtune.database import Database, Record
    from sketchtune.runner.custom import RunKernel
    from sketchtune.runner.options import ColdWeights
    from sketchtune.space import Rules
    from sketchtune.space.sketch import Postproc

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

    def _repr_html_(self) -> str:
        with no_fork():
            from sketchtune.report.notebook import result_html

        return result_html(self.record, self.trials)


@needs_memory("build the kernel")
def build(func_or_schedule: PrimFunc | Schedule, target: Target | str = "cpu") -> Kernel:
    """Compile a program just as it is scheduled."""
    sch = _as_schedule(func_or_schedule)
    compiled = code_of(sch.func, Trace(), Target.of(target))
    for sizes in edge_sizes(sch.original):
        require_runnable_at(sch.original.original, sizes)
    return Kernel(sch.original, compiled, trace=sch.trace)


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
    callback: Callable[[Overview], object] | None = None,
    cost_model: Any = None,
    mutators: Any = "default",
    postprocs: Sequence[Postproc] = (),
    strategy: Any = None,
    runner: RunKernel | None = None,
    cluster: Any = None,
) -> TuneResult:
    """Search for a fast kernel, going on from the records in the database, and from those of similar programs.

    It stops after `trials` new measurements or `time_limit` seconds, whichever comes first; given neither, when
    progress does. `callback` is called after each batch, and stops the run by returning False. An `Error` or
    `KeyboardInterrupt` that ends the run carries the best so far as `.result`.
    """
    try:
        return tune_many(
            [func],
            names=[name],
            inputs=[inputs],
            target=target,
            trials=trials,
            time_limit=time_limit,
            database=database,
            rules=rules,
            seed=seed,
            rtol=rtol,
            atol=atol,
            timeout=timeout,
            workers=workers,
            cold_cache=cold_cache,
            progress=progress,
            callback=callback,
            cost_model=cost_model,
            mutators=mutators,
            postprocs=postprocs,
            strategy=strategy,
            runner=runner,
            cluster=cluster,
        )[0]
    except (Error, KeyboardInterrupt) as stop:
        (stop.result,) = getattr(stop, "result", None) or [None]  # type: ignore[union-attr]
        raise


def tune_many(
    funcs: Iterable[PrimFunc],
    weights: Iterable[float] | None = None,
    *,
    names: Iterable[str | None] | None = None,
    inputs: Iterable[Mapping[str, Any] | None] | None = None,
    target: Target | str = "cpu",
    trials: int | None = None,
    time_limit: float | None = None,
    database: DatabaseLike = DEFAULT_DATABASE,
    rules: Rules = "default",
    seed: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    cold_cache: bool | ColdWeights = False,
    progress: bool = True,
    callback: Callable[[Overview], object] | None = None,
    cost_model: Any = None,
    mutators: Any = "default",
    postprocs: Sequence[Postproc] = (),
    strategy: Any = None,
    runner: RunKernel | None = None,
    cluster: Any = None,
) -> list[TuneResult]:
    """Tune several programs on one budget, which goes to where it cuts the sum of weight times latency most.

    Duplicates are tuned once, with their weights added. The results are in the order of `funcs`. If one fails, the
    others go on; the `Error` at the end has the list as `.result`, with None where there is no kernel.
    """
    budget, seed = Budget(trials, time_limit), checked_seed(seed)
    programs = as_tasks(funcs, weights, names, inputs)
    if callback is not None and not callable(callback):
        raise Error(f"callback must be a function that takes the progress, not {callback!r}")
    tasks = list(dict.fromkeys(task for _, task in programs))
    all_tasks = with_variants(tasks)  # A variant that the budget does not reach is left out, and is no failure.
    measuring: dict[str, Any] = {"rtol": rtol, "atol": atol, "timeout": timeout, "workers": workers}
    measuring |= {"cold_cache": cold_cache, "seed": seed, "runner": runner, "cluster": cluster}
    try:
        with needs_memory("tune"), ExitStack() as stack:
            with no_fork():
                from sketchtune.runner.pool import warm_root

                stack.enter_context(nullcontext() if cluster else warm_root())  # It starts during the imports below.
                from sketchtune.report.progress import show_progress
                from sketchtune.report.standing import standing_of
                from sketchtune.tuner.session import Session
                from sketchtune.tuner.strategy import SearchOptions

            report = stack.enter_context(show_progress(progress))
            opened = cache(lambda: stack.enter_context(opened_database(database)))
            options = SearchOptions(rules, seed, cost_model, mutators, postprocs, strategy)
            session = Session(all_tasks, target, budget, opened, measuring, options, report)
            session.tune(lambda overview: callback is None or callback(overview) is not False)
            for task in all_tasks:
                _pass_over_failing_records(task, opened)
            if progress and tasks and all(task.best for task in tasks):
                report(standing_of(opened(), [(task.best, task.weight) for task in tasks if task.best]))
        if error := failure(tasks):
            raise error
    except (Error, KeyboardInterrupt) as stop:
        stop.result = _results(programs)  # type: ignore[union-attr]
        raise
    return [result for result in _results(programs) if result]


@needs_memory("measure the schedule")
def measure(
    func_or_schedule: PrimFunc | Schedule,
    *,
    target: Target | str = "cpu",
    database: DatabaseLike = DEFAULT_DATABASE,
    inputs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float | None = None,
    cold_cache: bool = False,
    runner: RunKernel | None = None,
    cluster: Any = None,
) -> Record:
    """Check and time one schedule, and store it as a record of the program that it started from."""
    with no_fork():
        from sketchtune.database.record import Trial
        from sketchtune.runner.opening import open_runner

    sch = _as_schedule(func_or_schedule)
    require_bounded(sch.original)
    options = {"inputs": inputs, "rtol": rtol, "atol": atol, "timeout": timeout, "cold_cache": cold_cache}
    with (
        open_runner(sch.original, target, runner=runner, cluster=cluster, **options) as timer,
        opened_database(database) as db,
    ):
        refuse_unbuildable(sch.original, timer.target)
        require_features(sch.func, timer.target)
        ((_, result),) = timer.measure([sch.trace])
        trial = Trial(sch.trace, result.latency, result.error, None, None, None, timer.timing, VERSION)
        return db.add(sch.original, timer.target, [trial])[0]


def compile(
    func: PrimFunc,
    *,
    target: Target | str = "cpu",
    database: DatabaseLike = DEFAULT_DATABASE,
    strict: bool = False,
    inputs: Mapping[str, Any] | None = None,
) -> Kernel:
    """The kernel of the best record for this program, on this processor at the nearest core count.

    With no record it is a good guess, from similar programs or the estimate, and comes with a warning; or, if `strict`,
    an `Error`. `kernel.origin` says which. Nothing is written to the database. A guess, or a record of an older
    release, is checked first: on `inputs`, where they are given.
    """
    func = function_of(func)
    with needs_memory("compile the program"):
        (built,) = best_code([func], Target.of(target), database, strict, {} if inputs is None else {func: inputs})
        return Kernel(func, built.compiled, built.origin, built.trace)


class Built(NamedTuple):
    trace: Trace
    compiled: Compiled
    origin: str


def best_code(
    funcs: Sequence[PrimFunc],
    target: Target,
    database: DatabaseLike,
    strict: bool,
    inputs: Mapping[PrimFunc, Mapping[str, Any]],
    cold: ColdWeights | None = None,
) -> list[Built]:
    """What `compile` makes its kernel of, for several programs and with one warning. That names its caller's caller."""
    for func in funcs:
        refuse_unbuildable(func, target)
    variants = {func: {ends: up_to(func, ends) for ends in variant_ends(func)} for func in funcs}
    owners = {own: func for func in funcs for own in variants[func].values()} | {func: func for func in funcs}
    inputs = {own: inputs[func] for own, func in owners.items() if func in inputs}
    built = {}
    head_start = jobs.head_start([] if strict else [func.key for func in owners], target.as_json())
    absent: Any = None if strict else if_absent(database)
    with head_start, nullcontext(absent) if absent else opened_database(database) as db:
        for func in owners:
            if found := _first_vetted(db.in_order_of_merit(func, target), target, inputs.get(func)):
                built[func] = Built(found[0].trace, found[1], "record")
        if missing := [func for func in (funcs if strict else owners) if func not in built]:
            with no_fork():
                from sketchtune.tuner import guess

            if strict:
                raise Error("\n".join(guess.what_is_missing(db, func, target) for func in missing))
            guesses = guess.guess_all(db, missing, target, inputs, cold, owners.keys() - funcs)
            built |= {func: Built(*found[:3]) for func, found in guesses.items()}
            if guesses:
                whole = {func: guesses[func] for func in funcs if func in guesses}
                partly = [func for func in dict.fromkeys(map(owners.__getitem__, guesses)) if func not in whole]
                warnings.warn(guess.notice(db, whole, partly, target), stacklevel=3)
        smaller = {func: {ends: built[own] for ends, own in variants[func].items() if own in built} for func in funcs}
        return _with_variants([(func, built[func], smaller[func]) for func in funcs])


def _with_variants(programs: Sequence[tuple[PrimFunc, Built, Mapping[Ends, Built]]]) -> list[Built]:
    """Join each kernel for a whole range with those for its smaller sizes. It is a record's only if they all are."""

    def job(func: PrimFunc, whole: Built, variants: Mapping[Ends, Built]) -> jobs.Job[Built]:
        target, traces = whole.compiled.target, [(ends, own.trace) for ends, own in variants.items()]
        origin = next((own.origin for own in (whole, *variants.values()) if own.origin != "record"), "record")
        parts = origin, whole.trace.as_json(), [(ends, trace.as_json()) for ends, trace in traces]
        call = partial(_joined, func, whole.trace, traces, target, origin)
        return jobs.Job(call, program_key(func, target, "variants", *parts))

    made = jobs.results([job(func, whole, variants) for func, whole, variants in programs if variants])
    return [next(made) if variants else whole for _, whole, variants in programs]


def _joined(func: PrimFunc, whole: Trace, variants: Sequence[tuple[Ends, Trace]], target: Target, origin: str) -> Built:
    trace = joined(func, whole, variants)
    return Built(trace, compile_func(replayed(func, trace).func, target), origin)


def _first_vetted(
    records: Iterable[Record], target: Target, inputs: Mapping[str, Any] | None
) -> tuple[Record, Compiled] | None:

    return next(((record, code) for record in records if (code := vetted(record, target, inputs))), None)


def _pass_over_failing_records(task: Task, database: Callable[[], Database]) -> None:
    """A best record that this run has not checked, such as a pinned one, may be of an older code generator."""
    if task.best and not task.compiled and not task.error and task.best.codegen < VERSION:
        records = database().in_order_of_merit(task.func, task.best.target)
        task.best, task.compiled = _first_vetted(records, task.best.target, task.inputs) or (None, None)
        if not task.best:
            task.error = Error(f"every record of {task.name} fails its check; tune it for longer")


def _results(programs: Sequence[tuple[PrimFunc, Task]]) -> list[TuneResult | None]:
    """Duplicates share their code, but each is called by the names of its own parameters."""
    results: list[TuneResult | None] = []
    for func, task in programs:
        if (whole := _built(task)) and (record := task.best) and record.latency:
            variants = {ends: built for ends, own in task.variants.items() if (built := _built(own))}
            ((trace, compiled, origin),) = _with_variants([(task.func, whole, variants)])
            kernel = Kernel(func, compiled, origin, trace)
            trials = task.trials + sum(own.trials for own in task.variants.values())
            results.append(TuneResult(kernel, kernel.schedule, record.latency, trials, record))
        else:
            results.append(None)
    return results


def _built(task: Task) -> Built | None:
    if task.best and not task.compiled:
        task.compiled = vetted(task.best, task.best.target, task.inputs)
    return Built(task.best.trace, task.compiled, "record") if task.best and task.compiled else None


def _as_schedule(program: PrimFunc | Schedule) -> Schedule:
    return program if isinstance(program, Schedule) else Schedule(function_of(program))


@contextmanager
def opened_database(database: DatabaseLike) -> Iterator[Database]:
    """The database, which is closed afterwards unless the caller opened it."""
    with no_fork():
        from sketchtune.database import Database

    if isinstance(database, Database):
        yield database
    else:
        with Database(database) as opened:
            yield opened
