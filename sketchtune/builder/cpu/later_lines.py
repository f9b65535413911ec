"""The cache lines that a loop with a prefetch distance will read so many iterations later.

    for k in range(40):                          for k in range(40):
        Y[b, :] += W[I[b * 40 + k], :]    ->         prefetch W[I[min(b * 40 + k + 8, last)], :]
                                                     Y[b, :] += W[I[b * 40 + k], :]

Hardware follows neither a gather nor rows that lie far apart. A prefetch never faults, but the load of its index could,
so that is kept within its buffer.
"""

from itertools import product
from math import prod

from sketchtune.builder.tree import loops_in
from sketchtune.builder.workspace import ALIGNMENT, byte_size
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import PREFETCH_DISTANCE
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import For
from sketchtune.target import Target

MAX_LINES = 32  # in an iteration; a core can wait for no more at once


def later_lines(loop: For, target: Target) -> list[tuple[Buffer, Index]]:
    """Their byte offsets, in the buffers that L2 cannot hold."""
    inner = list(dict.fromkeys(each.var for each in loops_in(loop.body)))
    later, lines = {loop.var: loop.var.index + loop.attrs[PREFETCH_DISTANCE]}, dict[tuple[Buffer, Index], None]()
    for load in dict.fromkeys(expr for expr in all_expressions(loop.body) if isinstance(expr, Load)):
        offset = load.indices[0] * dtypes.itemsize(load.dtype)
        is_gather = any(atom.vars >= {MEMORY, loop.var} for atom, _ in offset.terms)
        if byte_size(load.buffer) <= target.l2_bytes or not (
            is_gather or abs(offset.coefficient(loop.var)) >= ALIGNMENT
        ):
            continue
        within = {0}
        for var in (var for var in inner if offset.coefficient(var)):
            within = {at + offset.coefficient(var) * value for at in within for value in range(var.extent)}
        within |= {max(within) + ALIGNMENT - 1} if is_gather else set()  # a row may start anywhere in a line
        start = Index(offset.const, tuple(term for term in offset.terms if term[0] not in inner))
        hidden = [var for var in inner if var in start.vars]
        for _, values in zip(range(MAX_LINES), product(*(range(var.extent) for var in hidden))):
            row = _Unchecked(later | {var: ZERO + value for var, value in zip(hidden, values)}).index(start)
            lines |= dict.fromkeys(
                (load.buffer, row + n * ALIGNMENT) for n in sorted({at // ALIGNMENT for at in within})
            )
    return list(lines)[:MAX_LINES]


class _Unchecked(Rewrite):
    """An index that is only prefetched needs no check, and must not report one."""

    def __init__(self, values: dict[Var, Index]) -> None:
        super().__init__(values, on_load=_clamped)

    def expr(self, expr: Expr) -> Expr:
        return self.expr(expr.args[0]) if isinstance(expr, Op) and expr.name == ops.CHECK else super().expr(expr)


def _clamped(load: Load) -> Expr:
    last = prod(load.buffer.shape) - 1
    return Load(load.buffer, (ops.index(ops.op("max", ops.op("min", load.indices[0], last), 0)),))
