"""Primitives that make the iterations of a scatter independent: by private bins, or by an owner for each bin."""

from collections.abc import Sequence
from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access
from sketchtune.analysis.dependence import conflicting, written_in
from sketchtune.analysis.region import touched
from sketchtune.analysis.scatters import label_of, scattered, update_operator
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, redirect
from sketchtune.ir.expr import Buffer, Expr, Load, Region
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.stmt import Axis, Block, Body, Definition, For, Stmt, Store, nest, walk, with_loops
from sketchtune.ir.trips import LONGEST_BOUND
from sketchtune.schedule.primitives.cursor import Cursor, reallocate, refind


def privatize(at: Cursor) -> tuple[Block, list[Block]]:
    """for p, i in grid(2, 512):         for p in range(2):
        H[X[p * 512 + i]] += 1    ->      for b in range(256): H_1[p, b] = 0
                                          for i in range(512): H_1[p, X[p * 512 + i]] += 1
                                      for b, p in grid(256, 2): H[b] += H_1[p, b]

    The bins last as long as the serial loops that hold nothing but this one. If there are any, the bins are cleared
    before those. Returns the blocks that clear and that merge, in turn for each buffer.
    """  # fmt: skip
    loop, top = at.loop, at
    while isinstance(above := top.path[-2], For) and len(above.body) == 1 and above.kind == "serial":
        top = top.at(above)
    buffers = scattered(top.loop)
    if not buffers or not loop.extent:
        raise at.refusal("stores at no loaded index; for a reduction, use rfactor")
    if loop.extent > LONGEST_BOUND:
        raise at.refusal("has too many iterations for each to have its own bins; split it, and choose the short part")
    if stage.multiplies_floats(top.loop.body):
        raise at.refusal(
            "keeps a running product of floats, a part of which could overflow; partition_scatter keeps their order"
        )
    # A plain reduction beside the scatter, such as the total of a histogram's weights, is one more bin.
    buffers |= {
        buffer: found
        for buffer, found in written_in(top.loop).items()
        if update_operator(top.loop, buffer) and conflicting(found, [loop.var])
    }
    # A copy has its buffer's name, since the error for an index that is out of range names the buffer.
    copies = {buffer: Buffer(buffer.name, (loop.extent, *buffer.shape), buffer.dtype) for buffer in buffers}
    clears, merges = list[Stmt](), list[Stmt]()
    for buffer, found in buffers.items():
        if (operator := update_operator(top.loop, buffer)) is None:
            raise at.refusal(
                f"does more to {buffer.name} than `x = x op term` for one of +, min, max, and, or, xor, "
                "or * of integers; partition_scatter keeps the order of its updates"
            )
        clears += _clear(copies[buffer], found, operator, loop.var if top is at else None)
        merges += _merge(copies[buffer], found, operator)

    def in_copy(element: Load) -> Load:
        copy = copies.get(element.buffer)
        return Load(copy, (loop.var.index, *element.indices)) if copy else element

    body = redirect(in_copy).body(loop.body)
    root = at.replace(replace(loop, body=(*clears, *body) if top is at else body))
    top = refind(root, top)
    root = top.replace(*(clears if top.loop.var is not loop.var else ()), top.loop, *merges)
    made = [next(s for s in walk((own,)) if isinstance(s, Block)) for pair in zip(clears, merges) for own in pair]
    return reallocate(refind(root, at.scope), add=tuple(copies.values())), made


def _clear(copy: Buffer, found: Sequence[Access], operator: str, part: Var | None) -> Body:
    """Make the nest that fills a copy with the identity: the bins of one `part`, or of all."""
    parts = Var("part", copy.shape[0])
    axes, loops, bindings, guard = _over(touched(found, set()))
    own = Var("v_part", parts.extent)
    store = Store(copy, tuple(var.index for var in (own, *axes)), stage.identity(operator, copy.dtype))
    definition = Definition(f"{copy.name}_clear", tuple(map(Axis, (own, *axes))), (store,))
    return nest(loops if part else [parts, *loops], (Block(definition, ((part or parts).index, *bindings), guard),))


def _merge(copy: Buffer, found: Sequence[Access], operator: str) -> Body:
    part, own = Var("part", copy.shape[0]), Var("v_part", copy.shape[0])
    axes, loops, bindings, guard = _over(touched(found, set()))
    total = Load(found[0].buffer, tuple(var.index for var in axes))
    store = Store(total.buffer, total.indices, ops.op(operator, total, Load(copy, (own.index, *total.indices))))
    definition = Definition(f"{copy.name}_merge", (*map(Axis, axes), Axis(own, True)), (store,))
    return nest([*loops, part], (Block(definition, (*bindings, part.index), guard),))


def _over(region: Region) -> tuple[list[Var], list[Var], list[Index], tuple[Expr, ...]]:
    """Return the axes, loops, bindings and guard of a block that goes over the part of a region inside its buffer."""
    axes = [Var(f"v_bin{dim}", extent) for dim, extent in enumerate(region.buffer.shape)]
    loops = [Var(f"bin{dim}", size) for dim, size in enumerate(region.sizes)]
    bindings = [start + loop.index for start, loop in zip(region.starts, loops)]
    inside = [ops.op("and", ops.op("ge", at, 0), ops.op("lt", at, axis.extent)) for at, axis in zip(bindings, axes)]
    return axes, loops, bindings, ops.conjuncts(ops.all_of(inside))


def partition_scatter(at: Cursor, parts: int) -> tuple[Block, Var]:
    """for i, j in grid(512, 64):            for owner, i in grid(2, 512):
        Y[L[i], j] += X[i, j]         ->      if L[i] // 50 == owner:
                                                  for j in range(64): Y[L[i], j] += X[i, j]

    Each element gets its updates in their old order. A label that is out of range goes to the first or the last owner,
    whose access reports it.
    """  # fmt: skip
    label = label_of(at.loop)
    if label is None:
        raise at.refusal(
            "has no one loaded index that picks a part of each buffer that it writes, and that can be loaded under any "
            "condition; try privatize"
        )
    if parts < 1 or not label.extent:
        raise at.refusal(f"writes {label.extent} bins, which cannot be shared between {parts} owners")
    size = -(-label.extent // parts)
    owner = Var("owner", -(-label.extent // size))

    def in_own_part(element: Load) -> Load:
        """The clamp changes no index. It shows dependence analysis that two owners never meet."""
        if (dim := label.dims.get(element.buffer)) is None:
            return element
        start, checked = owner.index * size, ops.index(ops.op("in_range", element.indices[dim], label.extent))
        own = start + ops.clamped(checked - start, size)
        return Load(element.buffer, (*element.indices[:dim], own, *element.indices[dim + 1 :]))

    band, inner = [at.loop], {stmt.var for stmt in walk((at.loop,)) if isinstance(stmt, For)}
    while needed := inner.intersection(label.value.vars).difference([MEMORY], [loop.var for loop in band]):
        match band[-1].body:
            case (For() as only,):
                band.append(only)
            case _:
                raise at.refusal(f"holds more than the loops down to {needed.pop().name}, on which its label depends")
    is_own = ops.op("eq", ops.clamped(label.value // size, owner.extent), owner.index)
    body = with_loops(band, branch([is_own], redirect(in_own_part).body(band[-1].body)))
    return at.replace(For(owner, body)), owner
