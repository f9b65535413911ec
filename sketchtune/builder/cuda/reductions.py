"""Reductions across threads. Each thread reduces its part of the axis, shuffles join a warp's results, and shared
memory joins the warps'. Any number of threads will do, along any axis.

    for k0 in range(8):                     for t in threads:
        for t in threads:                       partial = 0
            if k0 == t == 0: R = 0      ->      for k0 in range(8): partial += A[k0, t]
            R += A[k0, t]                       partial = combine(partial)
                                                if t == 0: R = 0; R += partial
"""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, accesses, condition_of
from sketchtune.analysis.dependence import carried
from sketchtune.analysis.image import injective_in
from sketchtune.analysis.launch import bound_to
from sketchtune.analysis.region import least
from sketchtune.analysis.stores import NestedStore, nested_stores
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import flat_map, in_loops, kernel_pass, map_children, phase
from sketchtune.builder.cuda.kernels import allocated, written
from sketchtune.builder.cuda.threads import AXES, BLOCK_SHAPE, THREAD
from sketchtune.builder.tree import map_loops, slack
from sketchtune.ir import dtypes, ops
from sketchtune.ir.edits import branch, scope
from sketchtune.ir.expr import Buffer, Expr, Extern, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.instructions import WARP
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For, Stmt, Store
from sketchtune.target import Target


class _Reduction(NamedTuple):
    """The stores with which a loop reduces into one buffer."""

    update: NestedStore
    operator: str
    term: Expr
    init: NestedStore | None
    reduced: set[Var]  # the loops, that one included, which do not move the element


@kernel_pass
def split_reductions(kernel: For, target: Target) -> For:
    return replace(kernel, body=flat_map(map_loops(kernel.body, _threads_outside), _split_all))


def _reduction(loop: For, buffer: Buffer) -> _Reduction | None:
    """The reduction into `buffer`, if the loops from this one inwards may run its updates in any order."""
    *inits, update = [site for site in nested_stores((loop,)) if site.store.buffer is buffer]
    found, indices = [access for access in accesses((loop,)) if access.buffer is buffer], update.store.indices
    moving = {var for index in indices for var in index.vars}
    reducer = stage.reducer(update.store)
    if not reducer or len(inits) > 1 or len(found) != len(inits) + 2 or moving & {MEMORY, loop.var}:
        return None
    variables = [inner.var for inner in update.loops]
    reduced = set(variables) - moving
    for init in inits:
        if (
            (init.loops, init.store.indices) != (update.loops, indices)
            or not _runs_first(found[0], variables, reduced)
            or written((loop,)).intersection(ops.loaded(init.store.value))
        ):
            return None
    return _Reduction(update, *reducer, inits[0] if inits else None, reduced)


def _runs_first(init: Access, loops: list[Var], reduced: set[Var]) -> bool:
    """Whether this is a write that reaches each element once at most, and then where all `reduced` loops are at 0."""
    zeros = [fact for fact in init.facts if -fact in init.facts]
    bounds = tuple(fact for fact in init.facts if fact not in zeros)

    def holds(outer: set[Var]) -> bool:
        at_start = Rewrite(dict.fromkeys(reduced | outer, ZERO)).indices(init.facts)
        is_once = injective_in((*init.indices, *zeros), bounds, [*outer, *loops]) == {*outer, *loops}
        return is_once and all(least(fact, init.facts) >= 0 for fact in at_start)

    # Loops further out may be parts of the same reduction axes.
    further = {var for zero in zeros for var in zero.vars}.difference(loops, *(index.vars for index in init.indices))
    return init.write and init.certain and (holds(set()) or holds(further))


def _threads_outside(loop: For) -> Body:
    """Move a serial reduction loop inside the thread loops that it holds, so that they join their results only once."""
    threads: list[For] = []
    body = loop.body
    while len(body) == 1 and bound_to(body[0], "threadIdx"):
        threads, body = [*threads, body[0]], body[0].body
    results = written(body).difference(allocated(body))
    if loop.thread or not threads or not all(_reduction(loop, buffer) for buffer in results):
        return (loop,)
    return in_loops([*threads, loop], body)


def _split_all(stmt: Stmt) -> Body:
    if bound_to(stmt, "threadIdx"):
        for buffer in carried(stmt):
            if reduction := _reduction(stmt, buffer):
                stmt = _split(stmt, reduction)
    return map_children(stmt, _split_all)


