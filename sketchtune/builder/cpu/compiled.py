"""A program as machine code that is not loaded yet: plain data, which can go to another process."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sketchtune.analysis.access import reads
from sketchtune.analysis.constants import phases
from sketchtune.builder.check_indices import CHECKS, IndexCheck
from sketchtune.builder.cpu import toolchain
from sketchtune.builder.cpu.emit import emit
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.cpu.prefetch import prefetch
from sketchtune.builder.flatten_buffers import resolve_strides
from sketchtune.builder.passes import run_passes
from sketchtune.builder.tree import Pass
from sketchtune.ir.annotations import GATHER_DISTANCE
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.variants import variants_of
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
    """Lower and compile both phases of a program: `prepare`, which packs constant weights, and each variant's `run`."""
    count = len(func.buffers)

    def lower(run: PrimFunc, checks: tuple[IndexCheck, ...]) -> PrimFunc:
        def prefetch_lines(lowered: PrimFunc, target: Target) -> PrimFunc:
            return prefetch(lowered, lowered.buffers[count:], target, run.root.attrs.get(GATHER_DISTANCE))

        last = prefetch_lines, resolve_strides
        return run_passes(replace(run, attrs={**run.attrs, CHECKS: checks}), target, (*passes, *last))

    def read_by(*parts: PrimFunc) -> frozenset[int]:
        return frozenset(at for part in parts for at in range(count) if part.buffers[at] in reads(part.root))

    prepare, variants = phases(func).prepare, variants_of(func)
    first = run_passes(replace(prepare, name=f"{func.name}_prepare"), target, passes)
    runs, lowered, checks = [phases(variant.func).run for variant in variants], [], first.attrs[CHECKS]
    for variant, run in zip(variants, runs):
        lowered.append(variant._replace(func=lower(run, checks)))
        checks = lowered[-1].func.attrs[CHECKS]
    source, packed, scratch = emit(first, lowered, count, target)
    object_code = toolchain.object_code(source, target.arch)
    return CpuCompiled(target, object_code, source, packed, scratch, read_by(prepare), read_by(*runs), checks)
