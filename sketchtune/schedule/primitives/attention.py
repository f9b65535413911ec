"""Recognising attention in a program's formulas, however its stages are cut.

    x[r, j]   = f(sum_c Q[r, c] * K[j, c], r, j)        any element-wise f, which a mask may make -inf
    w[r, j]   = exp(rate * (x[r, j] - max_j x[r, j]))
    out[r, d] = g(sum_j w[r, j] * V[j, d], sum_j w[r, j], r, d)

Q, K and V are half floats. A factor that is the same for all terms of a sum, such as 1 over the total, is part of g.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import NamedTuple

from sketchtune.analysis import masks, products
from sketchtune.analysis.access import accesses, facts_of
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.image import inverse
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Digit, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import Body, Stmt, Store
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.primitives.formulas import Formula, formula_at, formulas, loads_of, nest_of, readers, size

MAX_STAGES = 12  # element-wise ones that are written out in one expression; each may double it
FEW_ROWS = 16  # fewer do not fill an instruction, so the heads that share their keys join them
SIGNIFICAND_BITS = {"float16": 11, "bfloat16": 8}
SINGLE_BITS = 22  # of float32's 24, which an `exp` is sure to get right

# What `Attention`'s expressions load in place of the sums.
SCORE, MIXED, TOTAL = (Load(Buffer(name, ()), ()) for name in ("score", "mixed", "total"))


class Attention(NamedTuple):
    batch: tuple[Var, ...]  # the axes that K or V has, beside their own
    rows: tuple[Var, ...]
    key: Var  # j
    depth: Var  # c
    column: Var  # d
    q: Expr
    k: Expr
    v: Expr
    x: Expr  # of `SCORE`
    floor: float  # where the maximum starts
    rate: float
    mask: Expr  # outside which x is -inf
    counted: Expr  # outside which a weight is 0, whatever x is
    bits: int  # of a weight, that the program's own roundings keep
    has_rounded_weights: bool
    output: Load
    result: Expr  # of `MIXED` and `TOTAL`
    before: Body  # the nests that stay
    after: Body


@dataclass
class _Term:
    """A sum's term, as a product."""

    weights: list[Expr] = field(default_factory=list)  # the exponents of its factors `exp(...)` that need the maximum
    values: list[Expr] = field(default_factory=list)  # the other factors that vary along the sum, each with its mask
    outside: list[tuple[str, Expr]] = field(default_factory=list)  # "mul" or "div", by the same for all terms
    conditions: set[Expr] = field(default_factory=set)  # around the weight
    roundings: list[str] = field(default_factory=list)  # the types that the weight is rounded to


def attention_at(at: Cursor) -> Attention:
    """Return the attention whose maximum is this block, or refuse the block."""
    return _with_shared_heads(_Matcher(at).attention())


