"""Primitives that take an offset out of an integer product's factor, and correct the init by the other's sums.

Integers wrap, so the result is the same even where a sum overflows.
"""

from dataclasses import replace

from sketchtune.analysis import quantised
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Definition, Store
from sketchtune.schedule.primitives import packing
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind

OTHER_SIGN = {"int8": "uint8", "uint8": "int8"}


def shift_factor(at: Cursor, position: int) -> tuple[Block, Block]:
    """Y[i, j] = 0                               S[j] = sum over k of B[k, j]
    Y[i, j] += A[i, k] * B[k, j]          ->     Y[i, j] = -128 * S[j]
                                                 Y[i, j] += uint8(A[i, k] + 128) * B[k, j]

    A uint8 moves down to an int8 likewise. This is for instructions that take one factor of each kind.
    """  # fmt: skip
    store, _, factors = packing.sum_of_products(at)
    wide = store.buffer.dtype
    if position not in (0, 1) or factors[position].dtype not in OTHER_SIGN or wide not in dtypes.INTEGERS:
        types = " and ".join(factor.dtype for factor in factors)
        raise at.refusal(f"multiplies {types}; choose a factor, 0 or 1, that is an int8 or a uint8 in a wider sum")
    factor = factors[position]
    dtype = OTHER_SIGN[factor.dtype]
    shifted = ops.op("bitxor", ops.cast(factor, dtype), ops.const(128, dtype))
    offset = dtypes.limits(dtype)[0] - dtypes.limits(factor.dtype)[0]
    return _without_offset(at, position, shifted, ops.const(offset, wide))


def factor_zero_point(at: Cursor, position: int) -> tuple[Block, Block]:
    """Y[i, j] = 0                               S[j] = sum over k of B[k, j]
    Y[i, j] += (A[i, k] - Z[i]) * B[k, j]  ->    Y[i, j] = -Z[i] * S[j]
                                                 Y[i, j] += A[i, k] * B[k, j]
    """  # fmt: skip
    store, _, factors = packing.sum_of_products(at)
    reducing = [axis.var for axis in at.definition.axes if axis.reduce]
    found = quantised.centred(factors[position], reducing) if position in (0, 1) else None
    if found is None or store.buffer.dtype not in dtypes.INTEGERS:
        raise at.refusal("has no such factor; choose 0 or 1 for a byte less a zero point, in a sum of integers")
    return _without_offset(at, position, found[0], ops.cast(found[1], store.buffer.dtype))


def _without_offset(at: Cursor, position: int, level: Expr, offset: Expr) -> tuple[Block, Block]:
    """Put `level` in the place of a factor that is `level - offset`."""
    store, start, factors = packing.sum_of_products(at)
    definition, wide = at.definition, store.buffer.dtype
    other = ops.cast(factors[1 - position], wide)
    axes = [axis for axis in definition.axes if axis.reduce or axis.var in ops.variables(other)]
    twins = {axis.var: Axis(Var(axis.var.name, axis.var.extent), axis.reduce) for axis in axes}
    spatial = [axis.var for axis in axes if not axis.reduce]
    sums = Buffer(f"{store.buffer.name}_offset", tuple(var.extent for var in spatial), wide)
    total, rename = Load(sums, tuple(var.index for var in spatial)), Rewrite({v: t.var.index for v, t in twins.items()})
    body, init = ((Store(sums, total.indices, value),) for value in (ops.op("add", total, other), ops.const(0, wide)))
    nest, summing = packing.in_new_loops(
        Definition(sums.name, tuple(twins.values()), rename.body(body), rename.body(init))
    )

    operands = [ops.cast(level, wide), other][:: -1 if position else 1]
    update = ops.op("add", Load(store.buffer, store.indices), ops.op("mul", *operands))
    corrected = ops.op("sub", start, ops.op("mul", total, offset))
    root = at.redefine(
        replace(definition, body=(replace(store, value=update),), init=(replace(store, value=corrected),))
    )
    anchor = refind(root, at).nest
    return reallocate(refind(anchor.replace(nest, anchor.path[-1]), at.scope), add=(sums,)), summing
