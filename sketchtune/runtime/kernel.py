"""`Kernel`, a compiled program as users call, bind, export and pickle it.

A pickle holds no machine code. It holds the script, the trace and the target, from which any later release can build
the kernel again, and the bytes of what is bound.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sketchtune.builder import Compiled, CpuCompiled, compile_func
from sketchtune.builder.cached import code_of
from sketchtune.errors import Error, needs_memory
from sketchtune.forks import cached_property, no_fork
from sketchtune.ir.dtypes import Array
from sketchtune.ir.sizes import has_ranges, real_shape
from sketchtune.language.func import PrimFunc
from sketchtune.paths import path_of
from sketchtune.runtime.bound import NOTHING_BOUND, Bound
from sketchtune.runtime.caller import Caller, RangedCaller
from sketchtune.runtime.cuda.caller import DeviceCaller, on_host
from sketchtune.runtime.host import HostCaller
from sketchtune.runtime.native import runtime
from sketchtune.runtime.parameter import aligned_bytes
from sketchtune.runtime.pytorch import starts_with_a_tensor
from sketchtune.runtime.signature import Signature
from sketchtune.schedule.schedule import Schedule, replayed
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target, host_runs

if TYPE_CHECKING:
    from sketchtune.runtime.explanation import Explanation

UNSCHEDULED = Trace()
PICKLE_FORMAT = 1


class Kernel:
    """A compiled program. Call it with all of `params` in order, or all but the outputs; names work as keywords.

    Either way it returns the outputs: one array, a tuple, or None. It may be called from several threads at once.
    A size with a range is read from the inputs' shapes. One that no input has is a further parameter, at the end.

    A CUDA kernel takes CuPy arrays or DLPack tensors, and queues its work on CuPy's current stream. It waits for that
    work only if it has checked indices from data.

    If the first array is a PyTorch tensor, so are the outputs, and PyTorch's threads or current stream do the work.
    """

    def __init__(
        self,
        func: PrimFunc,
        compiled: Compiled,
        origin: str | None = None,
        trace: Trace = UNSCHEDULED,
        bound: Bound = NOTHING_BOUND,
    ) -> None:
        """Wrap `compiled`, which is the code of `func` under the schedule `trace`."""
        self.func, self.origin = func, origin
        self._compiled, self._trace, self._bound = compiled, trace, bound
        self._caller: Caller = (
            HostCaller(func, compiled, bound)
            if isinstance(compiled, CpuCompiled)
            else DeviceCaller(func, compiled, bound)
        )
        self._ranged = RangedCaller(self._caller) if has_ranges(func) else None
        self.params, self._call = (self._ranged or self._caller).params, (self._ranged or self._caller).call

    @property
    def source(self) -> str:
        """The kernel's LLVM IR, or its CUDA C."""
        return self._compiled.source

    @property
    def assembly(self) -> str:
        """The processor's assembly, or PTX."""
        return self._compiled.assembly

    @property
    def target(self) -> Target:
        return self._compiled.target

    @property
    def schedule(self) -> Schedule:
        """A new `Schedule` with the primitives that made this kernel. A program built as written has none."""
        return replayed(self.func, self._trace)

    def __call__(self, /, *args: object, **keywords: object) -> Any:
        if (args and type(args[0]) is np.ndarray) or not starts_with_a_tensor((*args, *keywords.values())):
            return self._call(args, keywords)
        return self._on_tensors(args, keywords)

    @cached_property
    def _on_tensors(self) -> Callable[[tuple[object, ...], dict[str, object]], Any]:
        with no_fork():
            from sketchtune.runtime.pytorch.calls import TensorCalls

        return TensorCalls(partial(_resolved, self._caller, self._ranged)).call

    def __getitem__(self, name: str) -> "Kernel":
        """This kernel, as a library of TVM's gives it: by its function's name, or as "main"."""
        if name not in ("main", self.func.name):
            raise Error(f"this kernel is of {self.func.name}, not of {name!r}; build each function of a module alone")
        return self

    def as_torch_op(self, name: str, backward: "Kernel | Callable[..., Any] | None" = None) -> Any:
        """Register the kernel as the PyTorch operator "library::name", which takes its parameters but the outputs.

        `backward` is a kernel that takes those and the outputs' gradients, and gives the gradients of the float arrays.
        Or it is a function `(ctx, *gradients)`, whose `ctx.saved_tensors` are the tensors passed and then the outputs.
        """
        if not find_spec("torch"):
            raise Error("an operator needs PyTorch; install it with pip install torch")
        with no_fork():
            from sketchtune.runtime.pytorch.operator import register

        return register(self, Signature(self.func, self._bound.memory), name, backward)

    def time(self, *args: object, repeats: int = 1) -> float:
        """The seconds that `repeats` runs in a row take together, on the device's clock and with no Python between.

        Constant weights are packed before the clock starts.
        """
        if not isinstance(repeats, int | np.integer) or not 0 < repeats < 2**63:
            raise Error(f"repeats must be a whole number from 1 up, not {repeats!r}")
        caller, args, _ = _resolved(self._caller, self._ranged, args, {})
        return caller.time(args, repeats)

    @needs_memory("explain the kernel")
    def explain(self, /, *args: object, **keywords: object) -> "Explanation":
        """Time each stage, and say how it runs, how near the machine's limit, and why rules passed it over.

        It runs on copies of the arguments of a call, or without any on made-up data. A kernel that this machine
        cannot run is explained without times.
        """
        with no_fork():
            from sketchtune.runtime.explain import explain

        caller, args, keywords = (
            _resolved(self._caller, self._ranged, args, keywords) if args or keywords else (self._caller, (), {})
        )
        return explain(caller, self.schedule, args, keywords)

    @needs_memory("emulate the kernel")
    def emulate(self, /, *args: object, **keywords: object) -> Any:
        """Call a CUDA kernel on NumPy arrays, by running it on the host. It needs a C++ compiler and no GPU.

        An access that is out of bounds or misaligned, a race, or a barrier that not all threads reach, is an `Error`.
        """
        caller, args, keywords = _resolved(self._caller, self._ranged, args, keywords)
        return caller.emulate(args, keywords)

    @needs_memory("bind these arrays")
    def bind(self, /, **arrays: object) -> "Kernel":
        """Return a kernel that keeps copies of these inputs. Those in `layout_free_buffers` are packed now."""
        inputs = {parameter.name: parameter for parameter in self._caller.parameters if not parameter.is_written}
        memory = dict(self._bound.memory)
        for name, given in arrays.items():
            if (parameter := inputs.get(name)) is None:
                raise Error(
                    f"{name} cannot be bound: only inputs can, and this kernel has {', '.join(inputs) or 'none'}"
                )
            if any(size.terms for size in real_shape(self.func.buffers[parameter.position])):
                raise Error(f"{name} cannot be bound, since its shape has a range; specialize the program to its sizes")
            array = parameter.view(on_host(name, given) if self.target.kind == "cuda" else given)
            memory[parameter.position] = parameter.memory_with(array)
        bound, packer = Bound(memory, self._bound.packed), self._compiled
        if isinstance(packer, CpuCompiled) and bound.can_pack(packer):
            if not host_runs(self.target):  # The schedule alone decides the packing, so code for this machine will do.
                packer = compile_func(self.schedule.func)
                assert isinstance(packer, CpuCompiled)
            bound = bound.pack(packer, runtime().load(packer.object_code), [p.name for p in self.func.params])
        return Kernel(self.func, self._compiled, self.origin, self._trace, bound)

    @needs_memory("export the kernel")
    @no_fork()
    def export(self, path: str | os.PathLike[str], name: str | None = None) -> tuple[Path, Path]:
        """Write the C function `int name(parameters in order)` to a .o or .so file; for CUDA, to a .cu file.

        Its header goes beside it, and both paths are returned. The name is the file's unless given.
        """
        from sketchtune.runtime.export import export

        return export(self.func, self._compiled, self._bound, path_of(path, "export"), name)

    @needs_memory("pickle the kernel")
    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            "func": self.func,
            "trace": self._trace.as_json(),
            "target": self.target.as_json(),
            "origin": self.origin,
            "bound": {position: memory.tobytes() for position, memory in self._bound.memory.items()},
            "packed": None if self._bound.packed is None else self._bound.packed.tobytes(),
        }
        return restore, (PICKLE_FORMAT, state)

    def __repr__(self) -> str:
        return f"<Kernel {self.func.name}({', '.join(param.name for param in self.params)}) for {self.target}>"


