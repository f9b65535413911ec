"""A primitive that takes a maximum and the sums that depend on it in one pass over chunks: a running softmax."""

from collections.abc import Sequence
from dataclasses import replace

from sketchtune.analysis.access import accesses
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Index, Var, ravel, unravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Stmt
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.primitives.formulas import Formula, formula_at, formulas, loads_of, nest_of, size
from sketchtune.schedule.primitives.weighted_sums import WeightedSum, weighted_sums


def online_reduce(at: Cursor, length: int) -> Block:
    root, top = at.root.definition, formula_at(at)
    if not (sums := weighted_sums(root, top)):
        raise at.refusal(
            "is not a maximum `m` of float32 or float64 values `x` along one axis, with a later sum along that axis "
            "whose terms have the factor `exp(x - m)`"
        )
    if not 1 < length < top.reduced[0].extent:
        raise at.refusal(f"has {top.reduced[0].extent} terms; give a shorter chunk, of at least 2, not {length}")
    chunks = _Pass(top, sums, length)

    # The pass goes where the last sum was, and what depends on the maximum moves behind it.
    known = {nest_of(root, formula): formula for formula in formulas(root).values()}
    end = root.body.index(nest_of(root, sums[-1].formula)) + 1
    before, behind, later = list[Stmt](), list[Stmt](), {top.buffer}
    for nest in root.body[:end]:
        if (old := known.get(nest)) and (old is top or later.intersection(old.inputs)):
            later.add(old.buffer)
            behind += (
                [merge.as_stage() for merge in chunks.merges[old.buffer]] if old.buffer in chunks.merges else [nest]
            )
        else:
            before.append(nest)

    # An intermediate that only the pass still reads is made within it, or is no longer needed.
    gone, needed = dict[Stmt, Buffer](), set[Buffer]()
    for nest in reversed((*before, *behind, *root.body[end:])):
        if (old := known.get(nest)) and old.buffer in root.allocs and old.buffer not in needed and chunks.absorb(old):
            gone[nest] = old.buffer
        else:
            needed.update(access.buffer for access in accesses((nest,)))
    body = (*before, *chunks.nests(), *behind, *root.body[end:])
    allocs = (*(buffer for buffer in root.allocs if buffer not in gone.values()), *chunks.buffers)
    return Block(replace(root, body=tuple(nest for nest in body if nest not in gone), allocs=allocs))


