"""Trip counts. A loop has a static bound, which analyses use, and the guard around its body says which trips it takes.

    for p in range(4096):                           for p in range(P[i + 1] - P[i]):
        if p < P[i + 1] - P[i]: ...        is           ...

    for _ in range(ENDLESS):                        while x[()] > 1:
        if x[()] > 1: ...                  is           ...

An iteration whose guard fails writes nothing. So a guard that does not use the loop's variable, or only limits it from
above, fails from then on, and the loop can end. The guard may lie deeper in the nest, as it does after a split.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from sketchtune.ir import dtypes, limits, ops
from sketchtune.ir.expr import Buffer, Expr, Extern, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Digit, Index, Opaque, Size, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import usual
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Stmt, Store, memoised, substatements, walk

ENDLESS = limits.ELEMENTS  # the bound of a `while` loop, which no run lives to reach
# A bound above this comes from the range of a type, and says nothing about how long the loop runs.
LONGEST_BOUND = 1 << 24
UNKNOWN_TRIPS = 32  # what estimates assume of such a loop: about an iteration to convergence, or a search


class Trips(NamedTuple):
    """The iterations that a loop takes. Its parts are safe to evaluate in this order, each where the earlier hold."""

    before: Expr  # tested once: where it fails, the loop does not run
    starts: tuple[Index, ...]  # the loop begins at the greatest of these, and of 0
    stops: tuple[Index, ...]  # it ends before the least of these, and of its extent
    condition: Expr  # tested before each iteration: the loop ends when it fails
    body: Body  # without the tests that all this has made

    @property
    def is_loaded(self) -> bool:
        """Whether data decide how many trips the loop takes."""
        return any(MEMORY in ops.variables(expr) for expr in (*self.starts, *self.stops, self.condition))

    def goes_on(self, var: Var) -> Expr:
        """The condition that the loop has not ended at `var`, for lanes that take their trips together."""
        begun = ops.all_of(ops.op("ge", var.index, start) for start in self.starts)
        unfinished = ops.all_of(ops.op("lt", var.index, stop) for stop in self.stops)
        return ops.op("and", unfinished, ops.op("or", ops.op("not", begun), self.condition))


@memoised
def trips_of(loop: For) -> Trips:
    var, before, starts, stops, repeated = loop.var, list[Expr](), list[Index](), list[Index](), list[Expr]()
    settled, is_first, is_reached = list[Expr](), True, True
    for condition in entry_conditions(loop.body):
        is_safe = is_harmless(condition)
        if not (is_safe or is_reached):
            break
        start, stop = _bounds(condition, var)
        is_free = var not in ops.variables(condition)
        is_fixed = (is_safe or is_first) and is_invariant(condition, loop)
        # A bound that is a side of the comparison overflows no more than the comparison does.
        is_fixed &= all(_fits(bound) or bound in ops.children(condition) for bound in (start, stop) if bound)
        if is_fixed and (is_free or start or stop):
            before += [condition] * is_free
            starts += [start] if start else []
            stops += [stop] if stop else []
        elif is_free or (stop and not start):
            repeated.append(condition)
        elif is_safe:
            is_first = is_reached = False
            continue
        else:
            break
        settled.append(condition)
        is_first &= is_fixed and is_free
    return Trips(ops.all_of(before), tuple(starts), tuple(stops), ops.all_of(repeated), without(settled, loop.body))


def is_stop(condition: Expr, loop: For) -> bool:
    """Whether a condition gives a loop one of its `stops`."""
    return _bounds(condition, loop.var)[1] in trips_of(loop).stops


def pinned(var: Var, value: Index, body: Body) -> For:
    """Make a loop that takes one trip, with `var` at a value that is in its range and that `body` leaves alone."""
    return For(var, (If(Op("eq", (var.index, value), "bool"), body),))


def pinned_value(loop: For) -> Index | None:
    """Return the value of the variable of a loop that is `pinned`, or None for any other loop."""
    match loop.body:
        case (If(condition, _, ()),):
            match ops.conjuncts(condition)[:1]:
                case (Op("eq", (Index(atom=loop.var), Index() as value)),) if loop.var not in value.vars:
                    return value if 0 <= value.lo <= value.hi < loop.extent and is_invariant(value, loop) else None
    return None


def entry_conditions(body: Body) -> tuple[Expr, ...]:
    """Return conditions without which `body` does nothing. Each can be evaluated before it, where the earlier hold."""
    if not body or not (first := _entry_conditions(body[0])):
        return ()
    others = [_entry_conditions(stmt) for stmt in body[1:]]
    return _restated(first, lambda each: (each, True) if all(each in own for own in others) else (ops.TRUE, False))


@memoised
def _entry_conditions(stmt: Stmt) -> tuple[Expr, ...]:
    match stmt:
        case If(condition, body, ()):
            return (*ops.conjuncts(condition), *entry_conditions(body))
        case For(var, body) if var.extent:
            return _restated(entry_conditions(body), lambda condition: _in_some_iteration(condition, stmt))
        case Block(own, _, guard) if own.axes or own.init or own.views:
            return guard
        case Block(own, _, guard):

            def outside(condition: Expr) -> tuple[Expr, bool]:
                is_own = not set(own.allocs).isdisjoint(ops.loaded(condition))
                return (ops.TRUE, False) if is_own else (condition, True)

            return (*guard, *_restated(entry_conditions(own.body), outside))
    return ()


def _restated(conditions: Iterable[Expr], restate: Callable[[Expr], tuple[Expr, bool]]) -> tuple[Expr, ...]:
    """Restate each condition as one that it implies. `restate` also says whether the program evaluates that one too.

    After one that it does not, a condition that may fail a check or leave its buffer has lost what protected it.
    """
    kept, is_reached = list[Expr](), True
    for condition in conditions:
        new, is_evaluated = restate(condition)
        is_reached &= is_evaluated
        if not (is_reached or is_harmless(condition)):
            break
        kept += ops.conjuncts(new)
    return tuple(dict.fromkeys(kept))


def _in_some_iteration(condition: Expr, loop: For) -> tuple[Expr, bool]:
    """Restate a condition without a loop's variable, so that it holds if the original does in any iteration."""
    var = loop.var
    if var not in (variables := ops.variables(condition)):
        return condition, True
    if loop.thread and MEMORY in variables:  # One thread must not read what belongs to another.
        return ops.TRUE, False
    match _bounds(condition, var):
        case (None, Index()):
            return Rewrite({var: ZERO}).expr(condition), True
        case (Index(), None):
            return Rewrite({var: Index(var.hi)}).expr(condition), False
    return ops.TRUE, False


