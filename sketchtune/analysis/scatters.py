"""Recognising scatters: loops whose stores go to elements that data choose. Only accesses count, not kinds of axes."""

from collections.abc import Sequence
from typing import NamedTuple

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, Context, Facts, accesses
from sketchtune.analysis.dependence import written_in
from sketchtune.analysis.sums import term_of
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.flatten import flatten
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.stmt import Block, For, If, Store, definitions, walk


class Label(NamedTuple):
    """The one loaded index by which an iteration picks its part of everything that a loop writes."""

    value: Index
    extent: int
    dims: dict[Buffer, int]  # the dimension of each buffer that it indexes


class Count(NamedTuple):
    """The loop `for var: if facts: element += step`, in which only the element's index in one dimension varies."""

    var: Var
    facts: Facts
    element: Load
    dim: int
    step: Const

    @property
    def label(self) -> Index:
        return self.element.indices[self.dim]

    @property
    def bins(self) -> int:
        return self.element.buffer.shape[self.dim]

    def adding(self, label: Index, times: Expr) -> Store:
        """Make the store that counts a label so many times."""
        buffer, indices = (
            self.element.buffer,
            (*self.element.indices[: self.dim], label, *self.element.indices[self.dim + 1 :]),
        )
        return Store(buffer, indices, ops.op("add", Load(buffer, indices), ops.op("mul", times, self.step)))


def scattered(loop: For) -> dict[Buffer, list[Access]]:
    """The accesses in a loop to each buffer that it writes at a loaded index."""
    written = written_in(loop)
    return {b: found for b, found in written.items() if any(a.write and ops.loaded(*a.indices) for a in found)}


def update_operator(loop: For, buffer: Buffer) -> str | None:
    """Return the operator if all that a loop does to a buffer is `x = x op term`, which may be done in any order."""
    stores = [stmt for stmt in walk(loop.body) if isinstance(stmt, Store) and stmt.buffer.base is buffer]
    found = [access for access in accesses(loop.body) if access.buffer is buffer]
    if _has_views(loop) or len(found) != 2 * len(stores):
        return None
    operators = {"add" if term_of(store) else (stage.reducer(store) or [None])[0] for store in stores}
    return operators.pop() if len(operators) == 1 else None


def label_of(loop: For) -> Label | None:
    """Find a loop's label. It can be worked out ahead of any condition, and the loop does not change it."""
    written = written_in(loop)
    blocks = [stmt for stmt in walk(loop.body) if isinstance(stmt, Block)]
    if not written or _has_views(loop) or any(ops.loaded(*block.bindings) for block in blocks):
        return None
    first, changing = (
        next(iter(written.values()))[0],
        {*written, *(b for block in blocks for b in block.definition.allocs)},
    )
    for index, extent in zip(first.indices, first.buffer.shape):
        if MEMORY in index.vars and changing.isdisjoint(ops.loaded(index)) and cannot_fail(index):
            dims = {buffer: dim for buffer, found in written.items() for dim in _dims(found, index, extent)[:1]}
            if len(dims) == len(written):
                return Label(index, extent, dims)
    return None


def _dims(found: Sequence[Access], index: Index, extent: int) -> list[int]:
    shape = found[0].buffer.shape
    return [dim for dim, size in enumerate(shape) if size == extent and all(a.indices[dim] == index for a in found)]


def count_in(loop: For) -> Count | None:
    """Describe a loop that holds only a block that counts labels, under no condition on data."""
    match loop.body:
        case (Block(definition),) if not (definition.init or definition.regions or definition.allocs):
            body, context = flatten(loop.body), Context()
        case _:
            return None
    while len(body) == 1 and isinstance(branch := body[0], If) and not branch.orelse:
        body, context = branch.body, context.assuming(branch.condition)
    match body:
        case (Store(buffer, indices) as store,) if buffer.dtype in dtypes.INTEGERS and context.certain:
            dims = [dim for dim, index in enumerate(indices) if index.vars & {MEMORY, loop.var}]
            if isinstance(step := term_of(store), Const) and len(dims) == 1 and MEMORY in indices[dims[0]].vars:
                return Count(loop.var, context.facts, Load(buffer, indices), dims[0], step)
    return None


def cannot_fail(index: Index) -> bool:
    """Whether an index can be worked out under any condition: it has no check, and its loads stay in their buffers."""
    for part in ops.subexpressions(index):
        if isinstance(part, Op) and part.name in ops.CHECKS:
            return False
        if isinstance(part, Load) and any(i.lo < 0 or i.hi >= n for i, n in zip(part.indices, part.buffer.shape)):
            return False
    return True


def _has_views(loop: For) -> bool:
    return any(definition.regions for definition in definitions(loop.body))
