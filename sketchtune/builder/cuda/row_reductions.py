"""Reduce the rows of a fragment. Each lane reduces its own elements, and the four lanes of a row then exchange those.

    for i, j in grid(16, 64):               partial = 0
        R[i] += S[i, j]             ->      for each of the lane's elements: partial[row] += S[element]
                                            partial += partial of lane ^ 1, then of lane ^ 2
                                            R += partial

All four lanes end with the same bits, since each step adds the same two numbers on both sides.
"""

from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import unrolled
from sketchtune.builder.cuda.fragments import LANES_PER_LINE
from sketchtune.ir import ops
from sketchtune.ir.edits import scope
from sketchtune.ir.expr import Buffer, Extern, Load
from sketchtune.ir.index import Index, Var, value_of
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, Store


def reduced_across_lanes(own_terms: Body, result: Buffer, operator: str) -> Body:
    """Complete a nest that reduces only a lane's own elements into the registers `result`."""
    partial = replace(result, name=f"{result.name}_partial")
    own_terms = Rewrite(buffers={result: partial}).body(own_terms)
    starting, joining = ([Var("row", extent) for extent in partial.shape] for _ in range(2))
    start = Store(partial, tuple(map(value_of, starting)), stage.identity(operator, partial.dtype))
    row = tuple(map(value_of, joining))
    own, other = Load(partial, row), Load(Buffer("other", (), partial.dtype, "local"), ())
    steps: list[Store] = []
    for bit in range(LANES_PER_LINE.bit_length() - 1):
        steps.append(Store(other.buffer, (), Extern(ptx.SHUFFLE_XOR, (own, Index(1 << bit)), own.dtype)))
        steps.append(Store(partial, row, ops.op(operator, own, other)))
    steps.append(Store(result, row, ops.op(operator, Load(result, row), own)))
    return scope([partial, other.buffer], (*unrolled(starting, (start,)), *own_terms, *unrolled(joining, tuple(steps))))
