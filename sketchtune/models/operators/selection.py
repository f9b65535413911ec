"""The greatest or the least elements of each row, in order."""

import math
from functools import partial
from typing import Any, NamedTuple

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.stmt import Body
from sketchtune.language import te
from sketchtune.models.dims import bounds
from sketchtune.models.operators.loops import Loops, assign, over, when
from sketchtune.models.operators.operands import Operand, axis_of, clamped, filled, only, replaced, stage, widened
from sketchtune.models.operators.registry import operator

# Rows in the lanes of a vector beat a heap's branches if they fill one, are short, and their slots fit the registers.
MIN_ROWS, MAX_LENGTH, MAX_SLOTS = 8, 256, 8


class Entry(NamedTuple):
    """An element as it is compared: by its key, and among equal keys the lower rank is the better.

    The rank is the position. A NaN has the key of infinity, and a whole row's length on its rank to pass real ones.
    """

    key: Any
    rank: Any

    def set(self, new: "Entry") -> Body:
        return assign(self.key, new.key) + assign(self.rank, new.rank)


@operator("TopK")
def top_k(x: Operand, /, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Of equal elements the earlier is the better, and NaN is the greatest. The results are always sorted."""
    dim, k = axis_of(axis, x.ndim), only(k)
    length, shape = x.shape[dim], replaced(x.shape, dim, k)
    if bounds(k)[0] < 0 or bounds(length - k)[0] < 0:
        raise Error(f"it cannot take {k} elements from a dimension of {length}")
    if 0 in shape:
        return filled(shape, 0, x.dtype), filled(shape, 0, "int64")
    has_rows = bounds(math.prod(replaced(shape, dim)))[1] >= MIN_ROWS
    is_short = isinstance(k, int) and k <= MAX_SLOTS and bounds(length)[1] <= MAX_LENGTH
    ranks = (_ranks_by_insertion if has_rows and is_short else _ranks_by_heap)(widened(x), dim, k, bool(largest))
    places = stage("places", shape, lambda at: ranks[at].astype("int64") % length)
    return stage("values", shape, lambda at: x[replaced(at, dim, clamped(places[at], length))]), places


def _entry(value: Any, position: Any, length: Any, largest: bool) -> Entry:
    if not dtypes.is_float(value.dtype):
        return Entry(value, position)
    passing = position - length if largest else position + length
    return Entry(*(te.Select(te.isnan(value), *pair) for pair in ((math.inf, value), (passing, position))))


def _is_worse(largest: bool, a: Entry, b: Entry) -> Any:
    return te.any(a.key < b.key if largest else a.key > b.key, te.all(a.key == b.key, a.rank > b.rank))


def _ranks_by_insertion(x: Operand, dim: int, k: int, largest: bool) -> Any:
    """Pass each element down the sorted slots, and exchange it with any that is worse. That takes no branch."""
    loops, length = Loops(), x.shape[dim]
    ranks, enters = loops.output("ranks", replaced(x.shape, dim, k), "int32"), loops.variable("enters", "bool")
    held, old, *slots = (Entry(loops.variable("key", x.dtype), loops.variable("rank", "int32")) for _ in range(k + 2))
    ends = (-math.inf, math.inf) if dtypes.is_float(x.dtype) else dtypes.limits(x.dtype)
    worst = Entry(te.const(ends[not largest], x.dtype), 2 * length)

    def exchange(slot: Entry) -> Body:
        kept, passed = (Entry(*map(partial(te.Select, enters), *pair)) for pair in ((held, old), (old, held)))
        return assign(enters, _is_worse(largest, slot, held)) + old.set(slot) + slot.set(kept) + held.set(passed)

    def row(at: tuple[Any, ...]) -> list[Body]:
        def insert(i: tuple[Any, ...]) -> list[Body]:
            return [held.set(_entry(x[*at[:dim], *i, *at[dim:]], i[0], length, largest)), *map(exchange, slots)]

        results = (assign(ranks[*at[:dim], n, *at[dim:]], slot.rank) for n, slot in enumerate(slots))
        return [*(slot.set(worst) for slot in slots), over([length], insert), *results]

    loops.finish(over(replaced(x.shape, dim), row))
    return ranks


def _ranks_by_heap(x: Operand, dim: int, k: Any, largest: bool) -> Any:
    """Select by a heap whose root is the worst so far, so most elements take one comparison; then sort the heap."""
    loops, length, shape = Loops(), x.shape[dim], replaced(x.shape, dim, k)
    keys, ranks = loops.output("keys", shape, x.dtype), loops.output("ranks", shape, "int64")
    held = Entry(loops.variable("key", x.dtype), loops.variable("rank", "int64"))
    hole, child = loops.variable("hole", "int64"), loops.variable("child", "int64")
    is_worse = partial(_is_worse, largest)

    def row(at: tuple[Any, ...]) -> list[Body]:
        def heap(slot: Any) -> Entry:
            return Entry(*(part[*at[:dim], clamped(slot, k), *at[dim:]] for part in (keys, ranks)))

        def element(position: Any) -> Entry:
            return _entry(x[*at[:dim], position, *at[dim:]], position, length, largest)

        def sink(start: Any, size: Any) -> Body:
            """Put the held entry into a hole at `start`, which first moves down past all entries that are worse."""
            left, right = 2 * hole + 1, 2 * hole + 2
            level = [
                assign(child, te.min(left + is_worse(heap(right), heap(left)), size - 1)),
                when(
                    te.all(left < size, is_worse(heap(child), held)), heap(hole).set(heap(child)), assign(hole, child)
                ),
            ]
            return assign(hole, start) + over([bounds(k)[1].bit_length() - 1], lambda _: level) + heap(hole).set(held)

        def offer(position: Any) -> Body:
            value, root = x[*at[:dim], position, *at[dim:]], heap(0)
            may_enter = ~(value <= root.key) if largest else value <= root.key
            return when(may_enter, held.set(element(position)), when(is_worse(root, held), sink(0, k)))

        return [
            over([k], lambda i: [heap(i[0]).set(element(i[0]))]),
            over([k // 2], lambda i: [held.set(heap(slot := k // 2 - 1 - i[0])), sink(slot, k)]),
            over([length - k], lambda i: [offer(k + i[0])]),
            over([k], lambda i: [held.set(heap(last := k - 1 - i[0])), heap(last).set(heap(0)), sink(0, last)]),
        ]

    loops.finish(over(replaced(shape, dim), row))
    return ranks