def _resolved(
    usual: Caller, ranged: RangedCaller | None, args: tuple[object, ...], keywords: dict[str, object]
) -> tuple[Caller, tuple[object, ...], dict[str, object]]:
    """Return the caller for the sizes of these arguments, and what to pass to it."""
    return (*ranged.resolved(args, keywords), {}) if ranged else (usual, args, keywords)


@needs_memory("unpickle the kernel")
def restore(version: int, state: dict[str, Any]) -> Kernel:
    if version > PICKLE_FORMAT:
        raise Error(
            f"this kernel was pickled in format {version}, and this release reads {PICKLE_FORMAT}; upgrade sketchtune"
        )
    func, trace = state["func"], Trace.from_json(state["trace"])
    compiled = code_of(func, trace, Target.from_json(state["target"]))
    memory = {position: _aligned(data) for position, data in state["bound"].items()}
    packed = None if state["packed"] is None else _aligned(state["packed"])
    if packed is not None and not (isinstance(compiled, CpuCompiled) and compiled.packed_bytes == packed.size):
        raise Error(f"the weights in this pickle of {func.name} do not fit its schedule; bind and pickle it again")
    return Kernel(func, compiled, state["origin"], trace, Bound(memory, packed))


restore.__module__ = "sketchtune.runner.loading"  # where pickles look for it


def _aligned(data: bytes) -> Array:
    memory = aligned_bytes(len(data))
    memory[:] = np.frombuffer(data, np.uint8)
    return memory
