"""A program on the current CUDA device, and a clock for it. A process that has used these must not fork."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from sketchtune.builder.check_indices import STATUS_BYTES
from sketchtune.builder.cuda import nvrtc
from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.builder.cuda.launches import Launch
from sketchtune.errors import Error
from sketchtune.runtime.cuda.tensor_maps import encode
from sketchtune.target import Target
from sketchtune.target.cuda import cupy, current_device

MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of the driver's CUfunction_attribute
KEPT_SIZES = 1024  # for which a program remembers its grids; working them out takes longer than a launch

# About 0.2 ms, in which Python has ample time to queue two events and a graph behind it.
DELAY_CYCLES = 300_000
DIGEST_GRID = (512,), (256,)  # enough threads to keep the memory busy

_TOOLS = """
extern "C" __global__ void delay(long long n) { for (long long end = clock64() + n; clock64() < end;) {} }

// Each word is mixed with its address by SplitMix64's last step, so the order of the sum does not matter.
extern "C" __global__ void digest(const unsigned long long* words, long long count, unsigned long long* total) {
  unsigned long long sum = 0;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    unsigned long long x = words[i] + (unsigned long long)(words + i) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    sum += x ^ x >> 31;
  }
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}
"""


def require_device(target: Target) -> int:
    """The number of the current device, if it can run code for this target."""
    device = current_device()
    if target.arch not in device.archs:
        raise Error(
            f"code for {target.arch} cannot run on device {device.number}, the {device.name}; "
            'use Target("cuda"), which reads the device'
        )
    return device.number


def allocate(size: int, what: str) -> Any:
    """Device memory from CuPy's pool, as a `MemoryPointer`. It is aligned to 256 bytes."""
    try:
        return cupy().cuda.alloc(size)
    except MemoryError:
        free = cupy().cuda.runtime.memGetInfo()[0]
        raise Error(
            f"{what} needs {size / 2**30:,.2f} GiB, and the {current_device().name} has {free / 2**30:,.2f} GiB free; "
            "use smaller sizes, or free some of its memory"
        ) from None


class Statuses:
    """One word of device memory for each of several programs, in which it reports an index out of range."""

    def __init__(self, count: int) -> None:
        self._words = cupy().ndarray((count,), np.int32, allocate(count * STATUS_BYTES, "a status"))

    def pointer(self, program: int) -> Any:
        return self._words.data + program * STATUS_BYTES

    def clear(self) -> None:
        self._words.data.memset_async(0, self._words.size * STATUS_BYTES)

    def read(self) -> list[int]:
        """Wait for the current stream, and return each program's status."""
        return list(map(int, self._words.get()))


class Program:
    """Kernels that are loaded on the current device."""

    def __init__(self, code: CudaCompiled) -> None:
        require_device(code.target)
        self.code, module = code, _module(code.object_code)
        self._functions = {launch.name: module.get_function(launch.name) for launch in code.launches}
        self._sizes = slice(len(code.alignments), len(code.alignments) + len(code.sizes))
        self._launches_at = lru_cache(KEPT_SIZES)(code.launches_at)
        for function, launch in zip(self._functions.values(), code.launches):
            if launch.dynamic_bytes:
                cupy().cuda.driver.funcSetAttribute(function.ptr, MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.dynamic_bytes)

    def launch(self, values: Sequence[Any], packed: Any = None) -> None:
        """Queue the kernels on the current stream.

        `values` has a `MemoryPointer`, or for a scalar a NumPy array, for each parameter. After those come the
        sizes, as NumPy arrays of int64, the workspace and, if the program checks indices, the status.
        If `packed` holds what `prepare` made, nothing is packed again, and the workspace needs no room for that.
        """
        for launch in self._launches_at(tuple(map(int, values[self._sizes]))):
            if not (launch.prepares and packed is not None):
                self._queue(launch, values, packed)

    def prepare(self, constants: Mapping[int, Any], packed: Any) -> None:
        """Queue the kernels that pack the weights into `packed`, from the parameters at these positions."""
        scratch = allocate(self.code.workspace_bytes - self.code.packed_bytes, "packing the weights")
        values = [*map(constants.get, range(self._sizes.stop)), scratch]
        for launch in self.code.launches:
            if launch.prepares:
                self._queue(launch, values, packed)

    def _queue(self, launch: Launch, values: Sequence[Any], packed: Any) -> None:
        def at(slot: int, offset: int) -> Any:
            start, size = values[slot], self.code.packed_bytes
            if slot == self._sizes.stop and packed is not None:
                start, offset = (packed, offset) if offset < size else (start, offset - size)
            return start + offset if offset else start

        arguments = [*(at(*place) for place in launch.arguments), *(encode(m, at(*m.place).ptr) for m in launch.maps)]
        self._functions[launch.name]((launch.blocks,), (launch.threads,), arguments, launch.dynamic_bytes)