def margin(condition: Expr) -> Index | None:
    """For an inequality of integers, loaded or not, return the index that is at least 0 exactly where it holds."""
    if not (isinstance(condition, Op) and condition.name in ("lt", "le", "gt", "ge") and (sides := _sides(condition))):
        return None
    low, high = sides if condition.name in ("lt", "le") else sides[::-1]
    return high - low - (condition.name in ("lt", "gt"))


def _sides(comparison: Op) -> list[Index]:
    dtype = comparison.args[0].dtype
    is_integer = dtype == "index" or (dtype in dtypes.INTEGERS and dtype != "uint64")
    return [ops.exact_index(side) or ops.index(side) for side in comparison.args] if is_integer else []


def _bounds(condition: Expr, var: Var) -> tuple[Index | None, Index | None]:
    """Solve a comparison for `var`: return the start and the stop between which it holds. None is no limit."""
    start = stop = None
    if (room := margin(condition)) is not None:
        start, stop = _solved(room, var)
    elif isinstance(condition, Op) and condition.name == "eq" and (sides := _sides(condition)):
        (a, b), (c, d) = _solved(sides[0] - sides[1], var), _solved(sides[1] - sides[0], var)
        start, stop = a or c, b or d
    return start, stop


def _fits(bound: Index) -> bool:
    """Whether a bound can be computed in 64 bits."""
    sources = [atom.source for atom, _ in bound.terms if isinstance(atom, Digit)]
    return dtypes.fits(bound.lo, bound.hi, "int64") and all(map(_fits, sources))


