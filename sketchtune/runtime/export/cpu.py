"""One object file: a kernel, what is bound to it, the thread pool, and the C function around them."""

from collections.abc import Mapping, Sequence
from typing import Any

from sketchtune.builder import CpuCompiled
from sketchtune.builder.cpu import toolchain
from sketchtune.builder.cpu.code import type_of
from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.runtime.export.interface import Interface
from sketchtune.runtime.native import THREADS_VARIABLE, pool_source, template
from sketchtune.runtime.parameter import Parameter
from sketchtune.runtime.processor import check_source
from sketchtune.target import Target
from sketchtune.target.abi import ALIGNMENT, PREPARE, RUN

EXPORTED = "sketchtune_exported"  # the C function's name until the module is linked
UNSUPPORTED, NO_MEMORY, OUT_OF_RANGE, BAD_SIZE, BAD_STATE = 1, 2, 3, 4, 5
_DECLARED = "external global i8"


def manual(target: Target, workspace_bytes: int, has_checks: bool) -> list[str]:
    """Return what a header says of any function that `wrapper` makes."""
    checked = f" It returns {OUT_OF_RANGE} if an index from data is out of range; the results are then void."
    return [
        f"Returns 0 once the results are complete. With nothing written, it returns {UNSUPPORTED} if the processor "
        f"lacks the instructions of {target.instruction_set}, and {NO_MEMORY} if the workspace cannot be allocated."
        + checked
        * has_checks,
        f"It is reentrant. It keeps a workspace of {workspace_bytes:,} bytes between calls, and "
        f"uses at most {target.cores} of the threads that all exported kernels in the program share. "
        f"{THREADS_VARIABLE} in the environment caps those.",
        f"Arrays that are written are fastest when aligned to {ALIGNMENT} bytes. Link with -lm -pthread.",
    ]


def header(interface: Interface, compiled: CpuCompiled) -> str:
    paragraphs = manual(compiled.target, _workspace_bytes(interface, compiled), bool(compiled.checks))
    if compiled.packed_bytes and interface.bound.packed is None:
        paragraphs.append("Each call packs the constant weights anew. A kernel that is bound before export does not.")
    if interface.sizes:
        paragraphs.append(f"With nothing written, it returns {BAD_SIZE} if a size is outside its range.")
    alignments = [parameter.dtype.itemsize for parameter in interface.parameters]
    return interface.header(paragraphs, alignments, [f"{interface.prototype()};"])


def wrapper(parameters: Sequence[str], opening: Sequence[str], calls: Sequence[str], workspace_bytes: int) -> str:
    """Return the C function of wrapper.ll. Its `calls` have a workspace at `%memory`, and must set `%status`.

    That is above 0 for an index that is out of range, and below 0 for a call that a model's state refuses.
    """
    return template("export/wrapper.ll").substitute(
        parameters=", ".join(parameters),
        opening="\n  ".join(opening),
        calls="\n  ".join(calls),
        alignment=ALIGNMENT,
        bytes=max(workspace_bytes, ALIGNMENT),  # asked for none, an allocator may give null
        unsupported=UNSUPPORTED,
        no_memory=NO_MEMORY,
        out_of_range=OUT_OF_RANGE,
        bad_state=BAD_STATE,
        variable=THREADS_VARIABLE,
        variable_bytes=len(THREADS_VARIABLE) + 1,
    )


def range_tests(ranges: Sequence[range]) -> list[str]:
    """Return lines that leave a function with `BAD_SIZE` unless each `%size<n>` is in its range."""
    lines, result = [], "true"
    for n, values in enumerate(ranges):
        lo, hi = sorted((values[0], values[-1]))
        lines += [f"%past{n} = sub i64 %size{n}, {lo}", f"%within{n} = icmp ule i64 %past{n}, {hi - lo}"]
        lines += [f"%rest{n} = urem i64 %past{n}, {abs(values.step)}", f"%even{n} = icmp eq i64 %rest{n}, 0"]
        lines += [f"%fits{n} = and i1 %within{n}, %even{n}", f"%all{n} = and i1 %fits{n}, {result}"]
        result = f"%all{n}"
    return [*lines, f"br i1 {result}, label %sized, label %bad_size", f"bad_size:\n  ret i32 {BAD_SIZE}\nsized:"]


