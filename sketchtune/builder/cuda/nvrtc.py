"""From CUDA C to a cubin. NVRTC needs neither a GPU nor a driver."""

import re
from typing import Any, NamedTuple

from sketchtune import cache
from sketchtune.errors import Error
from sketchtune.forks import no_fork
from sketchtune.target.cuda import INSTALL_CUDA

# --minimal halves the time, by leaving out headers that we do not use. NVRTC's cache would start the driver, and would
# give no log for a source that it knows.
OPTIONS = ("--std=c++17", "--minimal", "--no-cache", "--ptxas-options=-v")


class Cubin(NamedTuple):
    code: bytes
    ptx: str
    registers: int  # of a thread, in the kernel that takes most
    spilled_bytes: int  # likewise: what a thread stores because its registers ran out


@no_fork()
def library() -> Any:
    """Load NVRTC, and return its Python bindings."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise Error(f"NVRTC, which compiles CUDA kernels, could not be loaded ({error}); {INSTALL_CUDA}") from None
    return nvrtc


def cached_cubin(source: str, arch: str) -> Cubin:
    _, *version = library().nvrtcVersion()
    return cache.cached(cache.key("cubin", version, source, arch), lambda: compile_source(source, arch))


@no_fork()
def compile_source(source: str, arch: str) -> Cubin:
    nvrtc = library()

    def checked(status: Any, *results: Any) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(f"NVRTC failed with {status.name}")
        return results[0] if results else None

    def fetch(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(checked(*get_size(program)))
        checked(*get(program, buffer))
        return bytes(buffer)

    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [option.encode() for option in (f"--gpu-architecture={arch}", *OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            reason = next((line for line in log.splitlines() if "error" in line), status.name)
            raise Error(f"NVRTC cannot compile the kernel for {arch}: {reason}")
        code = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores"
    return Cubin(code, ptx, *(max(map(int, re.findall(pattern, log)), default=0) for pattern in patterns))
