"""The least time in which a machine could run a program: its arithmetic at the peak rate, or its data moved once.

Both come from the nominal rates in `target/`, so a processor with a faster clock can beat its limit.
"""

from math import prod
from typing import Literal, NamedTuple

from sketchtune.analysis.access import own_accesses, reads
from sketchtune.analysis.constants import phases
from sketchtune.analysis.dependence import by_buffer
from sketchtune.analysis.flops import flops
from sketchtune.analysis.region import touched
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Op
from sketchtune.ir.function import Function
from sketchtune.ir.instructions import WARP
from sketchtune.ir.sizes import usual
from sketchtune.ir.stmt import For, Store, walk
from sketchtune.ir.trips import usual_trips
from sketchtune.target import Target, cpu, cuda

WORD_BYTES = 4  # what one lane of a GPU computes on; narrower operands may go to its tensor cores


class Limit(NamedTuple):
    seconds: float
    bound: Literal["compute", "memory"]


def limit(func: Function, target: Target) -> Limit:
    """The roofline of one call. Only parameters count as data, and work on constant weights alone is left out.

    Arithmetic that a schedule adds, as in a halo or in padding, does not count. What an algorithm saves does.
    """
    operations = min(flops(phases(version).run) for version in (func, func.original))
    moved = _footprint(func.original)
    if target.kind == "cpu":
        hertz, rates = cpu.RATES.hertz, _cpu_rates(func.original, moved, target)
    else:
        hertz, rates = cuda.RATES.hertz, _gpu_rates(func.original, moved, target)
    compute, memory = (amount / (rate * hertz * target.cores) for amount, rate in zip((operations, moved), rates))
    return Limit(compute, "compute") if compute > memory else Limit(memory, "memory")


def _cpu_rates(func: Function, moved: int, target: Target) -> tuple[float, float]:
    """The operations and the bytes of one core in a cycle, with the data in the nearest cache that holds it all."""
    rates = cpu.RATES
    sizes = target.l1_bytes * target.cores, target.l2_bytes * target.cores, target.l3_bytes
    speeds = rates.ports * target.vector_bytes, *rates.bytes_per_cycle[:2]
    speed = next((speed for size, speed in zip(sizes, speeds) if moved <= size), rates.memory_bytes_per_cycle)
    return 2 * rates.ports * target.vector_bytes / _lane_bytes(func), speed


def _gpu_rates(func: Function, moved: int, target: Target) -> tuple[float, float]:
    """The operations and the bytes of one multiprocessor in a cycle."""
    rates, narrowest = cuda.RATES, _narrowest_input(func)
    products = rates.wgmma_bytes_per_cycle / narrowest if narrowest < WORD_BYTES else rates.schedulers * WARP
    return 2 * products, rates.l2_line_bytes_per_cycle if moved <= target.l2_bytes else rates.dram_bytes_per_cycle


def _lane_bytes(func: Function) -> int:
    """The size of the narrowest float that is computed on. Integers count as their operands, as in a dot product."""
    values = (stmt.value for stmt in walk(func.root.body) if isinstance(stmt, Store))
    types = {op.dtype for value in values for op in ops.subexpressions(value) if isinstance(op, Op)}
    floats = [dtypes.itemsize(dtypes.widened(dtype)) for dtype in types if dtypes.is_float(dtype)]
    return min(floats, default=_narrowest_input(func))


def _narrowest_input(func: Function) -> int:
    return min((buffer.itemsize for buffer in reads(func.root)), default=WORD_BYTES)


def _footprint(func: Function) -> int:
    """The bytes of the parameters that are touched. A gather reaches no more elements than it makes loads."""
    total = 0
    trips = {loop.var: usual_trips(loop) for loop in walk(func.root.body) if isinstance(loop, For)}
    for buffer, found in by_buffer(own_accesses(func.root)).items():
        count = round(sum(prod(trips.get(var, var.extent) for var in access.loops) for access in found))
        total += min(prod(touched(found, set()).sizes), prod(map(usual, buffer.shape)), count) * buffer.itemsize
    return total
