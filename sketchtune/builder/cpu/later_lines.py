"""The cache lines that an iteration of an innermost loop will touch later, where the hardware cannot foresee them.

    for k in range(40):                          for k in range(40):
        Y[b, :] += W[I[b * 40 + k], :]    ->         prefetch W[I[min(b * 40 + k + 8, last)], :]
                                                     Y[b, :] += W[I[b * 40 + k], :]

A prefetch never faults, but the load of its index could, so that is kept within its buffer.
"""

from collections.abc import Iterable
from itertools import islice, product
from math import prod

from sketchtune.analysis.access import Access
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.target.abi import ALIGNMENT

MAX_LINES = 32  # in an iteration; a core can wait for no more at once


def later_lines(found: Iterable[Access], var: Var, distance: int) -> list[tuple[Buffer, Index]]:
    """The byte offsets of the lines that these accesses of one iteration touch once `var` is `distance` further on."""
    lines = dict[tuple[Buffer, Index], None]()
    for access in found:
        offset, within = access.indices[0] * access.buffer.itemsize, {0}
        for inner in (inner for inner in access.loops if offset.coefficient(inner)):
            within = {at + offset.coefficient(inner) * value for at in within for value in range(inner.extent)}
        if is_gathered(access, var) and max(within):  # a row may start anywhere in a line
            within.add(max(within) + ALIGNMENT - 1)
        start = Index(offset.const, tuple(term for term in offset.terms if term[0] not in access.loops))
        hidden = [inner for inner in access.loops if inner in start.vars]
        for values in islice(product(*(range(inner.extent) for inner in hidden)), MAX_LINES):
            row = _Unchecked({var: var.index + distance} | dict(zip(hidden, map(Index, values)))).index(start)
            lines |= {(access.buffer, row + n * ALIGNMENT): None for n in sorted({at // ALIGNMENT for at in within})}
    return list(lines)[:MAX_LINES]


def is_gathered(access: Access, var: Var) -> bool:
    """Whether each iteration of a loop loads another index for an access, be that a read or a write."""
    return any(atom.vars >= {MEMORY, var} for atom, _ in access.indices[0].terms)


class _Unchecked(Rewrite):
    """An index that is only prefetched needs no check, and must not report one."""

    def __init__(self, values: dict[Var, Index]) -> None:
        super().__init__(values, on_load=_clamped)

    def expr(self, expr: Expr) -> Expr:
        return self.expr(expr.args[0]) if isinstance(expr, Op) and expr.name == ops.CHECK else super().expr(expr)


def _clamped(load: Load) -> Expr:
    last = prod(load.buffer.shape) - 1
    return Load(load.buffer, (ops.index(ops.op("max", ops.op("min", load.indices[0], last), 0)),))
