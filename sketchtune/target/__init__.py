"""What a machine offers. Rules, lowering and features read it from a `Target`, never from the host."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from sketchtune.errors import Error
from sketchtune.target import host, tvm
from sketchtune.target.cpu import CPU_ARCHS, extensions_of, included_archs
from sketchtune.target.cuda import CUDA_ARCHS, CudaArch, current_device


@dataclass(frozen=True, slots=True, init=False)
class Target:
    """A processor to tune and build for. What is left out is read from this machine."""

    kind: Literal["cpu", "cuda"]
    cores: int  # hardware threads; on CUDA, the multiprocessors
    arch: str
    model: str
    # Of L1 and L2, the share of each of `cores` threads: two hyperthreads halve a cache. L3 is the whole.
    l1_bytes: int  # on CUDA, the shared memory of a block
    l2_bytes: int
    l3_bytes: int
    extensions: tuple[str, ...]  # of a CPU's arch; this machine's only if the arch is left out too

    def __init__(
        self,
        kind: str | Mapping[str, Any] = "cpu",
        *,
        cores: int | None = None,
        arch: str | None = None,
        model: str | None = None,
        l1_bytes: int | None = None,
        l2_bytes: int | None = None,
        l3_bytes: int | None = None,
        extensions: str | Iterable[str] | None = None,
    ) -> None:
        if isinstance(kind, Mapping) or (isinstance(kind, str) and tvm.is_tvms(kind)):
            kind, options = tvm.translated(kind)
            own: dict[str, Any] = {"cores": cores, "arch": arch, "model": model, "extensions": extensions}
            own |= {"l1_bytes": l1_bytes, "l2_bytes": l2_bytes, "l3_bytes": l3_bytes}
            Target.__init__(self, kind, **options | {name: value for name, value in own.items() if value is not None})
            return
        if kind not in ("cpu", "llvm", "cuda"):
            raise Error(f"unknown target {kind!r}; the known kinds are cpu (or llvm) and cuda")
        if cores is not None and (type(cores) is not int or not 1 <= cores <= host.MAX_CORES):
            raise Error(f"a target's cores must be a whole number from 1 to {host.MAX_CORES}, not {cores!r}")
        fields = _cuda_defaults(arch) if kind == "cuda" else _cpu_defaults(arch, cores or host.usable_cores())
        caches = {"l1_bytes": l1_bytes, "l2_bytes": l2_bytes, "l3_bytes": l3_bytes}
        for name, size in caches.items():
            if size is not None and (type(size) is not int or size < 0):
                raise Error(f"a target's {name} must be a whole number of bytes, not {size!r}")
        given = {"cores": cores, "model": model, **caches}
        for name, default in fields.items():
            object.__setattr__(self, name, default if given.get(name) is None else given[name])
        if extensions is None:
            extensions = host.host_extensions(self.arch) if arch is None and self.kind == "cpu" else ()
        object.__setattr__(self, "extensions", _checked_extensions(extensions, self.arch))

    @classmethod
    def of(cls, target: Target | str | Mapping[str, Any]) -> Target:
        """A target, or the one that a string such as "cpu:cores=4" or "cuda:arch=sm_90", or TVM's spelling, names."""
        if isinstance(target, Target):
            return target
        if not isinstance(target, str | Mapping):
            raise Error(f"a target is a Target or a string such as 'cpu:cores=4', not {type(target).__name__}")
        kind, options = spelt_out(target)
        return cls(kind, **options)

    @property
    def vector_bytes(self) -> int:
        """The width of a vector register; on CUDA, of the widest load."""
        return CPU_ARCHS[self.arch].vector_bytes if self.kind == "cpu" else 16

    @property
    def vector_registers(self) -> int:
        return CPU_ARCHS[self.arch].vector_registers if self.kind == "cpu" else self.limits.registers_per_thread

    @property
    def features(self) -> frozenset[str]:
        """What an intrinsic may require: the arch and the older ones that it includes, and a CPU's extensions."""
        if self.kind == "cuda":
            archs = list(CUDA_ARCHS)
            only_here = ["sm_90a"] if self.arch == "sm_90" else []  # wgmma, which later archs dropped
            return frozenset(archs[: archs.index(self.arch) + 1] + only_here)
        return CPU_ARCHS[self.arch].features.union(included_archs(self.arch), self.extensions)

    @property
    def instruction_set(self) -> str:
        """The arch with its extensions, such as "x86-64-v4+avx512vnni"."""
        return "+".join((self.arch, *self.extensions))

    @property
    def limits(self) -> CudaArch:
        """What a CUDA target can launch."""
        if self.kind != "cuda":
            raise Error(f"{self} has no launch limits; they belong to a cuda target")
        return CUDA_ARCHS[self.arch]

    @property
    def processor(self) -> str:
        """The key without the core count: times from targets that share it are for the same kind of core."""
        return f"{self.kind}/{self.model}/{self.instruction_set}"

    @property
    def key(self) -> str:
        """What records are filed under."""
        return f"{self.processor}/{self.cores}"

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != ()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Target:
        return cls(**data)

    def __str__(self) -> str:
        extensions = f",extensions={'+'.join(self.extensions)}" if self.extensions else ""
        return f"{self.kind}:arch={self.arch},cores={self.cores}{extensions}"


