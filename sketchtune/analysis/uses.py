"""Each load and store of a flattened program, with its exact conditions and its time in the order of execution.

An `Access` keeps only the affine part of its conditions. What that leaves undecided is settled here, by enumerating
the iterations with NumPy, as long as the indices and conditions load nothing.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from sketchtune.analysis.access import Access, Context, guarded_loads
from sketchtune.ir import ops
from sketchtune.ir.evaluator.machine import Lanes, Machine, boxes
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Size, Var
from sketchtune.ir.stmt import Body, For, If, Stmt, Store, substatements

POINTS_AT_A_TIME = 1 << 20


class Use(NamedTuple):
    buffer: Buffer
    indices: tuple[Index, ...]
    write: bool
    loops: tuple[Var, ...]
    conditions: tuple[Expr, ...]
    time: Index  # grows with each statement that runs; a statement's loads have the time of its store
    stmt: Stmt

    @property
    def is_static(self) -> bool:
        """Whether the indices and conditions depend on loop variables alone, and on no data, size or check."""
        exprs = (*self.indices, *self.conditions)
        if any(var is MEMORY or isinstance(var, Size) for expr in exprs for var in ops.variables(expr)):
            return False
        return not any(getattr(part, "name", "") in ops.CHECKS for expr in exprs for part in ops.subexpressions(expr))

    def access(self) -> Access:
        return Context(self.loops).assuming(*self.conditions).access(self.buffer, self.indices, self.write)


def uses(
    body: Body, loops: tuple[Var, ...] = (), conditions: tuple[Expr, ...] = (), time: Index = ZERO
) -> Iterator[Use]:
    """Yield every load and store of `body`, in program order."""

    def loads(stmt: Stmt, *exprs: Expr) -> Iterator[Use]:
        found = (pair for expr in exprs for pair in guarded_loads(expr, conditions))
        return (Use(e.buffer, e.indices, False, loops, where, time, stmt) for e, where in found if isinstance(e, Load))

    for stmt in body:
        match stmt:
            case For():
                yield from uses(stmt.body, (*loops, stmt.var), conditions, time + stmt.var.index * _duration(stmt.body))
            case Store():
                yield from loads(stmt, stmt.value, *stmt.indices)
                yield Use(stmt.buffer, stmt.indices, True, loops, conditions, time, stmt)
            case If(test):
                yield from loads(stmt, test)
                yield from uses(stmt.body, loops, conditions + ops.conjuncts(test), time + 1)
                yield from uses(stmt.orelse, loops, (*conditions, ops.op("not", test)), time + 1)
            case _:
                yield from uses(substatements(stmt), loops, conditions, time + 1)
        time += _duration((stmt,))


def _duration(body: Body) -> int:
    return sum(
        stmt.extent * _duration(stmt.body) if isinstance(stmt, For) else 1 + _duration(substatements(stmt))
        for stmt in body
    )


def instances(use: Use, indices: Sequence[Index]) -> Iterator[tuple[list[Any], Any]]:
    """Enumerate a use in batches: vectors of the values of these indices, and of the earliest time for each.

    Conditions on data are taken to hold.
    """
    groups: list[tuple[set[Var], list[Expr]]] = [(set().union(*(index.vars for index in indices)), [])]
    for condition in use.conditions:  # Groups that share no loop are enumerated separately. The first has the indices.
        if MEMORY not in (variables := ops.variables(condition)):
            first, *others = [group for group in groups if group[0] & variables] or [(set(), [])]
            groups = [group for group in groups if group is first or not group[0] & variables]
            groups += [] if any(group is first for group in groups) else [first]
            first[0].update(variables, *(group[0] for group in others))
            first[1].extend([condition, *(each for group in others for each in group[1])])

    def timed(variables: set[Var], conditions: list[Expr], exprs: Sequence[Index]) -> Iterator[list[Any]]:
        time = Index(0, tuple(term for term in use.time.terms if term[0] in variables))
        loops = [var for var in use.loops if var in variables]
        strides = [prod(var.extent for var in loops[depth + 1 :]) or 1 for depth in range(len(loops))]
        for box in boxes({var: POINTS_AT_A_TIME // stride for var, stride in zip(loops, strides)}):
            with np.errstate(all="ignore"):
                numbers = [Machine({}).value(e, Lanes({}, box)) for e in (ops.all_of(conditions), time, *exprs)]
            holds, *arrays = np.broadcast_arrays(*(number.value for number in numbers))
            if holds.any():
                yield [array[holds] for array in arrays]

    firsts = [next(timed(*group, ()), None) for group in groups[1:]]
    if all(firsts) and all(var.extent for var in use.loops):
        start = use.time.const + sum(int(times[0].min()) for times in firsts if times)
        yield from ((values, start + times) for times, *values in timed(*groups[0], indices))
