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
from sketchtune.ir.rewrite import free_vars
from sketchtune.ir.sizes import has_extern
from sketchtune.ir.stmt import Block, Definition, For, If, Stmt, Store, definitions, walk
from sketchtune.ir.trips import is_harmless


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


class Update(NamedTuple):
    """The statement `if where: element = element op term`, in which the index in one dimension is loaded."""

    where: Expr
    element: Load
    dim: int
    operator: str
    term: Expr


def scattered(loop: For) -> dict[Buffer, list[Access]]:
    """The accesses in a loop to each buffer that it writes at a loaded index."""
    written = written_in(loop)
    return {b: found for b, found in written.items() if any(a.write and ops.loaded(*a.indices) for a in found)}


def update_operator(loop: For, buffer: Buffer) -> str | None:
    """Return the operator if all that a loop does to a buffer is `x = x op term`, which may be done in any order."""
    if _has_views(loop) or has_extern(loop.body) or stage.multiplies_floats(loop.body):
        return None
    body, operators = flatten(loop.body), dict[Stmt, str | None]()
    for stmt in walk(body):
        match stmt:
            case If(condition, (Store() as store,), ()) if store.buffer is buffer:
                operators[store] = _extremum(ops.conjuncts(condition), store)
            case Store() if stmt.buffer is buffer and not operators.get(stmt):
                operators[stmt] = "add" if term_of(stmt) else (stage.reducer(stmt) or [None])[0]
    kinds, count = set(operators.values()), sum(access.buffer is buffer for access in accesses(body))
    return kinds.pop() if len(kinds) == 1 and count == 2 * len(operators) else None


def _extremum(conditions: Sequence[Expr], store: Store) -> str | None:
    """Recognise `if term > x: x = term`. Unlike "max" it passes over a NaN, but partial results then hold none."""
    term, running = store.value, Load(store.buffer, store.indices)
    for condition in conditions:
        match condition:
            case Op("gt" | "ge" | "lt" | "le" as name, sides) if sides in ((term, running), (running, term)):
                return "max" if (name in ("gt", "ge")) == (sides[0] == term) else "min"
    return None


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
        if MEMORY in index.vars and changing.isdisjoint(ops.loaded(index)) and is_harmless(index):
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
        case (Block(definition),) if not (
            definition.init or definition.regions or definition.allocs or has_extern(loop.body)
        ):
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


def scalar_update(definition: Definition) -> Update | None:
    """Describe a block that makes one update, to a row of bins that exists whatever the condition says."""
    where: Expr = ops.TRUE
    body = definition.body
    while len(body) == 1 and isinstance(branch := body[0], If) and not branch.orelse:
        where, body = ops.op("and", where, branch.condition), branch.body
    if definition.init or definition.regions or free_vars(definition) or has_extern(body):
        return None
    match body:
        case (Store(buffer, indices) as store,) if buffer not in definition.allocs and all(buffer.shape):
            dims = [dim for dim, index in enumerate(indices) if MEMORY in index.vars]
            exists = all(MEMORY in i.vars or 0 <= i.lo <= i.hi < n for i, n in zip(indices, buffer.shape))
            found = ("add", term) if (term := term_of(store)) else stage.reducer(store)
            if found and exists and len(dims) == 1:
                return Update(where, Load(buffer, indices), dims[0], *found)
    return None


def _has_views(loop: For) -> bool:
    return any(definition.regions for definition in definitions(loop.body))
