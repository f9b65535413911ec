"""Rebuilding trees with other variables, buffers or accesses. What does not change is shared."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Extern, Handle, Load, Op, Region
from sketchtune.ir.index import MEMORY, Digit, Index, Size, Term, Var, linear
from sketchtune.ir.stmt import Block, Body, Definition, Evaluate, For, If, Stmt, Store, memoised


class Rewrite:
    """Replaces variables by `values` and buffers by `buffers`, then passes each load and store through a hook.

    A value is cast where a new buffer has another dtype. Views follow the buffers and variables that they depend on.
    """

    def __init__(
        self,
        values: Mapping[Var, Index] | None = None,
        buffers: Mapping[Buffer, Buffer] | None = None,
        on_load: Callable[[Load], Expr] | None = None,
        on_store: Callable[[Store], Stmt] | None = None,
    ) -> None:
        self.values = values or {}
        self.buffers = dict(buffers or {})
        self.on_load = on_load
        self.on_store = on_store

    def index(self, index: Index) -> Index:
        if MEMORY not in index.vars and index.vars.isdisjoint(self.values):
            return index
        if isinstance(atom := index.atom, Var):
            return self.values[atom]
        const = index.const
        terms: list[Term] = []
        for atom, coefficient in index.terms:
            if isinstance(atom, Var):
                value = self.values.get(atom, atom.index)
            elif isinstance(atom, Digit):
                value = atom.of(self.index(atom.source))
            else:
                value = ops.index(self.expr(atom.expr))
            const += value.const * coefficient
            terms += [(inner, c * coefficient) for inner, c in value.terms]
        return linear(const, terms)

    def indices(self, indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(map(self.index, indices))

    def expr(self, expr: Expr) -> Expr:
        match expr:
            case Index():
                return self.index(expr)
            case Load():
                load = Load(self.buffer(expr.buffer), self.indices(expr.indices))
                result = ops.cast(self.on_load(load) if self.on_load else load, expr.dtype)
                return expr if result == expr else result
            case Op():
                args = tuple(map(self.expr, expr.args))
                if expr.dtype != "index" and all(new is old for new, old in zip(args, expr.args)):
                    return expr
                return ops.cast(args[0], expr.dtype) if expr.name == "cast" else ops.op(expr.name, *args)
            case Extern():
                return replace(expr, args=tuple(map(self._argument, expr.args)))
        return expr

    def buffer(self, buffer: Buffer) -> Buffer:
        return self.buffers.get(buffer, buffer)

    def region(self, region: Region) -> Region:
        return Region(self.buffer(region.buffer), self.indices(region.starts), region.sizes)

    def guard(self, guard: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return ops.conjuncts(ops.all_of(map(self.expr, guard))) if guard else ()

    def body(self, body: Body) -> Body:
        new = tuple(map(self.stmt, body))
        return body if new == body else new

    def stmt(self, stmt: Stmt) -> Stmt:
        match stmt:
            case For():
                body = self.body(stmt.body)
                return stmt if body is stmt.body else For(stmt.var, body, stmt.kind, stmt.thread, stmt.attrs)
            case Block():
                parts = self.definition(stmt.definition), self.indices(stmt.bindings), self.guard(stmt.guard)
                return stmt if parts == (stmt.definition, stmt.bindings, stmt.guard) else Block(*parts)
            case Store():
                buffer, indices = self.buffer(stmt.buffer), self.indices(stmt.indices)
                value = ops.cast(self.expr(stmt.value), buffer.dtype)
                if (buffer, indices) != (stmt.buffer, stmt.indices) or value is not stmt.value:
                    stmt = Store(buffer, indices, value)
                return self.on_store(stmt) if self.on_store else stmt
            case If():
                branch = self.expr(stmt.condition), self.body(stmt.body), self.body(stmt.orelse)
                return stmt if branch == (stmt.condition, stmt.body, stmt.orelse) else If(*branch)
            case Evaluate():
                return Evaluate(self.expr(stmt.value))

    def definition(self, old: Definition) -> Definition:
        if not (self.buffers or self.on_load or self.on_store) and free_vars(old).isdisjoint(self.values):
            return old
        for view in old.views:
            assert view.window
            if (window := self.region(view.window)) != view.window:
                self.buffers[view] = replace(view, window=window, dtype=window.buffer.dtype, scope=window.buffer.scope)
        changes = {
            "init": self.body(old.init),
            "body": self.body(old.body),
            "allocs": tuple(map(self.buffer, old.allocs)),
            "views": tuple(map(self.buffer, old.views)),
            "read_order": tuple(map(self.buffer, old.read_order)),
            "declared": old.declared and tuple(tuple(map(self.region, side)) for side in old.declared),
        }
        if all(getattr(old, name) == value for name, value in changes.items()):
            return old
        return replace(old, **changes)  # type: ignore[arg-type]

    def _argument(self, arg: Expr | Handle | str) -> Expr | Handle | str:
        if isinstance(arg, Handle):
            return Handle(self.buffer(arg.buffer), arg.suffix)
        return arg if isinstance(arg, str) else self.expr(arg)


@memoised
def free_vars(definition: Definition) -> frozenset[Var]:
    """The loop variables from outside that a block uses directly, not through its axes."""
    used = _used(definition.init + definition.body).union(*(i.vars for box in definition.regions for i in box.starts))
    outside = used.difference([MEMORY], [axis.var for axis in definition.axes])
    return frozenset(var for var in outside if not isinstance(var, Size))


def _used(body: Body) -> frozenset[Var]:
    used: set[Var] = set()
    for stmt in body:
        match stmt:
            case For():
                used |= _used(stmt.body) - {stmt.var}
            case Block():
                used.update(free_vars(stmt.definition), *map(ops.variables, (*stmt.bindings, *stmt.guard)))
            case Store():
                used.update(*map(ops.variables, (*stmt.indices, stmt.value)))
            case If():
                used.update(ops.variables(stmt.condition), _used(stmt.body + stmt.orelse))
            case Evaluate():
                used |= ops.variables(stmt.value)
    return frozenset(used)


def substitute(index: Index, values: Mapping[Var, Index]) -> Index:
    return Rewrite(values).index(index)


def through_views(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
    """The element of a real buffer that an element of a view stands for."""
    while window := buffer.window:
        fixed = len(window.starts) - len(indices)
        indices = window.starts[:fixed] + tuple(start + i for start, i in zip(window.starts[fixed:], indices))
        buffer = window.buffer
    return buffer, indices
