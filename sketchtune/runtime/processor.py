"""Asking the processor whether it has a target's instructions, by code that travels with a saved or exported model."""

import ctypes
import platform
from typing import NamedTuple

from sketchtune.errors import Error
from sketchtune.forks import no_fork
from sketchtune.runtime.linker import link
from sketchtune.runtime.native import template
from sketchtune.target import Target
from sketchtune.target.cpu import CPU_ARCHS
from sketchtune.target.host import HWCAP_BITS, host_archs

# The bits by which cpuid reports a feature, in the words that cpuid.ll reads.
_CPUID = {
    "basic": {"ssse3": 9, "fma": 12, "cx16": 13, "sse4.2": 20, "movbe": 22, "popcnt": 23, "f16c": 29},
    "structured": {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30}
    | {"avx512vl": 31},
    "extended": {"lzcnt": 5},
    "structured_ecx": {"avx512vnni": 11},
    "subleaf": {"avxvnni": 4},
}
# By the width of a vector, the bits of XCR0 that say that the system saves such registers.
_SAVED_STATE = {16: 0, 32: 0x06, 64: 0xE6}

_ENTRY = "sketchtune_supported"
_ENTRY_SOURCE = f"""
define zeroext i1 @{_ENTRY}() nounwind {{
  %supported = call i1 @has_instructions()
  ret i1 %supported
}}
"""


class Check(NamedTuple):
    machine: str  # the family of processors that the code is for
    object_code: bytes


@no_fork()
def check_for(target: Target) -> Check:
    from sketchtune.builder.cpu import toolchain

    return Check(
        CPU_ARCHS[target.arch].machine, toolchain.object_code(check_source(target) + _ENTRY_SOURCE, target.arch)
    )


def has_instructions(check: Check) -> bool:
    if check.machine != platform.machine():
        return False
    library = link(check.object_code, {}, [_ENTRY])
    return bool(ctypes.CFUNCTYPE(ctypes.c_bool)(library.addresses[_ENTRY])())


def check_source(target: Target) -> str:
    """Return the LLVM IR of `i1 @has_instructions()`, which runs on any processor of the target's family."""
    from sketchtune.builder.cpu import toolchain

    arch = target.arch
    machine, vector_bytes, _, features = CPU_ARCHS[arch][:4]
    features = features.union(target.extensions)
    if not features:
        return "define internal i1 @has_instructions() {\n  ret i1 true\n}\n"
    if machine == "aarch64":
        return template("hwcap.ll").substitute(hwcap=sum(1 << HWCAP_BITS[name] for name in features))
    if machine != CPU_ARCHS[host_archs()[0]].machine:  # llvmlite has an assembler for the host's family alone
        raise Error(f"a kernel for {arch} can be exported only on an {machine} machine; pickle it, and export it there")
    toolchain.llvm().initialize_native_asmparser()
    words = {word: sum(1 << bit for name, bit in bits.items() if name in features) for word, bits in _CPUID.items()}
    assert sum(word.bit_count() for word in words.values()) == len(features)
    return template("cpuid.ll").substitute(words, state=_SAVED_STATE[vector_bytes])
