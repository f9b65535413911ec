"""Primitives that give any sum of products the form of a matrix product, on padded copies of its operands."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from sketchtune.analysis import products, stage
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Var, unravel
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import size_of
from sketchtune.ir.stmt import Axis, Block, Definition, Stmt, Store, nest
from sketchtune.schedule.primitives import moving
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind


class Group(NamedTuple):
    members: list[Var]  # the axes of the old block that are fused
    axis: Axis  # the padded axis of the new block

    @property
    def extent(self) -> int:
        """Its length without the padding. That of a single member may be symbolic."""
        return self.members[0].extent if len(self.members) == 1 else prod(var.extent for var in self.members)

    def values(self, position: Var) -> dict[Var, Index]:
        long = [var for var in self.members if var.extent > 1]
        digits = unravel(position.index, tuple(var.extent for var in long))
        return dict.fromkeys(self.members, ZERO) | dict(zip(long, digits))


def pack_operands(
    at: Cursor,
    groups: Sequence[Sequence[int]],
    multiples: Sequence[int],
    layouts: Sequence[Sequence[int]] | None,
    types: Sequence[str] | None,
) -> tuple[Block, list[Block]]:
    """for h, w, n, k in grid(3, 5, 8, 8):       for m, k in grid(16, 8): X[m, k] = A[m // 5, m % 5, k] if m < 15 else 0
        C[h, w, n] += A[h, w, k] * B[k, n]  ->   for k, n in grid(8, 8): Y[k, n] = B[k, n]
                                                 for m, n, k in grid(16, 8, 8): Z[m, n] += X[m, k] * Y[k, n]
                                                 for m, n in grid(15, 8): C[m // 5, m % 5, n] = Z[m, n]

    Padded terms are 0 on both sides, and padded sums are dropped, so an infinity or a NaN reaches nothing new.
    """  # fmt: skip
    store, start, factors = sum_of_products(at)
    definition, output = at.definition, Load(store.buffer, store.indices)
    fused = _fused(at, groups, multiples)
    kept = [axis for axis in definition.axes if not any(axis.var in group.members for group in fused)]
    *sides, own = _layouts(at, fused, (*factors, output), layouts)
    if any(g.axis.reduce and g.extent < g.axis.var.extent and not all(g in side for side in sides) for g in fused):
        raise at.refusal(
            "pads a reduction axis that only one factor uses, so zeros could meet an infinity; do not pad it"
        )
    types = [factor.dtype for factor in factors] if types is None else types
    for factor, dtype in zip(factors, types, strict=True):
        if dtype not in dtypes.DTYPES or not (products.can_hold(dtype, factor) and dtypes.holds(output.dtype, dtype)):
            raise at.refusal(f"multiplies {factor.dtype} as {output.dtype}; give a type between the two, not {dtype!r}")
    copies, loads = zip(*(copy_in(*each, kept) for each in zip(factors, types, sides)))

    spatial = [axis.var for axis in kept if not axis.reduce]
    shape = [*spatial, *(group.axis.var for group in own)]
    sums = Buffer(f"{store.buffer.name}_pack", tuple(var.extent for var in shape), output.dtype)
    total = Load(sums, tuple(var.index for var in shape))
    product = ops.op("mul", *(ops.cast(load, output.dtype) for load in loads))
    is_constant = isinstance(start, Const)
    packed = replace(
        definition,
        axes=(*kept, *(group.axis for group in fused)),
        body=(Store(sums, total.indices, ops.op("add", total, product)),),
        init=(Store(sums, total.indices, start if is_constant else ops.const(0, sums.dtype)),),
        read_order=(),
    )
    out = copy_out(store, None if is_constant else start, sums, spatial, own)
    nests, blocks = zip(*map(in_new_loops, (*copies, packed, out)))
    root = reallocate(refind(at.nest.replace(*nests), at.scope), add=(*(load.buffer for load in loads), sums))
    return root, [blocks[0], blocks[1], blocks[3]]


def sum_of_products(at: Cursor) -> tuple[Store, Expr, tuple[Expr, Expr]]:
    """Return a product's store, initial value and factors. Refuse any other block, or one that cannot get new loops."""
    definition = at.definition
    moving.movable(at)
    store = stage.sole_store(definition)
    match definition.init, products.factors(store):
        case (Store(value=start),), (a, b) if store and stage.is_reduction(definition) and not definition.allocs:
            if len(at.nest.path) != len(at.scope.path) + 1 or stage.domain(at.block, [x.var for x in at.loops]) != ():
                raise at.refusal("shares its loops, or runs on a part of its axes; do this before placing other blocks")
            return store, Rewrite({x.var: ZERO for x in definition.axes if x.reduce}).expr(start), (a, b)
    raise at.refusal("is not a sum of products, `x = x + a * b` after an init of one store")


def _fused(at: Cursor, groups: Sequence[Sequence[int]], multiples: Sequence[int]) -> list[Group]:
    axes, listed = at.definition.axes, [position for group in groups for position in group]
    if len(set(listed)) < len(listed) or not set(listed) <= set(range(len(axes))):
        raise at.refusal(f"has the axes 0 to {len(axes) - 1}; put each in one group at most, not {groups}")
    if len(multiples) != len(groups) or min(multiples, default=1) < 1:
        raise at.refusal(f"needs a multiple of at least 1 for each of its {len(groups)} groups, not {multiples}")
    fused = []
    for group, multiple in zip(groups, multiples):
        members, kinds = [axes[position].var for position in group], {axes[position].reduce for position in group}
        if len(kinds) > 1:
            raise at.refusal(f"has both spatial and reduction axes in the group {group}; part them")
        padded = -(-prod(var.extent for var in members) // multiple) * multiple
        fused.append(Group(members, Axis(Var("_".join(var.name for var in members) or "v", padded), any(kinds))))
    return fused


def _layouts(
    at: Cursor, fused: list[Group], users: Sequence[Expr], given: Sequence[Sequence[int]] | None
) -> list[list[Group]]:
    """For each packed buffer, list the groups of its last dimensions. A factor has an empty group only if given one."""
    empty = {number for number, group in enumerate(fused) if not group.members}
    free = empty | {number for number, group in enumerate(fused) if group.extent == 1}
    used = [[n for n, g in enumerate(fused) if not ops.variables(user).isdisjoint(g.members)] for user in users]
    used[-1] = [number for number, group in enumerate(fused) if not group.axis.reduce]
    if given is None:
        return [[fused[number] for number in layout] for layout in used]
    if len(given) != len(users) or any(len(set(layout)) < len(layout) for layout in given):
        raise at.refusal("needs three layouts, for its two factors and its output, each with a group at most once")
    needed, allowed = [set(own) - free for own in used], [set(own) | free for own in used]
    needed[-1] = allowed[-1] = set(used[-1])
    for layout, own, least, most in zip(given, used, needed, allowed):
        if not least <= set(layout) <= most:
            raise at.refusal(f"has an operand with the groups {own}, so its layout must list those, not {layout}")
    return [[fused[number] for number in layout] for layout in given]


def copy_in(
    factor: Expr, dtype: str, groups: list[Group], kept: Sequence[Axis], suffix: str = "pack"
) -> tuple[Definition, Load]:
    """Return the stage that packs a factor, and the load that replaces the factor in the new block.

    A dimension that only kept axes index stays as it is, so that a window which slides along it is not copied twice.
    """
    dims: list[tuple[Var, Index]] = []  # an axis of the copy, and where the block reads along it
    name, plain = "factor", {axis.var for axis in kept}
    if isinstance(factor, Load):
        name, indices = factor.buffer.name, list(factor.indices)
        for dim, (index, extent) in enumerate(zip(factor.indices, factor.buffer.shape)):
            if index.terms and index.vars <= plain and MEMORY not in index.vars and index.lo == 0:
                dims.append((var := Var(f"v{dim}", min(index.hi + 1, extent)), index))
                indices[dim] = var.index
        factor = Load(factor.buffer, tuple(indices))
    used = ops.variables(factor)
    values = {var: ZERO for var in used if var.extent == 1 and var is not MEMORY}
    for var in (axis.var for axis in kept if axis.var in used):
        dims.append((twin := Var(var.name, var.extent), var.index))
        values[var] = twin.index
    inside = []
    for group in groups:
        dims.append((twin := Var(group.axis.var.name, group.axis.var.extent), group.axis.var.index))
        values |= group.values(twin)
        if size_of(twin.extent) != size_of(group.extent):
            inside.append(ops.op("lt", twin.index, size_of(group.extent)))
    buffer = Buffer(f"{name}_{suffix}", tuple(var.extent for var, _ in dims), dtype)
    value = ops.op("if_then_else", ops.all_of(inside), Rewrite(values).expr(factor), ops.const(0, factor.dtype))
    store = Store(buffer, tuple(var.index for var, _ in dims), ops.cast(value, dtype))
    copy = Definition(buffer.name, tuple(Axis(var) for var, _ in dims), (store,))
    return copy, Load(buffer, tuple(index for _, index in dims))


def copy_out(old: Store, start: Expr | None, sums: Buffer, kept: Sequence[Var], groups: list[Group]) -> Definition:
    """Make the stage that unpacks the sums. It skips the padding, so an init that loads is added here, in bounds."""
    axes = [Var(var.name, var.extent) for var in kept] + [Var(group.axis.var.name, group.extent) for group in groups]
    values = {var: twin.index for var, twin in zip(kept, axes)}
    for group, twin in zip(groups, axes[len(kept) :]):
        values |= group.values(twin)
    total = Load(sums, tuple(var.index for var in axes))
    store = Rewrite(values).stmt(Store(old.buffer, old.indices, ops.op("add", start, total) if start else total))
    return Definition(f"{old.buffer.name}_unpack", tuple(map(Axis, axes)), (store,))


def in_new_loops(definition: Definition, guard: tuple[Expr, ...] = ()) -> tuple[Stmt, Block]:
    """Put a block under a new loop for each axis, and return the nest and the block. The guard is over the axes."""
    loops = {axis.var: Var(f"ax{number}", axis.var.extent) for number, axis in enumerate(definition.axes)}
    values = {var: loop.index for var, loop in loops.items()}
    block = Block(definition, tuple(values.values()), Rewrite(values).guard(guard))
    return nest(list(loops.values()), (block,))[0], block
