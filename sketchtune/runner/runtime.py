"""The native side of a process: its thread pool, its entry from Python, and the kernels that are loaded beside them."""

import ctypes
import os
import time
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from itertools import count
from string import Template
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from sketchtune.builder.cpu import toolchain
from sketchtune.builder.cpu.emit import PARALLEL, PREPARE, RUN
from sketchtune.errors import Error
from sketchtune.target import CPU_ARCHS, MAX_CORES, host_archs, usable_cores

THREADS_VARIABLE = "SKETCHTUNE_NUM_THREADS"

# How long an idle worker spins before it sleeps. It bridges the Python between two calls and the serial stage between
# two parallel ones; waking a sleeper costs some 50 microseconds.
SPIN_NS = 200_000

NPY_ARRAY_WRITEABLE = 0x400
_PAUSE = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.hint(i32 1)"}
_PYTHON_API = ("PyTuple_Size", "PyTuple_GetItem", "PyEval_SaveThread", "PyEval_RestoreThread")
_EXPORTS = (PARALLEL, "sketchtune_call", "sketchtune_set_threads", "sketchtune_after_fork")


class Code(NamedTuple):
    """A kernel's entries, which stay loaded for as long as its library lives."""

    library: object
    prepare: int
    run: int


def pool_source(arch: str) -> str:
    return Template(files(__package__).joinpath("pool.ll").read_text()).substitute(
        max_threads=MAX_CORES, pause=_PAUSE[CPU_ARCHS[arch].machine], spin_ns=SPIN_NS, clock=time.CLOCK_MONOTONIC
    )


class Runtime:
    def __init__(self) -> None:
        threads = _threads_from_environment()
        arch = host_archs()[0]
        source = pool_source(arch) + Template(files(__package__).joinpath("entry.ll").read_text()).substitute(
            object_bytes_before_type=object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p),
            swapped_order=ord(np.dtype(int).newbyteorder().byteorder),
            writeable_flag=NPY_ARRAY_WRITEABLE,
        )
        self._jit = toolchain.llvm().create_lljit_compiler(use_jit_link=True)
        self._numbers = count()
        imports = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _PYTHON_API}
        imports["numpy_ndarray"] = id(np.ndarray)
        self._library = self._link(toolchain.object_code(source, arch), imports, _EXPORTS)
        # Workers may still be spinning in this code while the interpreter shuts down, so it is never unloaded.
        self._library.detach()

        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.py_object, ctypes.c_int64)
        self.call: Callable[[bytes, tuple[object, ...], int], int] = signature(self._library["sketchtune_call"])
        self.set_threads = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(self._library["sketchtune_set_threads"])
        self.set_threads(threads)
        os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(self._library["sketchtune_after_fork"]))

    def load(self, object_code: bytes) -> Code:
        library = self._link(object_code, {PARALLEL: self._library[PARALLEL]}, (PREPARE, RUN))
        return Code(library, library[PREPARE], library[RUN])

    def _link(self, object_code: bytes, imports: dict[str, int | None], exports: tuple[str, ...]) -> Any:
        builder = toolchain.llvm().JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        try:
            return builder.link(self._jit, f"library{next(self._numbers)}")
        except RuntimeError as error:
            raise Error(f"the kernel's code could not be loaded: {error}") from None


_create = cache(Runtime)
_creating = Lock()
os.register_at_fork(before=_creating.acquire, after_in_parent=_creating.release, after_in_child=_creating.release)


def runtime() -> Runtime:
    """The one runtime of this process. It is compiled on first use."""
    with _creating:
        return _create()


def set_num_threads(n: int) -> None:
    """Let kernels use at most `n` threads, and never more than the cores that this process may use."""
    if not isinstance(n, int | np.integer) or isinstance(n, bool) or n < 1:
        raise Error(f"the number of threads must be a whole number from 1 up, not {n!r}")
    runtime().set_threads(min(int(n), usable_cores()))


def _threads_from_environment() -> int:
    text = os.environ.get(THREADS_VARIABLE, "").strip() or str(MAX_CORES)
    if not text.isdecimal() or int(text) < 1:
        raise Error(f"{THREADS_VARIABLE} must be a whole number from 1 up, not {text!r}")
    return min(int(text), usable_cores())
