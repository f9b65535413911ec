"""Flattening removes a program's blocks and views. That leaves loops, conditions and stores, on loop variables.

The only blocks left are those that give private buffers their scope.
"""

from collections.abc import Mapping

from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Extern, Load
from sketchtune.ir.index import MEMORY, ZERO, Digit, Index, Var, ravel
from sketchtune.ir.rewrite import Rewrite, through_views
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Block, Body, Definition, Evaluate, For, If, Stmt, Store, nest, walk, with_bodies


def flatten(body: Body, values: Mapping[Var, Index] | None = None) -> Body:
    return tuple(new for stmt in body for new in _flatten(stmt, values or {}))


class _Resolve(Rewrite):
    def element(self, buffer: Buffer, indices: tuple[Index, ...]) -> Load:
        buffer, indices = through_views(buffer, indices)
        return Load(buffer, self.indices(indices))

    def expr(self, expr: Expr) -> Expr:
        if isinstance(expr, Extern):
            raise Error(f"T.{expr.name} is not an intrinsic that can be run; write it with the ones that are known")
        return self.element(expr.buffer, expr.indices) if isinstance(expr, Load) else super().expr(expr)


def _flatten(stmt: Stmt, values: Mapping[Var, Index]) -> Body:
    resolve = _Resolve(values)
    match stmt:
        case For() if stmt.extent <= 1:
            return flatten(stmt.body, {**values, stmt.var: ZERO}) if stmt.extent else ()
        case For():
            return (For(stmt.var, inside),) if (inside := flatten(stmt.body, values)) else ()
        case If():
            return _branch(resolve.expr(stmt.condition), flatten(stmt.body, values), flatten(stmt.orelse, values))
        case Store():
            target = resolve.element(stmt.buffer, stmt.indices)
            return (Store(target.buffer, target.indices, resolve.expr(stmt.value)),)
        case Evaluate():
            resolve.expr(stmt.value)
            return ()
    own, inner = stmt.definition, dict(values)
    saved = []  # a binding is read once, on entry, even if the block goes on to overwrite what it was read from
    for axis, binding in zip(own.axes, resolve.indices(stmt.bindings)):
        if MEMORY in binding.vars:
            saved.append(Store(Buffer(axis.var.name, (), "int64"), (), ops.cast(binding, "int64")))
            binding = ops.index(Load(saved[-1].buffer, ()))
        inner[axis.var] = binding
    reduced = [axis.var for axis in own.axes if axis.reduce]
    iteration = ravel([inner[var] for var in reduced], [var.extent for var in reduced])
    body = (*saved, *_branch(ops.op("eq", iteration, 0), flatten(own.init, inner)), *flatten(own.body, inner))
    if body and (allocs := own.allocs + tuple(store.buffer for store in saved)):
        body = (Block(Definition(own.name, (), body, allocs=allocs)),)
    return _branch(resolve.expr(ops.all_of(stmt.guard)), body)


def _branch(condition: Expr, body: Body, orelse: Body = ()) -> Body:
    if condition in (ops.TRUE, ops.FALSE):
        return body if condition == ops.TRUE else orelse
    return (If(condition, body, orelse),) if body or orelse else ()


def elements(body: Body) -> list[Load | Store]:
    """Every store and load in `body`."""
    stores = [stmt for stmt in walk(body) if isinstance(stmt, Store)]
    return [*stores, *(expr for expr in all_expressions(body) if isinstance(expr, Load))]


def unfuse(stmt: Stmt) -> Stmt:
    """Split each loop whose variable is taken apart by `//` and `%`. Accesses become affine, and run as array views."""
    if isinstance(stmt, For):
        var, indices = stmt.var, (expr for expr in all_expressions(stmt.body) if isinstance(expr, Index))
        digits = (a for index in indices for a, _ in index.terms if isinstance(a, Digit) and a.source.atom is var)
        for base in (digit.divisor if digit.divisor > 1 else digit.modulus for digit in digits):
            if base and base < var.extent and var.extent % base == 0:
                high, low = Var(var.name, var.extent // base), Var(var.name, base)
                return unfuse(*nest([high, low], Rewrite({var: high.index * base + low.index}).body(stmt.body)))
    return with_bodies(stmt, lambda body: tuple(map(unfuse, body)))
