"""Giving a fused group sizes of its own, as few and as plain as it can have, in place of the model's.

A dense layer over `[batch, length, 384]` becomes a product of `batch * length` rows, and a convolution deep in a
network has its own height, not `(height + 15) // 16`. So equal layers share a workload, tiles span a whole batch, and
a kernel is tuned over the sizes that matter to it. On a GPU fixed dimensions are merged too: TMA moves a tile only if
its rows lie along one dimension, and otherwise the operand is copied first.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, TypeAlias

from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import Digit, Index, Size, Symbolic, Var
from sketchtune.ir.resize import resized
from sketchtune.ir.rewrite import Rewrite, substitute
from sketchtune.ir.sizes import is_fixed, size_of, size_variables
from sketchtune.ir.spelling import Namer, identifier
from sketchtune.language.func import PrimFunc
from sketchtune.models.dims import Dim, bounds, common_factor, dims_of, is_ranged, sizes_in
from sketchtune.models.formulas import Call, Formula

Place: TypeAlias = Var | tuple[Buffer, int]  # an axis of a formula, or a dimension of a buffer


class Group(NamedTuple):
    formulas: Sequence[Formula]
    buffers: dict[Buffer, Buffer]  # for each buffer of the formulas, the model's buffer with the same memory
    products: dict[Size, Index]  # the sizes that the formulas have besides the model's, in terms of those


class _Classes:
    """Sorts axes and dimensions into classes: an axis is in one class with each dimension that it runs over in full.

    A class is free if its axes are used for nothing else, and its dimensions are indexed in no other way. The formulas
    then hold for any extent of it.
    """

    def __init__(self, formulas: Sequence[Formula]) -> None:
        self._parent: dict[Place, Place] = {}
        self._bound: list[Place] = []
        self.rows: list[list[Place]] = []  # the dimensions of each buffer, and the axes of each formula, in order
        for formula in formulas:
            self.rows += [[*formula.axes], [*formula.reduce_axes]]
            for expr in filter(None, (Load(formula.output, formula.element), formula.value, formula.init)):
                self._visit(expr)
        self._not_free = set(map(self.of, self._bound))
        self._repeated: set[Place] = set()
        for formula in formulas:
            found = [self.of(axis) for axis in formula.axes + formula.reduce_axes]
            self._repeated.update(each for each in found if found.count(each) > 1)

    def of(self, place: Place) -> Place:
        while place in self._parent:
            place = self._parent[place]
        return place

    def runs(self) -> list[list[Place]]:
        """Return the free classes, in runs of those that only ever occur side by side."""
        before: dict[Place, set[Place | None]] = {}
        after: dict[Place, set[Place | None]] = {}
        for row in self.rows:
            for outer, inner in pairwise([None, *map(self.of, row), None]):
                if outer is not None:
                    after.setdefault(outer, set()).add(inner)
                if inner is not None:
                    before.setdefault(inner, set()).add(outer)
        free = [each for each in after if each not in self._not_free]
        single = [each for each in free if each not in self._repeated]
        following = {a: b for a in single for b in single if after[a] == {b} and before[b] == {a}}
        runs = [[each] for each in free if each not in following.values()]
        for run in runs:
            while run[-1] in following:
                run.append(following[run[-1]])
        return runs

    def _visit(self, expr: Expr) -> None:
        if isinstance(expr, Load):
            self.rows.append([(expr.buffer, dim) for dim in range(len(expr.indices))])
            for place, index in zip(self.rows[-1], expr.indices):
                if type(axis := index.atom) is Var and _extent(axis) == _extent(place):
                    if (own := self.of(axis)) != (other := self.of(place)):
                        self._parent[own] = other
                else:
                    self._bound.append(place)
                    self._visit(index)
            return
        if isinstance(expr, Index):
            self._bound += [atom for atom, _ in expr.terms if isinstance(atom, Var)]
        for child in ops.children(expr):
            self._visit(child)


def _extent(place: Place) -> Any:
    return dims_of([place.extent if isinstance(place, Var) else place[0].shape[place[1]]])[0]


class _Substitution(Rewrite):
    """Also replaces whole expressions of sizes, so that a mean divides by the size that its sum runs over."""

    def __init__(self, own: dict[Dim, Size], **parts: Any) -> None:
        super().__init__(**parts)
        self._own = own

    def index(self, index: Index) -> Index:
        if index.terms and is_fixed(index):
            factor = common_factor(whole := Dim(index))
            if size := self._own.get(whole // factor):
                return size.index * factor
        return super().index(index)


def with_merged_dimensions(old_formulas: Sequence[Formula], fixed_too: bool) -> Group:
    """Merge each ranged dimension with those outside it where that is possible, and give products a size each.

    Unless `fixed_too`, merging stops at the innermost ranged dimension, and those within it are left as they are.
    """
    classes = _Classes(old_formulas)
    own: dict[Dim, Size] = {}
    extents: dict[Place, int | None] = {}  # the new extent of a class, or None if it is merged into the next
    for run in classes.runs():
        while run and not (fixed_too or is_ranged([_extent(run[-1])])):
            run.pop()
        if run and not is_ranged(list(map(_extent, run))):
            extents |= dict.fromkeys(run[:-1]) | {run[-1]: prod(map(_extent, run))}
        elif run:
            extent: Any = prod(map(_extent, run))
            factor = common_factor(extent)
            if len(sizes := sizes_in(extent)) > 1 or sum(is_ranged([_extent(each)]) for each in run) > 1:
                if (part := extent // factor) not in own:
                    own[part] = Size("_".join(size.name for size in sizes), *bounds(part))
                extent = Dim(own[part].index * factor)
            extents |= dict.fromkeys(run[:-1]) | {run[-1]: Symbolic(extent.expr)}

    def kept(places: Sequence[Any], old: Sequence[int]) -> dict[Any, int]:
        new = {place: extents.get(classes.of(place), extent) for place, extent in zip(places, old)}
        return {place: extent for place, extent in new.items() if extent is not None}

    shapes = {
        b: kept([(b, dim) for dim in range(len(b.shape))], b.shape) for f in old_formulas for b in (*f.inputs, f.output)
    }
    buffers = {old: replace(old, shape=tuple(shape.values())) for old, shape in shapes.items()}

    def merged(load: Load) -> Load:
        return Load(buffers[load.buffer], tuple(load.indices[dim] for _, dim in shapes[load.buffer]))

    formulas = []
    for formula in old_formulas:
        every = formula.axes + formula.reduce_axes
        axes = {axis: Var(axis.name, extent) for axis, extent in kept(every, [axis.extent for axis in every]).items()}
        rewrite = _Substitution(own, values={old: new.index for old, new in axes.items()}, on_load=merged)
        spatial, reduced = (tuple(axes[a] for a in side if a in axes) for side in (formula.axes, formula.reduce_axes))
        value, init = rewrite.expr(formula.value), formula.init and rewrite.expr(formula.init)
        formulas.append(Formula(buffers[formula.output], spatial, value, formula.nodes, reduced, init, formula.attrs))
    return Group(formulas, {new: old for old, new in buffers.items()}, {size: part.expr for part, size in own.items()})


def with_own_sizes(call: Call, products: Mapping[Size, Index]) -> Call:
    """Give a call's function its own sizes, and the call their values."""
    func, names = call.func, Namer()
    values: dict[Size, Index] = {}
    for size in size_variables(func):
        name = names.fresh(identifier("_".join(re.findall(r"\w+", size.name))))
        func, new, value = _replaced(func, size, name)
        values[new] = substitute(value, dict(products.items()))
    return replace(call, func=func, sizes=tuple(values[size] for size in size_variables(func)))


def _replaced(func: PrimFunc, size: Size, name: str) -> tuple[PrimFunc, Size, Index]:
    """Replace a size by a new one, which is a quotient of it if the function needs no more. Return its value too."""
    extents = [size_of(extent) for buffer in func.buffers for extent in buffer.shape]
    quotients = {atom for extent in extents for atom, _ in extent.terms if isinstance(atom, Digit) and not atom.modulus}
    own = [digit for digit in quotients if digit.source.terms == size.index.terms]
    for digit in sorted(own, key=lambda digit: (digit.divisor, digit.source.const)):
        new, rest = Size(name, digit.lo, digit.hi), Size("rest", 0, digit.divisor - 1)
        divided = resized(func, {size: new.index * digit.divisor + rest.index - digit.source.const})
        if rest not in size_variables(divided):
            return divided, new, Index(0, ((digit, 1),))
    new = Size(name, size.lo, size.hi, size.step)
    return resized(func, {size: new.index}), new, size.index
