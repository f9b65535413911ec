"""Loops and axes whose extent varies. Each gets a constant upper bound, and a loop also gets an `if` inside it."""

from dataclasses import replace
from math import prod

from sketchtune.analysis.access import Access, accesses
from sketchtune.analysis.symbolic import highest
from sketchtune.ir import limits, ops
from sketchtune.ir.index import MEMORY, Index, Symbolic, Var, ravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import is_fixed, size_of
from sketchtune.ir.stmt import Block, Evaluate, For, If, Stmt
from sketchtune.ir.trips import LONGEST_BOUND, row_pointer
from sketchtune.language.value import extent_of


def bound_of(extent: Index) -> int:
    """A size that `extent` never exceeds, symbolic if it has to be."""
    bound = highest(extent)
    if is_fixed(extent):
        return extent_of(bound if bound.terms else Index(max(bound.const, 0)))
    return extent_of(bound) if bound.terms else max(min(bound.const, limits.ELEMENTS), 0)


def cut_short(loop: For, extent: Index) -> For:
    """Guard the body of a loop that runs to an upper bound on `extent`, so that it stops at `extent`.

    Where the extent is loaded, as a sparse row's is, its type's range is no useful bound. But a loop that steps
    through a buffer cannot be longer than the buffer, and it is an error if the data say otherwise.
    """
    var = loop.var
    if MEMORY in extent.vars:
        found = accesses(loop.body)
        written = {access.buffer for access in found if access.write}
        lengths = [
            size
            for access in found
            if access.certain and not access.facts and not access.only_at_zero
            for index, size in _dimensions(access)
            if index.coefficient(var) and var not in (index - var.index * index.coefficient(var)).vars
            if written.isdisjoint(load.buffer for load in accesses((Evaluate(index),)))  # else it may step back
        ]
        if not lengths and var.extent > LONGEST_BOUND and row_pointer(extent):
            lengths = [var.extent // 2]  # No row is longer than its pointers can count, and the check needs a bound.
        if lengths and (min(lengths) < var.extent or var.extent > LONGEST_BOUND):
            var = Var(var.name, min(lengths))
            loop = replace(loop, var=var, body=_Narrow(loop.var, var).body(loop.body))
            extent = ops.index(ops.op("at_most", extent, size_of(var.extent)))
    return replace(loop, body=(If(ops.op("lt", var.index, extent), loop.body),))


def _dimensions(access: Access) -> list[tuple[Index, int]]:
    """Each index with its extent, and the flat position too, since `A.data[k]` steps through no single dimension."""
    shape = access.buffer.shape
    flat = [] if any(isinstance(size, Symbolic) for size in shape) else [(ravel(access.indices, shape), prod(shape))]
    return [*zip(access.indices, shape), *flat]


class _Narrow(Rewrite):
    """Replaces a loop variable by a shorter one, and likewise the axes that are bound to it one to one."""

    def __init__(self, old: Var, new: Var) -> None:
        self.shorter = {old: new.index}
        self.extent = new.extent
        super().__init__(self.shorter)

    def stmt(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block):
            axes = list(stmt.definition.axes)
            for position, (axis, binding) in enumerate(zip(axes, stmt.bindings)):
                if binding.atom in self.shorter and axis.var.extent > self.extent:
                    axes[position] = replace(axis, var=Var(axis.var.name, self.extent))
                    self.shorter[axis.var] = axes[position].var.index
            stmt = replace(stmt, definition=replace(stmt.definition, axes=tuple(axes)))
        return super().stmt(stmt)
