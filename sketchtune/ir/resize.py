"""Putting expressions of other sizes in the place of a function's sizes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from sketchtune.ir.expr import Buffer, Region
from sketchtune.ir.function import Function
from sketchtune.ir.index import Index, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Definition, For, Stmt

F = TypeVar("F", bound=Function)


def resized(func: F, values: Mapping[Var, Index]) -> F:
    """Replace sizes in shapes, extents and expressions. A value must stay within the range of the size it replaces."""
    rewrite = Resize(values)
    return replace(func, buffers=tuple(map(rewrite.declared, func.buffers)), root=rewrite.definition(func.root))


class Resize(Rewrite):
    """A rewrite that reaches extents too. So each loop, axis and buffer that it passes is declared anew."""

    values: dict[Var, Index]

    def __init__(self, values: Mapping[Var, Index]) -> None:
        super().__init__(dict(values), on_load=lambda load: load)  # with a hook, no block is passed over

    def declared(self, old: Buffer) -> Buffer:
        strides, window = old.strides and self._extents(old.strides), old.window and self.region(old.window)
        self.buffers[old] = replace(old, shape=self._extents(old.shape), strides=strides, window=window)
        return self.buffers[old]

    def region(self, region: Region) -> Region:
        return replace(super().region(region), sizes=self._extents(region.sizes))

    def stmt(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, var=self._bound(stmt.var), body=self.body(stmt.body))
        return super().stmt(stmt)

    def definition(self, old: Definition) -> Definition:
        axes = tuple(replace(axis, var=self._bound(axis.var)) for axis in old.axes)
        allocs, views = (tuple(map(self.declared, side)) for side in (old.allocs, old.views))
        return replace(super().definition(replace(old, allocs=(), views=())), axes=axes, allocs=allocs, views=views)

    def _bound(self, old: Var) -> Var:
        new = Var(old.name, *self._extents((old.extent,)))
        self.values[old] = new.index
        return new

    def _extents(self, extents: tuple[int, ...]) -> tuple[int, ...]:
        sizes = (self.index(extent.size) if isinstance(extent, Symbolic) else Index(extent) for extent in extents)
        return tuple(Symbolic(size) if size.terms else size.const for size in sizes)
