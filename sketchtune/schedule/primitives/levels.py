"""Primitives that keep quantised numbers as their levels: in a product, in its padding, and packed in memory."""

from dataclasses import replace
from functools import reduce

from sketchtune.analysis import quantised, stage
from sketchtune.analysis.access import accesses, reads
from sketchtune.analysis.dataflow import dataflow
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.index import ZERO, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Axis, Block, Definition, Store
from sketchtune.schedule.primitives import finding, moving
from sketchtune.schedule.primitives.axes import plain_guard
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind
from sketchtune.schedule.primitives.packing import in_new_loops


def factor_scales(at: Cursor) -> tuple[Block, Block]:
    """for j, b, k:                                             for j, b, k: P[j, b] += A[b, k] * B[j, b, k]
        Y[j] += (A[b, k] * s) * (B[j, b, k] * T[j, b])    ->    for j, b: Y[j] += P[j, b] * (s * T[j, b])

    The scales are multiplied first, since their product is no larger than any term but 0. A sum of 0 takes the term at
    levels of 0 instead, which is NaN for a scale that is not finite, and 0 even if their product overflows.

    Returns the new root, and the block of the integer sums.
    """  # fmt: skip
    definition, store = at.definition, stage.sole_store(at.definition)
    found = None if plain_guard(at) or definition.allocs else quantised.scaled_product(definition)
    if not (found and store and len(definition.init) == 1 and isinstance(init := definition.init[0], Store)):
        raise at.refusal("is no whole sum of products of two levels and their scales, or an int32 might not hold it")
    outer = [axis for axis in definition.axes if axis.var not in found.inner]
    sums = Buffer(f"{store.buffer.name}_levels", tuple(axis.var.extent for axis in outer), quantised.SUMS)
    total = Load(sums, tuple(axis.var.index for axis in outer))
    axes = [*(Axis(axis.var) for axis in outer), *(Axis(var, True) for var in found.inner)]
    update = Store(sums, total.indices, ops.op("add", total, ops.op("mul", *found.levels)))
    product = new_stage(sums.name, axes, update, replace(update, value=ops.const(0, sums.dtype)))

    dtype, start = store.buffer.dtype, Rewrite(dict.fromkeys(found.inner, ZERO)).expr(init.value)
    scale = ops.op("select", ops.op("eq", total, 0), found.zero, found.unit)
    term = ops.cast(total, dtype) if found.unit == Const(1.0, dtype) else ops.op("mul", ops.cast(total, dtype), scale)
    if any(axis.reduce for axis in outer):
        value, inits = ops.op("add", Load(store.buffer, store.indices), term), [replace(init, value=start)]
    else:
        value, inits = term if start == ops.const(0, dtype) else ops.op("add", start, term), []
    scaling = replace(definition, axes=tuple(outer), body=(replace(store, value=value),), init=tuple(inits))
    return _preceded(at, product, replace(scaling, read_order=()))


def pad_levels(at: Cursor) -> Block:
    """P[i] = (X[i - 1] - z) * s if i > 0 else 0          P[i] = X[i - 1] if i > 0 else z
    ... P[j] ...                                    ->    ... (P[j] - z) * s ...
    """  # fmt: skip
    definition, store, axes = at.definition, stage.sole_store(at.definition), [x.var for x in at.definition.axes]
    match store:
        case Store(old, indices, Op("if_then_else", (inside, real, Const(0)))) if not plain_guard(at):
            found = quantised.padded_level(real, ops.variables(inside))
        case _:
            raise at.refusal("does not pad with zeros")
    if found is None or [index.atom for index in indices] != axes or old.shape != tuple(var.extent for var in axes):
        raise at.refusal("pads no levels whose type holds their zero point, and whose scale is the same in the padding")
    flow, (level, zero_point) = dataflow(at.scope.definition), found
    moving.require_intermediate(at, flow)
    later = at.scope.definition.body[at.scope.definition.body.index(at.nest.path[-1]) + 1 :]
    if any(access.write and access.buffer in (old, *ops.loaded(real)) for access in accesses(later)):
        raise at.refusal("reads or writes a buffer that a later block changes")
    new, root = replace(old, dtype=level.dtype), at.root
    value = _Replacing(level, Load(new, indices)).expr(real)

    def dequantised(load: Load) -> Expr:
        return Rewrite(dict(zip(axes, load.indices))).expr(value) if load.buffer is old else load

    for reader in finding.consumers(at):
        changed = Rewrite(on_load=dequantised).definition(reader.definition)
        root = refind(root, reader).redefine(replace(changed, read_order=()))
    padded = Store(new, indices, ops.op("if_then_else", inside, level, zero_point))
    root = refind(root, at).redefine(replace(definition, body=(padded,), read_order=()))
    return reallocate(refind(root, at.scope), add=(new,), drop=(old,))


