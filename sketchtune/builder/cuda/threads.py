"""Move thread loops inwards, to where they can run. Their iterations are independent, so any order will do.

    for t in threads:                           for k in range(64):
        for k in range(64):                         for u in threads: S[u] = A[k, u]
            for u in threads: S[u] = A[k, u]  ->    for t in threads: C[t] += S[31 - t]
            C[t] += S[31 - t]

A buffer that was allocated inside such a loop gets a copy for each iteration, unless all copies would be alike: then
its stores leave the loop. Conditions on the thread move along, so none is left around what all threads must reach.
A condition that is the same for all threads stays where it is, and so can still end a loop that holds barriers.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from math import prod

from sketchtune.analysis.launch import bound_loops, bound_to
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import flat_map, in_loops, kernel_pass, map_children, phase, serial, unrolled
from sketchtune.builder.cuda.kernels import allocated, exchanged, written
from sketchtune.builder.cuda.place_buffers import moving, with_copies
from sketchtune.builder.cuda.uniform import uniform_buffers
from sketchtune.builder.tree import map_bodies, map_loops
from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, guarded, scope
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.index import ZERO, Var, unravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, For, If, Stmt, Store, loops_in, walk
from sketchtune.ir.trips import entry_conditions, is_harmless, is_invariant, trips_of
from sketchtune.target import Target

AXES = ("threadIdx.z", "threadIdx.y", "threadIdx.x")

# Attributes of a kernel.
THREAD = "thread"  # the variable of all its phases: a thread's place in the block
BLOCK_SHAPE = "block_shape"  # the extent of each of AXES; they are the digits of that variable

Loops = tuple[For, ...]  # the bound loops that are being moved inwards, outermost first


@kernel_pass
def inject_virtual_threads(kernel: For, target: Target) -> For:
    """A thread runs its virtual threads in step, as unrolled loops around single statements, so they share loads."""

    def settled(loop: For) -> Body:
        stays = bound_to(loop, "vthread") and any(map(_changes_own_condition, walk(loop.body)))
        return (serial(loop) if stays else loop,)

    def visit(stmt: Stmt) -> Body:
        return _Virtual().enter(stmt, (), ()) if bound_to(stmt, "vthread") else map_children(stmt, visit)

    return replace(kernel, body=flat_map(map_loops(kernel.body, settled), visit))


@kernel_pass
def form_phases(kernel: For, target: Target) -> For:
    shape = tuple(max((loop.extent for loop in bound_loops(kernel.body, axis)), default=1) for axis in AXES)
    if prod(shape) > target.limits.max_threads:
        raise Error(
            f"a block has {prod(shape):,} threads ({' by '.join(map(str, reversed(shape)))}), and {target.arch} "
            f"allows {target.limits.max_threads:,}; split the loops that are bound to threadIdx"
        )
    phases = _Phases(shape)
    attrs = {**kernel.attrs, THREAD: phases.thread, BLOCK_SHAPE: shape}
    return replace(kernel, body=phases.body(kernel.body, (), ()), attrs=attrs)


@kernel_pass
def widen_phases(kernel: For, target: Target) -> For:
    """Move a loop into the one phase that it holds, if no two threads meet in memory there and so need a barrier."""

    def widen(loop: For) -> Body:
        conditions, body = guarded(loop.body)
        if len(body) != 1 or not bound_to(inner := body[0], "threadIdx") or exchanged((loop,), inner.var):
            return (loop,)
        return in_loops([inner, loop], branch(conditions, inner.body))

    return replace(kernel, body=map_loops(kernel.body, widen))


class _Inwards:
    """Takes the loops that are bound to `axes` down to the statements that `is_leaf` picks."""

    axes: str

    def __init__(self) -> None:
        self.moves: dict[Buffer, tuple[Buffer, Sequence[Var]]] = {}

    def is_leaf(self, stmt: Stmt, loops: Loops) -> bool:
        raise NotImplementedError

    def has_own(self, buffer: Buffer) -> bool:
        """Whether the device itself gives each iteration of these loops its own copy of the buffer."""
        return False

    def wrap(self, body: Body, loops: Loops) -> Body:
        raise NotImplementedError

    def needs(self, buffer: Buffer, loops: Loops) -> Loops:
        """The loops whose iterations must each run a store to this buffer, because they store different values."""
        return loops if self.has_own(buffer) else tuple(loop for loop in loops if buffer not in uniform_buffers(loop))

    def staying(self, parts: Sequence[Expr], stmt: Stmt, loops: Loops, conditions: tuple[Expr, ...]) -> list[Expr]:
        """The parts of a statement's guard that can be tested outside the loops, once for all their iterations."""
        kept, is_reached = list[Expr](), not conditions
        for part in parts:
            buffers = ops.loaded(part)
            varies = any(loop.var in ops.variables(part) for loop in loops)
            varies |= any(self.has_own(buffer) or buffer in self.moves for buffer in buffers)
            # A load may have relied on a condition that moves inwards.
            if not varies and (is_reached or not buffers or (is_harmless(part) and is_invariant(part, stmt))):
                kept.append(part)
            else:
                is_reached = False
        return kept

    def body(self, body: Body, loops: Loops, conditions: tuple[Expr, ...]) -> Body:
        def needed(stmt: Stmt) -> Loops | None:
            if bound_loops((stmt,), self.axes) or not self.is_leaf(stmt, loops):
                return None
            kinds = {self.needs(buffer, loops) for buffer in written((stmt,))}
            return kinds.pop() if len(kinds) == 1 else None

        result: list[Stmt] = []
        for kept, stmts in groupby(body, key=needed):
            if kept is None:
                result += [new for stmt in stmts for new in self.enter(stmt, loops, conditions)]
            else:
                leaves = moving(self.moves).body(branch(conditions, tuple(stmts)))
                result += self.wrap(Rewrite({loop.var: ZERO for loop in loops if loop not in kept}).body(leaves), kept)
        return tuple(result)

    def enter(self, stmt: Stmt, loops: Loops, conditions: tuple[Expr, ...]) -> Body:
        match stmt:
            case For() if bound_to(stmt, self.axes):
                return self.body(stmt.body, (*loops, stmt), conditions)
            case Block(definition):
                for buffer in definition.allocs:
                    if not self.has_own(buffer) and (copies := [loop.var for loop in self.needs(buffer, loops)]):
                        self.moves[buffer] = with_copies(buffer, copies), copies
                buffers = [self.moves.get(buffer, (buffer,))[0] for buffer in definition.allocs]
                return scope(buffers, self.body(definition.body, loops, conditions))
            case If(condition, body, orelse):
                parts = (condition,) if orelse else ops.conjuncts(condition)
                outer = self.staying(parts, stmt, loops, conditions)
                moved = [part for part in parts if part not in outer]
                if not written((stmt,)).isdisjoint(ops.loaded(*moved)):
                    raise Error(
                        "a condition on data that may differ between threads stands around thread loops or shared "
                        "buffers that change those data; store the condition in a buffer first, and test that"
                    )
                inner = (*conditions, *moved)
                if orelse and moved:
                    negated = (*conditions, ops.op("not", condition))
                    return self.body(body, loops, inner) + self.body(orelse, loops, negated)
                return branch(outer, self.body(body, loops, inner), self.body(orelse, loops, inner))
            case For() if trips_of(stmt).is_loaded:
                # A barrier would hide a guard that lies deeper in the nest, and the loop would run to its bound.
                guard = self.staying(entry_conditions(stmt.body), stmt, loops, conditions)
                own, body = guarded(self.body(stmt.body, loops, conditions))
                return in_loops([stmt], branch(dict.fromkeys([*guard, *own]), body))
        return map_bodies(stmt, lambda body: self.body(body, loops, conditions))


