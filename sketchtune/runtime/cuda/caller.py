"""Calling a CUDA kernel on arrays in a GPU's memory, or in the emulator."""

from collections.abc import Callable
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.arguments import bind, check_form, exporter, returned
from sketchtune.runtime.bound import Bound
from sketchtune.runtime.caller import Caller
from sketchtune.runtime.cuda.borrowed import hold
from sketchtune.runtime.cuda.device import Program, Statuses, Stopwatch, allocate, by_value, packed_once
from sketchtune.runtime.cuda.emulator import emulate
from sketchtune.runtime.parameter import Parameter, overlap_error
from sketchtune.target.cuda import cupy, current_device

DLPACK_ON_DEVICE = (2, 13)  # kDLCUDA and kDLCUDAManaged


class DeviceCaller(Caller):
    """Calls a CUDA kernel. Bound arrays stay on the host, and each device gets its own copies at its first call."""

    compiled: CudaCompiled

    def __init__(self, func: PrimFunc, compiled: CudaCompiled, bound: Bound) -> None:
        super().__init__(func, compiled, bound)
        self._loaded: dict[int, tuple[Program, dict[int, Any], Any]] = {}  # by device: code, bound and packed arrays

    def _set_sizes(self, sizes: tuple[int, ...]) -> None:
        super()._set_sizes(sizes)
        self._on_device = [_DeviceParameter(self.func, parameter.position, sizes) for parameter in self.parameters]

    def call(self, args: tuple[object, ...], keywords: dict[str, object]) -> Any:
        launch, given, copies, borrowed = self._launcher(args, keywords, status := self._new_status())
        launch()
        for array, copy in copies:
            array[...] = copy
        hold(borrowed)
        self.require_in_range(status.read()[0] if status else 0)
        return returned(self.params, given)

    def time(self, args: tuple[object, ...], repeats: int) -> float:
        launch, *_arrays = self._launcher(args, {}, status := self._new_status())  # which must outlive the clock
        seconds = Stopwatch(launch, repeats).seconds()
        self.require_in_range(status.read()[0] if status else 0)
        return seconds

    def emulate(self, args: tuple[object, ...], keywords: dict[str, object]) -> Any:
        with self.staged(given := self.matched(args, keywords)) as usable:
            pairs = permutations(zip(self.parameters, usable), 2)
            if any(parameter.is_written and np.may_share_memory(a, b) for (parameter, a), (_, b) in pairs):
                raise overlap_error(self.parameters, usable)
            arrays = {at: Parameter(self.func, at).placed(memory) for at, memory in self.bound.memory.items()}
            arrays |= {parameter.position: array for parameter, array in zip(self.parameters, usable)}
            written = [param.role != "input" for param in self.func.params]
            scalars = [buffer.scalar for buffer in self.func.buffers]
            ordered = [arrays[at] for at in sorted(arrays)]
            self.require_in_range(emulate(self.compiled, ordered, written, scalars, self.sizes))
        return returned(self.params, given)

    def _new_status(self) -> Statuses | None:
        """A cleared status word; None for a program without index checks, whose call need not wait."""
        if not self.compiled.checks:
            return None
        (status := Statuses(1)).clear()
        return status

    def _launcher(
        self, args: tuple[object, ...], keywords: dict[str, object], status: Statuses | None
    ) -> tuple[Callable[[], None], list[Any], list[tuple[Any, Any]], list[Any]]:
        """Return a function that queues a call, and three lists of the call's arrays.

        Those are what was passed or allocated, the written arrays that copies stand in for, and the DLPack imports.
        """
        device = current_device().number
        given = bind(self.params, args, keywords)
        given = [parameter.new_output() if arg is None else arg for parameter, arg in zip(self._on_device, given)]
        arrays = [parameter.view_on(arg, device) for parameter, arg in zip(self._on_device, given)]
        usable = [p.aligned(array, self.compiled.alignments[p.position]) for p, array in zip(self._on_device, arrays)]
        spans = [(p, a.data.ptr) for p, a in zip(self._on_device, usable) if p.nbytes and not p.is_scalar]
        for (first, start), (second, other) in permutations(spans, 2):
            if first.is_written and start < other + second.nbytes and other < start + first.nbytes:
                raise Error(
                    f"argument {first.name} is written, and overlaps argument {second.name}; pass separate arrays"
                )
        if device not in self._loaded:
            uploads = {at: _DeviceParameter(self.func, at).upload(memory) for at, memory in self.bound.memory.items()}
            self._loaded[device] = (program := Program(self.compiled)), uploads, packed_once(program, uploads)
        program, uploads, packed = self._loaded[device]
        values = uploads | {p.position: a if p.is_scalar else a.data for p, a in zip(self._on_device, usable)}
        # CuPy's pool hands freed memory only to later work on the same stream, so a call can have its own workspace.
        size = self.compiled.workspace_bytes - self.compiled.packed_bytes * (packed is not None)
        workspace = allocate(size, f"the workspace of {self.func.name}")
        copies = [(a, used) for p, a, used in zip(self._on_device, arrays, usable) if p.is_written and used is not a]
        borrowed = [a for p, a, arg in zip(self._on_device, arrays, given) if not p.is_scalar and a is not arg]
        arguments = [*(values[at] for at in sorted(values)), *by_value(self.sizes)]
        arguments += [workspace, status and status.pointer(0)]
        return partial(program.launch, arguments, packed), given, copies, borrowed


