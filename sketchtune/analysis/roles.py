"""The role of each parameter of a program: an input, an output, or a buffer that is updated in place."""

from dataclasses import dataclass
from typing import Literal

from sketchtune.analysis.access import Access, own_accesses
from sketchtune.analysis.dependence import by_buffer, reads_are_covered
from sketchtune.analysis.image import image
from sketchtune.analysis.region import touched, value_outside
from sketchtune.analysis.unwritten import Reads, reads_of
from sketchtune.ir.expr import Buffer
from sketchtune.ir.function import Function
from sketchtune.ir.index import MEMORY, Symbolic
from sketchtune.ir.stmt import Body, Definition, If, Store, walk

Role = Literal["input", "output", "inplace"]


@dataclass(frozen=True, slots=True)
class Param:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role


def params_of(func: Function) -> tuple[Param, ...]:
    # Roles are inferred less sharply from tiled loops, and how a kernel is called must not depend on its schedule.
    root = func.original.root if func.original.buffers == func.buffers else func.root
    if (key := (params_of, func.buffers)) not in root.memo:
        found = by_buffer(own_accesses(root))
        root.memo[key] = tuple(Param(b.name, b.shape, b.dtype, _role(found.get(b, []), root)) for b in func.buffers)
    params: tuple[Param, ...] = root.memo[key]
    return params


def _role(found: list[Access], root: Definition) -> Role:
    """The role of the parameter that has these accesses."""
    stores, loads = [a for a in found if a.write], [a for a in found if not a.write]
    if not stores:
        return "input"
    if not loads:
        return "output"
    if reads_are_covered(found):
        return "output"
    if touched(stores, set()) != touched(found, set()):
        return "inplace"
    if not found[0].write:
        is_scan = all(store.indices != found[0].indices for store in stores) and reads_of(found, root) is Reads.WRITTEN
        return "output" if is_scan else "inplace"
    earlier: list[Access] = []
    for access in found:
        if access.write:
            earlier.append(access)
        elif access.certain and _finds_gaps(access, earlier, stores, root.body):
            return "inplace"
    return "inplace" if reads_of(found, root) is Reads.UNWRITTEN else "output"


def _finds_gaps(read: Access, earlier: list[Access], writes: list[Access], program: Body) -> bool:
    """Whether a read provably reaches elements that the writes before it may have skipped."""
    if all(not write.certain or any(MEMORY in index.vars for index in write.indices) for write in earlier):
        return not _stored_either_way(read.buffer, program)
    write = earlier[0]
    # In a loop around the read, a later write may feed a later iteration, as in a scan.
    if len(earlier) > 1 or any(not set(read.loops).isdisjoint(each.loops) for each in writes):
        return False
    written = image(write.indices, write.facts, set(write.loops))
    needed = written.conditions(read.indices) if written else ()
    return any(value_outside(fact, Symbolic.BOUND, read.facts) is not None for fact in needed)


def _stored_either_way(buffer: Buffer, program: Body) -> bool:
    def stores(branch: Body) -> bool:
        return any(isinstance(stmt, Store) and stmt.buffer is buffer for stmt in walk(branch))

    return any(isinstance(stmt, If) and stores(stmt.body) and stores(stmt.orelse) for stmt in walk(program))
