"""One object file for a whole model: its kernels, its weights, the loop that runs them, and its C functions."""

import tempfile
from collections.abc import Iterable, Sequence
from typing import BinaryIO, cast

from sketchtune.builder import CpuCompiled
from sketchtune.builder.cpu import toolchain
from sketchtune.errors import Error
from sketchtune.ir import polynomials
from sketchtune.ir.dtypes import Array
from sketchtune.ir.sizes import size_of
from sketchtune.runtime.export import cpu
from sketchtune.runtime.export.interface import C_TYPES, c_names, check_name, described_range, header_text
from sketchtune.runtime.model.building import built_again
from sketchtune.runtime.model.bytecode import OPCODES, Bytecode
from sketchtune.runtime.model.plan import InputSize, Parts, Plan
from sketchtune.runtime.model.shapes import Shapes
from sketchtune.runtime.native import template
from sketchtune.target import Target
from sketchtune.target.abi import ALIGNMENT, PREPARE, RUN

MOST_WEIGHT_BYTES = 2000 << 20  # Code reaches past them to its own data by offsets of 32 bits.
_SHAPES = "sketchtune_shapes"  # the second C function's name until the module is linked


class ModelExport:
    def __init__(self, name: str, parts: Parts) -> None:
        check_name(name)
        if (total := sum(weight.size for weight in parts.weights)) > MOST_WEIGHT_BYTES:
            raise Error(
                f"a library holds at most {MOST_WEIGHT_BYTES >> 20:,} MiB of weights, and this model has "
                f"{total >> 20:,}; save it instead, and load it from Python"
            )
        self._name, self._parts, self._plan = name, parts, parts.plan
        self._has_state = bool(parts.plan.state.nbytes)
        self._target = Target.from_json(parts.target)
        self._kernels = cast(list[CpuCompiled], built_again(parts))
        self._bytecode = Bytecode(parts.plan, len(parts.weights), len(self._kernels))
        # The workspace holds the registers, then the activations and what the kernels need for themselves.
        self._activations = _aligned(8 * len(self._bytecode.registers))
        scratch, nbytes = parts.plan.workspace([kernel.scratch_bytes for kernel in self._kernels])
        self._scratch, self._nbytes = self._activations + scratch, _aligned(self._activations + nbytes)

    def header(self) -> str:
        plan = self._plan
        ports = [*plan.inputs, *plan.outputs]
        names = c_names([*(_extent_name(plan, size) for size in plan.sizes), *(port.name for port in ports), "state"])
        sizes, arrays, state = names[: len(plan.sizes)], names[len(plan.sizes) : -1], names[-1:] * self._has_state
        types = Shapes(plan, [_spelt(size, name) for size, name in zip(plan.sizes, sizes)])
        inputs, outputs = types.inputs, types.outputs
        rows, parameters, numbers = [], [], [f"int64_t {name}" for name in sizes]
        for n, (name, kind) in enumerate(zip(arrays, (*inputs.values(), *outputs.values()))):
            is_input = n < len(inputs)
            shape = ", ".join(polynomials.spelt(size_of(extent)) for extent in kind.shape)
            rows.append(f"{name}: {'input' if is_input else 'output'}, {kind.dtype}[{shape}]")
            parameters.append(f"{'const ' * is_input}{C_TYPES[kind.dtype]} *{name}")
        for size, name in zip(plan.sizes, sizes):
            rows.append(f"{name}: dimension {size.axis} of {arrays[size.input]}, {described_range(size.extents)}")
        paragraphs = ["Arrays are row-major and dense. An output must overlap no other array."]
        paragraphs += cpu.manual(self._target, self._nbytes, any(kernel.checks for kernel in self._kernels))
        parameters[:0] = [f"void *{name}" for name in state]
        declarations = [f"int {self._name}({', '.join([*parameters, *numbers])});"]
        if state:
            rows.insert(0, f"{state[0]}: {self._name}_state_bytes bytes, aligned as malloc aligns them")
            declarations.append(f"static const int64_t {self._name}_state_bytes = {plan.state.nbytes};")
            paragraphs.append(
                "The state carries one sequence from call to call, and serves one call at a time. It starts as zeros: "
                "take it from calloc, which spends memory only on the part that is filled. A call that fails leaves it "
                f"as it was. {cpu.BAD_STATE} means that it is full, or that it has other sizes than this call."
            )
        if sizes or state:
            shapes = [f"const void *{name}" for name in state]
            shapes += [f"int64_t *{name}shape" for name in arrays[len(inputs) :]]
            declarations.append(f"int {self._name}_shapes({', '.join([*shapes, *numbers])});")
            paragraphs.append(
                f"{self._name}_shapes writes the extents of each output for these sizes, and returns 0. With nothing "
                f"written, both functions return {cpu.BAD_SIZE} if a size is outside its range. A call touches only "
                "the part of the workspace that its sizes need."
            )
        return header_text(self._name, rows, paragraphs, declarations)

    def object_code(self) -> bytes:
        kernels = []
        for n, kernel in enumerate(self._kernels):
            kernels.append(module := toolchain.llvm().parse_assembly(kernel.source))
            module.get_function(PREPARE).linkage = "internal"  # which the linker then drops
            module.get_function(RUN).name = f"{RUN}.{n}"
        toolchain.llvm().initialize_native_asmparser()
        functions = {cpu.EXPORTED: self._name} | (
            {_SHAPES: f"{self._name}_shapes"} if self._plan.sizes or self._has_state else {}
        )
        with tempfile.TemporaryFile() as weights:
            source = self._functions() + self._data(_written(self._parts.weights, weights), weights.fileno())
            return toolchain.object_code(cpu.linked(source, kernels, functions, self._target), self._target.arch)

    def _functions(self) -> str:
        plan, bytecode = self._plan, self._bytecode
        sizes = [f"i64 %size{n}" for n in range(len(plan.sizes))]
        ports = [*bytecode.inputs, *bytecode.outputs]
        state = ["ptr %state"] * self._has_state
        measure = [f"call void @measure({', '.join(['ptr %memory', *state, *sizes])})"]
        in_range = cpu.range_tests([size.extents for size in plan.sizes])
        calls = list(measure)
        for register, offset in (bytecode.activations, self._activations), (bytecode.scratch, self._scratch):
            calls += [f"%part{register} = getelementptr i8, ptr %memory, i64 {offset}"]
            calls += _store(f"ptr %part{register}", register)
        for n, port in enumerate(ports):
            calls += _store(f"ptr %port{n}", port.address)
        calls += ["%failure = call i64 @execute(ptr @run, ptr %memory)", "%status = trunc i64 %failure to i32"]
        parameters = [*state, *(f"ptr %port{n}" for n in range(len(ports))), *sizes]
        source = cpu.wrapper(parameters, in_range, calls, self._nbytes)
        source += template("model/loop.ll").substitute(OPCODES)

        lines = [_copy("%memory", "@registers", len(bytecode.registers))]
        lines += _store(state[0], bytecode.state) if state else []
        for value, size in zip(sizes, plan.sizes):
            lines += _store(value, bytecode.inputs[size.input].given[size.axis])
        lines += ["call i64 @execute(ptr @measuring, ptr %memory)", "ret void"]
        source += _function("internal void @measure", ["ptr %memory", *state, *sizes], lines)
        if sizes or state:
            lines = [f"%memory = alloca [{len(bytecode.registers)} x i64]", *in_range, *measure]
            for n, port in enumerate(bytecode.outputs):
                lines += [f"%extents{n} = getelementptr i64, ptr %memory, i64 {port.shape.start}"]
                lines += [_copy(f"%shape{n}", f"%extents{n}", len(port.shape))]
            shapes = [f"ptr %shape{n}" for n in range(len(plan.outputs))]
            source += _function(f"i32 @{_SHAPES}", [*state, *shapes, *sizes], [*lines, "ret i32 0"])
        return source

    def _data(self, offsets: Sequence[int], descriptor: int) -> str:
        """Define the registers as they start, and the instructions. The assembler reads the weights from a file."""
        bytecode = self._bytecode
        registers = list(map(str, bytecode.registers))
        for register, offset in zip(bytecode.weights, offsets):
            registers[register] = f"ptrtoint (ptr getelementptr (i8, ptr @sketchtune.weights, i64 {offset}) to i64)"
        for n, register in enumerate(bytecode.kernels):
            registers[register] = f"ptrtoint (ptr @{RUN}.{n} to i64)"
        directives = [".pushsection .rodata", f".balign {ALIGNMENT}", "sketchtune.weights:"]
        directives += [f".incbin \\22/proc/self/fd/{descriptor}\\22", ".popsection"]
        lines = [f'module asm "{directive}"' for directive in directives]
        lines += ["@sketchtune.weights = external hidden global i8", _table("@registers", "i64", registers)]
        lines += [_table("@measuring", "i32", bytecode.measure), _table("@run", "i32", bytecode.run)]
        lines += [f"declare i32 @{RUN}.{n}(ptr, ptr, ptr)" for n in range(len(self._kernels))]
        return "\n".join([*lines, ""])


