"""Finds the sums that can run in one pass with the maximum that they depend on, as a softmax's can.

If a sum's term is G(x) H(y), where y is an earlier reduction along the same axis, each chunk of that axis can use its
own y, and its sum is rescaled by H(y) / H(y of the chunk) when the chunks are merged. H is exp(-c y) for a maximum y,
which keeps both factors within 1, times anything that does not vary along the axis, such as 1 over another sum.
"""

from dataclasses import dataclass, field, replace
from math import inf

from sketchtune.analysis.access import accesses
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.primitives.formulas import Formula, formulas, loads_of, nest_of

# How many elementwise stages may lie between a maximum and a sum; each may double the term. A softmax has two.
MAX_STAGES = 6


@dataclass
class WeightedSum:
    """A sum in terms of the maximum's axes. Its terms are `term` times all that `outside` says."""

    formula: Formula
    term: Expr = ops.TRUE
    rate: float = 1  # one factor of that term is its weight, `exp(rate * (x - maximum))`
    conditions: list[Expr] = field(default_factory=list)  # outside which the term is 0, whatever its weight
    outside: list[tuple[str, Expr]] = field(default_factory=list)  # "mul" or "div", by what is the same for all terms


def weighted_sums(root: Definition, top: Formula) -> list[WeightedSum]:
    """Find the sums that can run in one pass with a maximum. They are in program order."""
    is_maximum = top.operator == "max" and len(top.reduced) == 1 and isinstance(top.start, Const)
    if not is_maximum or top.buffer.dtype not in ("float32", "float64"):
        return []
    known, later, found = {nest_of(root, f): f for f in formulas(root).values()}, {top.buffer}, []
    for nest in root.body[root.body.index(nest_of(root, top)) + 1 :]:
        if (formula := known.get(nest)) is None:
            if any(access.buffer in later for access in accesses((nest,))):
                break  # It cannot be moved behind the pass.
        elif not later.isdisjoint(formula.inputs):
            if weighted := _Matcher(root, top, later).weighted_sum(formula):
                found.append(weighted)
            later.add(formula.buffer)
    return found


@dataclass
class _Matcher:
    root: Definition
    top: Formula
    later: set[Buffer]  # the maximum, and all that depends on it

    def weighted_sum(self, formula: Formula) -> WeightedSum | None:
        (axis,), top = self.top.reduced, self.top
        if formula.operator != "add" or [var.extent for var in formula.reduced] != [axis.extent]:
            return None
        term = self.inlined(formula.term, formula.reduced[0], MAX_STAGES)
        exps = (part for part in ops.subexpressions(term) if isinstance(part, Op) and part.name == "exp")
        loads = loads_of(top.buffer, *exps)
        if not loads or (at := top.axes_at(loads[0])) is None or term.dtype != top.buffer.dtype:
            return None
        rows = {own: row for row in top.spatial for own in formula.spatial if at[row].atom is own}
        if len(rows) < len(top.spatial) or any(own.extent != row.extent for own, row in rows.items()):
            return None
        rename = Rewrite({own: row.index for own, row in rows.items()} | {formula.reduced[0]: axis.index})
        output, spatial = Load(formula.buffer, rename.indices(formula.output.indices)), formula.spatial
        renamed = replace(formula, output=output, spatial=tuple(rows.get(var, var) for var in spatial))
        found = WeightedSum(replace(renamed, start=formula.start and rename.expr(formula.start)))
        if (inner := self.factorised(rename.expr(term), found)) is None:
            return None
        found.term = inner
        return found

    def inlined(self, expr: Expr, axis: Var, stages: int) -> Expr:
        """Write out the elementwise stages that depend on the maximum and vary along the axis."""

        def expand(load: Load) -> Expr:
            inner = formulas(self.root).get(load.buffer) if load.buffer in self.later else None
            if stages and inner and not inner.operator and axis in ops.variables(load) and (at := inner.axes_at(load)):
                return self.inlined(Rewrite(at).expr(inner.term), axis, stages - 1)
            return load

        return Rewrite(on_load=expand).expr(expr)

    def factorised(self, expr: Expr, found: WeightedSum) -> Expr | None:
        """Note the one weight in a product, and return the product without the factors that must wait for the merge."""
        (axis,), rows = self.top.reduced, {*self.top.spatial, MEMORY}
        match expr:
            case Op("exp", (exponent,)) if rate := self.rate(exponent):
                found.rate = rate
                return expr
            case Op("if_then_else" | "select" as name, (condition, inner, Const(0) as zero)):
                if self.is_early(condition) and ops.variables(condition) <= {axis, *rows}:
                    found.conditions.append(condition)
                    return (kept := self.factorised(inner, found)) and ops.op(name, condition, kept, zero)
            case Op("if_then_else" | "select" as name, (condition, Const(0) as zero, inner)):
                return self.factorised(ops.op(name, ops.op("not", condition), inner, zero), found)
            case Op("mul" | "div" as name, (a, b)):
                if name == "mul" and (self.is_early(a) or axis not in ops.variables(a)):
                    a, b = b, a
                if self.is_early(b):
                    return (kept := self.factorised(a, found)) and ops.op(name, kept, b)
                if axis not in ops.variables(b) and not found.conditions:
                    found.outside.append((name, b))
                    return self.factorised(a, found)
        return None

    def rate(self, exponent: Expr) -> float | None:
        """Return c if the exponent is `c * (x - maximum of x)`, for a positive constant."""
        match exponent:
            case Op("sub", args) if args == (self.top.term, self.top.output):
                return 1
            case Op("mul", (inner, Const(c)) | (Const(c), inner)) if 0 < c < inf:
                return (rate := self.rate(inner)) and rate * c
            case Op("div", (inner, Const(c))) if 0 < c < inf:
                return (rate := self.rate(inner)) and rate / c
        return None

    def is_early(self, expr: Expr) -> bool:
        return self.later.isdisjoint(ops.loaded(expr))
