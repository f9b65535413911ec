"""The sizes at which a program with ranges is checked, and the user's inputs at each of them."""

from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.ir.sizes import real_shape, size_variables, usual_sizes
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.sizes import SizeReader
from sketchtune.schedule.variants import first_sizes

Sizes = tuple[int, ...]  # a value for each of a function's `size_variables`

SHORT_RANGE = 64  # the upper end of a range in which the tail of a tile is much of the work
FEWEST = 4  # No size is lowered below this to stay in bounds: a check on so few elements would pass a wrong kernel.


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
        found += [between, tuple(size.hi for size in sizes), *first_sizes(func)]
    return list(dict.fromkeys(found))


def sizes_around(func: PrimFunc, start: Sizes) -> list[Sizes]:
    """`start`, and then sizes ever further from it, for a program that stays in bounds only at some.

    A length may have to fit a table, or be no more than another. So each size is lowered or raised alone, and all are
    lowered together.
    """
    ranges, found = [size.values for size in size_variables(func.original)], [start]

    def scaled(factor: float) -> Sizes:
        wanted = (max(int(n * factor) | 1, min(n, FEWEST)) for n in start)
        return tuple(values[min(bisect_left(values, n), len(values) - 1)] for values, n in zip(ranges, wanted))

    for shift in range(1, max(start, default=0).bit_length() + 2):
        lower, higher = scaled(0.5**shift), scaled(2**shift)
        found += [(*start[:at], n, *start[at + 1 :]) for each in (lower, higher) for at, n in enumerate(each)] + [lower]
    return list(dict.fromkeys(found))


def fitted(func: PrimFunc, inputs: Mapping[int, Array]) -> dict[Buffer, Array]:
    """Cut or repeat each input to the shape of its parameter in a function of fixed sizes."""

    def fit(array: Array, shape: tuple[int, ...]) -> Array:
        return array if array.shape == shape else array[np.ix_(*(np.arange(n) % m for n, m in zip(shape, array.shape)))]

    usable = {at: array for at, array in inputs.items() if array.size or array.shape == func.buffers[at].shape}
    return {func.buffers[at]: fit(array, func.buffers[at].shape) for at, array in usable.items()}
