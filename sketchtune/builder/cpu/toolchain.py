"""LLVM IR as text to machine code, through llvmlite."""

from functools import cache
from typing import Any

from sketchtune.forks import no_fork
from sketchtune.target import Target
from sketchtune.target.cpu import CPU_ARCHS


@cache
@no_fork()
def llvm() -> Any:
    """llvmlite's bindings, ready for every arch. They load on first use."""
    import llvmlite.binding as binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def attributes(target: Target) -> str:
    """Return the attributes that let a function use a target's instructions. Others keep to the baseline."""
    cpu = "generic" if target.arch == "aarch64" else target.arch
    # Without this, a masked gather on AVX2 becomes a branch for each lane, which is slow to build and to run.
    tuning = ["fast-gather"] if target.arch == "x86-64-v3" else []
    features = ",".join(f"+{name}" for name in (*tuning, *target.extensions))
    return f'"target-cpu"="{cpu}" "target-features"="{features}"'


@cache
def _machine(arch: str) -> Any:
    _, _, system = llvm().get_process_triple().partition("-")
    family = llvm().Target.from_triple(f"{CPU_ARCHS[arch].machine}-{system}")
    return family.create_target_machine(opt=2, reloc="pic", codemodel="small")


def _optimised(source: str, arch: str, sroa: bool = True) -> Any:
    """Parse the IR and run SROA, which puts tiles in registers. The emitter has done the other optimisations."""
    machine = _machine(arch)
    module = llvm().parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm().create_new_module_pass_manager()
    if sroa:
        passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm().create_pass_builder(machine, llvm().create_pipeline_tuning_options()))
    try:
        module.verify()
    except RuntimeError:  # Joining vectors that are stored out of order, SROA may use one before it is defined.
        return _optimised(source, arch, sroa=False)
    return module


def object_code(source: str, arch: str) -> bytes:
    return bytes(_machine(arch).emit_object(_optimised(source, arch)))


def assembly(source: str, arch: str) -> str:
    return str(_machine(arch).emit_assembly(_optimised(source, arch)))