def _extent_name(plan: Plan, size: InputSize) -> str:
    """A C program passes the extent that a size is read from, which most often is the size itself."""
    return size.name if (size.scale, size.shift) == (1, 0) else f"{plan.inputs[size.input].name}_dim{size.axis}"


def _spelt(size: InputSize, extent: str) -> str:
    """Spell a size in terms of the parameter that it is read from."""
    shifted = f"({extent} - {size.shift})" if size.shift else extent
    return shifted if size.scale == 1 else f"({shifted} // {size.scale})"


def _written(weights: Sequence[Array], file: BinaryIO) -> list[int]:
    """Write the weights one after another, and return their offsets."""
    offsets = []
    for weight in weights:
        offsets.append(file.tell())
        file.writelines((weight.data, bytes(-weight.size % ALIGNMENT)))
    file.flush()
    return offsets


def _function(head: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
    return "\n  ".join([f"\ndefine {head}({', '.join(parameters)}) nounwind {{", *lines]) + "\n}\n"


def _store(value: str, register: int) -> list[str]:
    return [f"%r{register} = getelementptr i64, ptr %memory, i64 {register}", f"store {value}, ptr %r{register}"]


def _copy(to: str, source: str, words: int) -> str:
    return f"call void @llvm.memcpy.p0.p0.i64(ptr {to}, ptr {source}, i64 {8 * words}, i1 false)"


def _table(name: str, kind: str, items: Sequence[object]) -> str:
    return f"{name} = internal constant [{len(items)} x {kind}] [{', '.join(f'{kind} {item}' for item in items)}]"


def _aligned(count: int) -> int:
    return count + -count % ALIGNMENT
