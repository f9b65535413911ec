"""Statement nodes. They are immutable and told apart by identity; a body is a tuple of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Literal, TypeAlias, TypeVar

from sketchtune.ir.expr import Buffer, Expr, Region
from sketchtune.ir.index import Index, Var

# Values are what JSON holds: numbers, strings, and lists of them.
Attrs: TypeAlias = Mapping[str, Any]
LoopKind: TypeAlias = Literal["serial", "parallel", "vectorized", "unroll", "thread_binding"]


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    memo: dict[object, Any] = field(default_factory=dict, init=False, repr=False)


N = TypeVar("N", bound=Node)
R = TypeVar("R")


def memoised(analysis: Callable[[N], R]) -> Callable[[N], R]:
    """Run an analysis once per node. A rewritten tree shares its unchanged nodes, and their results with them."""

    @wraps(analysis)
    def lookup(node: N) -> R:
        if analysis not in node.memo:
            node.memo[analysis] = analysis(node)
        result: R = node.memo[analysis]
        return result

    return lookup


@dataclass(frozen=True, slots=True, eq=False)
class Store(Node):
    buffer: Buffer
    indices: tuple[Index, ...]
    value: Expr  # of the buffer's dtype


@dataclass(frozen=True, slots=True, eq=False)
class Evaluate(Node):
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class If(Node):
    condition: Expr
    body: Body
    orelse: Body = ()


@dataclass(frozen=True, slots=True, eq=False)
class For(Node):
    """A loop over `range(var.extent)`. No other loop has the same variable. Its kind never changes its result."""

    var: Var
    body: Body
    kind: LoopKind = "serial"
    thread: str | None = None  # such as "threadIdx.x", for a thread binding
    attrs: Attrs = field(default_factory=dict)

    @property
    def extent(self) -> int:
        return self.var.extent


@dataclass(frozen=True, slots=True)
class Axis:
    var: Var
    reduce: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Definition(Node):
    """What a block computes, in terms of its axes. `init` runs before `body` where every reduction axis is 0."""

    name: str
    axes: tuple[Axis, ...]
    body: Body
    init: Body = ()
    allocs: tuple[Buffer, ...] = ()
    views: tuple[Buffer, ...] = ()  # each has a `window`
    attrs: Attrs = field(default_factory=dict)
    read_order: tuple[Buffer, ...] = ()  # buffers that a `T.reads` lists ahead of their order of appearance
    declared: tuple[tuple[Region, ...], tuple[Region, ...]] | None = None  # reads and writes of an unknown intrinsic
    identity: object = field(default_factory=object)  # survives `replace`, so that a schedule finds the block again

    @property
    def regions(self) -> list[Region]:
        """The windows of the block's views, and the regions that it declares for an unknown intrinsic."""
        reads, writes = self.declared or ((), ())
        return [view.window for view in self.views if view.window] + [*reads, *writes]


@dataclass(frozen=True, slots=True, eq=False)
class Block(Node):
    """A definition placed under loops. Wherever the guard holds, each binding is within its axis's range."""

    definition: Definition
    bindings: tuple[Index, ...] = ()
    guard: tuple[Expr, ...] = ()  # all must hold

    @property
    def name(self) -> str:
        return self.definition.name

    name_hint = name  # as TVM calls it

    @property
    def axis_values(self) -> dict[Var, Index]:
        return {axis.var: binding for axis, binding in zip(self.definition.axes, self.bindings, strict=True)}


Stmt: TypeAlias = Store | Evaluate | If | For | Block
Body: TypeAlias = tuple[Stmt, ...]


def substatements(stmt: Stmt) -> Body:
    match stmt:
        case For():
            return stmt.body
        case Block():
            return stmt.definition.init + stmt.definition.body
        case If():
            return stmt.body + stmt.orelse
    return ()


def walk(body: Body) -> Iterator[Stmt]:
    """Every statement in `body`, parents first, in program order."""
    stack = list(reversed(body))
    while stack:
        yield (stmt := stack.pop())
        stack.extend(reversed(substatements(stmt)))


def loops_in(body: Body) -> list[For]:
    return [stmt for stmt in walk(body) if isinstance(stmt, For)]


def definitions(body: Body) -> list[Definition]:
    """The definition of every block in `body`, parents first, in program order."""
    return [stmt.definition for stmt in walk(body) if isinstance(stmt, Block)]


def step_count(body: Body) -> int:
    """How many innermost statements `body` runs, if both sides of every condition are counted."""
    return sum((stmt.extent if isinstance(stmt, For) else 1) * (step_count(substatements(stmt)) or 1) for stmt in body)


def with_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    """Rebuild a loop, condition or block with `change` applied to each body that it holds directly."""
    if isinstance(stmt, For):
        return For(stmt.var, change(stmt.body), stmt.kind, stmt.thread, stmt.attrs)
    if isinstance(stmt, If):
        return If(stmt.condition, change(stmt.body), change(stmt.orelse))
    if isinstance(stmt, Block):
        old = stmt.definition
        return Block(replace(old, init=change(old.init), body=change(old.body)), stmt.bindings, stmt.guard)
    return stmt


def nest(loops: Sequence[Var], body: Body) -> Body:
    """`body` inside serial loops, the first outermost."""
    for var in reversed(loops):
        body = (For(var, body),)
    return body


def with_loops(loops: Sequence[For], body: Body) -> Body:
    """`body` inside these loops, the first outermost, in place of what they hold."""
    for loop in reversed(loops):
        body = (For(loop.var, body, loop.kind, loop.thread, loop.attrs),)
    return body