def on_host(name: str, given: Any) -> Any:
    return from_device(name, given).get() if is_on_device(given) else given


def is_on_device(given: Any) -> bool:
    return hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] in DLPACK_ON_DEVICE


def from_device(name: str, given: Any, is_written: bool = False) -> Any:
    """`given` as a CuPy array on the same memory."""
    if isinstance(given, cupy().ndarray):
        return given
    if not is_on_device(given):
        raise Error(
            f"argument {name} is a {type(given).__name__} on the host, and this is a CUDA kernel; "
            "move it to the device with cupy.asarray, or call kernel.emulate"
        )
    try:
        return cupy().from_dlpack(exporter(name, given, is_written))
    except (BufferError, RuntimeError, TypeError) as error:
        raise Error(f"argument {name} cannot be shared through DLPack: {error}") from None


class _DeviceParameter(Parameter):
    def new_output(self) -> Any:
        array = self._empty()
        if not self.is_all_written:
            array.data.memset_async(0, self.nbytes)
        return array

    def upload(self, memory: Array) -> Any:
        """Copy a bound argument to the device and return its pointer. A scalar stays on the host, as a NumPy array."""
        if self.is_scalar:
            return self.placed(memory)
        pointer = allocate(self.nbytes, f"argument {self.name}")
        pointer.copy_from_host(memory.ctypes.data, self.nbytes)
        cupy().cuda.runtime.deviceSynchronize()  # later calls may come on any stream
        return pointer

    def view_on(self, given: Any, device: int) -> Any:
        """`given` as a CuPy array on the same memory; a scalar as a NumPy array."""
        if self.is_scalar:
            return self.view(given)
        array = from_device(self.name, given, self.is_written)
        if array.size and array.device.id != device:
            raise Error(
                f"argument {self.name} is on device {array.device.id}, and the current device is {device}; "
                f"move it, or call the kernel within `with cupy.cuda.Device({array.device.id})`"
            )
        check_form(self._buffer, array)
        return array

    def aligned(self, array: Any, alignment: int) -> Any:
        """The array itself, unless its layout or its address is not what the code was made for: then a copy."""
        if self.is_scalar or not array.size or (self._is_laid_out(array) and array.data.ptr % alignment == 0):
            return array
        copy = self._empty()
        copy[...] = array
        return copy

    def _empty(self) -> Any:
        return cupy().ndarray(self.shape, self.dtype, allocate(self.nbytes, f"argument {self.name}"), self.strides)