def pack_bits(at: Cursor, read: int, position: int, dtype: str, run: int) -> tuple[Block, Block]:
    """for j, k:                         for j, w: P[j, w] = level(j, 2 * w) | level(j, 2 * w + 1) << 4
        ... level(j, k) ...       ->     for j, k: ... P[j, k // 2] >> k % 2 * 4 & 15 ...

    The same field of `run` neighbouring words holds neighbours along the axis. Returns the root and the new block.
    """  # fmt: skip
    definition, store, sources = at.definition, stage.sole_store(at.definition), reads(at.definition)
    if plain_guard(at) or not store or read not in range(len(sources)) or position not in range(len(definition.axes)):
        raise at.refusal("must be one store without a guard; give the positions of one of its reads and of an axis")
    level, along = quantised.narrowest_level(store.value, sources[read]), definition.axes[position].var
    if level is None or sources[read] is store.buffer or along not in ops.variables(level):
        raise at.refusal(f"makes no integer of at most 8 bits of {sources[read].name} alone, along {along.name}")
    if dtype not in dtypes.INTEGERS or dtypes.bits(dtype) > 32 or run < 1:
        raise at.refusal(f"needs an integer type of at most 32 bits and a run of at least 1, not {dtype!r} and {run}")
    bits, (least, _) = quantised.field_bits(level), ops.value_range(level)
    span = run * (count := dtypes.bits(dtype) // bits)

    used = [axis.var for axis in definition.axes if axis.var in ops.variables(level)]
    word = Var(along.name, -(-along.extent // span) * run)
    axes = [word if var is along else var for var in used]
    words = Buffer(f"{sources[read].name}_bits", tuple(var.extent for var in axes), dtype)

    def field(number: int) -> Expr:
        place = word.index // run * span + number * run + word.index % run
        value = _plus(ops.cast(Rewrite({along: place}).expr(level), "int32"), -least)
        return ops.op("shl", ops.op("if_then_else", ops.op("lt", place, along.extent), value, 0), number * bits)

    whole = reduce(lambda a, b: ops.op("bitor", a, b), map(field, range(count)))
    store_word = Store(words, tuple(var.index for var in axes), ops.cast(whole, dtype))
    packing = new_stage(words.name, list(map(Axis, axes)), store_word)

    place = along.index // span * run + along.index % run
    loaded = Load(words, tuple(place if var is along else var.index for var in used))
    shifted = ops.op("shr", loaded, ops.cast(along.index // run % count * bits, dtype))
    unpacked = ops.op("bitand", shifted, ops.const((1 << bits) - 1, dtype))
    body = _Replacing(level, unpacked, least).body(definition.body)
    return _preceded(at, packing, replace(definition, body=body, read_order=()))


class _Replacing(Rewrite):
    """Puts `new + offset` in the place of an equal integer, and computes it in the type that this is converted to."""

    def __init__(self, old: Expr, new: Expr, offset: int = 0) -> None:
        super().__init__(on_load=lambda load: load)
        self.old, self.new, self.offset = quantised.uncast(old), new, offset

    def expr(self, expr: Expr) -> Expr:
        if quantised.uncast(expr) == self.old:
            return _plus(ops.cast(self.new, expr.dtype), self.offset)
        match expr:
            case Op("cast", (level,), dtype) if dtypes.is_float(dtype) and quantised.uncast(level) == self.old:
                return ops.cast(_plus(ops.cast(self.new, "int32"), self.offset), dtype)
        return super().expr(expr)


def _plus(value: Expr, number: int) -> Expr:
    return ops.op("add", value, ops.const(number, value.dtype)) if number else value


def new_stage(name: str, axes: list[Axis], body: Store, *init: Store) -> Definition:
    """Return a block with variables of its own in the place of these axes."""
    twins = [replace(axis, var=Var(axis.var.name, axis.var.extent)) for axis in axes]
    rename = Rewrite({axis.var: twin.var.index for axis, twin in zip(axes, twins)})
    return Definition(name, tuple(twins), rename.body((body,)), rename.body(init))


def _preceded(at: Cursor, first: Definition, second: Definition) -> tuple[Block, Block]:
    """Replace a stage by a new one and its own new definition. Return the root, and the new stage."""
    (nest, block), (store,) = in_new_loops(first), first.body
    assert isinstance(store, Store)
    root = at.nest.replace(nest, in_new_loops(second)[0])
    return reallocate(refind(root, at.scope), add=(store.buffer,)), block
