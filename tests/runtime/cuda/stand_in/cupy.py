"""A stand-in for the part of CuPy that sketchtune uses, with two devices in host memory. It launches in the emulator.

Like CUDA it does not survive a fork or a fault, and grants a kernel more than 48 KiB only if asked.
Its clock is made up. Work is done at once, but an event counts as done only when something has waited for it.
"""

import ctypes
import os
import re
import signal
from functools import partial
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver

from sketchtune import Error
from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.builder.cuda.expressions import TYPES
from sketchtune.builder.cuda.launches import Launch
from sketchtune.ir import dtypes
from sketchtune.runtime.cuda import emulator

MEMORY = 1 << 30
MILLISECONDS_A_LAUNCH = 100
DTYPES = {name: dtypes.numpy(dtype) for dtype, name in TYPES.items() if dtype != "index"}
state = SimpleNamespace(owner=None, fault=None, device=0, stream=None, clock=0, waits=0)


def _enter():
    state.owner = state.owner or os.getpid()
    assert state.owner == os.getpid(), "CUDA was started before a fork"
    if state.fault:
        raise RuntimeError(f"cudaErrorIllegalAddress: {state.fault}")


def _wait(*_):
    _enter()
    state.waits += 1


def _off_the_clock(*args, compile_for_host=emulator._compile):
    left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        return compile_for_host(*args)
    finally:
        signal.setitimer(signal.ITIMER_REAL, left)


emulator._compile = _off_the_clock


class MemoryPointer:
    def __init__(self, memory, offset, device):
        self.memory, self.offset, self.device = memory, offset, device
        self.ptr = memory.ctypes.data + offset

    def __add__(self, offset):
        return MemoryPointer(self.memory, self.offset + offset, self.device)

    def __sub__(self, offset):
        return self + -offset

    def copy_from_host(self, address, size):
        _enter()
        ctypes.memmove(self.ptr, address, size)

    def copy_to_host(self, address, size):
        _enter()
        ctypes.memmove(address, self.ptr, size)

    def memset_async(self, value, size):
        ctypes.memset(self.ptr, value, size)


def alloc(size):
    _enter()
    if size > MEMORY:
        raise MemoryError
    memory = np.full(size + 256, 0xCD, np.uint8)
    return MemoryPointer(memory, -memory.ctypes.data % 256, SimpleNamespace(id=state.device))


class _Exported(np.ndarray):
    """Keeps the exporter alive, as a capsule of CuPy's does."""


class ndarray:
    def __init__(self, shape, dtype, memptr, strides=None):
        self._array = array = np.ndarray(shape, dtype, memptr.memory, memptr.offset, strides)
        self.data, self.device = memptr, memptr.device
        self.shape, self.dtype, self.strides, self.size, self.nbytes, self.flags = (
            getattr(array, name) for name in ("shape", "dtype", "strides", "size", "nbytes", "flags")
        )

    def __getitem__(self, key):
        view = self._array[key]
        return ndarray(view.shape, view.dtype, self.data + (view.ctypes.data - self.data.ptr), view.strides)

    def __setitem__(self, key, other):
        self._array[key] = other._array

    def __dlpack__(self, stream=None, **options):
        exported = self._array.view(_Exported)
        exported.owner = self
        return exported.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, self.device.id

    def copy(self):
        return asarray(self._array)

    def get(self):
        _wait()
        return self._array.copy()


def asarray(array):
    result = ndarray(array.shape, array.dtype, alloc(array.nbytes))
    result._array[...] = array
    return result


def from_dlpack(tensor):
    """Like CuPy's, it asks for version 1, takes an older capsule too, and ignores the flags."""
    try:
        capsule = tensor.__dlpack__(stream=1, max_version=(1, 0), copy=None)
    except TypeError:
        capsule = tensor.__dlpack__(stream=1)
    view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    assert view.flags.c_contiguous
    memory = (ctypes.c_uint8 * view.nbytes).from_address(view.ctypes.data)
    memory.owner = view
    device = SimpleNamespace(id=tensor.__dlpack_device__()[1])
    return ndarray(view.shape, view.dtype, MemoryPointer(np.frombuffer(memory, np.uint8), 0, device))


def _queue(work):
    if state.stream and state.stream.recorded is not None:
        state.stream.recorded.append(work)
    else:
        work()


def _copy_rows(to, to_pitch, source, source_pitch, width, height, kind, stream):
    assert width <= min(to_pitch, source_pitch)
    _queue(lambda: [ctypes.memmove(to + n * to_pitch, source + n * source_pitch, width) for n in range(height)])


class Module:
    def load(self, cubin):
        _enter()
        self.source = cubin.decode()

    def __del__(self):
        _enter()

    def get_function(self, name):
        return Function(self, name)


