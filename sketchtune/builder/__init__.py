"""From a scheduled program to machine code."""

from typing import TypeAlias

from sketchtune.builder.cpu.compiled import CpuCompiled, compile_cpu
from sketchtune.builder.cuda.compiled import CudaCompiled, compile_cuda
from sketchtune.builder.refuse import refuse_unbuildable
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

__all__ = ["VERSION", "Compiled", "CpuCompiled", "compile_func"]

# Stored with each record. Raise it when the same schedule may run at another speed, or give other bits.
VERSION = 5

Compiled: TypeAlias = CpuCompiled | CudaCompiled


def compile_func(func: PrimFunc, target: Target | str = "cpu") -> Compiled:
    """Lower and compile a scheduled program. Any host can do so for any target, even one that it cannot run."""
    target = Target.of(target)
    refuse_unbuildable(func, target)
    return compile_cpu(func, target) if target.kind == "cpu" else compile_cuda(func, target)
