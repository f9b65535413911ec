"""What statements read and write: each access, in program order, with the loops and conditions around it."""

from collections.abc import Iterator
from typing import NamedTuple

from sketchtune.analysis import lengths
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Extern, Handle, Load, Op, Region
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.rewrite import Rewrite, through_views
from sketchtune.ir.stmt import Block, Body, Definition, Evaluate, For, If, Store, memoised

Facts = tuple[Index, ...]  # affine constraints: each of these indices is known to be at least 0


class Context(NamedTuple):
    """The loops and the conditions around an access."""

    loops: tuple[Var, ...] = ()  # outermost first
    facts: Facts = ()
    certain: bool = True  # whether the access happens whenever the facts hold, with no other condition on it

    def assuming(self, *conditions: Expr) -> "Context":
        loops, facts, certain = self
        for condition in conditions:
            more, complete = facts_of(condition)
            facts, certain = facts + more, certain and complete
        return Context(loops, facts, certain)

    def access(self, buffer: Buffer, indices: tuple[Index, ...], write: bool) -> "Access":
        buffer, indices = through_views(buffer, indices)
        return Access(buffer, indices, write, self.loops, self.facts, self.certain)


class Access(NamedTuple):
    buffer: Buffer  # never a view
    indices: tuple[Index, ...]
    write: bool
    loops: tuple[Var, ...]
    facts: Facts
    certain: bool
    block: Block | None = None  # the outermost block around it
    only_at_zero: tuple[Index, ...] = ()  # in an init: the values of the reduction axes, which are all 0 when it runs


def facts_of(condition: Expr, holds: bool = True, is_given: lengths.IsGiven | None = None) -> tuple[Facts, bool]:
    """Return the facts that a condition, or its negation, implies, and whether they are equivalent to it.

    They load from no buffer, but for the lengths in those that are given.
    """
    match condition:
        case Op("not", (inner,)):
            return facts_of(inner, not holds, is_given)
        case Op("and" | "or" as name, sides) if holds == (name == "and"):
            (first, first_complete), (second, second_complete) = (facts_of(side, holds, is_given) for side in sides)
            return first + second, first_complete and second_complete
        case Op(name, (Index() as a, Index() as b)) if name in ops.COMPARISONS and MEMORY not in a.vars | b.vars:
            if name in ("eq", "ne"):
                return ((a - b, b - a), True) if holds == (name == "eq") else ((), False)
            slack = (b - a if name in ("lt", "le") else a - b) - (name in ("lt", "gt"))
            return (slack if holds else -slack - 1,), True
        case Op("lt" | "le" | "gt" | "ge" as name, (a, b)) if is_given:
            greater, less = (a, b) if (name in ("gt", "ge")) == holds else (b, a)
            if found := lengths.at_least(greater, less, (name in ("lt", "gt")) == holds, is_given):
                return found[:1], found[1]
    return (), False


def condition_of(fact: Index) -> Expr:
    """The condition that `fact` is at least 0, as one would write it."""
    terms = fact - fact.const
    if all(coefficient < 0 for _, coefficient in fact.terms):
        return ops.op("lt", -terms, fact.const + 1)
    return ops.op("le", -fact.const, terms)


def accesses(body: Body) -> list[Access]:
    """The accesses in `body`, in terms of its loops. Those to buffers that blocks inside allocate are left out."""
    found: list[Access] = []
    _collect(body, Context(), found)
    return found


@memoised
def own_accesses(definition: Definition) -> list[Access]:
    """The accesses of a block to buffers from outside it, in terms of its axes."""
    reduced = tuple(axis.var.index for axis in definition.axes if axis.reduce)
    found = view_loads(definition)
    found += [access._replace(only_at_zero=access.only_at_zero + reduced) for access in accesses(definition.init)]
    found += accesses(definition.body)
    for write, regions in enumerate(definition.declared or ()):
        found += [_anywhere_in(region, bool(write), Context()) for region in regions]
    allocated = set(definition.allocs)
    return [access._replace(block=None) for access in found if access.buffer not in allocated]


def view_loads(definition: Definition) -> list[Access]:
    """The loads that a block makes on entry, to compute where its views start."""
    starts = [start for view in definition.views if view.window for start in view.window.starts]
    return [access for start in starts for access in _loads(start, Context())]


