"""The primitive that turns an argmax into plain maxima and minima, whose terms may come in any order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.selections import Selection, selection
from sketchtune.analysis.stage import identity
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import UNLIKELY
from sketchtune.ir.expr import Expr, Load
from sketchtune.ir.index import ZERO, Index, Var, unravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Body, Definition, For, If, nest
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind
from sketchtune.schedule.primitives.formulas import Formula, size


def selection_at(at: Cursor) -> Selection | None:
    """Describe a selection that is alone under its own serial loops at the top of the program."""
    if len(at.path) == 1 or len(at.nest.path) != 2:
        return None
    if any(loop.kind != "serial" or loop.attrs or not loop.extent for loop in at.loops):
        return None
    found = selection(at.block, [loop.var for loop in at.loops])
    # The new stages run for every row, and would read the start of one that the guard leaves out.
    if not found or any(ops.variables(condition).intersection(found.rows) for condition in at.block.guard):
        return None
    return found if 1 < size(found.terms) < 1 << 31 else None


def decompose_argmax(at: Cursor, chunk: int | None) -> Block:
    """for i, k:                          for i, k: best[i] = max(best[i], X[i, k])
        if X[i, k] > V[i]:        ->    for i, k: first[i] = min(first[i], k if X[i, k] == best[i] else n - 1)
            V[i], I[i] = X[i, k], k     for i: the init, and the update for k = first[i] alone

    With chunks, `best` is made from their maxima, and only the first chunk that holds it is searched. A row whose best
    term is a NaN, or ties with the init, is reduced as written, so every rule for those is kept.
    """  # fmt: skip
    if (found := selection_at(at)) is None:
        raise at.refusal(
            "is no argmax or argmin of several terms, alone under its own serial loops at the top of the program; "
            "decompose it before any other primitive"
        )
    if chunk is not None and not 1 <= chunk <= size(found.terms):
        raise at.refusal(f"has {size(found.terms)} terms, so a chunk must have from 1 to so many, not {chunk}")
    search = _Search(found, at.block.name, chunk)
    positions = [search.position(is_last) for is_last in _ties(at, found)]
    as_written = For(found.terms[0], nest(found.terms[1:], (at.block,)), attrs={UNLIKELY: 1})
    choice = If(ops.op("ge", positions[0], 0), (_winner(at.block, found, positions),), (as_written,))
    root = at.nest.replace(*(formula.as_stage() for formula in search.stages), *nest(found.rows, (choice,)))
    return reallocate(refind(root, at.scope), add=tuple(formula.buffer for formula in search.stages))


def _ties(at: Cursor, found: Selection) -> list[bool]:
    """Whether the first of the best terms is needed (False), the last (True), or both, by the outputs that are used."""
    flow, allocs = dataflow(at.scope.definition), at.scope.definition.allocs
    used = [b for b in found.takes_last if b not in allocs or any(r.block is not at.block for r in flow.reads(b))]
    return sorted({found.takes_last[buffer] for buffer in used}) or [False]


class _Search:
    """Makes the stages that find the best key of each row, and the positions at which it stands."""

    def __init__(self, found: Selection, name: str, chunk: int | None) -> None:
        self._found, self._name, self._count = found, name, size(found.terms)
        self._key = ops.cast(found.key, "uint8" if found.key.dtype == "bool" else dtypes.widened(found.key.dtype))
        self._term = Var("k", chunk or self._count)
        self._chunk = Var("chunk", -(-self._count // self._term.extent))
        self.stages: list[Formula] = []
        counted = ops.op("if_then_else", found.where, self._key, identity(found.operator, self._key.dtype))
        if self._chunk.extent == 1:
            self._tops = None
            self._best = self._reduce(found.operator, found.operator, self._at(self._term.index, counted), self._term)
        else:
            term = self._at(self._start(self._chunk.index) + self._term.index, counted)
            self._tops = self._reduce("chunks", found.operator, term, self._term, self._chunk)
            self._best = self._reduce(found.operator, found.operator, self._tops, self._chunk)

    def position(self, is_last: bool) -> Load:
        """Add the stages that find the first or the last of the best terms. It is -1 where that does not decide."""
        side, start = "last" if is_last else "first", ZERO
        if self._tops:
            start = self._start(self._find(f"{side}_chunk", ops.op("eq", self._tops, self._best), self._chunk, is_last))
        is_best = ops.op("and", self._found.where, ops.op("eq", self._key, self._best))
        place = start + self._find(side, self._at(start + self._term.index, is_best), self._term, is_last)
        # With this test among the stages, nothing else reads their results, and so they can be fused row by row.
        init = ops.cast(self._found.start, self._best.dtype)
        is_decided = ops.op("or", ops.op("lt", self._best, init), ops.op("gt", self._best, init))
        position = ops.op("select", is_decided, ops.cast(place, "int32"), -1)
        self.stages.append(Formula.of_new(f"{self._name}_{side}_position", self._found.rows, position))
        return self.stages[-1].output

    def _start(self, chunk: Index) -> Index:
        """The last chunk overlaps the one before it, so that all have one length."""
        return ops.index(ops.op("min", chunk * self._term.extent, self._count - self._term.extent))

    def _at(self, position: Index, expr: Expr) -> Expr:
        return Rewrite(_terms_at(self._found, position)).expr(expr)

    def _find(self, suffix: str, condition: Expr, axis: Var, is_last: bool) -> Index:
        term = ops.op("select", condition, ops.cast(axis.index, "int32"), 0 if is_last else axis.hi)
        return ops.clamped(self._reduce(suffix, "max" if is_last else "min", term, axis), axis.extent)

    def _reduce(self, suffix: str, operator: str, term: Expr, axis: Var, *kept: Var) -> Load:
        self.stages.append(Formula.of_new(f"{self._name}_{suffix}", (*self._found.rows, *kept), term, [axis], operator))
        return self.stages[-1].output


def _terms_at(found: Selection, position: Index) -> Mapping[Var, Index]:
    return dict(zip(found.terms, unravel(position, tuple(var.extent for var in found.terms))))


def _winner(block: Block, found: Selection, positions: Sequence[Load]) -> Block:
    """Make the block that runs the init, and then the update for the terms at these positions."""
    old, axes = block.definition, {var: Var(f"v_{var.name}", var.extent) for var in found.rows}
    allocs = {buffer: replace(buffer) for buffer in old.allocs}
    bind, rename = Rewrite(block.axis_values, allocs), Rewrite({var: axis.index for var, axis in axes.items()})
    update: Body = (If(ops.all_of(block.guard), old.body),) if block.guard else old.body

    def run(part: Body, position: Index) -> Body:
        return Rewrite(_terms_at(found, position)).body(bind.body(part))

    first, *last = (ops.clamped(position, size(found.terms)) for position in positions)
    again = (If(ops.op("ne", position, first), run(update, position)) for position in last)
    body = rename.body((*run(old.init, ZERO), *run(update, first), *again))
    definition = Definition(f"{old.name}_winner", tuple(map(Axis, axes.values())), body, allocs=tuple(allocs.values()))
    return Block(definition, tuple(var.index for var in axes))
