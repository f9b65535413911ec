"""A compiled model's weights: constants as they are, and as kernels pack them. Equal bytes are kept once."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from sketchtune.builder import CpuCompiled
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.models.graph import Constant
from sketchtune.runtime.bound import Bound
from sketchtune.runtime.model.pages import zero_pages
from sketchtune.runtime.native import runtime

SAMPLED_BYTES = 4096  # Weights that differ mostly do so this early, which spares them a comparison.


class Weights:
    def __init__(self, constants: Mapping[Buffer, Constant], most_packed_bytes: int) -> None:
        self.arrays: list[Array] = []
        self._constants = constants
        self._numbers: dict[Buffer, int] = {}
        self._alike: dict[tuple[int, int], list[int]] = {}
        # Packed weights lie in the order of their use, so that what one kernel fetches ahead is the next one's.
        self._free = zero_pages(most_packed_bytes)

    def plain(self, buffer: Buffer) -> int:
        """Keep a constant in row-major order, and return its number."""
        if buffer not in self._numbers:
            self._numbers[buffer] = self._kept(self._bytes_of(buffer))
        return self._numbers[buffer]

    def packed(self, kernel: CpuCompiled, arguments: Sequence[Buffer], names: Sequence[str]) -> int:
        """Keep what a kernel's `prepare` makes of its constant arguments, and return its number."""
        bound = Bound({at: self._bytes_of(arguments[at]) for at in kernel.prepare_reads})
        packed = self._free[: kernel.packed_bytes]
        bound.pack(kernel, runtime().load(kernel.object_code), names, packed)
        if self.arrays[number := self._kept(packed)] is packed:
            self._free = self._free[packed.size :]
        else:
            packed.fill(0)
        return number

    def _bytes_of(self, buffer: Buffer) -> Array:
        """Return a constant's bytes without a copy if it can: an embedding can be half of a model."""
        return np.ascontiguousarray(self._constants[buffer]()).reshape(-1).view(np.uint8)

    def _kept(self, data: Array) -> int:
        alike = self._alike.setdefault((data.size, zlib.crc32(data[:SAMPLED_BYTES].data)), [])
        for number in alike:
            if np.array_equal(self.arrays[number], data):
                return number
        alike.append(len(self.arrays))
        self.arrays.append(data)
        return alike[-1]
