"""Primitives that spare a histogram scalar work. A core makes about one update a cycle, and none in vectors."""

from dataclasses import replace
from functools import partial, reduce

from sketchtune.analysis.access import Facts, condition_of, own_accesses
from sketchtune.analysis.dependence import written_in
from sketchtune.analysis.scatters import Count, cannot_fail, count_in
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import UNLIKELY
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Body, Definition, For, If, Stmt, Store, nest
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind
from sketchtune.schedule.primitives.formulas import Formula, used
from sketchtune.schedule.primitives.moving import guard_of

MAX_BINS = 256  # the table of their pairs then has 64 KiB
WRAP = 256  # the count at which a byte of that table starts again


def count_in_pairs(at: Cursor) -> tuple[Block, list[Block]]:
    """for i in range(n):        for i in range(n // 2):
        H[X[i]] += 1      ->      a, b = X[2 * i + 1], X[2 * i]
                                  pairs[a, b] += 1
                                  if pairs[a, b] == 0: H[a] += 256; H[b] += 256
                              for b: H[b] += sum(pairs[b, :]) + sum(pairs[:, b])

    The table has a byte for each pair, so that most of it stays in L1. Returns the block that counts, and those that
    add up the table's rows and its columns.
    """  # fmt: skip
    count = count_in(at.loop)
    if count is None or not 0 < count.bins <= MAX_BINS:
        raise at.refusal(
            f"does not hold just one block that adds a whole constant to one of up to {MAX_BINS} bins, under no "
            "condition on data"
        )
    name, dtype = count.element.buffer.name, count.element.dtype
    # The table has the name of the bins, since the error for a label that is out of range names the buffer.
    table, high, low = Buffer(name, (count.bins**2,), "uint8"), Var("high", count.bins), Var("low", count.bins)
    entry = Load(table, (high.index * count.bins + low.index,))
    clear = Formula(entry, (high, low), ops.const(0, "uint8"), origin=Definition(f"{name}_pairs_clear", (), ()))
    rows = Formula.of_new(f"{name}_rows", [high], ops.cast(entry, dtype), [low], "add")
    columns = Formula.of_new(f"{name}_columns", [low], ops.cast(entry, dtype), [high], "add")
    total = count.adding(low.index, ops.op("add", Load(rows.buffer, (low.index,)), columns.output))
    inside = [end for index, extent in zip(total.indices, total.buffer.shape) for end in (index, extent - 1 - index)]
    nests = (
        clear.as_stage(),
        _pairs(count, table),
        *_unpaired(count),
        rows.as_stage(),
        columns.as_stage([high, low]),
        _as_block(f"{name}_total", [Axis(low)], guard_of(inside), (total,)),
    )
    made = [Cursor((stmt,)).innermost.block for stmt in (nests[1], nests[-3], nests[-2])]
    return reallocate(refind(at.replace(*nests), at.scope), add=(table, rows.buffer, columns.buffer)), made


