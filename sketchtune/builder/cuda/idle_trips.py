"""End a reduction's loop where its terms lie beyond a call's sizes.

    for k in range(64):                                     for k in range(max((n + 31) // 32, 1)):
        S[i] = A[k * 32 + i] if k * 32 + i < n else 0   ->      ...
        sums += S * T

The constants that masks give are followed through the loop's own buffers, down to the terms. The first trip always
runs, since it may hold the init.
"""

from collections.abc import Callable
from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.region import least
from sketchtune.analysis.stores import nested_stores
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import flat_map, kernel_pass, map_children
from sketchtune.builder.cuda.kernels import allocated
from sketchtune.builder.cuda.live_blocks import at_best, clamped, stop_of
from sketchtune.builder.cuda.threads import THREAD
from sketchtune.builder.tree import slack
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Buffer, Const, Expr, Extern, Load, Op
from sketchtune.ir.index import Index
from sketchtune.ir.sizes import all_expressions, is_fixed, is_size, uses_sizes
from sketchtune.ir.stmt import Body, For, Stmt, Store, loops_in
from sketchtune.target import Target


@kernel_pass
def skip_idle_trips(kernel: For, target: Target) -> For:
    def visit(stmt: Stmt) -> Body:
        if not uses_sizes(stmt):
            return (stmt,)
        if isinstance(stmt, For) and stmt.kind == "serial":
            inner = {kernel.attrs[THREAD], *(loop.var for loop in loops_in(stmt.body))}

            def facts_of(condition: Expr) -> list[Index]:
                rooms = (room for room in map(slack, ops.conjuncts(condition)) if room and stmt.var in room.vars)
                return [at_best(room, inner) for room in rooms if any(map(is_size, room.vars))]

            masks = (e.args[0] for e in all_expressions(stmt.body) if isinstance(e, Op) and e.name in ops.CHOICES)
            for fact in dict.fromkeys(fact for mask in masks for fact in facts_of(mask)):
                if (stop := stop_of(stmt, fact)) and is_fixed(stop) and _is_idle(stmt, fact, facts_of):
                    guard = ops.op("lt", stmt.var.index, clamped(stop, 1, stmt.extent))
                    return (replace(stmt, body=branch([guard], stmt.body)),)
        return map_children(stmt, visit)

    return replace(kernel, body=flat_map(kernel.body, visit))


def _is_idle(loop: For, fact: Index, facts_of: Callable[[Expr], list[Index]]) -> bool:
    """Whether a trip after the first changes nothing if `fact` fails. `facts_of` says what a condition needs."""
    own, constants = set(allocated(loop.body)), dict[Buffer, Expr | None]()

    def fails(*conditions: Expr) -> bool:
        return any((fact - needed).lo >= 0 for condition in conditions for needed in facts_of(condition))

    def constant(expr: object) -> Expr | None:
        match expr:
            case Const():
                return expr
            case Load(buffer):
                return constants.get(buffer)
            case Extern(ptx.LDMATRIX, (*_, source)):
                return constant(source)
            case Op(name, (condition, then, otherwise)) if name in ops.CHOICES:
                return constant(otherwise) if fails(condition) or constant(then) == constant(otherwise) else None
            case Op("cast", (value,), dtype) if known := constant(value):
                return ops.cast(known, dtype)
            case Op("mul" | ops.PRODUCT, factors, dtype) if all(map(is_zero, factors)):
                return ops.const(0, dtype)
        return None

    def is_zero(expr: object) -> bool:
        return isinstance(known := constant(expr), Const) and known.value == 0

    def adds_nothing(store: Store) -> bool:
        if isinstance(store.value, Extern):
            return store.value.name in (ptx.MMA, ptx.WGMMA) and all(map(is_zero, store.value.args[-2:]))
        reducer = stage.reducer(store)
        return reducer is not None and constant(reducer[1]) == stage.identity(reducer[0], reducer[1].dtype)

    sites = [site for site in nested_stores(loop.body) if not fails(*site.conditions)]
    while True:  # In an inner loop, a load may see what a later store has left.
        before = dict(constants)
        for store in (site.store for site in sites if site.store.buffer in own and not adds_nothing(site.store)):
            value = constant(store.value)
            constants[store.buffer] = value if constants.get(store.buffer, value) == value else None
        if constants == before:
            break
    return all(
        site.store.buffer in own or adds_nothing(site.store) or least(-loop.var.index, site.access().facts) >= 0
        for site in sites
    )
