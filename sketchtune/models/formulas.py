"""A model as a list of formulas over buffers: the form in which it is simplified, laid out and fused.

Dimensions and axes of extent 1 are gone, so a squeeze is a plain copy, and a 1x1 convolution a product of matrices.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import TypeAlias

import numpy as np

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.analysis.constants import LAYOUT_FREE
from sketchtune.forks import cached_property
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import ZERO, Atom, Digit, Index, Opaque, Size, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import size_of
from sketchtune.ir.spelling import Namer
from sketchtune.ir.stmt import Attrs, Block, Body, Definition, For, Stmt, Store
from sketchtune.language.func import PrimFunc
from sketchtune.language.te.stages import in_loops
from sketchtune.models.dims import dims_of
from sketchtune.models.expansion import Use
from sketchtune.models.graph import Constant, Graph, Node, derived, without_dead_code

NAMED_OPERATORS = 3  # in a workload's name; a layer norm that is spelt out has seven kinds


@dataclass(frozen=True, eq=False)
class Formula:
    """The statement `output[axes] = value`. In a reduction, the element starts as `init`, and `value` updates it."""

    output: Buffer
    axes: tuple[Var, ...]
    value: Expr
    nodes: tuple[Node, ...]  # the nodes whose work it does; the last is the one that it came from
    reduce_axes: tuple[Var, ...] = ()
    init: Expr | None = None
    attrs: Attrs = field(default_factory=dict)

    @property
    def element(self) -> tuple[Index, ...]:
        return tuple(axis.index for axis in self.axes)

    @cached_property
    def loads(self) -> list[Load]:
        exprs = (expr for root in (self.value, self.init) if root for expr in ops.subexpressions(root))
        return list(dict.fromkeys(e for e in exprs if isinstance(e, Load) and e.buffer is not self.output))

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.buffer for load in self.loads))

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.output,)

    @property
    def reducer(self) -> tuple[str, Expr] | None:
        """The operation of a reduction whose axes may be reordered, and its operand. It is None for other formulas."""
        return stage.reducer(Store(self.output, self.element, self.value))

    def reads_one_to_one(self, buffer: Buffer) -> bool:
        """Whether the formula reads every element of `buffer` exactly once, each for one element of its output."""
        first, *others = (load for load in self.loads if load.buffer is buffer)
        is_same_size = prod(dims_of(buffer.shape)) == prod(dims_of(self.output.shape))
        return not (self.reduce_axes or others) and is_same_size and set(first.indices) == set(self.element)

    def with_loads(self, new: Callable[[Load], Expr]) -> Formula:
        rewrite = Rewrite(on_load=new).expr
        return replace(self, value=rewrite(self.value), init=self.init and rewrite(self.init))

    def nest(self) -> Body:
        init = (Store(self.output, self.element, self.init),) if self.init else ()
        body = (Store(self.output, self.element, self.value),)
        return in_loops(Definition(self.output.name, (), body, init, attrs=self.attrs), self.axes, self.reduce_axes)


@dataclass(frozen=True, eq=False)
class Call:
    """A call of a function on `inputs` and then `outputs`. A buffer may differ from its parameter in shape."""

    func: PrimFunc = field(repr=False)
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    nodes: tuple[Node, ...]
    clears: bool = False  # whether its outputs have to start as zeros
    sizes: tuple[Index, ...] = ()  # for each of `size_variables(func)`, its value in terms of the model's sizes


@dataclass(frozen=True, eq=False)
class View:
    """A reshape that copies nothing: `output` is the memory of `source` in another shape."""

    output: Buffer
    source: Buffer

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.source,)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.output,)


@dataclass(frozen=True, eq=False)
class Append:
    """A write in place: `output` is the memory of `source`, with `rows` from `start` on along the dimension `dim`."""

    output: Buffer
    source: Buffer
    rows: Buffer
    dim: int
    start: Index

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.source, self.rows

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.output,)


Step: TypeAlias = Formula | Call | View | Append


@dataclass(frozen=True, eq=False)
class Program:
    """A model as steps over buffers. Each step comes after those whose results it reads."""

    steps: Sequence[Step]
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, Buffer]
    constants: Mapping[Buffer, Constant]

    @cached_property
    def readers(self) -> dict[Buffer, list[Step]]:
        found: dict[Buffer, list[Step]] = {buffer: [] for step in self.steps for buffer in step.outputs}
        for step in self.steps:
            for buffer in step.inputs:
                found.setdefault(buffer, []).append(step)
        return found

    @cached_property
    def exposed(self) -> set[Buffer]:
        """The buffers that a call, a view or the user sees. They cannot be fused away or leave row-major order."""
        others = [step for step in self.steps if not isinstance(step, Formula)]
        return {*self.inputs.values(), *self.outputs.values()}.union(*(step.inputs + step.outputs for step in others))

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    def with_steps(self, steps: Sequence[Step]) -> Program:
        """Return the program with these steps, less those that no output depends on."""
        return replace(self, steps=without_dead_code(steps, self.outputs.values()))


def as_program(graph: Graph) -> Program:
    """Expand each node into formulas, or into one call if it is a user's or has a stage that is no formula."""
    buffers = {name: _squeezed(Buffer(name, kind.shape, kind.dtype)) for name, kind in graph.types.items()}
    steps: list[Step] = []
    for node in graph.nodes:
        results = list(filter(None, node.outputs))
        func, names = Use(node, graph.types, graph.constants).as_func(results)
        for name, buffer in zip(results, func.buffers[len(names) :]):
            buffers[name] = replace(buffers[name], name=buffer.name)
        inputs, outputs = (tuple(buffers[name] for name in side) for side in (names, results))
        if formulas := not node.implementation.custom and _formulas(func, inputs + outputs, node):
            steps += formulas
        else:
            marked = [position for position, name in enumerate(names) if name in graph.constants]
            func = replace(func, name=node.operator.lower(), attrs={LAYOUT_FREE: marked} if marked else {})
            steps.append(Call(func, inputs, outputs, (node,), clears=True))
    constants = {buffers[name]: derived(np.squeeze, constant) for name, constant in graph.constants.items()}
    ends = ({name: buffers[name] for name in side} for side in (graph.inputs, graph.outputs))
    return Program([], next(ends), next(ends), constants).with_steps(steps)  # a node need not read all its inputs


