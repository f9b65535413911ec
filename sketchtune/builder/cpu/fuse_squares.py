"""Compute a sum of squares by fused multiply-adds, where it is a factor in the term of a sum.

    F[i] += m[j] * rsqrt(x * x + y * y + 0.01)    ->    F[i] += m[j] * rsqrt(fma(y, y, fma(x, x, 0.01)))

Squares cannot cancel, and a product, a quotient or a root does not magnify a relative error. So the term changes in its
last places alone, as it does when its own product is fused. Such distances are most of the work in a force or a
potential.
"""

from dataclasses import replace
from functools import partial, reduce

from sketchtune.analysis.sums import term_of
from sketchtune.builder.tree import map_outermost, with_body
from sketchtune.ir import ops
from sketchtune.ir.expr import Const, Expr, Op
from sketchtune.ir.stmt import Body, Stmt, Store
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

FACTORS = frozenset(["mul", ops.PRODUCT, "div", "neg", "sqrt", "rsqrt"])  # the operators whose operands are factors


def fuse_squares(func: PrimFunc, target: Target) -> PrimFunc:
    def visit(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Store):
            return None
        if isinstance(stmt.value, Op) and stmt.value.dtype in ("float32", "float64") and (term := term_of(stmt)):
            args = tuple(_fused(arg) if arg is term else arg for arg in stmt.value.args)
            return (replace(stmt, value=replace(stmt.value, args=args)),)
        return (stmt,)

    return with_body(func, map_outermost(func.root.body, visit))


def _fused(factor: Expr) -> Expr:
    if not isinstance(factor, Op):
        return factor
    if factor.name in FACTORS:
        return replace(factor, args=tuple(map(_fused, factor.args)))
    addends = _addends(factor)
    constants = [each for each in addends if isinstance(each, Const) and each.value >= 0]
    squares = [each for each in addends if isinstance(each, Op) and each.name == "mul" and len(set(each.args)) == 1]
    if len(constants) + len(squares) < len(addends):
        return factor
    ordered: list[Expr] = [*constants, *(replace(square, name=ops.PRODUCT) for square in squares)]
    return reduce(partial(ops.op, "add"), ordered)


def _addends(expr: Expr) -> list[Expr]:
    if isinstance(expr, Op) and expr.name == "add":
        return [addend for arg in expr.args for addend in _addends(arg)]
    return [expr]
