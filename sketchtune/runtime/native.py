"""The native side of a process: its thread pool, its entry from Python, and the kernels that are loaded beside them."""

import ctypes
import hashlib
import os
import platform
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from string import Template
from threading import Lock
from time import CLOCK_MONOTONIC
from typing import Any, Literal, NamedTuple

import numpy as np

from sketchtune import cache
from sketchtune.errors import Error
from sketchtune.forks import no_fork
from sketchtune.runtime.linker import address_of, link
from sketchtune.runtime.model.bytecode import OPCODES
from sketchtune.target.abi import ALIGNMENT, PARALLEL, PREPARE, RUN
from sketchtune.target.cpu import CPU_ARCHS
from sketchtune.target.host import MAX_CORES, usable_cores

THREADS_VARIABLE = "SKETCHTUNE_NUM_THREADS"

# How long an idle worker spins before it sleeps. It bridges the Python between two calls and the serial stage between
# two parallel ones; waking a sleeper costs some 50 microseconds.
SPIN_NS = 200_000

_PAUSE = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.hint(i32 1)"}
_ENTRIES = ("entry.ll", "allocate.ll", "model/loop.ll", "model/call.ll")
_EXPORTS = (
    PARALLEL,
    *(f"sketchtune_{name}" for name in ("call", "allocate", "run_model", "set_threads", "share_team", "after_fork")),
)

# From the binary interfaces of Python and NumPy, which both keep stable. NumPy's functions are entries of a table.
_FLAGS = {"meth_noargs": 0x4, "meth_o": 0x8, "meth_fastcall": 0x80, "writeable_flag": 0x400, "dense_flags": 0x101}
_NUMPY_API = {"PyArray_NewFromDescr": 94, "PyArray_Zeros": 183, "PyArray_Empty": 184, "PyArray_SetBaseObject": 282}


class LoadedCode(NamedTuple):
    """The addresses of a kernel's two entries, which stay loaded for as long as `library` lives."""

    library: object
    prepare: int
    run: int


def template(name: str) -> Template:
    """Read a file of LLVM IR with placeholders, by its path within this package."""
    return Template(Path(__file__).parent.joinpath(name).read_text())


def pool_source(arch: str) -> str:
    pause = _PAUSE[CPU_ARCHS[arch].machine]
    return template("pool.ll").substitute(max_threads=MAX_CORES, pause=pause, spin_ns=SPIN_NS, clock=CLOCK_MONOTONIC)


class RuntimeCode(NamedTuple):
    """The machine code of the pool and the entries. A saved model carries it, so that loading needs no compiler."""

    digest: str  # of its source, which differs between releases, machines and builds of Python
    object_code: bytes


class Runtime:
    def __init__(self, threads: int, saved: RuntimeCode | None) -> None:
        arch = next(name for name, arch in CPU_ARCHS.items() if arch.machine == platform.machine())
        values = (
            _FLAGS
            | OPCODES
            | {
                "alignment": ALIGNMENT,
                "object_bytes_before_type": object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p),
                "swapped_order": ord(np.dtype(int).newbyteorder().byteorder),
            }
        )
        entries = "\n".join(template(name).substitute(values) for name in _ENTRIES)
        source = pool_source(arch) + entries
        digest = hashlib.sha256(source.encode()).hexdigest()
        if saved is None or saved.digest != digest:
            from sketchtune.builder.cpu import toolchain

            code = cache.cached(cache.key("runtime", digest), lambda: toolchain.object_code(source, arch))
            saved = RuntimeCode(digest, code)
        self.code = saved
        memory, self._library = link(saved.object_code, _imports(entries), _EXPORTS)
        # Workers may still be spinning in this code while the interpreter shuts down, so it is never unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))

        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
        self.set_threads = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(self._library["sketchtune_set_threads"])
        self.set_threads(threads)
        os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(self._library["sketchtune_after_fork"]))

    def share_team(self, library: ctypes.CDLL) -> None:
        """From now on, run parallel loops on the OpenMP threads of this library, and as many as it allows."""
        share = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(self._library["sketchtune_share_team"])
        share(library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads)

    def function(self, name: Literal["call", "allocate", "run_model"], table: Sequence[int]) -> Any:
        """Make a Python built-in of the function in entry.ll, allocate.ll or call.ll, with `table` as its `self`."""
        return self._new_function(self._library[f"sketchtune_{name}"], struct.pack(f"{len(table)}P", *table), None)

    def load(self, object_code: bytes) -> LoadedCode:
        memory, addresses = link(object_code, {PARALLEL: self._library[PARALLEL]}, (PREPARE, RUN))
        return LoadedCode(memory, addresses[PREPARE], addresses[RUN])


def _imports(source: str) -> dict[str, int]:
    """Look up the address of each symbol of Python's or NumPy's that `source` declares."""
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    capsule = import_module("numpy._core._multiarray_umath")._ARRAY_API
    numpy_api = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    imports: dict[str, int] = {
        "numpy_ndarray": id(np.ndarray),
        "numpy_byte": id(np.dtype("uint8")),
        "python_true": id(True),
        "python_none": id(None),
        "python_int": id(int),
    }
    for name in re.findall(r"^declare \w+ @(\w+)", source, re.MULTILINE):
        function = numpy_api[_NUMPY_API[name]] if name in _NUMPY_API else ctypes.pythonapi[name]
        imports[name] = address_of(function)
    return imports


_runtime: Runtime | None = None
_threads: int | None = None  # what `set_num_threads` was last given
_creating = Lock()


def runtime(saved: RuntimeCode | None = None) -> Runtime:
    """The one runtime of this process. It is compiled on first use, unless `saved` is that very code."""
    global _runtime
    with no_fork(), _creating:
        _runtime = _runtime or Runtime(_threads or _threads_from_environment(), saved)
        return _runtime


def set_num_threads(n: int) -> None:
    """Let kernels use at most `n` threads, and never more than the cores that this process may use."""
    global _threads
    if not isinstance(n, int | np.integer) or isinstance(n, bool) or n < 1:
        raise Error(f"the number of threads must be a whole number from 1 up, not {n!r}")
    with no_fork(), _creating:
        _threads = min(int(n), usable_cores())
        if _runtime:  # Otherwise a saved model may yet bring its code, and nothing has to be compiled.
            _runtime.set_threads(_threads)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """In a worker: keep kernels to the thread that calls them."""
    runtime().set_threads(1)
    try:
        yield
    finally:
        runtime().set_threads(_threads_from_environment())


def _threads_from_environment() -> int:
    text = os.environ.get(THREADS_VARIABLE, "").strip() or str(MAX_CORES)
    if not text.isdecimal() or int(text) < 1:
        raise Error(f"{THREADS_VARIABLE} must be a whole number from 1 up, not {text!r}")
    return min(int(text), usable_cores())
