"""Small edits of trees, which primitives and lowering passes share."""

from collections.abc import Callable, Iterable
from typing import Any

from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, Definition, If, Store


def scope(allocs: Iterable[Buffer], body: Body) -> Body:
    """Wrap `body` in a block that allocates these buffers, if there are any."""
    allocs = tuple(allocs)
    return (Block(Definition("scope", (), body, allocs=allocs)),) if allocs and body else body


def branch(conditions: Iterable[Expr], body: Body, orelse: Body = ()) -> Body:
    """Put `body` under all the conditions. A constant condition is folded, and directly nested guards are merged."""
    condition = ops.all_of(conditions)
    if isinstance(condition, Const):
        return body if condition.value else orelse
    if not orelse and (inner := guarded(body))[0]:
        return (If(ops.all_of([condition, *inner[0]]), inner[1]),)
    return (If(condition, body, orelse),) if body or orelse else ()


def guarded(body: Body) -> tuple[tuple[Expr, ...], Body]:
    """Split `body` into the conditions of the guard around all of it, if any, and the statements under that guard."""
    match body:
        case (If(condition, inner, ()),):
            return ops.conjuncts(condition), inner
    return (), body


def redirect(move: Callable[[Load], Load], **options: Any) -> Rewrite:
    """Make a rewrite that sends each load and each store to the element that `move` gives for its own."""

    def on_store(store: Store) -> Store:
        element = move(Load(store.buffer, store.indices))
        return Store(element.buffer, element.indices, store.value)

    return Rewrite(on_load=move, on_store=on_store, **options)