def nodes_of(steps: Iterable[Formula | Call]) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(node for step in steps for node in step.nodes))


def nests_of(formulas: Iterable[Formula]) -> Body:
    return tuple(nest for formula in formulas for nest in formula.nest())


def name_of(group: Sequence[Formula]) -> str:
    """Name a fused group by its first few operators, starting with the one that makes its first reduction."""
    start = next((position for position, formula in enumerate(group) if formula.reduce_axes), None)
    nodes = nodes_of(group) if start is None else (group[start].nodes[-1], *nodes_of(group[start + 1 :]))
    return "_".join(list(dict.fromkeys(node.operator.rpartition(".")[2].lower() for node in nodes))[:NAMED_OPERATORS])


def pattern_of(group: Sequence[Formula], constants: Collection[Buffer]) -> tuple[Hashable, list[Buffer]]:
    """Return a key that groups share if they differ only in their buffers and names, and those buffers in its order."""
    numbers: dict[Var | Buffer, int] = {}

    def of(part: Expr | Atom | Buffer | None) -> Hashable:
        match part:
            case Index():
                return part.const, *[(of(atom), coefficient) for atom, coefficient in part.terms]
            case Var() | Buffer() if not isinstance(part, Size):
                return numbers.setdefault(part, len(numbers))
            case Load():
                return "load", of(part.buffer), *map(of, part.indices)
            case Op():
                return part.name, part.dtype, *map(of, part.args)
            case Digit():
                return "digit", of(part.source), part.divisor, part.modulus
            case Opaque():
                return of(part.expr)
        return part

    parts = [(*map(of, (f.output, f.value, f.init, *f.axes, *f.reduce_axes)), repr(f.attrs)) for f in group]
    buffers = [each for each in numbers if isinstance(each, Buffer)]
    extents = [size_of(each.extent) for each in numbers if isinstance(each, Var)]
    kinds = [(b.dtype, b in constants, *map(size_of, b.shape)) for b in buffers]
    return (*parts, *extents, *kinds), buffers


