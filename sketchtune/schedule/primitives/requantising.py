"""A primitive that leaves one multiplication for each level in a stage that quantises their scaled sum.

Scales that are multiplied ahead may overflow where the formula does not, and then a sum of infinities is NaN. So a
guard bounds each coefficient by the product of its scales' magnitudes, each counted as at least 1. That also bounds
how far an underflow can be lifted. Unless all bounds are small enough, the stage computes its formula as written.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Definition, Stmt, Store, nest
from sketchtune.schedule.primitives.axes import plain_guard
from sketchtune.schedule.primitives.cursor import Cursor, refind
from sketchtune.schedule.primitives.levels import new_stage
from sketchtune.schedule.primitives.packing import in_new_loops
from sketchtune.schedule.primitives.range_guard import finished

MOST_BOUND = 2.0**60  # Times any 64-bit level it is still finite, and it lifts no underflow above 2^-25.


class Term(NamedTuple):
    level: Expr | None  # as a float; None stands for 1
    coefficient: Expr
    bound: Expr


def fold_scales(at: Cursor) -> Block:
    """for i, j:                                               for j: U[j] = s * T[j] / r;  V[j] = B[j] / r
        Y[i, j] = round((P[i, j] * s * T[j] + B[j]) / r)  ->   for i, j: Y[i, j] = round(P[i, j] * U[j] + V[j])
    """  # fmt: skip
    definition, store = at.definition, stage.sole_store(at.definition)
    if plain_guard(at) or not store or stage.is_reduction(definition) or len(at.scope.path) > 1:
        raise at.refusal("is no element-wise stage at the top of the program")
    written = {access.buffer for access in accesses(at.scope.definition.body) if access.write}
    safe = Load(Buffer(f"{store.buffer.name}_in_range", (), "bool"), ())
    folder = _Folder([axis.var for axis in definition.axes], written, safe)
    body = folder.body(definition.body)
    if not folder.stages:
        raise at.refusal("rounds no sum of integers with scales that could be multiplied ahead")
    scope = refind(at.redefine(replace(definition, body=body, read_order=())), at.scope)
    ahead, own = tuple(in_new_loops(each)[0] for each in folder.stages.values()), scope.definition
    allocs = (*own.allocs, *folder.stages, safe.buffer)
    return scope.redefine(replace(own, body=(folder.test_of_bounds(), *ahead, *own.body), allocs=allocs))


class _Folder(Rewrite):
    def __init__(self, axes: list[Var], written: Collection[Buffer], safe: Load) -> None:
        super().__init__(on_load=lambda load: load)
        self.stages: dict[Buffer, Definition] = {}
        self._axes, self._written, self._safe = axes, written, safe
        self._bounds: list[Expr] = []

    def test_of_bounds(self) -> Block:
        """Make the stage that tests all the bounds. A NaN fails."""
        safe, body = self._safe.buffer, list[Stmt]()
        for bound in dict.fromkeys(self._bounds):
            loops = {var: Var(var.name, var.extent) for var in self._axes if var in ops.variables(bound)}
            fits = ops.op("le", Rewrite({var: loop.index for var, loop in loops.items()}).expr(bound), MOST_BOUND)
            body += nest(list(loops.values()), (Store(safe, (), ops.op("and", self._safe, fits)),))
        return finished(safe.name, (Store(safe, (), ops.TRUE), *body), ())

    def expr(self, expr: Expr) -> Expr:
        match expr:
            case Op("round", (steps,), "float32"):
                return ops.op("round", self._clamped(steps))
        return super().expr(expr)

    def _clamped(self, steps: Expr) -> Expr:
        if isinstance(steps, Op) and steps.name in ("min", "max"):
            return ops.op(steps.name, *map(self._clamped, steps.args))
        terms = self._terms(steps) or []
        parts = [ops.op("mul", self.expr(level), self._ahead(factor)) for level, factor, _ in terms if level]
        if not parts:
            return self.expr(steps)
        if offsets := [term.coefficient for term in terms if term.level is None]:
            parts.append(self._ahead(reduce(lambda a, b: ops.op("add", a, b), offsets)))
        self._bounds += [term.bound for term in terms]
        return ops.op("if_then_else", self._safe, reduce(lambda a, b: ops.op("add", a, b), parts), steps)

    def _terms(self, value: Expr) -> list[Term] | None:
        """Multiply a value out, unless it is more than a sum of scaled integers."""
        match value:
            case _ if self._is_scale(value):
                return [Term(None, value, _gain("mul", value))]
            case Op("cast", (level,)) if level.dtype in dtypes.INTEGERS:
                return [Term(value, one := Const(1.0, value.dtype), one)]
            case Op("add", (a, b)) if (first := self._terms(a)) and (second := self._terms(b)):
                return first + second
            case Op("mul", (Op("cast", (level,)) as a, Op("select", (is_zero, zero, unit)))) if (
                level.dtype in dtypes.INTEGERS and is_zero == ops.op("eq", level, 0)
            ) and all(map(self._is_scale, (zero, unit))):  # as `factor_scales` writes it
                return [Term(a, unit, ops.op("max", _gain("mul", zero), _gain("mul", unit)))]
            case Op("mul" | "div" as name, (a, b)) if self._is_scale(b) and (terms := self._terms(a)):
                gain = _gain(name, b)
                return [Term(x, ops.op(name, factor, b), ops.op("mul", bound, gain)) for x, factor, bound in terms]
        return None

    def _is_scale(self, value: Expr) -> bool:
        """Whether a value is known from the start, and is the same for all but one of the axes at most."""
        used = ops.variables(value).intersection(self._axes)
        return len(used) < min(len(self._axes), 2) and not any(buffer in self._written for buffer in ops.loaded(value))

    def _ahead(self, value: Expr) -> Expr:
        if not ops.loaded(value):
            return value
        axes = [var for var in self._axes if var in ops.variables(value)]
        load = Load(Buffer("folded", tuple(var.extent for var in axes), value.dtype), tuple(var.index for var in axes))
        self.stages[load.buffer] = new_stage("folded", list(map(Axis, axes)), Store(load.buffer, load.indices, value))
        return load


def _gain(operator: str, scale: Expr) -> Expr:
    """Return the most by which multiplying or dividing by a scale raises a magnitude, which is at least 1."""
    return ops.op("max", ops.op("abs", scale if operator == "mul" else ops.op("div", 1.0, scale)), 1.0)
