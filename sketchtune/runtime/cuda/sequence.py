"""A model's kernels on a GPU. Their launches at some sizes are recorded once as a graph, which each run replays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from threading import Lock
from typing import Any, NamedTuple, cast

import numpy as np

from sketchtune.builder import Compiled
from sketchtune.builder.check_indices import require_in_range
from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.runtime.cuda.caller import from_device, is_on_device
from sketchtune.runtime.cuda.device import Program, Statuses, Stopwatch, allocate, capture_graph, packed_once
from sketchtune.runtime.model.inputs import dense_array
from sketchtune.runtime.model.plan import Code, Parts, Place, Port, Step
from sketchtune.runtime.model.sequence import Memory
from sketchtune.runtime.model.shapes import sizes_of
from sketchtune.target.cuda import cupy, current_device

ALIGNMENT = 256  # of each input and output in the block, as the device's allocator would give
KEPT_GRAPHS = 32  # Each holds memory on the host and on the device, so only those of the latest sizes stay.


class _Recording(NamedTuple):
    """The work at one set of sizes. A graph holds addresses, so the inputs and outputs lie in the block too."""

    inputs: list[Any]
    outputs: list[Any]
    steps: list[Callable[[], None]]
    graph: Any
    counters: list[int]  # of the state, after the call


class DeviceSequence:
    """A model's kernels on the device that was current when it was made. Runs take turns, and each waits to finish.

    The block of activations grows to what the largest call so far has needed.
    """

    codes: Sequence[Code] = ()

    def __init__(self, parts: Parts, kernels: Sequence[Compiled]) -> None:
        self.plan, self.recipes, self._parts = parts.plan, parts.recipes, parts._replace(weights=())
        self._device, self._lock = current_device().number, Lock()
        self._programs = [Program(cast(CudaCompiled, kernel)) for kernel in kernels]
        self._weights = [cupy().asarray(weight) for weight in parts.weights]
        self._scratch = allocate(max((k.workspace_bytes for k in kernels), default=0), "the model's workspace")
        self._packed = [packed_once(self._programs[step.kernel], self._weights_of(step)) for step in self.plan.steps]
        self._statuses = Statuses(len(self.plan.steps))
        checks = [kernels[step.kernel].checks for step in self.plan.steps]
        self._checks = {number: each for number, each in enumerate(checks) if each}
        self._block, self._block_bytes = None, -1
        self._recordings: dict[object, _Recording] = {}  # by the inputs' types and the state, the latest last
        cupy().cuda.runtime.deviceSynchronize()  # runs may come on any stream

    def parts(self) -> Parts:
        self._require_own_device()
        return self._parts._replace(weights=[weight.get() for weight in self._weights])

    def new_memory(self) -> Memory:
        self._require_own_device()
        block = allocate(self.plan.state.nbytes, "the model's state")
        block.memset_async(0, self.plan.state.nbytes)
        return Memory(np.zeros(len(self.plan.state.counters), np.int64), block, block.ptr)

    def run(self, inputs: tuple[object, ...], state: Memory | None) -> Sequence[Any]:
        """Run the kernels and return the outputs, which are on the device if any input is."""
        with self._lock, self._filled(inputs, state) as recording:
            self._statuses.clear()
            recording.graph.launch()
            statuses = self._statuses.read() if self._checks else []
            for number, checks in self._checks.items():
                require_in_range(statuses[number], checks, self.plan.steps[number].names)
            if state:
                state.counters[:] = recording.counters
            if not any(map(is_on_device, inputs)):
                return [output.get() for output in recording.outputs]
            return [output.copy() for output in recording.outputs]

    def times(self, inputs: tuple[object, ...], state: Memory | None, runs: int) -> list[Sequence[float]]:
        with self._lock, self._filled(inputs, state) as recording:
            stopwatches = [Stopwatch(step, 1) for step in recording.steps]
            return [[stopwatch.seconds() for stopwatch in stopwatches] for _ in range(runs)]

    @contextmanager
    def _filled(self, inputs: Sequence[object], state: Memory | None) -> Iterator[_Recording]:
        """Copy the inputs in. However the block ends, they stay alive until the stream has done all its work."""
        self._require_own_device()
        arrays = [
            from_device(port.name, given) if is_on_device(given) else dense_array(port, given)
            for port, given in zip(self.plan.inputs, inputs)
        ]
        recording = self._recording_for(arrays, state)
        arrays = [cupy().asarray(array) if isinstance(array, np.ndarray) else array for array in arrays]
        try:
            for placed, array in zip(recording.inputs, arrays):
                placed[...] = array
            yield recording
        finally:
            cupy().cuda.get_current_stream().synchronize()

    def _weights_of(self, step: Step) -> dict[int, Any]:
        places = enumerate(step.arguments)
        return {at: self._weights[place.at].data for at, place in places if place and place.kind == "weight"}

    def _require_own_device(self) -> None:
        if (device := current_device().number) != self._device:
            raise Error(
                f"this model was compiled on device {self._device}, and the current device is {device}; "
                f"call it within `with cupy.cuda.Device({self._device})`"
            )

    def _recording_for(self, arrays: Sequence[Any], state: Memory | None) -> _Recording:
        counters = state.counters.tolist() if state else []
        key = *((array.shape, array.dtype) for array in arrays), state and state.address, *counters
        if not (recording := self._recordings.pop(key, None)):
            recording = self._recorded(self.plan.evaluate(sizes_of(self.plan, arrays, counters), counters), state)
        self._recordings[key] = recording
        if len(self._recordings) > KEPT_GRAPHS:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _recorded(self, values: Sequence[int], state: Memory | None) -> _Recording:
        plan = self.plan
        if unmet := [each for each in plan.state.requirements if values[each.zero]]:
            raise unmet[0].error(values)
        ports = [(Place("input", n), port) for n, port in enumerate(plan.inputs)]
        ports += [(Place("output", n), port) for n, port in enumerate(plan.outputs)]
        sizes = [values[port.nbytes] + -values[port.nbytes] % ALIGNMENT for _, port in ports]
        *starts, total = accumulate(sizes, initial=values[plan.activation_bytes])
        block, offsets = self._block_of(total), {place: start for (place, _), start in zip(ports, starts)}

        def pointer(place: Place | None) -> Any:
            assert place is not None
            if place.kind == "weight":
                return self._weights[place.at].data
            if state and place.kind == "state":
                return state.block + values[place.at]
            return block + (values[place.at] if place.kind == "activation" else offsets[place])

        def array(port: Port, place: Place) -> Any:
            return cupy().ndarray(tuple(values[n] for n in port.shape), dtypes.numpy(port.dtype), pointer(place))

        steps: list[Callable[[], None]] = []
        for number, step in enumerate(plan.steps):
            arguments = [*map(pointer, step.arguments), *(np.array(values[n], np.int64) for n in step.sizes)]
            arguments += [self._scratch, self._statuses.pointer(number)]
            cleared = [(arguments[at], values[nbytes]) for at, nbytes in step.cleared]
            steps.append(partial(_queue, self._programs[step.kernel], arguments, self._packed[number], cleared))
        inputs = [array(port, Place("input", n)) for n, port in enumerate(plan.inputs)]
        outputs = [array(port, Place("output", n)) for n, port in enumerate(plan.outputs)]
        work = list(steps)
        for before, to, source, *numbers in reversed(plan.copies):
            work.insert(before, partial(_queue_copy, pointer(to), pointer(source), *(values[n] for n in numbers)))
        counters = [values[counter.next] for counter in plan.state.counters]
        return _Recording(inputs, outputs, steps, capture_graph(work), counters)

    def _block_of(self, size: int) -> Any:
        """Return the block. If it has to grow, the old one is freed first, with the graphs that point into it."""
        if size > self._block_bytes:
            self._recordings.clear()
            self._block, self._block_bytes = None, -1
            self._block, self._block_bytes = allocate(size, "the model's activations"), size
        return self._block


def _queue_copy(to: Any, source: Any, pieces: int, nbytes: int, pitch: int) -> None:
    cuda, stream = cupy().cuda.runtime, cupy().cuda.get_current_stream().ptr
    if pieces == 1 and nbytes:  # A pitch must be below 2 GiB, and a whole output need not be.
        cuda.memcpyAsync(to.ptr, source.ptr, nbytes, cuda.memcpyDeviceToDevice, stream)
    elif pieces and nbytes:
        cuda.memcpy2DAsync(to.ptr, pitch, source.ptr, nbytes, nbytes, pieces, cuda.memcpyDeviceToDevice, stream)


def _queue(program: Program, arguments: list[Any], packed: Any, cleared: list[tuple[Any, int]]) -> None:
    for pointer, size in cleared:
        pointer.memset_async(0, size)
    program.launch(arguments, packed)
