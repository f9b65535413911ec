"""What the primitives that move, inline or copy a stage have in common."""

from collections.abc import Iterable, Sequence

from sketchtune.analysis import stage
from sketchtune.analysis.access import Facts, condition_of, writes
from sketchtune.analysis.dataflow import Dataflow, dataflow
from sketchtune.analysis.image import injective_in
from sketchtune.analysis.region import Span, least
from sketchtune.analysis.symbolic import highest, implied
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Op
from sketchtune.ir.index import Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import size_of
from sketchtune.ir.stmt import Block, Definition, For, Stmt, nest, walk
from sketchtune.language.value import extent_of
from sketchtune.schedule.primitives.cursor import Cursor


def flow_around(at: Cursor) -> Dataflow:
    """Return the dataflow of a statement's scope. Refuse a statement that does not run unconditionally in its body."""
    scope = at.scope
    between = at.path[len(scope.path) :]
    if between[0] not in scope.definition.body or not all(isinstance(s, For) and s.extent for s in between[:-1]):
        raise at.refusal("is in an init or in an empty loop, where blocks stay as they are")
    return dataflow(scope.definition)


def movable(at: Cursor) -> Dataflow:
    """Refuse a block unless it gives the same result wherever its inputs are ready. Return its scope's dataflow."""
    flow, definition = flow_around(at), at.definition
    if not stage.is_complete(definition) and any(isinstance(stmt, For) for stmt in walk(definition.body)):
        raise at.refusal("holds loops, so it stays where it is; move it before blockize or tensorize")
    if not stage.is_complete(definition):
        raise at.refusal(
            "is not a complete stage: each point of its spatial axes must write one element of its own, and only a "
            "reduction with an init may read that; move it before decompose_reduction"
        )
    for buffer in writes(definition):
        if flow.writers(buffer) != [at.block]:
            raise at.refusal(f"is not the only writer of {buffer.name}, so it stays where it is")
    if stage.is_reduction(definition):
        require_each_term_once(at)
    if not flow.has_stable_inputs(at.block):
        raise at.refusal("reads values that change as the loops around it run, so it stays where it is")
    return flow


def require_each_term_once(at: Cursor) -> None:
    loops = [loop.var for loop in at.loops]
    if not (stage.reduces_once(at.block, loops) and stage.keeps_order(at.block, loops)):
        raise at.refusal("is a reduction whose loops do not run from its init through each term once, in order")


def require_intermediate(at: Cursor, flow: Dataflow) -> None:
    """Refuse a block unless its outputs are allocated in its scope, and are read only once they are finished."""
    for buffer in writes(at.definition):
        if buffer not in flow.scope.allocs:
            raise at.refusal(f"writes {buffer.name}, an output of its scope; cache_write it, or move its producer")
        if not all(flow.is_final(read) for read in flow.reads(buffer)):
            raise at.refusal(f"writes {buffer.name}, which is read before it is finished, so it stays where it is")


def input_versions(flow: Dataflow, block: Block, harmless: Sequence[Var] = ()) -> set[tuple[Buffer, int | None]]:
    return {(read.buffer, flow.version(read, harmless)) for read in flow.inputs(block)}


def same_versions(old: Dataflow, new: Dataflow, buffers: Iterable[Buffer]) -> bool:
    """Whether the reads of these buffers see the same writes in both trees."""

    def seen(flow: Dataflow, buffer: Buffer) -> list[int | None]:
        """For each read, 0 if it comes before all writes, and else one more than the writes that come after it."""
        count = sum(access.write for access in flow.accesses(buffer))
        return [(version := flow.version(read)) and count - version + 1 for read in flow.reads(buffer)]

    return all(None not in (before := seen(old, buffer)) and before == seen(new, buffer) for buffer in buffers)


def place(
    definition: Definition,
    spans: Sequence[Span],
    facts: Facts,
    unit_loops: bool = True,
    conditions: Sequence[Expr] = (),
) -> tuple[Stmt, Block]:
    """Put a block under new loops over one span per axis, and return the nest and the block.

    Its guard is made of the facts and the conditions, which are over its axes.
    """
    loops = [Var(f"ax{number}", size) for number, (_, size) in enumerate(spans)]
    kept = [var for var in loops if unit_loops or var.extent > 1]
    bindings = tuple(start + var.index if var in kept else start for (start, _), var in zip(spans, loops))
    axes = [axis.var for axis in definition.axes]
    in_range = [end for var, binding in zip(axes, bindings) for end in (binding, var.hi - binding)]
    bind = Rewrite(dict(zip(axes, bindings)))
    block = Block(definition, bindings, guard_of([*in_range, *bind.indices(facts)]) + bind.guard(tuple(conditions)))
    return nest(kept, (block,))[0], block


def layout_shape(at: Cursor, mapped: Sequence[Index], axes: Sequence[Var]) -> tuple[int, ...]:
    """The shape that holds what an index map makes of these axes. Refuse a map that sends two points to one place."""
    if any(index.lo < 0 for index in mapped) or injective_in(mapped, (), axes) != set(axes):
        raise at.refusal("cannot be laid out so; the map must give each element a place of its own, from 0 up")
    return tuple(extent_of(highest(index) + 1) for index in mapped)


def unproved_bounds(indices: Sequence[Index], shape: Sequence[int], axes: Iterable[Var]) -> Facts:
    """The facts that keep an element in its buffer, without those that hold at every point of these axes."""
    known = tuple(size_of(var.extent) - 1 - var.index for var in axes)
    ends = [end for index, extent in zip(indices, shape) for end in (index, size_of(extent) - 1 - index)]
    return tuple(end for end in ends if not implied(end, known))


def has_checks(*exprs: Expr) -> bool:
    """Whether expressions check an index at run time, and so may fail where they were not evaluated before."""
    return any(isinstance(part, Op) and part.name in ops.CHECKS for expr in exprs for part in ops.subexpressions(expr))


def guard_of(facts: Sequence[Index]) -> tuple[Expr, ...]:
    """Turn facts into a guard, without those that always hold or follow from the others."""
    needed = list(dict.fromkeys(fact for fact in facts if fact.lo < 0))
    for fact in needed[::-1]:
        if least(fact, tuple(other for other in needed if other is not fact)) >= 0:
            needed.remove(fact)
    return ops.conjuncts(ops.all_of(map(condition_of, needed)))
