"""Many nests as arrays, with what each operand touches at each level. These are estimates, not proven bounds.

The nests are the last dimension of every array. Before it come, as far as an array has them: the buffer's dimension,
the loop or level, and the operand. Level n stands for the innermost n loops.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from sketchtune.analysis.nest import NO_AXIS, Loop, Nest
from sketchtune.ir.dtypes import Array
from sketchtune.target.cpu import RATES

# A line's place in its page picks its cache set, so rows whose pitch is a large power of two crowd into few sets.
PAGE_BYTES = 4096
SPARE_LEVELS = 3  # beyond the outermost loop, so that any level has a few that can be asked about
_UNIT = Loop(NO_AXIS, 1, 1)


class Batch:
    """Nests with fewer loops are padded with loops of one iteration, and missing operands are not `present`."""

    def __init__(self, nests: Sequence[Nest]) -> None:
        number_of = {work: number for number, work in enumerate(dict.fromkeys(nest.work for nest in nests))}
        self.works, self.owner = list(number_of), np.array([number_of[nest.work] for nest in nests])
        self._each = np.arange(len(nests))

        depth = max(len(nest.loops) for nest in nests) + SPARE_LEVELS
        loops = chain.from_iterable(chain(*nest.loops, *[_UNIT] * (depth - len(nest.loops))) for nest in nests)
        axis, step, self.extent = np.fromiter(loops, np.int64).reshape(len(nests), depth, 3).T
        self.depth = np.array([len(nest.loops) for nest in nests])
        self.iterations = _running(np.multiply, self.extent)  # by level

        _, rank, count, axes = np.max([work.motion.shape for work in self.works], axis=0)
        facts, sides = np.zeros((3, count, len(self.works))), np.ones((2, rank, count, len(self.works)))
        motion = np.zeros((3, rank, count, len(self.works), axes))
        varies = np.zeros((max(1, *(len(work.varying) for work in self.works)), len(self.works), axes), bool)
        for number, work in enumerate(self.works):
            for group, used in enumerate(work.varying):
                varies[group, number, used] = True
            _, dims, operands, own = work.motion.shape
            facts[:, :operands, number], sides[:, :dims, :operands, number] = work.facts.T, work.sides
            motion[:, :dims, :operands, number, :own] = work.motion
        self.varies = np.swapaxes(varies[:, self.owner, axis], 0, 1)  # by loop and group of operations
        itemsize, self.accesses, self.is_parameter = facts[..., self.owner]
        self.present, self.itemsize = itemsize > 0, np.maximum(itemsize, 1)
        self.home = np.array([[*nest.homes, *[0] * (count - len(nest.homes))] for nest in nests]).T
        self.packed = np.array([[*nest.packed, *[False] * (count - len(nest.packed))] for nest in nests]).T

        shape, halo = sides[..., None, :, :][..., self.owner]
        mean, reach, period = np.swapaxes(motion[..., self.owner, axis], 2, 3)
        self.levels = np.arange(depth + 1)[:, None]
        extent, step, period = self.extent[:, None], step[:, None], np.maximum(period, 1)
        span = np.minimum(mean * period * np.floor(step * (extent - 1) / period), reach)
        # By loop: the points along its axis. Where each loop is an axis of its own, they are just its iterations.
        self.length = np.rint(np.divide(reach, mean, out=np.zeros_like(reach), where=mean >= 1).max((0, 2))) + 1
        span *= self.levels[:-1, None] < self.home
        box = np.minimum(halo + _running(np.add, span, axis=1), shape)
        self.elements = np.minimum(halo * _running(np.multiply, np.minimum(extent, span + 1), axis=1), box).prod(0)
        self.is_uneven = ((span > 0) & (period > step)).any(0)  # by loop: whether an index divides its variable

        # Lowering shrinks a buffer to what one iteration of its home uses.
        stored = np.where(self.home < self.depth, box[:, -1:], shape)
        pitches = _running(np.multiply, stored)[:-1]
        strides = np.where(span > 0, mean * step * pitches, np.inf).min(0)
        self.moves = np.isfinite(strides)  # by loop
        self.stride = np.where(self.moves, np.where(self.packed, self.elements[:-1], strides), 0)  # in elements

        in_row = _running(np.multiply, box >= stored)[:-1] > 0
        self.run = np.where(self.packed, self.elements, np.where(in_row, box, 1).prod(0))  # elements side by side
        pitch = np.where(self.packed, 0, np.where(in_row, stored, 1).prod(0) * self.itemsize).astype(np.int64)
        self.rows = np.maximum(np.floor(self.elements / self.run), 1)
        row_bytes = np.ceil(self.run * self.itemsize / RATES.line_bytes) * RATES.line_bytes * self.present
        self.bytes = self.rows * row_bytes  # in whole cache lines
        self.alignment = np.minimum(pitch & -pitch, PAGE_BYTES) * (self.rows > 1)  # of the distance between rows
        self.claimed = self.rows * np.maximum(row_bytes, self.alignment)  # the size of a cache that could hold them
        # The last level whose rows a prefetcher can follow as they grow longer.
        self.followed = self.first((self.rows > RATES.prefetched_streams) & (2 * pitch >= PAGE_BYTES))

    def at(self, values: Array, level: Array) -> Array:
        """The values at one level, or one loop, for each nest; or for each operand, if `level` has those too."""
        level = np.minimum(level, len(values) - 1)
        chosen: Array = (
            values[level, self._each]
            if values.ndim == 2
            else values[level, np.arange(values.shape[1])[:, None], self._each]
        )
        return chosen

    def first(self, holds: Array) -> Array:
        """The first level or loop at which a condition holds, or else the nest's depth."""
        return np.where(holds.any(0), holds.argmax(0), self.depth)


def _running(combine: np.ufunc, values: Array, axis: int = 0) -> Array:
    """Running sums or products along an axis, from that of no values. NumPy's own are slow along an outer axis."""
    slabs = np.moveaxis(values, axis, 0)
    totals = np.full((len(slabs) + 1, *slabs.shape[1:]), combine.identity, np.float64)
    for number, slab in enumerate(slabs):
        combine(totals[number], slab, out=totals[number + 1])
    return np.moveaxis(totals, 0, axis)
