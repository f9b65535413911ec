"""Calling a CPU kernel on NumPy arrays, through the native entry of entry.ll."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from sketchtune.builder import CpuCompiled
from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.bound import Bound
from sketchtune.runtime.caller import Caller
from sketchtune.runtime.native import runtime
from sketchtune.runtime.parameter import aligned_bytes, overlap_error
from sketchtune.target import host_runs
from sketchtune.target.host import host_instruction_sets

_REFUSED = -1  # what entry.ll returns for arrays that it cannot take; for an index out of range, -1 - status


@dataclass(eq=False)
class _Frame:
    """The memory that one call uses. Concurrent calls each take their own."""

    packed: Array
    workspace: Array


class _Entry(NamedTuple):
    call: Callable[[tuple[object, ...], int, bool, bool], int]  # the built-in function of entry.ll
    args: Array  # keeps alive the table that the function's %plan points to


class HostCaller(Caller):
    compiled: CpuCompiled

    def __init__(self, func: PrimFunc, compiled: CpuCompiled, bound: Bound, workspace: Array | None = None) -> None:
        """If a `workspace` is given, all calls use it and must not overlap. Otherwise they are allocated as needed."""
        super().__init__(func, compiled, bound)
        self._workspace = workspace
        self._count = len(self.parameters)
        outputs = list(dict(self._outputs))
        # Most programs have one output, which comes last. Allocating that one has a shorter way.
        self._count_before_output = self._count - 1 if outputs == [self._count - 1] else None
        self._prepares = bound.packed is None
        self._results = itemgetter(*outputs) if outputs else lambda arrays: None
        self._code = runtime().load(compiled.object_code) if host_runs(compiled.target) else None
        self._idle: list[_Frame] = []

    def _set_sizes(self, sizes: tuple[int, ...]) -> None:
        super()._set_sizes(sizes)
        self._outputs = [(place, p) for place, p in enumerate(self.parameters) if p.role == "output"]
        self._scalars = [(place, p) for place, p in enumerate(self.parameters) if p.is_scalar]
        self._entries: dict[_Frame, _Entry] = {}

    def call(self, args: tuple[object, ...], keywords: dict[str, object]) -> Any:
        return self._results(self.run(args, keywords, 1)[0])

    def time(self, args: tuple[object, ...], repeats: int) -> float:
        return self.run(args, {}, repeats)[1] * 1e-9

    def run(
        self, args: tuple[object, ...], keywords: dict[str, object], repeats: int, prepare: bool = True
    ) -> tuple[tuple[Any, ...], int]:
        """Run the kernel `repeats` times. Return the array of each parameter, and the nanoseconds taken.

        Without `prepare`, the weights are those that the last call packed into the workspace.
        """
        frame = self._frame()
        try:
            if keywords or self._scalars:
                arrays = self._completed(self.matched(args, keywords) if keywords else args)
            elif len(args) == self._count_before_output:
                arrays = (*args, self.parameters[-1].allocate())
            else:
                arrays = args if len(args) == self._count else self._completed(args)
            prepare, call = prepare and self._prepares, (self._entries.get(frame) or self._new_entry(frame)).call
            if (elapsed := call(arrays, repeats, prepare, False)) >= 0:
                return arrays, elapsed
            if elapsed == _REFUSED:
                # The native check only says no. Here we find out why, and convert what can be converted.
                if len(arrays) != self._count or any(array is None for array in arrays):
                    arrays = self.matched(args, keywords)
                with self.staged(arrays) as usable:
                    if (elapsed := call(usable, repeats, prepare, False)) == _REFUSED:
                        raise overlap_error(self.parameters, usable)
            self.require_in_range(max(_REFUSED - elapsed, 0))
            return arrays, elapsed
        except MemoryError:
            raise Error(f"there is not enough memory for the outputs of {self.func.name}; use smaller sizes") from None
        finally:
            self._idle.append(frame)

    def run_at(self, addresses: tuple[object, ...]) -> bool:
        """Run on memory that the caller vouches for, with an array for each scalar. False if two arguments overlap."""
        frame = self._frame()
        try:
            elapsed = (self._entries.get(frame) or self._new_entry(frame)).call(addresses, 1, self._prepares, True)
        finally:
            self._idle.append(frame)
        if elapsed < _REFUSED:
            self.require_in_range(_REFUSED - elapsed)
        return elapsed >= 0

    def _frame(self) -> _Frame:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_frame()

    def _completed(self, args: tuple[object, ...]) -> tuple[object, ...]:
        """Complete the arguments of a positional call, on a fast path: allocate outputs, and make arrays of numbers."""
        arrays = list(args)
        if len(args) + len(self._outputs) == self._count:
            for place, parameter in self._outputs:
                arrays.insert(place, parameter.allocate())
        if self._scalars and len(arrays) == self._count:
            for place, parameter in self._scalars:
                arrays[place] = parameter.view(arrays[place])
        return tuple(arrays)

    def _new_frame(self) -> _Frame:
        compiled, packed = self.compiled, self.bound.packed
        if self._code is None:
            arch, runnable = compiled.target.instruction_set, host_instruction_sets()
            raise Error(f"this kernel is built for {arch}, which this machine cannot run; build it for {runnable}")
        if packed is not None:
            return _Frame(packed, aligned_bytes(compiled.scratch_bytes))
        memory = aligned_bytes(compiled.workspace_bytes) if self._workspace is None else self._workspace
        return _Frame(*np.split(memory, [compiled.packed_bytes]))

    def _new_entry(self, frame: _Frame) -> _Entry:
        assert self._code
        args = np.append(self.bound.addresses(len(self.func.params)), np.array(self.sizes, np.uintp))
        memory = (array.ctypes.data for array in (args, frame.packed, frame.workspace))
        table = [self._code.prepare, self._code.run, *memory, self._count]
        table += [parameter.description.ctypes.data for parameter in self.parameters]
        return self._entries.setdefault(frame, _Entry(runtime().function("call", table), args))
