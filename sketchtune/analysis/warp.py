"""What one load or store costs a warp, found from the addresses of the first warp's lanes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sketchtune.analysis.access import Access
from sketchtune.analysis.launch import LINE_BYTES, SECTOR_BYTES, LaunchShape
from sketchtune.ir.index import Digit, Index, Var
from sketchtune.ir.stmt import For

BANK_BYTES = 4
WIDEST_BYTES = 16

Lanes = Mapping[Var, NDArray[np.int64]]


class Request(NamedTuple):
    width: int  # the elements that each lane moves
    used: int  # the distinct bytes that the warp asks for
    moved: int  # the bytes in the sectors that hold those
    lines: int  # the cycles that the L1 cache takes
    conflicts: int  # the cycles that shared memory takes: the most words that any one bank is asked for


def first_warp(loops: Sequence[For], shape: LaunchShape, warp_size: int) -> Lanes:
    """The value of each loop over threads, lane by lane."""
    numbers = np.unravel_index(np.arange(min(warp_size, shape.threads)), shape.block[::-1])
    along = dict(zip(("threadIdx.z", "threadIdx.y", "threadIdx.x"), numbers))
    return {loop.var: along[loop.thread] % loop.extent for loop in loops if loop.thread in along}


def request(access: Access, strides: Sequence[int], lanes: Lanes, vector: Var | None, run: int) -> Request:
    """What one access costs a warp. A `run` of steps along `vector` widens it if their elements lie side by side."""
    itemsize = access.buffer.itemsize

    def positions(values: Lanes) -> NDArray[np.int64]:
        return np.atleast_1d(sum(value_at(index, values) * stride for index, stride in zip(access.indices, strides)))

    starts, width = positions(lanes), 1
    if vector and run & (run - 1) == 0:
        along = positions({vector: np.arange(run)})
        if (np.diff(along) == 1).all() and not (starts % run).any():
            width = min(run, max(WIDEST_BYTES // itemsize, 1))
    addresses, size = set((starts * itemsize).tolist()), width * itemsize
    words = {(address + within) // BANK_BYTES for address in addresses for within in range(0, size, BANK_BYTES)}
    banks = Counter(word % (LINE_BYTES // BANK_BYTES) for word in words)
    sectors, lines = ({address // unit for address in addresses} for unit in (SECTOR_BYTES, LINE_BYTES))
    return Request(width, len(addresses) * size, len(sectors) * SECTOR_BYTES, len(lines), max(banks.values()))


def of_fragment(width: int, itemsize: int) -> Request:
    """The request of a warp that moves a fragment: eight rows at a time, with four lanes side by side in each."""
    row = 4 * width * itemsize
    return Request(width, 8 * row, 8 * max(row, SECTOR_BYTES), 8, -(-8 * row // LINE_BYTES))


def value_at(index: Index, values: Lanes) -> NDArray[np.int64] | int:
    """An index for these values of some variables, with the others at 0."""
    total: NDArray[np.int64] | int = index.const
    for atom, coefficient in index.terms:
        if atom.vars.isdisjoint(values):
            continue
        if isinstance(atom, Var):
            value: NDArray[np.int64] | int = values[atom]
        elif isinstance(atom, Digit):
            value = value_at(atom.source, values) // atom.divisor
            value = value % atom.modulus if atom.modulus else value
        else:  # scattered, as far as we know
            value = sum(values[var] for var in atom.vars if var in values) * (LINE_BYTES + 1)
        total = total + value * coefficient
    return total
