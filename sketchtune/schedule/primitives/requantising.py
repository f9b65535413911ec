"""A primitive that leaves one multiplication for each level in a stage that quantises their scaled sum."""

from collections.abc import Collection
from dataclasses import replace
from functools import reduce

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Definition, Store
from sketchtune.schedule.primitives.axes import plain_guard
from sketchtune.schedule.primitives.cursor import Cursor, refind
from sketchtune.schedule.primitives.levels import new_stage
from sketchtune.schedule.primitives.packing import in_new_loops

Terms = list[tuple[Expr | None, Expr]]  # a sum of levels as floats, or of 1, each times its coefficient


def fold_scales(at: Cursor) -> Block:
    """for i, j:                                               for j: U[j] = s * T[j] / r;  V[j] = B[j] / r
        Y[i, j] = round((P[i, j] * s * T[j] + B[j]) / r)  ->   for i, j: Y[i, j] = round(P[i, j] * U[j] + V[j])
    """  # fmt: skip
    definition, store = at.definition, stage.sole_store(at.definition)
    if plain_guard(at) or not store or stage.is_reduction(definition) or len(at.scope.path) > 1:
        raise at.refusal("is no element-wise stage at the top of the program")
    written = {access.buffer for access in accesses(at.scope.definition.body) if access.write}
    folder = _Folder([axis.var for axis in definition.axes], written)
    body = folder.body(definition.body)
    if not folder.stages:
        raise at.refusal("rounds no sum of integers with scales that could be multiplied ahead")
    scope = refind(at.redefine(replace(definition, body=body, read_order=())), at.scope)
    ahead, own = tuple(in_new_loops(each)[0] for each in folder.stages.values()), scope.definition
    return scope.redefine(replace(own, body=ahead + own.body, allocs=own.allocs + tuple(folder.stages)))


class _Folder(Rewrite):
    def __init__(self, axes: list[Var], written: Collection[Buffer]) -> None:
        super().__init__(on_load=lambda load: load)
        self.stages: dict[Buffer, Definition] = {}
        self._axes, self._written = axes, written

    def expr(self, expr: Expr) -> Expr:
        match expr:
            case Op("round", (steps,), "float32"):
                return ops.op("round", self._clamped(steps))
        return super().expr(expr)

    def _clamped(self, steps: Expr) -> Expr:
        if isinstance(steps, Op) and steps.name in ("min", "max"):
            return ops.op(steps.name, *map(self._clamped, steps.args))
        terms = self._terms(steps) or []
        parts = [ops.op("mul", self.expr(level), self._ahead(factor)) for level, factor in terms if level]
        if parts and (offsets := [factor for level, factor in terms if level is None]):
            parts.append(self._ahead(reduce(lambda a, b: ops.op("add", a, b), offsets)))
        return reduce(lambda a, b: ops.op("add", a, b), parts) if parts else self.expr(steps)

    def _terms(self, value: Expr) -> Terms | None:
        """Multiply a value out, unless it is more than a sum of scaled integers."""
        match value:
            case _ if self._is_scale(value):
                return [(None, value)]
            case Op("cast", (level,)) if level.dtype in dtypes.INTEGERS:
                return [(value, Const(1.0, value.dtype))]
            case Op("add", (a, b)) if (first := self._terms(a)) and (second := self._terms(b)):
                return first + second
            case Op("mul" | "div" as name, (a, b)) if self._is_scale(b) and (terms := self._terms(a)):
                return [(level, ops.op(name, factor, b)) for level, factor in terms]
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
