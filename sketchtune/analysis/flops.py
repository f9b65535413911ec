"""Counting the arithmetic in a program, for GFLOP/s."""

from collections.abc import Iterator

from sketchtune.ir import ops
from sketchtune.ir.expr import Expr, Op
from sketchtune.ir.function import Function
from sketchtune.ir.stmt import Block, Body, For, If, Store
from sketchtune.ir.trips import usual_trips


def flops(func: Function) -> int:
    """Count the operations on data. A multiply-add is two, and indices and inits are free.

    A loop counts with its usual trips. Other guards are taken to hold.
    """
    return round(_count(func.root.body))


def applied(expr: Expr) -> Iterator[Op]:
    """The operations that an expression applies to data, not to indices."""
    if isinstance(expr, Op) and expr.args[0].dtype != "index":
        yield expr
        for arg in expr.args:
            yield from applied(arg)


def operations(expr: Expr) -> list[str]:
    """The names of those."""
    return [op.name for op in applied(expr)]


def _count(body: Body) -> float:
    total = 0.0
    for stmt in body:
        match stmt:
            case For():
                total += usual_trips(stmt) * _count(stmt.body)
            case Block():
                total += _count(stmt.definition.body)
            case If():
                total += max(_count(stmt.body), _count(stmt.orelse))
            case Store():
                total += sum(name in ops.ARITHMETIC or name in ops.MATH for name in operations(stmt.value))
    return total
