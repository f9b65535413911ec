"""The CPU archs, and what a current core can do in a cycle."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class CpuArch(NamedTuple):
    machine: str  # as in an LLVM triple
    vector_bytes: int
    vector_registers: int
    features: frozenset[str]  # what a host needs to run it, under LLVM's names


_V2 = frozenset(["cx16", "popcnt", "sse4.2", "ssse3"])
_V3 = _V2 | {"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
# For each machine, from the oldest to the newest.
CPU_ARCHS = {
    "x86-64-v2": CpuArch("x86_64", 16, 16, _V2),
    "x86-64-v3": CpuArch("x86_64", 32, 16, _V3),
    "x86-64-v4": CpuArch("x86_64", 64, 32, _V4),
    "aarch64": CpuArch("aarch64", 16, 32, frozenset()),
}
# What only some processors of an arch have, under LLVM's names, and the oldest arch that each can extend.
EXTENSIONS = {"avxvnni": "x86-64-v3", "avx512vnni": "x86-64-v4", "dotprod": "aarch64"}


def included_archs(arch: str) -> list[str]:
    """A CPU's arch, and the older ones whose code it runs."""
    own = CPU_ARCHS[arch]
    return [name for name, old in CPU_ARCHS.items() if old.machine == own.machine and old.features <= own.features]


def extensions_of(arch: str) -> list[str]:
    return [name for name, oldest in EXTENSIONS.items() if arch in CPU_ARCHS and oldest in included_archs(arch)]


@dataclass(frozen=True)
class CpuRates:
    """What a current core can do. These are round figures, checked against products and convolutions on a Zen 3."""

    hertz: float = 3e9
    ports: int = 2  # multiply-adds that start in a cycle, and as many loads
    latency: float = 4.5  # of a multiply-add: four cycles, and a little slack
    hidden_load_cycles: float = 1 / 16  # of a load that arithmetic hides: a slot to issue it, and a chance to miss
    column_load_cycles: float = 0.8  # of each load down a column, which all fall into the same bank of L1
    line_bytes: int = 64
    bytes_per_cycle: tuple[int, int, int] = (
        64,
        24,
        13,
    )  # into L1 from L2, into L2 from a near part of L3, and from the rest
    memory_bytes_per_cycle: int = 10  # for data that no cache holds, such as a large model's weights
    usable: tuple[float, float, float] = (0.8, 0.6, 0.4)  # the share of each cache that data can fill and still stay
    copied_bytes_per_cycle: int = 12  # nothing hides a copy
    prefetched_streams: int = 16  # the rows that a prefetcher follows at once, if they are half a page apart
    row_start_bytes: int = 96  # what could have come in while the prefetcher finds a new row
    shared_row_cycles: int = 50  # for the lines at which two threads' parts of a row meet
    resume_cycles: int = 100  # of waiting for a tile's earlier sums from beyond L1
    cut_share: float = 0.25  # of the time of the part that a guard cuts off a register tile is still spent
    task_cycles: int = 100  # to find a parallel task and enter its loops
    fork_cycles: int = 3000  # to start and join the threads


RATES = CpuRates()