class _Virtual(_Inwards):
    axes = "vthread"

    def is_leaf(self, stmt: Stmt, loops: Loops) -> bool:
        if isinstance(stmt, Store):
            return True
        # An innermost loop along a row stays innermost, for it may become a vector.
        if not isinstance(stmt, For) or stmt.thread or loops_in(stmt.body) or allocated(stmt.body):
            return False
        stores = [store for store in walk(stmt.body) if isinstance(store, Store)]
        return all(store.indices and stmt.var in store.indices[-1].vars for store in stores)

    def body(self, body: Body, loops: Loops, conditions: tuple[Expr, ...]) -> Body:
        return flat_map(body, lambda stmt: super(_Virtual, self).body((stmt,), loops, conditions))

    def wrap(self, body: Body, loops: Loops) -> Body:
        return unrolled([loop.var for loop in loops], body)


class _Phases(_Inwards):
    axes = "threadIdx"

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.thread = Var("thread", prod(shape))
        self.coordinates = dict(zip(AXES, unravel(self.thread.index, shape) if prod(shape) > 1 else (ZERO,) * 3))

    def has_own(self, buffer: Buffer) -> bool:
        return buffer.scope == "local"

    def is_leaf(self, stmt: Stmt, loops: Loops) -> bool:
        alone = not loops or all(map(self.has_own, allocated((stmt,))))
        return alone and not ptx.calls((stmt,), ptx.COMBINE)

    def enter(self, stmt: Stmt, loops: Loops, conditions: tuple[Expr, ...]) -> Body:
        if ptx.is_call(stmt, ptx.COMBINE):  # All threads take part. What the others compute is never stored.
            return (stmt,)
        if bound_to(stmt, self.axes) and (again := [loop for loop in loops if loop.thread == stmt.thread]):
            if not written(stmt.body) <= uniform_buffers(again[0]):
                raise Error(
                    f"loop {stmt.var} is bound to {stmt.thread} inside loop {again[0].var}, whose threads each have "
                    "work of their own there; leave it serial, or move it out of that loop"
                )
            first = Rewrite({again[0].var: ZERO})
            loops, conditions = tuple(loop for loop in loops if loop not in again), first.guard(conditions)
            stmt = replace(stmt, body=first.body(stmt.body))
        return super().enter(stmt, loops, conditions)

    def wrap(self, body: Body, loops: Loops) -> Body:
        extents = {loop.thread: loop.extent for loop in loops}
        active = [ops.op("lt", place, extents.get(axis, 1)) for axis, place in self.coordinates.items()]
        values = Rewrite({loop.var: self.coordinates[loop.thread or ""] for loop in loops})
        return phase(self.thread, branch(active, values.body(body)))


def _changes_own_condition(stmt: Stmt) -> bool:
    """Whether this is a branch whose condition cannot be tested again further in."""
    return isinstance(stmt, If) and not written((stmt,)).isdisjoint(ops.loaded(stmt.condition))
