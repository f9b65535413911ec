"""The stages of a program as formulas, which algorithms take apart and write anew without regard to loops."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.image import inverse
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Body, Definition, For, If, Stmt, Store, memoised, walk
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.primitives.packing import in_new_loops


@dataclass(frozen=True, slots=True, eq=False)
class Formula:
    """`output = term` at each point of the spatial axes, or else `start` and all the terms, joined by `operator`."""

    output: Load
    spatial: tuple[Var, ...]
    term: Expr
    reduced: tuple[Var, ...] = ()
    operator: str | None = None
    start: Expr | None = None  # by default the operator's identity
    where: Expr = ops.TRUE  # of a reduction: which terms count
    origin: Definition | None = None  # the block that this formula is or replaces; handles to it stay valid

    @staticmethod
    def of_new(
        name: str, spatial: Sequence[Var], term: Expr, reduced: Sequence[Var] = (), operator: str | None = None
    ) -> "Formula":
        """Make the formula of a new intermediate, which has a dimension for each spatial axis."""
        buffer = Buffer(name, tuple(var.extent for var in spatial), term.dtype)
        output = Load(buffer, tuple(var.index for var in spatial))
        return Formula(output, tuple(spatial), term, tuple(reduced), operator if reduced else None)

    @property
    def buffer(self) -> Buffer:
        return self.output.buffer

    @property
    def block(self) -> Block:
        """A block by which a schedule can find a formula of its program."""
        assert self.origin
        return Block(self.origin)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return ops.loaded(self.term, self.start or self.term)

    def axes_at(self, load: Load) -> dict[Var, Index] | None:
        """Return the values of the spatial axes for the element that a load reads, if it is sure to have some."""
        if size(self.spatial) < prod(self.buffer.shape) or any(MEMORY in index.vars for index in load.indices):
            return None
        return inverse(self.output.indices, self.spatial, load.indices)

    def as_stage(self, order: Sequence[Var] | None = None) -> Stmt:
        """Make a block of this formula, alone under its loops. The spatial axes come first, unless in this `order`."""
        buffer, indices = self.buffer, self.output.indices
        body: Body = (Store(buffer, indices, self.term),)
        init: Body = ()
        if self.operator:
            init = (Store(buffer, indices, self.start or stage.identity(self.operator, buffer.dtype)),)
            body = (Store(buffer, indices, ops.op(self.operator, self.output, self.term)),)
            body = body if self.where == ops.TRUE else (If(self.where, body),)
        twins = {var: Var(var.name, var.extent) for var in order or (*self.spatial, *self.reduced)}
        rename = Rewrite({var: twin.index for var, twin in twins.items()})
        axes = tuple(Axis(twin, var in self.reduced) for var, twin in twins.items())
        named = self.origin or Definition(buffer.name, (), ())
        return in_new_loops(replace(named, axes=axes, body=rename.body(body), init=rename.body(init), read_order=()))[0]


def size(axes: Iterable[Var]) -> int:
    return prod(var.extent for var in axes)


def used(expr: Expr, axes: Iterable[Var]) -> list[Var]:
    """List the `axes` that an expression depends on, in the order in which they index its loads."""
    axes, indices = list(axes), (part for part in ops.subexpressions(expr) if isinstance(part, Index))
    return list(dict.fromkeys(var for index in indices for var in axes if var in index.vars))


def loads_of(buffer: Buffer, *exprs: Expr | None) -> list[Load]:
    parts = (part for expr in exprs if expr for part in ops.subexpressions(expr))
    return [part for part in parts if isinstance(part, Load) and part.buffer is buffer]


def formula_at(at: Cursor) -> Formula:
    for formula in formulas(at.root.definition).values():
        if formula.origin is at.definition:
            return formula
    raise at.refusal(
        "is not a complete stage of one store, alone under its own serial loops at the top of the program, whose "
        "inputs are final; choose an algorithm before any other primitive"
    )


@memoised
def formulas(root: Definition) -> dict[Buffer, Formula]:
    """Find the stages that would give the same result at any later place, by the buffer that each alone writes.

    They are in program order. Axes of extent 1 are left out.
    """
    flow, found = dataflow(root), {}
    for nest in root.body:
        loops, block = list[Var](), nest
        while isinstance(block, For) and len(block.body) == 1 and block.kind == "serial" and not block.attrs:
            loops, block = [*loops, block.var], block.body[0]
        if isinstance(block, Block) and not block.guard and (formula := _formula(block.definition)):
            moving = [binding.atom for binding in block.bindings if binding.hi]
            is_whole = all(b.lo == 0 and b.hi == var.hi for var, b in block.axis_values.items()) and size(loops) > 0
            is_plain = len(moving) == len({*moving}) and {*moving} == {var for var in loops if var.extent > 1}
            is_pure = flow.writers(formula.buffer) == [block] and all(map(flow.is_final, flow.inputs(block)))
            if is_whole and is_plain and is_pure:
                found[formula.buffer] = formula
    return found


def _formula(definition: Definition) -> Formula | None:
    store = stage.sole_store(definition)
    if store is None or definition.allocs or not stage.is_complete(definition):
        return None
    units = Rewrite({axis.var: ZERO for axis in definition.axes if axis.var.extent == 1})
    long = [axis for axis in definition.axes if axis.var.extent > 1]
    spatial, reduced = (tuple(axis.var for axis in long if axis.reduce == side) for side in (False, True))
    output = Load(store.buffer, units.indices(store.indices))
    match definition.init, stage.reducer(store):
        case (), _:
            return Formula(output, spatial, units.expr(store.value), origin=definition)
        case (Store(value=start),), (operator, term):
            start = Rewrite(dict.fromkeys(reduced, ZERO)).expr(units.expr(start))
            return Formula(output, spatial, units.expr(term), reduced, operator, start, origin=definition)
    return None


def nest_of(root: Definition, formula: Formula) -> Stmt:
    """Find the loops of one of a program's formulas."""
    return _nests(root)[formula.origin]


@memoised
def _nests(root: Definition) -> Mapping[Definition | None, Stmt]:
    return {stmt.definition: nest for nest in root.body for stmt in walk((nest,)) if isinstance(stmt, Block)}


def readers(root: Definition, buffer: Buffer) -> set[Definition | None]:
    """The blocks that read an intermediate. None stands for any other reader, such as the caller."""
    if buffer not in root.allocs:
        return {None}
    return {read.block.definition if read.block else None for read in dataflow(root).reads(buffer)}