class Function:
    def __init__(self, module, name):
        self.module, self.source, self.name, self.most_dynamic = module, module.source, name, 48 * 1024

    @property
    def ptr(self):
        return self

    def __call__(self, grid, block, args, shared_mem=0):
        _enter()
        assert shared_mem <= self.most_dynamic
        launch = self, *grid, *block, tuple(args), shared_mem
        _queue(partial(Function.run, *launch))

    def run(self, blocks, threads, args, dynamic):
        if self.name == "delay":
            return
        if self.name == "digest":
            start, count, total = args
            _behind(total, "long long", 1)[0] ^= hash((start.ptr, ctypes.string_at(start.ptr, 8 * int(count))))
            return
        head, _, body = self.source.partition(f" {self.name}(")[2].partition(") {")
        sizes = iter([*re.findall(r"put<(.+), (\d+)>", head), ("int", 1)])  # the last is the status
        encoded = [driver.decode(arg) for arg in args if isinstance(arg, np.ndarray) and arg.dtype == "V128"]
        args = args[: len(args) - len(encoded)]
        scalars = [isinstance(arg, np.ndarray) for arg in args]
        arrays = [arg if scalar else _behind(arg, *next(sizes)) for arg, scalar in zip(args, scalars)]
        static = re.search(r"shared\[(\d+)\]", body.partition("__global__")[0].partition("Shared<")[0])
        shared = int(static[1]) if static else dynamic
        maps = tuple(described._replace(place=(len(args) + n, 0)) for n, (described, _) in enumerate(encoded))
        launch = Launch(self.name, blocks, threads, shared, dynamic, tuple((n, 0) for n in range(len(args))), maps)
        stored = re.findall(r"tma_store\(.*\b(map\d+)", body.partition("__global__")[0])
        written = [not scalar for scalar in scalars] + [f"map{n}" in stored for n in range(len(maps))]
        arrays, scalars = arrays + [memory for _, memory in encoded], scalars + [False] * len(maps)
        alignments = tuple(min(array.ctypes.data & -array.ctypes.data, 16) for array in arrays)
        try:
            code = CudaCompiled(None, self.source, (launch,), 0, alignments)
            emulator.emulate(code, arrays, written, scalars)
        except Error as error:
            state.fault = str(error)


def _behind(pointer, kind, count):
    """An array of a size that only the call knows is declared with 0 elements. It gets the rest of its allocation."""
    count = int(count) or (len(pointer.memory) - pointer.offset) // np.dtype(DTYPES[kind]).itemsize
    return np.ndarray(count, DTYPES[kind], pointer.memory, pointer.offset)


class Stream:
    ptr = 0

    def __init__(self, non_blocking=False):
        self.recorded = None

    def __enter__(self):
        self.outer, state.stream = state.stream, self
        return self

    def __exit__(self, *exception):
        state.stream = self.outer

    def begin_capture(self):
        self.recorded = []

    def is_capturing(self):
        return self.recorded is not None

    def end_capture(self):
        launches, self.recorded = self.recorded, None

        def replay():
            for launch in launches:
                launch()
            state.clock += MILLISECONDS_A_LAUNCH * len(launches)

        return SimpleNamespace(upload=_enter, launch=replay)

    synchronize = _wait


class Event:
    def __init__(self, disable_timing=False):
        self.waits = None

    def record(self):
        self.time, self.waits = state.clock, state.waits

    @property
    def done(self):
        assert not cuda.get_current_stream().is_capturing(), "an event was queried during a capture"
        return state.waits > self.waits

    synchronize = _wait


def _set_attribute(function, attribute, value):
    assert attribute == 8
    function.most_dynamic = value


_PROPERTIES = {"name": b"Stand-in", "major": 9, "minor": 0, "multiProcessorCount": 4, "l2CacheSize": 1 << 20}
cuda = SimpleNamespace(
    alloc=alloc,
    Module=Module,
    Stream=Stream,
    Event=Event,
    get_current_stream=lambda: state.stream or Stream(),
    get_elapsed_time=lambda start, end: end.time - start.time,
    driver=SimpleNamespace(funcSetAttribute=_set_attribute),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: _enter() or 2,
        deviceSynchronize=_wait,
        getDevice=lambda: state.device,
        deviceGetPCIBusId=lambda number: f"0000:0{number}:00.0",
        setDevice=lambda number: setattr(state, "device", number),
        getDeviceProperties=lambda number: _PROPERTIES,
        memcpyDeviceToDevice=3,
        memcpyAsync=lambda to, source, size, kind, stream: _copy_rows(to, size, source, size, size, 1, kind, stream),
        memcpy2DAsync=_copy_rows,
        memGetInfo=lambda: (MEMORY, MEMORY),
    ),
)