def _solved(room: Index, var: Var) -> tuple[Index | None, Index | None]:
    """Solve `room >= 0` for `var`, which may be under a floor division, as the outer of two fused loops is."""
    match [term for term in room.terms if var in term[0].vars]:
        case [(atom, step)]:
            rest = room - Index(0, ((atom, step),))
            bound = -(rest // step) if step > 0 else rest // -step + 1
            if atom is var:
                return (bound, None) if step > 0 else (None, bound)
            if isinstance(atom, Digit) and atom.modulus is None:
                beyond = atom.source - bound * atom.divisor
                return _solved(beyond if step > 0 else -beyond - 1, var)
    return None, None


def without(conditions: list[Expr], body: Body) -> Body:
    """Remove these conditions from the guard around `body`."""
    match body:
        case (If(condition, inner, ()),) if conditions:
            if kept := [each for each in ops.conjuncts(condition) if each not in conditions]:
                return (If(ops.all_of(kept), inner),)
            return without(conditions, inner)
    return body


def is_harmless(expr: Expr) -> bool:
    """Whether an expression is safe to evaluate speculatively, where a condition would have prevented it."""
    parts, checks = ops.subexpressions(expr), (*ops.CHECKS, ops.CHECK)
    may_fail = any(isinstance(part, Extern) or (isinstance(part, Op) and part.name in checks) for part in parts)
    return not may_fail and loads_in_bounds(expr)


def loads_in_bounds(expr: Expr) -> bool:
    """Whether all that an expression loads lies inside its buffer, under any condition."""
    loads = (part for part in ops.subexpressions(expr) if isinstance(part, Load))
    return all(0 <= i.lo <= i.hi < extent for load in loads for i, extent in zip(load.indices, load.buffer.shape))


def is_invariant(expr: Expr, stmt: Stmt) -> bool:
    """Whether a statement leaves all that an expression loads as it is."""
    if MEMORY not in ops.variables(expr):
        return True
    changed = _changed(stmt)
    return None not in changed and changed.isdisjoint(buffer.base for buffer in ops.loaded(expr))


@memoised
def _changed(stmt: Stmt) -> frozenset[Buffer | None]:
    """The buffers that a statement writes or allocates. None stands for whatever an intrinsic may write."""
    if isinstance(stmt, Store):
        return frozenset([stmt.buffer.base])
    own = stmt.definition.allocs if isinstance(stmt, Block) else () if isinstance(stmt, For | If) else (None,)
    return frozenset(own).union(*map(_changed, substatements(stmt)))


def has_loaded_trips(body: Body) -> bool:
    """Whether data decide the trip count of any loop in `body`."""
    return any(isinstance(s, For) and (trips_of(s).is_loaded or s.extent == ENDLESS) for s in walk(body))


def is_unbounded(loop: For) -> bool:
    """Whether a loop relies on its guard to end, because its extent is no real bound."""
    return loop.extent == ENDLESS or (loop.extent > LONGEST_BOUND and trips_of(loop).is_loaded)


@memoised
def has_unbounded_loop(root: Definition) -> bool:
    return any(isinstance(stmt, For) and is_unbounded(stmt) for stmt in walk(root.body))


@memoised
def static_trips(stmt: Stmt) -> int:
    """The most iterations of any nest in a statement, if a loop that data or a size ends counts as one."""
    own = (
        stmt.extent
        if isinstance(stmt, For) and not (isinstance(stmt.extent, Symbolic) or trips_of(stmt).is_loaded)
        else 1
    )
    return own * max(map(static_trips, substatements(stmt)), default=1)


def row_pointer(length: Index) -> tuple[Load, int] | None:
    """If a length is `P[i + 1] - P[i]`, as a sparse row's is, return `P[i]` and the dimension that `i` runs along.

    `i` must take neighbouring values. Pairs such as `P[0], P[1]` or `P[2 * i], P[2 * i + 1]` are no row pointers.
    """
    match sorted(length.terms, key=lambda term: term[1]):
        case [(Opaque(Op("cast", (Load() as start,))), -1), (Opaque(Op("cast", (Load() as stop,))), 1)]:
            gaps = [b - a for a, b in zip(start.indices, stop.indices)]
            if start.buffer is stop.buffer and not length.const and [gap for gap in gaps if gap != ZERO] == [Index(1)]:
                dim = gaps.index(Index(1))
                return (start, dim) if any(abs(step) == 1 for _, step in start.indices[dim].terms) else None
    return None


def usual_trips(loop: For) -> float:
    """Estimate a loop's mean number of trips. A bound that cuts only some runs short, as a tail's does, is ignored."""
    trips = trips_of(loop)
    if pinned_value(loop):
        return 1
    start = max([0.0, *(mean for each in trips.starts if each.lo >= 0 and (mean := _mean(each)))])
    stops = [_mean(each) for each in trips.stops if each.hi <= loop.extent]
    if known := [stop for stop in stops if stop is not None]:
        return max(min(known) - start, 1)
    if is_unbounded(loop):
        return UNKNOWN_TRIPS
    return max(usual(loop.extent) / 2, 1) if stops else usual(loop.extent) - start


def _mean(index: Index) -> float | None:
    """The mean of an index over its variables. Of all that is loaded, only a row's length has one that is known."""
    total = float(index.const)
    for atom, coefficient in index.terms:
        match atom:
            case Size(has_range=True):
                mean: float = atom.usual
            case _ if MEMORY not in atom.vars and atom.hi <= LONGEST_BOUND:
                mean = (atom.lo + atom.hi) / 2
            case Digit(source, divisor, None) if (dividend := _mean(source)) is not None:
                mean = dividend / divisor
            case Opaque(Op("at_most", (Index() as length, _))) if atom.hi < (1 << 31) - 1 and (
                row := row_pointer(length)
            ):
                mean = atom.hi / max(row[0].buffer.shape[row[1]] - 1, 1)
            case _:
                return None
        total += coefficient * mean
    return total
