"""A store under its loops, as plain numbers: all that an estimate of its time on a CPU needs.

A `Work` says what the store does at each point, and is made once. A `Nest` says in which order the points are
visited. It costs microseconds to make, so that a rule can describe a schedule without applying it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sketchtune.analysis.access import Access
from sketchtune.analysis.flops import applied
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Digit, Index, Var
from sketchtune.ir.stmt import Body, Store, walk

NO_AXIS = -1  # of a loop that repeats the same points
SCATTER = 16  # the step that an index read from memory is taken to make
MAX_UNROLLED = 128  # vector statements, as in lowering
Operation = tuple[str, frozenset[Var]]  # its name, and the variables that its value depends on


class Work:
    """A store's operands, the written one first, and how each moves along the `axes`.

    Accesses that differ by constants, as a stencil's do, are one operand with a halo. Dimensions count from the last.
    """

    def __init__(
        self,
        accesses: Sequence[Access],
        axes: Sequence[Var],
        operations: Sequence[Operation],
        parameters: Collection[Buffer],
    ) -> None:
        groups: dict[object, dict[tuple[Index, ...], Access]] = {}
        written = {access.buffer for access in accesses if access.write}
        self.results = len(written)  # the others are taken to be stored as the first is
        for access in (a for a in accesses if a.buffer is accesses[0].buffer or a.buffer not in written):
            pattern = access.buffer, tuple(index - index.const for index in access.indices)
            groups.setdefault(pattern, {}).setdefault(access.indices, access)
        self.operands = [next(iter(group.values())) for group in groups.values()]
        self.conditions = len({fact for access in accesses for fact in access.facts}.difference(accesses[0].facts))
        count, rank = len(groups), max(1, *(len(access.indices) for access in accesses))
        position = {var: number for number, var in enumerate(axes) if var.extent > 1}
        # The operations, grouped by the axes along which they vary. Within a tile, each value is worked out once.
        self.varying: dict[tuple[int, ...], list[str]] = {}
        for name, used in operations:
            self.varying.setdefault(tuple(sorted(position[var] for var in used if var in position)), []).append(name)

        # By operand: its item size, its accesses, and whether it is the caller's array, which may start anywhere.
        self.facts = np.array(
            [
                (a.buffer.itemsize, len(group), a.buffer in parameters)
                for a, group in zip(self.operands, groups.values())
            ]
        )
        # By dimension and operand: the buffer's extent, and the side of what one point touches.
        self.sides = np.ones((2, rank, count))
        # By dimension, operand and axis: the mean step, the farthest it leads, and the points that one step takes.
        self.motion = np.zeros((3, rank, count, len(axes) + 1))
        for number, (access, group) in enumerate(zip(self.operands, groups.values())):
            for dim, (index, extent) in enumerate(zip(access.indices[::-1], access.buffer.shape[::-1])):
                shifts = [indices[~dim].const for indices in group]
                self.sides[:, dim, number] = max(extent, 1), max(shifts) - min(shifts) + 1
                for var, step, reach, period in motions(index):
                    if var in position:
                        cell = self.motion[:, dim, number, position[var]]
                        cell[:] = cell[0] + step, cell[1] + reach, min(cell[2] or period, period)


class Loop(NamedTuple):
    axis: int  # its position among the work's
    step: int
    extent: int


class Nest(NamedTuple):
    """Level n stands for the innermost n loops."""

    work: Work
    loops: Sequence[Loop]  # from the innermost, without those of one iteration
    lanes: int  # the extent of the innermost if it is a vector loop, else 1
    tile: int  # the level up to which the loops become straight-line code
    homes: Sequence[int]  # by operand: the level at which its buffer is allocated; loops further out reuse its memory
    packed: Sequence[bool]  # by operand: whether it is laid out in the order of these loops, whatever its indices say
    tasks: int = 1  # the iterations of the parallel loop
    shared_rows: float = 0  # the stretches into which the threads cut what each of them writes
    active: float = 1  # the share of the busiest thread's time that guards leave
    tests: int = 0  # the guards that are tested as the tile accumulates
    edges: float = 0  # the share of the tiles in which one of those may fail
    is_pairwise: bool = False  # whether the innermost loop's terms are added up as a tree
    forks: bool = True  # whether it pays for starting the threads, as only one store of a nest does
    prefetch: int = 0  # how many iterations ahead the loop around the tile prefetches


def operations_in(body: Body) -> list[Operation]:
    """Those of its stores. One that several share counts once, and what works out an index does not count."""
    parts = {part: None for stmt in walk(body) if isinstance(stmt, Store) for part in applied(stmt.value)}
    return [(part.name, ops.variables(part)) for part in parts]


def straight_loops(extents: Sequence[int], lanes: int, width: int, steps: int) -> int:
    """How many of the loops around a vector loop, from the innermost, lowering unrolls for a limit of `steps`."""
    size, most = 1, min(steps, MAX_UNROLLED // -(-lanes // width))
    for count, extent in enumerate(extents):
        if (size := size * extent) > most:
            return count
    return len(extents)


def motions(index: Index) -> Iterator[tuple[Var, float, int, int]]:
    """Each variable of an index, with its mean step, how far it moves the index, and the values that one step takes."""
    for atom, coefficient in index.terms:
        scale = abs(coefficient)
        if isinstance(atom, Var):
            yield atom, scale, scale * atom.hi, 1
        elif isinstance(atom, Digit):
            for var, step, reach, period in motions(atom.source):
                reach = min(reach // atom.divisor, atom.hi - atom.lo)
                yield var, scale * step / atom.divisor, scale * reach, max(period, int(atom.divisor / step))
        else:
            yield from ((var, scale * SCATTER, scale * SCATTER * var.hi, 1) for var in atom.vars)
