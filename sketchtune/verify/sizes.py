"""The sizes at which a program with ranges is checked, and the user's inputs at each of them."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.ir.sizes import real_shape, size_variables, usual_sizes
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.sizes import SizeReader
from sketchtune.schedule.variants import variant_ends

Sizes = tuple[int, ...]  # a value for each of a function's `size_variables`

SHORT_RANGE = 64  # the upper end of a range in which the tail of a tile is much of the work


def timed_sizes(func: PrimFunc, inputs: Mapping[int, Array]) -> list[Sizes]:
    """Those of the user's inputs, as far as they have any and those are in range; else the usual ones.

    A short range is timed at a few more, since a tile that happens to fit one small size may fit no other.
    """
    sizes, shapes = size_variables(func.original), {str(at): real_shape(func.buffers[at]) for at in inputs}
    reader = SizeReader(sizes, shapes)
    if len(reader.passed) < len(sizes):
        with suppress(Error):
            given = {str(at): array.shape for at, array in inputs.items()}
            return [tuple(reader.read(given, [size.usual for size in reader.passed]).values())]
    found = [usual_sizes(func)]
    if all(size.hi <= SHORT_RANGE for size in sizes):
        between = tuple(size.values[(size.values.index(size.usual) + len(size.values)) // 2] for size in sizes)
        found += [between, tuple(size.hi for size in sizes), *_first_sizes(func)]
    return list(dict.fromkeys(found))


def edge_sizes(func: PrimFunc) -> list[Sizes]:
    """Both ends of the ranges, 1, each 0, and the least sizes that the next smaller variant leaves to this one."""
    ranges = [size.values for size in size_variables(func.original)]
    found = [tuple(values[-1] for values in ranges), tuple(values[0] for values in ranges)]
    found.append(tuple(1 if 1 in values else values[0] for values in ranges))
    # With all sizes at 0, there would be no result to show whether a reduction without terms runs its init.
    found += [(*found[2][:at], 0, *found[2][at + 1 :]) for at, values in enumerate(ranges) if 0 in values]
    return list(dict.fromkeys(found + _first_sizes(func))) if ranges else []


def _first_sizes(func: PrimFunc) -> list[Sizes]:
    sizes = size_variables(func.original)
    return [tuple(min(end + size.step, size.hi) for size, end in zip(sizes, ends)) for ends in variant_ends(func)[-1:]]


def fitted(func: PrimFunc, inputs: Mapping[int, Array]) -> dict[Buffer, Array]:
    """Cut or repeat each input to the shape of its parameter in a function of fixed sizes."""

    def fit(array: Array, shape: tuple[int, ...]) -> Array:
        return array if array.shape == shape else array[np.ix_(*(np.arange(n) % m for n, m in zip(shape, array.shape)))]

    usable = {at: array for at, array in inputs.items() if array.size or array.shape == func.buffers[at].shape}
    return {func.buffers[at]: fit(array, func.buffers[at].shape) for at, array in usable.items()}
