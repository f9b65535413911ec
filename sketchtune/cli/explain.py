"""The `explain` command."""

from __future__ import annotations

import numpy as np

from sketchtune import api
from sketchtune.cli import selection
from sketchtune.cli.options import AnyWorkload, Db, Formatted, RecordId, Target
from sketchtune.cli.spelling import resolve
from sketchtune.cli.tune import LayoutFree
from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.sizes import usual_sizes
from sketchtune.language.func import PrimFunc, at_sizes
from sketchtune.report.tables import Column, Format, print_rows
from sketchtune.report.text import printable_lines
from sketchtune.runtime.signature import Signature
from sketchtune.verify.inputs import Reals, Uses, fill

COLUMNS = [Column(key, key) for key in ("blocks", "seconds", "threads", "lanes", "limit", "bound", "passed_over")]


def explain(
    workload: AnyWorkload = None,
    db: Db = api.DEFAULT_DATABASE,
    target: Target = "cpu",
    record: RecordId = None,
    layout_free: LayoutFree = None,
    format: Formatted = Format.TABLE,
) -> None:
    """Time each stage of a workload's kernel, and say what limits it.

    The kernel is that of the best record, or with none a guess. JSON and CSV give a row for each stage.
    """
    if record is not None:
        with selection.existing(db) as database:
            chosen = selection.one_record(database, workload, None, record)
        if chosen.latency is None:
            raise Error(f"record {chosen.id} failed ({chosen.error}); explain one that passed the check")
        kernel = api.build(chosen.schedule, chosen.target)
    elif workload:
        kernel = api.compile(resolve(workload, db, layout_free or ()), target=target, database=db)
    else:
        raise Error("name a workload, or a record with --record")
    sizes = usual_sizes(kernel.func)
    explanation = kernel.explain(*_valid_inputs(at_sizes(kernel.func, sizes)), *Signature(kernel.func).numbers(sizes))
    if format == Format.TABLE:
        print(printable_lines(str(explanation)))
        return
    rows = (
        {
            **vars(stage),
            "blocks": list(stage.blocks),
            "limit": stage.limit.seconds,
            "bound": stage.limit.bound,
            "passed_over": [reason._asdict() for reason in stage.passed_over],
        }
        for stage in explanation.stages
    )
    print_rows(COLUMNS, rows, format)


def _valid_inputs(func: PrimFunc) -> list[dtypes.Array]:
    """Random values that are safe wherever the program uses them, as an index or under a logarithm."""
    uses, rng, arrays = Uses(func), np.random.default_rng(0), []
    for buffer, param in zip(func.buffers, func.params):
        if param.role != "output":
            arrays.append(array := np.empty(buffer.shape, dtypes.numpy(buffer.dtype)))
            is_real = dtypes.is_float(buffer.dtype) and buffer not in uses.ranges
            fill(array, Reals(signed=buffer not in uses.need_positive) if is_real else uses.whole(buffer), rng)
    return arrays
