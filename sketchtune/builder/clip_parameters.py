"""Keep the accesses to a padded parameter within the array that the call passes.

    C[i, j] = A[i, j] + A[i + 1, j]      ->      if i < n: C[i, j] = A[i, j] + (A[i + 1, j] if i + 1 < n else 0)

Stores are guarded early, so that the work which only they needed can be skipped. Loads are masked late, when the guards
have made most masks needless and no pass will move a load on the strength of its buffer's padded shape. Stores
that passes have made in between are guarded then.
"""

from sketchtune.analysis.access import Facts, condition_of, facts_of
from sketchtune.analysis.region import least
from sketchtune.builder.tree import map_bodies, map_outermost, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Index, Opaque
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, If, Stmt, Store
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def guard_stores(func: PrimFunc, target: Target) -> PrimFunc:
    def guarded(body: Body, facts: Facts) -> Body:
        def visit(stmt: Stmt) -> Body | None:
            if isinstance(stmt, If):
                then, otherwise = (facts + facts_of(stmt.condition, holds)[0] for holds in (True, False))
                return branch([stmt.condition], guarded(stmt.body, then), guarded(stmt.orelse, otherwise))
            return branch(_within(stmt.buffer, stmt.indices, facts), (stmt,)) if isinstance(stmt, Store) else None

        return map_outermost(body, visit)

    return with_body(func, guarded(func.root.body, ())) if _is_padded(func) else func


def mask_loads(func: PrimFunc, target: Target) -> PrimFunc:
    return with_body(func, _Masker(()).body(func.root.body)) if _is_padded(func) else func


def _is_padded(func: PrimFunc) -> bool:
    return any(buffer.sizes for buffer in func.buffers)


def _within(buffer: Buffer, indices: tuple[Index, ...], facts: Facts) -> list[Expr]:
    """The conditions that keep an element within its array, without those that follow from the facts."""
    sides = [(index, size) for index, size, bound in zip(indices, buffer.sizes or (), buffer.shape) if size.lo < bound]
    rooms = [size - 1 - index for index, size in sides if not _is_checked(index, size)]
    return [condition_of(room) for room in rooms if least(room, facts) < 0]


def _is_checked(index: Index, size: Index) -> bool:
    """Whether an index has been checked against this size. One that fails becomes 0, which an empty array lacks."""
    match index.atom:
        case Opaque(Op("in_range" | ops.CHECK, (_, limit, *_))):
            return limit == size and size.lo > 0
    return False


class _Masker(Rewrite):
    def __init__(self, facts: Facts) -> None:
        super().__init__(on_load=self._masked)
        self.facts = facts

    def _masked(self, load: Load) -> Expr:
        within = ops.all_of(_within(load.buffer, load.indices, self.facts))
        return ops.op("if_then_else", within, load, ops.const(0, load.dtype))

    def _where(self, condition: Expr, holds: bool) -> "_Masker":
        return _Masker(self.facts + facts_of(condition, holds)[0])

    def expr(self, expr: Expr) -> Expr:
        match expr:
            case Op(name, (test, *sides)) if name in (*ops.CHOICES, "and", "or") and MEMORY in ops.variables(expr):
                masked = (self._where(test, holds).expr(side) for side, holds in zip(sides, (name != "or", False)))
                return ops.op(name, self.expr(test), *masked)
        return super().expr(expr)

    def body(self, body: Body) -> Body:
        return tuple(new for stmt in body for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Body:
        if isinstance(stmt, If):
            then, otherwise = (self._where(stmt.condition, holds) for holds in (True, False))
            return branch([self.expr(stmt.condition)], then.body(stmt.body), otherwise.body(stmt.orelse))
        if isinstance(stmt, Store):
            guard = _within(stmt.buffer, stmt.indices, self.facts)
            return branch(map(self.expr, guard), (self._where(ops.all_of(guard), True).stmt(stmt),))
        return map_bodies(stmt, self.body)