def linked(source: str, kernels: Sequence[Any], functions: Mapping[str, str], target: Target) -> str:
    """Link the source of some C functions, which get their final names, with the pool and the kernels' modules.

    All but the kernels is built to run on any arch of the family.
    """
    llvm = toolchain.llvm()
    module = llvm.parse_assembly(pool_source(target.arch) + check_source(target) + source)
    for kernel in kernels:
        module.link_in(kernel)
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration or value.name in functions:
            continue
        if value.linkage == llvm.Linkage.external and not value.name.startswith((PREPARE, RUN)):
            value.linkage = "weak_any"  # Each object has the pool, and the linker keeps one.
        else:
            value.linkage, value.name = "internal", f"{functions[EXPORTED]}.{value.name}"
    for old, new in functions.items():
        function = module.get_function(old)
        function.name = new
        if function.name != new:
            raise Error(f"the kernel itself calls a function named {new}; give another name")
    return str(module)


def object_code(interface: Interface, compiled: CpuCompiled) -> bytes:
    kernel = toolchain.llvm().parse_assembly(compiled.source)
    source = linked(_wrapper(interface, compiled), [kernel], {EXPORTED: interface.name}, compiled.target)
    for name, memory in _constants(interface).items():  # They may be large, so they go through LLVM's parser only once.
        escaped = "\\" + memory.data.hex("\\") if memory.size else ""
        definition = f'{name} = internal constant [{memory.size} x i8] c"{escaped}", align {ALIGNMENT}'
        source = source.replace(f"{name} = {_DECLARED}", definition)
    return toolchain.object_code(source, compiled.target.arch)


def _constants(interface: Interface) -> dict[str, Array]:
    memory, packed = interface.bound
    return {f"@bound.{n}": data for n, data in memory.items()} | ({} if packed is None else {"@bound.packed": packed})


def _workspace_bytes(interface: Interface, compiled: CpuCompiled) -> int:
    return compiled.workspace_bytes if interface.bound.packed is None else compiled.scratch_bytes


def _wrapper(interface: Interface, compiled: CpuCompiled) -> str:
    bound = interface.bound
    count, sizes = len(interface.parameters), [f"i64 %size{n}" for n in range(len(interface.sizes))]
    steps = [f"%args = alloca [{count + len(sizes)} x ptr]"]
    for parameter in interface.parameters:
        n = parameter.position
        address = f"@bound.{n}" if n in bound.memory else f"%kept{n}" if parameter.is_scalar else f"%given{n}"
        if parameter.is_scalar and n not in bound.memory:
            steps += [f"{address} = alloca i64", f"store {_type(parameter)} %given{n}, ptr {address}"]
        steps += [f"%slot{n} = getelementptr ptr, ptr %args, i64 {n}", f"store ptr {address}, ptr %slot{n}"]
    for n, size in enumerate(sizes, count):
        steps += [f"%slot{n} = getelementptr ptr, ptr %args, i64 {n}", f"store {size}, ptr %slot{n}"]
    steps += range_tests([size.values for size in interface.sizes])
    if bound.packed is None:
        arguments = "(ptr %args, ptr %memory, ptr %past_packed)"
        calls = [f"%past_packed = getelementptr i8, ptr %memory, i64 {compiled.packed_bytes}"]
        calls += [f"%prepared = call i32 @{PREPARE}{arguments}", f"%ran = call i32 @{RUN}{arguments}"]
        calls += ["%status = or i32 %prepared, %ran"]
    else:
        calls = [f"%status = call i32 @{RUN}(ptr %args, ptr @bound.packed, ptr %memory)"]
    parameters = [f"{_type(parameter)} %given{parameter.position}" for parameter in interface.passed] + sizes
    declarations = [f"{name} = {_DECLARED}\n" for name in _constants(interface)]
    declarations += [f"declare i32 @{entry}(ptr, ptr, ptr)\n" for entry in (PREPARE, RUN)]
    return wrapper(parameters, steps, calls, _workspace_bytes(interface, compiled)) + "".join(declarations)


def _type(parameter: Parameter) -> str:
    """Return the LLVM type in which C passes a parameter."""
    dtype = parameter.dtype.name
    return type_of("uint8" if dtype == "bool" else dtype) if parameter.is_scalar else "ptr"
