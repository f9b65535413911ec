"""Which loops of a flattened program may run as whole arrays. Any other loop runs one iteration at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod

from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.flatten import elements
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.stmt import Block, Body, Evaluate, For, If, Store, walk
from sketchtune.ir.trips import trips_of

_FOLDS = ("add", "mul", "min", "max", "bitand", "bitor", "bitxor")


def is_independent(loop: For) -> bool:
    """Whether no two iterations touch the same element of a buffer that the loop writes."""
    inside = list(walk(loop.body))
    inner = {stmt.var for stmt in inside if isinstance(stmt, For)}
    private = {buffer for stmt in inside if isinstance(stmt, Block) for buffer in stmt.definition.allocs}
    touched: dict[Buffer, set[tuple[Index, ...]]] = {s.buffer: set() for s in inside if isinstance(s, Store)}
    for element in elements(loop.body):
        if element.buffer in touched:
            touched[element.buffer].add(element.indices)
    return all(
        buffer in private or any(_tells_apart(loop.var, dimension, inner) for dimension in zip(*indices))
        for buffer, indices in touched.items()
    )


def _tells_apart(var: Var, indices: Sequence[Index], inner: set[Var]) -> bool:
    """Whether `var` can be recovered from the value of any of these indices, like a digit from a number."""
    if any(MEMORY in index.vars for index in indices):
        return False
    moving = {var, *inner}
    fixed = [Index(0, tuple((a, c) for a, c in index.terms if a.vars.isdisjoint(moving))) for index in indices]
    step = indices[0].coefficient(var)
    if not step or any(own != fixed[0] or index.coefficient(var) != step for own, index in zip(fixed, indices)):
        return False
    rests = [index - fixed[0] - var.index * step for index in indices]
    # Terms that move in multiples of the whole range of `var` are higher digits. The others must stay below one step.
    span = abs(step) * var.extent
    lows = [Index(rest.const, tuple((a, c) for a, c in rest.terms if c % span)) for rest in rests]
    return max(low.hi for low in lows) - min(low.lo for low in lows) < abs(step)


@dataclass(frozen=True, eq=False)
class Reduction:
    """A perfect nest around `target = target <fold> term`, whose updates may be made in any order."""

    loops: tuple[Var, ...]
    folded: frozenset[Var]  # the reduction axes: the loops that the target's indices do not use
    collides: bool  # two iterations of the other loops may have the same target, as in a histogram
    condition: Expr
    init: Body  # does nothing unless all folded loops are at 0
    target: Load
    fold: str
    factors: tuple[Expr, ...]  # the term, or its two factors if the sum is a matrix product

    @property
    def is_matrix_product(self) -> bool:
        """Whether each of two factors has a variable that the other lacks, so that the terms outnumber both."""
        used = [ops.variables(factor) - {MEMORY} for factor in self.factors]
        return bool(used[0] - used[-1] and used[-1] - used[0])


def reduction(loop: For) -> Reduction | None:
    loops: list[For] = []
    conditions: list[Expr] = []
    body: Body = (loop,)
    while len(body) == 1 and not isinstance(stmt := body[0], Store | Block | Evaluate):
        if isinstance(stmt, For):
            # The machine covers every loop but the first up to its bound, which may be far beyond the trips.
            if (trips := trips_of(stmt)).condition != ops.TRUE or (loops and trips.is_loaded):
                return None
            loops.append(stmt)
        elif stmt.orelse:
            return None
        else:
            conditions.append(stmt.condition)
        body = stmt.body
    match body:
        case (*init, Store(buffer, indices, Op(fold, (a, b)))) if fold in _FOLDS and Load(buffer, indices) in (a, b):
            target = Load(buffer, indices)
            term = b if a == target else a
        case _:
            return None
    condition = ops.all_of(conditions)
    read = elements((*map(Evaluate, (condition, term, *indices)), *init))
    if any(isinstance(element, Load) and element.buffer is buffer for element in read):
        return None
    folded = frozenset(each.var for each in loops) - ops.variables(target)
    collides = not all(each.var in folded or is_independent(each) for each in loops)
    if not (folded or collides) or (init and (collides or not _runs_first(tuple(init), target, folded))):
        return None
    variables = tuple(each.var for each in loops)
    contracts = fold == "add" and not collides and folded.isdisjoint(ops.variables(condition))
    factors = _two_factors(term, variables) if contracts else (term,)
    return Reduction(variables, folded, collides, condition, tuple(init), target, fold, factors)


def _runs_first(init: Body, target: Load, folded: frozenset[Var]) -> bool:
    match init:
        case (If(Op("eq", (Index() as iteration, zero)), (Store(buffer, indices),), ()),) if zero == ZERO:
            grows = iteration.const >= 0 and all(c > 0 and atom.lo >= 0 for atom, c in iteration.terms)
            return grows and all(map(iteration.coefficient, folded)) and Load(buffer, indices) == target
    return False


def _two_factors(term: Expr, loops: Sequence[Var]) -> tuple[Expr, ...]:
    """Regroup a product into two factors, by repeatedly multiplying the pair whose product has the fewest elements."""

    def points(pair: tuple[int, int]) -> int:
        used = ops.variables(factors[pair[0]]) | ops.variables(factors[pair[1]])
        return prod(var.extent for var in loops if var in used)

    factors = [term]
    while len(factors) < 8 and isinstance(first := factors[0], Op) and first.name == "mul":
        factors[:1] = first.args
    while len(factors) > 2:
        i, j = min(combinations(range(len(factors)), 2), key=points)
        factors[i] = ops.op("mul", factors[i], factors.pop(j))
    return tuple(factors)
