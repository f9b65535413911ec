"""A GPU as a device to measure on. The check works on the host, on arrays that are mirrored there with their guards.

Copying and comparing large arrays takes a hundred times as long as a kernel. So inputs stay on the device, and a call
that leaves the very bytes that passed last time, as most do, passes by their digest.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sketchtune.analysis.constants import LAYOUT_FREE
from sketchtune.builder import Compiled
from sketchtune.builder.cuda import nvrtc
from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.builder.flatten_buffers import span_of, strides_of
from sketchtune.errors import Error
from sketchtune.forks import cached_property
from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.language.func import PrimFunc
from sketchtune.runner.cpu import GUARD_BYTES, SCRATCH, Guard
from sketchtune.runtime.cuda.device import (
    Program,
    Statuses,
    Stopwatch,
    allocate,
    by_value,
    digest,
    require_device,
    wake_device,
)
from sketchtune.target import Target
from sketchtune.target.cuda import cupy, current_device
from sketchtune.verify.check import Check
from sketchtune.verify.reference import POISON

# In one graph. Its own launch, a few microseconds, then adds under a percent to the shortest kernel.
MOST_CALLS = 256


class GpuId(NamedTuple):
    number: int
    address: str  # on the bus: unlike the number, it is the same in every process


def require_gpu(func: PrimFunc, target: Target) -> GpuId:
    """The current device, if this program can be tuned on it."""
    number = require_device(target)
    nvrtc.library()
    needed, free = sum(map(_bytes, func.buffers)), cupy().cuda.runtime.memGetInfo()[0]
    if needed > free:
        raise Error(
            f"the arrays of {func.name} take {needed / 2**30:,.1f} GiB, and the {current_device().name} has "
            f"{free / 2**30:,.1f} GiB free; tune a smaller size"
        )
    return GpuId(number, cupy().cuda.runtime.deviceGetPCIBusId(number))


def _bytes(buffer: Buffer) -> int:
    return span_of(buffer) * buffer.itemsize


class _Mirror:
    """Bytes between two guard zones, on the host and, from their first use, on the device."""

    def __init__(self, name: str, size: int, rng: np.random.Generator) -> None:
        self.name = name
        self._memory = np.empty(size + -size % 8 + 2 * GUARD_BYTES, np.uint8)  # A digest reads whole words.
        before, self.data, after = np.split(self._memory, [GUARD_BYTES, GUARD_BYTES + size])
        self._zones = before, after[:GUARD_BYTES]
        sides = zip(("before the start", "past the end"), self._zones)
        self._guards = [Guard(f"{side} of {name}", zone, rng) for side, zone in sides]

    @cached_property
    def span(self) -> tuple[Any, int]:
        """The start and the size of all of it on the device."""
        start = allocate(self._memory.size, self.name)
        for zone in self._zones:
            (start + self._offset(zone)).copy_from_host(zone.ctypes.data, zone.size)
        return start, self._memory.size

    @cached_property
    def pointer(self) -> Any:
        return self.span[0] + GUARD_BYTES

    def fill(self, byte: int) -> None:
        self.pointer.memset_async(byte, self.data.size)

    def send(self) -> None:
        self.pointer.copy_from_host(self.data.ctypes.data, self.data.size)

    def fetch(self) -> None:
        self.pointer.copy_to_host(self.data.ctypes.data, self.data.size)

    def trespass(self) -> str | None:
        for zone in self._zones:
            (self.span[0] + self._offset(zone)).copy_to_host(zone.ctypes.data, zone.size)
        return next((f"something was written {guard.place}" for guard in self._guards if not guard.is_intact()), None)

    def _offset(self, part: Array) -> int:
        return part.ctypes.data - self._memory.ctypes.data


class GpuDevice:
    """Making one and allocating on it do not start CUDA, so the process that does so can still be forked."""

    def __init__(self, target: Target, cold_cache: bool, number: int) -> None:
        self._number = number
        self._rng = np.random.default_rng(0)
        self._mirrors: dict[int, tuple[Array, Array, _Mirror]] = {}  # an array, and its place in the declared layout
        self._sweep_bytes = 2 * target.l2_bytes * cold_cache
        self._sweep: Any = None
        self._passed: dict[Check, int | None] = {}  # for those whose inputs were sent, the last right digest

    def allocate(self, buffer: Buffer) -> Array:
        mirror = _Mirror(buffer.name, _bytes(buffer), self._rng)
        strides = [stride * buffer.itemsize for stride in strides_of(buffer)]
        placed: Array = np.ndarray(buffer.shape, dtypes.numpy(buffer.dtype), mirror.data, 0, strides)
        array = placed if placed.flags.c_contiguous else np.empty_like(placed, order="C")
        self._mirrors[id(array)] = array, placed, mirror
        return array

    def load(self, func: PrimFunc, code: Compiled) -> "GpuKernel":
        assert isinstance(code, CudaCompiled)
        wake_device(self._number)
        return GpuKernel(self, func, code, _Mirror("the workspace", code.workspace_bytes, self._rng))

    def poison(self, check: Check) -> None:
        """Before a call that is to be judged."""
        for param, array in zip(check.params, check.arrays):
            if param.role == "output":
                self._mirror(array).fill(POISON)
            elif param.role == "input" and check not in self._passed:
                self._send(array)
        self._passed.setdefault(check)
        self._restore(check)

    def mistake(self, check: Check) -> str | None:
        """After one, the device's memory is not to be trusted."""
        mirrors = [self._mirror(array) for array in check.arrays]
        if (found := digest([mirror.span for mirror in mirrors])) == self._passed[check]:
            return None
        for array, placed, mirror in (self._mirrors[id(array)] for array in check.arrays):
            mirror.fetch()
            if placed is not array:
                array[...] = placed
        mistake = check.mistake() or next(filter(None, map(_Mirror.trespass, mirrors)), None)
        # Only the last is kept: a later result may show that an earlier one was wrong outside the reference's sample.
        self._passed[check] = None if mistake else found
        return mistake

    def settle(self, check: Check) -> None:
        """Before each timed sample: undo updates, and if the L2 cache is to be cold, fill it with something else."""
        self._restore(check)
        if self._sweep_bytes:
            self._sweep = self._sweep or allocate(self._sweep_bytes, "emptying the cache")
            self._sweep.memset_async(0, self._sweep_bytes)

    def pointer(self, array: Array) -> Any:
        return self._mirror(array).pointer

    def _mirror(self, array: Array) -> _Mirror:
        return self._mirrors[id(array)][2]

    def _restore(self, check: Check) -> None:
        check.restore()
        for position in check.restores:
            self._send(check.arrays[position])

    def _send(self, array: Array) -> None:
        _, placed, mirror = self._mirrors[id(array)]
        if placed is not array:
            placed[...] = array
        mirror.send()


