"""Whether a program reads elements of a buffer before it has written them."""

from collections.abc import Iterator, Sequence
from enum import Enum
from math import prod
from typing import Any

import numpy as np

from sketchtune.analysis.access import Access, accesses
from sketchtune.analysis.dependence import by_buffer, reads_are_covered
from sketchtune.analysis.uses import Use, instances, uses
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.flatten import flatten
from sketchtune.ir.index import MEMORY, Index, Symbolic
from sketchtune.ir.sizes import has_extern, uses_sizes
from sketchtune.ir.stmt import Block, Definition, Store, definitions, memoised

MOST_ELEMENTS = 1 << 26  # the largest buffer whose elements are tracked one by one, at 8 bytes for each


class Reads(Enum):
    WRITTEN = "only what it has written"
    UNDECIDED = "unwritten elements, perhaps: data decide it, or they are only copied"
    UNWRITTEN = "an unwritten element, for certain"


def reads_of(found: Sequence[Access], root: Definition) -> Reads:
    """Decide whether a buffer is read before it is written. `found` is all its accesses in the block that owns it."""
    if reads_are_covered(found):
        return Reads.WRITTEN
    buffer = found[0].buffer
    own = [use for use in _uses(root) if use.buffer is buffer]
    if not own or prod(buffer.shape) > MOST_ELEMENTS or any(map(_is_too_long, own)):
        return Reads.UNDECIDED
    first = np.full(buffer.shape, np.iinfo(np.int64).max)  # the earliest time at which each element may be written
    for write in (use for use in own if use.write and not _is_update(use)):
        is_known = [MEMORY not in index.vars for index in write.indices]
        for places, times in _inside(write, [i for i, known in zip(write.indices, is_known) if known], is_known):
            view = first.transpose(np.argsort(np.logical_not(is_known), kind="stable"))
            times = times.reshape(-1, *[1] * is_known.count(False))
            np.minimum.at(view, tuple(places), times if places else times.min())
    # A buffer of an inner block is new each time, so what an earlier run of that block wrote proves nothing.
    is_inner = any(buffer in inner.allocs for inner in definitions(root.body))
    verdict = Reads.WRITTEN if not is_inner and all(use.is_static for use in own) else Reads.UNDECIDED
    for read in (use for use in own if not use.write and use.is_static):
        if any((first[tuple(at)] >= times).any() for at, times in _inside(read, read.indices, [True] * first.ndim)):
            if not _is_copy(read, root):
                return Reads.UNWRITTEN
            verdict = Reads.UNDECIDED
    return verdict


@memoised
def reads_of_allocations(root: Definition) -> dict[Buffer, Reads]:
    """Apply `reads_of` to each buffer that a program allocates and uses."""
    verdicts: dict[Buffer, Reads] = {}
    for scope in (each for each in (root, *definitions(root.body)) if each.allocs):
        found = by_buffer(accesses(scope.init + scope.body))
        verdicts |= {buffer: reads_of(found[buffer], root) for buffer in scope.allocs if buffer in found}
    return verdicts


@memoised
def _uses(root: Definition) -> list[Use]:
    """Return a program's loads and stores, or none if it has a symbolic size or an unknown intrinsic."""
    if has_extern(root.body) or uses_sizes(Block(root)):
        return []
    found = list(uses(flatten(root.body)))
    return [] if any(use.time.hi >= Symbolic.BOUND or Symbolic.BOUND in use.buffer.shape for use in found) else found


def _is_too_long(use: Use) -> bool:
    """Whether data decide a use, and its loops have bounds that are too far off to go through."""
    static = [ops.variables(expr) for expr in (*use.indices, *use.conditions) if MEMORY not in ops.variables(expr)]
    return not use.is_static and prod(var.extent for var in frozenset().union(*static)) > MOST_ELEMENTS


def _inside(use: Use, indices: Sequence[Index], kept: Sequence[bool]) -> Iterator[tuple[list[Any], Any]]:
    """Yield the instances of a use that lie inside its buffer. `check_bounds` refuses the others."""
    extents = [extent for extent, keep in zip(use.buffer.shape, kept) if keep]
    for places, times in instances(use, indices):
        inside = np.logical_and.reduce(
            [np.ones(len(times), bool), *((at >= 0) & (at < n) for at, n in zip(places, extents))]
        )
        if inside.any():
            yield [at[inside] for at in places], times[inside]


def _is_update(write: Use) -> bool:
    """Whether a store reads its own element for certain, and so is never the first to write it."""
    return any(use[:2] == write[:2] and not use.write and not use.conditions for use in uses((write.stmt,)))


def _is_copy(read: Use, root: Definition) -> bool:
    """Whether a read only copies one intermediate to another, as a schedule's cache of a padded buffer does."""
    store = read.stmt
    return isinstance(store, Store) and isinstance(store.value, Load) and {store.buffer, read.buffer} <= {*root.allocs}
