"""From what a caller passes to arrays that a kernel can take, or to an error that names the argument."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations
from typing import cast

import numpy as np

from sketchtune.analysis.access import own_accesses, writes
from sketchtune.analysis.dependence import by_buffer, reads_are_covered, whole
from sketchtune.builder.flatten_buffers import span_of, strides_of
from sketchtune.errors import Error
from sketchtune.forks import cached_property
from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.ir.sizes import has_ranges, shape_at, size_variables, usual_sizes
from sketchtune.ir.stmt import Definition, memoised
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.arguments import as_array
from sketchtune.runtime.native import runtime
from sketchtune.schedule.padding import padded
from sketchtune.target.abi import ALIGNMENT


def aligned_bytes(count: int, *, zeroed: bool = False) -> Array:
    try:
        raw = (np.zeros if zeroed else np.empty)(count + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise Error(f"the kernel needs {count} bytes, which could not be allocated; use smaller sizes") from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + count]


class Parameter:
    """What a kernel expects for one of its parameters."""

    def __init__(self, func: PrimFunc, position: int, sizes: Sequence[int] | None = None) -> None:
        """`sizes` are those of a call, if the program has ranges; by default, the usual ones."""
        values = dict(zip(size_variables(func.original), usual_sizes(func) if sizes is None else sizes))
        self._func = func
        self._buffer = buffer = replace(
            func.buffers[position], shape=shape_at(func.buffers[position], values), sizes=None
        )
        self.position = position
        self.name = buffer.name
        self.shape = buffer.shape
        self.dtype = dtypes.numpy(buffer.dtype)
        self.role = func.params[position].role
        self.is_written = self.role != "input"
        self.is_scalar = buffer.scalar
        self.strides = tuple(stride * self.dtype.itemsize for stride in strides_of(buffer))
        self.nbytes = span_of(buffer) * self.dtype.itemsize
        self.declares_strides = buffer.strides is not None
        layout = [number for pair in zip(self.shape, self.strides) for number in pair]
        numbers = [id(self.dtype.type), len(self.shape), self.nbytes, self.is_written, position, *layout]
        self.description = np.array(numbers, np.int64)  # a %param of entry.ll

    @property
    def is_all_written(self) -> bool:
        """Whether the kernel is sure to write each element, and to do so before it reads it."""
        func = padded(self._func) if has_ranges(self._func) else self._func
        return func.buffers[self.position] in _all_written(func.root)

    @cached_property
    def allocate(self) -> Callable[[], Array]:
        """A function that allocates this output in its declared layout, with zeros where the kernel does not write."""
        table = [self.nbytes, not self.is_all_written, id(self.dtype), len(self.shape), *self.shape, *self.strides]
        return cast(Callable[[], Array], runtime().function("allocate", table))  # an %output of allocate.ll

    def view(self, given: object) -> Array:
        return as_array(self._buffer, given, self.is_written)

    def usable(self, array: Array) -> Array:
        """Return `array` in the declared layout: on the same memory where it can be, else as a copy.

        The only written array that is copied is a contiguous one, for a parameter that declares other strides.
        """
        if self._is_laid_out(array):
            return array.view(self.dtype)  # int64 has two spellings, which are equal but not the same
        return self.placed(self.memory_with(array))

    def memory_with(self, array: Array) -> Array:
        """Copy `array` into new, aligned bytes, in the declared layout."""
        memory = aligned_bytes(self.nbytes, zeroed=self.declares_strides)
        self.placed(memory)[...] = array
        return memory

    def placed(self, memory: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, 0, self.strides)

    def _is_laid_out(self, array: Array) -> bool:
        """Whether `array` has the declared strides. Raise an `Error` if it has not, and a copy could not stand in."""
        if array.strides == self.strides or not array.size:
            return True
        if all(n == 1 or a == b for n, a, b in zip(self.shape, array.strides, self.strides)):
            return True
        if self.is_written and not array.flags.c_contiguous:
            wanted = "a C-contiguous array" + (f", or one with strides {self.strides}" if self.declares_strides else "")
            raise Error(f"argument {self.name} has strides {array.strides}, and the kernel writes to it; pass {wanted}")
        return False


@memoised
def _all_written(root: Definition) -> set[Buffer]:
    found = by_buffer(own_accesses(root))
    return {b for b, own in found.items() if b in writes(root) and reads_are_covered([*own, whole(b)])}


def overlap_error(parameters: Sequence[Parameter], arrays: Sequence[Array]) -> Error:
    """Make the error for a written array that overlaps another argument."""
    first, second = next(
        (written.name, other.name)
        for (written, a), (other, b) in permutations(zip(parameters, arrays), 2)
        if written.is_written and np.may_share_memory(a, b)
    )
    return Error(f"argument {first} is written, and overlaps argument {second}; pass separate arrays")
