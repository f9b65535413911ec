"""A primitive that writes attention as one kernel on tensor cores, with a running softmax in registers.

    for blockIdx.x, threadIdx.y:                    a tile of rows; a warp or a warpgroup for each part of it
        Q = ...; mixed = total = 0                  fragments
        for each chunk of keys that the mask leaves:                pipelined
            K_shared, V_shared = ...                by all threads in vectors, or by TMA
            scores = f(Q K)                         with the mask only if its edge crosses the tile
            peak = max(top, scores); scale = exp(top - peak); top = peak
            weights = exp(scores - top)
            total = total * scale + sum(weights); mixed = mixed * scale + weights V
        out = g(mixed, total)

If the keys are split into parts, each part has blocks of its own, and a second kernel merges them in order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import e, inf, log2, prod
from typing import NamedTuple

from sketchtune.analysis import launch, lengths
from sketchtune.analysis.access import accesses, condition_of, facts_of
from sketchtune.analysis.boxes import BOX_ALIGNMENT, without_padding
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.region import span
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import INSTRUCTION
from sketchtune.ir.edits import branch, scope
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Index, Var, unravel, value_of
from sketchtune.ir.instructions import (
    MATRIX_A,
    MATRIX_B,
    SUMS,
    WARP,
    WARPGROUP,
    WARPGROUP_A,
    WARPGROUP_COLUMNS,
    WARPGROUP_SUMS,
    instruction_for,
)
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Store, nest
from sketchtune.ir.trips import loads_in_bounds, trips_of
from sketchtune.schedule.primitives.attention import MIXED, SCORE, SIGNIFICAND_BITS, TOTAL, Attention, attention_at
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.primitives.formulas import size

STEP = 16  # the depth of one instruction on half floats, and the rows and columns of one `mma`
KEYS = (32, 64, 128)  # in a chunk; a longer sum would have to be added in blocks
# Weights are scaled by 2 to this power before they become float16, which has no small numbers. The largest then fits.
FLOAT16_SHIFT = 14
MERGE_THREADS = 128


class Method(NamedTuple):
    """An instruction, and how the keys and values reach it."""

    lanes: int
    by_tma: bool

    @property
    def rows(self) -> int:
        return self.lanes // WARP * STEP

    def padded(self, columns: int) -> int:
        return columns + -columns % (STEP if self.lanes == WARP else WARPGROUP_COLUMNS[0])


METHODS = {"mma": Method(WARP, False), "wgmma": Method(WARPGROUP, False), "wgmma_tma": Method(WARPGROUP, True)}


class AttentionTiling(NamedTuple):
    warps: int  # or warpgroups, in a block
    tiles: int  # instructions of each, one below the other
    keys: int
    stages: int
    parts: int


def pieces_of(found: Attention) -> int:
    """How many half floats a weight is the sum of. One is enough if the program itself rounds that coarsely."""
    return -(-found.bits // SIGNIFICAND_BITS[found.v.dtype])


def runs_along(operand: Expr, var: Var) -> bool:
    """Whether an axis of an operand steps through its memory."""
    source = without_padding(operand)[0]
    return isinstance(source, Load) and var in source.indices[-1].vars


def fuse_attention(at: Cursor, method: str, tiling: AttentionTiling) -> Block:
    if method not in METHODS or min(tiling) < 1 or tiling.keys not in KEYS:
        raise at.refusal(f"needs a method of {', '.join(METHODS)}, keys among {KEYS}, and other numbers from 1 up")
    found, root = attention_at(at), at.root.definition
    flow = dataflow(root)
    writer = _Writer(found, METHODS[method], tiling, lambda buffer: not flow.writers(buffer))
    body = (*found.before, *writer.kernels(), *found.after)
    used = {access.buffer for access in accesses(body)}
    return Block(replace(root, body=body, allocs=tuple(b for b in (*root.allocs, *writer.partials) if b in used)))


class _Writer:
    def __init__(self, found: Attention, method: Method, tiling: AttentionTiling, is_given: lengths.IsGiven) -> None:
        self.found, self.method, self.tiling, self.is_given = found, method, tiling, is_given
        self.height, self.row_count = tiling.tiles * method.rows, size(found.rows)
        self.depth, self.width = found.depth.extent + -found.depth.extent % STEP, method.padded(found.column.extent)
        extents = (*(var.extent for var in found.batch), -(-self.row_count // (tiling.warps * self.height)))
        self.block, self.warp = Var("block", size(found.batch) * extents[-1] * tiling.parts), Var("warp", tiling.warps)
        *self.batch, row_tile, self.part = unravel(value_of(self.block), (*extents, tiling.parts))
        self.first_row = (row_tile * tiling.warps + value_of(self.warp)) * self.height
        # Parts take the chunks in turns, so that each gets its share of any length.
        self.chunk = Var("chunk", -(-found.key.extent // (tiling.keys * tiling.parts)))
        self.first_key = (value_of(self.chunk) * tiling.parts + self.part) * tiling.keys
        self.by_tma = method.by_tma and self.chunk.extent > 1  # A single chunk has no loop for TMA to feed.
        self.shift = FLOAT16_SHIFT * (found.v.dtype == "float16" and not found.has_rounded_weights)

        self.operands, self.sums = (MATRIX_A, SUMS) if method.lanes == WARP else (WARPGROUP_A, WARPGROUP_SUMS)
        self.queries = Buffer("queries", (self.height, self.depth), found.q.dtype, self.operands)
        self.mixed = self.fragment("mixed", self.width)
        self.top, self.total = self.fragment("top"), self.fragment("total")
        rows = size(found.batch), self.row_count, tiling.parts
        shapes = {"top": rows, "total": rows, "mixed": (*rows, found.column.extent)}
        self.partials = [Buffer(f"{name}_parts", shape) for name, shape in shapes.items()]

    def fragment(self, name: str, *columns: int) -> Buffer:
        return Buffer(name, (self.height, *columns), "float32", self.sums)

    def kernels(self) -> Body:
        floor = max(self.found.floor, float(dtypes.finfo("float32").min))  # so that masked scores have weights of 0
        start = (
            *_fill(self.queries, lambda i, c: self.operand(self.found.q, row=i, depth=c)),
            *_fill(self.mixed, lambda i, d: 0),
            *_fill(self.total, lambda i: 0),
            *_fill(self.top, lambda i: floor),
        )
        attrs = {launch.PIPELINE_STAGES: self.tiling.stages} | ({launch.TMA_LOADS: 1} if self.by_tma else {})
        loop = For(self.chunk, branch(self.has_live_keys(), self.one_chunk()), attrs=attrs)
        allocs, end = (self.queries, self.mixed, self.top, self.total), self.finish()
        work = Definition("attention", (), (*start, loop, *end), allocs=allocs, attrs={launch.DYNAMIC_SHARED: 1})
        warps = _bound(self.warp, "threadIdx.y", (Block(work),))
        kernel = For(self.block, warps, "thread_binding", "blockIdx.x", {launch.RESIDENT_BLOCKS: 1})
        return kernel, *(self.merge() if self.tiling.parts > 1 else ())

    def place(self, **within: Index) -> tuple[Rewrite, list[Expr]]:
        """The program's axes at a place in this warp's tile, and the conditions that the place is no padding."""
        found, starts = self.found, {"row": self.first_row, "key": self.first_key}
        values, inside = dict(zip(found.batch, self.batch)), []
        for name, offset in within.items():
            position, axes = starts.get(name, ZERO) + offset, found.rows if name == "row" else [getattr(found, name)]
            values |= zip(axes, unravel(position, tuple(var.extent for var in axes)))
            inside.append(ops.op("lt", position, size(axes)))
        return Rewrite(values), inside

    def operand(self, expr: Expr, **within: Index) -> Expr:
        at, inside = self.place(**within)
        return ops.op("if_then_else", ops.all_of(inside), at.expr(expr), 0)

    def mask_facts(self) -> Iterator[tuple[Index, Index, Index]]:
        """Yield each fact of the mask over the program's axes, and its least and greatest value in a block's tile."""
        row, key = Var("row", self.height), Var("key", self.tiling.keys)
        at, inner = self.place(row=row.index, key=key.index)[0], {self.warp, row, key}
        for fact in (self.found.key.hi - self.found.key.index, *facts_of(self.found.mask, is_given=self.is_given)[0]):
            length = lengths.length_in(own := at.index(fact))
            if length.vars.isdisjoint((*inner, self.chunk)) and loads_in_bounds(own):
                least, count = span(own - length, inner)
                yield fact, least + length, least + length + count - 1

    def has_live_keys(self) -> Iterator[Expr]:
        """The bounds of the run of chunks that the mask leaves."""
        for _, _, greatest in self.mask_facts():
            trips = trips_of(For(self.chunk, (If(condition := condition_of(greatest), ()),)))
            if trips.starts or trips.stops:
                yield condition

    def one_chunk(self) -> Body:
        found, keys = self.found, self.tiling.keys
        k = Buffer("keys", (self.depth, keys), found.k.dtype, "shared")
        v = Buffer("values", (keys, self.width), found.v.dtype, "shared")
        scores, peak, scale, added = self.fragment("scores", keys), *map(self.fragment, ("peak", "scale", "added"))
        weights = Buffer("weights", (self.height, keys), found.v.dtype, self.operands)
        top, total, mixed = self.top, self.total, self.mixed

        def weight(i: Index, j: Index) -> Expr:
            own = self.power(ops.op("sub", Load(scores, (i, j)), Load(top, (i,))), self.shift)
            at, inside = self.place(row=i, key=j)
            counted = [*(inside if ops.loaded(found.counted) else ()), at.expr(found.counted)]
            return ops.op("if_then_else", ops.all_of(counted), own, 0)

        body = [
            *_fill(scores, lambda i, j: 0),
            *self.product(scores, self.queries, k),
            *self.masked(scores),
            *_fill(peak, lambda i: Load(top, (i,))),
            *_reduce(peak, "max", scores),
            *_fill(scale, lambda i: self.power(ops.op("sub", Load(top, (i,)), Load(peak, (i,))))),
            *_fill(top, lambda i: Load(peak, (i,))),
            *_fill(scores, weight),
            *_fill(added, lambda i: 0),
            *_reduce(added, "add", scores),
            *_fill(total, lambda i: ops.op("add", _scaled(total, scale, i), Load(added, (i,)))),
            *_fill(mixed, lambda i, d: _scaled(mixed, scale, i, d)),
        ]
        for piece in range(pieces_of(found)):
            body += _fill(scores, lambda *i: ops.op("sub", Load(scores, i), Load(weights, i))) if piece else ()
            body += (*_fill(weights, lambda *i: Load(scores, i)), *self.product(mixed, weights, v))
        fetches = (
            *self.fetch(k, lambda c, j: self.operand(found.k, depth=c, key=j), runs_along(found.k, found.depth)),
            *self.fetch(v, lambda j, d: self.operand(found.v, key=j, column=d), runs_along(found.v, found.key)),
        )
        return scope((k, v), (*fetches, *scope((scores, peak, scale, added, weights), tuple(body))))

    def power(self, gap: Expr, shift: int = 0) -> Expr:
        """`exp(rate * gap) * 2 ** shift`, in the form that a GPU has an instruction for."""
        exponent = ops.op("mul", gap, self.found.rate * log2(e))
        return ops.op("pow", 2.0, ops.op("add", exponent, float(shift)) if shift else exponent)

    def masked(self, scores: Buffer) -> Body:
        """Turn the products into x. A tile that lies within the mask takes a copy of that code without its tests."""
        static = {fact: least for fact, least, _ in self.mask_facts() if MEMORY not in fact.vars and least.hi >= 0}

        def x(i: Index, j: Index, is_whole: bool) -> Expr:
            at, (in_rows, in_keys) = self.place(row=i, key=j)
            own = _assuming(set(static), self.found.x) if is_whole else self.found.x
            inside = [in_rows] * (len(ops.loaded(own)) > 1)  # Of a row that is padding, only the loads can do harm.
            inside += [in_keys] * (not is_whole or self.found.key.hi - self.found.key.index not in static)
            value = Rewrite(at.values, on_load=lambda load: Load(scores, (i, j)) if load == SCORE else load).expr(own)
            return ops.op("if_then_else", ops.all_of(inside), value, -inf)

        whole, cut = (_fill(scores, lambda i, j, side=side: x(i, j, side)) for side in (True, False))
        return branch(map(condition_of, static.values()), whole, cut)

    def fetch(self, tile: Buffer, element: Callable[[Index, Index], Expr], is_turned: bool) -> Body:
        """Fill a tile in the direction of its source's memory."""
        step = -1 if is_turned else 1
        if self.by_tma:
            loops = [Var(name, extent) for name, extent in zip(("line", "place"), tile.shape[::step])]
            row, column = (var.index for var in loops[::step])
            return nest(loops, (Store(tile, (row, column), element(row, column)),))
        vector = Var("vector", BOX_ALIGNMENT // tile.itemsize)
        warp, lane, count = Var("warp", self.tiling.warps), Var("lane", self.method.lanes), prod(tile.shape)
        turn = Var("turn", -(-count // (warp.extent * lane.extent * vector.extent)))
        position = ((value_of(turn) * warp.extent + value_of(warp)) * lane.extent + lane.index) * vector.extent
        position += vector.index
        row, column = unravel(position, tile.shape[::step])[::step]
        copy = branch([ops.op("lt", position, count)], (Store(tile, (row, column), element(row, column)),))
        threads = _bound(warp, "threadIdx.y", _bound(lane, "threadIdx.x", (For(vector, copy, "vectorized"),)))
        return (For(turn, threads, "unroll"),)

    def product(self, c: Buffer, a: Buffer, b: Buffer) -> Body:
        """`c += a b`, for two fragments and a shared tile."""
        is_mma, rows = self.method.lanes == WARP, self.method.rows
        columns = STEP if is_mma else max(n for n in WARPGROUP_COLUMNS if b.shape[1] % n == 0)
        step, right = Var("step", b.shape[0] // STEP), Var("right", b.shape[1] // columns)
        down, m, n, k = Var("down", self.tiling.tiles), Var("m", rows), Var("n", columns), Var("k", STEP)
        row, depth, left = value_of(down) * rows + m.index, value_of(step) * STEP, value_of(right) * columns
        held = Buffer(f"{b.name}_held", (STEP, STEP), b.dtype, MATRIX_B)
        second = Load(held, (k.index, n.index)) if is_mma else Load(b, (depth + k.index, left + n.index))
        factors = (ops.cast(factor, c.dtype) for factor in (Load(a, (row, depth + k.index)), second))
        sums = Load(c, (row, left + n.index))
        update = Store(c, sums.indices, ops.op("add", sums, ops.op("mul", *factors)))
        attrs = {INSTRUCTION: instruction_for(a.dtype, a.scope, columns)}
        body: Body = (For(down, (For(m, nest([n, k], (update,)), attrs=attrs),), "unroll"),)
        if is_mma:
            body = scope([held], (*_fill(held, lambda i, j: Load(b, (depth + i, left + j))), *body))
        return (For(step, (For(right, body, "unroll"),), "unroll"),)

    def result(self, at: Rewrite, mixed: Expr, total: Expr) -> Body:
        sums = {MIXED: mixed, TOTAL: total}
        sums = {name: ops.op("mul", each, 2.0**-self.shift) if self.shift else each for name, each in sums.items()}
        value = Rewrite(at.values, on_load=lambda load: sums.get(load, load)).expr(self.found.result)
        return (Store(self.found.output.buffer, at.indices(self.found.output.indices), value),)

    def finish(self) -> Body:
        """Write the result, or this part's state."""
        i, d = Var("i", self.height), Var("d", self.width)
        (at, inside), mixed = self.place(row=i.index, column=d.index), Load(self.mixed, (i.index, d.index))
        if self.tiling.parts == 1:
            return nest([i, d], branch(inside, self.result(at, mixed, Load(self.total, (i.index,)))))
        group = value_of(self.block) // (self.block.extent // size(self.found.batch))
        store = Store(self.partials[2], (group, self.first_row + i.index, self.part, d.index), mixed)
        body = nest([i, d], branch(inside, (store,)))
        for partial, own in zip(self.partials, (self.top, self.total)):
            row = Var("i", self.height)
            store = Store(partial, (group, self.first_row + row.index, self.part), Load(own, (row.index,)))
            body += nest([row], branch(self.place(row=row.index)[1], (store,)))
        return body

    def merge(self) -> Body:
        """A kernel in which each thread joins the parts of one element of the result."""
        found, (tops, totals, mixes) = self.found, self.partials
        shape = size(found.batch), self.row_count, found.column.extent
        count = shape[0] * shape[1] * shape[2]
        block, thread = Var("block", -(-count // MERGE_THREADS)), Var("thread", MERGE_THREADS)
        group, row, column = unravel(position := value_of(block) * MERGE_THREADS + thread.index, shape)
        values = {found.column: column}
        for axes, index in (found.batch, group), (found.rows, row):
            values |= zip(axes, unravel(index, tuple(var.extent for var in axes)))
        state = top, total, mixed = [Load(Buffer(name, (), scope="local"), ()) for name in ("top", "total", "mixed")]
        first, part = Var("part", self.tiling.parts), Var("part", self.tiling.parts)
        own = group, row, part.index
        scale = self.power(ops.op("sub", Load(tops, own), top))
        terms = (total, Load(totals, own)), (mixed, Load(mixes, (*own, column)))
        body = (
            *(_assign(place, start) for place, start in zip(state, (-inf, 0, 0))),
            For(first, (_assign(top, ops.op("max", top, Load(tops, (group, row, first.index)))),)),
            For(part, tuple(_assign(sum_, ops.op("add", sum_, ops.op("mul", term, scale))) for sum_, term in terms)),
            *self.result(Rewrite(values), mixed, total),
        )
        work = Definition("attention_merge", (), body, allocs=tuple(place.buffer for place in state))
        guarded = Block(work, guard=ops.conjuncts(ops.op("lt", position, count)))
        return _bound(block, "blockIdx.x", _bound(thread, "threadIdx.x", (guarded,)))


def _bound(var: Var, axis: str, body: Body) -> Body:
    return (For(var, body, "thread_binding", axis),)


def _assign(place: Load, value: ops.Operand) -> Store:
    return Store(place.buffer, place.indices, ops.cast(value, place.dtype))


def _loops_over(buffer: Buffer) -> Sequence[Var]:
    return [Var(name, extent) for name, extent in zip("ij", buffer.shape)]


def _fill(buffer: Buffer, value: Callable[..., ops.Operand]) -> Body:
    loops = _loops_over(buffer)
    indices = tuple(var.index for var in loops)
    return nest(loops, (_assign(Load(buffer, indices), value(*indices)),))


def _reduce(rows: Buffer, operator: str, matrix: Buffer) -> Body:
    i, j = _loops_over(matrix)
    running = Load(rows, (i.index,))
    return nest([i, j], (_assign(running, ops.op(operator, running, Load(matrix, (i.index, j.index)))),))


def _scaled(buffer: Buffer, scale: Buffer, *indices: Index) -> Expr:
    return ops.op("mul", Load(buffer, indices), Load(scale, indices[:1]))


def _assuming(facts: set[Index], expr: Expr) -> Expr:
    """Simplify an expression for where these facts hold."""
    if not isinstance(expr, Op):
        return expr
    for holds in (True, False) if expr.name in ops.COMPARISONS else ():
        own, complete = facts_of(expr, holds)
        if complete and facts.issuperset(own):
            return ops.const(holds, "bool")
    args = [_assuming(facts, arg) for arg in expr.args]
    return ops.cast(args[0], expr.dtype) if expr.name == "cast" else ops.op(expr.name, *args)
