"""Check at run time each index that data may take out of its buffer, and each loaded length of a loop.

    Y[i] = W[I[i]]     ->     Y[i] = W[check(I[i], 50, 1)]

A check that fails gives the index 0, so that the kernel stays in its memory, and leaves its number in the call's
status. The caller then raises `IndexCheck.error`. Where an index has only loop variables, but relies on a condition
on data to stay in its buffer, it is left as it is for the later passes, and its check becomes a guard on the access.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from sketchtune.analysis.region import least
from sketchtune.analysis.uses import uses
from sketchtune.errors import BoundsError, Error
from sketchtune.ir import ops
from sketchtune.ir.edits import branch
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Index, Opaque
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Body, Definition, If, Stmt, Store
from sketchtune.ir.trips import row_pointer
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

STATUS = Buffer("status", (1,), "int32")  # one for each call: 0, or the number of a check that failed, from 1 up
STATUS_BYTES = 4
CHECKS = "index checks"  # the attribute of a lowered function that lists them

# A parameter is named by its position, since programs that differ in names alone share code. Other buffers have names.
Named = int | str


class IndexCheck(NamedTuple):
    buffers: tuple[Named, ...]  # the buffers that the index or the loop addresses
    sources: tuple[Named, ...]  # the buffers that the index or the length is loaded from
    extent: int | None  # None if it depends on the call's sizes
    is_length: bool
    is_row: bool = False  # The length is the distance between two row pointers, and must not be negative either.

    def error(self, names: Sequence[str]) -> Error:
        given = dict(enumerate(names))  # what the `prepare` phase packs follows the caller's parameters
        buffers, sources = (
            " and ".join(given.get(each, "a constant") if isinstance(each, int) else each for each in group)
            for group in (self.buffers, self.sources)
        )
        if self.is_row:
            problem = f"a row's pointers go backwards, or take it out of bounds{f' of {buffers}' * bool(buffers)}"
        elif self.is_length:
            most = "its size allows" if self.extent is None else self.extent
            problem = f"a loop's length is more than {most}, which takes it out of bounds of {buffers}"
        else:
            last = "its size less 1" if self.extent is None else self.extent - 1
            problem = f"an index{f' into {buffers}' * bool(buffers)} is out of bounds: it must be 0 to {last}"
        return BoundsError(f"{problem}; correct the {f'data in {sources}' if sources else 'program'}")


def require_in_range(status: int, checks: Sequence[IndexCheck], names: Iterable[str]) -> None:
    """Raise the error that a call's status stands for. `names` are those of the parameters."""
    if status:
        raise checks[status - 1].error(list(names))


def check_indices(func: PrimFunc, target: Target) -> PrimFunc:
    """Insert the checks, and append them to those that the function's `CHECKS` attribute lists already."""
    checks: list[IndexCheck] = list(func.attrs.get(CHECKS, ()))

    def named(buffers: Sequence[Buffer]) -> tuple[Named, ...]:
        return tuple(func.buffers.index(buffer) if buffer in func.buffers else buffer.name for buffer in buffers)

    def checked(
        index: Index, extent: Index, buffers: Sequence[Buffer], sources: Sequence[Buffer], *kind: bool
    ) -> Index:
        check = IndexCheck(named(buffers), named(sources), None if extent.terms else extent.const, *kind)
        checks.extend([check] * (check not in checks))
        return ops.index(ops.op(ops.CHECK, index, extent + check.is_length, checks.index(check) + 1))

    root = func.root
    if _has_data_in_control(root.body):
        root = replace(root, body=_Checker(root.body, checked).body(root.body))
    return replace(func, root=root, attrs={**func.attrs, CHECKS: tuple(checks)})


def _has_data_in_control(body: Body) -> bool:
    """Whether any index or condition is loaded, or asks for a check. Most programs are spared the search."""
    tests = (*ops.COMPARISONS, *ops.CHOICES, *ops.LOGIC)
    return any(
        (name := getattr(expr, "name", "")) in ("in_range", "at_most")
        or ((isinstance(expr, Index) or expr.dtype == "bool" or name in tests) and MEMORY in ops.variables(expr))
        for expr in all_expressions(body)
    )