def _split(loop: For, reduction: _Reduction) -> For:
    """Give each thread a partial result. If some would not reach the join, the loop stays as it is, to be refused."""
    update, operator, term, init, reduced = reduction
    store, result = update.store, Load(update.store.buffer, update.store.indices)
    threads = [inner for inner in update.loops if inner.var in reduced and bound_to(inner, "threadIdx")]
    # A partial result lasts for one iteration of the innermost loop that is not merely a serial reduction loop.
    holder = next(inner for inner in reversed(update.loops) if inner.thread or inner.var not in reduced)
    inside = next(site for site in nested_stores((holder,)) if site.store is store)
    around = update.conditions[: len(update.conditions) - len(inside.conditions)]
    if any(ops.variables(condition) & {MEMORY, *(thread.var for thread in threads)} for condition in around):
        return loop

    partial = Load(Buffer(f"{store.buffer.name}_partial", (), dtypes.widened(store.buffer.dtype), "local"), ())

    def gather(stmt: Stmt) -> Body:
        if stmt is store:
            return (_assign(partial, ops.op(operator, partial, ops.widened(term))),)
        return () if init and stmt is init.store else map_children(stmt, gather)

    joins = [
        _assign(partial, Extern(ptx.COMBINE, (operator, partial, each.thread or "", Index(each.extent)), partial.dtype))
        for each in threads
    ]
    gone = {inner.var for inner in (*threads, *inside.loops[1:])}
    facts = [fact for fact in map(slack, update.conditions) if fact is not None and fact.vars.isdisjoint(gone)]
    edges = [edge for i, extent in zip(store.indices, store.buffer.shape) for edge in (i, extent - 1 - i)]
    facts += [edge for edge in edges if least(edge, tuple(facts)) < 0]
    finish: Body = branch(map(condition_of, facts), (_assign(result, ops.op(operator, result, partial)),))
    if init:
        finish = branch(map(Rewrite(dict.fromkeys(gone, ZERO)).expr, init.conditions), (init.store,)) + finish
    start = _assign(partial, stage.identity(operator, partial.dtype))
    by_first = branch((ops.op("eq", each.var.index, 0) for each in threads), finish)
    body = (start, *flat_map(holder.body, gather), *joins, *by_first)

    def with_partial(inner: For) -> Body:
        return (replace(inner, body=scope([partial.buffer], body)) if inner.var is holder.var else inner,)

    (new,) = map_loops((loop,), with_partial)
    assert isinstance(new, For)
    return new


@kernel_pass
def exchange_partials(kernel: For, target: Target) -> For:
    """Write out each `combine`, now that the block's shape is known. The first thread of a group gets the result."""

    def visit(stmt: Stmt) -> Body:
        match stmt:
            case Store(value=Extern(ptx.COMBINE, (str(operator), Load() as partial, str(axis), Index() as count))):
                extent, *faster = kernel.attrs[BLOCK_SHAPE][AXES.index(axis) :]
                group = _Group(kernel.attrs[THREAD], prod(faster), extent, count.const)
                return _within_warps(group, operator, partial) + _across_warps(group, operator, partial)
        return map_children(stmt, visit)

    return replace(kernel, body=flat_map(kernel.body, visit))


class _Group(NamedTuple):
    """The threads that join their values: the first `size` along an axis."""

    thread: Var
    stride: int  # between neighbours along the axis
    extent: int  # of the axis
    size: int

    @property
    def member(self) -> Index:
        return self.thread.index // self.stride % self.extent

    @property
    def straddles(self) -> bool:
        """Whether some group lies in more than one warp."""
        firsts = (t for t in range(self.thread.extent) if t // self.stride % self.extent == 0)
        return any(t // WARP != (t + (self.size - 1) * self.stride) // WARP for t in firsts)


def _within_warps(group: _Group, operator: str, partial: Load) -> Body:
    """Shuffle until each thread has joined the values of its group from itself to the end of its warp."""
    other = Load(Buffer("other", (), partial.dtype, "local"), ())
    steps: list[Stmt] = []
    step = 1
    while step < group.size and (distance := step * group.stride) < WARP:
        shuffled = Extern(ptx.SHUFFLE, (partial, Index(distance), Index(group.thread.extent)), partial.dtype)
        exists = [ops.op("lt", group.member + step, group.size)]
        exists += [ops.op("lt", group.thread.index % WARP + distance, WARP)] * group.straddles
        steps += [_assign(other, shuffled), *branch(exists, (_assign(partial, ops.op(operator, partial, other)),))]
        step *= 2
    return phase(group.thread, scope([other.buffer], tuple(steps)))


def _across_warps(group: _Group, operator: str, partial: Load) -> Body:
    """A group's first thread in each warp leaves its value in shared memory, and the very first collects them."""
    if not group.straddles:
        return ()
    me, stride = group.thread.index, group.stride
    heads = min(stride, WARP)
    scratch = Buffer("partials", (-(-group.thread.extent // WARP), heads), partial.dtype, "shared")
    leave = branch([ops.op("lt", me % WARP, heads)], (Store(scratch, (me // WARP, me % WARP), partial),))
    if stride >= WARP:
        later = Var("later", group.size - 1)
        head = me + (later.index + 1) * stride
        place = head // WARP, head % WARP
    else:
        later = Var("later", -(-(group.size - 1) * stride // WARP))
        row = me // WARP + 1 + later.index
        place = row, (me - row * WARP) % stride
        head = row * WARP + place[1]
    join = _assign(partial, ops.op(operator, partial, Load(scratch, place)))
    each = For(later, branch([ops.op("lt", head - me, group.size * stride)], (join,)), "unroll")
    collect = branch([ops.op("eq", group.member, 0)], (each,))
    return scope([scratch], phase(group.thread, leave) + phase(group.thread, collect))


def _assign(place: Load, value: Expr) -> Store:
    return Store(place.buffer, place.indices, ops.cast(value, place.dtype))