@memoised
def writes(definition: Definition) -> list[Buffer]:
    """The buffers that a block writes, in order of first appearance."""
    return list(dict.fromkeys(access.buffer for access in own_accesses(definition) if access.write))


@memoised
def reads(definition: Definition) -> list[Buffer]:
    """The buffers that a block reads, in order of first appearance, without those that its init sets."""
    initialised = {access.buffer for access in accesses(definition.init) if access.write}
    found = [a.buffer for a in own_accesses(definition) if not a.write and a.buffer not in initialised]
    return list(dict.fromkeys([buffer for buffer in definition.read_order if buffer in found] + found))


def guard_context(block: Block) -> Context:
    return Context().assuming(*block.guard)


@memoised
def _placed(block: Block) -> list[Access]:
    """The accesses of a block, with those of its guard and bindings, in terms of the loops around it."""
    bind, context = Rewrite(block.axis_values).indices, Context()
    found: list[Access] = []
    for condition in block.guard:  # each is evaluated only where those before it hold
        found += _loads(condition, context)
        context = context.assuming(condition)
    found += [access for binding in block.bindings for access in _loads(binding, context)]
    bound: dict[tuple[Index, ...], tuple[Index, ...]] = {}
    for a in own_accesses(block.definition):
        if a.indices not in bound:
            bound[a.indices] = bind(a.indices)
        stable = tuple(fact for fact in bind(a.facts) if MEMORY not in fact.vars)
        where = a.loops, context.facts + stable, context.certain and a.certain and len(stable) == len(a.facts)
        found.append(Access(a.buffer, bound[a.indices], a.write, *where, None, bind(a.only_at_zero)))
    return found


def _collect(body: Body, context: Context, found: list[Access]) -> None:
    loops, facts, certain = context
    for stmt in body:
        match stmt:
            case For():
                _collect(stmt.body, Context((*loops, stmt.var), facts, certain and stmt.extent > 0), found)
            case Block():
                for a in _placed(stmt):
                    where = loops + a.loops, facts + a.facts, certain and a.certain
                    found.append(Access(a.buffer, a.indices, a.write, *where, stmt, a.only_at_zero))
            case Store():
                for expr in (stmt.value, *through_views(stmt.buffer, stmt.indices)[1]):
                    found += _loads(expr, context)
                found.append(context.access(stmt.buffer, stmt.indices, write=True))
            case If():
                found += _loads(stmt.condition, context)
                _collect(stmt.body, context.assuming(stmt.condition), found)
                _collect(stmt.orelse, context.assuming(ops.op("not", stmt.condition)), found)
            case Evaluate():
                found += _loads(stmt.value, context)


def guarded_loads(expr: Expr, conditions: tuple[Expr, ...] = ()) -> Iterator[tuple[Load | Extern, tuple[Expr, ...]]]:
    """Each load or unknown call in an expression, with the conditions under which it is evaluated."""
    match expr:
        case Op(name, (test, *branches)) if name in (*ops.CHOICES, "and", "or"):
            yield from guarded_loads(test, conditions)
            for branch, holds in zip(branches, (name != "or", False)):
                yield from guarded_loads(branch, conditions + ops.conjuncts(test if holds else ops.op("not", test)))
            return
        case Load(buffer, indices):  # Where a view starts may be loaded too, so its indices are resolved first.
            expr = Load(*through_views(buffer, indices)) if buffer.window else expr
            yield expr, conditions
        case Extern():
            yield expr, conditions
    for child in ops.children(expr):
        if type(child) is not Index or MEMORY in child.vars:
            yield from guarded_loads(child, conditions)


def _loads(expr: Expr, context: Context) -> Iterator[Access]:
    for load, conditions in guarded_loads(expr):
        inner = context.assuming(*conditions) if conditions else context
        if isinstance(load, Load):
            yield Access(load.buffer, load.indices, False, *inner)
        else:
            for buffer in (arg.buffer for arg in load.args if isinstance(arg, Handle)):
                yield from (_anywhere_in(Region.whole(buffer), write, inner) for write in (False, True))


def _anywhere_in(region: Region, write: bool, context: Context) -> Access:
    offsets = tuple(Var("offset", size) for size in region.sizes)
    indices = tuple(start + offset.index for start, offset in zip(region.starts, offsets))
    return Context(context.loops + offsets, context.facts, False).access(region.buffer, indices, write)
