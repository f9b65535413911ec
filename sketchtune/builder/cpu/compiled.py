"""A program as machine code that is not loaded yet: plain data, which can go to another process."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sketchtune.analysis.access import reads
from sketchtune.analysis.constants import Phases, phases
from sketchtune.builder.check_indices import CHECKS, IndexCheck
from sketchtune.builder.cpu import toolchain
from sketchtune.builder.cpu.emit import emit
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.cpu.prefetch import prefetch
from sketchtune.builder.flatten_buffers import resolve_strides
from sketchtune.builder.passes import run_passes
from sketchtune.builder.tree import Pass
from sketchtune.ir.annotations import GATHER_DISTANCE
from sketchtune.ir.sizes import size_variables
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


@dataclass(frozen=True, slots=True)
class CpuCompiled:
    target: Target
    object_code: bytes = field(repr=False)  # relocatable
    source: str = field(repr=False)  # LLVM IR
    packed_bytes: int  # the size of the packed weights, which `prepare` writes and `run` reads
    scratch_bytes: int  # the size of the workspace, for either phase
    prepare_reads: frozenset[int]  # the positions of the parameters that `prepare` reads
    run_reads: frozenset[int]
    checks: tuple[IndexCheck, ...]  # an entry returns n if checks[n - 1] fails

    @property
    def workspace_bytes(self) -> int:
        """All the memory that a call needs when nothing is bound."""
        return self.packed_bytes + self.scratch_bytes

    @property
    def assembly(self) -> str:
        return toolchain.assembly(self.source, self.target.arch)


def compile_cpu(func: PrimFunc, target: Target, passes: Sequence[Pass] = PASSES) -> CpuCompiled:
    """Lower and compile both phases of a program: `prepare`, which packs constant weights, and `run`."""

    def prefetch_lines(lowered: PrimFunc, target: Target) -> PrimFunc:
        return prefetch(lowered, lowered.buffers[len(func.buffers) :], target, func.root.attrs.get(GATHER_DISTANCE))

    def read_by(phase: PrimFunc) -> frozenset[int]:
        return frozenset(position for position, buffer in enumerate(func.buffers) if buffer in reads(phase.root))

    prepare, run = phases(func)
    first = run_passes(replace(prepare, name=f"{func.name}_prepare"), target, passes)
    second = run_passes(
        replace(run, attrs={**run.attrs, CHECKS: first.attrs[CHECKS]}),
        target,
        (*passes, prefetch_lines, resolve_strides),
    )
    source, packed, scratch = emit(Phases(first, second), len(func.buffers), size_variables(func.original), target)
    object_code, checks = toolchain.object_code(source, target.arch), second.attrs[CHECKS]
    return CpuCompiled(target, object_code, source, packed, scratch, read_by(prepare), read_by(run), checks)
