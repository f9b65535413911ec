"""The CPU as a device to measure on: its memory, its kernels and its clock."""

from collections.abc import Callable

import numpy as np

from sketchtune.builder import Compiled, CpuCompiled
from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.bound import ENTRY, NOTHING_BOUND
from sketchtune.runtime.host import HostCaller
from sketchtune.runtime.parameter import aligned_bytes
from sketchtune.target import Target, host_runs
from sketchtune.target.host import host_instruction_sets
from sketchtune.verify.check import Check
from sketchtune.verify.reference import as_arguments

GUARD_BYTES = 1 << 16  # on each side of an array: a whole row of a large matrix
SCRATCH = 0xFF  # what a workspace holds before a checked call: a NaN in each float type
# NumPy promises no more than 16 bytes of alignment, and large arrays do start just so far into a cache line.
LINE, OFFSET = 64, 16
MOST_SWEEP_BYTES = 1 << 28  # twice any last-level cache that one core can use


def require_arch(target: Target) -> None:
    if not host_runs(target):
        raise Error(
            f"this machine cannot run code for {target.instruction_set}; tune for {host_instruction_sets()}, or "
            "measure on one that can, with runner= or cluster="
        )


def sweep_bytes(target: Target) -> int:
    """How much memory must be read to push all else out of the caches."""
    return min(2 * (target.l3_bytes + target.l2_bytes), MOST_SWEEP_BYTES)


class Guard:
    """Memory beside an array. It reads as NaN in each float type, so that a stray read shows in the result.

    The NaNs are random ones, or a kernel that copied from one guard into the next would go unnoticed.
    """

    def __init__(self, place: str, memory: Array, rng: np.random.Generator) -> None:
        memory[0::2], memory[1::2] = rng.integers(0xF0, 0xFF, memory.size // 2, np.uint8), 0xFF
        self.place = place
        self._memory = memory
        self._contents = memory.tobytes()

    def is_intact(self) -> bool:
        return self._memory.tobytes() == self._contents


class CpuDevice:
    def __init__(self, target: Target, cold_cache: bool) -> None:
        self._guards: list[Guard] = []
        self._rng = np.random.default_rng(0)
        self._sweep = np.ones(sweep_bytes(target) * cold_cache, np.uint8)

    def allocate(self, buffer: Buffer) -> Array:
        """An array between two guard zones."""
        size = buffer.nbytes
        memory = np.empty(size + 2 * GUARD_BYTES + LINE, np.uint8)
        start = GUARD_BYTES + (OFFSET - memory.ctypes.data) % LINE
        for side, at in (("before the start", start - GUARD_BYTES), ("past the end", start + size)):
            self._guards.append(Guard(f"{side} of {buffer.name}", memory[at : at + GUARD_BYTES], self._rng))
        return memory[start : start + size].view(dtypes.numpy(buffer.dtype)).reshape(buffer.shape)

    def load(self, func: PrimFunc, code: Compiled) -> "CpuKernel":
        return CpuKernel(func, code, self._guards, self._rng)

    def poison(self, check: Check) -> None:
        """Before a call that is to be judged."""
        check.poison()

    def mistake(self, check: Check) -> str | None:
        return check.mistake()

    def settle(self, check: Check) -> None:
        """Before each timed sample: undo updates, and if caches are to be cold, fill them with something else."""
        check.restore()
        self._sweep.max(initial=0)


class CpuKernel(HostCaller):
    """A kernel with one workspace, which is poisoned and guarded like its arrays."""

    def __init__(self, func: PrimFunc, code: Compiled, guards: list[Guard], rng: np.random.Generator) -> None:
        self._scratch, guard = np.split(aligned_bytes(code.workspace_bytes + GUARD_BYTES), [code.workspace_bytes])
        assert isinstance(code, CpuCompiled)
        super().__init__(func, code, NOTHING_BOUND, self._scratch)
        self._guards = [*guards, Guard("past the end of the workspace", guard, rng)]
        self._is_packed = False

    def poison(self) -> None:
        self._scratch.fill(SCRATCH)
        self._is_packed = False

    def seconds(self, check: Check, calls: int) -> float:
        """The mean time of several calls in a row. Weights are packed once after `poison`, untimed."""
        if check.sizes != self.sizes:
            self._set_sizes(check.sizes)
        _, nanoseconds = self.run(tuple(as_arguments(self.func, check.arrays)), {}, calls, prepare=not self._is_packed)
        self._is_packed = True
        return max(nanoseconds, 1) * 1e-9 / calls

    @property
    def packed(self) -> Array:
        """The weights, as the last call after `poison` packed them."""
        return self._scratch[: self.compiled.packed_bytes]

    def entry(self) -> Callable[[int, int], int]:
        """The call that a model makes. It takes the addresses of a table of arguments and of packed weights."""
        assert self._code
        run, workspace = ENTRY(self._code.run), self._scratch.ctypes.data + self.compiled.packed_bytes
        return lambda args, packed: run(args, packed, workspace)

    def mistake(self) -> str | None:
        return next((f"something was written {guard.place}" for guard in self._guards if not guard.is_intact()), None)
