"""Keep floating-point sums accurate under any schedule: add long ones in blocks, and those of half floats in float32.

    for k in range(4096):                   for k0 in range(8):
        for j in vectorized(16):    ->          for j in vectorized(16): block[j] = 0
            Y[j] += X[k, j]                     for k1 in range(512):
                                                    for j in vectorized(16): block[j] += X[k0 * 512 + k1, j]
                                                for j in vectorized(16): Y[j] += block[j]

A chain of additions loses accuracy in proportion to its length. The sum of the blocks is blocked in turn, so the loss
grows with the logarithm. The products in a sum's terms are also marked, as the only ones that may be fused.
"""

from dataclasses import replace
from math import prod

from sketchtune.analysis.stores import nested_stores
from sketchtune.analysis.sums import LONGEST_CHAIN, Sum, sums, term_of
from sketchtune.builder.tree import ever_reached, map_outermost, strip_mine, with_body
from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import INSTRUCTION
from sketchtune.ir.edits import branch, scope
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, For, Stmt, Store
from sketchtune.ir.trips import entry_conditions, has_loaded_trips, is_stop, is_unbounded, trips_of
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

# Terms in a block, and blocks in a block of blocks. With these, a million equal terms lose at most 2.4 in a million.
BLOCK, BLOCKS = 128, 32
# A sum of up to MODERATE terms has so few blocks that they can be longer, which costs a register tile under 1%.
LONG_BLOCK, MODERATE = 512, 8192
MAX_LEVELS = 4  # of a sum whose length is loaded, and whose bound may be endless. They hold four million terms.
SHORTEST_PATH = 32  # trips; a copy of a loop for fewer would seldom be taken
TERMS_PER_BIN = 4  # in a block of a scatter, which pays for clearing and adding all its bins


def block_sums(func: PrimFunc, target: Target) -> PrimFunc:
    partial = _partial_sums(func.root.body)

    def block_length(found: Sum, blocks: dict[Buffer, int]) -> int | None:
        """Return how many terms of a sum to add in one block, or None if it needs no blocks."""
        buffer = found.site.store.buffer
        if any(INSTRUCTION in loop.attrs for loop in found.site.loops):
            return None
        if buffer.dtype in dtypes.HALVES:
            return found.length
        level = _level(found, blocks)
        if level >= MAX_LEVELS and has_loaded_trips(found.loops[:1]):
            return None
        if level:
            longest, length = BLOCKS, BLOCKS
        elif buffer in partial:
            longest, length = BLOCK, BLOCK
        else:
            longest = LONGEST_CHAIN[target.kind if isinstance(found.term, Op) and found.term.name == "mul" else "cpu"]
            length = LONG_BLOCK if found.length <= MODERATE else BLOCK
        length = max(length, TERMS_PER_BIN * prod(var.extent for var in _bins(found, found.reduction).values()))
        return length if found.length > max(longest, length) and buffer not in blocks else None

    def nest(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Block):
            return None
        body: Body = (stmt,)
        blocks: dict[Buffer, int] = {}  # each with its level: 1 for a block of terms, 2 for a block of those
        versioned: set[Var] = set()
        while True:
            found = list(sums(body))
            long = next(((each, length) for each in found if (length := block_length(each, blocks))), None)
            if long is None:
                return _with_products_marked(body, found)
            buffer = long[0].site.store.buffer
            is_half = buffer.dtype in dtypes.HALVES
            if (
                target.kind == "cpu"
                and not is_half
                and not versioned & long[0].reduction
                and not _level(long[0], blocks)
            ):
                versioned |= long[0].reduction
                body = _with_short_path(body, long[0], BLOCK if buffer in partial else LONGEST_CHAIN["cpu"])
                continue
            body, block = _blocked(body, *long, is_whole=is_half)
            blocks |= {} if is_half else {block: _level(long[0], blocks) + 1}

    return with_body(func, map_outermost(func.root.body, nest))


def _level(found: Sum, blocks: dict[Buffer, int]) -> int:
    """The level of the blocks that a sum adds up, or 0 if it adds the program's own terms."""
    return blocks.get(found.term.buffer, 0) if isinstance(found.term, Load) else 0


