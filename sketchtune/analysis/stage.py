"""Recognising stages: blocks that define each element of their outputs as a function of other buffers."""

from collections.abc import Sequence
from dataclasses import replace

from sketchtune.analysis.access import Facts, accesses, guard_context, own_accesses, writes
from sketchtune.analysis.dependence import conflicting, covers
from sketchtune.analysis.image import image, injective_in
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Index, Var, ravel
from sketchtune.ir.rewrite import Rewrite, free_vars
from sketchtune.ir.stmt import Block, Body, Definition, Evaluate, If, Store, memoised, walk

COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "bitand", "bitor", "bitxor")


@memoised
def element(definition: Definition) -> tuple[Index, ...] | None:
    """Return the indices at which a stage writes its outputs, or None if the block is not a stage.

    A stage writes a distinct element at each point of its spatial axes. Only a reduction may read that element.
    """
    outputs = writes(definition)
    own = [access for access in own_accesses(definition) if access.buffer in outputs]
    if not own or free_vars(definition) or definition.declared:
        return None
    indices, spatial = own[0].indices, [axis.var for axis in definition.axes if not axis.reduce]
    reduces = len(spatial) < len(definition.axes)
    if any(a.loops or a.indices != indices or not (a.write or reduces or definition.init) for a in own):
        return None
    if any(not index.vars <= set(spatial) for index in indices) or len(injective_in(indices, (), spatial)) < len(
        spatial
    ):
        return None
    return indices


def is_reduction(definition: Definition) -> bool:
    return any(axis.reduce for axis in definition.axes)


@memoised
def is_complete(definition: Definition) -> bool:
    """Whether a block is a stage whose result does not depend on what its outputs held before."""
    if element(definition) is None:
        return False
    if not is_reduction(definition) and not definition.init:
        return True
    started = set()
    for access in own_accesses(definition):
        if access.write and access.certain and not access.facts:
            started.add(access.buffer)
        elif access.buffer in writes(definition) and access.buffer not in started:
            return False
    return bool(definition.init)


@memoised
def reduces_tiles(definition: Definition) -> bool:
    """Whether a block reduces into a distinct tile, not one element, at each spatial point, and its init fills it."""
    if not definition.init or element(definition) is not None or free_vars(definition) or definition.declared:
        return False
    init, private = definition.init, definition.allocs + definition.views
    if Rewrite(buffers={buffer: replace(buffer) for buffer in private}).body(init) is not init:
        return False  # The init uses buffers that only this block has.
    spatial, reduced = (tuple(axis.var for axis in definition.axes if axis.reduce == side) for side in (False, True))
    started = {access.buffer for access in accesses(init) if access.write}
    for buffer in writes(definition):
        own = [a._replace(loops=spatial + reduced + a.loops) for a in own_accesses(definition) if a.buffer is buffer]
        start = own[0]._replace(only_at_zero=())
        if buffer not in started or not start.write or any(i.vars & {*reduced} for i in start.indices + start.facts):
            return False
        if conflicting(own, spatial) or not all(covers(start, access) for access in own[1:]):
            return False
    return bool(started)


def may_run_early(definition: Definition) -> bool:
    """Whether a later run of a block overwrites all of a run on unfinished inputs: data decide none of its accesses."""
    return all(
        (access.certain or not access.write) and not any(MEMORY in index.vars for index in access.indices)
        for access in own_accesses(definition)
    )


def always_stores(body: Body, buffer: Buffer) -> bool:
    """Whether every path through the conditions of a body stores to the buffer."""
    return any(
        stmt.buffer is buffer
        if isinstance(stmt, Store)
        else isinstance(stmt, If) and always_stores(stmt.body, buffer) and always_stores(stmt.orelse, buffer)
        for stmt in body
    )


def sole_store(definition: Definition) -> Store | None:
    body = definition.body
    return body[0] if len(body) == 1 and isinstance(body[0], Store) and not definition.views else None


def reducer(store: Store) -> tuple[str, Expr] | None:
    """Return the operator and the term if the store is `x = x op term`, with a commutative and associative operator."""
    value, running = store.value, Load(store.buffer, store.indices)
    if not (isinstance(value, Op) and value.name in COMMUTATIVE and running in value.args):
        return None
    term = value.args[value.args[0] == running]
    return None if store.buffer in ops.loaded(term) else (value.name, term)


def multiplies_floats(body: Body) -> bool:
    """Whether `body` keeps a running product of floats. In another order, a part of that could overflow."""
    stores = (stmt for stmt in walk(body) if isinstance(stmt, Store) and dtypes.is_float(stmt.buffer.dtype))
    return any(found[0] == "mul" for store in stores if (found := reducer(store)))


def zero_factor(definition: Definition) -> tuple[Expr, Store] | None:
    """If a block is `x += (a if c else 0) * b`, return the condition `c` and the store `x += a * b`."""
    store = sole_store(definition)
    operator, term = (store and reducer(store)) or ("", None)
    if store is None or operator != "add" or not isinstance(term, Op) or term.name != "mul":
        return None
    for position, factor in enumerate(term.args):
        conditions, value = _where_not_zero(factor)
        if conditions:
            product = ops.op("mul", *term.args[:position], value, *term.args[position + 1 :])
            total = ops.op("add", Load(store.buffer, store.indices), product)
            return ops.all_of(conditions), Store(store.buffer, store.indices, total)
    return None


