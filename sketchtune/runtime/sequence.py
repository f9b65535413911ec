"""Running a model's kernels one after another, from the caller's arrays through one block of memory to new arrays."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_void_p, memset
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np

from sketchtune.builder import Compiled, CpuCompiled
from sketchtune.builder.check_indices import require_in_range
from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.arguments import as_array
from sketchtune.runtime.bound import ENTRY, Bound
from sketchtune.runtime.native import LoadedCode, runtime
from sketchtune.runtime.parameter import aligned_bytes

HUGE_PAGE = 2 << 20  # bytes; NumPy asks the system for such pages in an array of two or more


class KernelCall(NamedTuple):
    """One kernel of a model. Each parameter, by position, is a constant or has an offset into the block."""

    func: PrimFunc
    compiled: Compiled
    constants: Mapping[int, Callable[[], Array]]
    offsets: Mapping[int, int]
    cleared: Sequence[int]  # the parameters that start as zeros
    names: Sequence[str]  # of the parameters, as the model's user knows them


class Port(NamedTuple):
    """An input or an output of the model, and its offset. Ports lie at the end of the block, beyond all else."""

    buffer: Buffer
    offset: int


class Layout(NamedTuple):
    size: int  # of the block, in bytes
    inputs: Sequence[Port]
    outputs: Sequence[Port]


class _Loaded(NamedTuple):
    code: LoadedCode
    bound: Bound
    offsets: Mapping[int, int]
    cleared: Mapping[int, int]  # the sizes of the parameters that start as zeros


class _Frame(NamedTuple):
    """The memory and the bound calls that one run uses. Concurrent runs each take their own."""

    block: Array
    slots: list[tuple[Array, int, int]]  # the arguments that are ports: a call's addresses, a position, and the offset
    steps: list[Callable[[], int]]  # each runs a kernel, and returns its status


class HostSequence:
    """Runs a model's kernels on the CPU. Constants are packed once, and only what the kernels still read is kept."""

    def __init__(self, calls: Sequence[KernelCall], layout: Layout) -> None:
        self._layout, self._scratch_bytes = layout, 0
        self._ports = {port.offset for port in (*layout.inputs, *layout.outputs)}
        self._loaded: list[_Loaded] = []
        self._idle: list[_Frame] = []
        self._checks = [(call.compiled.checks, call.names) for call in calls]
        codes: dict[bytes, LoadedCode] = {}
        # The weights lie in the order of their use, so that what one kernel fetches ahead is the next one's.
        *starts, total = accumulate((cast(CpuCompiled, call.compiled).packed_bytes for call in calls), initial=0)
        for call, packed in zip(calls, np.split(_pages(total), starts[1:])):
            func, compiled, constants, offsets, cleared, names = call
            assert isinstance(compiled, CpuCompiled)
            if compiled.object_code not in codes:
                codes[compiled.object_code] = runtime().load(compiled.object_code)
            code = codes[compiled.object_code]
            bound = Bound({at: constant_bytes(constant) for at, constant in constants.items()})
            sizes = {at: func.buffers[at].nbytes for at in cleared}
            self._loaded.append(_Loaded(code, bound.pack(compiled, code, names, packed), offsets, sizes))
            self._scratch_bytes = max(self._scratch_bytes, compiled.scratch_bytes)

    def run(self, inputs: Sequence[object]) -> list[Any]:
        with self._frame_with(inputs) as (frame, arrays):
            for step, checks in zip(frame.steps, self._checks):
                if status := step():
                    require_in_range(status, *checks)
        outputs, taken = [], {port.offset for port in self._layout.inputs}
        for buffer, offset in self._layout.outputs:
            output = np.ndarray(buffer.shape, dtypes.numpy(buffer.dtype), arrays[offset])
            outputs.append(output.copy() if offset in taken else output)  # a view of an input, or of another output
            taken.add(offset)
        return outputs

    def times(self, inputs: Sequence[object]) -> list[float]:
        """Run the model once, and return the seconds that each kernel took."""
        with self._frame_with(inputs) as (frame, _):
            clock = [time.perf_counter()]
            for step in frame.steps:
                step()
                clock.append(time.perf_counter())
        return list(np.diff(clock))

    @contextmanager
    def _frame_with(self, inputs: Sequence[object]) -> Iterator[tuple[_Frame, dict[int, Array]]]:
        """Lend a frame whose kernels read these inputs and write new outputs, with the bytes of both by offset."""
        arrays = {port.offset: aligned_bytes(port.buffer.nbytes) for port in self._layout.outputs}
        for port, given in zip(self._layout.inputs, inputs):
            arrays[port.offset] = _bytes_of(as_array(port.buffer, given, False))
        addresses = {offset: array.ctypes.data for offset, array in arrays.items()}
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._new_frame()
        try:
            for args, at, offset in frame.slots:
                args[at] = addresses[offset]
            yield frame, arrays
        finally:
            self._idle.append(frame)

    def _new_frame(self) -> _Frame:
        block, scratch = _pages(min(self._ports)), _pages(self._scratch_bytes)
        frame = _Frame(block, [], [])
        for code, bound, offsets, cleared in self._loaded:
            assert bound.packed is not None
            args = bound.addresses(len(bound.memory) + len(offsets))
            args[list(offsets)] = [block.ctypes.data + offset for offset in offsets.values()]
            frame.slots.extend((args, at, offset) for at, offset in offsets.items() if offset in self._ports)
            # Each of these pointers keeps its array alive.
            run = partial(ENTRY(code.run), *(array.ctypes.data_as(c_void_p) for array in (args, bound.packed, scratch)))
            frame.steps.append(partial(_step, args, cleared, run))
        return frame


def _step(args: Array, cleared: Mapping[int, int], run: Callable[[], int]) -> int:
    for at, size in cleared.items():
        memset(int(args[at]), 0, size)
    return run()


def constant_bytes(constant: Callable[[], Array]) -> Array:
    """Return a constant's bytes in row-major order, without a copy if it can: an embedding can be half of a model."""
    return _bytes_of(constant())


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _pages(count: int) -> Array:
    """Allocate zeros in huge pages, which spare a model's weights most TLB misses. The margins are never touched."""
    raw = aligned_bytes(count + 2 * HUGE_PAGE)
    memory = raw[-raw.ctypes.data % HUGE_PAGE :][:count]
    memory.fill(0)
    return memory
