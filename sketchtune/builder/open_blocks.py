"""Replace blocks by plain statements on the loop variables: guards and inits become `If`s, and views disappear.

Loops of one iteration and statements without effect go too. What a block allocates stays, as a scope.
"""

from dataclasses import replace

from sketchtune.analysis.access import writes
from sketchtune.builder.tree import with_body
from sketchtune.ir import ops
from sketchtune.ir.annotations import UNROLL_PRAGMA
from sketchtune.ir.edits import branch, redirect, scope
from sketchtune.ir.expr import Buffer, Load, Region
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import through_views
from sketchtune.ir.stmt import Block, Body, For, If, Stmt, Store
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def open_blocks(func: PrimFunc, target: Target) -> PrimFunc:
    values: dict[Var, Index] = {}
    views: dict[Buffer, Buffer] = {}
    rewrite = redirect(lambda load: Load(*through_views(views.get(load.buffer, load.buffer), load.indices)))
    rewrite.values = values

    def body(stmts: Body, pragma: int | None) -> Body:
        return tuple(new for stmt in stmts for new in statement(stmt, pragma))

    def statement(stmt: Stmt, pragma: int | None) -> Body:
        match stmt:
            case For() if stmt.extent > 0:
                # The pragma holds for all loops inside, and must outlive a unit loop that carries it.
                pragma = stmt.attrs.get(UNROLL_PRAGMA, pragma)
                if stmt.extent == 1 and stmt.kind != "thread_binding":
                    values[stmt.var] = ZERO
                    return body(stmt.body, pragma)
                inner = body(stmt.body, pragma)
                attrs = stmt.attrs if pragma is None else {**stmt.attrs, UNROLL_PRAGMA: pragma}
                return (For(stmt.var, inner, stmt.kind, stmt.thread, attrs),) if inner else ()
            case If():
                return branch([rewrite.expr(stmt.condition)], body(stmt.body, pragma), body(stmt.orelse, pragma))
            case Store():
                return (rewrite.stmt(stmt),)
            case Block():
                return branch(map(rewrite.expr, stmt.guard), block(stmt, pragma))
        return ()

    def block(stmt: Block, pragma: int | None) -> Body:
        definition = stmt.definition
        saved: list[Store] = []

        def on_entry(index: Index) -> Index:
            """Evaluate an index on entry to the block, saving it if the block overwrites what it is loaded from."""
            index = rewrite.index(index)
            if MEMORY not in index.vars or set(ops.loaded(index)).isdisjoint(writes(definition)):
                return index
            saved.append(Store(Buffer("index", (), "int64"), (), ops.cast(index, "int64")))
            return ops.index(Load(saved[-1].buffer, ()))

        values.update({var: on_entry(binding) for var, binding in stmt.axis_values.items()})
        for view in definition.views:
            assert view.window
            window = view.window
            starts = tuple(map(on_entry, window.starts))
            views[view] = replace(view, window=Region(views.get(window.buffer, window.buffer), starts, window.sizes))
        first = [ops.op("eq", values[axis.var], 0) for axis in definition.axes if axis.reduce]
        inner = (*saved, *branch(first, body(definition.init, pragma)), *body(definition.body, pragma))
        return scope((*definition.allocs, *(store.buffer for store in saved)), inner)

    return with_body(func, statement(Block(func.root), None))
