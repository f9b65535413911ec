"""The commands that start from a program: `tune` and `sketches`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from sketchtune import api, space
from sketchtune.cli.models import print_layers, read_model, require_model
from sketchtune.cli.options import OR_MODEL, Db, Formatted, OneWorkload, Operators, Shapes, Target, Winograd
from sketchtune.cli.spelling import is_model, resolve
from sketchtune.errors import Error
from sketchtune.report.records import BEST, row
from sketchtune.report.sketches import print_design_space
from sketchtune.report.tables import Format, print_rows

Rules = Annotated[str, Option(help="The rule set: default or classic.")]
LayoutFree = Annotated[
    list[str] | None,
    Option(help="A constant input, by name or position, whose packing is not timed; may be repeated.", metavar="INPUT"),
]


def tune(
    workloads: Annotated[list[str], Argument(help=OR_MODEL, metavar="WORKLOAD")],
    shape: Shapes = None,
    operator: Operators = None,
    winograd: Winograd = True,
    db: Db = api.DEFAULT_DATABASE,
    target: Target = "cpu",
    trials: Annotated[int | None, Option(help="Stop after this many new measurements in all.")] = None,
    time_limit: Annotated[float | None, Option(help="Stop after this many seconds in all.")] = None,
    weights: Annotated[str | None, Option(help="How often each workload runs, such as 3,1,1.")] = None,
    name: Annotated[list[str] | None, Option(help="A workload's name in the database; once for each.")] = None,
    layout_free: LayoutFree = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same first candidates.")] = None,
    rules: Rules = "default",
    rtol: Annotated[float | None, Option(help="Relative tolerance of the check.")] = None,
    atol: Annotated[float | None, Option(help="Absolute tolerance of the check.")] = None,
    timeout: Annotated[float | None, Option(help="Seconds allowed for one candidate.")] = None,
    workers: Annotated[int | None, Option(help="Processes that build candidates.")] = None,
    cluster: Annotated[str | None, Option(help="Measure on this Dask scheduler's workers.", metavar="ADDRESS")] = None,
    cold_cache: Annotated[bool, Option("--cold-cache", help="Empty the caches before each timed call.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    format: Formatted = Format.TABLE,
) -> None:
    """Search for fast kernels, going on from earlier records.

    Several workloads, or those of a model, share one budget. With neither --trials nor --time-limit, tuning stops when
    progress does.
    """
    require_model(workloads, shape, operator)
    model = None
    search: Callable[..., Any]
    if any(map(is_model, workloads)):
        if len(workloads) > 1 or weights or name or layout_free:
            raise Error("a model brings its own workloads; tune it alone, without --weights, --name or --layout-free")
        model = read_model(workloads[0], shape, operator, winograd)
        search = model.tune
    else:
        funcs = [resolve(workload, db, layout_free or ()) for workload in workloads]
        search = partial(api.tune_many, funcs, None if weights is None else _numbers(weights), names=name or None)
    try:
        results = search(
            target=target,
            trials=trials,
            time_limit=time_limit,
            database=db,
            rules=rules,
            seed=seed,
            rtol=rtol,
            atol=atol,
            timeout=timeout,
            workers=workers,
            cluster=cluster,
            cold_cache=cold_cache,
            progress=not quiet,
        )
    except (KeyboardInterrupt, Error) as stop:
        _print_results(getattr(stop, "result", None) or [], format)
        raise
    if model and not cluster:  # whose processor need not be this machine's
        print_layers(model.compile(target=target, database=db), format)
    else:
        _print_results(results, format)


def sketches(
    workload: OneWorkload,
    db: Db = api.DEFAULT_DATABASE,
    target: Target = "cpu",
    rules: Rules = "default",
    layout_free: LayoutFree = None,
    format: Formatted = Format.TABLE,
) -> None:
    """Print the design space, sketch by sketch."""
    print_design_space(space.design_space(resolve(workload, db, layout_free or ()), target, rules), format)


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise Error(f"cannot read the weights {text!r}; write a number for each workload, as in 3,1,1") from None


def _print_results(results: Sequence[api.TuneResult | None], format: Format) -> None:
    if rows := [row(result.record) for result in results if result]:
        print_rows(BEST, rows, format)