def packed_once(program: Program, constants: Mapping[int, Any]) -> Any:
    """Pack a program's weights from these parameters, and return the memory; None if they are not all that it takes."""
    if not program.code.can_prepare(constants):
        return None
    program.prepare(constants, packed := allocate(program.code.packed_bytes, "the packed weights"))
    cupy().cuda.runtime.deviceSynchronize()  # later calls may come on any stream
    return packed


def by_value(sizes: Sequence[int]) -> list[Any]:
    """A call's sizes as a program takes them."""
    return [np.array(size, np.int64) for size in sizes]


def capture_graph(steps: Sequence[Callable[[], object]]) -> Any:
    """Record the work that the steps queue as a CUDA graph, without running it."""
    with cupy().cuda.Stream(non_blocking=True) as stream:  # The default stream cannot be captured.
        stream.begin_capture()
        try:
            for step in steps:
                step()
        finally:
            graph = stream.end_capture()
    return graph


class Stopwatch:
    """Times work on the device alone: it is recorded as a graph, and queued with its events behind a short delay."""

    def __init__(self, work: Callable[[], object], calls: int) -> None:
        self._events = cupy().cuda.Event(), cupy().cuda.Event()
        self._graph = capture_graph([work] * calls)
        self._graph.upload()

    def seconds(self) -> float:
        """Run all the calls on the current stream, and return the seconds that they take together."""
        start, end = self._events
        _delay()
        start.record()
        self._graph.launch()
        end.record()
        end.synchronize()
        return float(cupy().cuda.get_elapsed_time(start, end)) / 1000


def digest(spans: Sequence[tuple[Any, int]]) -> int:
    """A hash of 64 bits of the device's memory at these pointers, for so many bytes each."""
    result, total = np.zeros(1, np.uint64), allocate(8, "a digest")
    total.memset_async(0, result.nbytes)
    for pointer, size in spans:
        _tool("digest")(*DIGEST_GRID, [pointer, np.array(size // 8, np.int64), total])
    cupy().cuda.runtime.deviceSynchronize()  # The copy is not on the current stream.
    total.copy_to_host(result.ctypes.data, result.nbytes)
    return int(result[0])


def wake_device(device: int) -> None:
    cupy().cuda.runtime.setDevice(device)
    _warm_up()


@cache
def _warm_up() -> None:
    """Time something once. A process's first timing starts much of the driver, which no candidate should pay for."""
    _delay()
    Stopwatch(_delay, 1).seconds()


def _delay() -> None:
    _tool("delay")((1,), (1,), [np.array(DELAY_CYCLES, np.int64)])


def _module(cubin: bytes) -> Any:
    module = cupy().cuda.Module()
    module.load(cubin)
    return module


def _tool(name: str) -> Any:
    return _tools(cupy().cuda.runtime.getDevice()).get_function(name)


@cache
def _tools(device: int) -> Any:
    return _module(nvrtc.compile_source(_TOOLS, Target("cuda").arch).code)
