"""Move consecutive elements in one access of up to 16 bytes, where their offset is provably a multiple of that.

    for i in range(4):                      load_vector<4>(lanes, A[t * 4])
        B[t * 4 + i] = A[t * 4 + i] + 1 ->  for i in unroll(4): results[i] = lanes[i] + 1
                                            store_vector<4>(B[t * 4], results)

Any innermost loop with independent iterations is taken, whether or not the schedule asked: no result changes. In the
fetch of a pipeline, a plain copy from global to shared memory becomes `cp.async`, at any width from four bytes.
"""

from dataclasses import replace

from sketchtune.analysis.access import condition_of
from sketchtune.analysis.dependence import carried
from sketchtune.analysis.launch import bound_to
from sketchtune.analysis.region import span
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import flat_map, map_children, unrolled
from sketchtune.builder.cuda.pipeline import ASYNCHRONOUS
from sketchtune.builder.tree import Restate, slack, with_body
from sketchtune.ir import dtypes, ops
from sketchtune.ir.edits import branch, guarded, scope
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite, substitute
from sketchtune.ir.stmt import Body, For, If, Stmt, Store
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

LEAST_ASYNCHRONOUS_BYTES = 4  # cp.async moves 4, 8 or 16


def vectorize(func: PrimFunc, target: Target) -> PrimFunc:
    def visit(stmt: Stmt, asynchronous: bool = False) -> Body:
        if bound_to(stmt, ""):
            asynchronous = stmt.attrs.get(ASYNCHRONOUS, False)
        elif isinstance(stmt, For) and (vectors := _in_vectors(stmt, target.vector_bytes, asynchronous)):
            return vectors
        elif isinstance(stmt, Store) and asynchronous:
            return _Vector(Var("lane", 1), target.vector_bytes, True).store(stmt)
        return map_children(stmt, lambda child: visit(child, asynchronous))

    return with_body(func, flat_map(func.root.body, visit))


def _in_vectors(loop: For, most_bytes: int, asynchronous: bool) -> Body:
    """The loop with the vector width that saves the most accesses; empty if no width saves any."""
    conditions, body = guarded(loop.body)
    if len(body) != 1 or not isinstance(store := body[0], Store):
        return ()
    buffers = [store.buffer, *(e.buffer for e in ops.subexpressions(store.value) if isinstance(e, Load))]
    # The compiler joins accesses to shared memory by itself, since it knows where that starts.
    wanted = loop.kind == "vectorized" or any(buffer.scope == "global" for buffer in buffers)
    if not wanted or any(MEMORY in ops.variables(condition) for condition in conditions) or carried(loop):
        return ()
    best: tuple[float, Body] = 0, ()
    width = most_bytes // min(buffer.itemsize for buffer in buffers)
    while width > 1:
        if loop.extent % width == 0:
            outer, lane = Var(loop.var.name, loop.extent // width), Var("lane", width)
            position = (outer.index * width if outer.extent > 1 else ZERO) + lane.index
            vector = _Vector(lane, most_bytes, asynchronous)
            moved = vector.body(Rewrite({loop.var: position}).body(loop.body))
            if (saved := vector.joined * (1 - 1 / width)) > best[0]:
                kind = "unroll" if loop.kind == "vectorized" else loop.kind
                best = saved, (replace(loop, var=outer, body=moved, kind=kind),) if outer.extent > 1 else moved
        width //= 2
    return best[1]


class _Vector:
    """Rewrites one store so that it runs for all values of `lane` at once."""

    def __init__(self, lane: Var, most_bytes: int, asynchronous: bool) -> None:
        self.lane, self.most_bytes, self.asynchronous = lane, most_bytes, asynchronous
        self.joined = 0  # how many accesses have become vectors

    def body(self, body: Body) -> Body:
        conditions, inner = guarded(Restate(self._alike).body(body))
        if not inner:
            return ()
        (store,) = inner
        assert isinstance(store, Store)
        varying = [condition for condition in conditions if self.lane in ops.variables(condition)]
        rooms = [room for room in map(slack, varying) if room is not None]
        if len(rooms) < len(varying):
            return ()
        all_pass = [condition_of(span(room, {self.lane})[0]) for room in rooms]
        if ops.all_of(all_pass) == ops.FALSE:
            return ()
        either = branch(all_pass, self.store(store), unrolled([self.lane], branch(varying, inner)) if varying else ())
        return branch((condition for condition in conditions if condition not in varying), either)

    def store(self, store: Store) -> Body:
        value = store.value
        if isinstance(value, Op) and value.name in ops.CHOICES and self._splits(value.args[0]):
            then, otherwise = (self.store(replace(store, value=side)) for side in value.args[1:])
            return (If(value.args[0], then, otherwise),)
        target, width = self._start(Load(store.buffer, store.indices)), Index(self.lane.extent)
        if self.asynchronous and target and isinstance(value, Load) and (source := self._start(value)):
            size = self.lane.extent * dtypes.itemsize(value.dtype)
            if source.buffer.scope == "global" and source.buffer.shape != (1,) and size >= LEAST_ASYNCHRONOUS_BYTES:
                self.joined += 2
                return (ptx.call(ptx.COPY_ASYNC, width, target, source),)
        if self.lane.extent == 1:
            return (store,)
        starts = {load: start for load in _certain_loads(value) if (start := self._start(load))}
        staged = {load: self._registers(load.buffer) for load in starts}
        before = [ptx.call(ptx.LOAD_VECTOR, width, Load(staged[load], (ZERO,)), at) for load, at in starts.items()]
        lane = (self.lane.index,)
        value = Rewrite(on_load=lambda load: Load(staged[load], lane) if load in staged else load).expr(value)
        self.joined += len(starts) + bool(target)
        if not target:
            return scope(staged.values(), (*before, *unrolled([self.lane], (replace(store, value=value),))))
        results = self._registers(store.buffer)
        compute = unrolled([self.lane], (Store(results, lane, value),))
        after = ptx.call(ptx.STORE_VECTOR, width, target, Load(results, (ZERO,)))
        return scope((*staged.values(), results), (*before, *compute, after))

    def _splits(self, condition: Expr) -> bool:
        return ops.variables(condition).isdisjoint((self.lane, MEMORY))

    def _alike(self, room: Index) -> Index:
        """The same inequality without the lane, if no vector straddles its edge."""
        coarse = room // self.lane.extent
        return coarse if self.lane in room.vars and self.lane not in coarse.vars else room

    def _start(self, load: Load) -> Load | None:
        """The first element, if the lanes' elements follow it in memory and it is aligned."""
        (index,), width = load.indices, self.lane.extent
        start = substitute(index, {self.lane: ZERO})
        residue = start % width
        dense = width == 1 or index - start == self.lane.index
        fits = load.buffer.scope != "local" and width * dtypes.itemsize(load.dtype) <= self.most_bytes
        return Load(load.buffer, (start,)) if fits and dense and residue.lo == residue.hi == 0 else None

    def _registers(self, buffer: Buffer) -> Buffer:
        return Buffer(f"{buffer.name}_lanes", (self.lane.extent,), buffer.dtype, "local")


def _certain_loads(expr: Expr) -> list[Load]:
    """The loads that no condition within `expr` guards."""
    if not isinstance(expr, Op):
        return [expr] if isinstance(expr, Load) else []
    args = expr.args[:1] if expr.name in (*ops.CHOICES, "and", "or") else expr.args
    return [load for arg in args for load in _certain_loads(arg)]
