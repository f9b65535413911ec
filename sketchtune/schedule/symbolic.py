"""Primitives on a program whose sizes have no range yet.

To a primitive a symbolic extent is a number, 2^62. That is the truth about the guarded form of the program, in which
every loop is that long, and guards say which iterations are real:

    for i in range(n):               for i in range(2**62):
        B[i] = A[i]          <->         if i < n: B[i] = A[i]

A primitive keeps the result of any guarded program, so it is applied to this one. Afterwards each loop is cut down to
the size that its guards allow, and the guards that have become needless are dropped. A result that still depends on
the number is refused.

A reduction runs its init even if it has no terms. So its guard goes inside its body, as a mask.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, Facts, accesses, facts_of
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.region import least
from sketchtune.analysis.symbolic import highest, implied, multiplied_out
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, guarded
from sketchtune.ir.expr import Expr
from sketchtune.ir.index import MEMORY, Digit, Index, Size, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import all_expressions, is_fixed, is_size, size_of
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Stmt, definitions, walk, with_bodies
from sketchtune.ir.trips import LONGEST_BOUND
from sketchtune.language.value import extent_of
from sketchtune.schedule.primitives.cursor import Refusal

FIX = "give the sizes values or ranges first, with func.specialize"
# A new number above this has been computed from `Symbolic.BOUND`: no tile is a four-millionth of that.
HUGE = 1 << 40

Loops = tuple[Var, ...]


def with_guards(root: Block) -> Block:
    """Return the guarded form of a program."""
    return Block(_guard_definition(root.definition, is_exact=True))


def without_guards(root: Block, before: Block, trusted: Iterable[Var]) -> Block:
    """Undo `with_guards` on what a primitive made of `before`. The loops that it returned have their sizes already."""
    old, new = ({buffer for own in definitions((each,)) for buffer in own.allocs} for each in (before, root))
    # A loop may have a negative extent, and is then empty. A buffer that was made for its iterations may not.
    buffers = {b: replace(b, shape=tuple(_at_least(0, size_of(extent)) for extent in b.shape)) for b in new - old}
    limited = _guard_definition(Rewrite(buffers=buffers).definition(root.definition), is_exact=False)
    plain = [stmt.var for stmt in walk((before,)) if isinstance(stmt, For) and not isinstance(stmt.extent, Symbolic)]
    result = Block(_tidy_definition(_Cutter(frozenset([*trusted, *plain])).scope(limited)))
    known = {number for stmt in walk((before,)) for number in _numbers(stmt)}
    for stmt in reversed(list(walk((result,)))):
        if any(abs(number) > HUGE and number not in known for number in _numbers(stmt)):
            raise Refusal(stmt, f"would need a constant in place of a symbolic size; {FIX}")
    return result


def _guard_definition(old: Definition, is_exact: bool) -> Definition:
    """Keep each symbolic axis within its size; and, if the loops' extents are exact, each loop too."""

    def body(stmts: Body, loops: Loops) -> Body:
        return tuple(statement(stmt, loops) for stmt in stmts)

    def statement(stmt: Stmt, loops: Loops) -> Stmt:
        if isinstance(stmt, For):
            inside = (*loops, stmt.var) if is_exact and isinstance(stmt.extent, Symbolic) else loops
            return replace(stmt, body=body(stmt.body, inside))
        if isinstance(stmt, Block):
            return _guard_block(replace(stmt, definition=_guard_definition(stmt.definition, is_exact)), loops)
        inner = with_bodies(stmt, lambda stmts: body(stmts, ()))
        return If(ops.all_of(map(_within, loops)), (inner,)) if loops else inner

    return replace(old, init=body(old.init, ()), body=body(old.body, ()))


def _guard_block(block: Block, loops: Loops) -> Block:
    own, values = block.definition, block.axis_values
    summed = {axis.var for axis in own.axes if axis.reduce and own.init}
    guard, masks = list[Expr](), list[Expr]()
    for condition in block.guard:
        mask = _as_mask(block, condition, loops)
        (masks if mask else guard).append(mask or condition)

    def guard_facts() -> Facts:
        return _facts(takewhile(lambda condition: not ops.loaded(condition), guard))

    def term_facts() -> Facts:
        return _facts([*guard, *Rewrite(values).guard((*masks, *guarded(own.body)[0]))])

    for var, value in reversed(values.items()):
        if isinstance(var.extent, Symbolic) and MEMORY not in value.vars:
            room = multiplied_out(size_of(var.extent) - 1 - value)
            if var not in summed or size_of(var.extent).lo >= 1:
                guard[:0] = [_condition(room)] if least(room, guard_facts()) < 0 else []
            elif least(room, term_facts()) < 0:
                masks.insert(0, ops.op("lt", var.index, size_of(var.extent)))
    for var in reversed(loops):
        if var not in stage.summed_loops(block) or size_of(var.extent).lo >= 1:
            guard[:0] = [] if _follows(_within(var), guard_facts()) else [_within(var)]
        elif not _follows(_within(var), term_facts()):
            axis = next((axis for axis in summed if values[axis].atom is var), None)
            if axis is None:
                raise Refusal(block, f"reduces over loop {var.name}, which may be empty and is no axis of it; {FIX}")
            masks.append(ops.op("lt", axis.index, size_of(var.extent)))
    return Block(replace(own, body=branch(masks, own.body)), block.bindings, tuple(guard))


