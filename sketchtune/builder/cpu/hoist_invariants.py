"""Hoist slow loop-invariant operations, such as divisions, out of the loops over a row.

    for j in range(768):                            scale = rsqrt(V[i])
        Y[i, j] = X[i, j] * rsqrt(V[i])       ->    for j in range(768): Y[i, j] = X[i, j] * scale

The emitter hoists arithmetic itself, but not past a load. An index from data is checked once for the row, too.
"""

from collections.abc import Iterator

from sketchtune.analysis.uses import uses
from sketchtune.builder.tree import map_outermost, replacing, stores_in, with_body
from sketchtune.ir import dtypes, ops
from sketchtune.ir.edits import guarded, scope
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import ZERO, Opaque, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For, Stmt, Store, loops_in
from sketchtune.ir.trips import is_harmless
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

SLOW = ("div", *ops.MATH)


def hoist_invariants(func: PrimFunc, target: Target) -> PrimFunc:
    return with_body(func, map_outermost(func.root.body, _hoist_from_row))


def _hoist_from_row(stmt: Stmt) -> Body | None:
    """A row is a vector loop, or a serial loop over one. Return None for a statement that has nothing to hoist."""
    match stmt:
        case For(kind="vectorized"):
            return _hoisted(stmt) or (stmt,)
        case For(kind="serial"):
            match guarded(stmt.body)[1]:
                case (For(kind="vectorized"),):
                    return _hoisted(stmt)
    return None


def _hoisted(row: For) -> Body | None:
    moving, stores = {loop.var for loop in loops_in((row,))}, stores_in(row.body)
    written = {store.buffer for store in stores}
    saved: dict[Expr, Load] = {}

    def is_invariant(expr: Expr) -> bool:
        return ops.variables(expr).isdisjoint(moving) and written.isdisjoint(ops.loaded(expr))

    def find_slow(expr: Expr) -> None:
        if isinstance(expr, Op) and any(
            isinstance(part, Op) and part.name in SLOW for part in ops.subexpressions(expr)
        ):
            if dtypes.is_float(expr.dtype) and is_invariant(expr) and is_harmless(expr):
                saved.setdefault(expr, Load(Buffer("shared", (1,), expr.dtype), (ZERO,)))
            else:
                for arg in expr.args:
                    find_slow(arg)

    for store in stores:
        find_slow(store.value)
    if row.kind == "serial":
        for check in filter(is_invariant, _first_checks(row, moving)):
            saved.setdefault(check, Load(Buffer("shared", (1,), "int64"), (ZERO,)))
    before = [Store(slot.buffer, slot.indices, ops.cast(_as_value(expr), slot.dtype)) for expr, slot in saved.items()]
    return scope((store.buffer for store in before), (*before, replacing(saved).stmt(row))) if saved else None


def _as_value(expr: Expr) -> Expr:
    return ops.op(expr.name, *expr.args) if isinstance(expr, Op) and expr.name == ops.CHECK else expr


def _first_checks(row: For, moving: set[Var]) -> Iterator[Expr]:
    """Yield the index checks that a row's first element is sure to make, and that can therefore be hoisted."""
    first = Rewrite(dict.fromkeys(moving, ZERO))
    for use in uses((row,)):
        if first.expr(ops.all_of(use.conditions)) == ops.TRUE:
            atoms = [atom.expr for atom, _ in use.indices[0].terms if isinstance(atom, Opaque)]
            yield from (atom for atom in atoms if isinstance(atom, Op) and atom.name == ops.CHECK)
