"""Primitives that spare a histogram scalar work. A core makes about one update a cycle, and none in vectors."""

from dataclasses import replace
from functools import partial, reduce

from sketchtune.analysis import stage
from sketchtune.analysis.access import Facts, condition_of
from sketchtune.analysis.dependence import written_in
from sketchtune.analysis.scatters import Count, count_in, scalar_update
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import UNLIKELY
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Body, Definition, For, If, Stmt, Store, nest
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind
from sketchtune.schedule.primitives.formulas import Formula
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
    """for i in range(n):                          for i in range(n):
        if X[i] > 0:                                label[i] = int(X[i] * 10) if X[i] > 0 else 0
            H[int(X[i] * 10)] += W[i]     ->        term[i] = W[i] if X[i] > 0 else 0
                                                for i in range(n): H[label[i]] += term[i]

    The new stage can have vectors, and the scatter is left with no branch to guess.
    """  # fmt: skip
    update = scalar_update(at.definition)
    if update is None:
        raise at.refusal("is not one `x = x op term` at a loaded index, for one of +, *, min, max, and, or, xor")
    nested = at.path[len(at.scope.path) : -1]
    reached = stage.domain(at.block, [loop.var for loop in at.loops])
    if not nested or list(nested) != at.loops or reached != ():
        raise at.refusal("does not run over the whole of its axes, under loops alone; cache the label first")
    top, (where, element, dim, operator, term) = at.at(at.loops[0]), update
    if not written_in(top.loop).keys().isdisjoint(ops.loaded(where, term, *element.indices)):
        raise at.refusal("has a label, a term or a condition that its own loops change")
    label, axes = element.indices[dim], [axis.var for axis in at.definition.axes]
    dtype = "int32" if dtypes.fits(label.lo, label.hi, "int32") else "int64"
    # The labels have the name of their source, since the error for one that is out of range names that.
    values = {ops.loaded(label)[0].name: ops.op("if_then_else", where, ops.cast(label, dtype), 0)}
    if where != ops.TRUE:
        # Unlike 0, adding -0 changes no number.
        neutral = ops.const(-0.0, term.dtype) if operator == "add" else stage.identity(operator, term.dtype)
        values[f"{element.buffer.name}_term"] = ops.op("if_then_else", where, term, neutral)
    shape, point = tuple(var.extent for var in axes), tuple(var.index for var in axes)
    stores = tuple(Store(Buffer(name, shape, value.dtype), point, value) for name, value in values.items())
    labels, *terms = (Load(store.buffer, point) for store in stores)
    loops = {var: Var(f"ax{number}", var.extent) for number, var in enumerate(axes)}
    in_loops = Rewrite({var: loop.index for var, loop in loops.items()}).body(stores)
    ahead = _as_block(f"{at.block.name}_label", list(map(Axis, loops.values())), (), in_loops)
    element = Load(element.buffer, (*element.indices[:dim], ops.index(labels), *element.indices[dim + 1 :]))
    body = (Store(element.buffer, element.indices, ops.op(operator, element, terms[0] if terms else term)),)
    top = refind(at.redefine(replace(at.definition, body=body)), top)
    root = reallocate(refind(top.replace(ahead, top.loop), at.scope), add=tuple(store.buffer for store in stores))
    return root, Cursor((ahead,)).innermost.block
