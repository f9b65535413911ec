"""How a program's kernels are launched. A number that depends on the call's sizes is `Symbolic`, until `at`."""

from collections.abc import Mapping
from typing import NamedTuple

from sketchtune.ir.index import Size
from sketchtune.ir.sizes import size_of, value_at

WORKSPACE_ALIGNMENT = 256  # as cudaMalloc gives


class TensorMap(NamedTuple):
    """An array as TMA is told of it, and the box that one copy takes. Dimensions are innermost first."""

    place: tuple[int, int]  # a position and an offset, as in `Launch.arguments`
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all dimensions but the first
    box: tuple[int, ...]
    swizzle: int  # 32, 64 or 128: the bytes in a row of the box


class Launch(NamedTuple):
    """One kernel of a program. Its grid and its blocks have the x axis only."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    dynamic_bytes: int  # of those, what the launch has to ask for
    # For each argument, a position and an offset in bytes. The sizes, workspace and status follow the parameters.
    arguments: tuple[tuple[int, int], ...]
    maps: tuple[TensorMap, ...] = ()  # passed by value, after the arguments
    ends: tuple[int, ...] = ()  # the upper end of each size, in the variant that this kernel belongs to
    prepares: bool = False  # it packs constant weights, for all variants

    def at(self, sizes: Mapping[Size, int]) -> "Launch":
        def known(*numbers: int) -> tuple[int, ...]:
            return tuple(value_at(size_of(number), sizes) for number in numbers)

        maps = tuple(each._replace(shape=known(*each.shape), strides=known(*each.strides)) for each in self.maps)
        return self._replace(blocks=known(self.blocks)[0], maps=maps)