def _where_not_zero(factor: Expr) -> tuple[list[Expr], Expr]:
    match factor:
        case Op("if_then_else" | "select", (condition, inner, Const(0))):
            conditions, value = _where_not_zero(inner)
            return [condition, *conditions], value
        case Op("cast", (inner,)):
            conditions, value = _where_not_zero(inner)
            return conditions, ops.cast(value, factor.dtype)
    return [], factor


@memoised
def commutes(definition: Definition) -> bool:
    """Whether a stage is a reduction whose terms may come in any order. Argmax is not, since ties go to the first."""
    body = definition.body
    while len(body) == 1 and isinstance(body[0], If) and not body[0].orelse:
        body = body[0].body
    if not is_reduction(definition) or element(definition) is None:
        return False
    outputs = writes(definition)
    own_reads = sum(not access.write and access.buffer in outputs for access in own_accesses(definition))
    return len(body) == len(outputs) == own_reads and all(isinstance(s, Store) and reducer(s) for s in body)


def accumulates(definition: Definition) -> bool:
    """Whether a reduction's instances may run in any order, be it into one element or into a whole tile."""
    if element(definition) is not None or not is_reduction(definition):
        return commutes(definition)
    if definition.declared or (definition.init and not reduces_tiles(definition)):
        return False
    outputs, stores = writes(definition), [stmt for stmt in walk(definition.body) if isinstance(stmt, Store)]
    own_reads = sum(not access.write and access.buffer in outputs for access in own_accesses(definition))
    if own_reads != len(stores) or any(s.buffer.base not in outputs for s in stores):
        return False
    operators = {update and update[0] for update in map(reducer, stores)}
    return len(operators) == 1 and None not in operators


def identity(operator: str, dtype: str) -> Expr:
    lo, hi = (-float("inf"), float("inf")) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    return ops.const({"mul": 1, "min": hi, "max": lo, "and": 1, "bitand": -1}.get(operator, 0), dtype)


@memoised
def bound_loops(block: Block) -> tuple[frozenset[Var], frozenset[Var]]:
    """The variables in the bindings of the spatial axes, and of the reduction axes."""
    sides: tuple[list[frozenset[Var]], ...] = ([], [])
    for axis, binding in zip(block.definition.axes, block.bindings):
        sides[axis.reduce].append(binding.vars)
    return frozenset().union(*sides[0]), frozenset().union(*sides[1])


def summed_loops(block: Block) -> frozenset[Var]:
    """The loops that a block with an init only reduces over. If one of them is empty, the init still runs."""
    spatial, reduced = bound_loops(block)
    return reduced - spatial if block.definition.init else frozenset()


@memoised
def steers_itself(block: Block) -> bool:
    """Whether a block's guard or bindings load from a buffer that it writes."""
    placement = accesses(tuple(map(Evaluate, (*block.guard, *block.bindings))))
    return any(access.buffer in writes(block.definition) for access in placement)


def reduces_once(block: Block, loops: Sequence[Var]) -> bool:
    """Whether the loops around a reduction run its init first, and then each point of its reduction axes once."""
    spatial, reduced = ({var for var in side if var.extent > 1} for side in bound_loops(block))
    context, first = guard_context(block), Rewrite(dict.fromkeys(reduced, ZERO))
    starts = first.indices(tuple(b for axis, b in zip(block.definition.axes, block.bindings) if axis.reduce))
    if spatial & reduced or not reduced <= set(loops) or any(start.lo or start.hi for start in starts):
        return False
    if any(MEMORY in binding.vars for binding in block.bindings) or steers_itself(block):
        return False
    inner = loops[min((loops.index(var) for var in reduced), default=len(loops)) :]
    return injective_in(block.bindings, context.facts, inner) == set(inner)


def keeps_order(block: Block, loops: Sequence[Var]) -> bool:
    """Whether a reduction commutes, or these loops visit its reduction axes in row-major order."""
    if commutes(block.definition):
        return True
    axes = [(b, axis.var.extent) for axis, b in zip(block.definition.axes, block.bindings) if axis.reduce]
    position = ravel([binding for binding, _ in axes], [extent for _, extent in axes])
    steps = [position.coefficient(var) for var in loops if var in position.vars and var.extent > 1]
    return all(outer > inner for outer, inner in zip(steps, [*steps[1:], 0]))


def domain(block: Block, loops: Sequence[Var]) -> Facts | None:
    """Return a block's exact iteration domain under these loops, as facts about its axes, or None if it is unknown."""
    context = guard_context(block)
    reached = image(block.bindings, context.facts, set(loops)) if context.certain else None
    if reached is None or any(var.extent == 0 for var in loops):
        return None
    return tuple(fact for fact in reached.conditions([axis.var.index for axis in block.definition.axes]) if fact.lo < 0)
