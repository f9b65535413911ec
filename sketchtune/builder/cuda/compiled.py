"""A program as CUDA C and the way to launch it: plain data, which can go to another process."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from operator import le

from sketchtune.analysis.constants import phases
from sketchtune.builder.check_indices import CHECKS, IndexCheck
from sketchtune.builder.cuda import nvrtc
from sketchtune.builder.cuda.emit import emit
from sketchtune.builder.cuda.launches import Launch
from sketchtune.builder.cuda.lower import PASSES
from sketchtune.builder.passes import run_passes
from sketchtune.errors import Error
from sketchtune.ir.index import Size
from sketchtune.ir.sizes import size_variables
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.variants import Variant, variants_of
from sketchtune.target import Target

# The most that a thread may spill. A few values stay in L1, but at half its registers that traffic outweighs the work.
HEAVY_SPILL_BYTES = 512


@dataclass(frozen=True, slots=True)
class CudaCompiled:
    target: Target
    source: str = field(repr=False)
    launches: tuple[Launch, ...]  # of all variants, the smallest variant's first
    workspace_bytes: int
    alignments: tuple[int, ...]  # in bytes, that each parameter's address must have
    packed_bytes: int = 0  # at the start of the workspace: what the launches that prepare leave for the others
    checks: tuple[IndexCheck, ...] = ()  # by the number that a kernel leaves in the status, less 1
    sizes: tuple[Size, ...] = ()  # that each call gives a value
    kept_cubin: nvrtc.Cubin | None = field(default=None, repr=False)

    def launches_at(self, values: Sequence[int]) -> list[Launch]:
        """What a call at these sizes launches: the kernels that have work, of the first variant that holds them."""
        ends = next(
            (each.ends for each in self.launches if not each.prepares and all(map(le, values, each.ends))), None
        )
        sizes = dict(zip(self.sizes, values, strict=True))
        found = (each.at(sizes) for each in self.launches if each.prepares or each.ends == ends)
        return [launch for launch in found if launch.blocks]

    def can_prepare(self, constants: Collection[int]) -> bool:
        """Whether the weights can be packed ahead of the calls, if the parameters at these positions never change."""
        workspace = len(self.alignments) + len(self.sizes)
        places = [place for launch in self.launches if launch.prepares for place, _ in launch.arguments]
        # One that takes the status may fail a check, which each call has to report.
        return self.packed_bytes > 0 and all(place == workspace or place in constants for place in places)

    @property
    def arch(self) -> str:
        """The arch to compile for. Code with `wgmma` runs on one generation alone, which the suffix "a" says."""
        return self.target.arch + "a" * ("wgmma.mma_async" in self.source)

    @property
    def cubin(self) -> nvrtc.Cubin:
        """The machine code. It is compiled only when asked for, so that reading the source needs no NVRTC."""
        return self.kept_cubin or nvrtc.cached_cubin(self.source, self.arch)

    @property
    def object_code(self) -> bytes:
        return self.cubin.code

    @property
    def assembly(self) -> str:
        """The program as PTX."""
        return self.cubin.ptx

    def for_measuring(self) -> "CudaCompiled":
        """Return a copy that keeps its cubin. Raises if that spills so heavily that timing it would be a waste."""
        if (cubin := nvrtc.compile_source(self.source, self.arch)).spilled_bytes > HEAVY_SPILL_BYTES:
            raise Error(
                f"each thread spills {cubin.spilled_bytes:,} bytes beyond its {cubin.registers} registers; "
                "give it a smaller tile, or the block fewer threads"
            )
        return replace(self, kept_cubin=cubin)


def compile_cuda(func: PrimFunc, target: Target) -> CudaCompiled:
    """Lower both phases of a program: `prepare`, which packs constant weights, and each variant's `run`."""
    runs = [variant._replace(func=phases(variant.func).run) for variant in variants_of(func)]
    lowered, checks = [], ()
    for part in Variant(phases(func).prepare, (), {}), *runs:
        own = run_passes(replace(part.func, attrs={**part.func.attrs, CHECKS: checks}), target, PASSES)
        lowered.append(part._replace(func=own))
        checks = own.attrs[CHECKS]
    return CudaCompiled(target, *emit(lowered, func, target), checks, tuple(size_variables(func.original)))
