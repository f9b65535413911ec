"""Counting the arithmetic in a program, for GFLOP/s."""

from collections.abc import Iterator

from sketchtune.ir import ops
from sketchtune.ir.expr import Expr, Op
from sketchtune.ir.function import Function
from sketchtune.ir.stmt import Block, Body, For, If, Store


def flops(func: Function) -> int:
    """Count the operations on data. A multiply-add is two, indices and inits are free, and guards are taken to hold."""
    return _count(func.root.body)


def applied(expr: Expr) -> Iterator[Op]:
    """The operations that an expression applies to data, not to indices."""
    if isinstance(expr, Op) and expr.args[0].dtype != "index":
        yield expr
        for arg in expr.args:
            yield from applied(arg)


def operations(expr: Expr) -> list[str]:
    """The names of those."""
    return [op.name for op in applied(expr)]


def _count(body: Body) -> int:
    total = 0
    for stmt in body:
        match stmt:
            case For():
                total += stmt.extent * _count(stmt.body)
            case Block():
                total += _count(stmt.definition.body)
            case If():
                total += max(_count(stmt.body), _count(stmt.orelse))
            case Store():
                total += sum(name in ops.ARITHMETIC or name in ops.MATH for name in operations(stmt.value))
    return total