def _ends_with(block: Block, size: Index, loops: Loops) -> bool:
    """Whether a limit on a reduction axis means the same as a guard and as a mask: at 0, one of its loops is empty."""
    sizes = [size_of(var.extent) for var in loops if var in stage.summed_loops(block)]
    return size.lo >= 1 or any(implied(size - 1, (own - 1,)) for own in sizes)


def _limit(condition: Expr, value: Index) -> Index | None:
    """The size, if the condition is `value < size`."""
    facts, is_complete = facts_of(condition)
    size = facts[0] + value + 1 if is_complete and len(facts) == 1 else None
    return size if size and size.terms and is_fixed(size) else None


def _as_mask(block: Block, condition: Expr, loops: Loops) -> Expr | None:
    for axis, value in zip(block.definition.axes, block.bindings):
        size = _limit(condition, value) if axis.reduce and block.definition.init else None
        if size and size.lo < 1 and _ends_with(block, size, loops):
            return ops.op("lt", axis.var.index, size)
    return None


class _Cutter:
    """Gives each loop of the guarded form an extent past which it does nothing."""

    def __init__(self, trusted: frozenset[Var]) -> None:
        self.trusted = trusted

    def scope(self, old: Definition) -> Definition:
        sizes: dict[Var, Var] = {}

        def statement(stmt: Stmt) -> Stmt:
            if isinstance(stmt, Block):
                return replace(stmt, definition=self.scope(stmt.definition))
            inner = with_bodies(stmt, lambda body: tuple(map(statement, body)))
            if isinstance(inner, For) and isinstance(stmt, For) and (var := self._cut(stmt, old)) is not stmt.var:
                sizes[stmt.var] = var
                return replace(inner, var=var)
            return inner

        init, body = (tuple(map(statement, part)) for part in (old.init, old.body))
        rename = Rewrite({var: new.index for var, new in sizes.items()})
        return replace(old, init=rename.body(init), body=rename.body(body))

    def _cut(self, loop: For, scope: Definition) -> Var:
        var, is_symbolic = loop.var, isinstance(loop.extent, Symbolic)
        if var in self.trusted or not (is_symbolic or loop.extent > LONGEST_BOUND):
            return var
        stores = [
            store
            for store in accesses(loop.body)
            if store.write and not (store.only_at_zero and store.block and var in stage.summed_loops(store.block))
        ]

        def is_idle_past(size: Index) -> bool:
            busy = (store for store in stores if not implied(size - 1 - var.index, store.facts))
            return all(dataflow(scope).is_private(store.buffer, var) for store in busy)

        if is_symbolic and is_idle_past(size_of(var.extent)):
            return var
        if is_symbolic:
            raise Refusal(loop, f"may be too short, at some sizes, for all that it would hold; {FIX}")
        size = next((size for store in stores for size in _sizes_for(var, store) if is_idle_past(size)), None)
        return var if size is None else Var(var.name, extent_of(size))


def _sizes_for(var: Var, store: Access) -> Iterator[Index]:
    for fact in store.facts:
        if (step := -fact.coefficient(var)) > 0:
            size = (highest(fact + var.index * step) + step) // step
            if size.terms and abs(size.const) < HUGE:
                yield size