def as_call(name: str, body: Body, output: Buffer, nodes: tuple[Node, ...], constants: Collection[Buffer]) -> Call:
    """Wrap loop nests in a call. Its parameters are the buffers that they only read, in order, and then `output`."""
    found = accesses(body)
    written = dict.fromkeys(access.buffer for access in found if access.write)
    inputs = tuple(dict.fromkeys(access.buffer for access in found if access.buffer not in written))
    names, hints = Namer(), {buffer: "weight" if buffer in constants else "data" for buffer in inputs}
    rename = Rewrite(buffers={b: replace(b, name=names.fresh(hints.get(b, b.name))) for b in (*inputs, *written)})
    blocks = Namer(["root"])
    body = tuple(_renamed(nest, blocks) for nest in rename.body(body))
    root = Definition("root", (), body, allocs=tuple(rename.buffer(b) for b in written if b is not output))
    marked = [position for position, buffer in enumerate(inputs) if buffer in constants]
    func = PrimFunc(name, tuple(map(rename.buffer, (*inputs, output))), root, {LAYOUT_FREE: marked} if marked else {})
    return Call(func, inputs, (output,), nodes)


def _renamed(nest: Stmt, names: Namer) -> Stmt:
    if isinstance(nest, For):
        return replace(nest, body=(_renamed(nest.body[0], names),))
    assert isinstance(nest, Block)
    return replace(nest, definition=replace(nest.definition, name=names.fresh(nest.name)))


def _formulas(func: PrimFunc, arguments: Sequence[Buffer], node: Node) -> list[Formula]:
    """Return a formula for each stage of a function, or none at all if a stage is no formula or a buffer is empty."""
    buffers = {own: _squeezed(own) for own in func.root.allocs} | dict(zip(func.buffers, arguments))
    definitions = [_compute_block(nest) for nest in func.root.body]
    if not all(definitions) or not all(prod(buffer.shape) for buffer in buffers):
        return []

    def squeezed(load: Load) -> Expr:
        kept, dropped = (
            [i for i, n in zip(load.indices, load.buffer.shape) if _is_kept(n) == side] for side in (True, False)
        )
        return ops.with_checks(Load(buffers[load.buffer], tuple(kept)), ops.bounds_checked(dropped, [1] * len(dropped)))

    formulas = []
    for definition in filter(None, definitions):
        (*_, start), (store,) = (None, *definition.init), definition.body
        assert isinstance(store, Store)
        new = {a: Var(a.var.name.removeprefix("v_"), a.var.extent) for a in definition.axes if _is_kept(a.var.extent)}
        axes, reduced = (tuple(var for axis, var in new.items() if axis.reduce == side) for side in (False, True))
        values = {axis.var: new[axis].index if axis in new else ZERO for axis in definition.axes}
        rewrite, output = Rewrite(values, on_load=squeezed).expr, buffers[store.buffer]
        value, init = rewrite(store.value), rewrite(start.value) if isinstance(start, Store) else None
        if init and not reduced:
            value, init = substituted(value, output, (), init), None
        formulas.append(Formula(output, axes, value, (node,), reduced, init, definition.attrs))
    return formulas


def substituted(expr: Expr, buffer: Buffer, axes: Sequence[Var], value: Expr) -> Expr:
    """Return `expr` with `value` in the place of each load of `buffer[axes]`."""

    def expanded(load: Load) -> Expr:
        if load.buffer is not buffer:
            return load
        indices = ops.bounds_checked(load.indices, buffer.shape)
        return ops.with_checks(Rewrite(dict(zip(axes, indices))).expr(value), indices)

    return Rewrite(on_load=expanded).expr(expr)


def _compute_block(nest: Stmt) -> Definition | None:
    """Return the block of a loop nest if it has one result and the form that `te.compute` gives, or else None."""
    while isinstance(nest, For) and nest.extent and len(nest.body) == 1:
        nest = nest.body[0]
    if not isinstance(nest, Block) or nest.guard or nest.definition.allocs:
        return None
    definition, store = nest.definition, stage.sole_store(nest.definition)
    if store is None or not stage.is_complete(definition):
        return None
    spatial = [axis.var for axis in definition.axes if not axis.reduce and _is_kept(axis.var.extent)]
    stored = [(index, size) for index, size in zip(store.indices, dims_of(store.buffer.shape)) if size != 1]
    return definition if stored == [(var.index, *dims_of([var.extent])) for var in spatial] else None


def _is_kept(extent: int) -> bool:
    return extent != 1 or isinstance(extent, Symbolic)


def _squeezed(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, tuple(filter(_is_kept, buffer.shape)), buffer.dtype)
