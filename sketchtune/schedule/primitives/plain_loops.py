"""Plain loops, which are loops, conditions and stores with no blocks: opening blocks into them, and the way back."""

from collections.abc import Collection, Sequence
from itertools import groupby

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses, writes
from sketchtune.analysis.dependence import carried
from sketchtune.analysis.privatisation import is_fresh, is_scope, written_by
from sketchtune.errors import ScheduleError
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.index import ZERO, Var
from sketchtune.ir.rewrite import Rewrite, free_vars
from sketchtune.ir.sizes import has_extern
from sketchtune.ir.spelling import Namer
from sketchtune.ir.stmt import Axis, Block, Body, Definition, For, If, Stmt, Store, definitions, walk, with_bodies
from sketchtune.schedule.primitives import reductions
from sketchtune.schedule.primitives.cursor import refind

ZEROED = "zeroed"  # the name of a scope whose buffers may be read before they are written, and so start as zeros


def obstacle(nest: Stmt) -> str | None:
    """What keeps a nest from being opened, to follow "it"; or None."""
    for stmt in walk((nest,)):
        if isinstance(stmt, For) and (stmt.thread or stmt.attrs or not stmt.extent):
            return f"has the loop {stmt.var.name}, which is bound to a thread, annotated or empty"
        if isinstance(stmt, Block) and (stmt.definition.attrs or stmt.definition.views):
            return f'has the block "{stmt.name}", which is annotated or has views'
        if isinstance(stmt, Block) and not set(ops.loaded(*stmt.bindings)).isdisjoint(writes(stmt.definition)):
            return f'has the block "{stmt.name}", which overwrites what its axes are loaded from'
    return "calls an intrinsic" if has_extern((nest,)) else None


def opened(body: Body) -> tuple[Body, list[Buffer]]:
    """Replace blocks by their statements, and make all loops serial. Return that, and what the blocks allocated.

    A buffer that may be read before it is written starts as zeros in each run of its block, so its scope stays.
    """
    temporaries: list[Buffer] = []

    def plain(stmts: Body) -> Body:
        return tuple(new for stmt in stmts for new in statement(stmt))

    def statement(stmt: Stmt) -> Body:
        match stmt:
            case For(extent=1):
                return plain(Rewrite({stmt.var: ZERO}).body(stmt.body))
            case For():
                inner = plain(stmt.body)
                return (For(stmt.var, inner),) if inner else ()
            case If():
                return _choice(stmt.condition, plain(stmt.body), plain(stmt.orelse))
            case Block(own):
                first = ops.all_of(ops.op("eq", axis.var.index, 0) for axis in own.axes if axis.reduce)
                inner = plain(Rewrite(stmt.axis_values).body((If(first, own.init), *own.body)))
                fresh = [buffer for buffer in own.allocs if is_fresh(inner, buffer)]
                temporaries.extend(fresh)
                if kept := tuple(buffer for buffer in own.allocs if buffer not in fresh):
                    inner = (Block(Definition(ZEROED, (), inner, allocs=kept)),)
                return _choice(ops.all_of(stmt.guard), inner, ())
        return (stmt,) if isinstance(stmt, Store) else ()

    return plain(_without_inits(body)), temporaries


def _choice(condition: Expr, body: Body, orelse: Body) -> Body:
    """Make a condition. Two stores to one element become one store of a choice between their values."""
    match body, orelse:
        case _ if condition in (ops.TRUE, ops.FALSE):
            return body if condition == ops.TRUE else orelse
        case (Store(buffer, indices, then),), (Store() as other,) if (buffer, indices) == (other.buffer, other.indices):
            return (Store(buffer, indices, ops.op("if_then_else", condition, then, other.value)),)
    return (If(condition, body, orelse),) if body or orelse else ()


def _without_inits(body: Body) -> Body:
    """Move each init ahead of its reduction loops, where that is allowed."""
    root = Block(Definition("root", (), body))
    for definition in (each for each in definitions(body) if each.init):
        at = refind(root, Block(definition))
        for loop in [loop for loop in at.loops if loop.var in stage.bound_loops(at.block)[1]][:1]:
            try:
                root, _ = reductions.decompose_reduction(at, at.at(loop))
            except ScheduleError:
                continue
    return root.definition.body


def as_block(name: str, body: Body, loops: Sequence[Var], reduced: Collection[Var] = ()) -> Block:
    """Make a block of `body`, with an axis for each of these loops around it."""
    axes = {var: Axis(Var(f"v{var.name}", var.extent), var in reduced) for var in loops}
    allocs: tuple[Buffer, ...] = ()
    if len(body) == 1 and isinstance(only := body[0], Block) and is_scope(only):
        body, allocs = only.definition.body, only.definition.allocs
    body = Rewrite({var: axis.var.index for var, axis in axes.items()}).body(body)
    return Block(Definition(name, tuple(axes.values()), body, allocs=allocs), tuple(var.index for var in loops))


def in_blocks(body: Body, names: Namer, around: Sequence[tuple[Var, bool]] = ()) -> Body:
    """Make a block of each run of statements without loops. A loop that carries a dependence is a reduction axis."""
    result: list[Stmt] = []
    for have_loops, group in groupby(body, key=has_loops):
        stmts = tuple(group)
        if not have_loops:
            used = free_vars(Definition("", (), stmts))
            loops, reduced = [var for var, _ in around if var in used], [var for var, carries in around if carries]
            reduced = [] if stage.multiplies_floats(stmts) else reduced  # so that its factors keep their order
            result.append(as_block(names.fresh(name_of(stmts)), stmts, loops, reduced))
        for stmt in stmts if have_loops else ():
            inside = [*around, (stmt.var, bool(carried(stmt)))] if isinstance(stmt, For) else around
            result.append(with_bodies(stmt, lambda inner, inside=inside: in_blocks(inner, names, inside)))  # type: ignore[misc]
    return tuple(result)


def has_loops(stmt: Stmt) -> bool:
    return any(isinstance(inner, For) for inner in walk((stmt,)))


def name_of(body: Body) -> str:
    """A block is named after the last buffer that it writes."""
    return next((access.buffer.name for access in reversed(accesses(body)) if access.write), "block")


def perfect_nest(stmt: Stmt) -> tuple[list[Var], Body]:
    """The directly nested loops that start at `stmt`, and what the innermost holds."""
    loops, body = list[Var](), (stmt,)
    while len(body) == 1 and isinstance(loop := body[0], For):
        loops, body = [*loops, loop.var], loop.body  # type: ignore[assignment]
    return loops, body


def outputs_of(body: Body) -> frozenset[Buffer]:
    return frozenset().union(*map(written_by, body))
