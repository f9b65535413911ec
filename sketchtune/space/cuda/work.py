"""Counting the work of the copies that planners would make, without making them. The cost model prices it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from sketchtune.analysis import launch, warp
from sketchtune.analysis.access import Access, own_accesses
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.flops import operations
from sketchtune.analysis.footprint import box_bytes
from sketchtune.analysis.kernel_work import StoreWork, Transfer, irregularities, unroll_limit
from sketchtune.analysis.region import aligned_strides
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Var
from sketchtune.ir.instructions import WARP
from sketchtune.ir.stmt import Definition, Store, walk
from sketchtune.space import patterns

KEPT = 4096  # answers of each memoised count: a mutation changes few of a plan's copies

# Loops over a block's threads, from the innermost: the variable that each steps, its step, and its extent.
Spread: TypeAlias = tuple[tuple[Var, int, int], ...]


class Origin(NamedTuple):
    """The global memory behind an array that is copied in tiles, and what is computed on the way."""

    dims: tuple[Var, ...]  # one for each dimension of the array
    accesses: tuple[Access, ...]  # in terms of those
    operations: tuple[str, ...] = ()

    @classmethod
    def of(cls, buffer: Buffer, stage: Definition | None = None, write: bool = False) -> "Origin":
        """The array itself, or the other accesses of the element-wise stage that makes it or takes it."""
        dims = tuple(Var("dim", extent) for extent in buffer.shape)
        if stage is None:
            return cls(dims, (Access(buffer, tuple(var.index for var in dims), write, dims, (), True),))
        found = sorted({(a.buffer, a.indices): a for a in own_accesses(stage)}.values(), key=lambda a: not a.write)
        own = next(access for access in found if access.buffer is buffer)
        dims = tuple(index.atom if isinstance(index.atom, Var) else var for index, var in zip(own.indices, dims))
        return cls(dims, tuple(access for access in found if access.buffer is not buffer), operations_of(stage))

    @property
    def irregularities(self) -> int:
        return sum(map(irregularities, self.accesses))


class Copier:
    """Counts the transfers between an `Origin` and a block's own memory."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._used = [[var in used_vars(access) for var in origin.dims] for access in origin.accesses]
        self.requests = lru_cache(KEPT)(self._requests)
        self._touched = lru_cache(KEPT)(self._touched_bytes)

    def transfers(
        self, requests: Sequence[warp.Request], elements: float, block: Sequence[int], own: Sequence[int] = ()
    ) -> list[Transfer]:
        """For a thread that copies so many elements, in boxes of its `own`, and a block that covers that box."""
        sizes = self._touched(tuple(block)), self._touched(tuple(var.extent for var in self.origin.dims))
        found = []
        for access, used, request, touched, whole in zip(self.origin.accesses, self._used, requests, *sizes):
            moved = elements / prod(side for side, is_used in zip(own, used) if not is_used)
            found.append(Transfer("global", access.write, access.buffer.itemsize, moved, request, touched, whole))
        return found

    def _requests(self, spread: Spread, along: int, width: int, through: Access | None = None) -> list[warp.Request]:
        """With vectors `along` a dimension. The threads step the dimensions, or the indices of `through`."""
        lanes, dims = lanes_of(spread), self.origin.dims
        lanes = indexed(dims, through, lanes) if through else lanes
        vector = dims[along] if dims and width > 1 else None
        return [
            warp.request(a, strides_of(a.buffer, a.buffer.shape), lanes, vector, width) for a in self.origin.accesses
        ]

    def _touched_bytes(self, box: tuple[int, ...]) -> list[int]:
        tile = dict(zip(self.origin.dims, box))
        return [box_bytes(a.buffer, patterns.box(a, tile), launch.SECTOR_BYTES) for a in self.origin.accesses]


def operations_of(definition: Definition) -> tuple[str, ...]:
    return tuple(name for stmt in walk(definition.body) if isinstance(stmt, Store) for name in operations(stmt.value))


def strides_of(buffer: Buffer, box: Sequence[int]) -> tuple[int, ...]:
    return aligned_strides(buffer, tuple(box), {})


def lanes_of(spread: Spread) -> warp.Lanes:
    """The values of the variables in the first warp."""
    numbers, values = np.arange(min(WARP, prod(extent for *_, extent in spread))), dict[Var, np.ndarray]()
    for var, step, extent in spread:
        numbers, digits = np.divmod(numbers, extent)
        values[var] = values.get(var, 0) + step * digits
    return values


def indexed(dims: Sequence[Var], access: Access, lanes: warp.Lanes) -> warp.Lanes:
    return {var: np.atleast_1d(warp.value_at(index, lanes)) for var, index in zip(dims, access.indices)}


def in_turn(sides: Mapping[Var, int], width: int) -> Spread:
    """Threads that take the vectors of a box one after another. The last side is the innermost."""
    steps = [1] * (len(sides) - 1) + [width]
    return tuple((var, step, -(-side // step)) for (var, side), step in zip(sides.items(), steps))[::-1]


def side_by_side(width: int, itemsize: int) -> warp.Request:
    """The request of a warp whose vectors follow each other in memory."""
    size = WARP * width * itemsize
    return warp.Request(width, size, size, -(-size // launch.LINE_BYTES), -(-size // launch.LINE_BYTES))


def in_registers(write: bool, itemsize: int, elements: float) -> Transfer:
    return Transfer("local", write, itemsize, elements)


def straight(written_out: int, serial: Sequence[int], unroll: int, lanes: int = 1) -> tuple[int, int]:
    """The unrolled and the rolled iterations of `serial` loops, from the innermost, around some that are unrolled."""
    for count, extent in enumerate(serial):
        if extent > 1 and written_out * extent > unroll_limit(unroll, lanes):
            return written_out, prod(serial[count:])
        written_out *= extent
    return written_out, 1


def cleared(itemsize: int, sums: int, threads: int, lanes: int = 1) -> StoreWork:
    """The init of a thread's or a warp's sums."""
    return StoreWork((in_registers(True, itemsize, sums / lanes),), (), sums, 1, threads, lanes)
