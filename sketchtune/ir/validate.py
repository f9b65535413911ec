"""What is checked of a program before it runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.access import Access, Facts, accesses
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.index import MEMORY, Index, Symbolic, Var
from sketchtune.ir.region import least
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, Definition, Evaluate, For, If, Stmt, Store, walk
from sketchtune.ir.value import is_size, size_of

if TYPE_CHECKING:
    from sketchtune.ir.func import PrimFunc

# Boxes that one search may look at. Halving ten variables of 2^20 values down to a point takes 400.
_SEARCH_STEPS = 2000


def size_variables(func: PrimFunc) -> list[Var]:
    """The variables that `specialize` has yet to fix."""
    exprs: list[Expr] = [size for buffer in (*func.buffers, *func.root.allocs) for size in _sizes(buffer)]
    exprs += [expr for stmt in walk((Block(func.root),)) for expr in _expressions(stmt)]
    found = frozenset().union(*map(ops.variables, exprs))
    return sorted(filter(is_size, found), key=lambda v: v.name)


def _expressions(stmt: Stmt) -> Sequence[Expr]:
    """The expressions of a statement itself, symbolic sizes included."""
    match stmt:
        case Store():
            return (*stmt.indices, stmt.value)
        case If():
            return (stmt.condition,)
        case Evaluate():
            return (stmt.value,)
        case For():
            return (size_of(stmt.extent),)
    own = stmt.definition
    sizes = [size for buffer in (*own.allocs, *own.views) for size in _sizes(buffer)]
    return (*stmt.bindings, *stmt.guard, *sizes, *(size_of(axis.var.extent) for axis in own.axes))


def all_expressions(body: Body) -> Iterator[Expr]:
    """Every expression and subexpression in `body`."""
    return (inner for stmt in walk(body) for expr in _expressions(stmt) for inner in ops.subexpressions(expr))


def _sizes(buffer: Buffer) -> list[Index]:
    starts = buffer.window.starts if buffer.window else ()
    return [*starts, *(size.size for size in buffer.shape if isinstance(size, Symbolic))]


def require_concrete(func: PrimFunc) -> None:
    """Refuse a function that still has a symbolic size."""
    if names := [var.name for var in size_variables(func)]:
        example = ", ".join(f"{name}=128" for name in names)
        raise Error(f"{func.name} has the symbolic size {', '.join(names)}; fix it first: func.specialize({example})")


def check_bounds(func: PrimFunc) -> None:
    """Refuse a function with an access that is certain to happen and to leave its buffer."""
    for access, facts in _every_access(func):
        if not access.certain:
            continue
        for dim, (index, extent) in enumerate(zip(access.indices, access.buffer.shape)):
            if (value := value_outside(index, extent, facts)) is not None:
                raise Error(_out_of_bounds(access, dim, value))


def may_overrun(func: PrimFunc) -> Buffer | None:
    """A buffer or view with an access that cannot be shown to stay inside it."""
    for access, facts in _every_access(func):
        if any(min(least(i, facts), least(n - 1 - i, facts)) < 0 for i, n in zip(access.indices, access.buffer.shape)):
            return access.buffer
    return None


def _every_access(func: PrimFunc) -> list[tuple[Access, Facts]]:
    """The accesses to parameters, allocations and views, each with what is known where it happens."""
    found = accesses(_Exposed(detach_views=False).body(func.root.body))
    if any(stmt.definition.views for stmt in walk((Block(func.root),)) if isinstance(stmt, Block)):
        found += accesses(_Exposed(detach_views=True).definition(func.root).body)
    return [(a, a.facts + tuple(side for zero in a.only_at_zero for side in (zero, -zero))) for a in found]


def _out_of_bounds(access: Access, dim: int, value: int) -> str:
    return (
        f"{f'block {access.block.name}' if access.block else 'the program'} {'writes' if access.write else 'reads'} "
        f"{access.buffer.name} out of bounds: index {dim} reaches {value}, but the shape is {access.buffer.shape}; "
        "correct the index or the shape, or guard the access with if_then_else"
    )


class _Exposed(Rewrite):
    """Drops blocks' allocations, whose accesses `accesses` would leave out. May make each view a buffer of its own."""

    def __init__(self, detach_views: bool) -> None:
        super().__init__()
        self.detach_views = detach_views

    def stmt(self, stmt: Stmt) -> Stmt:
        return super().stmt(stmt) if self.buffers or isinstance(stmt, For | If | Block) else stmt

    def definition(self, old: Definition) -> Definition:
        self.buffers |= {view: replace(view, window=None) for view in old.views if self.detach_views}
        init, body = self.body(old.init), self.body(old.body)
        changed = old.allocs or (init, body) != (old.init, old.body)
        return replace(old, init=init, body=body, allocs=()) if changed else old


def value_outside(index: Index, extent: int, facts: Facts) -> int | None:
    """A value outside `range(extent)` that `index` takes at a point where the facts hold, if one can be found."""
    variables = index.vars.union(*(fact.vars for fact in facts))
    if isinstance(extent, Symbolic) or any(var is MEMORY or var.extent in (0, Symbolic.BOUND) for var in variables):
        return None
    for room in (index, extent - 1 - index):
        if least(room, facts) < 0:
            for value in _search(index, (-room - 1, *facts)):
                return value
    return None


def _search(index: Index, facts: Facts) -> Iterator[int]:
    """Values of `index` where all facts hold, found by halving the variables' ranges and dropping hopeless boxes."""
    stack = [(index, facts)]
    for _ in range(_SEARCH_STEPS):
        if not stack:
            return
        index, facts = stack.pop()
        facts = tuple(fact for fact in facts if fact.lo < 0)
        if any(fact.hi < 0 for fact in facts):
            continue
        if undecided := (facts[0] if facts else index).vars:
            var = max(undecided, key=lambda v: (v.extent, v.name))
            half = (var.extent + 1) // 2
            for start, size in ((0, half), (half, var.extent - half)):
                if size:
                    narrow = Rewrite({var: Var(var.name, size).index + start if size > 1 else Index(start)})
                    stack.append((narrow.index(index), narrow.indices(facts)))
        elif not facts and not index.terms:
            yield index.const
