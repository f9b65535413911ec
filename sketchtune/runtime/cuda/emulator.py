"""Running a kernel's CUDA C on the host, to see whether it is right. It says nothing about speed.

The source is compiled against emulator.h, and runs as a process of its own on a file that holds all its arguments.
"""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from sketchtune.builder.check_indices import STATUS_BYTES
from sketchtune.builder.cuda.compiled import CudaCompiled
from sketchtune.builder.cuda.expressions import TYPES
from sketchtune.builder.cuda.launches import WORKSPACE_ALIGNMENT, Launch, TensorMap
from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array

FAULT = 3  # the exit status with which emulator.h reports a fault
POISON = 0xFF
# Small kernels compile in half the time of -O1, which large ones win back. Floats are rounded as they are written.
FLAGS = ("-std=c++17", "-Og", "-w", "-ffp-contract=off", "-fno-exceptions", "-fcf-protection=none", "-pipe")
# A header is compiled only with a source that matches its pattern. Each builds on earlier ones.
HEADERS = {
    "emulator.h": "",
    "emulator_mma.h": r"\b(ldmatrix|mma_sync|wgmma_|mbarrier_|tma_|proxy_fence|sync_warp)",
    "emulator_order.h": r"\b(wgmma_|mbarrier_|tma_|proxy_fence|sync_warp)",
    "emulator_wgmma.h": r"\bwgmma_",
    "emulator_tma.h": r"\b(mbarrier_|tma_)",
}
SHARED_DECLARATION = re.compile(r"(?:extern )?__shared__ __align__\((\d+)\) unsigned char shared\[\d*\];")


def emulate(
    code: CudaCompiled,
    arrays: Sequence[Array],
    written: Sequence[bool],
    scalars: Sequence[bool],
    values: Sequence[int] = (),
) -> int:
    """Run a program on one array for each parameter, in its declared layout, and return its status.

    `values` are those of the program's sizes.
    """
    arrays = [*arrays, *(np.array(value, np.int64) for value in values)]
    scalars, alignments = [*scalars, *[True] * len(values)], (*code.alignments, *[8] * len(values))
    sizes = [*(end - start for start, end in map(byte_bounds, arrays)), code.workspace_bytes, STATUS_BYTES]
    starts, end = [], 0
    for size, alignment in zip(sizes, (*alignments, WORKSPACE_ALIGNMENT, STATUS_BYTES)):
        # Each is aligned as the program asks and no better, so that asking for too little shows.
        starts.append(end + -end % WORKSPACE_ALIGNMENT + alignment)
        end = starts[-1] + size

    numbers: list[int] = []  # They come from the command line, so that one build serves all sizes.

    def given(*own: int) -> str:
        numbers.extend(own)
        return ", ".join(f"emulator::given({at})" for at in range(len(numbers) - len(own), len(numbers)))

    def argument(position: int, offset: int) -> str:
        place = given(starts[position] + offset, sizes[position] - offset)
        text = f"emulator::Argument{{emulator::global_start + {place}}}"
        is_scalar = position < len(arrays) and scalars[position]
        return f"{text}.scalar<{TYPES[arrays[position].dtype.name]}>()" if is_scalar else text

    def call(launch: Launch) -> str:
        arguments = [argument(*place) for place in launch.arguments]
        for tensor in launch.maps:
            _require_encodable(tensor, starts[tensor.place[0]])
            lists = (f"{{{given(*part)}}}" for part in (tensor.shape, (tensor.itemsize, *tensor.strides), tensor.box))
            arguments.append(f"TensorMap{{{argument(*tensor.place)}, {len(tensor.shape)}, {', '.join(lists)}}}")
        kernel = f"[] {{ {launch.name}({', '.join(arguments)}); }}"
        return f"emulator::launch({kernel}, {given(launch.blocks)}, {launch.threads}, {launch.shared_bytes});"

    calls = " ".join(map(call, code.launches_at(values)))
    program = _compile(
        code.source, f"int main(int, char** words) {{ emulator::begin(words, {len(numbers)}); {calls} }}"
    )
    with tempfile.TemporaryDirectory() as folder:
        memory = np.memmap(Path(folder, "memory"), np.uint8, "w+", shape=end + 1)
        memory[starts[-2] : starts[-1]] = POISON
        views = [np.ndarray(a.shape, a.dtype, memory, start, a.strides) for a, start in zip(arrays, starts)]
        for view, array in zip(views, arrays):
            view[...] = array
        _run(program, [*numbers, end], Path(folder), code.source)
        for view, array, is_written in zip(views, arrays, written):
            if is_written:
                array[...] = view
        return int(memory[starts[-1] : end].view(np.int32)[0])


def _require_encodable(tensor: TensorMap, start: int) -> None:
    """Raise if the driver's cuTensorMapEncodeTiled would refuse a tensor map."""
    (_, offset), itemsize, shape, strides, box, swizzle = tensor
    rules = {
        "1 to 5 dimensions, in its shape, strides and box alike": len(shape) == len(strides) + 1 == len(box) <= 5,
        "an address that is a multiple of 16": (start + offset) % 16 == 0,
        "extents from 1 to 2^32": all(1 <= n <= 2**32 for n in shape),
        "strides that are multiples of 16, below 2^40": all(n % 16 == 0 and 0 <= n < 2**40 for n in strides),
        "a box with sides from 1 to 256": all(1 <= n <= 256 for n in box),
        "a box whose rows are as long as its swizzle: 32, 64 or 128": box[0] * itemsize == swizzle in (32, 64, 128),
    }
    for rule, holds in rules.items():
        if not holds:
            raise Error(f"in the emulator, a tensor map needs {rule}\n  {tensor}")


@lru_cache(maxsize=16)
def _compile(source: str, main: str) -> bytes:
    # Races are followed in units of the smallest element that kernels write to memory.
    kinds = [dtype for dtype, name in TYPES.items() if f"Output<{name}," in source or f"Shared<{name}," in source]
    granule = min(map(dtypes.itemsize, kinds), default=8)
    needed = [name for name, pattern in HEADERS.items() if re.search(pattern, source)]
    header = "".join(files(__package__).joinpath(name).read_text() for name in needed)
    source = SHARED_DECLARATION.sub(r"char* shared = emulator::declare_shared(\1);", source)
    text = f'#define GRANULE {granule}\n{header}\n#line 1 "kernel.cu"\n{source}\n{main}\n'
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "kernel")
        command = [*compiler, *FLAGS, "-x", "c++", "-", "-o", str(program)]
        try:
            result = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise Error(f"the emulator needs a C++ compiler ({error}); install g++, or name another in CXX") from None
        if result.returncode:
            raise Error(f"{compiler[0]} cannot compile the kernel for the emulator:\n{result.stderr[:2000]}")
        return program.read_bytes()


def _run(program: bytes, numbers: Sequence[int], folder: Path, source: str) -> None:
    (path := folder / "kernel").write_bytes(program)
    path.chmod(0o700)
    with open(folder / "memory", "r+b") as memory:
        command = [str(path), *map(str, numbers)]
        result = subprocess.run(command, stdin=memory, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode == FAULT:
        line, _, fault = result.stderr.strip().partition(": ")
        where = f"\n  line {line}: {source.splitlines()[int(line) - 1].strip()}" if int(line) else ""
        raise Error(f"in the emulator, {fault}{where}")
    if result.returncode:
        cause = signal.strsignal(-result.returncode) if result.returncode < 0 else f"exit status {result.returncode}"
        raise Error(f"the kernel crashed in the emulator ({cause})")
