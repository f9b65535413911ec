"""The stores of a scheduled program, each with its loops and accesses: the units that features describe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from sketchtune.analysis.access import Access, accesses
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.dependence import shared_loops
from sketchtune.analysis.flops import operations
from sketchtune.ir.annotations import UNLIKELY, UNROLL_PRAGMA
from sketchtune.ir.index import Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, For, Stmt, Store, substatements, walk
from sketchtune.language.func import PrimFunc


@dataclass(frozen=True, slots=True)
class PlacedStore:
    """A block with no loops inside, or a bare store."""

    stmt: Stmt
    nest: Stmt  # the statement at the top of the program that holds it
    loops: tuple[For, ...]  # from the innermost, without those of one iteration
    accesses: list[Access]  # distinct ones, a write first
    allocated_at: list[int]  # for each access: within how many of the loops its buffer lives
    operations: list[str]
    auto_unroll: int

    @property
    def instances(self) -> int:
        return prod(loop.extent for loop in self.loops)

    @property
    def vars(self) -> list[Var]:
        return [loop.var for loop in self.loops]


def stores(func: PrimFunc) -> Iterator[PlacedStore]:
    flow = dataflow(func.root)
    for nest, stmt, around, axes in ((top, *leaf) for top in func.root.body for leaf in _leaves((top,), (), {})):
        found = sorted(accesses((stmt,)), key=lambda access: not access.write)
        if axes:
            bind = Rewrite(axes).indices
            found = [access._replace(indices=bind(access.indices), facts=bind(access.facts)) for access in found]
        if not found or not found[0].write:
            continue
        distinct = list({(access.buffer, access.indices): access for access in reversed(found)}.values())
        distinct.sort(key=found.index)
        # Lowering moves a vector loop inside the loops that it holds.
        inward = sorted(around, key=lambda loop: loop.kind == "vectorized")[::-1]
        loops = tuple(loop for loop in inward if loop.extent != 1)
        allocated_at = []
        for access in distinct:
            everywhere = flow.accesses(access.buffer) if access.buffer not in func.buffers else []
            outer = shared_loops(everywhere) if everywhere else ()
            allocated_at.append(sum(loop.var not in outer for loop in loops))
        names = [name for inner in walk((stmt,)) if isinstance(inner, Store) for name in operations(inner.value)]
        unroll = next((loop.attrs[UNROLL_PRAGMA] for loop in reversed(around) if UNROLL_PRAGMA in loop.attrs), 0)
        yield PlacedStore(stmt, nest, loops, distinct, allocated_at, names, unroll)


def _leaves(
    body: Body, loops: tuple[For, ...], axes: Mapping[Var, Index]
) -> Iterator[tuple[Stmt, tuple[For, ...], Mapping[Var, Index]]]:
    """Each with its loops, and with the values of the axes of the blocks around it, such as a tensorized one."""
    for stmt in body:
        if isinstance(stmt, For):
            if UNLIKELY not in stmt.attrs:
                yield from _leaves(stmt.body, (*loops, stmt), axes)
        elif isinstance(stmt, Store) or (
            isinstance(stmt, Block) and not any(isinstance(s, For) for s in walk((stmt,)))
        ):
            yield stmt, loops, axes
        else:
            own = stmt.axis_values.items() if isinstance(stmt, Block) else ()
            yield from _leaves(substatements(stmt), loops, {**axes, **{v: Rewrite(axes).index(i) for v, i in own}})
