"""One object file: a kernel, what is bound to it, the thread pool, and the C function around them."""

from sketchtune.builder import CpuCompiled
from sketchtune.builder.cpu import toolchain
from sketchtune.builder.cpu.code import type_of
from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.runtime.export.interface import Interface
from sketchtune.runtime.native import THREADS_VARIABLE, pool_source, template
from sketchtune.runtime.parameter import Parameter
from sketchtune.target import Target
from sketchtune.target.abi import ALIGNMENT, PREPARE, RUN
from sketchtune.target.cpu import CPU_ARCHS
from sketchtune.target.host import HWCAP_BITS, host_archs

EXPORTED = "sketchtune_exported"  # the C function's name until the module is linked
UNSUPPORTED, NO_MEMORY, OUT_OF_RANGE = 1, 2, 3
_DECLARED = "external global i8"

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


def header(interface: Interface, compiled: CpuCompiled) -> str:
    target = compiled.target
    paragraphs = [
        f"Returns 0 once the results are complete. With nothing written, it returns {UNSUPPORTED} if the processor "
        f"lacks the instructions of {target.instruction_set}, and {NO_MEMORY} if the workspace cannot be allocated.",
        f"It is reentrant. It keeps a workspace of {_workspace_bytes(interface, compiled):,} bytes between calls, and "
        f"uses at most {target.cores} of the threads that all exported kernels in the program share. "
        f"{THREADS_VARIABLE} in the environment caps those.",
        f"Arrays that are written are fastest when aligned to {ALIGNMENT} bytes. Link with -lm -pthread.",
    ]
    if compiled.checks:
        paragraphs[0] += f" It returns {OUT_OF_RANGE} if an index from data is out of range; the results are then void."
    if compiled.packed_bytes and interface.bound.packed is None:
        paragraphs.append("Each call packs the constant weights anew. A kernel that is bound before export does not.")
    alignments = [parameter.dtype.itemsize for parameter in interface.parameters]
    return interface.header(paragraphs, alignments, [f"{interface.prototype()};"])


def object_code(interface: Interface, compiled: CpuCompiled) -> bytes:
    """Link the kernel, the pool and the C wrapper. All but the kernel is built to run on any arch of the family."""
    llvm, arch = toolchain.llvm(), compiled.target.arch
    module = llvm.parse_assembly(
        pool_source(arch) + _instruction_check(compiled.target) + _wrapper(interface, compiled)
    )
    module.link_in(llvm.parse_assembly(compiled.source))
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration or value.name == EXPORTED:
            continue
        if value.linkage == llvm.Linkage.external and value.name not in (PREPARE, RUN):
            value.linkage = "weak_any"  # Each object has the pool, and the linker keeps one.
        else:
            value.linkage, value.name = "internal", f"{interface.name}.{value.name}"
    function = module.get_function(EXPORTED)
    function.name = interface.name
    if function.name != interface.name:
        raise Error(f"the kernel itself calls a function named {interface.name}; give another name")
    source = str(module)
    for name, memory in _constants(interface).items():  # They may be large, so they go through LLVM's parser only once.
        escaped = "\\" + memory.data.hex("\\") if memory.size else ""
        definition = f'{name} = internal constant [{memory.size} x i8] c"{escaped}", align {ALIGNMENT}'
        source = source.replace(f"{name} = {_DECLARED}", definition)
    return toolchain.object_code(source, arch)


def _constants(interface: Interface) -> dict[str, Array]:
    memory, packed = interface.bound
    return {f"@bound.{n}": data for n, data in memory.items()} | ({} if packed is None else {"@bound.packed": packed})


def _workspace_bytes(interface: Interface, compiled: CpuCompiled) -> int:
    return compiled.workspace_bytes if interface.bound.packed is None else compiled.scratch_bytes


def _wrapper(interface: Interface, compiled: CpuCompiled) -> str:
    bound = interface.bound
    steps = []
    for parameter in interface.parameters:
        n = parameter.position
        address = f"@bound.{n}" if n in bound.memory else f"%kept{n}" if parameter.is_scalar else f"%given{n}"
        if parameter.is_scalar and n not in bound.memory:
            steps += [f"{address} = alloca i64", f"store {_type(parameter)} %given{n}, ptr {address}"]
        steps += [f"%slot{n} = getelementptr ptr, ptr %args, i64 {n}", f"store ptr {address}, ptr %slot{n}"]
    if bound.packed is None:
        arguments = "(ptr %args, ptr %memory, ptr %past_packed)"
        calls = [f"%past_packed = getelementptr i8, ptr %memory, i64 {compiled.packed_bytes}"]
        calls += [f"%prepared = call i32 @{PREPARE}{arguments}", f"%ran = call i32 @{RUN}{arguments}"]
        calls += ["%status = or i32 %prepared, %ran"]
    else:
        calls = [f"%status = call i32 @{RUN}(ptr %args, ptr @bound.packed, ptr %memory)"]
    return template("export/wrapper.ll").substitute(
        parameters=", ".join(f"{_type(parameter)} %given{parameter.position}" for parameter in interface.passed),
        count=len(interface.parameters),
        gather="\n  ".join(steps),
        calls="\n  ".join(calls),
        constants="\n".join(f"{name} = {_DECLARED}" for name in _constants(interface)),
        alignment=ALIGNMENT,
        bytes=max(_workspace_bytes(interface, compiled), ALIGNMENT),  # asked for none, an allocator may give null
        unsupported=UNSUPPORTED,
        no_memory=NO_MEMORY,
        out_of_range=OUT_OF_RANGE,
        variable=THREADS_VARIABLE,
        variable_bytes=len(THREADS_VARIABLE) + 1,
    )


def _type(parameter: Parameter) -> str:
    """Return the LLVM type in which C passes a parameter."""
    dtype = parameter.dtype.name
    return type_of("uint8" if dtype == "bool" else dtype) if parameter.is_scalar else "ptr"


def _instruction_check(target: Target) -> str:
    arch = target.arch
    machine, vector_bytes, _, features = CPU_ARCHS[arch][:4]
    features = features.union(target.extensions)
    if not features:
        return "define internal i1 @has_instructions() {\n  ret i1 true\n}\n"
    if machine == "aarch64":
        return template("export/hwcap.ll").substitute(hwcap=sum(1 << HWCAP_BITS[name] for name in features))
    if machine != CPU_ARCHS[host_archs()[0]].machine:  # llvmlite has an assembler for the host's family alone
        raise Error(f"a kernel for {arch} can be exported only on an {machine} machine; pickle it, and export it there")
    toolchain.llvm().initialize_native_asmparser()
    words = {word: sum(1 << bit for name, bit in bits.items() if name in features) for word, bits in _CPUID.items()}
    assert sum(word.bit_count() for word in words.values()) == len(features)
    return template("export/cpuid.ll").substitute(words, state=_SAVED_STATE[vector_bytes])
