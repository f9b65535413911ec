"""A kernel or a model as files for a C program, which then needs neither Python nor sketchtune."""

import os
import subprocess
import tempfile
from pathlib import Path

from sketchtune.builder import Compiled, CpuCompiled
from sketchtune.errors import Error
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.bound import Bound
from sketchtune.runtime.export import cpu, cuda
from sketchtune.runtime.export.interface import Interface
from sketchtune.runtime.export.model import ModelExport
from sketchtune.runtime.model.sequence import KernelSequence
from sketchtune.schedule.every_size import require_runnable_at
from sketchtune.schedule.variants import edge_sizes

# The pool's threads outlive any call, so the library that they run in must never be unloaded.
LINK = ("cc", "-shared", "-pthread", "-Wl,-z,nodelete")

# How the headers of every release begin: with the include guard that `header_text` writes.
OWN_HEADER = b"#ifndef SKETCHTUNE_EXPORTED_"


def export(func: PrimFunc, compiled: Compiled, bound: Bound, path: Path, name: str | None) -> tuple[Path, Path]:
    suffixes = (".o", ".so") if isinstance(compiled, CpuCompiled) else (".cu",)
    if path.suffix not in suffixes:
        raise Error(
            f"cannot export to {path}; for a {compiled.target.kind} kernel it must end in {' or '.join(suffixes)}"
        )
    for sizes in edge_sizes(func):
        try:
            require_runnable_at(func.original, sizes)
        except Error as error:
            raise Error(f"cannot export {func.name} for all of its ranges; {error}") from None
    interface = Interface(path.stem if name is None else name, func, bound)
    if isinstance(compiled, CpuCompiled):
        code, header = cpu.object_code(interface, compiled), cpu.header(interface, compiled)
    else:
        code, header = cuda.source(interface, compiled).encode(), cuda.header(interface, compiled)
    return _written(path, code, header)


def export_model(sequence: KernelSequence, path: Path, name: str | None) -> tuple[Path, Path]:
    if path.suffix not in (".o", ".so"):
        raise Error(f"cannot export to {path}; for a model it must end in .o or .so")
    if (parts := sequence.parts()).target["kind"] != "cpu":
        raise Error("only a model for a CPU can be exported; save this one, and load it from Python")
    model = ModelExport(path.stem if name is None else name, parts)
    return _written(path, model.object_code(), model.header())


def _written(path: Path, code: bytes, header: str) -> tuple[Path, Path]:
    if path.suffix == ".so":
        code = _linked(code)
    paths = path, path.with_suffix(".h")
    try:
        _refuse_foreign_header(paths[1])
        # Each file is replaced whole, since a running program may have the old library mapped.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            for final, contents in zip(paths, (code, header.encode())):
                Path(folder, final.name).write_bytes(contents)
            for final in paths:
                Path(folder, final.name).replace(final)
    except OSError as error:
        raise Error(f"cannot write {path} and its header: {error.strerror}; choose another path") from None
    return paths


def _refuse_foreign_header(header: Path) -> None:
    """Refuse to replace a header that no export wrote. The user named only the code's file, and may not expect that."""
    if os.path.lexists(header) and not (header.is_file() and header.read_bytes().startswith(OWN_HEADER)):
        raise Error(
            f"the export would replace {header}, which sketchtune did not write; choose another path, or move that file"
        )


def _linked(object_code: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.o").write_bytes(object_code)
        command = [*LINK, "kernel.o", "-lm", "-o", "kernel.so"]
        fix = "export a .o file instead, and link it where it is used"
        try:
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise Error(f"a shared library needs the system's linker, cc ({error.strerror}); {fix}") from None
        if result.returncode:
            raise Error(f"cc cannot link the library; {fix}\n{result.stderr.strip()}")
        return Path(folder, "kernel.so").read_bytes()