def _tidy_definition(old: Definition) -> Definition:
    """Drop the conditions that the loops imply, and make guards of the masks that can be."""

    def needed(conditions: Iterable[Expr], loops: Loops) -> tuple[Expr, ...]:
        kept = list(dict.fromkeys(conditions))
        for condition in [each for each in reversed(kept) if _is_about_sizes(each)]:
            # A later condition may stand in for it only if nothing is loaded meanwhile.
            others = [each for each in kept if each is not condition]
            others = kept[: kept.index(condition)] if ops.loaded(*kept) else others
            ends = tuple(size_of(var.extent) - 1 - var.index for var in loops)  # A padded size is a quotient itself.
            if _follows(condition, _facts([*map(_within, loops), *others]) + ends):
                kept.remove(condition)
        return tuple(map(_respelt, kept))

    def body(stmts: Body, loops: Loops) -> Body:
        return tuple(new for stmt in stmts for new in statement(stmt, loops))

    def statement(stmt: Stmt, loops: Loops) -> Body:
        if isinstance(stmt, For):
            inside = (*loops, stmt.var) if isinstance(stmt.extent, Symbolic) else loops
            return (replace(stmt, body=body(stmt.body, inside)),)
        if isinstance(stmt, If):
            conditions, sides = ops.conjuncts(stmt.condition), (body(stmt.body, loops), body(stmt.orelse, loops))
            kept = needed(conditions, loops)
            return (If(stmt.condition, *sides),) if kept == conditions else branch(kept, *sides)
        if isinstance(stmt, Block):
            block = _with_sized_axes(_unmasked(stmt, loops), loops)
            block = replace(block, definition=_tidy_definition(block.definition))
            return (replace(block, guard=needed(block.guard, loops)),)
        return (stmt,)

    return replace(old, init=body(old.init, ()), body=body(old.body, ()))


def _with_sized_axes(block: Block, loops: Loops) -> Block:
    """Give a size that holds its binding to an axis that `blockize` made, or that only a mask keeps within its own."""
    own, facts, sized = block.definition, _facts([*map(_within, loops), *block.guard]), dict[Var, Var]()
    for var, value in block.axis_values.items():
        size = size_of(var.extent)
        if not size.terms and var.extent > HUGE and highest(value).terms:
            sized[var] = Var(var.name, extent_of(highest(value) + 1))
        elif size.terms and MEMORY not in value.vars and not implied(size - 1 - value, facts):
            sized[var] = Var(var.name, _at_least(1, size))
            block = replace(block, guard=(ops.op("lt", value, size_of(sized[var].extent)), *block.guard))
    renamed = Rewrite({old: new.index for old, new in sized.items()}).definition(replace(own, axes=()))
    axes = tuple(replace(axis, var=sized.get(axis.var, axis.var)) for axis in own.axes)
    return replace(block, definition=replace(renamed, axes=axes)) if sized else block


def _unmasked(block: Block, loops: Loops) -> Block:
    own = block.definition

    def is_a_guard(mask: Expr) -> bool:
        sizes = [size for axis in own.axes if axis.reduce and (size := _limit(mask, axis.var.index))]
        return any(not own.init or _ends_with(block, size, loops) for size in sizes)

    masks, inner = guarded(own.body)
    if not (moved := tuple(filter(is_a_guard, masks))):
        return block
    body = branch([mask for mask in masks if mask not in moved], inner)
    return Block(replace(own, body=body), block.bindings, Rewrite(block.axis_values).guard(moved) + block.guard)


def _at_least(number: int, size: Index) -> int:
    """A constant passes unchecked, to be refused with the others if it is huge."""
    return extent_of(ops.index(ops.op("max", size, number))) if size.terms else size.const


def _within(var: Var) -> Expr:
    return _condition(multiplied_out(size_of(var.extent) - 1 - var.index))


def _condition(fact: Index) -> Expr:
    """Spell a fact with its sizes on the right, as in `i * 8 + j < n`."""
    sizes = Index(fact.const + 1, tuple(term for term in fact.terms if all(map(is_size, term[0].vars))))
    return ops.op("lt", sizes - fact - 1, sizes)


def _respelt(condition: Expr) -> Expr:
    facts, is_complete = facts_of(condition)
    is_limit = is_complete and len(facts) == 1 and any(c > 0 and isinstance(a, Size) for a, c in facts[0].terms)
    return _condition(facts[0]) if is_limit else condition


def _facts(conditions: Iterable[Expr]) -> Facts:
    return facts_of(ops.all_of(conditions))[0]


def _is_about_sizes(condition: Expr) -> bool:
    return any(isinstance(var.extent, Symbolic) or is_size(var) for var in ops.variables(condition))


def _follows(condition: Expr, facts: Facts) -> bool:
    """Whether a condition follows from the facts, or only keeps an index below the bound that stands for a size."""
    wanted, is_complete = facts_of(condition)
    return is_complete and all(fact.const > Symbolic.BOUND // 2 or implied(fact, facts) for fact in wanted)


def _numbers(stmt: Stmt) -> Iterator[int]:
    """The constants in a statement's own indices and extents."""
    for index in all_expressions((with_bodies(stmt, lambda _: ()),)):
        if isinstance(index, Index):
            yield from (index.const, *(coefficient for _, coefficient in index.terms))
            yield from (n for a, _ in index.terms if isinstance(a, Digit) for n in (a.divisor, a.modulus or 0))