class _Matcher:
    def __init__(self, at: Cursor) -> None:
        self.at, self.root, self.top = at, at.root.definition, formula_at(at)
        self.known, self.later = formulas(self.root), {self.top.buffer}
        if self.top.operator != "max" or len(self.top.reduced) != 1 or not isinstance(self.top.start, Const):
            raise self.refusal("it is no maximum along one axis")
        (self.key,) = self.top.reduced
        for formula in self.known.values():
            self.later |= {formula.buffer} if self.later.intersection(formula.inputs) else set()
        self.x = self.expanded(self.top.term)

    def refusal(self, reason: str) -> Exception:
        return self.at.refusal(f"is not the maximum of an attention on half floats: {reason}")

    def attention(self) -> Attention:
        top, rows = self.top, self.top.spatial
        score, depth, (q, k) = self.scores()
        found = {f.buffer: self.weighted_sum(f) for f in self.known.values() if self.is_weighted_sum(f)}
        mixes = [(formula, term) for formula, term in found.values() if term.values]
        if len(mixes) != 1 or len(mixes[0][1].values) != 1:
            raise self.refusal("its weights must meet one matrix of values, in one sum")
        ((mixed, term),), (v,) = mixes, mixes[0][1].values
        columns = [var for var in mixed.spatial if var not in rows]
        totals = [formula for formula, own in found.values() if not own.values]
        if len(columns) != 1 or any(size(total.spatial) != size(rows) for total in totals):
            raise self.refusal("its values must have one axis of their own")
        mask = masks.mask_of(self.x, dataflow(self.root))
        hidden = mask.condition if mask and mask.fill == -inf else ops.TRUE
        known = set(ops.conjuncts(hidden))
        if len({(self.weight(own), frozenset(own.conditions - known)) for _, own in found.values()}) != 1:
            raise self.refusal("all its sums must have the same weights")
        if not q.dtype == k.dtype == v.dtype or q.dtype not in dtypes.HALVES:
            raise self.refusal("its queries, keys and values must all be float16, or all bfloat16")

        sums = {formula.output: self.finished(MIXED if own.values else TOTAL, own) for formula, own in found.values()}
        last, output, result = self.epilogue(mixed, sums)
        counted = ops.all_of(sorted(term.conditions - known, key=repr))
        x = ops.cast(_replaced(self.x, {score: SCORE}), "float32")
        if not self.later.union([score.buffer]).isdisjoint(ops.loaded(x, counted, q, k, v)):
            raise self.refusal("its masks and its values must not depend on its scores")
        bits = min(SIGNIFICAND_BITS.get(dtype, SINGLE_BITS) for dtype in (*term.roundings, output.dtype))
        batch = tuple(var for var in rows if var in ops.variables(k) | ops.variables(v))
        floor, rate = self.weight(term)
        assert isinstance(top.start, Const)
        return Attention(
            *(batch, tuple(var for var in rows if var not in batch), self.key, depth, columns[0], q, k, v, x),
            *(max(top.start.value, floor), rate, hidden, counted, bits, bool(term.roundings), output, result),
            *self.remaining(last, ops.loaded(q, k, v, x, counted, result)),
        )

    def expanded(self, expr: Expr, only: set[Buffer] | None = None, stages: int = MAX_STAGES) -> Expr:
        """Write out the element-wise stages that vary along the keys, or else those among `only`."""

        def expand(load: Load) -> Expr:
            inner = self.known.get(load.buffer)
            is_wanted = self.key in ops.variables(load) if only is None else load.buffer in only
            if stages and is_wanted and inner and not inner.operator and (at := inner.axes_at(load)) is not None:
                return self.expanded(Rewrite(at).expr(inner.term), only, stages - 1)
            return load

        return Rewrite(on_load=expand).expr(expr)

    def moved(self, factor: Expr) -> Expr:
        """Look through the stages that only move an operand's elements, as a transpose or repeated heads do."""
        moves = {buffer for buffer, formula in self.known.items() if isinstance(formula.term, Load)}
        return self.expanded(factor, moves)

    def scores(self) -> tuple[Load, Var, tuple[Expr, Expr]]:
        """The element of the product that x is made of, its reduction axis, and the query and the key."""
        loads = {part for part in ops.subexpressions(self.x) if isinstance(part, Load)}
        sums = [(load, f) for load in loads if (f := self.known.get(load.buffer)) and f.operator == "add"]
        match [(load, formula) for load, formula in sums if self.key in ops.variables(load)]:
            case [(load, Formula(reduced=(depth,), start=Const(0)) as formula)] if at := formula.axes_at(load):
                update = ops.op("add", formula.output, formula.term)
                factors = products.factors(Store(formula.buffer, formula.output.indices, update)) or ()
                sides = sorted((Rewrite(at).expr(f) for f in factors), key=lambda f: self.key in ops.variables(f))
                if [self.key in ops.variables(side) for side in sides] == [False, True] and load.dtype == "float32":
                    return load, depth, (self.moved(sides[0]), self.moved(sides[1]))
        raise self.refusal("its terms must come from one sum of products of queries and keys")

    def is_weighted_sum(self, formula: Formula) -> bool:
        """Whether a stage is a sum over the keys that needs the maximum, with no such sum over the values before it."""
        if formula.operator != "add" or [var.extent for var in formula.reduced] != [self.key.extent]:
            return False
        return bool(loads_of(self.top.buffer, self.term_of(formula)))

    def term_of(self, formula: Formula) -> Expr:
        return self.expanded(Rewrite({formula.reduced[0]: self.key.index}).expr(formula.term), self.later)

    def weighted_sum(self, formula: Formula) -> tuple[Formula, _Term]:
        """Restate a sum in the maximum's axes, and take its term apart."""
        term, top = self.term_of(formula), self.top
        at = top.axes_at(loads_of(top.buffer, term)[0]) or {}
        rows = {own: row for row, index in at.items() for own in formula.spatial if index.atom is own}
        is_aligned = len(rows) == len(top.spatial) and all(own.extent == row.extent for own, row in rows.items())
        if not is_aligned or formula.start != ops.const(0, "float32"):
            raise self.refusal(f"{formula.buffer.name} must be a float32 sum from 0, for each of the maximum's rows")
        rename, found = Rewrite({own: row.index for own, row in rows.items()}), _Term()
        self.factorise(rename.expr(term), found, ())
        output = Load(formula.buffer, rename.indices(formula.output.indices))
        return replace(formula, output=output, spatial=tuple(rows.get(var, var) for var in formula.spatial)), found

    def factorise(self, expr: Expr, found: _Term, around: tuple[Expr, ...], operator: str = "mul") -> None:
        """Sort the factors of a term. `around` are the conditions outside which this part of it is not evaluated."""
        if self.key not in ops.variables(expr):
            facts, complete = facts_of(ops.all_of(around))
            # The sum of a row without terms is 0, and not 0 times this factor.
            if around and not (complete and masks.leaves_a_term(facts, [self.key])):
                raise self.refusal("a mask that may hide a whole row must not stand around the division by the total")
            found.outside.append((operator, expr))
            return
        is_early = self.later.isdisjoint(ops.loaded(expr))
        match expr if operator == "mul" else None:
            case Op("cast", (inner,)) if dtypes.is_float(inner.dtype) and dtypes.holds(expr.dtype, inner.dtype):
                self.factorise(inner, found, around)
            case Op("mul" | "div" as name, (a, b)) if not is_early or expr.dtype not in dtypes.HALVES:
                found.roundings += [expr.dtype] * (expr.dtype in dtypes.HALVES)
                self.factorise(a, found, around)
                self.factorise(b, found, around, name)
            case Op() | Load() if is_early:
                # A term that is left out must not meet its value, which may be NaN. A row's own cannot be told apart.
                value, own = self.moved(expr), ops.variables(ops.all_of(around))
                if not all(var is MEMORY or is_size(var) for var in own - ops.variables(value)):
                    raise self.refusal("a mask that depends on the row must stand around the weight, not the value")
                found.values.append(ops.op("if_then_else", ops.all_of(around), value, 0))
            case Op("cast", (inner,)) if dtypes.is_float(inner.dtype):
                found.roundings += [expr.dtype] * (expr.dtype in dtypes.HALVES)
                self.factorise(inner, found, around)
            case Op("if_then_else" | "select", (condition, inner, Const(0))):
                self.factorise(inner, found, (*around, *ops.conjuncts(condition)))
            case Op("if_then_else" | "select", (condition, Const(0), inner)):
                self.factorise(inner, found, (*around, ops.op("not", condition)))
            case Op("exp", (exponent,)):
                found.roundings += [expr.dtype] * (expr.dtype in dtypes.HALVES)
                found.weights.append(self.expanded(exponent))
                found.conditions.update(around)
            case _:
                raise self.refusal("its sums' terms must be products of a weight, a value and factors for whole rows")

    def weight(self, term: _Term) -> tuple[float, float]:
        """Return the floor and c if a term has one weight, `exp(c * (x - max(maximum, floor)))` wherever it counts."""
        own, top = _plain(self.x, term.conditions), self.top.output

        def of(exponent: Expr, rate: float = 1) -> tuple[float, float]:
            match exponent:
                case Op("sub", args) if args == (own, top):
                    return -inf, rate
                case Op("sub", (x, Op("max", (shift, Const(floor))))) if (x, shift) == (own, top):
                    return floor, rate
                case Op("mul", (inner, Const(c)) | (Const(c), inner)) if 0 < c < inf:
                    return of(inner, rate * c)
                case Op("div", (inner, Const(c))) if 0 < c < inf:
                    return of(inner, rate / c)
            raise self.refusal("each of its sums must have the one weight exp(x - maximum of x)")

        return of(_plain(term.weights[0], term.conditions) if len(term.weights) == 1 else ops.TRUE)

    def finished(self, running: Load, term: _Term) -> Expr:
        value: Expr = running
        for operator, factor in term.outside:
            value = ops.op(operator, value, ops.cast(factor, "float32"))
        return value

    def epilogue(self, mixed: Formula, sums: Mapping[Load, Expr]) -> tuple[Formula, Load, Expr]:
        """The last stage that can be computed from one element of the mixed values; its element, and that value."""

        def in_sums(expr: Expr) -> Expr:
            for _ in range(len(sums) + 1):  # Each round may bring in the factors of another sum.
                expr = _replaced(self.expanded(expr, self.later), sums)
            return expr

        last, output = mixed, mixed.output
        while len(own := readers(self.root, last.buffer)) == 1:
            reader = next((f for f in self.known.values() if f.origin in own and not f.operator), None)
            loads = set(loads_of(last.buffer, reader.term if reader else None))
            if not reader or len(loads) != 1 or size(reader.spatial) != size(mixed.spatial):
                break
            at = inverse((load := loads.pop()).indices, reader.spatial, output.indices)
            if at is None or Rewrite(at).indices(load.indices) != output.indices:
                break
            element = Load(reader.buffer, Rewrite(at).indices(reader.output.indices))
            if not self.later.isdisjoint(ops.loaded(in_sums(element))):
                break
            last, output = reader, element
        if not self.later.isdisjoint(ops.loaded(result := in_sums(output))):
            raise self.refusal("its result must need no more of the weights than their total")
        return last, output, result

    def remaining(self, last: Formula, inputs: tuple[Buffer, ...]) -> tuple[Body, Body]:
        """The nests before and after the last stage's that are still needed, if one kernel makes that stage."""
        end = self.root.body.index(nest_of(self.root, last))
        after, before = self.root.body[end + 1 :], list[Stmt]()
        needed = {*inputs, *(access.buffer for access in accesses(after))} - {last.buffer}
        made = {nest_of(self.root, formula): formula.buffer for formula in self.known.values()}
        for nest in reversed(self.root.body[:end]):
            if (buffer := made.get(nest)) is None or buffer in needed or buffer not in self.root.allocs:
                if buffer in self.later:
                    raise self.refusal(f"{buffer.name} is needed elsewhere")
                before.insert(0, nest)
                needed.update(access.buffer for access in accesses((nest,)))
        if last.buffer in needed:
            raise self.refusal(f"{last.buffer.name} is needed too early")
        return tuple(before), after


