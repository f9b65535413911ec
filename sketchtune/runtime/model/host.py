"""Running a model's kernels on the CPU: from the caller's arrays, through one block of activations, to new arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sketchtune.errors import Error
from sketchtune.forks import no_fork
from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.runtime.model.bytecode import Bytecode
from sketchtune.runtime.model.pages import zero_pages
from sketchtune.runtime.model.plan import Code, Parts
from sketchtune.runtime.model.sequence import Memory
from sketchtune.runtime.native import runtime


class _Frame(NamedTuple):
    """The memory that one call uses. Concurrent calls each take their own."""

    call: Callable[[tuple[object, ...]], tuple[Array, ...] | int | None]  # the built-in function of call.ll
    registers: Array
    memory: object  # keeps alive what the registers and the function's %model point to


class HostSequence:
    """Activations and workspace are reserved for the largest sizes, and a call touches only what its own sizes need."""

    def __init__(self, parts: Parts, codes: Sequence[Code]) -> None:
        self.plan, self.recipes, self.codes, self._parts = parts.plan, parts.recipes, codes, parts
        self._loaded = [runtime().load(code.object_code) for code in codes]
        self._bytecode = Bytecode(self.plan, len(parts.weights), len(codes))
        self._idle: list[_Frame] = []

    def parts(self) -> Parts:
        return self._parts

    def new_memory(self) -> Memory:
        block = zero_pages(self.plan.state.nbytes, sparse=True)
        return Memory(block[: 8 * len(self.plan.state.counters)].view(np.int64), block, block.ctypes.data)

    def run(self, inputs: tuple[object, ...], state: Memory | None) -> Sequence[Any]:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._new_frame(self._bytecode)
        try:
            return self._run_in(frame, inputs, state)
        finally:
            self._idle.append(frame)

    def times(self, inputs: tuple[object, ...], state: Memory | None, runs: int) -> list[Sequence[float]]:
        """Return the seconds that each kernel takes, in each of several runs."""
        timed = Bytecode(self.plan, len(self._parts.weights), len(self.codes), timed=True)
        frame, times = self._new_frame(timed), []
        for _ in range(runs):
            self._run_in(frame, inputs, state)
            times.append((np.diff(frame.registers[timed.clocks]) * 1e-9).tolist())
        return times

    def _run_in(self, frame: _Frame, inputs: tuple[object, ...], state: Memory | None) -> tuple[Array, ...]:
        if state:
            frame.registers[self._bytecode.state] = state.address
        if (result := frame.call(inputs)) is None:
            # The native check only says no. Here we convert what can be converted, and find out what is wrong.
            with no_fork():
                from sketchtune.runtime.model.inputs import dense_arrays
                from sketchtune.runtime.model.shapes import sizes_of

            if (result := frame.call(arrays := dense_arrays(self.plan, inputs))) is None:
                sizes_of(self.plan, arrays, state.counters.tolist() if state else [])
        if isinstance(result, tuple):
            return result
        assert result is not None
        raise self._error(result) if result > 0 else self.plan.state.requirements[~result].error(frame.registers)

    def _error(self, failure: int) -> Error:
        number, status = divmod(failure, 1 << 32)
        step = self.plan.steps[number]
        return self.codes[step.kernel].error(status, step.names)

    def _new_frame(self, bytecode: Bytecode) -> _Frame:
        plan, registers = self.plan, np.array(bytecode.registers, np.int64)
        scratch, nbytes = plan.workspace([code.scratch_bytes for code in self.codes])
        block = zero_pages(nbytes)
        measure, run = np.array(bytecode.measure, np.int32), np.array(bytecode.run, np.int32)
        ports = [*bytecode.inputs, *bytecode.outputs]
        types = [dtypes.numpy(port.dtype) for port in (*plan.inputs, *plan.outputs)]
        registers[[bytecode.activations, bytecode.scratch]] = block.ctypes.data, block.ctypes.data + scratch
        registers[bytecode.weights] = [weight.ctypes.data for weight in self._parts.weights]
        registers[bytecode.kernels] = [code.run for code in self._loaded]
        registers[[port.dtype for port in ports]] = list(map(id, types))
        table = [*(array.ctypes.data for array in (registers, measure, run)), len(plan.inputs), len(plan.outputs)]
        table += [registers[port.address :].ctypes.data for port in ports]
        return _Frame(runtime().function("run_model", table), registers, (block, measure, run, types))
