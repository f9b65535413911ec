"""The run-time guard of a reordered contraction of floats, which falls back to the order as written.

Another order has other partial products, and those may leave the range of the type where the written ones do not. So
each operand is scanned for its largest and its least magnitude, and the new order counts only if

- no product of the largest, times the number of terms, can overflow, which also rules out infinities; and
- no product of the least can underflow, or the largest are too small to lift such a loss above the least normal number.

Zeros and NaNs are passed over, since they have the same effect in every order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from math import sqrt

from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import UNLIKELY
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.flatten import flatten
from sketchtune.ir.index import Var, unravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Stmt, Store, nest
from sketchtune.schedule.primitives.formulas import Formula, loads_of, size, used

LANES = 64  # four of the widest vectors of float32, which hide the latency of a comparison
TASK_ELEMENTS = 1 << 15  # scanning so many takes a few microseconds, which is worth waking a thread for
MOST_TASKS = 64  # their extremes are joined by one thread


def most_terms(dtype: str) -> float:
    """Return how many terms leave the operands half of the type's exponents."""
    return sqrt(dtypes.finfo(dtype).max)


def guarded(
    steps: Sequence[Formula], written: Sequence[Formula], operands: Sequence[Expr], axes: Sequence[Var]
) -> tuple[list[Stmt], list[Buffer]]:
    """Make the nests that give the result of `steps` where that is safe, and else that of the `written` stages.

    Also return their intermediates. The last nest chooses, and takes the place of the last written stage.
    """
    result, name = written[-1], written[-1].buffer.name
    safe = Load(Buffer(f"{name}_in_range", (), "bool"), ())
    scan = _scan(safe, operands, axes, size(axes) // size(result.spatial))
    slow = replace(result, output=Formula.of_new(f"{name}_as_written", result.spatial, result.term).output)
    loops = _as_written([*written[:-1], slow])
    fallback = finished(slow.buffer.name, (If(ops.op("not", safe), loops),), ())
    choice = ops.op("if_then_else", safe, steps[-1].output, slow.output)
    last = Formula(result.output, result.spatial, choice, origin=result.origin)
    nests = [scan, fallback, *(formula.as_stage() for formula in (*steps, last))]
    return nests, [safe.buffer, slow.buffer, *(step.buffer for step in steps)]


def _scan(safe: Load, operands: Sequence[Expr], axes: Sequence[Var], terms: int) -> Block:
    dtype, info = operands[0].dtype, dtypes.finfo(operands[0].dtype)
    scans, highs, lows, buffers = list[Stmt](), list[Expr](), list[Expr](), list[Buffer]()
    for operand in operands:
        body, (high, low, *scratch) = _extremes(operand, used(operand, axes))
        scans += body
        highs, lows, buffers = [*highs, Load(high, ())], [*lows, Load(low, ())], [*buffers, high, low, *scratch]
    largest, least = (reduce(lambda a, b: ops.op("mul", a, b), side) for side in (highs, lows))
    fits = ops.op("le", largest, ops.const(float(info.max) / 2 / terms, dtype))
    is_normal = ops.op("ge", least, ops.const(float(info.smallest_normal), dtype))
    is_harmless = ops.op("le", largest, ops.const(1 / float(info.eps), dtype))
    verdict = Store(safe.buffer, (), ops.op("and", fits, ops.op("or", is_normal, is_harmless)))
    return finished(safe.buffer.name, (*scans, verdict), buffers)


def _extremes(operand: Expr, axes: Sequence[Var]) -> tuple[Body, list[Buffer]]:
    """Make loops that find an operand's largest and least magnitude, counting 1 among them.

    Return them with their buffers: those two scalars, and then the same for each lane of each task.
    """
    count, one = size(axes), ops.const(1, operand.dtype)
    tasks, lanes = min(max(count // TASK_ELEMENTS, 1), MOST_TASKS), min(count, LANES)
    totals = [Buffer(name, (), operand.dtype) for name in ("high", "low")]
    parts = [Buffer(f"{total.name}s", (tasks, lanes), operand.dtype) for total in totals]

    def keep(buffers: Sequence[Buffer], at: Sequence[Var], values: Sequence[Expr]) -> Body:
        """`select` passes over a NaN, where `max` would keep it."""
        high, low = (Load(buffer, tuple(var.index for var in at)) for buffer in buffers)
        is_lower = ops.op("and", ops.op("gt", values[1], 0), ops.op("lt", values[1], low))
        return (
            Store(high.buffer, high.indices, ops.op("select", ops.op("gt", values[0], high), values[0], high)),
            Store(low.buffer, low.indices, ops.op("select", is_lower, values[1], low)),
        )

    task, step, lane = Var("task", tasks), Var("step", -(-count // (tasks * lanes))), Var("lane", lanes)
    position, first = (task.index * step.extent + step.index) * lanes + lane.index, Var("lane", lanes)
    element = Rewrite(dict(zip(axes, unravel(position, tuple(var.extent for var in axes))))).expr(operand)
    update = keep(parts, (task, lane), [ops.op("abs", element)] * 2)
    if (inside := ops.op("lt", position, count)) != ops.TRUE:
        update = (If(inside, update),)
    start = For(first, tuple(Store(part, (task.index, first.index), one) for part in parts), "vectorized")
    scan = For(task, (start, For(step, (For(lane, update, "vectorized"),))), "parallel" if tasks > 1 else "serial")
    each = Var("task", tasks), Var("lane", lanes)
    join = nest(each, keep(totals, (), [Load(part, tuple(var.index for var in each)) for part in parts]))
    return (scan, *(Store(total, (), one) for total in totals), *join), [*totals, *parts]


def _as_written(stages: Sequence[Formula]) -> Body:
    """Write the stages as bare loops. They share the result's outer axes where they can, to keep buffers small."""
    *producers, result = stages
    outer = [Var(var.name, var.extent) for var in result.spatial[:-1]]
    shared = {result: list(result.spatial[:-1])}  # each stage's own axes for the first of those loops
    for producer in reversed(producers):
        reader, load = next((r, load) for r in shared for load in loads_of(producer.buffer, r.term))
        at = {index.atom: var for var, index in (producer.axes_at(load) or {}).items() if index.hi == var.hi}
        shared[producer] = [at[var] for var in takewhile(at.__contains__, shared[reader])]

    def within(depth: int) -> Body:
        own = (stage for stage in stages if len(shared[stage]) == depth)
        body = tuple(stmt for stage in own for stmt in _bare_loops(stage, dict(zip(shared[stage], outer))))
        if depth < len(outer):
            body += (For(outer[depth], within(depth + 1), "serial" if depth else "parallel"),)
        if not depth:
            body = tuple(replace(stmt, attrs={UNLIKELY: 1}) if isinstance(stmt, For) else stmt for stmt in body)
        allocs = [stage.buffer for stage in producers if len(shared[stage]) == depth]
        return (finished(allocs[0].name, body, allocs),) if allocs else body

    return within(0)


def _bare_loops(stage: Formula, fixed: Mapping[Var, Var]) -> Body:
    """Write a stage's loops but for its `fixed` axes. The last spatial one goes innermost, for vectors."""
    rest = [var for var in stage.spatial if var not in fixed]
    loops = stage.as_stage((*rest[:-1], *stage.reduced, *rest[-1:]))
    return flatten((loops,), {var: loop.index for var, loop in fixed.items()})


def finished(name: str, body: Body, allocs: Sequence[Buffer]) -> Block:
    """Make a block that the rules leave as it is."""
    return Block(Definition(name, (), body, allocs=tuple(allocs), attrs={"schedule_rule": "None"}))