def _pairs(count: Count, table: Buffer) -> Stmt:
    side, pair = Var("side", 2), Var("pair", -(-count.var.extent // 2))
    labels = [Rewrite({count.var: pair.index * 2 + n}).index(count.label) for n in (0, 1)]
    low, high = (ops.cast(ops.op("in_range", label, count.bins), "int32") for label in labels)
    # As one number and not as a sum of indices, two neighbouring bytes take one load.
    code = ops.index(ops.op("add", ops.op("mul", high, count.bins), low))
    entry = Load(table, (code,))
    label = ops.index(ops.op("select", ops.op("eq", side.index, 0), code % count.bins, code // count.bins))
    carry = For(side, (count.adding(label, ops.const(WRAP, count.element.dtype)),), "unroll", attrs={UNLIKELY: 1})
    body = Store(table, (code,), ops.op("add", entry, 1)), If(ops.op("eq", entry, 0), (carry,))
    guard = guard_of([fact for n in (0, 1) for fact in _counts(count, pair.index * 2 + n)])
    return _as_block(f"{table.name}_pairs", [Axis(pair, True)], guard, body)


def _unpaired(count: Count) -> Body:
    """Count each label whose partner is past the end. Lowering turns the guard into the bounds of the inner loop."""
    side, pair = Var("side", 2), Var("pair", -(-count.var.extent // 2))
    own, other = pair.index * 2 + side.index, pair.index * 2 + 1 - side.index
    missing = [condition_of(-fact - 1) for fact in _counts(count, other) if fact.lo < 0]
    if not missing:
        return ()
    guard = (*guard_of(_counts(count, own)), reduce(partial(ops.op, "or"), missing))
    update = count.adding(Rewrite({count.var: own}).index(count.label), ops.const(1, count.element.dtype))
    axes = [Axis(side, True), Axis(pair, True)]
    return (_as_block(f"{update.buffer.name}_unpaired", axes, guard, (update,)),)


def _counts(count: Count, position: Index) -> Facts:
    """The facts under which the label at a position is counted."""
    return count.var.hi - position, *Rewrite({count.var: position}).indices(count.facts)


def _as_block(name: str, loops: list[Axis], guard: tuple[Expr, ...], body: Body) -> Stmt:
    """Put statements in a block under these loops, with an axis for each."""
    axes = tuple(Axis(Var(f"v_{loop.var.name}", loop.var.extent), loop.reduce) for loop in loops)
    rename = Rewrite({loop.var: axis.var.index for loop, axis in zip(loops, axes)})
    block = Block(Definition(name, axes, rename.body(body)), tuple(loop.var.index for loop in loops), guard)
    return nest([loop.var for loop in loops], (block,))[0]


def cache_label(at: Cursor) -> tuple[Block, Block]:
    """for i in range(n):                   for i in range(n): label[i] = int(X[i] * 10)
        H[int(X[i] * 10)] += 1       ->    for i in range(n): H[label[i]] += 1
    """  # fmt: skip
    definition, top = at.definition, Cursor(at.path[: len(at.scope.path) + 1])
    axes, changing = [axis.var for axis in definition.axes], {*definition.allocs}
    changing.update(written_in(top.loop) if isinstance(top.path[-1], For) else ())
    stored_at = (index for access in own_accesses(definition) if access.write for index in access.indices)
    label = next((index for index in stored_at if MEMORY in index.vars), None)
    if label is None or definition.regions or not at.loops or top.path[-1] is not at.loops[0]:
        raise at.refusal("is no block under loops that stores at a loaded index")
    if not (label.vars <= {MEMORY, *axes} and changing.isdisjoint(ops.loaded(label)) and cannot_fail(label)):
        raise at.refusal(
            "has an index that cannot be worked out ahead: its loops change it, or it needs its conditions"
        )
    dtype = "int32" if dtypes.fits(label.lo, label.hi, "int32") else "int64"
    own = used(label, axes)
    # The cache has the name of its source, since the error for a label that is out of range names that.
    cache = Buffer(ops.loaded(label)[0].name, tuple(var.extent for var in own), dtype)
    element, origin = Load(cache, tuple(var.index for var in own)), Definition(f"{definition.name}_label", (), ())
    stage = Formula(element, tuple(own), ops.cast(label, dtype), origin=origin).as_stage()
    cached = _Replace(label, ops.index(element))
    top = refind(
        at.redefine(replace(definition, init=cached.body(definition.init), body=cached.body(definition.body))), top
    )
    root = reallocate(refind(top.replace(stage, top.loop), at.scope), add=(cache,))
    return root, Cursor((stage,)).innermost.block


class _Replace(Rewrite):
    def __init__(self, old: Index, new: Index) -> None:
        super().__init__()
        self.old, self.new = old, new

    def index(self, index: Index) -> Index:
        return self.new if index == self.old else super().index(index)
