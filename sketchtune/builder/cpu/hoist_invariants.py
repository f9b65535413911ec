"""Work out the slow operations that a row's elements share once, before the row.

    for j in range(768):                            scale = rsqrt(V[i])
        Y[i, j] = X[i, j] * rsqrt(V[i])       ->    for j in range(768): Y[i, j] = X[i, j] * scale

The emitter hoists arithmetic itself, but not past a load. Dividing a row by a sum becomes a product with its
reciprocal. That rounds twice, which is less than the order of the sum's terms may change. But a sum may be exact, as
a count is, so the division stays in a program where a step such as `floor` could make a whole 1 of that last bit.
"""

from collections.abc import Set as AbstractSet

from sketchtune.builder.tree import expressions, guarded, map_bodies, scope, with_body
from sketchtune.ir import dtypes, ops, stage
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.func import PrimFunc
from sketchtune.ir.index import ZERO, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For, Stmt, Store, walk
from sketchtune.target import Target

SLOW = ("div", *ops.MATH)
STEPS = ("floor", "ceil", "round", "floordiv", "floormod", *ops.COMPARISONS)

# A divisor beyond EXTREME or its reciprocal is first scaled by RESCALE, so that its own reciprocal is a normal number.
EXTREME = 2.0**100
RESCALE = 2.0**32


def hoist_invariants(func: PrimFunc, target: Target) -> PrimFunc:
    sums = _from_sums(func.root.body)
    steps = filter(_is_step, expressions(func.root.body)) if sums else ()
    if any(load.buffer in sums for step in steps for load in _loads(step)):
        sums = set()

    def visit(body: Body) -> Body:
        return tuple(new for stmt in body for new in statement(stmt))

    def statement(stmt: Stmt) -> Body:
        if not isinstance(stmt, For) or stmt.kind == "parallel":
            return map_bodies(stmt, visit)
        # A row is a vector loop, or a loop over those.
        _, body = guarded(stmt.body)
        match body:
            case (For(kind="vectorized") as inner,) if stmt.kind == "serial":
                hoisted = _hoisted(stmt, {stmt.var, inner.var}, sums)
                return map_bodies(stmt, visit) if hoisted == (stmt,) else hoisted
        return _hoisted(stmt, {stmt.var}, sums) if stmt.kind == "vectorized" else map_bodies(stmt, visit)

    return with_body(func, visit(func.root.body))


def _hoisted(row: For, moving: set[Var], sums: AbstractSet[Buffer]) -> Body:
    inside = list(walk(row.body))
    moving |= {stmt.var for stmt in inside if isinstance(stmt, For)}
    written = {stmt.buffer for stmt in inside if isinstance(stmt, Store)}
    saved: dict[Expr, Load] = {}

    def is_shared(expr: Expr) -> bool:
        """Whether it is the same throughout, and safe to work out even where a condition would have prevented that."""
        loads = _loads(expr)
        safe = all(0 <= load.indices[0].lo <= load.indices[0].hi < load.buffer.shape[0] for load in loads)
        return safe and ops.variables(expr).isdisjoint(moving) and written.isdisjoint(load.buffer for load in loads)

    def save(expr: Expr) -> Load:
        return saved.setdefault(expr, Load(Buffer("shared", (1,), expr.dtype), (ZERO,)))

    def lift(expr: Expr) -> Expr:
        is_slow = any(isinstance(part, Op) and part.name in SLOW for part in ops.subexpressions(expr))
        if not is_slow or not isinstance(expr, Op):
            return expr
        if dtypes.is_float(expr.dtype) and is_shared(expr):
            return save(expr)
        match expr:
            case Op("div", (x, y), "float32") if is_shared(y) and any(load.buffer in sums for load in _loads(y)):
                scale = save(_scale(y))
                return ops.op("mul", ops.op("mul", lift(x), save(ops.op("div", 1.0, ops.op("mul", y, scale)))), scale)
        return Op(expr.name, tuple(map(lift, expr.args)), expr.dtype)

    new = Rewrite(on_store=lambda store: Store(store.buffer, store.indices, lift(store.value))).stmt(row)
    before = [Store(slot.buffer, slot.indices, expr) for expr, slot in saved.items()]
    return scope((store.buffer for store in before), (*before, new)) if saved else (row,)


def _scale(divisor: Expr) -> Expr:
    size = ops.op("abs", divisor)
    unless_tiny = ops.op("select", ops.op("gt", size, EXTREME), 1 / RESCALE, 1.0)
    return ops.op("select", ops.op("lt", size, 1 / EXTREME), RESCALE, unless_tiny)


def _from_sums(body: Body) -> set[Buffer]:
    """The buffers that hold a floating-point sum, or something that was computed from one."""
    found: set[Buffer] = set()
    for store in walk(body):
        if isinstance(store, Store) and dtypes.is_float(store.buffer.dtype):
            operator, _ = stage.reducer(store) or ("", None)
            if operator == "add" or any(load.buffer in found for load in _loads(store.value)):
                found.add(store.buffer)
    return found


def _is_step(expr: Expr) -> bool:
    """Whether the least change of a floating-point operand can make this jump."""
    if not isinstance(expr, Op) or not dtypes.is_float(expr.args[0].dtype):
        return False
    return expr.name in STEPS or (expr.name == "cast" and not dtypes.is_float(expr.dtype))


def _loads(expr: Expr) -> list[Load]:
    return [part for part in ops.subexpressions(expr) if isinstance(part, Load)]
