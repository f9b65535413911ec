"""Timing a kernel as a layer of a model, whose other layers push its weights out of the caches between its calls.

The calls go round a ring of copies of the weights that is as large as the weights of the whole model. So each call
finds its copy as far from the cores as it would there, while its activations stay warm, as they would too.
"""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate, count, cycle, islice

import numpy as np

from sketchtune.analysis.constants import layout_free
from sketchtune.ir.dtypes import Array
from sketchtune.runner.cpu import CpuKernel, sweep_bytes
from sketchtune.runtime.parameter import aligned_bytes
from sketchtune.target import Target
from sketchtune.target.abi import ALIGNMENT


class WeightRing:
    """The memory for the copies. All the kernels of a bench share it, so only the latest kernel may be timed."""

    def __init__(self, model_bytes: int, target: Target) -> None:
        self._bytes = min(model_bytes, sweep_bytes(target))
        self._memory = aligned_bytes(0)

    def timer(self, kernel: CpuKernel, arrays: list[Array], sizes: Sequence[int] = ()) -> Callable[[int], float]:
        """Return a function that gives the mean time of so many calls of a kernel that has packed its weights."""
        constant = layout_free(kernel.func)
        unpacked = [at for at in sorted(kernel.compiled.run_reads) if kernel.func.buffers[at] in constant]
        copies = self._filled([kernel.packed, *(arrays[at] for at in unpacked)])
        turns, run = cycle(range(len(copies))), kernel.entry()
        addresses = np.array([*(array.ctypes.data for array in arrays), *sizes], np.uintp)

        def seconds(calls: int) -> float:
            weights, args = copies[list(islice(turns, calls))], np.tile(addresses, (calls, 1))
            args[:, unpacked] = weights[:, 1:]
            tables, packed = count(args.ctypes.data, addresses.nbytes), weights[:, 0].tolist()
            start = time.perf_counter()
            for table, own in zip(tables, packed):
                run(table, own)
            return (time.perf_counter() - start) / calls

        return seconds

    def _filled(self, weights: Sequence[Array]) -> Array:
        """Fill the ring, and return a row for each copy with the address of each array. The first row is coldest."""
        *starts, size = accumulate((-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in weights), initial=0)
        number = max(-(-self._bytes // size), 1) if size else 1
        if self._memory.size < number * size:
            self._memory = aligned_bytes(self._bytes + size)
        copies = self._memory[: number * size].reshape(number, size)
        for start, array in zip(starts, weights):
            copies[0, start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        copies[1:] = copies[0]
        # The source of the others was read last, so its turn comes last.
        return copies.ctypes.data + np.roll(np.arange(number), -1)[:, None] * size + starts