def _with_short_path(body: Body, found: Sum, longest: int) -> Body:
    """If a sum's length is loaded, copy its loop for when that is too short to need blocks, as most rows are."""
    loop = found.loops[0]
    trips, short = trips_of(loop), Var(loop.var.name, longest // (found.length // loop.extent))
    count = next((each for each in entry_conditions(loop.body) if loop.var in ops.variables(each)), ops.TRUE)
    if (
        not SHORTEST_PATH <= short.extent < loop.extent
        or MEMORY not in ops.variables(count)
        or not is_stop(count, loop)
    ):
        return body
    is_long = [trips.before, Rewrite({loop.var: Index(short.extent)}).expr(count)]
    copy = replace(loop, var=short, body=Rewrite({loop.var: short.index}).body(loop.body))
    return _replaced(body, loop, branch(is_long, (loop,), (copy,)))


def _partial_sums(body: Body) -> set[Buffer]:
    """Find the buffers of partial sums, such as `rfactor` makes. Their errors add to those of the final sum."""
    found: set[Buffer] = set()
    for store, _, _ in reversed(list(nested_stores(body))):
        source = term_of(store) or (store.value if store.buffer in found else None)
        if isinstance(source, Load):
            found.add(source.buffer)
    return found


def _with_products_marked(body: Body, found: list[Sum]) -> Body:
    new: dict[Stmt, Body] = {
        site.store: (_adding(site.store, Op(ops.PRODUCT, term.args, term.dtype)),)
        for site, term, _, _ in found
        if isinstance(term, Op) and term.name == "mul"
    }
    return map_outermost(body, new.get) if new else body


def _adding(to: Load | Store, term: Expr) -> Store:
    return Store(to.buffer, to.indices, ops.op("add", Load(to.buffer, to.indices), term))


def _replaced(body: Body, old: Stmt, new: Body) -> Body:
    return map_outermost(body, lambda stmt: new if stmt is old else None)


def _cut(found: Sum, length: int) -> tuple[For, int]:
    """Choose the loop to split for blocks of about `length` terms, and how many of its iterations go in a block."""
    terms, top = 1, found.loops[-1]
    for loop in reversed(found.loops):
        if loop.var not in found.reduction:
            if terms >= BLOCKS:  # beyond this loop, a block would be more than a tile
                break
        elif terms * loop.extent <= length:
            terms, top = terms * loop.extent, loop
        else:
            most = length // terms
            count = next((n for n in range(most, (most - 1) // 2, -1) if loop.extent % n == 0), most)
            return (loop, count) if count > 1 else (top, top.extent)
    return top, top.extent


def _bins(found: Sum, reduction: frozenset[Var]) -> dict[int, Var]:
    """For a scatter, make a variable for each dimension whose index is loaded anew as the reduction loops run."""
    store = found.site.store
    changing = {site.store.buffer for site in nested_stores(found.loops[:1])}
    return {
        dim: Var("bin", extent)
        for dim, (index, extent) in enumerate(zip(store.indices, store.buffer.shape))
        if index.vars & reduction or (MEMORY in index.vars and changing.intersection(ops.loaded(index)))
    }


def _blocked(body: Body, found: Sum, length: int, is_whole: bool) -> tuple[Body, Buffer]:
    """Rewrite `body` to add each block of a sum into a new accumulator buffer, and return both."""
    store, around, _ = found.site
    top, count = (found.loops[0], found.loops[0].extent) if is_whole else _cut(found, length)
    outside, inside = around[: around.index(top)], around[around.index(top) :]
    # A loop without a bound cannot be an axis of the block. The dimension that it walks is one, as in a scatter.
    reduction = frozenset(loop.var for loop in inside if loop.var in found.reduction or is_unbounded(loop))
    # The lanes of a vector loop share what is allocated inside it, so each needs an element of its own.
    lanes = [loop for loop in outside if loop.kind == "vectorized"]
    tile, bins = [loop for loop in inside if loop.var not in reduction], _bins(found, reduction)
    axes = [loop.var for loop in sorted((*lanes, *tile), key=lambda loop: loop.kind == "vectorized")]
    shape = tuple(var.extent for var in (*bins.values(), *axes))
    block = Buffer(f"{store.buffer.name}_block", shape, dtypes.widened(store.buffer.dtype), "local")
    own = tuple(var.index for var in axes)

    update = _adding(Load(block, (*(store.indices[dim] for dim in bins), *own)), ops.widened(found.term))
    terms = _replaced(top.body, store, (update,))
    subtotal = Load(block, (*(var.index for var in bins.values()), *own))
    total = Load(store.buffer, tuple(bins[dim].index if dim in bins else i for dim, i in enumerate(store.indices)))
    conditions = ever_reached(found.site.access().facts, reduction, total)

    def over_tile(value: Expr, to: Load) -> Body:
        nest = branch(conditions, (Store(to.buffer, to.indices, ops.cast(value, to.dtype)),))
        for loop in reversed([*(For(var, ()) for var in bins.values()), *tile]):
            nest = (replace(loop, body=nest),)
        return nest

    loop = replace(top, body=terms)
    if count < top.extent:
        inner = Var(top.var.name, count)
        outer, terms = strip_mine(top.var, inner, terms)
        loop = replace(top, var=inner, body=terms)
    # Unlike 0, adding -0 changes no number.
    new = (*over_tile(ops.const(-0.0, block.dtype), subtotal), loop, *over_tile(ops.op("add", total, subtotal), total))
    new = new if lanes else scope([block], new)
    # Where data end the terms' loop, they end that of the blocks too.
    entry = entry_conditions((loop,))
    new = branch(entry, new) if any(MEMORY in ops.variables(condition) for condition in entry) else new
    new = (For(outer, new),) if count < top.extent else new
    if lanes:
        return _replaced(body, lanes[0], scope([block], _replaced((lanes[0],), top, new))), block
    return _replaced(body, top, new), block