def _replaced(expr: Expr, values: Mapping[Load, Expr]) -> Expr:
    return Rewrite(on_load=lambda load: values.get(load, load)).expr(expr)


def _plain(expr: Expr, conditions: set[Expr]) -> Expr:
    """An expression where the conditions hold, without the conversions that change no value."""
    match expr:
        case Op("if_then_else" | "select", (condition, then, _)) if conditions.issuperset(ops.conjuncts(condition)):
            return _plain(then, conditions)
        case Op("if_then_else" | "select", (condition, _, otherwise)) if ops.op("not", condition) in conditions:
            return _plain(otherwise, conditions)
        case Op("cast", (inner,)) if dtypes.is_float(inner.dtype) and dtypes.holds(expr.dtype, inner.dtype):
            return _plain(inner, conditions)
        case Op(name, args, dtype):
            return Op(name, tuple(_plain(arg, conditions) for arg in args), dtype)
    return expr


def _with_shared_heads(found: Attention) -> Attention:
    """With few rows, make rows of the heads that read the same keys and values, so that those are fetched once."""
    indices = [part for side in (found.k, found.v) for part in ops.subexpressions(side) if isinstance(part, Index)]
    digits = [atom for index in indices for atom, _ in index.terms if isinstance(atom, Digit)]
    for digit in digits if prod(var.extent for var in found.rows) < FEW_ROWS else ():
        head, count = digit.source.atom, digit.divisor
        if isinstance(head, Var) and head in found.batch and head.extent % count == 0:
            group, member = Var(head.name, head.extent // count), Var("member", count)
            split = Rewrite({head: (group.index * count if group.extent > 1 else Index(0)) + member.index})
            parts = {name: split.expr(getattr(found, name)) for name in _EXPRESSIONS}
            if member not in ops.variables(parts["k"]) | ops.variables(parts["v"]):
                batch = tuple(group if var is head else var for var in found.batch)
                return found._replace(batch=batch, rows=(member, *found.rows), **parts)  # type: ignore[arg-type]
    return found


_EXPRESSIONS = "q", "k", "v", "x", "mask", "counted", "output", "result"