_OPTIONS = ("arch", "cores", "l1_bytes", "l2_bytes", "l3_bytes", "extensions")


def spelt_out(spelling: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The kind and the options in a target's spelling."""
    if isinstance(spelling, Mapping) or tvm.is_tvms(spelling):
        return tvm.translated(spelling)
    kind, _, rest = spelling.partition(":")
    options: dict[str, Any] = {}
    for option in filter(None, rest.split(",")):
        name, _, value = map(str.strip, option.partition("="))
        if name not in _OPTIONS:
            raise Error(f"unknown option {name!r} in target {spelling!r}; the known ones are {', '.join(_OPTIONS)}")
        options[name] = int(value) if value.isdecimal() and name != "arch" else value
    return kind.strip(), options


def _checked_extensions(given: object, arch: str) -> tuple[str, ...]:
    names = filter(None, given.split("+")) if isinstance(given, str) else given
    wanted, known = list(names) if isinstance(names, Iterable) else [names], extensions_of(arch)
    for name in wanted:
        if name not in known:
            choices = f"choose from {', '.join(known)}" if known else "it has none"
            raise Error(f"{name!r} is no extension of {arch}; {choices}")
    return tuple(sorted(name for name in known if name in wanted))


def _cpu_defaults(arch: str | None, cores: int) -> dict[str, Any]:
    if arch is None and not host.host_archs():
        raise Error(f"this processor ({platform.machine()}) runs none of {', '.join(CPU_ARCHS)}; name one with arch=")
    if arch is not None and arch not in CPU_ARCHS:
        raise Error(f"unknown cpu arch {arch!r}; the known ones are {', '.join(CPU_ARCHS)}")
    sizes = host.cache_shares(host.SYSTEM_CPUS, frozenset(os.sched_getaffinity(0)), cores)
    caches = {f"l{level}_bytes": size for level, size in sizes.items()}
    return {"kind": "cpu", "cores": cores, "arch": arch or host.host_archs()[-1], "model": host.host_model(), **caches}


def _cuda_defaults(arch: str | None) -> dict[str, Any]:
    if arch is None:
        device = current_device()
        if not (archs := device.archs):
            major, minor = device.capability
            raise Error(f"the {device.name} is an sm_{major}{minor}, and runs none of {', '.join(CUDA_ARCHS)}")
        return _cuda_defaults(archs[0]) | {"cores": device.cores, "model": device.name, "l2_bytes": device.l2_bytes}
    if arch not in CUDA_ARCHS:
        raise Error(f"unknown cuda arch {arch!r}; the known ones are {', '.join(CUDA_ARCHS)}, as in 'cuda:arch=sm_90'")
    limits = CUDA_ARCHS[arch]
    caches = {"l1_bytes": limits.shared_bytes, "l2_bytes": limits.l2_bytes, "l3_bytes": 0}
    return {"kind": "cuda", "cores": limits.multiprocessors, "arch": arch, "model": "generic", **caches}


def host_runs(target: Target) -> bool:
    """Whether this machine's processor has all the instructions of a target."""
    return target.arch in host.host_archs() and host.host_features().issuperset(target.extensions)