class GpuKernel:
    """A kernel with one workspace, which is poisoned and guarded like its arrays."""

    def __init__(self, device: GpuDevice, func: PrimFunc, code: CudaCompiled, workspace: _Mirror) -> None:
        self._device, self._func, self._workspace = device, func, workspace
        self._program = Program(code)
        self._status = Statuses(1).pointer(0)  # unread: a failed check shows as a wrong result
        self._watches: dict[tuple[int, int], Stopwatch] = {}
        self._is_packed = False

    def poison(self) -> None:
        self._workspace.fill(SCRATCH)
        self._is_packed = False

    def seconds(self, check: Check, calls: int) -> float:
        """The time of one call, as the mean of about so many in a row. Weights are packed once after `poison`."""
        calls = min(1 << calls.bit_length() - 1, MOST_CALLS)  # few different graphs are then recorded
        arrays, code, workspace = check.arrays, self._program.code, self._workspace.pointer
        values = [a if buffer.scalar else self._device.pointer(a) for buffer, a in zip(self._func.buffers, arrays)]
        constants = {at: values[at] for at in self._func.attrs.get(LAYOUT_FREE, ())}
        packed = workspace if code.can_prepare(constants) else None
        if packed is not None and not self._is_packed:
            self._program.prepare(constants, packed)
            self._is_packed = True
        if (key := (id(arrays), calls)) not in self._watches:
            values += [*by_value(check.sizes), workspace + code.packed_bytes * (packed is not None), self._status]
            self._watches[key] = Stopwatch(partial(self._program.launch, values, packed), calls)
        return max(self._watches[key].seconds(), 1e-9) / calls

    def mistake(self) -> str | None:
        return self._workspace.trespass()
