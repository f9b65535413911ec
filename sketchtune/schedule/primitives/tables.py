"""The primitive that works out a block's indices ahead, in tables."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from sketchtune.ir import dtypes, limits, ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import Index, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.spelling import Speller
from sketchtune.ir.stmt import Axis, Block, Definition, If, Store, walk
from sketchtune.schedule.primitives import caches, moving
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind
from sketchtune.schedule.primitives.packing import in_new_loops


def cache_index(at: Cursor, scope: str, threshold: int) -> tuple[Block, list[Block]]:
    """for i in range(80):                  for i in range(80): index_var_0[i] = i // 2
        B[i] = A[i // 2]          ->     for i in range(80): B[i] = A[index_var_0[i]]

    Each largest expression of axes alone gets a table. If it occurs under `threshold` times, its parts are counted.
    The places that the block writes stay as they are, since they show which of its iterations are independent.
    """  # fmt: skip
    moving.flow_around(at)
    definition, axes = at.definition, [axis.var for axis in at.definition.axes]
    inside = list(walk(definition.init + definition.body))
    if definition.regions or any(isinstance(stmt, Block) for stmt in inside):
        raise at.refusal("holds blocks, views or an intrinsic; cache the indices before blockize or tensorize")
    written = {stmt.buffer for stmt in inside if isinstance(stmt, Store)}
    exprs = [s.value if isinstance(s, Store) else s.condition for s in inside if isinstance(s, Store | If)]
    found = Counter(part for expr in exprs for part in _candidates(expr, {*axes}, written))
    while rare := [expr for expr, count in found.items() if count < threshold]:
        count = found.pop(largest := min(rare, key=_largest_first))
        found.update([p for part in _parts(largest) for p in _candidates(part, {*axes}, written, True)] * count)
    tables = {expr: _table(at, n, expr, scope) for n, expr in enumerate(sorted(found, key=_largest_first))}
    if not tables:
        return at.root, []
    nests, blocks = zip(*(in_new_loops(stage) for stage, _ in tables.values()))
    look_up = _LookUp({expr: load for expr, (_, load) in tables.items()}, written)
    changed = replace(definition, init=look_up.body(definition.init), body=look_up.body(definition.body))
    top = caches.below(refind(at.redefine(changed), at), ())
    added = tuple(load.buffer for _, load in tables.values())
    return reallocate(refind(top.replace(*nests, top.path[-1]), at.scope), add=added), list(blocks)


def _candidates(expr: Expr, axes: set[Var], written: set[Buffer], is_subscript: bool = False) -> Iterator[Expr]:
    """The largest subscripts, conditions and converted indices in an expression that are computed from axes alone."""
    is_cast = isinstance(expr, Op) and expr.name == "cast" and isinstance(expr.args[0], Index)
    is_computed = not isinstance(expr.atom, Var) and is_subscript if isinstance(expr, Index) else expr.dtype == "bool"
    if (is_cast or is_computed) and set() < ops.variables(expr) <= axes and not moving.has_checks(expr):
        yield expr
    elif not (isinstance(expr, Index) or (isinstance(expr, Load) and expr.buffer in written)):
        for child in ops.children(expr):
            yield from _candidates(child, axes, written, isinstance(expr, Load))


def _parts(expr: Expr) -> list[Expr]:
    """The terms of a sum, and the operands of a condition."""
    if isinstance(expr, Index):
        return [Index(0, (term,)) for term in expr.terms] if len(expr.terms) + bool(expr.const) > 1 else []
    return [child for child in ops.children(expr) if not isinstance(child, Index)]


def _largest_first(expr: Expr) -> tuple[int, bool, str]:
    """The order of TVM's tables: by their number of operands, then quotients before remainders, then by spelling."""
    text = Speller().expr(expr)
    return -len(re.findall(r"(?<![\w.\"])\w+(?![\w.(\"])", text)), "%" in text, text


def _table(at: Cursor, number: int, expr: Expr, scope: str) -> tuple[Definition, Load]:
    """Return the stage that fills a table with an expression's values, and the load that takes its place."""
    twins = {a.var: Var(a.var.name, a.var.extent) for a in at.definition.axes if a.var in ops.variables(expr)}
    shape = tuple(var.extent for var in twins)
    if prod(extent for extent in shape if not isinstance(extent, Symbolic)) > limits.SIZE:
        raise at.refusal(f"would need a table of over {limits.SIZE} indices; raise cse_thresh, or leave it as it is")
    dtype = expr.dtype
    if isinstance(expr, Index):
        dtype = "int32" if dtypes.fits(expr.lo, expr.hi, "int32") else "int64"
    load = Load(Buffer(f"index_var_{number}", shape, dtype, scope), tuple(var.index for var in twins))
    fill = Rewrite({var: twin.index for var, twin in twins.items()}).stmt(Store(load.buffer, load.indices, expr))
    return Definition(f"index_{number}", tuple(map(Axis, twins.values())), (fill,)), load


class _LookUp(Rewrite):
    def __init__(self, tables: Mapping[Expr, Load], written: set[Buffer]) -> None:
        super().__init__()
        self.tables, self.written = tables, written

    def expr(self, expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return expr if expr.buffer in self.written else Load(expr.buffer, tuple(map(self._place, expr.indices)))
        return expr if isinstance(expr, Index) else self.tables.get(expr) or super().expr(expr)

    def index(self, index: Index) -> Index:
        return index

    def _place(self, index: Index) -> Index:
        if index in self.tables:
            return ops.index(self.tables[index])
        terms = [Index(0, (term,)) for term in index.terms]
        return sum((ops.index(self.tables.get(term, term)) for term in terms), Index(index.const))
