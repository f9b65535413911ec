"""Evaluation of a few elements: the last stages of a pipeline are computed only where something reads them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import numpy.ma  # which `np.unique` and `np.median` would import on first use, where a fork does not wait
from numpy.typing import NDArray

from sketchtune.analysis.uses import uses
from sketchtune.builder.tree import allocated_in
from sketchtune.ir import dtypes, ops
from sketchtune.ir.edits import redirect
from sketchtune.ir.evaluator.machine import Cells, Lanes, Machine
from sketchtune.ir.evaluator.magnitudes import Number, magnitude_of
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.flatten import elements
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For, Stmt, Store, nest

_LAZY_STAGES = 16  # each adds some twenty Python frames to a demand
_GATHER_COST = 8  # an element computed on its own costs about so many computed as part of a whole array
_WHOLE_ELEMENTS = 1 << 23  # a larger stage is never stored whole: with magnitudes this is 128 MiB
_REMEMBERED_ELEMENTS = 1 << 12  # an answer up to this size is kept: one number for each row of a sample
_FEW_STEPS = 32  # a stage with more steps of Python than this gets its operands in one demand
_SMALL_BATCH = 32  # the most matrices to take one by one, at some milliseconds of Python each
_SPARSEST_GRID = 2 * _GATHER_COST  # grid points for each wanted element: at worst twice the work, and far less by BLAS


@dataclass(eq=False)
class _Stage:
    """A loop nest that computes each element of its outputs independently, from other buffers."""

    stmt: Stmt
    spatial: list[Var | None]  # the loop of each dimension; None where the dimension is 1 long
    element: Body  # the nest without those loops
    inputs: set[Buffer]
    outputs: list[Buffer]
    computed: int = 0  # how many elements have been computed on demand


class DemandMachine(Machine):
    """Runs a program up to its last stages. Those stay pending, and `gather` computes what is asked of them."""

    def __init__(
        self, initial: Mapping[Buffer, NDArray[Any]], body: Body, keep: Collection[Buffer], **options: Any
    ) -> None:
        super().__init__(initial, **options)
        self.pending: dict[Buffer, _Stage] = {}
        self.remembered: dict[object, Number] = {}
        earlier = Counter(buffer for stmt in body for buffer in {e.buffer for e in elements((stmt,))})
        eager = len(body)
        while eager > max(len(body) - _LAZY_STAGES, 0) and (stage := _stage(body[eager - 1])):
            earlier.subtract({e.buffer for e in elements((stage.stmt,))})
            if any(earlier[buffer] for buffer in stage.outputs) or self.is_stepped(stage.stmt):
                break
            self.pending |= dict.fromkeys(stage.outputs, stage)
            eager -= 1
        self.run_program(body[:eager], keep={*keep, *(b for s in self.pending.values() for b in s.inputs)})

    def gather(self, buffer: Buffer, positions: Any) -> Number:
        """Return a buffer's elements at a vector of row-major positions.

        Each matrix of a small batch is taken by itself, since only then is a product with it a matrix product.
        """
        if not (np.size(positions) and self.is_pending(buffer, np.size(positions))):
            return super().gather(buffer, positions)
        shape, matrices = buffer.shape or (1,), np.zeros_like(positions)
        batch = np.argsort(shape, kind="stable")[:-2]  # The heads of an attention may lie between its rows and columns.
        if prod(shape[axis] for axis in batch) <= _SMALL_BATCH:
            for axis in batch:
                matrices = matrices * shape[axis] + np.unravel_index(positions, shape)[axis]
        order = np.lexsort((positions, matrices))
        pieces = np.split(positions[order], np.flatnonzero(np.diff(matrices[order])) + 1)
        found = [self.scattered(buffer, np.unravel_index(piece, shape)) for piece in pieces]
        back = np.argsort(order)
        values = np.concatenate([number.value for number in found])[back]
        magnitudes = np.concatenate([magnitude_of(number) for number in found])[back] if self.magnitudes else None
        return Number(values, magnitudes if dtypes.is_float(buffer.dtype) else None)

    def scattered(self, buffer: Buffer, coordinates: Sequence[Any]) -> Number:
        """Compute elements by vectors of coordinates. Unless it is sparse, the grid through them is computed whole."""
        lines, inverses = zip(*(np.unique(at, return_inverse=True) for at in coordinates))
        if prod(map(len, lines)) > _SPARSEST_GRID * len(coordinates[0]):
            return self.demand(buffer, coordinates)
        return Number(*(None if array is None else array[inverses] for array in self.demand(buffer, np.ix_(*lines))))

    def load(self, load: Load, lanes: Lanes) -> Number:
        if load.buffer in self.pending:
            coordinates = [at for at, _ in self.coordinates(load, lanes)]
            if self.is_pending(load.buffer, prod(np.broadcast_shapes(*map(np.shape, coordinates)))):
                return self.demand(load.buffer, coordinates)
        return super().load(load, lanes)

    def is_pending(self, buffer: Buffer, demanded: int) -> bool:
        """Whether a buffer is still computed on demand. Once enough is `demanded`, it is computed whole."""
        if stage := self.pending.get(buffer):
            return (stage.computed + demanded) * _GATHER_COST < prod(buffer.shape) or not self.complete(stage)
        return False

    def demand(self, buffer: Buffer, coordinates: Sequence[Any]) -> Number:
        """Compute each distinct element of a pending buffer once, for arrays of coordinates that broadcast together."""
        shape = buffer.shape or (1,)
        axes, inverses = [], []
        for dimensions in _moving_together(coordinates):
            extents = [shape[dimension] for dimension in dimensions]
            joint = np.ravel_multi_index([coordinates[dimension] for dimension in dimensions], extents)
            distinct, inverse = np.unique(joint, return_inverse=True)
            axes.append(dict(zip(dimensions, np.unravel_index(distinct, extents))))
            inverses.append(inverse.reshape(np.shape(joint)))
        # Each tile of a row asks for the row's maximum again.
        key = buffer, *(tuple((dimension, at.tobytes()) for dimension, at in axis.items()) for axis in axes)
        found = self.remembered.get(key) or self.compute_at(self.pending[buffer], buffer, axes)
        if found.value.size <= _REMEMBERED_ELEMENTS:
            self.remembered[key] = found
        return Number(*(None if array is None else _picked(array, inverses) for array in found))

    def complete(self, stage: _Stage) -> bool:
        """Compute a stage whole, after the pending ones that it needs, unless one of them is too large."""
        needed = {stage}
        for other in self.pending.values():  # last first
            if any(buffer in reader.inputs for reader in needed for buffer in other.outputs):
                needed.add(other)
        if any(prod(other.outputs[0].shape) > _WHOLE_ELEMENTS for other in needed):
            return False
        order = [other for other in dict.fromkeys(self.pending.values()) if other in needed]
        self.pending = {buffer: other for buffer, other in self.pending.items() if other not in needed}
        self.run_program(tuple(other.stmt for other in reversed(order)))
        return True

    def with_operands_at_hand(self, body: Body, temporaries: list[Buffer]) -> Body:
        """Copy what a nest reads of pending stages in one demand, if Python steps through it, as for an argmax."""
        copies: dict[Load, Load] = {}
        for use in uses(body) if self.steps(body, 1) > _FEW_STEPS else ():
            load, limits = Load(use.buffer, use.indices), zip(use.indices, use.buffer.shape)
            loops = [var for var in use.loops if var in ops.variables(load)]
            is_plain = all(MEMORY not in i.vars or set(ops.loaded(i)) <= {*temporaries} for i in use.indices)
            is_inside = all(MEMORY in i.vars or 0 <= i.lo <= i.hi < extent for i, extent in limits)
            copy = Buffer(use.buffer.name, tuple(var.extent for var in loops), use.buffer.dtype)
            if (
                use.buffer in self.pending
                and load not in copies
                and is_plain
                and is_inside
                and prod(copy.shape) <= _WHOLE_ELEMENTS
            ):
                temporaries.append(copy)
                self.allocate(copy, {})
                copies[load] = Load(copy, tuple(var.index for var in loops))
                self.run(nest(loops, (Store(copy, copies[load].indices, load),)), Lanes({}, {}))
        return Rewrite(on_load=lambda load: copies.get(load, load)).body(body) if copies else body

    def compute_at(self, stage: _Stage, wanted: Buffer, axes: list[dict[int, NDArray[Any]]]) -> Number:
        """Run a stage on a grid, into buffers of its shape. Each axis lists coordinates for some of the dimensions."""
        points = [Var("point", len(next(iter(axis.values())))) for axis in axes]
        here = tuple(point.index if point.extent > 1 else ZERO for point in points)
        shape = tuple(point.extent for point in points)
        stage.computed += prod(shape)
        indices: dict[int, Index] = {}
        grid: dict[int, NDArray[Any]] = {}
        temporaries: list[Buffer] = []
        for number, (axis, index) in enumerate(zip(axes, here)):
            for dimension, at in axis.items():
                grid[dimension] = at.reshape([-1 if other == number else 1 for other in range(len(axes))])
                if len(steps := np.unique(np.diff(at))) <= 1:  # which keeps a view of an array a view
                    indices[dimension] = index * int(steps.sum()) + int(at[0])
                else:
                    temporaries.append(listed := Buffer("coordinates", at.shape, "int64"))
                    self.memory[listed] = Cells(np.ascontiguousarray(at), None, {})
                    indices[dimension] = ops.index(Load(listed, (index,)))
        compact = {buffer: Buffer(buffer.name, shape, buffer.dtype) for buffer in stage.outputs}
        places = tuple(grid[dimension] for dimension in range(len(wanted.shape)))
        for buffer, small in compact.items():
            self.allocate(small, {}, self.initial[buffer][places] if buffer in self.initial else None)
        rewrite = redirect(lambda load: Load(compact[load.buffer], here) if load.buffer in compact else load)
        rewrite.values = {var: indices[dimension] for dimension, var in enumerate(stage.spatial) if var}
        body = nest([point for point in points if point.extent > 1], rewrite.body(stage.element))
        self.run(self.with_operands_at_hand(body, temporaries), Lanes({}, {}))
        result = self.contents(compact[wanted])
        for temporary in (*temporaries, *compact.values()):
            del self.memory[temporary]
        return result


def _picked(array: NDArray[Any], indices: list[NDArray[Any]]) -> Any:
    """`array[indices]`, with no copy if that is all of it in its own order, as it mostly is."""
    axes = [axis for at in indices for axis, length in enumerate(at.shape) if length > 1]
    if axes == sorted(axes) and all(np.array_equal(at.ravel(), np.arange(n)) for at, n in zip(indices, array.shape)):
        return array.reshape(np.broadcast_shapes(*(at.shape for at in indices)))
    return array[tuple(indices)]


def _moving_together(coordinates: Sequence[Any]) -> list[list[int]]:
    """Group the dimensions, such that the coordinates of different groups vary along different array axes."""
    groups: list[tuple[set[int], list[int]]] = []
    for dimension, at in enumerate(coordinates):
        axes = {axis for axis, length in enumerate(np.shape(at)) if length != 1}
        joined = [group for group in groups if group[0] & axes]
        groups = [group for group in groups if not group[0] & axes]
        earlier = [other for _, dimensions in joined for other in dimensions]
        groups.append((axes.union(*(its for its, _ in joined)), [*earlier, dimension]))
    return [dimensions for _, dimensions in groups]


def _stage(stmt: Stmt) -> _Stage | None:
    loops: list[Var] = []
    body: Body = (stmt,)
    while len(body) == 1 and isinstance(body[0], For):
        loops.append(body[0].var)
        body = body[0].body
    private = set(allocated_in(body))
    found = [element for element in elements(body) if element.buffer not in private]
    outputs = list(dict.fromkeys(element.buffer for element in found if isinstance(element, Store)))
    places = {(element.indices, element.buffer.shape) for element in found if element.buffer in outputs}
    if len(places) != 1:
        return None
    ((indices, shape),) = places
    spatial: list[Var | None] = []
    for index, extent in zip(indices, shape):
        if isinstance(var := index.atom, Var) and var in loops and var.extent == extent:
            loops.remove(var)
            spatial.append(var)
        elif index == ZERO and extent == 1:
            spatial.append(None)
        else:
            return None
    return _Stage(stmt, spatial, nest(loops, body), {element.buffer for element in found} - {*outputs}, outputs)