class _Checker(Rewrite):
    def __init__(self, body: Body, checked: Callable[..., Index]) -> None:
        stated = (expr for expr in all_expressions(body) if getattr(expr, "name", "") in ("in_range", "at_most"))
        # A rewrite skips an index that has neither a load nor one of these variables.
        super().__init__({var: var.index for expr in stated for var in ops.variables(expr) if var is not MEMORY})
        self.checked = checked
        self.around: Sequence[Buffer] = ()  # the buffers that the index being rewritten addresses
        self.guarded: Load | None = None  # the element being stored to, whose indices are checked already
        # The indices that may leave their dimension, with the buffers whose data decide that.
        self.unsafe: dict[tuple[Buffer, int, Index], tuple[Buffer, ...]] = {}
        for use in uses(body):
            for dim, (index, extent) in enumerate(zip(use.indices, use.buffer.shape)):
                if index.lo >= 0 and index.hi < extent:
                    continue
                if MEMORY in index.vars:
                    self.unsafe[use.buffer, dim, index] = ops.loaded(index)
                elif sources := ops.loaded(*use.conditions):
                    facts = use.access().facts
                    if min(least(index, facts), least(extent - 1 - index, facts)) < 0:
                        self.unsafe[use.buffer, dim, index] = sources

    def element(self, buffer: Buffer, indices: tuple[Index, ...]) -> tuple[tuple[Index, ...], list[Expr]]:
        """Return the indices of an access with their checks inserted, and the checks that must guard it instead."""
        outer, self.around = self.around, (buffer,)
        new, guards = list(self.indices(indices)), []
        self.around = outer
        for dim, (index, extent) in enumerate(zip(indices, buffer.shape)):
            if sources := self.unsafe.get((buffer, dim, index)):
                check = self.checked(new[dim], Index(extent), (buffer,), sources, False)
                guard = ops.op("eq", check, new[dim] if extent else 1)
                if extent and (MEMORY in index.vars or guard == ops.FALSE):
                    new[dim] = check
                else:
                    guards.append(guard)
        return tuple(new), guards

    def index(self, index: Index) -> Index:
        """Also rewrite the check of a constant, which has no variable to be found by."""
        failing = [(atom, step) for atom, step in index.terms if isinstance(atom, Opaque) and not atom.vars]
        checked = (ops.index(self.expr(atom.expr)) * step for atom, step in failing)
        return sum(checked, super().index(index - Index(0, tuple(failing))))

    def expr(self, expr: Expr) -> Expr:
        match expr:
            case Load(buffer, indices):
                indices, guards = self.element(buffer, indices)
                guard = ops.TRUE if expr == self.guarded else ops.all_of(guards)
                return ops.op("if_then_else", guard, Load(buffer, indices), ops.const(0, buffer.dtype))
            case Op("in_range", (Index() as index, Index() as extent)):
                return self.checked(self.index(index), extent, self.around, ops.loaded(index), False)
            case Op("at_most", (Index() as length, Index() as bound)):
                is_row = row_pointer(length) is not None
                count = self.index(length) if is_row else ops.index(ops.op("max", self.index(length), 0))
                stepped = [buffer for buffer in self.around if bound.hi in (*buffer.shape, prod(buffer.shape))]
                return self.checked(count, bound, stepped or self.around, ops.loaded(length), True, is_row)
        return super().expr(expr)

    def definition(self, old: Definition) -> Definition:
        return replace(old, body=self.body(old.body))

    def stmt(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Store(buffer, indices, value):
                self.guarded = Load(buffer, indices)
                (indices, guards), value, self.guarded = self.element(buffer, indices), self.expr(value), None
                return branch(guards, (Store(buffer, indices, value),))[0]
            case If(condition, body, orelse) if any(map(_is_length, ops.subexpressions(condition))):
                self.around = list(dict.fromkeys(use.buffer for use in uses(body)))
                condition, self.around = self.expr(condition), ()
                return If(condition, self.body(body), self.body(orelse))
        return super().stmt(stmt)


def _is_length(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name == "at_most"