class _Pass:
    """The stages that work on one chunk of one row at a time, and those that merge the chunks' results.

    Until `nests`, their terms use the maximum's own axis, which stands for `chunk * length + within`.
    """

    def __init__(self, top: Formula, sums: Sequence[WeightedSum], length: int) -> None:
        self._top, (self._axis,) = top, top.reduced
        self._chunk, self._within = Var("chunk", -(-self._axis.extent // length)), Var(self._axis.name, length)
        self._rows = (self._chunk, *top.spatial)
        self._stages: list[Formula] = []
        self._weights: dict[Expr, Load] = {}
        self._scales: dict[tuple[float, Expr], Formula] = {}
        # Weights are divided by this power of two, so that a chunk's sum is never above its largest other factor.
        self._headroom = 1 << (length - 1).bit_length()

        self._peak = self._partial(f"{top.buffer.name}_chunk", (), top.term, "max", top.start)
        partials = [self._partial_sum(weighted) for weighted in sums]
        masks = dict.fromkeys(ops.all_of(weighted.conditions) for weighted in sums if weighted.conditions)
        counted = [self._partial("has_terms", (), ops.cast(mask, top.buffer.dtype), "max") for mask in masks]
        state = self._state([*sorted(partials, key=lambda part: -size(part.spatial)), *counted, self._peak])

        has_terms = {mask: state[part] for mask, part in zip(masks, counted)}
        self.merges: dict[Buffer, list[Formula]] = {}
        for weighted, partial in zip(sums, partials):
            scale: Expr = self._scale(weighted, state[self._peak], has_terms)
            for operator, factor in reversed(weighted.outside):
                scale = ops.op(operator, scale, factor)
            term = ops.op("mul", state[partial], scale)
            self.merges[weighted.formula.buffer] = [replace(weighted.formula, term=term, reduced=(self._chunk,))]
        self.merges[top.buffer] = [replace(top, term=state[self._peak], reduced=(self._chunk,)), *self._scales.values()]

    @property
    def buffers(self) -> list[Buffer]:
        return [formula.buffer for formula in (*self._stages, *self._scales.values())]

    def absorb(self, producer: Formula) -> bool:
        """Make a stage a part of the pass, if that reads each element in one chunk of one row. Say if it can go."""
        if any(loads_of(producer.buffer, formula.start) for formula in self._stages):
            return False
        loads = set(loads_of(producer.buffer, *(formula.term for formula in self._stages)))
        if len(loads) != 1:
            return not loads
        at, axes = producer.axes_at(*loads) or {}, [*self._top.spatial, self._axis]
        same = [var for own, index in at.items() for var in axes if index.atom is var and var.extent == own.extent]
        if not len(at) == len(same) == len({*same}) == len(axes):
            return False
        term, start = Rewrite(at).expr(producer.term), producer.start and Rewrite(at).expr(producer.start)
        if start and self._axis in ops.variables(start):
            return False
        new = Formula.of_new(producer.buffer.name, (*self._rows, self._within), term)
        new = replace(new, reduced=producer.reduced, operator=producer.operator, start=start, origin=producer.origin)
        redirect = Rewrite(on_load=lambda load: new.output if load.buffer is producer.buffer else load)
        self._stages = [new, *(replace(formula, term=redirect.expr(formula.term)) for formula in self._stages)]
        return True

    def nests(self) -> list[Stmt]:
        """Make the loops of the pass. A last chunk that is short skips its terms past the end of the row."""
        position = self._chunk.index * self._within.extent + self._within.index
        inside, found = ops.op("lt", position, self._axis.extent), []
        for formula in self._stages:
            term = Rewrite({self._axis: position}).expr(formula.term)
            where = inside if self._within in (*formula.spatial, *formula.reduced) else ops.TRUE
            if not formula.operator:
                term = ops.op("if_then_else", where, term, ops.const(0, term.dtype))
            found.append(replace(formula, term=term, where=where).as_stage())
        return found

    def _partial(
        self, name: str, columns: Sequence[Var], term: Expr, operator: str, start: Expr | None = None
    ) -> Formula:
        formula = Formula.of_new(name, (*self._rows, *columns), term, (self._within,), operator)
        self._stages.append(replace(formula, start=start))
        return formula

    def _partial_sum(self, weighted: WeightedSum) -> Formula:
        columns = [var for var in weighted.formula.spatial if var not in self._rows]
        term = self._with_own_weight(weighted.term, ())
        return self._partial(f"{weighted.formula.buffer.name}_chunk", columns, term, "add")

    def _with_own_weight(self, expr: Expr, conditions: tuple[Expr, ...]) -> Expr:
        """Weigh a term by its chunk's maximum. What all columns share of it is a stage, which other sums may share."""
        if self._top.buffer not in ops.loaded(expr):
            return expr
        if not ops.variables(expr) <= {*self._rows, self._axis, MEMORY}:
            assert isinstance(expr, Op)
            conditions += expr.args[:1] if expr.name in ops.CHOICES else ()
            return ops.op(expr.name, *(self._with_own_weight(arg, conditions) for arg in expr.args))
        shift = _finite(self._peak.output)
        own = Rewrite(on_load=lambda load: shift if load.buffer is self._top.buffer else load).expr(expr)
        term = ops.op("if_then_else", ops.all_of(conditions), ops.op("mul", own, 1 / self._headroom), 0.0)
        if term not in self._weights:
            self._stages.append(Formula.of_new("weights_chunk", (*self._rows, self._within), term))
            self._weights[term] = self._stages[-1].output
        return self._weights[term]

    def _state(self, partials: Sequence[Formula]) -> dict[Formula, Load]:
        """Put a chunk's results side by side, so that the pass has one last stage. Return where each can be read."""
        columns = {part: part.spatial[len(self._rows) :] for part in partials}
        slot = Var("slot", sum(map(size, columns.values())))
        end, term, places = slot.extent, None, dict[Formula, Index]()
        for part, own in reversed(columns.items()):
            start, shape = end - size(own), tuple(var.extent for var in own)
            value = Rewrite(dict(zip(own, unravel(slot.index - start, shape)))).expr(part.output)
            term = ops.op("if_then_else", ops.op("lt", slot.index, end), value, term) if term else value
            end, places[part] = start, ravel([var.index for var in own], shape) + start
        assert term
        self._stages.append(state := Formula.of_new(f"{self._top.buffer.name}_state", (*self._rows, slot), term))
        return {part: Load(state.buffer, (*state.output.indices[:-1], place)) for part, place in places.items()}

    def _scale(self, weighted: WeightedSum, peak: Load, has_terms: dict[Expr, Load]) -> Load:
        """Return what turns a chunk's weights into the row's.

        It is infinite for a row of -inf, whose sum is then NaN as written, unless a mask leaves the row no terms.
        """
        key = weighted.rate, (mask := ops.all_of(weighted.conditions))
        if key not in self._scales:
            shift, top = _finite(peak), self._top.output
            gap = ops.op("select", ops.op("eq", shift, top), 0.0, ops.op("sub", shift, top))
            term = ops.op("mul", ops.op("exp", ops.op("mul", gap, float(weighted.rate))), float(self._headroom))
            if mask in has_terms:
                term = ops.op("select", ops.op("gt", has_terms[mask], 0), term, 0.0)
            self._scales[key] = Formula.of_new(f"{self._top.buffer.name}_scale", self._rows, term)
        return self._scales[key].output


def _finite(maximum: Load) -> Expr:
    """Raise a maximum of -inf to the least number, so that a masked chunk has weights of 0 and not NaN."""
    return ops.op("max", maximum, ops.const(float(dtypes.finfo(maximum.dtype).min), maximum.dtype))
